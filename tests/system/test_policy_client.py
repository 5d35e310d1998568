"""Bots that were written on RLlib's classic client."""

import inspect
import re
from pathlib import Path

import gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from ray.rllib.env.policy_client import PolicyClient as Original

from rl_client import ExternalEnv, InputError, PolicyClient, RefusedError
from rl_server import config
from rl_shared.spaces.layout import Spaces
from tests.support.games import CONTINUOUS, play
from tests.support.programs import run
from tests.support.server import TOKEN
from tests.support.waiting import eventually

GUIDE = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text()
SPACES = "observation_space=Box(-10, 10, (4,), float32)", "action_space=Discrete(3)"
METHODS = "start_episode", "get_action", "log_action", "log_returns", "end_episode", "update_policy_weights"


def seen(value):
    return np.full(4, value, np.float32)


def told(fragments):
    return sorted((f.observations["f0"].flat[0], f.rewards.tolist(), f.terminated) for f in fragments)


@pytest.fixture
def connect(stack, monkeypatch):
    monkeypatch.setenv("RL_TOKEN", TOKEN)

    def connect(server, *arguments, **options):
        client = PolicyClient(f"http://127.0.0.1:{server.port}", *arguments, **options)
        stack.callback(client.close)
        return client

    return connect


@pytest.mark.parametrize("method", ["__init__", *METHODS])
def test_it_takes_the_arguments_that_rllibs_client_takes(method):
    def arguments(owner):
        parameters = inspect.signature(getattr(owner, method)).parameters.values()
        return [(each.name, each.default) for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]

    assert arguments(PolicyClient) == arguments(Original)


def test_the_guides_bot_trains_and_loses_nothing_though_it_never_closes(serve, tmp_path, monkeypatch):
    (tmp_path / "rl.toml").write_text(re.search(r"(?s)```toml\n(.*?)```", GUIDE)[1])
    settings = config.load(tmp_path / "rl.toml")
    spaces = f"observation_space={settings.observation_space}", f"action_space={settings.action_space}"
    server = serve(*spaces, "train.fragment_s=60")
    bot = re.search(r"(?s)```python\n(.*?)```", GUIDE)[1].replace(
        "my-server:9900", f"127.0.0.1:{server.port}"
    )
    monkeypatch.setenv("RL_TOKEN", TOKEN)
    played = run("python", "-c", bot)
    assert (played.returncode, played.stderr) == (0, "")
    eventually(lambda: server.policy()["episodes"] == 100 and server.policy()["version"] > 0)


def test_the_guide_maps_only_to_settings_that_exist():
    ours = re.findall(r"`([\w.]+)`", "".join(re.findall(r"(?m)^\| [^|]*\|([^|]*)\|[^|]*\|$", GUIDE)))
    assert len(ours) > 15
    assert set(ours) <= set(config.declared())


def test_overlapping_episodes_keep_their_own_rewards(serve, connect, trained_on):
    server = serve(*SPACES, "train.batch_size=4", "train.fragment_s=60")
    client = connect(server)
    ids = [client.start_episode("a"), client.start_episode(), client.start_episode(training_enabled=False)]
    assert ids[0] == "a"
    for _ in range(2):
        with pytest.raises(InputError, match="nan"):
            client.get_action(ids, dict(zip(ids, map(seen, (0, 1, np.nan)), strict=True)))
        actions = client.get_action(ids, {each: seen(number) for number, each in enumerate(ids)})
        assert list(actions) == ids
        assert set(actions.values()) <= {0, 1, 2}
        for number, each in enumerate(ids):
            client.log_returns(each, number, info={"anything": object()})
            client.log_returns(episode_id=each, reward=10)
    for each in ids:
        client.end_episode(each, seen(9))
    for call, complaint in (
        (lambda: client.start_episode("a"), "has been used"),
        (lambda: client.get_action("a", seen(0)), "has ended"),
        (lambda: client.log_returns("b", 1), "never started"),
    ):
        with pytest.raises(ValueError, match=complaint):
            call()
    client.close()
    eventually(lambda: server.policy()["version"] == 1)
    assert told(trained_on) == [(0, [10, 10], True), (1, [11, 11], True)]
    assert server.policy()["evaluation_return_mean"] == 24


