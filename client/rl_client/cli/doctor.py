"""Checks a join link step by step, and measures the connection. It joins no policy."""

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

from rl_client.sync.connect import describe_error, open_tcp, open_websocket
from rl_shared.errors import Error, ProtocolError, RefusedError
from rl_shared.findings import Finding
from rl_shared.protocol import wire
from rl_shared.protocol.link import Link
from rl_shared.protocol.messages import MAX_PROBE_BYTES, PROTOCOL, Hello, Message, Probe, Refusal
from rl_shared.protocol.rates import MAX_FRAME_BYTES, MIN_BPS, format_rate

_ROUND_TRIPS = 5
_FIRST_PROBE_BYTES, _LONG_ENOUGH_S = 256, 1.5
_ANSWER_S = 30.0
_USABLE_SHARE = 0.75
"""A link that is filled to the brim delays everything else in the house."""
_AT_THE_CAP = 0.87
"""Caps count headers, and this measurement does not."""
_AMPLE_BPS = 20e6
_FAULTS = OSError, WebSocketException, asyncio.TimeoutError, Error


class Doctor:
    def __init__(self, link: Link, token: str, tell: Callable[[Finding], object]) -> None:
        self._link, self._token, self._tell = link, token, tell
        self._reader = wire.Reader(2 * MAX_PROBE_BYTES)
        self._subject = "Server"
        """What a fault is blamed on."""

    async def examine(self) -> bool:
        """Stops at the first fault, since each step needs the one before. Returns whether all is well."""
        try:
            await self._connect()
            async with self._socket:
                await self._measure(await self._greet())
        except _FAULTS as error:
            text = describe_error(error) if str(error) else f"no answer within {_ANSWER_S:.0f} s"
            self._tell(Finding(self._subject, text, _advice(self._subject, error), failed=True))
            return False
        return True

    async def _connect(self) -> None:
        link = self._link
        ear = await open_tcp(*link.address)
        self._tell(Finding("Server", "{} answers on port {}".format(*ear.getpeername()[:2])))
        self._subject = "Certificate" if link.secure else "Server"
        self._socket: ClientConnection = (await open_websocket(link, ear)).socket
        known = "it has the link's pin" if link.pin else "an authority vouches for it"
        self._tell(Finding("Certificate", known if link.secure else "none: ws:// is not encrypted"))

    async def _greet(self) -> int | None:
        """Returns the server's cap for one client."""
        self._subject = "Token"
        await self._send(Hello(PROTOCOL, self._token, secrets.token_bytes(16), platform.node(), probing=True))
        cap_bps = (await self._receive()).cap_bps
        self._tell(Finding("Token", "accepted"))
        return cap_bps

    async def _measure(self, cap_bps: int | None) -> None:
        self._subject = "Link"
        round_trip_s = min([await self._time(Probe()) for _ in range(_ROUND_TRIPS)])
        self._tell(Finding("Round trip", f"{1000 * round_trip_s:.1f} ms"))
        down = await _rate(lambda size: self._time(Probe(wanted=size)), round_trip_s)
        if cap_bps and down > _AT_THE_CAP * cap_bps:
            advice = f"That is the server's own cap of {format_rate(cap_bps)}. The link may take more"
        else:
            present = f"The server's own cap is {format_rate(cap_bps)}. " if cap_bps else ""
            advice = present + _suggestion(down, "rl-server serve")
        self._tell(Finding("Download", format_rate(down), advice))
        up = await _rate(lambda size: self._time(Probe(padding=os.urandom(size))), round_trip_s)
        self._tell(Finding("Upload", format_rate(up), _suggestion(up, "rl-client play")))

    async def _time(self, probe: Probe) -> float:
        started = time.perf_counter()
        await self._send(probe)
        await self._receive()
        return time.perf_counter() - started

    async def _send(self, message: Message) -> None:
        for frame in wire.frames(wire.encode(message), lambda: MAX_FRAME_BYTES):
            await asyncio.wait_for(self._socket.send(frame), _ANSWER_S)

    async def _receive(self) -> Probe:
        while (message := self._reader.read(await asyncio.wait_for(self._socket.recv(), _ANSWER_S))) is None:
            pass
        if isinstance(message, Refusal):
            raise RefusedError(message.code, message.printable)
        if not isinstance(message, Probe):
            raise ProtocolError(f"unexpected {type(message).__name__.lower()} message")
        return message


async def _rate(transfer: Callable[[int], Awaitable[float]], round_trip_s: float) -> float:
    """Bits per second. Small transfers open TCP's window and use up any burst. The last one counts."""
    size = _FIRST_PROBE_BYTES
    while (seconds := await transfer(size) - round_trip_s) < _LONG_ENOUGH_S and size < MAX_PROBE_BYTES:
        size *= 2
    return 8 * size / max(seconds, 1e-4)


def _suggestion(bps: float, command: str) -> str:
    if bps >= _AMPLE_BPS:
        return "No cap is needed"
    usable = max(_USABLE_SHARE * bps, MIN_BPS)
    flag = format_rate(round(usable, 1 - int(math.log10(usable)))).replace(" ", "").removesuffix("/s")
    return f"To leave room for others: {command} --max-upload {flag}"


def _advice(subject: str, error: Exception) -> str:
    if isinstance(error, socket.gaierror):
        return "That name is unknown here. Put the server's address in the link, or set its --address"
    if isinstance(error, RefusedError) or subject != "Server":
        return ""
    return (
        "Is it running, on that port? Other machines need its --host 0.0.0.0, and a way through the firewall"
    )
