"""A server whose learners run on a Ray head that was started apart from it."""

import os
import signal
import socket
import tempfile
from pathlib import Path

import pytest

from rl_server.storage import checkpoints
from rl_server.storage.data_folder import DataFolder
from tests.support.games import trains_further
from tests.support.programs import run, started
from tests.support.server import SMALL, TOKEN
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_TOKEN": "the cluster's",
    "RAY_worker_niceness": "0",
    "GLOO_SOCKET_IFNAME": "lo",
}


@pytest.fixture
def head(stack, monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    scratch = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True))
    flags = f"--head --block --port {port} --num-cpus 2 --num-gpus 0 --temp-dir {scratch}".split()
    ray = stack.enter_context(
        started("python", "-u", "-m", "tests.support.ray_head", "start", *flags, cwd=ROOT)
    )
    stack.callback(os.killpg, ray.pid, signal.SIGKILL)
    assert any("runtime started" in line for line in ray.stdout), ray.stderr.read()
    return f"127.0.0.1:{port}"


def adam_steps(folder):
    arrays = checkpoints.newest(DataFolder(folder).policy("default").checkpoints).arrays
    return int(arrays["learner.adam.actor.network.last.bias.step"])


def test_a_run_moves_from_one_learner_to_two_on_a_cluster_and_back(head, serve, join, tmp_path):
    alone = serve(f"data_dir={tmp_path}")
    client = join(alone)
    trains_further(client)
    alone.stop()
    marks = [adam_steps(tmp_path)]

    flags = [
        f"--set={each}" for each in (*SMALL, f"data_dir={tmp_path}", f"port={alone.port}", f"token={TOKEN}")
    ]
    with started("rl-server", "serve", *flags, "--learners", "2", "--ray-address", head) as server:
        assert server.stdout.readline().startswith("Join link"), server.stderr.read()
        eventually(lambda: client.status().connected)
        trains_further(client)
        learners = alone.get("/api/status")["learners"]
        assert len({each["pid"] for each in learners} - {server.pid}) == 2
        server.terminate()
        assert "Traceback" not in server.communicate()[1]
    assert server.returncode == 0
    marks.append(adam_steps(tmp_path))

    with serve(f"data_dir={tmp_path}", port=alone.port) as again:
        trains_further(client)
        assert (again.get("/api/status")["learners"], again.policy()["error"]) == ([], None)
    assert 0 < marks[0] < marks[1] < adam_steps(tmp_path)

    refused = run("rl-server", "serve", *flags, "--learners", "3", "--ray-address", head)
    assert refused.stderr.endswith("3 learners need a CPU each, but the Ray cluster has 2\n")
