"""The executor for all work that the event loop hands to another thread."""

import concurrent.futures
import threading
import time
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from rl_shared.errors import Error

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Workers(concurrent.futures.ThreadPoolExecutor):
    """A thread pool that knows how long its jobs have run, and whose jobs fail only with ordinary exceptions.

    Others do harm on the event loop. `SystemExit` ends it, `CancelledError` silently ends the task that waits
    for the job, and `StopIteration` leaves that task waiting for ever.
    """

    def __init__(self, name: str, threads: int | None = 1) -> None:
        super().__init__(threads, thread_name_prefix=name)
        self.name = name
        self._started_by_thread: dict[int, float] = {}

    @property
    def busy_since(self) -> float | None:
        """When the oldest running job began, by `time.monotonic()`. None while no job runs."""
        return min(self._started_by_thread.copy().values(), default=None)

    def submit(
        self, function: Callable[_Arguments, _Result], /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> "concurrent.futures.Future[_Result]":
        return super().submit(self._run_job, lambda: function(*args, **kwargs))

    def _run_job(self, job: Callable[[], _Result]) -> _Result:
        self._started_by_thread[threading.get_ident()] = time.monotonic()
        try:
            return job()
        except SystemExit as error:
            raise Error(f"it called sys.exit({error.code!r})") from error
        except BaseException as error:
            _release_locals(error)
            is_signal = isinstance(error, StopIteration | concurrent.futures.CancelledError)
            if is_signal or not isinstance(error, Exception):
                raise RuntimeError(f"it raised {error!r}") from error
            raise
        finally:
            del self._started_by_thread[threading.get_ident()]


def _release_locals(error: BaseException | None) -> None:
    """A traceback would keep a failed update's tensors until a garbage collection, and so fail the next."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
