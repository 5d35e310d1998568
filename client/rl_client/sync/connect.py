"""Opens the WebSocket, and verifies the server's certificate before the token is sent."""

import asyncio
import concurrent.futures
import contextlib
import errno
import socket
import ssl
import threading
import weakref
from functools import cache
from importlib import metadata
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidMessage, InvalidStatus, WebSocketException
from websockets.frames import CloseCode

from rl_shared.errors import Error, RefusedError
from rl_shared.protocol.link import Link, pin_of
from rl_shared.protocol.rates import MAX_FRAME_BYTES

_CONNECT_TIMEOUT_S, _HANDSHAKE_TIMEOUT_S = 10.0, 30.0
_USE_THE_LINK = "use the whole link that `rl-server link` prints"
_OUT_OF_RESOURCES = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS
_sockets: "weakref.WeakSet[CountingSocket]" = weakref.WeakSet()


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


class _ConnectWithoutRedirects(connect):
    """Takes a redirect for a refusal, so that the token never goes to another address."""

    def process_redirect(self, exc: Exception) -> Exception:
        return exc


async def open_websocket(link: Link, tcp: CountingSocket | None = None) -> Connection:
    """Connects to the server, over `tcp` if it is given. Raises `RefusedError` for a wrong certificate."""
    try:
        # A reverse proxy may know its path only with the final slash.
        if urlsplit(link.url).path.rpartition("/")[2]:
            with contextlib.suppress(InvalidStatus):
                return await _handshake(link, link.url, tcp)
            return await _handshake(link, f"{link.url}/", None)
        return await _handshake(link, link.url, tcp)
    except InvalidStatus as error:
        raise ConnectionError(
            f"the answer was HTTP {error.response.status_code}; if that is from a proxy, "
            "the server must be running behind it, and it must pass WebSockets for this path"
        ) from error


async def _handshake(link: Link, url: str, tcp: CountingSocket | None) -> Connection:
    tcp = tcp or await open_tcp(*link.address)
    try:
        # Compression is off because the payloads are compressed already.
        websocket = await _ConnectWithoutRedirects(
            url,
            sock=tcp,
            ssl=_context(pinned=link.pin is not None) if link.secure else None,
            compression=None,
            proxy=None,
            ping_interval=None,
            user_agent_header=_user_agent(),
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


def is_local_failure(error: Exception) -> bool:
    """Whether the cause is on this machine, such as a lack of memory or a bug, and not the link or server."""
    if isinstance(error, OSError):
        return error.errno in _OUT_OF_RESOURCES
    return not isinstance(error, Error | WebSocketException | asyncio.TimeoutError)


def close_inherited_sockets() -> None:
    """Closes a forked child's copies of the sockets, which would keep the parent's connections open."""
    for each in _sockets:
        each.close()


async def open_tcp(host: str, port: int) -> CountingSocket:
    """Tries each of the host's addresses in turn, and returns the first socket that connects."""
    failure = OSError(f"{host} has no address")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    except (socket.gaierror, UnicodeError):  # The host is a name, and only that lookup needs a thread.
        found = await _look_up(host, port)
    for family, _, _, _, address in found:
        try:
            return await asyncio.wait_for(_connect_to(family, address), _CONNECT_TIMEOUT_S)
        except asyncio.TimeoutError:
            failure = TimeoutError(f"{host} does not answer")
        except OSError as error:
            failure = error
    raise failure


async def _look_up(host: str, port: int) -> list[Any]:
    """Resolves a name on a daemon thread.

    The event loop's own lookup uses an executor, which refuses work once the main thread has ended, and which
    makes the program's exit wait for a slow DNS server.
    """
    result: concurrent.futures.Future[list[Any]] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def resolve() -> None:
        try:
            result.set_result(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        except UnicodeError:
            result.set_exception(socket.gaierror(f"{host!r} is not a valid host name"))
        except Exception as error:
            result.set_exception(error)

    try:
        threading.Thread(target=resolve, name="rl-client lookup", daemon=True).start()
    except RuntimeError:  # Python 3.12 and later start no thread while the program exits.
        resolve()
    return await asyncio.wrap_future(result)


async def _connect_to(family: int, address: Any) -> CountingSocket:
    tcp = CountingSocket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    _sockets.add(tcp)
    try:
        tcp.setblocking(False)
        await asyncio.get_running_loop().sock_connect(tcp, address)
    except BaseException:
        tcp.close()
        raise
    return tcp


@cache
def _user_agent() -> str:
    try:
        return f"rl-client/{metadata.version('rl-client')}"
    except metadata.PackageNotFoundError:  # A frozen game may ship the package without its metadata.
        return "rl-client"


@cache
def _context(*, pinned: bool) -> ssl.SSLContext:
    """Returns the TLS settings. With a pin, `open_websocket` checks the certificate itself."""
    if not pinned:
        return ssl.create_default_context()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
