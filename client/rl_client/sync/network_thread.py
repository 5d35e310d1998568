"""The network thread, which does all of a client's I/O and reconnects until the client is closed."""

import asyncio
import atexit
import contextlib
import logging
import os
import random
import selectors
import sys
import threading
import time
import weakref
from collections.abc import Callable

from websockets.exceptions import WebSocketException

from rl_client.buffer.outbox import Outbox
from rl_client.errors import FORKED
from rl_client.sync.cache import Cache
from rl_client.sync.connect import close_inherited_sockets, describe_error, is_local_failure
from rl_client.sync.connection import Connection
from rl_client.sync.download_lock import DownloadLock
from rl_client.sync.late_steps import TICK_S, LateSteps
from rl_client.sync.league_cache import LeagueCache
from rl_client.sync.lost_play import SAMPLE_EVERY_S, LostPlay
from rl_client.sync.saved_steps import SavedSteps
from rl_client.sync.session import Session
from rl_client.sync.tasks import first_of
from rl_shared.errors import Error, ProtocolError, RefusedError
from rl_shared.protocol.link import Link
from rl_shared.protocol.messages import Message, Welcome

_log = logging.getLogger(__name__)

FLUSH_S = 2.0
"""How long queued steps get to leave when a client closes, unless the game says otherwise."""
_FIRST_RETRY_S, _MAX_RETRY_S = 0.1, 10.0
_MIN_SAVED_STEPS_TO_WARN = 2000
_JOIN_GRACE_S = 10.0
"""How long `join` waits for the thread to end, after the time allowed for flushing."""
_FINAL_REFUSALS = ("token", "version", "spaces", "policy")
"""The refusal codes after which the client stops reconnecting, because a retry cannot succeed."""

_instances: "weakref.WeakValueDictionary[int, NetworkThread]" = weakref.WeakValueDictionary()


