"""Runs the network thread's coroutines side by side."""

import asyncio
from collections.abc import Coroutine
from typing import Any

_CANCEL_AGAIN_S = 0.5


async def first_of(*work: Coroutine[Any, Any, None]) -> None:
    """Runs the coroutines until one returns or raises, does the same, and cancels the others."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            if task.done():
                task.result()
    finally:
        # Before Python 3.12, `asyncio.wait_for` loses a cancellation that comes just as its work ends.
        while running := [task for task in tasks if task.cancel()]:
            await asyncio.wait(running, timeout=_CANCEL_AGAIN_S)
        await asyncio.gather(*tasks, return_exceptions=True)
