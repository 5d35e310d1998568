"""The network thread, which does all of a client's I/O and reconnects until the client is closed."""

import asyncio
import contextlib
import logging
import random
import threading
import time
from collections.abc import Callable
from typing import Any

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import WebSocketException

from rl_client.sync.cache import Cache
from rl_client.sync.connect import CountingSocket, describe_error, open_websocket
from rl_client.sync.download_lock import DownloadLock
from rl_client.sync.session import Session
from rl_client.sync.weight_receiver import Weights
from rl_shared.errors import Error, ProtocolError, RefusedError
from rl_shared.protocol import keepalive, wire
from rl_shared.protocol.link import Link
from rl_shared.protocol.messages import Message, Pulse, Upload, Welcome
from rl_shared.protocol.rates import Pacer
from rl_shared.weights.replica import MAX_WEIGHTS

_log = logging.getLogger(__name__)

_POLL_S = 0.02
"""How often the outbox is polled. Waking this thread instead would make a game's call write to a socket."""
_FIRST_RETRY_S, _MAX_RETRY_S = 0.1, 10.0
_JOIN_GRACE_S = 10.0
"""How long `close` waits for the thread to end, after the time allowed for flushing."""
_SUSPEND_CHECK_S, _SUSPEND_GAP_S = 1.0, 30.0
_FINAL_REFUSALS = ("token", "version", "spaces", "policy")
"""The refusal codes after which the client stops reconnecting, because a retry cannot succeed."""


