"""Kills a worker and every process that it started, when the parent closes the worker or dies.

The kill comes from outside the worker, so it also works when the worker is stuck in a call and holds the GIL.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

if sys.platform == "win32":
    import ctypes
    from ctypes import wintypes

    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel32.CreateJobObjectW.restype = wintypes.HANDLE
    _EXTENDED_LIMITS = 9
    _KILL_ON_CLOSE, _BREAKAWAY_OK = 0x2000, 0x800

    class _Limits(ctypes.Structure):
        """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which only the flags matter here."""

        _fields_ = (
            ("times", ctypes.c_int64 * 2),
            ("flags", wintypes.DWORD),
            ("working_set", ctypes.c_size_t * 2),
            ("processes", wintypes.DWORD),
            ("affinity", ctypes.c_size_t),
            ("classes", wintypes.DWORD * 2),
            ("io", ctypes.c_uint64 * 6),
            ("memory", ctypes.c_size_t * 4),
        )

    @contextmanager
    def guard_worker(sentinel: int) -> Iterator[None]:
        """Puts the worker in a job object, which kills it when the parent's handle closes."""
        job, limits = wintypes.HANDLE(_kernel32.CreateJobObjectW(None, None)), _Limits()
        limits.flags = _KILL_ON_CLOSE | _BREAKAWAY_OK
        try:
            size = ctypes.sizeof(limits)
            if not (
                _kernel32.SetInformationJobObject(job, _EXTENDED_LIMITS, ctypes.byref(limits), size)
                and _kernel32.AssignProcessToJobObject(job, wintypes.HANDLE(sentinel))
            ):
                raise ctypes.WinError(ctypes.get_last_error())
            yield
        finally:
            _kernel32.CloseHandle(job)

    def watch_parent() -> None:
        """Does nothing on Windows, where the parent's job object kills the worker."""

else:
    import multiprocessing
    import os
    import subprocess

    @contextmanager
    def guard_worker(sentinel: int) -> Iterator[None]:
        """Does nothing on POSIX. Closing the worker's `Process` closes the pipe that its shell watches."""
        yield

    def watch_parent() -> None:
        """Starts a process group, with a shell that kills the group when the parent's pipe closes.

        The worker calls it.
        """
        parent = multiprocessing.parent_process()
        assert parent is not None
        os.setsid()
        subprocess.Popen(["/bin/sh", "-c", "read _; kill -KILL 0"], stdin=parent.sentinel)
