"""`rl-server`, interrupted or killed at awkward moments."""

import contextlib
import os
import re
import signal
from pathlib import Path

import psutil
import pytest

from tests.support.programs import started
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def _sigint_is_not_ignored(stack):
    # Run in a shell's background, the tests ignore SIGINT, and so would their children.
    stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))


def descendants(parent):
    """Maps each of them to its command line."""
    found = {}
    for each in psutil.Process(parent.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found[each] = " ".join(each.cmdline())
    return found


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_all(processes):
    for each in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()


def test_a_kill_while_ray_starts_leaves_no_process_and_no_folder(tmp_path, stack):
    flags = "--port", "0", "--learners", "2", "--device", "cpu"
    with started("rl-server", "serve", *flags, cwd=tmp_path) as server:
        eventually(lambda: any(each.startswith("ray::") for each in descendants(server).values()), 300)
        processes = descendants(server)
        stack.callback(kill_all, processes)
        # Left to run, some of Ray's processes end by themselves after a minute, which would hide a fault.
        for each in psutil.Process(server.pid).children():
            for grandchild in each.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    grandchild.suspend()
        server.kill()
        eventually(lambda: not any(map(is_alive, processes)))
    folder = Path(re.search(r"/tmp/rl-ray-\w+", " ".join(processes.values()))[0])
    eventually(lambda: not folder.exists())


def test_a_killed_demo_leaves_no_process_and_no_folder(tmp_path, stack):
    with started("rl-server", "demo", env=os.environ | {"TMPDIR": str(tmp_path)}) as demo:
        eventually(lambda: any("rl_server serve" in each for each in descendants(demo).values()))
        processes = descendants(demo)
        stack.callback(kill_all, processes)
        demo.kill()
        eventually(lambda: not any(map(is_alive, processes)))
    assert list(tmp_path.glob("rl-demo-*")) == []


@pytest.mark.parametrize(
    ("command", "file"),
    [("demo", "rl_server/builds.py"), ("demo", "cli/demo.py"), ("serve --port 0", "torch/nn/__init__.py")],
)
def test_ctrl_c_during_an_import_ends_it_without_a_traceback(tmp_path, command, file):
    # Python prints an exception that is raised in a finaliser, and goes on. Imports run many of those.
    (tmp_path / "sitecustomize.py").write_text(f"""
import signal, sys
class Interrupts:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)
def watch(event, arguments):
    if event == "exec" and arguments[0].co_filename.endswith({file!r}):
        Interrupts()
sys.addaudithook(watch)
""")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    with started(
        "rl-server", *command.split(), cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}
    ) as process:
        errors = process.communicate(timeout=120)[1]
    assert (process.returncode, "Traceback" in errors) == (130, False)


def test_a_second_ctrl_c_ends_a_stop_that_hangs_without_a_traceback(tmp_path):
    # Loading this plugin makes the last checkpoints wait for ever.
    (tmp_path / "slow_stop.py").write_text("""
import asyncio
from rl_server.runs.manager import RunManager
async def close(self):
    print("closing", flush=True)
    await asyncio.Event().wait()
async def sample_bottlenecks(self):
    print("serving", flush=True)
    await asyncio.Event().wait()
RunManager.close, RunManager.sample_bottlenecks = close, sample_bottlenecks
def hook(*arguments): ...
""")
    with started("rl-server", "serve", "--port=0", "--set=on_update=slow_stop:hook", cwd=tmp_path) as server:
        for moment in ("serving\n", "closing\n"):
            assert moment in server.stdout, server.stderr.read()
            server.send_signal(signal.SIGINT)
        errors = server.communicate(timeout=60)[1]
    assert (server.returncode, "Traceback" in errors) == (130, False)