class NetworkThread:
    """Runs the network thread, which owns the connection, the cache and the session.

    The game's threads may call `wait_until`, `stop` and `join`, and read the public attributes.
    """

    def __init__(
        self,
        link: Link,
        session: Session,
        outbox: Outbox,
        cache: Cache,
        saved: SavedSteps,
        cache_fallback_s: float,
    ) -> None:
        """Starts the thread.

        A cached policy is used once a connection has failed, or if the server has not answered within
        `cache_fallback_s`.
        """
        self.problem: str | None = None
        """Why the last connection failed or ended, or None once another has succeeded."""
        self._failure: Error | None = None
        """The final refusal or the error that ended the thread, if there was one."""
        self._url = link.url
        self._has_joined = False
        self._session, self._outbox = session, outbox
        self._cache, self._lost_play = cache, LostPlay(session, outbox)
        self._saved, self._late_steps = saved, LateSteps(session.uploader, outbox, saved)
        self._league_cache = LeagueCache(cache.path.with_suffix(".league"), session)
        self._cache_fallback_s = cache_fallback_s
        self._flush_s: float | None = None
        """How long queued uploads get to leave. It is None until `stop` is called."""
        self._download_lock = DownloadLock(cache.path, session.max_download_bps)
        # The default loop on Windows would take over the process's signal wakeup fd, which the game owns.
        # The default selector on Linux is a kernel object, which a forked child would share and could change.
        self._loop = asyncio.SelectorEventLoop(getattr(selectors, "PollSelector", selectors.SelectSelector)())
        self._closing = asyncio.Event()
        self.connection = Connection(
            link, session, self._late_steps, self._closing, self._handle, self._notify_waiters
        )
        self._changed = threading.Condition()
        self._has_ended = False
        self._waiters = 0
        """The number of calls blocked in `wait_until`. They raise a refusal, so it is not logged as well."""
        self._thread = threading.Thread(target=self._run, name="rl-client network", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:
            self._loop.close()
            raise Error(
                f"cannot start the client's thread ({error}). Python 3.12.0 to 3.12.2 start none once the "
                "main thread has ended: upgrade Python, or let the main thread wait for the game"
            ) from error
        _instances[id(self)] = self

    @property
    def download(self) -> tuple[int, int] | None:
        """The received and total bytes of a keyframe download by this game or another on this PC."""
        receiver = self._session.receiver
        return (
            receiver.download if receiver and self._session.connected else self._download_lock.other_download
        )

    @property
    def has_failed(self) -> bool:
        """Whether a refusal or an error has ended the thread for good."""
        return self._failure is not None

    def wait_until(self, condition: Callable[[], bool], timeout_s: float | None) -> bool:
        """Blocks until `condition()` is true, the timeout passes or the network thread ends.

        Returns whether the condition is true. Raises the refusal or error that ended the thread.
        """
        self._call_on_loop(self.connection.wake_sender)
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        with self._changed:
            self._waiters += 1
            while not (satisfied := condition()) and not self._has_ended:
                # Waits are short, because Windows does not deliver Ctrl+C to a thread blocked on a lock.
                left_s = 0.25 if deadline is None else min(0.25, deadline - time.monotonic())
                if left_s <= 0:
                    break
                self._changed.wait(left_s)
            self._waiters -= 1
        if self._failure is not None:
            raise self._failure
        return satisfied

    def stop(self, flush_s: float) -> None:
        """Tells the thread to end, after up to `flush_s` for queued uploads. It does not wait for that."""
        if self._flush_s is None and not self._outbox.is_inherited:
            self._flush_s = flush_s
            self._call_on_loop(self._closing.set)

    def join(self) -> None:
        """Waits for the thread to end. Call `stop` first."""
        # A finaliser may call this on the network thread itself, which cannot join itself.
        if threading.current_thread() is not self._thread:
            self._thread.join((self._flush_s or 0) + _JOIN_GRACE_S)
            if self._failure is not None:  # The game may have played on since the thread ended.
                self._count_unsent()

    def _count_unsent(self) -> None:
        self._session.uploader.close()
        if (saved := self._saved.own_steps) >= _MIN_SAVED_STEPS_TO_WARN:
            _log.warning("%d steps have not reached the server. They are saved for the next start.", saved)
        if lost := self._outbox.demonstrations_dropped:
            _log.warning(
                "The server has not confirmed %d recorded steps. If they were still on their way, "
                "give close() a longer timeout.",
                lost,
            )

    def _call_on_loop(self, function: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has already ended.
            self._loop.call_soon_threadsafe(function)

    def _notify_waiters(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _run(self) -> None:
        try:
            self._session.receiver = self._cache.load()
            self._late_steps.start()
            self._loop.run_until_complete(self._run_until_closed())
            self._late_steps.close()
            if self._failure is None:
                self._count_unsent()
        except BaseException as error:
            self._session.disconnect()
            self.problem = f"the client's network thread has failed with {error!r}; create a new client"
            self._failure = Error(self.problem)
            _log.exception("The client's network thread has failed, so no more steps will be uploaded.")
        finally:
            self._loop.close()
            self._has_ended = True
            self._notify_waiters()

    def _use_cached_policy(self) -> None:
        try:
            self._session.use_cached_policy(self._league_cache.load)
        except ProtocolError as error:
            _log.warning("Doing without the cache in %s: %s", self._cache.path, error)
            self._cache.clear()
        self._notify_waiters()

    async def _run_until_closed(self) -> None:
        await first_of(
            self._stay_connected(),
            self._close_when_told(),
            self._fall_back_on_cache(),
            self._watch_play(),
            self._save_late_steps(),
        )

    async def _close_when_told(self) -> None:
        """Returns when the time for flushing is over. `_stay_connected` returns sooner if all has left."""
        await self._closing.wait()
        self._warn_of_lost_play(closing=True)
        if self._session.connected or self._session.uploader.has_pending_demonstrations:
            await asyncio.sleep(self._flush_s or 0)
        await self.connection.close()

    async def _fall_back_on_cache(self) -> None:
        """Acts with the cached policy if the server has not answered in time."""
        await asyncio.sleep(self._cache_fallback_s)
        self._use_cached_policy()
        await asyncio.Event().wait()

    async def _watch_play(self) -> None:
        while True:
            await asyncio.sleep(SAMPLE_EVERY_S)
            self._warn_of_lost_play(closing=False)

    async def _save_late_steps(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self._late_steps.tick(time.monotonic())

    def _warn_of_lost_play(self, *, closing: bool) -> None:
        if warning := self._lost_play.sample(closing=closing):
            _log.warning("%s", warning)

    async def _stay_connected(self) -> None:
        """Reconnects, with exponential backoff and jitter, until the client is closed or finally refused."""
        retry_s, jitter = _FIRST_RETRY_S, random.Random()
        while True:
            started, was_interrupted = time.monotonic(), False
            try:
                await self._download_lock.acquire()
                self._session.receiver = self._cache.load(self._session.receiver)
                await self.connection.run()
            except Exception as error:
                self._record_failure(error)
                was_interrupted = self._session.caught_up and isinstance(error, OSError | WebSocketException)
            finally:
                self._download_lock.release()
                self._session.disconnect()
            done = self._closing.is_set() and not self._session.uploader.has_pending_demonstrations
            if done or self._failure is not None:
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
            self._failure = error
            if not self._waiters:
                _log.error("%s refused this client, which will not ask again: %s", self._url, problem)
        elif self._closing.is_set() and not is_local_failure(error):
            return
        elif problem != self.problem:
            _log_retry(self._url, error)
        self.problem = problem

    def _handle(self, message: Message) -> None:
        session, before = self._session, self._session.receiver
        try:
            # Before Python 3.13, monotonic() on Windows ticks every 16 ms, which is too coarse for receipts.
            applied = session.receive(message, time.perf_counter())
        except ProtocolError:
            # The session discarded its weights, so they must not be loaded from the cache again.
            if session.receiver is None:
                self._cache.clear()
            raise
        if isinstance(message, Welcome):
            self._late_steps.welcome(message)
        if isinstance(message, Welcome) and message.model and before and before.run == message.run:
            # The server sent the model of the same run again, so it rejects the cached weights.
            self._cache.clear()
            self._league_cache.clear()
        self._league_cache.note(message)
        if applied and session.receiver is not None:
            self._cache.store(session.receiver, applied)
            self._download_lock.write_progress(session.receiver.download)
        if session.caught_up and not session.plays_preview:
            self._download_lock.release()
        self.problem, self._has_joined = None, True


def _log_retry(url: str, error: Exception) -> None:
    """Logs why a connection has failed, and blames the link only if it is the cause."""
    problem = describe_error(error)
    if is_local_failure(error):
        _log.error("The client has failed on this machine (%s); retrying.", problem, exc_info=error)
    elif isinstance(error, ProtocolError):
        _log.warning("Cannot use what %s has sent (%s); retrying.", url, problem)
    elif isinstance(error, RefusedError) and error.code != "certificate":
        _log.warning("%s refused this client for now (%s); retrying.", url, problem)
    else:
        _log.warning("No connection to %s (%s); retrying.", url, problem)


def _all_instances() -> list[NetworkThread]:
    # valuerefs() copies atomically, so this is safe while another thread creates a client.
    return list(filter(None, (reference() for reference in _instances.valuerefs())))


@atexit.register
def _flush_at_exit() -> None:
    """Lets unclosed clients upload their last steps. Exit handlers that the game adds later run before it."""
    running = [each for each in _all_instances() if not each._has_ended]
    with contextlib.suppress(KeyboardInterrupt):
        for each in running:
            each.stop(FLUSH_S)
        for each in running:
            each.join()


def _disable_after_fork() -> None:
    """Makes the clients that a child has inherited raise, since it has none of their threads."""
    close_inherited_sockets()
    for each in _all_instances():
        each._outbox.mark_inherited()
        each.problem, each._has_ended = FORKED, True


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disable_after_fork)
