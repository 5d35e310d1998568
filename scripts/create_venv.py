"""Creates .venv for the Makefile, with the build of torch that fits this machine.

PyPI's torch is the CUDA 13 build. It is gigabytes too large without a GPU, and does not run on an older one.
This file must run on Python 3.6, to say that it is too old.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "server"))

from rl_server import builds

_PYTHON = ".venv/bin/python"
_CUDA_13_DRIVER = 580


def main() -> None:
    problem = builds.python_problem()
    if problem:
        newest = "python{}.{}".format(*builds.NEWEST_PYTHON)
        sys.exit(f"{problem}. Install one of those, and name it, as in: make demo PYTHON={newest}")
    if subprocess.call([sys.executable, "-m", "venv", ".venv"]):
        sys.exit("Python could not create .venv. Debian and Ubuntu need the package python3-venv for that")
    pinned = re.findall(r"(?m)^torch==\S+", Path("constraints.txt").read_text())[0]
    if not install_torch(pinned):
        sys.exit(
            "torch could not be installed. To take it from another package index, name that one. For PyPI's "
            "CUDA build, of several gigabytes: make demo TORCH_INDEX=https://pypi.org/simple"
        )


def install_torch(pinned: str) -> bool:
    """Installs torch without its dependencies, which come with the project's. Returns whether it worked."""
    if os.environ.get("TORCH_INDEX"):
        return _pip(pinned, "--index-url", os.environ["TORCH_INDEX"])
    # A build that the user has put there stays.
    if list(Path(".venv/lib").glob(f"python3.{sys.version_info[1]}/*/{pinned.replace('==', '-')}*-info")):
        return True
    build = _choose_build()
    if build == builds.CUDA_13_BUILD or sys.platform != "linux":
        return _pip(pinned)
    print(f"Taking torch's {build} build, which fits this machine.", flush=True)
    exact = f"{pinned}+{build}"
    # pip's own sources come first, because a machine that uses a mirror may reach nothing else.
    return _pip(exact, stderr=subprocess.DEVNULL) or _pip(exact, "--index-url", builds.torch_index(build))


def _choose_build() -> str:
    query = "nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"
    try:
        listing = subprocess.check_output(query, stderr=subprocess.DEVNULL, text=True)
    except (OSError, subprocess.CalledProcessError):
        return builds.CPU_BUILD
    # The server trains on the first card.
    card = re.search(r"(\d+)\.(\d+), (\d+)", listing)
    major, minor, driver = map(int, card.groups()) if card else (0, 0, 0)
    return builds.for_card((major, minor), driver_has_cuda_13=driver >= _CUDA_13_DRIVER)


def _pip(*arguments: str, stderr: "int | None" = None) -> bool:
    command = _PYTHON, "-m", "pip", "install", "--quiet", "--no-compile", "--no-deps", *arguments
    return subprocess.call(command, stderr=stderr) == 0


if __name__ == "__main__":
    main()
