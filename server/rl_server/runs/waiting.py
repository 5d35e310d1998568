"""Waiting for an event, but not for ever."""

import asyncio
import contextlib


async def wait_at_most(event: asyncio.Event, timeout_s: float) -> bool:
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(event.wait(), timeout_s)
    return event.is_set()
