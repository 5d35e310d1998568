"""engines/csharp/RlClient.cs, built as Unity would build it. csharp/Scenarios has the game's side."""

import itertools
import json
import os
import shutil
import socket
import subprocess

import pytest

from rl_shared.protocol.link import Link
from tests.support.bridges import POLICY_FILE, Bridge
from tests.support.server import TOKEN
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def scenarios(dotnet):
    return dotnet.build("tests/engines/csharp/Scenarios/Scenarios.csproj")


@pytest.fixture
def start(scenarios, dotnet, stack):
    def start(*arguments):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command, variables = [*scenarios, *map(str, arguments)], os.environ | dotnet.variables
        game = stack.enter_context(subprocess.Popen(command, env=variables, **pipes))
        stack.callback(game.kill)
        return (line.rstrip("\n") for line in game.stdout)

    return start


def test_it_starts_a_bridge_and_says_why_one_has_stopped(start, tmp_path):
    awkward = shutil.copy(POLICY_FILE, tmp_path / 'mon "modèle\\" $HOME \\')
    assert list(start("start", "rl-client", "--file", awkward)) == ["True", "2", "True"]
    stopped, *rest = start("start", "rl-client", "--file", "absent.onnx")
    assert stopped.startswith("the bridge has stopped")
    assert "rl-client: cannot play from absent.onnx" in stopped
    assert rest == ["", "False"]
    assert "no-such-program" in next(start("start", "no-such-program"))


def test_a_late_answer_holds_up_no_frame_and_loses_nothing(start, stack):
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    printed = start("late", listener.getsockname()[1])
    bridge = stack.enter_context(stack.enter_context(listener.accept()[0]).makefile("rw"))

    def answer(message):
        print(json.dumps(message), file=bridge, flush=True)

    assert json.loads(bridge.readline()) == {"hello": {}}
    answer({"version": 0})
    assert json.loads(bridge.readline()) == {"agents": {"1": {"observation": 1}, "2": {}}}
    assert [next(printed) for _ in range(4)] == ["False", "False", "False", "waiting"]
    answer({"actions": {"1": 7}})
    lines = []
    for line in bridge:
        lines.append(json.loads(line)["agents"])
        answer({"actions": {}})
    assert lines == [
        {"1": {"reward": 1.5}, "2": {"observation": 2, "action": 0}},
        {"2": {"observation": 3, "action": 0}},
        {"2": {"observation": 4, "action": 0}},
        {"2": {"done": True, "truncated": False}},
    ]
    assert list(printed) == ["True", "True 7", "True", "False"]


def test_a_late_action_that_may_have_become_illegal_is_asked_for_again(start, stack):
    bridge = stack.enter_context(Bridge("--file", POLICY_FILE))
    assert list(start("masks", bridge.port)) == ["True", "True", "2"]


def test_a_refused_observation_costs_no_reward_and_no_other_agents_step(start, serve, stack):
    server = serve('curriculum=[{parameters={level="é\\n\\"cave\\""}}]')
    bridge = stack.enter_context(Bridge("--server", Link(server.url, TOKEN).with_secret()))
    refusal = "agent '1': observation[0] is nan, but must be a finite float32"
    assert list(itertools.islice(start("everything", bridge.port), 4)) == [
        "True",
        "1 True 4",
        refusal,
        "True True",
    ]
    eventually(lambda: server.policy()["return_mean"] == 1.25)
    boss = eventually(lambda: (policy := server.policy('b"oss é'))["evaluation_episodes"] and policy)
    assert (boss["evaluation_return_mean"], boss["evaluation_metrics"]) == (2, {"hits": 1.5})
