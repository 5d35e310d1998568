"""Python 3.10, with the oldest release of each dependency that the client allows."""

import contextlib

from tests.platforms.installing import DEPENDENCIES, ROOT, TEST_TOOLS, conda_python, once, run

_HOME = ROOT / ".platforms" / "oldest"
_PYTHON = _HOME / "python" / "bin" / "python"
_PIP = _PYTHON, "-m", "pip", "install", "--quiet", "--no-compile"


def install():
    with once(_HOME, __file__) as stale:
        if stale:
            conda_python(_HOME / "python", "3.10")
            run(*_PIP, *(each.replace(">=", "==") for each in DEPENDENCIES), *TEST_TOOLS)


@contextlib.contextmanager
def python(wheel):
    install()
    run(*_PIP, "--force-reinstall", "--no-deps", wheel)
    yield [_PYTHON], {}
