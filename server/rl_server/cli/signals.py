"""What Ctrl+C and SIGTERM do to `rl-server`. Neither raises an exception.

An exception at an arbitrary point is not safe in torch, Ray or an import: they print it, swallow it or abort.
Ending at once is safe, because the data folder survives a crash and `rl_server.reaper` ends child processes.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator

_EXIT_STATUS: dict[int, int] = {signal.SIGINT: 130, signal.SIGTERM: 0}
_SHOW_CURSOR = b"\x1b[?25h"


def exit_at_once() -> None:
    """From now on, either signal ends the process, unless the parent process had it ignored."""
    for number in _EXIT_STATUS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _exit)


@contextlib.contextmanager
def exit_after(stop: Callable[[], None]) -> Iterator[None]:
    """In this block, either signal calls `stop`, and the process exits when the block has ended.

    A further Ctrl+C does not wait for that.
    """
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        if received and number == signal.SIGINT:
            _exit(number, frame)
        received.append(number)
        stop()

    before = {number: signal.signal(number, handle) for number in _EXIT_STATUS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        sys.exit(_EXIT_STATUS[received[0]])


def _exit(number: int, _frame: object) -> None:
    # The live displays hide the cursor.
    for descriptor in filter(os.isatty, (1, 2)):
        os.write(descriptor, _SHOW_CURSOR)
    os._exit(_EXIT_STATUS[number])
