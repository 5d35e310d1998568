"""What every platform's setup needs. Each keeps its Python in a folder of `.platforms`."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import tomli

ROOT = Path(__file__).parents[2]
DEPENDENCIES = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
TEST_TOOLS = "hypothesis", "pytest", "pytest-timeout"


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", **options)
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def program(name, advice):
    return shutil.which(name) or sys.exit(f"These tests need {name}: {advice}")


def conda_python(prefix, version, *flags):
    micromamba = program("micromamba", "see https://mamba.readthedocs.io")
    channel = "--override-channels", "--channel", "conda-forge"
    run(micromamba, "create", "--yes", "--prefix", prefix, *flags, *channel, f"python={version}")


@contextlib.contextmanager
def once(folder, recipe):
    """Yields whether `folder` must be made. It is kept until the recipe or the versions change."""
    stamp = folder / "made-from"
    inputs = "\n".join([Path(recipe).read_text(), (ROOT / "constraints.txt").read_text(), *DEPENDENCIES])
    stale = not (stamp.exists() and stamp.read_text() == inputs)
    if stale:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    yield stale
    stamp.write_text(inputs)
