"""Opens the WebSocket, and verifies the server's certificate before the token is sent."""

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

_CONNECT_TIMEOUT_S, _HANDSHAKE_TIMEOUT_S = 10.0, 30.0
_USE_THE_LINK = "use the whole link that `rl-server link` prints"


class CountingSocket(socket.socket):
    """A socket that counts the bytes that it receives. The thread that opens it owns it.

    The count shows that a connection is alive even when one message or TLS record takes minutes to arrive.
    """

    bytes_read = 0

    def recv(self, *arguments: Any) -> bytes:
        data = super().recv(*arguments)
        self.bytes_read += len(data)
        return data

    def recv_into(self, *arguments: Any, **options: Any) -> int:
        size = super().recv_into(*arguments, **options)
        self.bytes_read += size
        return size


class Connection(NamedTuple):
    """An open WebSocket and the TCP socket beneath it. The thread that opens it owns it."""

    websocket: ClientConnection
    tcp: CountingSocket


async def open_websocket(link: Link, tcp: CountingSocket | None = None) -> Connection:
    """Connects to the server, over `tcp` if it is given. Raises `RefusedError` for a wrong certificate."""
    tcp = tcp or await open_tcp(*link.address)
    try:
        # Compression is off because the payloads are compressed already. Passing a socket stops the library
        # from following redirects.
        websocket = await connect(
            link.url,
            sock=tcp,
            ssl=_context(pinned=link.pin is not None) if link.secure else None,
            compression=None,
            proxy=None,
            ping_interval=None,
            user_agent_header=None,
            max_size=4 * MAX_FRAME_BYTES,
            open_timeout=_HANDSHAKE_TIMEOUT_S,
        )
    except ssl.SSLCertVerificationError as error:
        reason = f"the server's certificate is not trusted ({error.verify_message}); {_USE_THE_LINK}"
        raise RefusedError("certificate", reason) from error
    except (InvalidMessage, ssl.SSLError) as error:
        other = "ws" if link.secure else "wss"
        raise ConnectionError(f"{error}; if the server speaks {other}://, {_USE_THE_LINK}") from error
    if link.pin is not None:
        certificate = websocket.transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
        if pin_of(certificate) != link.pin:
            websocket.transport.abort()
            causes = "its data folder is new, or something else has answered in its place"
            raise RefusedError("certificate", f"the server's certificate is not the link's: {causes}")
    return Connection(websocket, tcp)


def describe_error(error: Exception) -> str:
    """Returns a short description of a connection error, for logs and the status."""
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    if isinstance(error, ConnectionClosed):
        stopping = error.rcvd is not None and error.rcvd.code == CloseCode.SERVICE_RESTART
        return "the server is stopping" if stopping else f"the connection closed: {error}"
    return str(error) or type(error).__name__


async def open_tcp(host: str, port: int) -> CountingSocket:
    """Tries each of the host's addresses in turn, and returns the first socket that connects."""
    loop, failure = asyncio.get_running_loop(), OSError(f"{host} has no address")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    except socket.gaierror:  # The host is a name. Only a DNS lookup is slow enough to need a thread.
        found = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, _, _, _, address in found:
        try:
            return await asyncio.wait_for(_connect_to(family, address), _CONNECT_TIMEOUT_S)
        except asyncio.TimeoutError:
            failure = TimeoutError(f"{host} does not answer")
        except OSError as error:
            failure = error
    raise failure


async def _connect_to(family: int, address: Any) -> CountingSocket:
    tcp = CountingSocket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        tcp.setblocking(False)
        await asyncio.get_running_loop().sock_connect(tcp, address)
    except BaseException:
        tcp.close()
        raise
    return tcp


@cache
def _context(*, pinned: bool) -> ssl.SSLContext:
    """Returns the TLS settings. With a pin, `open_websocket` checks the certificate itself."""
    if not pinned:
        return ssl.create_default_context()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
