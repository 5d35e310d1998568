"""Plays several environments at once, each in its own worker process.

Each worker has a thread in this process that starts it, chooses its actions and restarts it after a failure.
"""

import contextlib
import itertools
import logging
import queue
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from rl_client.envs.loading import EnvSpec
from rl_client.envs.play import ReadyFactory, Steps, checked_reset, play
from rl_client.envs.pool.remote_env import RemoteEnv, WorkerError
from rl_client.episode import Episode
from rl_shared.errors import Error, InputError
from rl_shared.spaces.layout import Spaces

_log = logging.getLogger(__name__)

_FIRST_RETRY_S, _MAX_RETRY_S = 0.5, 60.0
_POLL_S = 0.1
"""The longest single wait. Windows does not deliver Ctrl+C to a thread while it waits for a lock."""


class _PlayRequest(NamedTuple):
    """The arguments of `EnvPool.play`, for the workers' threads."""

    start: Callable[[], Episode]
    make_ready: ReadyFactory
    episodes_left: threading.Semaphore
    """Counts the episodes that may still start. Taking the first few to end would favour short ones."""


class EnvPool:
    """A pool of worker processes with one environment each. The thread that creates it owns it.

    A worker that fails or hangs is restarted with exponential backoff.
    """

    def __init__(
        self, specs: Mapping[str, EnvSpec], seed: int | None, *, start_timeout_s: float, hang_timeout_s: float
    ) -> None:
        """Starts the workers, and waits for the first environment's reset. Its spaces become the pool's.

        The keys of `specs` name the workers in the log. A worker is restarted if one call takes longer than
        `hang_timeout_s`.
        """
        self._seed, self._hang_timeout_s = seed, hang_timeout_s
        self._spaces: Spaces | None = None
        self._spaces_lock = threading.Lock()
        self._request: _PlayRequest | None = None
        self._play_requested, self._stopping = threading.Event(), threading.Event()
        self._results: queue.SimpleQueue[float | BaseException | None] = queue.SimpleQueue()
        """The return of each episode, and any error that restarting a worker cannot fix."""
        self._misfits: set[str] = set()
        """The workers that have shown values which do not fit their own spaces."""
        self._problem = "none has answered"
        self._threads = [
            threading.Thread(target=self._supervise, args=(*named, index, len(specs)), daemon=True)
            for index, named in enumerate(specs.items())
        ]
        try:
            for thread in self._threads:
                thread.start()
            spaces = self._first_spaces(start_timeout_s)
        except BaseException:
            self.close()
            raise
        self.observation_space, self.action_space = spaces.observation, spaces.action

    def play(self, start: Callable[[], Episode], make_ready: ReadyFactory, episodes: int | None) -> Steps:
        """Plays up to `episodes` episodes in all. Closing the generator closes the pool.

        It yields the return when an episode ends, and None whenever no episode has ended for a short time.
        """
        self._request = _PlayRequest(
            start, make_ready, threading.Semaphore(sys.maxsize if episodes is None else episodes)
        )
        self._play_requested.set()
        try:
            while True:
                yield self._next_result()
        finally:
            self.close()

    def close(self) -> None:
        self._stopping.set()
        self._play_requested.set()
        for thread in self._threads:
            while thread.is_alive():
                thread.join(_POLL_S)

    def _first_spaces(self, start_timeout_s: float) -> Spaces:
        deadline = time.monotonic() + start_timeout_s
        while self._spaces is None:
            self._next_result()
            if self._spaces is None and time.monotonic() > deadline:
                raise Error(f"no game was made within {start_timeout_s:g} s (--timeout); {self._problem}")
        return self._spaces

    def _next_result(self) -> float | None:
        try:
            result = self._results.get(timeout=_POLL_S)
        except queue.Empty:
            return None
        if isinstance(result, BaseException):
            raise result
        return result

    def _supervise(self, name: str, spec: EnvSpec, index: int, count: int) -> None:
        """Runs one worker and restarts it after each failure. This is the body of the worker's thread."""
        retry_s = _FIRST_RETRY_S
        # Every start of every worker gets a different seed.
        for seed_offset in itertools.count(index, count):
            started, env = time.monotonic(), None
            try:
                with contextlib.closing(RemoteEnv(spec, self._hang_timeout_s, self._stopping)) as env:
                    self._run_worker(env, spec, None if self._seed is None else self._seed + seed_offset)
                return
            except (WorkerError, InputError, OSError) as error:
                if self._stopping.is_set():
                    return
                if isinstance(error, InputError):
                    self._misfits.add(name)
                is_hopeless = len(self._misfits) == count or getattr(error, "is_input_error", False)
                if self._spaces is None and is_hopeless:
                    self._results.put(error)
                    return
                if env is not None and env.last_reply_at - started > _MAX_RETRY_S:
                    retry_s = _FIRST_RETRY_S
                self._problem = f"{name}: {error}"
                _log.warning("Restarting %s in %g s, because %s", name, retry_s, error)
            except BaseException as error:
                self._results.put(error)
                return
            if self._stopping.wait(retry_s):
                return
            retry_s = min(2 * retry_s, _MAX_RETRY_S)

    def _run_worker(self, env: RemoteEnv, spec: EnvSpec, seed: int | None) -> None:
        spaces = env.make()
        first = checked_reset(env, spec, seed) if self._spaces is None else None
        self._check_spaces(spaces)
        self._play_requested.wait()
        if (request := self._request) is None:
            return
        ready = request.make_ready()

        def ready_or_sleep() -> bool:
            # Once training has finished, ready() returns False at once, so the loop would spin without this
            # wait.
            if not (is_ready := ready()):
                self._stopping.wait(_POLL_S)
            return is_ready and not self._stopping.is_set()

        with contextlib.closing(play(env, request.start, ready_or_sleep, seed, first)) as steps:
            while not self._stopping.is_set():
                if request.episodes_left.acquire(timeout=_POLL_S):
                    self._play_episode(steps, request.episodes_left)

    def _play_episode(self, steps: Steps, episodes_left: threading.Semaphore) -> None:
        try:
            total = next(total for total in steps if total is not None or self._stopping.is_set())
        except BaseException:
            episodes_left.release()
            raise
        self._results.put(total)

    def _check_spaces(self, spaces: Spaces) -> None:
        """Keeps the first environment's spaces, and raises `WorkerError` if a later one's differ."""
        with self._spaces_lock:
            first = self._spaces = self._spaces or spaces
        if found := first.difference(spaces.observation, spaces.action):
            raise WorkerError("{} is {!s} in it, but {!s} in the first game that was made".format(*found))
