"""A game in a worker, as the parent sees it: an environment whose calls may fail, but cannot hang."""

import contextlib
import math
import multiprocessing
import threading
import time
from multiprocessing.connection import wait
from typing import Any

from rl_client.envs.loading import Env, EnvSpec
from rl_client.envs.pool import kill_with_parent
from rl_client.envs.pool.worker import Failure, serve
from rl_shared.errors import Error
from rl_shared.spaces.layout import Spaces

_SLICE_S = 0.1
_CLOSE_S = 5.0
_LEAST_MAKE_S = 120.0
"""Starting Python and the program takes far longer than a step."""
_children = threading.Lock()
"""Starting a process reaps any that has ended, which must not happen while another thread does so."""


class WorkerError(Error):
    def __init__(self, text: str, is_mistake: bool = False) -> None:
        super().__init__(text)
        self.is_mistake = is_mistake


class RemoteEnv(Env):
    def __init__(self, spec: EnvSpec, hang_s: float, stopping: threading.Event) -> None:
        self._hang_s, self._stopping, self._hung = hang_s, stopping, False
        # Never fork: the worker would inherit the parent's sockets, locks and half-copied threads.
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(theirs, spec), name="rl-client worker")
        self._leash = contextlib.ExitStack()
        self.answered_at = time.monotonic()
        with theirs, _children:
            self._process.start()

    def make(self) -> Spaces:
        self._leash.enter_context(kill_with_parent.held(self._process.sentinel))
        return Spaces.described(*self._call("make", None))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._call("reset", seed)

    def step(self, action: Any) -> Any:
        return self._call("step", action)

    def close(self) -> None:
        """A game that still answers gets a few seconds to close."""
        self._pipe.close()
        self._end(0 if self._hung else _CLOSE_S)
        self._leash.close()
        with _children:
            self._process.close()

    def _end(self, patience_s: float) -> int | None:
        if self._process.is_alive():
            wait([self._process.sentinel], patience_s)
        with _children:
            self._process.kill()
            self._process.join()
            return self._process.exitcode

    def _call(self, name: str, argument: object) -> Any:
        try:
            self._pipe.send((name, argument))
            self._await_answer(name)
            answer = self._pipe.recv()
        except (EOFError, OSError):
            raise WorkerError(f"its process ended with status {self._end(_CLOSE_S)}") from None
        if isinstance(answer, Failure):
            raise WorkerError(*answer)
        self.answered_at = time.monotonic()
        return answer

    def _await_answer(self, name: str) -> None:
        limit_s = max(self._hang_s, _LEAST_MAKE_S) if name == "make" else self._hang_s
        # Slices are counted and no clock is read, so that hours of sleep are not taken for a hang.
        for _ in range(math.ceil(limit_s / _SLICE_S)):
            if self._pipe.poll(_SLICE_S):
                return
            if self._stopping.is_set():
                raise WorkerError("it was asked to stop")
            # A program that the game started may hold the pipe open.
            if not self._process.is_alive() and not self._pipe.poll():
                raise EOFError
        self._hung = True
        raise WorkerError(f"{name} did not return within {limit_s:g} s (--hang-timeout)")
