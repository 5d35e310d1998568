"""Games on one PC join one at a time, so the first downloads the weights and the rest find them on disk."""

import asyncio
import contextlib
import time
from pathlib import Path

from filelock import FileLock, Timeout

_POLL_S = 0.05
_PATIENCE_S = 20.0
"""For a game that has the turn and gets nowhere, such as one stopped in a debugger."""


class DownloadLock:
    def __init__(self, cache: Path, max_download_bps: int | None) -> None:
        # The system frees the lock if its game dies. A game does not wait for one with another cap.
        self._lock = FileLock(cache.with_suffix(f".{max_download_bps or 0}.lock"))
        self._pulse = cache.with_suffix(f".{max_download_bps or 0}.pulse")
        self.awaited: tuple[int, int] | None = None
        """Bytes so far and in all of another game's download, while this one waits for it."""

    async def take(self) -> None:
        """Returns with the turn, or without it if waiting is no use."""
        try:
            await self._wait()
        finally:
            self.awaited = None

    async def _wait(self) -> None:
        pulse, since = None, time.monotonic()
        while time.monotonic() - since < _PATIENCE_S:
            try:
                self._lock.acquire(blocking=False)
                return
            except Timeout:
                await asyncio.sleep(_POLL_S)
            except (OSError, NotImplementedError):  # The folder is not writable, or cannot hold locks.
                return
            with contextlib.suppress(OSError, ValueError):
                if (newer := self._pulse.stat().st_mtime_ns) != pulse:
                    pulse, since = newer, time.monotonic()
                done, size = map(int, self._pulse.read_text().split())
                self.awaited = (done, size) if done < size else None

    def show_progress(self, download: tuple[int, int] | None = None) -> None:
        if self._lock.is_locked:
            with contextlib.suppress(OSError):
                self._pulse.write_text("{} {}".format(*download or (0, 0)))

    def give_up(self) -> None:
        with contextlib.suppress(OSError):
            self._lock.release()
