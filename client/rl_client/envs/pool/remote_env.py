"""The parent's proxy for an environment in a worker process. Its calls may fail, but they cannot hang."""

import contextlib
import math
import multiprocessing
import threading
import time
from multiprocessing.connection import wait
from typing import Any

from rl_client.envs.adapter import Env
from rl_client.envs.loading import EnvSpec
from rl_client.envs.pool import kill_with_parent
from rl_client.envs.pool.worker import Failure, serve
from rl_shared.errors import Error
from rl_shared.spaces.layout import Spaces

_POLL_S = 0.1
_CLOSE_TIMEOUT_S = 5.0
_MIN_MAKE_TIMEOUT_S = 120.0
"""The least time allowed for `make`. Starting Python and the game takes far longer than a step."""
_process_lock = threading.Lock()
"""Serialises starting and reaping, because `Process.start` also reaps every child that has ended."""


class WorkerError(Error):
    """A worker raised, died or hung. `is_input_error` has the same meaning as in `Failure`."""

    def __init__(self, text: str, is_input_error: bool = False) -> None:
        super().__init__(text)
        self.is_input_error = is_input_error


class RemoteEnv(Env):
    """Starts a worker, and forwards calls to its environment. The pool's thread for that worker owns it."""

    def __init__(self, spec: EnvSpec, hang_timeout_s: float, stopping: threading.Event) -> None:
        self._hang_timeout_s, self._stopping, self._hung = hang_timeout_s, stopping, False
        # A forked worker would inherit the parent's sockets, and locks held by threads that it does not have.
        context = multiprocessing.get_context("spawn")
        self._pipe, worker_pipe = context.Pipe()
        self._process = context.Process(target=serve, args=(worker_pipe, spec), name="rl-client worker")
        self._guard = contextlib.ExitStack()
        self.last_reply_at = time.monotonic()
        with worker_pipe, _process_lock:
            self._process.start()

    def make(self) -> Spaces:
        """Makes the environment in the worker, and returns its spaces. Call it before `reset`."""
        self._guard.enter_context(kill_with_parent.guard_worker(self._process.sentinel))
        spaces = Spaces.described(*self._call("make", None))
        self.observation_space, self.action_space = spaces.observation, spaces.action
        return spaces

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._call("reset", (seed, options))

    def step(self, action: Any) -> Any:
        return self._call("step", action)

    def close(self) -> None:
        """Ends the worker. Unless it has hung, it first gets a few seconds to close its environment."""
        self._pipe.close()
        self._kill(0 if self._hung else _CLOSE_TIMEOUT_S)
        self._guard.close()
        with _process_lock:
            self._process.close()

    def _kill(self, grace_s: float) -> int | None:
        """Waits up to `grace_s` for the worker to exit, then kills it. Returns its exit status."""
        if self._process.is_alive():
            wait([self._process.sentinel], grace_s)
        with _process_lock:
            self._process.kill()
            self._process.join()
            return self._process.exitcode

    def _call(self, name: str, argument: object) -> Any:
        try:
            self._pipe.send((name, argument))
            self._wait_for_reply(name)
            reply = self._pipe.recv()
        except (EOFError, OSError):
            raise WorkerError(f"its process ended with status {self._kill(_CLOSE_TIMEOUT_S)}") from None
        if isinstance(reply, Failure):
            raise WorkerError(*reply)
        self.last_reply_at = time.monotonic()
        return reply

    def _wait_for_reply(self, name: str) -> None:
        limit_s = max(self._hang_timeout_s, _MIN_MAKE_TIMEOUT_S) if name == "make" else self._hang_timeout_s
        # This counts polls instead of reading a clock, so that a suspended machine is not mistaken for a
        # hang.
        for _ in range(math.ceil(limit_s / _POLL_S)):
            if self._pipe.poll(_POLL_S):
                return
            if self._stopping.is_set():
                raise WorkerError("it was asked to stop")
            # A program that the game started may keep the pipe open after the worker has died.
            if not self._process.is_alive() and not self._pipe.poll():
                raise EOFError
        self._hung = True
        raise WorkerError(f"{name} did not return within {limit_s:g} s (--hang-timeout)")
