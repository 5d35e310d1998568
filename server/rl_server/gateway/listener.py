"""The listening socket, with limits that apply beneath TLS, HTTP and WebSocket alike.

A connection is unauthenticated until it has shown a token. Such connections get limited time and bytes, and
their number is limited too, so they can displace each other but never a game.
"""

import asyncio
import contextlib
import errno
import ipaddress
import select
import socket
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from rl_shared.errors import InputError
from rl_shared.protocol import keepalive
from rl_shared.protocol.messages import MAX_HELLO_BYTES

WILDCARD_HOSTS = "0.0.0.0", "::"
MAX_UNAUTHENTICATED = 256
AUTHENTICATE_WITHIN_S = 60.0
_MAX_BYTES_EACH, _MAX_BYTES_TOGETHER = MAX_HELLO_BYTES + (1 << 20), 32 << 20
_ALWAYS_ALLOWED_BYTES = 1 << 16
"""An unauthenticated connection may send this much even when the others have used up the common limit."""
_TCP_KEEPALIVE_S = 120
_MAX_UNSENT_BYTES = 1 << 16

_Addresses = tuple[tuple[str, int], tuple[str, int]]
"""The peer's address and the server's own, as an ASGI scope has them."""


class AcceptedSocket(socket.socket):
    """One TCP connection, which counts the bytes that asyncio reads from it. The event loop owns it."""

    def __init__(self, listener: "Listener", accepted: socket.socket, peer: Any) -> None:
        self.addresses: _Addresses = peer[:2], accepted.getsockname()[:2]
        self.peer_host, self.peer_network = _identify(peer[0])
        super().__init__(accepted.family, accepted.type, accepted.proto, accepted.detach())
        self.bytes_read = 0
        self._listener = listener

    def recv(self, *arguments: Any) -> bytes:
        data = super().recv(*arguments)
        self._count(len(data))
        return data

    def recv_into(self, *arguments: Any, **options: Any) -> int:
        size = super().recv_into(*arguments, **options)
        self._count(size)
        return size

    async def wait_until_writable(self) -> None:
        """Waits until the kernel has little left to send.

        asyncio's TLS layer accepts any amount at once, and discards what is still unsent 30 s after a close.
        """
        with contextlib.suppress(OSError, ValueError):  # The socket has closed.
            self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES)
            (writable := select.poll()).register(self, select.POLLOUT)
            while not writable.poll(0):
                await asyncio.sleep(0.01)

    def abort(self) -> None:
        """Ends the connection without waiting for unsent data. asyncio then sees the end and closes it."""
        with contextlib.suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._listener.forget(self)
        super().close()

    def _count(self, size: int) -> None:
        self.bytes_read += size
        self._listener.check_byte_limits(self)


def _identify(host: str) -> tuple[str, str]:
    """Returns a peer's address as people write it, and the network by which its connections are counted.

    An IPv6 socket sees an IPv4 peer as `::ffff:a.b.c.d`. One IPv6 host can use any address of its /64.
    """
    address = ipaddress.ip_address(host)
    if isinstance(address, ipaddress.IPv4Address):
        return host, host
    if address.ipv4_mapped:
        return _identify(str(address.ipv4_mapped))
    return host, str(ipaddress.IPv6Network((int(address), 64), strict=False))


class _Allowance(NamedTuple):
    """The point from which an unauthenticated connection's time and bytes are counted."""

    since: float
    bytes_before: int


class Listener(socket.socket):
    """The server's port. It tracks which connections have shown a token. The event loop owns it."""

    def __init__(self, host: str, port: int) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        dual_stack = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
        try:
            plain = socket.create_server((host, port), family=family, dualstack_ipv6=dual_stack)
        except OSError as error:
            advice = "Try another --host or --port"
            raise InputError(f"cannot listen on {host} port {port}: {error.strerror}. {advice}") from error
        super().__init__(fileno=plain.detach())
        # Connections inherit these options. With Nagle's algorithm a delta would wait for a grant's ACK.
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # TCP's own keepalive is for clients that do not use the protocol's.
        self.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _TCP_KEEPALIVE_S)
        self._sockets: dict[_Addresses, AcceptedSocket] = {}
        self._unauthenticated: dict[AcceptedSocket, _Allowance] = {}
        """Oldest first."""
        self._in_session: set[AcceptedSocket] = set()

    @property
    def sessions(self) -> int:
        """The number of WebSocket connections that have shown a valid token."""
        return len(self._in_session)

    def accept(self) -> tuple[socket.socket, Any]:
        plain, peer = super().accept()
        accepted = AcceptedSocket(self, plain, peer)
        self._sockets[accepted.addresses] = accepted
        self.restart_limits(accepted)
        return accepted, peer

    def socket_for(self, scope: Mapping[str, Any]) -> AcceptedSocket | None:
        """Returns the socket of an ASGI request, or None if it has closed."""
        return self._sockets.get((scope["client"], scope["server"]))

    def begin_session(self, accepted: AcceptedSocket) -> None:
        """Lifts the limits from a game's connection, and counts it."""
        if self._unauthenticated.pop(accepted, None):
            self._in_session.add(accepted)

    def end_session(self, accepted: AcceptedSocket) -> None:
        """Puts the limits back, so that a peer which never closes its socket is cut off."""
        if accepted in self._in_session:
            self.restart_limits(accepted)

    def lift_limits(self, accepted: AcceptedSocket) -> None:
        """Allows one long response, after which the connection must close."""
        self._unauthenticated.pop(accepted, None)

    def restart_limits(self, accepted: AcceptedSocket) -> None:
        """Counts the connection's time and bytes from now. Each of the admin's requests does this."""
        if self._sockets.get(accepted.addresses) is not accepted:
            return
        self._in_session.discard(accepted)
        self._unauthenticated.pop(accepted, None)
        self._unauthenticated[accepted] = _Allowance(time.monotonic(), accepted.bytes_read)
        if len(self._unauthenticated) > MAX_UNAUTHENTICATED:
            # The oldest connection of the network that has the most makes room.
            ((busiest, _),) = Counter(each.peer_network for each in self._unauthenticated).most_common(1)
            self._evict(next(each for each in self._unauthenticated if each.peer_network == busiest))

    def check_byte_limits(self, accepted: AcceptedSocket) -> None:
        """Raises from within asyncio's read, which closes the connection, if it has sent too much."""
        if (allowance := self._unauthenticated.get(accepted)) is None:
            return
        if (own := accepted.bytes_read - allowance.bytes_before) > _ALWAYS_ALLOWED_BYTES:
            together = sum(each.bytes_read - before for each, (_, before) in self._unauthenticated.items())
            if own > _MAX_BYTES_EACH or together > _MAX_BYTES_TOGETHER:
                raise ConnectionResetError(errno.ECONNRESET, "too many bytes before a token")

    def forget(self, accepted: AcceptedSocket) -> None:
        if self._sockets.get(accepted.addresses) is accepted:
            del self._sockets[accepted.addresses]
        self._unauthenticated.pop(accepted, None)
        self._in_session.discard(accepted)

    async def evict_expired(self) -> None:
        """Closes unauthenticated connections whose time is up, for as long as the server runs."""
        while True:
            await asyncio.sleep(keepalive.TICK_S)
            for accepted, allowance in list(self._unauthenticated.items()):
                if time.monotonic() - allowance.since > AUTHENTICATE_WITHIN_S:
                    self._evict(accepted)

    def _evict(self, accepted: AcceptedSocket) -> None:
        self.forget(accepted)
        accepted.abort()
