"""Tests the installed `rl-client` command in different consoles, and without one."""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.programs import complaints
from tests.support.troubled import call_log, calls, is_running
from tests.support.waiting import eventually

TESTS = Path(__file__).parents[2]
WINDOWS = sys.platform == "win32"
COMMAND = shutil.which("rl-client", path=sysconfig.get_path("scripts"))
PLAY = "play", "troubled:Troubled", "--file", "mon modèle.onnx", "--fps", "50"
# Only a process on the same console can send Ctrl+C, and every process on that console receives it.
PRESS_CTRL_C = """
import ctypes, sys
kernel32 = ctypes.windll.kernel32
kernel32.FreeConsole()
assert kernel32.AttachConsole(int(sys.argv[1]))
kernel32.SetConsoleCtrlHandler(None, True)
assert kernel32.GenerateConsoleCtrlEvent(0, 0)
"""


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "Mes jeux é 游戏"
    folder.mkdir()
    shutil.copy(TESTS / "support" / "troubled.py", folder)
    shutil.copy(TESTS / "data" / "troubled.onnx", folder / "mon modèle.onnx")
    return folder


@pytest.fixture
def start(folder, stack):
    def start(*command):
        """Starts the command on its own console, or in its own session."""
        # Tests that run as a shell's background job ignore SIGINT, and their children would inherit that.
        stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        platform_options = (
            {"creationflags": subprocess.CREATE_NO_WINDOW} if WINDOWS else {"start_new_session": True}
        )
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = stack.enter_context(subprocess.Popen(command, cwd=folder, **pipes, **platform_options))
        stack.callback(process.kill)
        return process

    return start


@pytest.mark.parametrize("targets", [(), ("steady", "launches")])
def test_ctrl_c_closes_every_game_and_exits_quietly(targets, start, folder):
    process = start(COMMAND, *PLAY, *(("--targets", *targets) if targets else ()))
    eventually(lambda: all(len(calls(folder, target, "step")) > 1 for target in targets or ["steady"]))
    if WINDOWS:
        subprocess.run([sys.executable, "-c", PRESS_CTRL_C, str(process.pid)], check=True)
    else:
        os.killpg(process.pid, signal.SIGINT)
    _, errors = process.communicate(timeout=60)
    assert (process.returncode, complaints(errors)) == (0, b"")
    for target in targets or ["steady"]:
        assert call_log(folder, target)[-1]["call"] == "close"
    eventually(lambda: not any(is_running(folder, lock.stem) for lock in folder.glob("*.lock")))


def test_killing_the_parent_leaves_no_worker_and_no_program(start, folder):
    process = start(sys.executable, "-m", "rl_client", *PLAY, "--targets", "launches and hangs", "steady")
    eventually(lambda: len(calls(folder, "launches and hangs", "step")) == 3 and call_log(folder, "steady"))
    names = [lock.stem for lock in folder.glob("*.lock")]
    assert [is_running(folder, name) for name in names] == [True] * 3
    process.kill()
    eventually(lambda: not any(is_running(folder, name) for name in names))


def test_a_cp1252_console_escapes_what_it_cannot_show(start, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    process = start(COMMAND, *PLAY, "--episodes", "1", "--targets", "prints")
    output, errors = process.communicate(timeout=60)
    assert (process.returncode, complaints(errors)) == (0, b"")
    assert output.splitlines() == [rb"\u30b2\u30fc\u30e0", b"return 5.0 over 1 episodes"]


def no_handles():
    """Returns startup settings with no standard handles, as when Explorer starts a program."""
    return subprocess.STARTUPINFO(
        dwFlags=subprocess.STARTF_USESTDHANDLES, hStdInput=0, hStdOutput=0, hStdError=0
    )


def test_it_plays_with_no_console_at_all(folder):
    """The first game fails once, so that there is something to log."""
    arguments = *PLAY, "--episodes", "2", "--targets", "raises"
    if WINDOWS:
        python, platform_options = (
            [Path(sys.executable).with_name("pythonw.exe")],
            {"startupinfo": no_handles()},
        )
    else:
        python, platform_options = ["sh", "-c", 'exec "$@" >&- 2>&-', "sh", sys.executable], {}
    subprocess.run(
        [*python, "-m", "rl_client", *arguments], cwd=folder, check=True, timeout=60, **platform_options
    )
    assert [entry["has_console"] for entry in calls(folder, "raises", "make")] == [False, False]
    assert call_log(folder, "raises")[-1]["call"] == "close"


def test_the_doctor_measures_a_working_link_and_reports_a_dead_one(link, dead_link):
    working, failing = (
        subprocess.run([COMMAND, "doctor", each], capture_output=True) for each in (link, dead_link)
    )
    assert (working.returncode, b"Upload" in working.stdout, failing.returncode) == (0, True, 1)
    assert failing.stdout.startswith(b"FAIL  Server")
    assert complaints(working.stderr + failing.stderr) == b""


def test_the_doctor_fails_on_a_broken_onnxruntime_and_still_checks_the_link(link, tmp_path):
    (tmp_path / "onnxruntime.py").write_text("raise ImportError('DLL load failed')")
    command = sys.executable, "-m", "rl_client", "doctor", link
    done = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert done.returncode == 1
    assert re.match(rb"(?s)FAIL  This PC +onnxruntime .*Visual C\+\+.*PyQt5.*ok +Token", done.stdout)
