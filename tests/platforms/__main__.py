import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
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
        command = (
            *python,
            "-m",
            "pytest",
            "--basetemp=scratch",
            "--showlocals",
            "tests/client",
            "tests/shared",
        )
        status = _run_and_log([*command, *for_pytest], folder, inherited | variables)
        if status:
            _keep_evidence(options.platform, status, folder, processes)
        return status


def _run_and_log(command: list, folder: Path, environment: dict) -> int:
    # Wine's Python can write to a pipe, but not to a file.
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with (
        (folder / "pytest.log").open("wb") as log,
        subprocess.Popen(command, cwd=folder, env=environment, **streams) as tests,
    ):
        for line in tests.stdout:
            log.write(line)
            print(line.decode(errors="replace").rstrip(), flush=True)
    return tests.returncode


def _keep_evidence(platform: str, status: int, folder: Path, processes: Processes) -> None:
    """Keeps both logs and every file that the tests wrote, since a rare failure may not come again."""
    kept = ROOT / ".platforms" / "failures" / f"{platform}-{time.strftime('%Y%m%d-%H%M%S')}"
    kept.mkdir(parents=True)
    shutil.copy(folder / "pytest.log", kept)
    shutil.copy(processes.data_dir.parent / "server.log", kept)
    if (folder / "scratch").exists():
        shutil.copytree(folder / "scratch", kept / "files", symlinks=True)
    server_status = processes.children["server"].poll()
    server = "is still running" if server_status is None else f"ended with status {server_status}"
    print(f"The server {server}. Its log ends:\n{processes.log('server')}")
    print(f"pytest ended with status {status} at a load of {os.getloadavg()[0]:.1f}. The logs are in {kept}")


if __name__ == "__main__":
    raise SystemExit(main())
