"""Makes games on one PC join one at a time, so that the first downloads the weights for all of them."""

import asyncio
import contextlib
import time
from pathlib import Path

from filelock import FileLock, Timeout

_POLL_S = 0.05
_STALL_TIMEOUT_S = 20.0
"""How long to wait for a lock holder that makes no progress, such as a game stopped in a debugger."""


class DownloadLock:
    """A file lock that a game holds until it has downloaded the weights. The network thread owns it.

    The holder writes its progress to a file, which the waiting games read.
    """

    def __init__(self, cache: Path, max_download_bps: int | None) -> None:
        # The operating system releases the lock if its holder dies. Each download cap has its own lock, so a
        # game never waits for one with a different cap.
        self._lock = FileLock(cache.with_suffix(f".{max_download_bps or 0}.lock"))
        self._progress_file = cache.with_suffix(f".{max_download_bps or 0}.pulse")
        self.other_download: tuple[int, int] | None = None
        """The received and total bytes of another game's download, while this game waits for it."""

    async def acquire(self) -> None:
        """Waits for the lock. Returns without it if the holder stalls or the folder cannot be locked."""
        try:
            await self._wait()
        finally:
            self.other_download = None

    async def _wait(self) -> None:
        modified_ns, last_progress_at = None, time.monotonic()
        while time.monotonic() - last_progress_at < _STALL_TIMEOUT_S:
            try:
                self._lock.acquire(blocking=False)
                return
            except Timeout:
                await asyncio.sleep(_POLL_S)
            except (OSError, NotImplementedError):  # The folder is not writable, or cannot hold locks.
                return
            with contextlib.suppress(OSError, ValueError):
                if (latest_ns := self._progress_file.stat().st_mtime_ns) != modified_ns:
                    modified_ns, last_progress_at = latest_ns, time.monotonic()
                done, size = map(int, self._progress_file.read_text().split())
                self.other_download = (done, size) if done < size else None

    def write_progress(self, download: tuple[int, int] | None = None) -> None:
        """Writes the received and total bytes for the waiting games to read, if this game holds the lock."""
        if self._lock.is_locked:
            with contextlib.suppress(OSError):
                self._progress_file.write_text("{} {}".format(*download or (0, 0)))

    def release(self) -> None:
        """Releases the lock, if this game holds it."""
        with contextlib.suppress(OSError):
            self._lock.release()
