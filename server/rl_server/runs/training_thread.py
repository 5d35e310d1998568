"""Hands work to a training thread. Each policy has one, and another builds new policies."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from rl_server.runs.workers import Workers
from rl_server.training.interface import StoppingError
from rl_server.training.turns import Turns

_Result = TypeVar("_Result")


class TrainingThread:
    """The event loop's handle on one thread, which runs one job at a time, in turns with the others."""

    def __init__(self, turns: Turns) -> None:
        self.turns, self._executor = turns, Workers("trainer")
        self._closed = False

    @property
    def busy_since(self) -> float | None:
        return self._executor.busy_since

    async def run(self, function: Callable[[], _Result]) -> _Result:
        if self._closed:
            raise StoppingError
        job = self._executor.submit(partial(self._run_in_turn, function))
        try:
            return await asyncio.wrap_future(job)
        except asyncio.CancelledError:
            if self._closed and job.cancelled():
                raise StoppingError from None
            raise

    def close(self) -> None:
        """Makes every job that has not begun raise `StoppingError`."""
        self._closed = True
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _run_in_turn(self, function: Callable[[], _Result]) -> _Result:
        with self.turns.taken():
            if self._closed:
                raise StoppingError
            return function()
