"""Ends a worker, and all that it has started, when its parent lets go or dies.

The system does the ending, so it also works on a worker that is stuck in a call and holds the GIL.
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
    def held(sentinel: int) -> Iterator[None]:
        """In the parent: puts the worker in a job, which dies with its last handle."""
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

    def wear() -> None:
        pass

else:
    import multiprocessing
    import os
    import subprocess

    @contextmanager
    def held(sentinel: int) -> Iterator[None]:
        """Nothing to do: closing the worker's `Process` closes the pipe that `wear` watches."""
        yield

    def wear() -> None:
        """In the worker: starts a process group, and a shell in it that watches the parent's pipe."""
        parent = multiprocessing.parent_process()
        assert parent is not None
        os.setsid()
        subprocess.Popen(["/bin/sh", "-c", "read _; kill -KILL 0"], stdin=parent.sentinel)
