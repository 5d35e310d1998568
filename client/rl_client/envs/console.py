"""What a process that runs games needs in order to work in any console, or in none."""

import io
import signal
import sys

# How a process is asked to stop, besides Ctrl+C.
if sys.platform == "win32":
    STOP_SIGNAL = signal.SIGBREAK
else:
    STOP_SIGNAL = signal.SIGTERM


def escape_unprintable_output() -> None:
    """Text that the console's code page lacks is escaped. Python's default is to raise."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Under pythonw it is None.
        sys.stdout.reconfigure(errors="backslashreplace")
