"""Carries the session's messages over a WebSocket, under the upload cap, and notices a dead link."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import WebSocketException
from websockets.frames import CloseCode

from rl_client.sync.connect import CountingSocket, open_websocket
from rl_client.sync.late_steps import LateSteps
from rl_client.sync.session import Session
from rl_client.sync.tasks import first_of
from rl_client.sync.upload_window import UploadWindow
from rl_shared.protocol import keepalive, wire
from rl_shared.protocol.link import Link
from rl_shared.protocol.messages import Message, Pulse, Upload
from rl_shared.protocol.rates import Pacer
from rl_shared.weights.replica import MAX_WEIGHTS

_POLL_S = 0.02
"""How often the outbox is polled. Waking this thread instead would make a game's call write to a socket."""
_CLOSE_HANDSHAKE_S = 1.0
_PING_BYTES = 4
_SUSPEND_CHECK_S, _SUSPEND_GAP_S = 1.0, 30.0


class Connection:
    """The link to the server, which has one socket at a time. The network thread owns it.

    Any thread may read its counters.
    """

    def __init__(
        self,
        link: Link,
        session: Session,
        late_steps: LateSteps,
        closing: asyncio.Event,
        on_message: Callable[[Message], None],
        on_change: Callable[[], None],
    ) -> None:
        """Once `closing` is set, it sends what is queued and closes.

        `on_change` is called whenever a message has been received or built.
        """
        self.bytes_sent = 0
        self.bytes_received = 0
        self.socket: ClientConnection | None = None
        self._link, self._session, self._late_steps = link, session, late_steps
        self._closing, self._on_message, self._on_change = closing, on_message, on_change
        self._sender_wakeup = asyncio.Event()

    async def run(self) -> None:
        """Opens a socket and runs its tasks until one of them raises."""
        await self._wait_for_cap(self._cap().handshake_bytes)
        socket, tcp = await open_websocket(self._link)
        self.socket = socket
        try:
            await first_of(
                self._receive(socket),
                _detect_suspend(),
                _detect_dead_link(tcp),
                _leave_end_to_receiver(self._send(socket)),
                _leave_end_to_receiver(self._send_keepalives(socket)),
            )
        finally:
            self.socket = None
            socket.transport.abort()
            answer = socket.protocol.close_rcvd
            if self._closing.is_set() and answer and answer.code == CloseCode.NORMAL_CLOSURE:
                self._session.uploader.confirm_transmitted()

    async def close(self) -> None:
        """Closes the socket normally, so that the server can tell a game that has left from a crash."""
        if self.socket is not None:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.socket.close(), _CLOSE_HANDSHAKE_S)

    def wake_sender(self) -> None:
        self._sender_wakeup.set()

    async def _receive(self, socket: ClientConnection) -> None:
        reader = wire.Reader(max_bytes=5 * MAX_WEIGHTS)
        while True:
            frame = await socket.recv()
            self.bytes_received += len(frame)
            if (message := reader.read(frame)) is not None and not isinstance(message, Pulse):
                self._on_message(message)
                self.wake_sender()
                self._on_change()

    async def _send(self, socket: ClientConnection) -> None:
        await self._transmit(socket, self._session.hello())
        window = self._session.uploader.schedule.window
        window.sent_bare_ping(time.perf_counter())
        await self._ping(socket, window)
        while True:
            self._sender_wakeup.clear()
            flush, started = self._closing.is_set(), time.perf_counter()
            self._late_steps.offer()
            if message := self._session.next_message(started, flush=flush):
                self._on_change()
                await self._transmit(socket, message)
                if isinstance(message, Upload):
                    self._session.uploader.transmitted(message)
                    if window.sent(started, len(message.data) + len(message.demonstrations)):
                        await self._ping(socket, window)
            elif flush and self._session.uploader.drained and not self._late_steps.has_more_to_send:
                return await socket.close()
            else:
                poll = asyncio.get_running_loop().call_later(_POLL_S, self.wake_sender)
                await self._sender_wakeup.wait()
                poll.cancel()

    async def _ping(self, socket: ClientConnection, window: UploadWindow) -> None:
        def note_answer(answer: "asyncio.Future[float]") -> None:
            if not answer.cancelled() and answer.exception() is None:
                window.answered(time.perf_counter())
                self.wake_sender()

        await self._wait_for_cap(_PING_BYTES)
        asyncio.ensure_future(await socket.ping()).add_done_callback(note_answer)

    async def _send_keepalives(self, socket: ClientConnection) -> None:
        idle = keepalive.IdleCounter()
        while True:
            await asyncio.sleep(keepalive.TICK_S)
            if idle.tick(self.bytes_sent) >= keepalive.KEEPALIVE_TICKS:
                await self._transmit(socket, Pulse())

    async def _transmit(self, socket: ClientConnection, message: Message) -> None:
        for frame in wire.frames(wire.encode(message), lambda: self._cap().frame_bytes()):
            await self._wait_for_cap(len(frame))
            await socket.send(frame)
            self.bytes_sent += len(frame)

    async def _wait_for_cap(self, size: int) -> None:
        await asyncio.sleep(self._cap().reserve(size, time.monotonic()))

    def _cap(self) -> Pacer:
        """Returns the upload cap, which the game may replace at any time."""
        cap = self._session.uploader.schedule.cap
        cap.secure |= self._link.secure
        return cap


async def _detect_dead_link(tcp: CountingSocket) -> None:
    """Raises `ConnectionError` once no byte has arrived for the keepalive timeout."""
    silence = keepalive.IdleCounter()
    while silence.tick(tcp.bytes_read) < keepalive.DEAD_TICKS:
        await asyncio.sleep(keepalive.TICK_S)
    raise ConnectionError(
        f"nothing has come from the server for {keepalive.DEAD_TICKS * keepalive.TICK_S:.0f} s"
    )


async def _detect_suspend() -> None:
    """Raises `ConnectionError` after the PC has slept, since a router may have dropped the connection."""
    while True:
        before = time.time()  # Only the wall clock keeps running during sleep on every system.
        await asyncio.sleep(_SUSPEND_CHECK_S)
        if (gap_s := time.time() - before) > _SUSPEND_GAP_S:
            raise ConnectionError(f"this machine was asleep, or its clock jumped, for {gap_s:.0f} s")


async def _leave_end_to_receiver(sender: Awaitable[None]) -> None:
    """Runs a sender, which never ends the connection: after a failed send, a refusal may still be unread."""
    with contextlib.suppress(WebSocketException):
        await sender
    await asyncio.Event().wait()