class NetworkThread:
    """Runs the network thread, which owns the socket, the cache and the session.

    The game's threads may call `wait_until` and `close`, and read the public attributes.
    """

    def __init__(self, link: Link, session: Session, cache: Cache, cache_fallback_s: float) -> None:
        """Starts the thread.

        A cached policy is used once a connection has failed, or if the server has not answered within
        `cache_fallback_s`.
        """
        self.bytes_sent = 0
        self.bytes_received = 0
        self.problem: str | None = None
        """Why the last connection failed or ended, or None once another has succeeded."""
        self.refusal: RefusedError | None = None
        """The refusal that made the client stop reconnecting, if there was one."""
        self._link, self._url = link, link.url
        self._has_joined = False
        self._session = session
        self._cache = cache
        self._cache_fallback_s = cache_fallback_s
        self._flush_s = 0.0
        self._pacer = Pacer(None, secure=link.secure)
        self._download_lock = DownloadLock(cache.path, session.max_download_bps)
        # The default loop on Windows would take over the process's signal wakeup fd, which the game owns.
        self._loop = asyncio.SelectorEventLoop()
        self._wake_sender = asyncio.Event()
        self._closing = asyncio.Event()
        self._changed = threading.Condition()
        self.has_ended = False
        self._waiters = 0
        """The number of calls blocked in `wait_until`. They raise a refusal, so it is not logged as well."""
        self._thread = threading.Thread(target=self._run, name="rl-client network", daemon=True)
        self._thread.start()

    @property
    def download(self) -> tuple[int, int] | None:
        """The received and total bytes of a keyframe download by this game or another on this PC."""
        receiver = self._session.receiver
        return (
            receiver.download if receiver and self._session.connected else self._download_lock.other_download
        )

    def wait_until(self, condition: Callable[[], bool], timeout_s: float | None) -> bool:
        """Blocks until `condition()` is true, the timeout passes or the network thread ends.

        Returns whether the condition is true. Raises `RefusedError` after a final refusal.
        """
        self._call_on_loop(self._wake_sender.set)
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        with self._changed:
            self._waiters += 1
            while not (satisfied := condition()) and not self.has_ended:
                # Waits are short, because Windows does not deliver Ctrl+C to a thread blocked on a lock.
                left_s = 0.25 if deadline is None else min(0.25, deadline - time.monotonic())
                if left_s <= 0:
                    break
                self._changed.wait(left_s)
            self._waiters -= 1
        if self.refusal is not None:
            raise self.refusal
        return satisfied

    def close(self, flush_s: float) -> None:
        """Allows up to `flush_s` for queued uploads, and then stops the thread."""
        self._flush_s = flush_s
        self._call_on_loop(self._closing.set)
        # A finaliser may call this on the network thread itself, which cannot join itself.
        if threading.current_thread() is not self._thread:
            self._thread.join(flush_s + _JOIN_GRACE_S)

    def _call_on_loop(self, function: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has already ended.
            self._loop.call_soon_threadsafe(function)

    def _notify_waiters(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _run(self) -> None:
        try:
            self._session.receiver = self._cache.load()
            self._loop.run_until_complete(self._run_until_closed())
        except Exception as error:
            self.problem = f"the network thread stopped: {error!r}"
            _log.exception("The network thread stopped")
        finally:
            self._loop.close()
            self.has_ended = True
            self._notify_waiters()

    def _use_cached_policy(self) -> None:
        self._session.use_cached_policy()
        self._notify_waiters()

    async def _run_until_closed(self) -> None:
        self._loop.call_later(self._cache_fallback_s, self._use_cached_policy)
        work, closing = asyncio.create_task(self._stay_connected()), asyncio.create_task(self._closing.wait())
        await asyncio.wait((work, closing), return_when=asyncio.FIRST_COMPLETED)
        if self._session.connected or self._session.uploader.has_pending_demonstrations:
            await asyncio.wait((work,), timeout=self._flush_s)
        await _cancel(*(task for task in asyncio.all_tasks() if task is not asyncio.current_task()))
        if not work.cancelled():
            work.result()

    async def _stay_connected(self) -> None:
        """Reconnects, with exponential backoff and jitter, until the client is closed or finally refused."""
        retry_s, jitter = _FIRST_RETRY_S, random.Random()
        while True:
            started, was_interrupted = time.monotonic(), False
            try:
                await self._download_lock.acquire()
                self._session.receiver = self._cache.load(self._session.receiver)
                await self._run_connection()
            except Exception as error:
                self._record_failure(error)
                was_interrupted = self._session.caught_up and isinstance(error, OSError | WebSocketException)
            finally:
                self._download_lock.release()
                self._session.disconnect()
            done = self._closing.is_set() and not self._session.uploader.has_pending_demonstrations
            if done or self.refusal is not None:
                return
            self._use_cached_policy()
            was_stable = time.monotonic() - started > _MAX_RETRY_S
            first_s = max(_FIRST_RETRY_S, self._session.retry_s)
            retry_s = min(first_s if was_stable or was_interrupted else 1.5 * retry_s, _MAX_RETRY_S)
            await asyncio.sleep(retry_s * jitter.uniform(0.5, 1))

    def _record_failure(self, error: Exception) -> None:
        problem = describe_error(error)
        # A wrong certificate on the first connection means a wrong join link. Later it may be temporary, such
        # as a captive portal's login page.
        final = _FINAL_REFUSALS if self._has_joined else (*_FINAL_REFUSALS, "certificate")
        if isinstance(error, RefusedError) and error.code in final:
            self.refusal = error
            if not self._waiters:
                _log.error("%s refused this client, which will not ask again: %s", self._url, problem)
        elif self._closing.is_set():
            return
        elif problem != self.problem:
            expected = isinstance(error, Error | OSError | WebSocketException | asyncio.TimeoutError)
            _log.warning("No connection to %s (%s); retrying.", self._url, problem, exc_info=not expected)
        self.problem = problem

    async def _run_connection(self) -> None:
        """Opens one connection and runs its tasks until one of them raises."""
        await asyncio.sleep(self._current_pacer().reserve(self._pacer.handshake_bytes, time.monotonic()))
        socket, tcp = await open_websocket(self._link)
        work = (
            self._receive(socket),
            _detect_suspend(),
            _detect_dead_link(tcp),
            self._send(socket),
            self._send_keepalives(socket),
        )
        tasks = [asyncio.create_task(each) for each in work]
        try:
            # The sending tasks suppress their WebSocket errors, because after a failed send a refusal may
            # still be waiting to be read.
            await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
            await next(task for task in tasks if task.done())
        finally:
            socket.transport.abort()
            await _cancel(*tasks)

    async def _receive(self, socket: ClientConnection) -> None:
        reader = wire.Reader(max_bytes=5 * MAX_WEIGHTS)
        while True:
            frame = await socket.recv()
            self.bytes_received += len(frame)
            if (message := reader.read(frame)) is not None and not isinstance(message, Pulse):
                self._handle(message)
                self.problem, self._has_joined = None, True
                self._wake_sender.set()
                self._notify_waiters()

    def _handle(self, message: Message) -> None:
        session, before = self._session, self._session.receiver
        try:
            # Before Python 3.13, monotonic() on Windows ticks every 16 ms, which is too coarse for receipts.
            session.receive(message, time.perf_counter())
        except ProtocolError:
            # The session discarded its weights, so they must not be loaded from the cache again.
            if session.receiver is None:
                self._cache.clear()
            raise
        if isinstance(message, Welcome) and message.model and before and before.run == message.run:
            # The server sent the model of the same run again, so it rejects the cached weights.
            self._cache.clear()
        if isinstance(message, Weights) and session.receiver is not None:
            self._cache.store(session.receiver, message)
            self._download_lock.write_progress(session.receiver.download)
        if session.caught_up:
            self._download_lock.release()

    async def _send(self, socket: ClientConnection) -> None:
        with contextlib.suppress(WebSocketException):
            await self._transmit(socket, self._session.hello())
            while True:
                self._wake_sender.clear()
                flush = self._closing.is_set()
                if message := self._session.next_message(time.monotonic(), flush=flush):
                    self._notify_waiters()
                    await self._transmit(socket, message)
                    if isinstance(message, Upload):
                        self._session.uploader.transmitted(message)
                elif flush and self._session.uploader.drained:
                    return await socket.close()
                else:
                    poll = self._loop.call_later(_POLL_S, self._wake_sender.set)
                    await self._wake_sender.wait()
                    poll.cancel()

    async def _send_keepalives(self, socket: ClientConnection) -> None:
        idle = keepalive.IdleCounter()
        with contextlib.suppress(WebSocketException):
            while True:
                await asyncio.sleep(keepalive.TICK_S)
                if idle.tick(self.bytes_sent) >= keepalive.KEEPALIVE_TICKS:
                    await self._transmit(socket, Pulse())

    async def _transmit(self, socket: ClientConnection, message: Message) -> None:
        for frame in wire.frames(wire.encode(message), lambda: self._current_pacer().frame_bytes()):
            await asyncio.sleep(self._current_pacer().reserve(len(frame), time.monotonic()))
            await socket.send(frame)
            self.bytes_sent += len(frame)

    def _current_pacer(self) -> Pacer:
        """Returns the pacer, updated to the upload cap, which the game may change at any time."""
        self._pacer.bps = self._session.uploader.max_bps
        return self._pacer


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


async def _cancel(*tasks: "asyncio.Task[Any]") -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
