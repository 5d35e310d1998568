"""The listening socket, and the limits that hold beneath TLS, HTTP and WebSocket alike.

A connection is a stranger until it has shown a token. Strangers get little time, few bytes and few places,
so that they can crowd out only each other.
"""

import asyncio
import contextlib
import errno
import select
import socket
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from rl_shared.errors import InputError
from rl_shared.protocol import keepalive
from rl_shared.protocol.messages import MAX_HELLO_BYTES

EVERYWHERE = "0.0.0.0", "::"
MAX_STRANGERS = 256
STRANGER_S = 60.0
_STRANGER_BYTES = MAX_HELLO_BYTES + (1 << 20)
_USUAL_STRANGER_BYTES, _ALL_STRANGERS_BYTES = 1 << 16, 32 << 20
_KEEPALIVE_S = 120
_UNSENT_BYTES = 1 << 16

_Ends = tuple[tuple[str, int], tuple[str, int]]


class AcceptedSocket(socket.socket):
    """One accepted connection. The event loop reads through these methods."""

    def __init__(self, listener: "Listener", accepted: socket.socket, peer: Any) -> None:
        self.ends: _Ends = peer[:2], accepted.getsockname()[:2]
        super().__init__(accepted.family, accepted.type, accepted.proto, accepted.detach())
        self.bytes_read = 0
        self._listener = listener

    def recv(self, *arguments: Any) -> bytes:
        data = super().recv(*arguments)
        self._listener.count(self, len(data))
        return data

    def recv_into(self, *arguments: Any, **options: Any) -> int:
        size = super().recv_into(*arguments, **options)
        self._listener.count(self, size)
        return size

    async def wait_for_room(self) -> None:
        """asyncio's TLS takes any amount at once, and drops what is left of it 30 s after a close."""
        with contextlib.suppress(OSError, ValueError):  # It has closed.
            self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
            (writable := select.poll()).register(self, select.POLLOUT)
            while not writable.poll(0):
                await asyncio.sleep(0.01)

    def hang_up(self) -> None:
        """Whatever is still unsent. The event loop sees the end, and closes."""
        with contextlib.suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._listener.forget(self)
        super().close()


class Listener(socket.socket):
    def __init__(self, host: str, port: int) -> None:
        try:
            plain = socket.create_server(
                (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
            )
        except OSError as error:
            advice = "Try another --host or --port"
            raise InputError(f"cannot listen on {host} port {port}: {error.strerror}. {advice}") from error
        super().__init__(fileno=plain.detach())
        # Connections inherit these. Without the first, a delta waits for the ACK of the grant before it.
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # For clients that send no pulses.
        self.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_S)
        self._lines: dict[_Ends, AcceptedSocket] = {}
        self._strangers: dict[AcceptedSocket, tuple[float, int]] = {}
        """Since when, and how much had been heard by then. Oldest first."""
        self._admitted: set[AcceptedSocket] = set()

    @property
    def admitted(self) -> int:
        return len(self._admitted)

    def accept(self) -> tuple[socket.socket, Any]:
        accepted, peer = super().accept()
        line = AcceptedSocket(self, accepted, peer)
        self._lines[line.ends] = line
        self.renew(line)
        return line, peer

    def line(self, scope: Mapping[str, Any]) -> AcceptedSocket | None:
        """Of an ASGI request. None if it has closed already."""
        return self._lines.get((scope["client"], scope["server"]))

    def admit(self, line: AcceptedSocket) -> None:
        if self._strangers.pop(line, None):
            self._admitted.add(line)

    def spare(self, line: AcceptedSocket) -> None:
        """For an answer that may take long, and after which the connection closes."""
        self._strangers.pop(line, None)

    def dismiss(self, line: AcceptedSocket) -> None:
        """A client whose session is over has a stranger's time to close."""
        if line in self._admitted:
            self.renew(line)

    def renew(self, line: AcceptedSocket) -> None:
        """Gives it a stranger's whole allowance, as each of the admin's requests does."""
        if self._lines.get(line.ends) is not line:
            return
        self._admitted.discard(line)
        self._strangers.pop(line, None)
        self._strangers[line] = time.monotonic(), line.bytes_read
        if len(self._strangers) > MAX_STRANGERS:
            ((busiest, _),) = Counter(each.ends[0][0] for each in self._strangers).most_common(1)
            self._expel(next(each for each in self._strangers if each.ends[0][0] == busiest))

    def count(self, line: AcceptedSocket, size: int) -> None:
        line.bytes_read += size
        if (
            line in self._strangers
            and (own := line.bytes_read - self._strangers[line][1]) > _USUAL_STRANGER_BYTES
        ):
            together = sum(each.bytes_read - before for each, (_, before) in self._strangers.items())
            if own > _STRANGER_BYTES or together > _ALL_STRANGERS_BYTES:
                raise ConnectionResetError(errno.ECONNRESET, "too many bytes before a token")

    def forget(self, line: AcceptedSocket) -> None:
        if self._lines.get(line.ends) is line:
            del self._lines[line.ends]
        self._strangers.pop(line, None)
        self._admitted.discard(line)

    async def sweep(self) -> None:
        while True:
            await asyncio.sleep(keepalive.TICK_S)
            for line, (since, _) in list(self._strangers.items()):
                if time.monotonic() - since > STRANGER_S:
                    self._expel(line)

    def _expel(self, line: AcceptedSocket) -> None:
        self.forget(line)
        line.hang_up()
