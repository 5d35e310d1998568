"""Ends child processes and removes their temporary folder, even after their parent was killed.

Linux's parent-death signal reaches only direct children, and Ray's processes start more of their own. So
children are marked with an environment variable, which their descendants inherit. This file also runs as a
small process, with the standard library only, which waits for the parent's end and then kills them all.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_POLL_S = 0.2
_MARKER_PREFIX = "REAP_WITH_"


class Scope(NamedTuple):
    """A temporary folder and the processes that end with it. Immutable, so any thread may read it."""

    folder: Path

    @property
    def marker(self) -> str:
        """The name of the variable that marks those processes. Each scope has its own, so they can nest."""
        return _MARKER_PREFIX + self.folder.name.replace("-", "_")

    @property
    def environment(self) -> dict[str, str]:
        """The variables to start those processes with."""
        # Without SPT_NOENV, a process that sets its title, as Ray's do, erases what /proc shows of these.
        return {self.marker: "1", "SPT_NOENV": "1"}


@contextlib.contextmanager
def reaped(prefix: str, parent_folder: str | None = None) -> Iterator[Scope]:
    """Yields a new scope, which is cleaned up when the block ends or this process dies."""
    scope = Scope(Path(tempfile.mkdtemp(prefix=prefix, dir=parent_folder)))
    command = sys.executable, "-I", "-S", __file__, str(os.getpid()), scope.folder
    # In a session of its own, it survives a signal to this process's whole group.
    with subprocess.Popen(
        command, env=_unmarked(), stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True
    ) as reaper:
        try:
            yield scope
        finally:
            _clean_up(scope)
            reaper.kill()


def _unmarked() -> dict[str, str]:
    """The reaper of an outer scope must not kill that of an inner one, which has a folder left to remove."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_MARKER_PREFIX)}


def _clean_up(scope: Scope) -> None:
    # A process may start another just before it is killed, so this repeats until it finds none.
    while _kill_marked(f"{scope.marker}=".encode()):
        time.sleep(0.01)
    shutil.rmtree(scope.folder, ignore_errors=True)


def _kill_marked(entry_start: bytes) -> bool:
    """Returns whether there was any process to kill."""
    found = False
    for pid in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):  # noqa: PTH208
        with contextlib.suppress(OSError):  # It has ended, or is another user's.
            entries = Path("/proc", pid, "environ").read_bytes().split(b"\0")
            if any(entry.startswith(entry_start) for entry in entries):
                os.kill(int(pid), signal.SIGKILL)
                found = True
    return found


def _outlive(parent_pid: int, scope: Scope) -> None:
    while os.getppid() == parent_pid:
        time.sleep(_POLL_S)
    _clean_up(scope)
    # A child that was just being started shows its variables only once its program has loaded.
    time.sleep(_POLL_S)
    _clean_up(scope)


if __name__ == "__main__":
    _outlive(int(sys.argv[1]), Scope(Path(sys.argv[2])))
