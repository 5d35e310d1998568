"""The line of progress that `rl-client play` prints."""

import contextlib
import logging
import shutil
import sys
import time

_TERMINAL_INTERVAL_S, _PLAIN_INTERVAL_S = 0.25, 5.0


class ProgressLine(logging.StreamHandler):  # type: ignore[type-arg]
    """Shows progress in one line that is overwritten on a terminal, or else in a new line every few seconds.

    It is also the log handler, so that it can erase the progress line before a log record is printed. The
    main thread shows progress, and any thread may log.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_terminal = sys.stdout is not None and sys.stdout.isatty()
        self.is_muted = False
        """If it is set, only log records are shown."""
        self._width, self._due_at = 0, 0.0

    @property
    def is_due(self) -> bool:
        """Whether enough time has passed to show another line."""
        return time.monotonic() >= self._due_at

    def show(self, line: str, *, last: bool = False) -> None:
        """Shows a line if one is due. A `last` line is always shown, and is not overwritten."""
        if self.is_muted or not (last or self.is_due):
            return
        self._due_at = time.monotonic() + (_TERMINAL_INTERVAL_S if self.is_terminal else _PLAIN_INTERVAL_S)
        self.erase()
        if self.is_terminal and not last:
            # Old Windows consoles have no escape codes, and a line that wraps cannot be overwritten.
            line = line[: shutil.get_terminal_size().columns - 1]
            self._width = len(line)
        print(line, end="" if self._width else "\n", flush=True)

    def erase(self) -> None:
        if self._width:
            with contextlib.suppress(OSError):  # A closed terminal must not kill the thread that is logging.
                print(f"\r{' ' * self._width}\r", end="", flush=True)
        self._width = 0

    def end_line(self) -> None:
        """Moves to a new line, so that the current progress stays on the screen."""
        if self._width:
            print()
        self._width = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.erase()
        super().emit(record)
