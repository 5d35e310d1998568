"""Windows's own CPython and wheels, under Wine."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

from tests.platforms.installing import DEPENDENCIES, ROOT, TEST_TOOLS, conda_python, once, program, run

_VERSION = "3.11"
_HOME = ROOT / ".platforms" / "windows"
_PYTHON = _HOME / "python"
WINE = {
    "WINEPREFIX": str(_HOME / "wine"),
    "WINEDEBUG": "-all",
    # No offers to install .NET or a browser, and no debugger. numpy aborts on Wine's own C runtime.
    "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe=;ucrtbase=n,b",
    "LC_ALL": "C.UTF-8",
}


def wine(name):
    """Debian's `wine` on the path is a script that complains if 32-bit support is missing."""
    direct = Path("/usr/lib/wine") / f"{name}64"
    return direct if direct.exists() else program(name, "on Debian, apt-get install wine wine64")


def install():
    wine("wine")
    with once(_HOME, __file__) as stale:
        if not stale:
            return
        conda_python(_PYTHON, _VERSION, "--platform", "win-64")
        # Installed from Linux, pip lands in a second folder whose name differs from Lib only by case.
        shutil.copytree(
            next(_PYTHON.glob("lib/python*/site-packages")), _PYTHON / "Lib/site-packages", dirs_exist_ok=True
        )
        shutil.rmtree(_PYTHON / "lib")
        # This pip reads markers as if for Linux, so what only Windows needs is named here.
        packages = *DEPENDENCIES, *TEST_TOOLS, "colorama", "comtypes"
        run(
            *(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--upgrade"),
            *("--platform", "win_amd64", "--python-version", _VERSION, "--only-binary", ":all:"),
            *("--constraint", ROOT / "constraints.txt", "--target", _PYTHON / "Lib/site-packages", *packages),
        )


@contextlib.contextmanager
def python(wheel):
    install()
    command, variables = [wine("wine"), _PYTHON / "python.exe"], os.environ | WINE
    try:
        # Windows's own pip, which also makes rl-client.exe.
        pip = "-m", "pip", "--isolated", "install", "--no-index", "--no-deps", "--force-reinstall", wheel.name
        run(*command, *pip, cwd=wheel.parent, env=variables, input="")
        yield command, dict(WINE)
    finally:
        with contextlib.suppress(SystemExit):  # It may have ended by itself.
            run(wine("wineserver"), "--kill", env=variables)
