"""Several agents in one game, several policies on one server, and what the game reports."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text

from rl_client import Client, InputError, RefusedError
from rl_shared.spaces.layout import Spaces
from tests.support import models
from tests.support.games import NESTED, play, play_until
from tests.support.server import TOKEN
from tests.support.waiting import bounded_by_steps, eventually


def test_agents_act_on_their_own_ticks_and_leave_with_their_own_memories(serve, join, trained_on):
    server = serve("train.batch_size=31", "model.memory=lstm")
    client = join(server, Spaces(Discrete(3), Discrete(2)))
    periods, lifetimes = (1, 2, 5), (20, 14, 20)
    agents = [client.episode() for _ in periods]
    for tick in range(20):
        for number, agent in enumerate(agents):
            if tick < lifetimes[number]:
                if tick % periods[number] == 0:
                    agent.act(number)
                agent.reward(1)
            elif tick == lifetimes[number]:
                agent.end()
    for number in (0, 2):
        agents[number].end(number, truncated=True)
    eventually(lambda: server.policy()["version"] == 1 and server.policy()["episodes"] == 3)
    found = sorted(
        (f.observations["f0"].max(), f.rewards.tolist(), f.terminated, f.memory.any()) for f in trained_on
    )
    assert found == [(0, [1] * 20, False, False), (1, [2] * 7, True, False), (2, [5] * 4, False, False)]


@pytest.mark.parametrize("algo", ["algo=ppo", "algo=appo"])
@bounded_by_steps
def test_two_policies_train_against_each_other(algo, serve, join):
    """The taker grabs 1, 2 or 3 points. The guard sees that, and can block any grab but the smallest."""
    server = serve(algo, "train.lr=0.01", "train.epochs=4")
    taker = join(server, Spaces(Discrete(1), Discrete(3)), policy="taker")
    guard = join(server, Spaces(Discrete(3), Discrete(4)), policy="guard")

    def duel():
        taking, guarding = taker.episode(), guard.episode()
        taken = taking.act(0)
        blocked = guarding.act(taken) == taken and taken > 0
        for episode, sign in ((taking, 1), (guarding, -1)):
            episode.reward(sign * (0 if blocked else 1 + taken))
            episode.end()
        return taken

    moves = []
    while min(taker.status().version, guard.status().version) < 40:
        assert taker.wait_for_learner(60)
        assert guard.wait_for_learner(60)
        moves.append(duel())
    # Against a weak guard the dear moves pay best. Only the guard's learning can drive the taker from them.
    assert np.mean(np.equal(moves[-300:], 0)) > 0.8
    assert server.policy("taker")["return_mean"] == pytest.approx(
        -server.policy("guard")["return_mean"], abs=0.2
    )


def test_a_client_that_declares_nothing_gets_nested_spaces_from_the_server(serve, join):
    server = serve()
    join(server, NESTED)
    client = join(server, spaces=None)
    assert (client.observation_space, client.action_space) == (NESTED.observation, NESTED.action)
    play_until(client, lambda: client.status().version >= 2)
    assert "invalid" not in server.policy()["steps_dropped"]


def test_an_unsupported_space_is_refused_by_name(serve):
    with pytest.raises(InputError, match=r"observation_space\['chat'\] is a Text"):
        Client(serve().url, token=TOKEN, observation_space=Dict(chat=Text(9), x=Box(0, 1)))


def test_a_model_that_does_not_export_is_refused_with_the_reason(serve, join):
    server = serve("model.custom=tests.support.models:branching")
    with pytest.raises(RefusedError, match="cannot start: the model does not export to ONNX"):
        join(server)
    assert server.get("/api/status")["policies"] == {}


def test_the_games_own_numbers_reach_the_status(serve, join):
    server = serve()
    client = join(server)
    for training, metrics in (
        (True, {"score": 1, "<b>é": 5}),
        (True, {"score": np.int8(4)}),
        (False, {"score": 9}),
    ):
        episode = client.episode(training)
        episode.act(np.zeros(4))
        episode.end(metrics=metrics)
    eventually(lambda: server.policy()["evaluation_episodes"])
    assert server.policy()["metrics"] == {"score": 2.5, "<b>é": 5}
    assert (server.policy()["evaluation_metrics"], server.policy()["evaluation_steps"]) == ({"score": 9}, 1)


def test_the_callback_sees_every_update_and_its_bug_stops_nothing(serve, join, monkeypatch, caplog):
    monkeypatch.setattr(models, "UPDATES", [])
    client = join(serve("on_update=tests.support.models:note_update"), policy="mine")
    play_until(client, lambda: len(models.UPDATES) >= 4)
    assert models.UPDATES[:4] == [("mine", version) for version in (1, 2, 3, 4)]
    assert "on_update failed: RuntimeError: the user's bug" in caplog.text


@pytest.mark.parametrize(("stop", "least", "most"), [("steps=300", 300, 600), ("return_mean=10", 850, 1400)])
def test_training_stops_and_the_game_plays_on_with_the_last_version(serve, join, stop, least, most):
    server = serve(f"stop.{stop}")
    client = join(server)
    while client.wait_for_learner(60):
        play(client, 10)
    final = server.policy()
    assert (client.status().finished, client.status().version) == (True, final["version"])
    assert final["state"].startswith(f"finished: stop.{stop.partition('=')[0]}")
    assert least <= final["steps_trained"] <= most
    play(client, 500)
    client.close()
    assert (server.policy()["version"], server.policy()["steps_queued"]) == (final["version"], 0)
