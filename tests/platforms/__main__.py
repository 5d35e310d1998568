import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from rl_server.cli.processes import Processes
from rl_server.storage.data_folder import DataFolder
from tests.platforms import oldest, windows
from tests.platforms.installing import ROOT, run
from tests.support.shared_server import LINK_VARIABLE, SETTINGS

_PLATFORMS = {"windows": windows, "oldest": oldest}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.platforms")
    parser.add_argument("platform", choices=_PLATFORMS)
    parser.add_argument("--install-only", action="store_true")
    options, for_pytest = parser.parse_known_args()
    platform = _PLATFORMS[options.platform]
    if options.install_only:
        platform.install()
        return 0
    with contextlib.ExitStack() as stack:
        # Away from the checkout, so that only the wheel can be imported.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="Mes jeux é ")))
        shutil.copytree(ROOT / "tests", folder / "tests", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        shutil.copytree(ROOT / "examples", folder / "examples")
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT)
        (wheel,) = folder.glob("*.whl")
        python, variables = stack.enter_context(platform.python(wheel))
        processes = stack.enter_context(Processes())
        processes.start_server(*(f"--set={each}" for each in SETTINGS))
        variables[LINK_VARIABLE] = replace(
            DataFolder(processes.data_dir).address(), token=processes.token
        ).with_secret()
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        with subprocess.Popen(
            [
                *python,
                "-m",
                "pytest",
                "--basetemp=scratch",
                *("tests/client", "tests/shared", *for_pytest),
            ],
            cwd=folder,
            env=inherited | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,  # Wine's Python can write to a pipe, but not to a file.
            stderr=subprocess.STDOUT,
        ) as tests:
            for line in tests.stdout:
                print(line.decode(errors="replace").rstrip(), flush=True)
        return tests.returncode


if __name__ == "__main__":
    raise SystemExit(main())
