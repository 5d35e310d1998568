import importlib.util
import io
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from examples.ledge import MOVES, Ledge
from rl_client import ExportedPolicy
from rl_client.acting import lessons
from rl_server import config
from rl_server.storage.data_folder import DataFolder
from rl_shared.protocol.link import Link
from tests.support.prerequisites import require
from tests.support.programs import run, started
from tests.support.server import TOKEN
from tests.support.waiting import bounded_by_steps, eventually

ROOT = Path(__file__).parents[2]


def example(name, server):
    return "python", ROOT / "examples" / name, Link(server.url, TOKEN).with_secret()


@bounded_by_steps
@pytest.mark.long
def test_connect_four_learns_to_beat_a_random_opponent(serve):
    server = serve("stop.steps=150000", small=False)
    played = run(*example("connect_four.py", server))
    assert (played.returncode, played.stderr) == (0, "")
    assert float(re.findall(r"wins ([\d.]+)%", played.stdout)[-1]) > 85
    assert server.policy("connect four")["evaluation_metrics"]["won"] > 0.75


def test_connect_four_plays_and_is_evaluated(serve):
    played = run(*example("connect_four.py", serve("stop.steps=200")))
    assert (played.returncode, "of 400 games" in played.stdout) == (0, True)
    assert "has finished training" in played.stderr


def test_the_tower_trains_with_its_own_model(serve, client_command, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    (command,) = re.findall(r"rl-server serve (.*)", (ROOT / "examples" / "tower.py").read_text())
    server = serve(*command.split()[1::2], "stop.steps=200")
    assert client_command(["play", "tower:Tower", "--server", Link(server.url, TOKEN).with_secret()]) == 0
    assert server.policy()["error"] is None


def test_every_lesson_of_the_ledge_can_be_won():
    game = Ledge()
    for lesson in config.load(ROOT / "examples" / "ledge.toml").curriculum:
        for seed in range(20):
            options = lessons.draw(lesson.message(1), np.random.default_rng(seed)).parameters
            seen, rewards = game.reset(seed=seed, options=options)[0], []
            for _ in range(options["length"]):
                (safe,) = np.flatnonzero(seen.reshape(5, 5)[tuple((2 + MOVES).T)])
                seen, reward, over, _, _ = game.step(safe)
                rewards.append(reward)
            assert (over, sum(rewards), rewards[-1]) == (True, 1, 1)


def test_the_lander_trains_and_is_evaluated(serve):
    server = serve("stop.steps=1000")
    assert "scores" in run(*example("lunar_lander.py", server)).stdout
    # The ten scores may come in several uploads, and `best` follows each only once it is on disk.
    eventually(lambda: (server.policy("lander")["best"] or {}).get("episodes") == 10)
    assert set(server.policy("lander")["metrics"]) == {"burns", "crashed"}


def test_the_pygame_game_trains(serve):
    server = serve()
    with started(*example("paddle.py", server), env=os.environ | {"SDL_VIDEODRIVER": "dummy"}):
        eventually(lambda: server.get("/api/status")["policies"] and server.policy("paddle")["version"])
    assert "caught" in server.policy("paddle")["metrics"]


@pytest.fixture
def display():
    """The name of a virtual display that only this test uses."""
    require(shutil.which("Xvfb"), "a virtual display", "apt-get install xvfb")
    require(all(map(importlib.util.find_spec, ("mss", "pynput"))), "mss and pynput", "pip install mss pynput")
    command = "Xvfb", "-displayfd", "1", "-screen", "0", "800x640x24", "-nolisten", "tcp", "-noreset"
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as xvfb:
        yield f":{xvfb.stdout.readline().strip()}"
        xvfb.terminate()


def test_the_window_is_seen_in_its_colours_and_scored_from_the_screen(serve, display, stack):
    # Run in a shell's background, the tests ignore SIGINT, and so would the bot.
    stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    server, environment = serve(), os.environ | {"DISPLAY": display, "SDL_AUDIODRIVER": "dummy"}
    with started(*example("window.py", server), env=environment) as bot:
        # Without a key press, the only point to be had is the crash that ends a game.
        while (score := int(bot.stdout.readline().split()[-1])) < 2:
            pass
        bot.send_signal(signal.SIGINT)
        assert bot.wait() == 0
    best = "/api/episode?policy=aliens&which=best"
    eventually(lambda: server.policy("aliens")["steps_stored"] and server.get(best)["total"] == score)
    with server.open(f"/api/episode/frames?policy=aliens&id={server.get(best)['id']}&count=1") as response:
        frame = np.asarray(Image.open(io.BytesIO(response.read())).convert("RGB"))
    (sky_red, _, sky_blue), (ground_red, _, ground_blue) = frame[[40, -2]].mean(axis=1)
    assert sky_blue > sky_red + 10
    assert ground_red > ground_blue + 20


def test_the_readmes_snippet_trains_and_prints_its_scores(serve):
    (snippet,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())
    link = Link(serve().url, TOKEN).with_secret()
    with started("python", "-uc", snippet.replace("ws://TOKEN@127.0.0.1:8765", link)) as game:
        assert any(re.fullmatch(r"game \d+: version [1-9]\d* scored \d+\n", line) for line in game.stdout)


@bounded_by_steps
@pytest.mark.long
def test_the_tower_learns_to_point_at_raiders_and_ships_without_foresight(serve, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")
    (command,) = re.findall(r"rl-server serve (.*)", (ROOT / "examples" / "tower.py").read_text())
    server = serve(*command.split()[1::2], "stop.steps=20000", f"data_dir={tmp_path}", small=False)
    game = "rl-client", "play", "tower:Tower", "--seed=0"
    trained = run(*game, "--server", Link(server.url, TOKEN).with_secret(), cwd=ROOT / "examples")
    assert (trained.returncode, trained.stderr) == (0, "")
    server.stop()
    file = DataFolder(tmp_path).policy("default").latest
    assert set(ExportedPolicy(file).observation_space) == {"units", "present"}
    shipped = run(*game, "--file", file, "--episodes=100", cwd=ROOT / "examples")
    # Random play scores about -15, and the built-in model is still below 0 after as many steps.
    assert float(re.findall(r"return (\S+) over 100", shipped.stdout)[-1]) > 15
