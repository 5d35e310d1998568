"""The link thread: it owns the socket, the cache and the session, and reconnects for as long as it lives."""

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
"""The outbox is polled, since waking this thread would make a game's call write to a socket."""
_FIRST_RETRY_S, _LAST_RETRY_S = 0.1, 10.0
_LAST_WRITE_S = 10.0
_WATCH_S, _ASLEEP_S = 1.0, 30.0
_FINAL_REFUSALS = ("token", "version", "spaces", "policy")
"""Asking again cannot change these answers."""


class Connection:
    def __init__(self, link: Link, session: Session, cache: Cache, patience_s: float) -> None:
        """A cached policy is used once a connection has failed, or been silent for `patience_s`."""
        self.bytes_sent = 0
        self.bytes_received = 0
        self.problem: str | None = None
        """Why the last connection ended, until another one succeeds."""
        self.refusal: RefusedError | None = None
        self._link, self._url = link, link.url
        self._has_joined = False
        self._session = session
        self._cache = cache
        self._patience_s = patience_s
        self._flush_s = 0.0
        self._pacer = Pacer(None, secure=link.secure)
        self._turn = DownloadLock(cache.path, session.max_download_bps)
        # Windows's default loop would take over the process's signal wakeups, which are the game's.
        self._loop = asyncio.SelectorEventLoop()
        self._nudged = asyncio.Event()
        self._closing = asyncio.Event()
        self._changed = threading.Condition()
        self.has_ended = False
        self._waiters = 0
        """Calls blocked in `wait_until`. They raise a refusal, so it needs no log line."""
        self._thread = threading.Thread(target=self._run, name="rl-client link", daemon=True)
        self._thread.start()

    @property
    def download(self) -> tuple[int, int] | None:
        """Bytes so far and in all of a keyframe that is coming, to this game or to another on this PC."""
        receiver = self._session.receiver
        return receiver.download if receiver and self._session.connected else self._turn.awaited

    def wait_until(self, holds: Callable[[], bool], timeout_s: float | None) -> bool:
        """Blocks until `holds()`, the timeout, or the end of this thread. Raises if the server refused."""
        self._call(self._nudged.set)
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        with self._changed:
            self._waiters += 1
            while not (held := holds()) and not self.has_ended:
                # In slices, because Windows does not deliver Ctrl+C to a thread that waits for a lock.
                left_s = 0.25 if deadline is None else min(0.25, deadline - time.monotonic())
                if left_s <= 0:
                    break
                self._changed.wait(left_s)
            self._waiters -= 1
        if self.refusal is not None:
            raise self.refusal
        return held

    def close(self, flush_s: float) -> None:
        self._flush_s = flush_s
        self._call(self._closing.set)
        if threading.current_thread() is not self._thread:  # The garbage collector runs on any thread.
            self._thread.join(flush_s + _LAST_WRITE_S)

    def _call(self, function: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has already ended.
            self._loop.call_soon_threadsafe(function)

    def _announce(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _run(self) -> None:
        try:
            self._session.receiver = self._cache.load()
            self._loop.run_until_complete(self._live())
        except Exception as error:
            self.problem = f"the link thread stopped: {error!r}"
            _log.exception("The link thread stopped")
        finally:
            self._loop.close()
            self.has_ended = True
            self._announce()

    def _fall_back(self) -> None:
        self._session.fall_back()
        self._announce()

    async def _live(self) -> None:
        self._loop.call_later(self._patience_s, self._fall_back)
        work, closing = asyncio.create_task(self._stay_connected()), asyncio.create_task(self._closing.wait())
        await asyncio.wait((work, closing), return_when=asyncio.FIRST_COMPLETED)
        if self._session.connected or self._session.uploader.owes_demonstrations:
            await asyncio.wait((work,), timeout=self._flush_s)
        await _cancel(*(task for task in asyncio.all_tasks() if task is not asyncio.current_task()))
        if not work.cancelled():
            work.result()

    async def _stay_connected(self) -> None:
        retry_s, jitter = _FIRST_RETRY_S, random.Random()
        while True:
            started, only_cut = time.monotonic(), False
            try:
                await self._turn.take()
                self._session.receiver = self._cache.load(self._session.receiver)
                await self._converse()
            except Exception as error:
                self._report(error)
                only_cut = self._session.caught_up and isinstance(error, OSError | WebSocketException)
            finally:
                self._turn.give_up()
                self._session.disconnect()
            done = self._closing.is_set() and not self._session.uploader.owes_demonstrations
            if done or self.refusal is not None:
                return
            self._fall_back()
            lasted = time.monotonic() - started > _LAST_RETRY_S
            first_s = max(_FIRST_RETRY_S, self._session.retry_s)
            retry_s = min(first_s if lasted or only_cut else 1.5 * retry_s, _LAST_RETRY_S)
            await asyncio.sleep(retry_s * jitter.uniform(0.5, 1))

    def _report(self, error: Exception) -> None:
        problem = describe_error(error)
        # A wrong certificate at the start is a wrong link. Later it may be a passing login page.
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

    async def _converse(self) -> None:
        await asyncio.sleep(self._capped().reserve(self._pacer.handshake_bytes, time.monotonic()))
        socket, ear = await open_websocket(self._link)
        work = self._receive(socket), _awake(), _listening(ear), self._send(socket), self._pulse(socket)
        tasks = [asyncio.create_task(each) for each in work]
        try:
            # The sender never decides that it is over: after a failed send, a refusal may still be unread.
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
                self._accept(message)
                self.problem, self._has_joined = None, True
                self._nudged.set()
                self._announce()

    def _accept(self, message: Message) -> None:
        session, before = self._session, self._session.receiver
        try:
            # Before Python 3.13, monotonic() on Windows ticks only every 16 ms: too coarse to time a link.
            session.receive(message, time.perf_counter())
        except ProtocolError:
            if session.receiver is None:  # It has given up its weights, and must not get them back from disk.
                self._cache.clear()
            raise
        if isinstance(message, Welcome) and message.model and before and before.run == message.run:
            self._cache.clear()  # The server has disowned these weights, though they are of its run.
        if isinstance(message, Weights) and session.receiver is not None:
            self._cache.store(session.receiver, message)
            self._turn.show_progress(session.receiver.download)
        if session.caught_up:
            self._turn.give_up()

    async def _send(self, socket: ClientConnection) -> None:
        with contextlib.suppress(WebSocketException):
            await self._transmit(socket, self._session.hello())
            while True:
                self._nudged.clear()
                flush = self._closing.is_set()
                if message := self._session.next_message(time.monotonic(), flush=flush):
                    self._announce()
                    await self._transmit(socket, message)
                    if isinstance(message, Upload):
                        self._session.uploader.transmitted(message)
                elif flush and self._session.uploader.drained:
                    return await socket.close()
                else:
                    poll = self._loop.call_later(_POLL_S, self._nudged.set)
                    await self._nudged.wait()
                    poll.cancel()

    async def _pulse(self, socket: ClientConnection) -> None:
        quiet = keepalive.IdleCounter()
        with contextlib.suppress(WebSocketException):
            while True:
                await asyncio.sleep(keepalive.TICK_S)
                if quiet.tick(self.bytes_sent) >= keepalive.KEEPALIVE_TICKS:
                    await self._transmit(socket, Pulse())

    async def _transmit(self, socket: ClientConnection, message: Message) -> None:
        for frame in wire.frames(wire.encode(message), lambda: self._capped().frame_bytes()):
            await asyncio.sleep(self._capped().reserve(len(frame), time.monotonic()))
            await socket.send(frame)
            self.bytes_sent += len(frame)

    def _capped(self) -> Pacer:
        self._pacer.bps = self._session.uploader.max_bps
        return self._pacer


async def _listening(ear: CountingSocket) -> None:
    silence = keepalive.IdleCounter()
    while silence.tick(ear.bytes_read) < keepalive.DEAD_TICKS:
        await asyncio.sleep(keepalive.TICK_S)
    raise ConnectionError(
        f"nothing has come from the server for {keepalive.DEAD_TICKS * keepalive.TICK_S:.0f} s"
    )


async def _awake() -> None:
    """Raises once the PC has slept. Meanwhile a router may have forgotten the connection, and told no one."""
    while True:
        before = time.time()  # Only this clock goes on through sleep on every system.
        await asyncio.sleep(_WATCH_S)
        if (gap_s := time.time() - before) > _ASLEEP_S:
            raise ConnectionError(f"this machine was asleep, or its clock jumped, for {gap_s:.0f} s")


async def _cancel(*tasks: "asyncio.Task[Any]") -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
