"""What a game says to the bridge reaches a real server."""

import base64
import json
import select

import numpy as np
import pytest

from rl_shared.protocol import wire
from rl_shared.protocol.link import Link
from rl_shared.protocol.messages import Limit
from tests.support.bridges import HELLO, Bridge, GodotGame
from tests.support.server import TOKEN
from tests.support.waiting import eventually

SEEN = [1, 2, 3, 4]
IDLE = "train.batch_size=100000", "train.replay=off"


@pytest.fixture
def bridge_to(stack):
    return lambda server, *flags: stack.enter_context(
        Bridge("--server", Link(server.url, TOKEN).with_secret(), *flags)
    )


def test_each_reward_and_end_belongs_to_the_action_before_it(serve, bridge_to, trained_on):
    server = serve("train.batch_size=4", "train.replay=off", "train.fragment_s=1")
    game = bridge_to(server).join(**HELLO)
    first = game.step(a={"observation": [1, 0, 0, 0]}, b={"observation": [5, 0, 0, 0]})
    assert "error" in game.ask(agents={"a": {"reward": 100}, "b": {"observation": [0]}})
    game.step(a={"reward": 1})
    second = game.step(a={"observation": [2, 0, 0, 0], "reward": 2}, b={"observation": [6, 0, 0, 0]})
    game.step(
        a={"reward": 4, "done": True, "metrics": {"coins": 3}},
        b={"reward": 8, "truncated": True, "observation": [7, 0, 0, 0]},
    )
    game.step(a={"done": True})
    eventually(lambda: trained_on)
    a, b = sorted(trained_on, key=lambda each: each.episode)
    assert (a.rewards.tolist(), a.terminated, b.rewards.tolist(), b.terminated) == (
        [3, 4],
        True,
        [0, 8],
        False,
    )
    assert np.frombuffer(b.observations.tobytes(), np.float32)[::4].tolist() == [5, 6, 7]
    assert [x.actions.ravel().tolist() for x in (a, b)] == [[first[x], second[x]] for x in "ab"]
    policy = server.policy()
    assert (policy["episodes"], policy["return_mean"], policy["metrics"]) == (2, 7.5, {"coins": 3})


def test_evaluation_human_play_lessons_and_a_second_policy(serve, bridge_to, monkeypatch):
    server = serve(*IDLE, "imitation.epochs=0", "curriculum=[{parameters={gap=3}}]")
    game = bridge_to(server, "--policy-of", "boss=ogre").join(**HELLO)
    assert game.ask(
        hello={"policy": "boss", "observation_space": "Discrete(2)", "action_space": "Box(2, 3, (2,))"}
    )
    assert game.ask(agents={"pupil": {}}) == {"actions": {}, "parameters": {"pupil": {"gap": 3}}}
    actions = game.step(
        person={"observation": SEEN, "action": 2},
        judged={"observation": SEEN, "explore": False},
        boss={"observation": 1, "policy": "boss"},
    )
    assert actions.keys() == {"judged", "boss"}
    assert all(2 <= each <= 3 for each in actions["boss"])
    ends = {
        name: {"reward": total, "done": True} for total, name in enumerate(("person", "judged", "boss"), 1)
    }
    game.step(**ends, pupil={"abandon": True})
    game.until(lambda status: status["demonstrations_stored"] == 1)
    eventually(lambda: server.policy("ogre")["return_mean"] == 3)
    eventually(lambda: server.policy()["evaluation_return_mean"] == 2)
    assert server.policy()["episodes"] == 0

    received, decode = [], wire.decode
    monkeypatch.setattr(wire, "decode", lambda *a, **k: received.append(decode(*a, **k)) or received[-1])
    assert game.ask(max_download="64kbit", max_upload="none") == {}
    eventually(lambda: received.count(Limit(32_000)) == 2)


def test_opponents_play_the_league(serve, bridge_to):
    server = serve("train.replay=off")
    game = bridge_to(server, "--wait-for-learner").join(**HELLO)
    while not server.get("/api/league")["games"]:
        sides = {"rival": {"opponent_of": "me"}, "ally": {"teammate_of": "rival"}, "me": {}}
        game.step(**{name: side | {"observation": SEEN} for name, side in sides.items()})
        game.step(me={"done": True, "result": "win"}, rival={"done": True, "reward": 1}, ally={"done": True})
    assert [x["newest_score"] for x in server.get("/api/league")["members"] if x["games"]] == [1]


