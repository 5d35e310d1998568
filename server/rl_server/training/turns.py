"""Lets the policies' training threads run one at a time, in turn.

They cannot run together, because the ONNX exporter and the global random generators are not thread-safe. An
update may take minutes, so it passes the turn on between forward passes. A large policy therefore neither
starves a small one, nor keeps a new policy's first client waiting.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator

_SLICE_S = 0.5


class Turns:
    """A lock that threads get in the order in which they ask for it. Any thread may use it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[int] = deque()
        """The thread whose turn it is, and then those that wait."""
        self._began, self._is_closed = 0.0, False

    @property
    def is_over(self) -> bool:
        """Whether another thread waits, and the present turn has lasted long enough."""
        return len(self._queue) > 1 and time.monotonic() - self._began >= _SLICE_S

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """Waits for a turn, and keeps it for the length of the block."""
        self._acquire()
        try:
            yield
        finally:
            self._release()

    @contextlib.contextmanager
    def passed_on(self) -> Iterator[None]:
        """Lets other threads run during the block, and then waits for a new turn, if this thread had one."""
        had_turn = self._release()
        try:
            yield
        finally:
            if had_turn:
                self._acquire()

    def close(self) -> None:
        """Ends all waiting, so that a thread which has hung cannot keep the others from stopping.

        Call it once their jobs have been told to stop.
        """
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _acquire(self) -> None:
        with self._changed:
            self._queue.append(threading.get_ident())
            self._changed.wait_for(lambda: self._is_closed or self._queue[0] == threading.get_ident())
            self._began = time.monotonic()

    def _release(self) -> bool:
        with self._changed:
            if had_turn := threading.get_ident() in self._queue:
                self._queue.remove(threading.get_ident())
                self._changed.notify_all()
            return had_turn
