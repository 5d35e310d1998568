"""Signal and output settings that let a process run in any console, or without one."""

import io
import signal
import sys

# This signal asks a process to stop, as Ctrl+C does.
if sys.platform == "win32":
    STOP_SIGNAL = signal.SIGBREAK
else:
    STOP_SIGNAL = signal.SIGTERM


def escape_unprintable_output() -> None:
    """Makes stdout escape characters that the console's code page lacks. Python's default is to raise."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Under pythonw, sys.stdout is None.
        sys.stdout.reconfigure(errors="backslashreplace")
