"""The line of progress that `rl-client play` prints."""

import contextlib
import logging
import shutil
import sys
import time

_LIVE_EVERY_S, _PLAIN_EVERY_S = 0.25, 5.0


class ProgressLine(logging.StreamHandler):  # type: ignore[type-arg]
    """Shows progress: on a terminal in one line that is written over, and otherwise in a line now and then.

    It also prints the log, so that the two do not run into each other.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_live = sys.stdout is not None and sys.stdout.isatty()
        self._width, self._due_at = 0, 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def show(self, line: str, *, last: bool = False) -> None:
        if not (last or self.is_due):
            return
        self._due_at = time.monotonic() + (_LIVE_EVERY_S if self.is_live else _PLAIN_EVERY_S)
        self.erase()
        if self.is_live and not last:
            # Old Windows consoles know no escape codes, and a line that wraps cannot be written over.
            line = line[: shutil.get_terminal_size().columns - 1]
            self._width = len(line)
        print(line, end="" if self._width else "\n", flush=True)

    def erase(self) -> None:
        if self._width:
            with contextlib.suppress(OSError):  # The log's own thread must outlive a closed terminal.
                print(f"\r{' ' * self._width}\r", end="", flush=True)
        self._width = 0

    def keep(self) -> None:
        if self._width:
            print()
        self._width = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.erase()
        super().emit(record)
