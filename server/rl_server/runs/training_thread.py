"""Hands work to the training thread.

All policies share one, because the ONNX exporter and the global random generators are not thread-safe.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rl_server.training.interface import StoppingError
from rl_shared.errors import Error

_Result = TypeVar("_Result")


class TrainingThread:
    """The event loop's handle on the training thread, which runs one job at a time."""

    def __init__(self) -> None:
        self.busy_since: float | None = None
        """When the running job began, by `time.monotonic()`. None while the thread is idle."""
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="trainer")
        self._closed = False

    async def run(self, function: Callable[[], _Result]) -> _Result:
        if self._closed:
            raise StoppingError
        job = self._executor.submit(self._run_job, function)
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

    def _run_job(self, function: Callable[[], _Result]) -> _Result:
        self.busy_since = time.monotonic()
        try:
            return function()
        except SystemExit as error:  # The user's own code may call this, and it would end the event loop.
            raise Error(f"it called sys.exit({error.code!r})") from error
        finally:
            self.busy_since = None