def test_agents_come_and_go_within_one_episode(serve, connect, trained_on):
    server = serve(*SPACES, "train.batch_size=6", "train.fragment_s=60")
    client = connect(server)
    game = client.start_episode()
    assert set(client.get_action(game, {"a": seen(1), "b": seen(2)})) == {"a", "b"}
    client.log_returns(game, {"a": 1, "b": 2}, {}, {"a": False, "b": True, "__all__": False})
    client.log_returns(game, {"b": 20, "never moves": 0})
    with pytest.raises(InputError, match=r"agent 3: observation has shape"):
        client.get_action(game, {"a": seen(1), 3: [0]})
    with pytest.raises(InputError, match="several agents"):
        client.log_returns(game, 5)
    assert set(client.get_action(game, {"a": seen(1), "b": seen(2), 3: seen(3)})) == {"a", 3}
    client.log_returns(game, {"a": 1, "b": 0, 3: 3}, multiagent_done_dict={3: True})
    assert set(client.get_action(game, {"a": seen(1), "b": seen(4)})) == {"a", "b"}
    client.log_returns(game, {"a": 1, "b": 4}, multiagent_done_dict={"__all__": True})
    assert client.get_action(game, {"a": seen(1)}) == {}
    client.end_episode(game, {})
    client.close()
    eventually(lambda: server.policy()["version"] == 1)
    assert told(trained_on) == [(1, [1, 1, 1], True), (2, [22], True), (3, [3], True), (4, [4], True)]
    assert (server.policy()["episodes"], server.policy()["return_mean"]) == (4, 8)


def test_a_dict_observation_is_told_from_a_dict_of_agents(serve, connect):
    client = connect(serve("observation_space=Dict(a=Discrete(2))", "action_space=Discrete(1)"))
    assert client.get_action(client.start_episode(), {"a": 1}) == 0
    assert client.get_action(client.start_episode(), {"a": {"a": 1}}) == {"a": 0}


def test_agents_are_mapped_to_policies_with_their_own_spaces(serve, connect):
    server = serve(*SPACES)
    policies = {"prey": None, "hunter": (None, CONTINUOUS.observation, CONTINUOUS.action, {})}
    with pytest.raises(InputError, match=r"policies\['prey'\] must be"):
        connect(server, policies={"prey": Discrete(2)})
    client = connect(
        server, policies=policies, policy_mapping_fn=lambda agent, episode, **_: agent.rstrip("12")
    )
    game = client.start_episode()
    with pytest.raises(InputError, match="gave 'bird'"):
        client.get_action(game, {"prey1": seen(0), "bird": seen(0)})
    actions = client.get_action(game, {"prey1": seen(0), "prey2": seen(0), "hunter": np.zeros((2, 3))})
    assert actions["hunter"] in CONTINUOUS.action
    client.end_episode(game, None)
    eventually(lambda: [server.policy(name)["steps_received"] for name in policies] == [2, 1])


def test_log_action_records_a_demonstration(serve, connect):
    server = serve(*SPACES)
    client = connect(server)
    alone, together = client.start_episode(), client.start_episode()
    client.log_action(alone, seen(0), 2)
    with pytest.raises(InputError, match="agent 'b': action is 7"):
        client.log_action(together, {"a": seen(0), "b": seen(0)}, {"a": 1, "b": 7})
    client.log_action(together, {"a": seen(0), "b": seen(0)}, {"a": 1, "b": 0})
    client.close()
    assert (server.policy()["demonstration_steps"], server.policy()["steps_received"]) == (3, 0)


def test_without_an_interval_weights_are_held_back(serve, connect, between, join, caplog):
    server = serve(*SPACES, "train.batch_size=10")
    proxy = between(server)
    arguments = ("local", None), ("local", False), (), ("remote", None)
    clients = [connect(proxy, *each) for each in arguments]
    assert caplog.text.count("runs locally") == 1
    play(join(server), 10)
    eventually(lambda: all(client._clients["default"]._session.policy.version for client in clients))
    assert [client.status().version for client in clients] == [0, 0, 1, 1]

    proxy.stall()
    client, game = clients[0], clients[0].start_episode()
    for step in range(10):
        if step == 4:
            client.update_policy_weights()
        client.get_action(game, seen(0))
    client.end_episode(game, seen(0))
    proxy.resume()
    eventually(lambda: server.policy()["version"] == 2)
    assert server.policy()["lag_mean"] == 4 / 10

    game = clients[1].start_episode()
    eventually(lambda: clients[1].get_action(game, seen(0)) is None or "too old to learn" in caplog.text)
    clients[1].get_action(game, seen(0))
    assert caplog.text.count("too old to learn") == 1