def test_a_game_that_dies_has_its_episodes_abandoned_and_the_next_shares_its_client(serve, bridge_to):
    server = serve(*IDLE)
    bridge = bridge_to(server, "--downscale=2")
    hello = {"observation_space": "Box(0, 255, (32, 32, 3), uint8)", "action_space": "Discrete(2)"}
    game = bridge.join(**hello)
    for _ in range(3):
        game.step(a={"observation": base64.b64encode(bytes(32 * 32 * 3)).decode(), "reward": 1})
    game.close()
    restarted = bridge.join(**hello)
    restarted.until(lambda status: (status["steps_sent"], status["drop_reasons"]) == (2, {"unfinished": 1}))
    assert server.export()[0].training_spaces().observation.shape == (16, 16, 3)
    assert (server.policy()["episodes"], len(server.get("/api/status")["clients"])) == (0, 1)
    assert "fork" in restarted.ask(hello=hello | {"action_space": "Discrete(3)"})["error"]
    assert restarted.status()["connected"]


def test_flags_decide_which_episodes_are_evaluations(serve, bridge_to):
    server = serve(*IDLE)
    game = bridge_to(server, "--evaluate-every=2").join(**HELLO)
    for _ in range(4):
        game.step(a={"observation": SEEN, "explore": True})
        game.step(a={"done": True})
        game.step(a={"done": True})
    eventually(lambda: (server.policy()["episodes"], server.policy()["evaluation_episodes"]) == (2, 2))


def test_a_game_joins_a_deleted_policy_anew_and_waits_for_no_other_games_hello(serve, bridge_to):
    server = serve(*IDLE)
    old = (bridge := bridge_to(server)).join(**HELLO)
    old.step(a={"observation": SEEN})
    server.delete("/api/policies?policy=default&confirm=default")
    old.until(lambda status: "deleted" in (status["error"] or ""))
    assert bridge.join(**HELLO).status()["connected"]
    assert "a" in old.step(a={"observation": SEEN, "reward": 1})

    server.stop()
    waiting = bridge.connect()
    waiting.socket.sendall(json.dumps({"hello": HELLO | {"policy": "unreachable"}}).encode() + b"\n")
    assert "a" in bridge.join(**HELLO).step(a={"observation": SEEN})
    assert select.select([waiting.socket], [], [], 0)[0] == []


def test_a_godot_4_game_with_two_policies(serve, bridge_to, stack):
    server = serve(*IDLE)
    bridge = bridge_to(server, "--protocol=godot", "--policy=hero")
    info = {
        "n_agents": 2,
        "observation_space": [{"obs": {"size": [size], "space": "box"}} for size in (1, 2)],
        "action_space": [
            {"jump": {"size": 2, "action_type": "discrete"}},
            {"move": {"size": 2, "action_type": "continuous"}},
        ],
    }
    assert stack.enter_context(GodotGame(bridge.port, **info)).first_request == {"type": "close"}
    assert "give it a policy_name of its own" in bridge.printed("A game was disconnected")

    game = stack.enter_context(GodotGame(bridge.port, **info, agent_policy_names=["shared_policy", "wolf"]))
    assert game.first_request == {"type": "reset"}
    seen = [{"obs": [0]}, {"obs": [5, 5]}]
    hero, wolf = game.answer(type="reset", obs=seen, info=[{}, {}])["action"]
    assert hero["jump"] in (0, 1)
    assert [abs(each) <= 1 for each in wolf["move"]] == [True, True]
    infos = [{"is_success": True, "note": "text"}, {}]
    for dones in ([True, False], [True, True]):
        assert game.answer(type="step", obs=seen, reward=[1, 2], done=dones, info=infos)["type"] == "action"
    eventually(lambda: [server.policy(x)["episodes"] for x in ("hero", "wolf")] == [2, 1])
    assert [server.policy(x)["return_mean"] for x in ("hero", "wolf")] == [1, 4]
    assert server.policy("hero")["metrics"] == {"is_success": 1}

    not_finite = b'{"type":"step","obs":[{"obs":[0]},{"obs":[-inf,nan]}],"reward":[0,0],"done":[false,false]}'
    assert game.answer(not_finite) == {"type": "close"}
    assert "agent '1': observation['obs'][0] is -inf" in bridge.printed("A game was disconnected")
