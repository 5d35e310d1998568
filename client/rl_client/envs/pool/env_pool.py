"""Keeps every worker playing. Each has a thread here that starts it, acts for it and restarts it."""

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
from rl_client.envs.play import Pace, Steps, play
from rl_client.envs.pool.remote_env import RemoteEnv, WorkerError
from rl_client.episode import Episode
from rl_shared.errors import Error, InputError
from rl_shared.spaces.layout import Spaces

_log = logging.getLogger(__name__)

_FIRST_RETRY_S, _LAST_RETRY_S = 0.5, 60.0
_SLICE_S = 0.1
"""Windows does not deliver Ctrl+C to a thread that waits for a lock, so the main thread waits in slices."""


class _Orders(NamedTuple):
    start: Callable[[], Episode]
    pace: Pace
    seed: int | None
    tickets: threading.Semaphore
    """One for each episode that may still start. Taking the first to end would favour short ones."""


class EnvPool:
    def __init__(self, specs: Mapping[str, EnvSpec], *, start_s: float, hang_s: float) -> None:
        """Returns once one game is made, and takes its spaces. The log calls each game by its key."""
        self._hang_s = hang_s
        self._spaces: Spaces | None = None
        self._choosing = threading.Lock()
        self._orders: _Orders | None = None
        self._ordered, self._stopping = threading.Event(), threading.Event()
        self._news: queue.SimpleQueue[float | BaseException | None] = queue.SimpleQueue()
        """Each episode's return, and any error that a restart cannot mend."""
        self._problem = "none has answered"
        self._threads = [
            threading.Thread(target=self._keep, args=(*named, index, len(specs)), daemon=True)
            for index, named in enumerate(specs.items())
        ]
        try:
            for thread in self._threads:
                thread.start()
            spaces = self._first_spaces(start_s)
        except BaseException:
            self.close()
            raise
        self.observation_space, self.action_space = spaces.observation, spaces.action

    def play(self, start: Callable[[], Episode], pace: Pace, seed: int | None, episodes: int | None) -> Steps:
        """Yields a return as an episode ends, and None now and then. Leaving it closes the games."""
        self._orders = _Orders(
            start, pace, seed, threading.Semaphore(sys.maxsize if episodes is None else episodes)
        )
        self._ordered.set()
        try:
            while True:
                yield self._next_news()
        finally:
            self.close()

    def close(self) -> None:
        self._stopping.set()
        self._ordered.set()
        for thread in self._threads:
            while thread.is_alive():
                thread.join(_SLICE_S)

    def _first_spaces(self, start_s: float) -> Spaces:
        deadline = time.monotonic() + start_s
        while self._spaces is None:
            self._next_news()
            if self._spaces is None and time.monotonic() > deadline:
                raise Error(f"no game was made within {start_s:g} s (--timeout); {self._problem}")
        return self._spaces

    def _next_news(self) -> float | None:
        try:
            news = self._news.get(timeout=_SLICE_S)
        except queue.Empty:
            return None
        if isinstance(news, BaseException):
            raise news
        return news

    def _keep(self, name: str, spec: EnvSpec, index: int, count: int) -> None:
        retry_s = _FIRST_RETRY_S
        # No two lives, of one worker or of two, get the same seed.
        for life in itertools.count(index, count):
            started, env = time.monotonic(), None
            try:
                with contextlib.closing(RemoteEnv(spec, self._hang_s, self._stopping)) as env:
                    self._work(env, life)
                return
            except (WorkerError, InputError, OSError) as error:
                if self._stopping.is_set():
                    return
                if self._spaces is None and isinstance(error, WorkerError) and error.is_mistake:
                    self._news.put(error)
                    return
                if env is not None and env.answered_at - started > _LAST_RETRY_S:
                    retry_s = _FIRST_RETRY_S
                self._problem = f"{name}: {error}"
                _log.warning("Restarting %s in %g s, because %s", name, retry_s, error)
            except BaseException as error:
                self._news.put(error)
                return
            if self._stopping.wait(retry_s):
                return
            retry_s = min(2 * retry_s, _LAST_RETRY_S)

    def _work(self, env: RemoteEnv, life: int) -> None:
        self._agree(env.make())
        self._ordered.wait()
        if (orders := self._orders) is None:
            return
        ready = orders.pace()

        def ready_or_rest() -> bool:
            if not (is_ready := ready()):  # A finished server says so at once, and this loop would spin.
                self._stopping.wait(_SLICE_S)
            return is_ready and not self._stopping.is_set()

        seed = None if orders.seed is None else orders.seed + life
        with contextlib.closing(play(env, orders.start, ready_or_rest, seed)) as steps:
            while not self._stopping.is_set():
                if orders.tickets.acquire(timeout=_SLICE_S):
                    self._play_one(steps, orders.tickets)

    def _play_one(self, steps: Steps, tickets: threading.Semaphore) -> None:
        try:
            total = next(total for total in steps if total is not None or self._stopping.is_set())
        except BaseException:
            tickets.release()
            raise
        self._news.put(total)

    def _agree(self, spaces: Spaces) -> None:
        with self._choosing:
            first = self._spaces = self._spaces or spaces
        if found := first.difference(spaces.observation, spaces.action):
            raise WorkerError("{} is {!s} in it, but {!s} in the first game that was made".format(*found))
