"""Reports to the server's health what no task is in a position to report: hangs and uncaught exceptions."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from rl_server.runs.health import Health, HealthMonitor
from rl_server.runs.workers import Workers
from rl_shared.errors import Error

_CHECK_EVERY_S, _HUNG_AFTER_S = 0.5, 600.0


async def watch_for_hangs(pools: Sequence[Workers], monitor: HealthMonitor) -> None:
    """Runs for as long as the server does. The training thread has its own test, which knows its progress."""
    while True:
        await asyncio.sleep(_CHECK_EVERY_S)
        overdue = time.monotonic() - _HUNG_AFTER_S
        if hung := [
            each.name for each in pools if (since := each.busy_since) is not None and since < overdue
        ]:
            cause = f"a job for {' and '.join(hung)} has run for over {_HUNG_AFTER_S:.0f} s. Check the disk"
            monitor.report(Health.WORKER_HUNG, Error(cause))
        else:
            monitor.clear(Health.WORKER_HUNG)


@contextlib.contextmanager
def reporting_uncaught(monitor: HealthMonitor) -> Iterator[None]:
    """Reports exceptions from the running loop's callbacks and unawaited tasks, and from plain threads."""
    loop, earlier_hook = asyncio.get_running_loop(), threading.excepthook

    def from_loop(_: object, context: dict[str, Any]) -> None:
        # An error in a transport ends only that connection, and its peer needs no token to try for one.
        if isinstance(error := context.get("exception"), Exception) and "transport" not in context:
            monitor.report_crash("the event loop", error)
        else:
            loop.default_exception_handler(context)

    def from_thread(uncaught: threading.ExceptHookArgs) -> None:
        if isinstance(uncaught.exc_value, Exception) and not loop.is_closed():
            loop.call_soon_threadsafe(monitor.report_crash, "a thread", uncaught.exc_value)
        else:
            earlier_hook(uncaught)

    loop.set_exception_handler(from_loop)
    threading.excepthook = from_thread
    try:
        yield
    finally:
        threading.excepthook = earlier_hook
        loop.set_exception_handler(None)
