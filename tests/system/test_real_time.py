"""Stacked frames, previous actions and the pace: in training, across a restart, and in the export."""

from itertools import pairwise

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rl_client import ExportedPolicy, InputError, RefusedError
from rl_server.storage.data_folder import DataFolder
from rl_shared.spaces.layout import Spaces
from tests.support.games import DISCRETE, play
from tests.support.server import TOKEN
from tests.support.waiting import bounded_by_steps, eventually

BLINK = Spaces(Box(-1, 1, (1,)), Discrete(2))
REAL_TIME = {"frame_stack": 2, "previous_actions": 1, "fps": 20}


def blink(episode, rng):
    """Pays for the previous action if the last frame was dark, and otherwise for the other one."""
    actions, frames = [0], rng.choice([-1, 1], 17)
    frames[0] = frames[1]
    for before, now in pairwise(frames):
        actions.append(episode.act([now]))
        episode.reward((actions[-1] == actions[-2] ^ (before > 0)) / 16)
    episode.end()
    return actions


@bounded_by_steps
def test_a_game_that_needs_both_is_learned_and_its_export_acts_the_same(serve, join, tmp_path):
    settings = f"data_dir={tmp_path}", "train.lr=0.01", "train.gamma=0", "model.hidden=32", "train.epochs=4"
    server, rng = serve(*settings, "stop.steps=5000"), np.random.default_rng(0)
    client = join(server, BLINK, seed=0, **REAL_TIME)
    while client.wait_for_learner(60):
        blink(client.episode(), rng)
    server.stop()

    # A client that declares nothing does as the first one did, also after a restart.
    later = join(serve(*settings, "stop.steps=5000"), None)
    exported = ExportedPolicy(DataFolder(tmp_path).policy("default").latest)
    played = []
    for policy in client, later, exported:
        assert (policy.observation_space, policy.pace().fps) == (BLINK.observation, 20)
        episodes, rng = [policy.episode(explore=False) for _ in range(5)], np.random.default_rng(1)
        played.append([blink(each, rng) for each in episodes])
        assert [each.total_reward for each in episodes] == [1] * 5
    assert played[0] == played[1] == played[2]


def test_the_learner_gets_each_episodes_own_frames_and_actions(serve, join, trained_on):
    server = serve("train.batch_size=6")
    client = join(server, BLINK, frame_stack=3, previous_actions=2)
    episodes = {sign: client.episode() for sign in (1, -1)}
    for step in range(3):
        for sign, episode in episodes.items():
            episode.act([sign * (step + 1) / 4], mask=np.arange(2) != step % 2)
        with pytest.raises(InputError):
            episode.act([1], mask=[0, 0])
    for sign, episode in episodes.items():
        episode.end([sign], truncated=True)
    eventually(lambda: server.policy()["version"] == 1)
    for sign, fragment in zip(episodes, trained_on, strict=True):
        assert (4 * sign * fragment.observations["f0"]).tolist() == [
            [1, 1, 1],
            [1, 1, 2],
            [1, 2, 3],
            [2, 3, 4],
        ]
        assert fragment.observations["f1"].tolist() == [[0, 0], [0, 1], [1, 0], [0, 1]]


def test_a_client_that_stacks_otherwise_is_told_what_the_policy_does(serve, join):
    server = serve("observation_space=Box(-10, 10, (4,), float32)", "action_space=Discrete(3)")
    play(join(server, None, frame_stack=4), 10)
    for spaces, options in (DISCRETE, {}), (DISCRETE, {"frame_stack": 2}), (None, {"previous_actions": 1}):
        with pytest.raises(RefusedError, match="policy 'default' has frame_stack=4 and previous_actions=0"):
            join(server, spaces, **options)
    # A game that stacks by its own means, as a released client must, declares the stacked space.
    play(join(server, Spaces(Box(-10, 10, (4, 4)), Discrete(3))), 10)
    play(join(server, DISCRETE, frame_stack=4, fps=5), 10)
    eventually(lambda: server.policy()["steps_received"] == 30)


def test_play_takes_the_stack_and_the_pace_from_an_export(
    serve, client_command, tmp_path, monkeypatch, capsys
):
    server, game = serve(f"data_dir={tmp_path}"), ["play", "tests.support.zoo:MaskInInfo", "--episodes=1"]
    flags = "--frame-stack=2", "--previous-actions=1", "--fps=50", "--token", TOKEN
    assert client_command([*game, "--server", server.url, *flags]) == 0
    server.stop()

    rates, file = [], str(DataFolder(tmp_path).policy("default").latest)
    monkeypatch.setattr("rl_client.pace.Pace.wait", lambda pace: rates.append(pace.fps))
    assert (client_command([*game, "--file", file]), rates) == (0, [50] * 5)
    assert client_command([*game, "--file", file, "--frame-stack=3"]) == 1
    assert "was trained with frame_stack=2 and previous_actions=1" in capsys.readouterr().err
