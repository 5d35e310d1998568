"""Runs the tests that need a GPU on the simulated one, which takes a process of its own."""

import subprocess
import sys
from pathlib import Path


def test_the_learners_whole_life_on_a_simulated_gpu(pytestconfig, tmp_path):
    plugins = "-p", "tests.support.simulated_gpu", "-p", "no:cacheprovider"
    options = "--tb=short", "--show-capture=no", f"--basetemp={tmp_path / 'runs'}"
    tests = Path(__file__).with_name("test_second_device.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *options, *plugins, tests],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout.splitlines()[-1]
