"""Games on one PC join one at a time, so the first downloads the weights and the rest find them on disk."""

import asyncio
import contextlib
import time

from filelock import FileLock, Timeout

from rl_client.cache import Cache

_POLL_S = 0.05
_PATIENCE_S = 20.0
"""For a game that has the turn and gets nowhere, such as one stopped in a debugger."""


class Turn:
    def __init__(self, cache: Cache, max_download_bps: int | None) -> None:
        self._cache = cache
        # The system frees the lock if its game dies. A game does not wait for one with another cap.
        self._lock = FileLock(cache.path.with_suffix(f".{max_download_bps or 0}.lock"))

    async def take(self) -> None:
        """Returns with the turn, or without it if waiting is no use."""
        progress, since = None, time.monotonic()
        while time.monotonic() - since < _PATIENCE_S:
            try:
                self._lock.acquire(blocking=False)
                return
            except Timeout:
                await asyncio.sleep(_POLL_S)
            except (OSError, NotImplementedError):  # The folder is not writable, or cannot hold locks.
                return
            if (newer := self._cache.progress()) != progress:
                progress, since = newer, time.monotonic()

    def give_up(self) -> None:
        with contextlib.suppress(OSError):
            self._lock.release()