def test_the_spaces_in_the_settings_bind_the_default_policy_only(serve, join, connect, tmp_path):
    with pytest.raises(RefusedError, match="the server's settings must give them"):
        connect(serve())
    server = serve(*SPACES, f"data_dir={tmp_path}", "stop.steps=1")
    with pytest.raises(RefusedError, match=r"observation_space\.kind is dict on this client"):
        join(server, Spaces(Dict(a=Box(0, 1)), Discrete(3)))
    assert join(server, CONTINUOUS, policy="other").action_space == CONTINUOUS.action
    server.stop()
    with pytest.raises(
        InputError, match=r"action_space\.n is 4 in the settings, but 3 in .*policies.default"
    ):
        serve("action_space=Discrete(4)", f"data_dir={tmp_path}")


def test_a_bot_reaches_its_own_game_as_env_and_the_game_may_drive_itself(serve, connect):
    class Board(ExternalEnv):
        def __init__(self):
            ExternalEnv.__init__(self, gym.spaces.Discrete(3), gym.spaces.Box(-10, 10, (4,)))

        def run(self):
            game = self.start_episode()
            self.get_action(game, observation=seen(0))
            self.log_returns(game, 4)
            self.end_episode(game, seen(1))

    server, board = serve(), Board()
    with pytest.raises(InputError, match="has no client yet"):
        board.run()
    client = connect(server, env=board)
    assert (client.env, client.local) == (board, True)
    client.env.run()
    eventually(lambda: server.policy()["return_mean"] == 4)

    env = connect(server).env
    assert env.get_action(env.start_episode(), env.observation_space.sample()) in env.action_space
    with pytest.raises(AttributeError, match=r"has no 'window'.*PolicyClient\(address, env="):
        _ = env.window


def test_a_bots_numbers_and_time_limits_reach_the_server(serve, connect, trained_on):
    server = serve(*SPACES, "train.batch_size=5", "train.fragment_s=60")
    client, limit = connect(server), {"TimeLimit.truncated": True}
    rubbish = {
        "board": np.zeros(3),
        "inf": np.float16("inf"),
        "huge": 10**400,
        7: 1,
        "name": "x",
        "metrics": {"": 1},
    }
    for value, info, last, ending in (
        (1, {"gold": np.int8(3), "metrics": {"place": 2}}, None, {}),
        (2, rubbish | limit, seen(9), {}),
        (3, dict(limit), "not an observation", {}),
        (4, {"gold": 100}, seen(9), {"truncated": True, "metrics": {"gold": 5}}),
    ):
        game = client.start_episode()
        client.get_action(game, seen(value))
        client.log_returns(game, 1, info)
        info.clear()  # Games reuse the dict.
        with pytest.raises(InputError, match="metrics"):
            client.end_episode(game, last, metrics={"gold": "much"})
        client.end_episode(game, last, **ending)
    game = client.start_episode()
    client.get_action(game, {"a": seen(5)})
    client.log_returns(
        game, {"a": 1}, {"a": {"kills": 6}, "__common__": {"x": 1}}, {"a": True, "__all__": True}
    )
    client.end_episode(game, {})
    client.close()
    eventually(lambda: server.policy()["version"] == 1)
    assert [terminated for *_, terminated in told(trained_on)] == [True, False, True, False, True]
    assert server.policy()["metrics"] == {"gold": 4, "place": 2, "kills": 6}


def test_a_bot_with_gyms_spaces_has_its_misreadings_repaired_and_counted_once(serve, connect):
    server = serve()
    spaces = gym.spaces.Tuple([gym.spaces.Discrete(5)] * 2), gym.spaces.Discrete(3)
    client = connect(server, policies={"default": spaces}, invalid="repair")
    game = client.start_episode()
    client.get_action(game, {"a": (-18, 1), "b": (0, -1)})
    client.log_returns(game, {"a": np.nan, "b": 2})
    client.end_episode(game, None)
    assert client.status().values_repaired == 3
    eventually(lambda: (server.policy()["episodes"], server.policy()["return_mean"]) == (2, 1))
