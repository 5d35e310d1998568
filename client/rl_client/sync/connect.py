"""Opens the WebSocket, and makes sure of the server before anything secret is said to it."""

import asyncio
import socket
import ssl
from functools import cache
from typing import Any, NamedTuple

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidMessage
from websockets.frames import CloseCode

from rl_shared.errors import RefusedError
from rl_shared.protocol.link import Link, pin_of
from rl_shared.protocol.rates import MAX_FRAME_BYTES

_CONNECT_S, _HANDSHAKE_S = 10.0, 30.0
_USE_THE_LINK = "use the whole link that `rl-server link` prints"


class CountingSocket(socket.socket):
    """Counts bytes as they come. On a very slow link, one message or TLS record can take minutes."""

    bytes_read = 0

    def recv(self, *arguments: Any) -> bytes:
        data = super().recv(*arguments)
        self.bytes_read += len(data)
        return data

    def recv_into(self, *arguments: Any, **options: Any) -> int:
        size = super().recv_into(*arguments, **options)
        self.bytes_read += size
        return size


class Call(NamedTuple):
    socket: ClientConnection
    ear: CountingSocket


async def open_websocket(link: Link, ear: CountingSocket | None = None) -> Call:
    ear = ear or await open_tcp(*link.address)
    try:
        # Deflate is wasted on zstd. With a socket of its own, the library follows no redirect.
        websocket = await connect(
            link.url,
            sock=ear,
            ssl=_context(pinned=link.pin is not None) if link.secure else None,
            compression=None,
            proxy=None,
            ping_interval=None,
            user_agent_header=None,
            max_size=4 * MAX_FRAME_BYTES,
            open_timeout=_HANDSHAKE_S,
        )
    except ssl.SSLCertVerificationError as error:
        reason = f"the server's certificate is not trusted ({error.verify_message}); {_USE_THE_LINK}"
        raise RefusedError("certificate", reason) from error
    except (InvalidMessage, ssl.SSLError) as error:
        other = "ws" if link.secure else "wss"
        raise ConnectionError(f"{error}; if the server speaks {other}://, {_USE_THE_LINK}") from error
    if link.pin is not None:
        shown = websocket.transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
        if pin_of(shown) != link.pin:
            websocket.transport.abort()
            causes = "its data folder is new, or something else has answered in its place"
            raise RefusedError("certificate", f"the server's certificate is not the link's: {causes}")
    return Call(websocket, ear)


def describe_error(error: Exception) -> str:
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    if isinstance(error, ConnectionClosed):
        stopping = error.rcvd is not None and error.rcvd.code == CloseCode.SERVICE_RESTART
        return "the server is stopping" if stopping else f"the connection closed: {error}"
    return str(error) or type(error).__name__


async def open_tcp(host: str, port: int) -> CountingSocket:
    loop, failure = asyncio.get_running_loop(), OSError(f"{host} has no address")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    except socket.gaierror:  # A name. Only looking that up is slow, and worth a thread.
        found = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, _, _, _, address in found:
        try:
            return await asyncio.wait_for(_connected(family, address), _CONNECT_S)
        except asyncio.TimeoutError:
            failure = TimeoutError(f"{host} does not answer")
        except OSError as error:
            failure = error
    raise failure


async def _connected(family: int, address: Any) -> CountingSocket:
    ear = CountingSocket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        ear.setblocking(False)
        await asyncio.get_running_loop().sock_connect(ear, address)
    except BaseException:
        ear.close()
        raise
    return ear


@cache
def _context(*, pinned: bool) -> ssl.SSLContext:
    if not pinned:
        return ssl.create_default_context()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
