"""One thread for all policies: neither the ONNX exporter nor RLlib's shuffling can be shared."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rl_server.training.interface import StoppingError
from rl_shared.errors import Error

_Result = TypeVar("_Result")


class TrainingThread:
    def __init__(self) -> None:
        self.busy_since: float | None = None
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="trainer")
        self._closed = False

    async def run(self, function: Callable[[], _Result]) -> _Result:
        if self._closed:
            raise StoppingError
        job = self._executor.submit(self._watched, function)
        try:
            return await asyncio.wrap_future(job)
        except asyncio.CancelledError:
            if self._closed and job.cancelled():
                raise StoppingError from None
            raise

    def close(self) -> None:
        """Whatever has not begun raises `StoppingError`."""
        self._closed = True
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _watched(self, function: Callable[[], _Result]) -> _Result:
        self.busy_since = time.monotonic()
        try:
            return function()
        except SystemExit as error:  # From the user's own code. It would end the event loop.
            raise Error(f"it called sys.exit({error.code!r})") from error
        finally:
            self.busy_since = None
