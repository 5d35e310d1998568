"""What a process holds, as Linux reports it."""

import contextlib
import os
from pathlib import Path


def footprint(pid: int) -> str:
    """Megabytes in memory, threads and sockets, as one cell of a table."""
    folder, sockets = Path(f"/proc/{pid}"), 0
    for descriptor in (folder / "fd").iterdir():
        with contextlib.suppress(OSError):
            sockets += descriptor.readlink().name.startswith("socket:")
    megabytes = int((folder / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 10**6
    return f"{megabytes:,}; {len(list((folder / 'task').iterdir()))}; {sockets}"
