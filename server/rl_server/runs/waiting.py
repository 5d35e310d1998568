"""Waits for an event, with a timeout."""

import asyncio
import contextlib


async def wait_at_most(event: asyncio.Event, timeout_s: float) -> bool:
    """Returns whether the event is set."""
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(event.wait(), timeout_s)
    return event.is_set()
