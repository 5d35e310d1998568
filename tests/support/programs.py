"""The installed commands, as separate processes."""

import contextlib
import subprocess
import sys
from pathlib import Path

BIN = Path(sys.executable).parent


def run(program, *arguments, **options):
    return subprocess.run([BIN / program, *arguments], capture_output=True, text=True, **options)


@contextlib.contextmanager
def started(program, *arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([BIN / program, *arguments], start_new_session=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def complaints(stderr):
    """Without the line that onnxruntime prints under Wine, where there is no graphics driver."""
    return stderr.replace(b"Failed to create DXGI factory.\n", b"")
