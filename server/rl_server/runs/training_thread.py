"""Hands work to the training thread.

All policies share one, because the ONNX exporter and the global random generators are not thread-safe.
"""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from rl_server.runs.workers import Workers
from rl_server.training.interface import StoppingError

_Result = TypeVar("_Result")


class TrainingThread:
    """The event loop's handle on the training thread, which runs one job at a time."""

    def __init__(self) -> None:
        self._executor = Workers("trainer")
        self._closed = False
        self.urgent_jobs = 0
        """How many jobs are waiting or running that replay must give way to. Any thread may read it."""

    @property
    def busy_since(self) -> float | None:
        return self._executor.busy_since

    async def run(self, function: Callable[[], _Result], *, urgent: bool = True) -> _Result:
        if self._closed:
            raise StoppingError
        job = self._executor.submit(function)
        self.urgent_jobs += urgent
        try:
            return await asyncio.wrap_future(job)
        except asyncio.CancelledError:
            if self._closed and job.cancelled():
                raise StoppingError from None
            raise
        finally:
            self.urgent_jobs -= urgent

    def close(self) -> None:
        """Makes every job that has not begun raise `StoppingError`."""
        self._closed = True
        self._executor.shutdown(wait=False, cancel_futures=True)
