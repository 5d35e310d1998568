"""`rl-client doctor`, which checks a join link and measures the connection without joining a policy."""

import asyncio
import math
import os
import platform
import secrets
import socket
import time
from collections.abc import Awaitable, Callable

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import WebSocketException

from rl_client.acting.policy import import_onnxruntime
from rl_client.errors import InstallationError
from rl_client.sync.connect import describe_error, is_local_failure, open_tcp, open_websocket
from rl_shared.errors import Error, ProtocolError, RefusedError
from rl_shared.findings import Finding
from rl_shared.protocol import wire
from rl_shared.protocol.link import Link
from rl_shared.protocol.messages import MAX_PROBE_BYTES, PROTOCOL, Hello, Message, Probe, Refusal
from rl_shared.protocol.rates import MAX_FRAME_BYTES, MIN_BPS, format_rate

_ROUND_TRIPS = 5
_FIRST_PROBE_BYTES, _MIN_TRANSFER_S = 256, 1.5
_REPLY_TIMEOUT_S = 30.0
_USABLE_SHARE = 0.75
"""The share of the measured rate to suggest as a cap. A saturated link delays all other traffic on it."""
_AT_CAP_SHARE = 0.87
"""A measured rate above this share of a cap has reached it. Caps count headers, but measurements do not."""
_AMPLE_BPS = 20e6
_THIS_PC = "127.0.0.1", "::1", "localhost"
_FAILURES = OSError, WebSocketException, asyncio.TimeoutError, Error


class Doctor:
    """Checks onnxruntime, the server, certificate, token and bandwidth, and reports a `Finding` for each.

    The command's main thread owns it.
    """

    def __init__(self, link: Link, token: str, report: Callable[[Finding], object]) -> None:
        self._link, self._token, self._report = link, token, report
        self._reader = wire.Reader(2 * MAX_PROBE_BYTES)
        self._has_answered = False
        self._subject = "Server"
        """The subject of the check in progress, under which a failure is reported."""

    async def examine(self) -> bool:
        """Runs the checks, and returns whether all passed."""
        return all([self._check_runtime(), await self._check_link()])

    def _check_runtime(self) -> bool:
        try:
            import_onnxruntime()
        except InstallationError as error:
            self._report(Finding("This PC", str(error), failed=True))
            return False
        return True

    async def _check_link(self) -> bool:
        """Stops at the first failure, because each check depends on the one before it."""
        try:
            await self._connect()
            async with self._socket:
                await self._measure(await self._authenticate())
        except _FAILURES as error:
            text = describe_error(error) if str(error) else f"no answer within {_REPLY_TIMEOUT_S:.0f} s"
            subject = "This PC" if is_local_failure(error) else self._subject
            advice = ""
            if subject == "Server" and not self._has_answered:
                text, advice = f"{text} at {self._link.url}", _advice(self._link, error)
            self._report(Finding(subject, text, advice, failed=True))
            return False
        return True

    async def _connect(self) -> None:
        link = self._link
        tcp = await open_tcp(*link.address)
        self._has_answered = True
        self._report(Finding("Server", "{} answers on port {}".format(*tcp.getpeername()[:2])))
        self._subject = "Certificate" if link.secure else "Server"
        self._socket: ClientConnection = (await open_websocket(link, tcp)).websocket
        trust = "it has the link's pin" if link.pin else "an authority vouches for it"
        self._report(Finding("Certificate", trust if link.secure else "none: ws:// is not encrypted"))

    async def _authenticate(self) -> int | None:
        """Sends the token, and returns the server's cap on what it sends to this client."""
        self._subject = "Token"
        await self._send(Hello(PROTOCOL, self._token, secrets.token_bytes(16), platform.node(), probing=True))
        cap_bps = (await self._receive()).cap_bps
        self._report(Finding("Token", "accepted"))
        return cap_bps

    async def _measure(self, cap_bps: int | None) -> None:
        self._subject = "Link"
        round_trip_s = min([await self._time_probe(Probe()) for _ in range(_ROUND_TRIPS)])
        self._report(Finding("Round trip", f"{1000 * round_trip_s:.1f} ms"))
        down = await _measure_bps(lambda size: self._time_probe(Probe(wanted=size)), round_trip_s)
        if cap_bps and down > _AT_CAP_SHARE * cap_bps:
            advice = f"That is the server's own cap of {format_rate(cap_bps)}. The link may take more"
        else:
            cap_note = f"The server's own cap is {format_rate(cap_bps)}. " if cap_bps else ""
            advice = cap_note + _suggestion(down, "rl-server serve")
        self._report(Finding("Download", format_rate(down), advice))
        up = await _measure_bps(lambda size: self._time_probe(Probe(padding=os.urandom(size))), round_trip_s)
        self._report(Finding("Upload", format_rate(up), _suggestion(up, "rl-client play")))

    async def _time_probe(self, probe: Probe) -> float:
        """Returns the seconds from sending a probe to receiving its answer."""
        started = time.perf_counter()
        await self._send(probe)
        await self._receive()
        return time.perf_counter() - started

    async def _send(self, message: Message) -> None:
        for frame in wire.frames(wire.encode(message), lambda: MAX_FRAME_BYTES):
            await asyncio.wait_for(self._socket.send(frame), _REPLY_TIMEOUT_S)

    async def _receive(self) -> Probe:
        while (
            message := self._reader.read(await asyncio.wait_for(self._socket.recv(), _REPLY_TIMEOUT_S))
        ) is None:
            pass
        if isinstance(message, Refusal):
            raise RefusedError(message.code, message.printable)
        if not isinstance(message, Probe):
            raise ProtocolError(f"unexpected {type(message).__name__.lower()} message")
        return message


async def _measure_bps(transfer: Callable[[int], Awaitable[float]], round_trip_s: float) -> float:
    """Measures a rate by doubling the size of a transfer until it takes long enough to time.

    Only the last transfer counts. The earlier ones grow TCP's congestion window and use up any burst
    allowance.
    """
    size = _FIRST_PROBE_BYTES
    while (seconds := await transfer(size) - round_trip_s) < _MIN_TRANSFER_S and size < MAX_PROBE_BYTES:
        size *= 2
    return 8 * size / max(seconds, 1e-4)


def _suggestion(bps: float, command: str) -> str:
    if bps >= _AMPLE_BPS:
        return "No cap is needed"
    usable = max(_USABLE_SHARE * bps, MIN_BPS)
    flag = format_rate(round(usable, 1 - int(math.log10(usable)))).replace(" ", "").removesuffix("/s")
    return f"To leave room for others: {command} --max-upload {flag}"


def _advice(link: Link, error: Exception) -> str:
    """Returns what to do when nothing answers at the link's address."""
    if isinstance(error, socket.gaierror):
        return "That name is unknown here. Put the server's address in the link, or set its --address"
    if (host := link.address[0]) in _THIS_PC:
        elsewhere = "A server on another machine prints a link for this one if it has --host 0.0.0.0"
        return f"That address means this PC. Is the server running here, on that port? {elsewhere}"
    needs = "It needs --host 0.0.0.0, and a way through the firewall"
    return f"Is the server running, and is {host} its address? {needs}"
