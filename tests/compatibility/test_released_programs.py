"""The released client and server, taken from git history, run against today's over real sockets."""

import json
import os
import signal
import subprocess
import urllib.request
from pathlib import Path
from typing import NamedTuple

import pytest
from gymnasium.spaces import Dict, Discrete
from PIL import Image

from rl_client import Client
from tests.compatibility import bot
from tests.support.games import play_until, trains_further
from tests.support.prerequisites import require
from tests.support.programs import run, started
from tests.support.screens import SCREEN
from tests.support.waiting import bounded_by_steps, eventually

ROOT = Path(__file__).parents[2]
RELEASES = {"format-1": "db80fe1"}
"""The commit of each release. Add to it, and never remove from it."""
TOKEN = "admin"
# At a learning rate of 0.01, a late update now and then undoes what was learned, in the released server too.
SETTINGS = (
    *("model.hidden=32", "train.batch_size=128", "train.lr=0.002", "train.fragment_s=0.05"),
    *("imitation.epochs=0", "device=cpu", f"token={TOKEN}"),
)
STEPS = 3000


class Code(NamedTuple):
    """A source tree. Its programs import it in place of the installed package."""

    root: Path

    @property
    def environment(self):
        folders = (str(self.root / side) for side in ("shared", "client", "server"))
        return os.environ | {"PYTHONPATH": os.pathsep.join(folders)}

    def run_bot(self, link):
        played = run("python", bot.__file__, link, str(STEPS), env=self.environment)
        assert (played.returncode, played.stderr) == (0, "")
        result = json.loads(played.stdout)
        assert Path(result["source"]).is_relative_to(self.root)
        return result


class RunningServer(NamedTuple):
    process: subprocess.Popen
    link: str

    @property
    def port(self):
        return self.link.rpartition(":")[2]

    def open(self, path, method="GET"):
        headers = {"Authorization": f"Bearer {TOKEN}"}
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", None, headers, method=method)
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)

    def ask(self, path, method="GET"):
        with self.open(path, method) as response:
            return json.load(response)

    def frame_size(self, policy):
        """The width and height of the frames that the model gets."""
        episode = self.ask(f"/api/episode?policy={policy}")["id"]
        with self.open(f"/api/episode/frames?policy={policy}&id={episode}") as response:
            return Image.open(response).size

    def policy(self):
        return self.ask("/api/status")["policies"]["default"]


TODAY = Code(ROOT)


@pytest.fixture(scope="module", params=RELEASES.values(), ids=RELEASES)
def released(request, tmp_path_factory):
    command = "git", "-C", ROOT, "archive", request.param, "shared", "client", "server"
    archive = subprocess.run(command, capture_output=True)
    require(archive.returncode == 0, f"commit {request.param}", "use a git clone; `git fetch --unshallow`")
    code = Code(tmp_path_factory.mktemp("released"))
    subprocess.run(["tar", "-x", "-C", code.root], input=archive.stdout, check=True)
    found = run("python", "-c", "import rl_server; print(rl_server.__file__)", env=code.environment).stdout
    assert Path(found.strip()).is_relative_to(code.root)
    return code


@pytest.fixture
def start_server(stack, tmp_path):
    def start_server(code, port="0"):
        flags = [f"--set={each}" for each in (*SETTINGS, f"port={port}", f"data_dir={tmp_path / 'data'}")]
        process = stack.enter_context(
            started("python", "-m", "rl_server", "serve", *flags, env=code.environment, cwd=tmp_path)
        )
        greeting = process.stdout.readline()
        assert greeting.startswith("Join link: "), process.stderr.read()
        return RunningServer(process, greeting.removeprefix("Join link: ").strip())

    return start_server


@pytest.mark.parametrize("released_side", ["client", "server"])
@bounded_by_steps
def test_a_released_side_trains_with_todays_other_side(released_side, released, start_server):
    client_code, server_code = (released, TODAY) if released_side == "client" else (TODAY, released)
    server = start_server(server_code)
    result = client_code.run_bot(server.link)
    assert result["score"] > 0.9
    assert result["steps_sent"] + result["steps_dropped"] == STEPS

    eventually(lambda: server.policy()["evaluation_episodes"] == 150)
    policy = server.policy()
    assert policy["steps_received"] == result["steps_sent"]
    assert (policy["episodes"], policy["demonstration_steps"], policy["error"]) == (STEPS, 1, None)
    assert "invalid" not in policy["steps_dropped"]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
@bounded_by_steps
def test_todays_server_goes_on_from_a_run_that_the_released_one_left(stop, released, start_server, stack):
    old = start_server(released)
    client = stack.enter_context(Client(old.link, **bot.SPACES))
    bot.train(client, STEPS)
    checkpointed = old.ask("/api/checkpoint", "POST")["version"]
    # The journal gets ahead of the checkpoint, and the game is still playing when the server goes.
    while client.status().version < checkpointed + 2:
        bot.train(client, 50)
    old.process.send_signal(stop)
    old.process.wait()
    before = client.status()

    new = start_server(TODAY, old.port)
    assert new.link == old.link
    assert new.policy()["version"] >= before.version
    assert new.policy()["steps_trained"] >= 128 * checkpointed
    versions = []
    while client.status().version < before.version + 4:
        bot.train(client, 10)
        versions.append(client.status().version)
    # A new run would count its versions from 0, and a learner that began again would score a third.
    assert min(versions) >= before.version
    assert bot.score(client) > 0.9

    client.close(60)
    eventually(lambda: new.policy()["steps_received"] == client.status().steps_sent)
    policy = new.policy()
    assert policy["error"] is None
    assert ("crash" in policy["steps_dropped"]) == (stop == signal.SIGKILL)


def test_a_released_run_of_stacked_wide_choices_keeps_its_one_hot_inputs(released, start_server, stack):
    old = start_server(released)
    spaces = {"observation_space": Discrete(2000), "action_space": Discrete(2)}
    client = stack.enter_context(Client(old.link, frame_stack=2, **spaces))
    trains_further(client)
    before = old.policy()
    old.process.terminate()
    old.process.wait()

    new = start_server(TODAY, old.port)
    assert new.policy()["version"] >= before["version"]
    assert new.policy()["parameters"] == before["parameters"] > 2 * 2000 * 32
    trains_further(client)


_PLAY_SCREENS = """
import sys, numpy as np
from gymnasium.spaces import Box, Discrete
from rl_client import Client
screen = Box(0, 255, (120, 160, 3), np.uint8)
with Client(sys.argv[1], policy="new", observation_space=screen, action_space=Discrete(2)) as client:
    while client.status().version < 1:
        client.wait_for_learner(60)
        episode = client.episode()
        episode.reward(episode.act(np.full(screen.shape, 7, np.uint8)))
        episode.end()
"""


def test_a_released_run_keeps_its_full_images_and_a_released_client_trains_on_shrunk_ones(
    released, start_server, stack
):
    old = start_server(released)
    seen = Dict(screen=SCREEN.observation, weapon=Discrete(3))
    client = stack.enter_context(Client(old.link, observation_space=seen, action_space=Discrete(2)))
    play_until(client, lambda: client.status().version)
    old.process.terminate()
    old.process.wait()
    before = client.status().version

    new = start_server(TODAY, old.port)
    resumed = new.policy()["version"]
    assert resumed >= before
    play_until(client, lambda: client.status().version > resumed)
    played = run("python", "-c", _PLAY_SCREENS, new.link, env=released.environment)
    assert (played.returncode, played.stderr) == (0, "")
    assert (new.frame_size("default"), new.frame_size("new")) == ((160, 120), (84, 63))
