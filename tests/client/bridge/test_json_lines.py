"""The bridge's own protocol, mostly with an exported policy."""

import base64
import json
import socket
import subprocess

import numpy as np
import pytest

from rl_client import ExportedPolicy
from rl_client.bridge.values import MAX_MESSAGE_BYTES
from tests.support.bridges import COMMAND, HELLO, POLICY_FILE, Bridge
from tests.support.programs import complaints

SEEN = [1, 2, 3, 4]
OBSERVATIONS = np.random.default_rng(0).uniform(-10, 10, (50, 4)).astype(np.float32)


@pytest.fixture(scope="module")
def bridge():
    with Bridge("--file", POLICY_FILE) as bridge:
        yield bridge


def test_it_acts_as_the_exported_policy_does(bridge):
    policy = ExportedPolicy(POLICY_FILE)
    expected = {str(i): policy.episode().act(each) for i, each in enumerate(OBSERVATIONS)}
    assert len(set(expected.values())) > 1
    for form in (np.ndarray.tolist, lambda each: base64.b64encode(each).decode()):
        entries = {str(i): {"observation": form(each)} for i, each in enumerate(OBSERVATIONS)}
        assert bridge.join(**HELLO).step(**entries) == expected


def test_a_game_without_spaces_is_told_them_and_masks_are_obeyed(bridge):
    answer = (game := bridge.connect()).ask(hello={})
    assert (answer["observation_space"], answer["action_space"]) == (
        "Box(-10.0, 10.0, (4,), float32)",
        "Discrete(3)",
    )
    masks = {"a": [1, 0, 0], "b": [False, True, False], "c": [0, 0, 1]}
    entries = {name: {"observation": SEEN, "mask": mask} for name, mask in masks.items()}
    assert game.step(**entries, gone={"reward": -1, "done": True}) == {"a": 0, "b": 1, "c": 2}


def test_lines_may_be_written_as_other_languages_write_them(bridge):
    game = bridge.connect()
    assert "version" in game.send(b'\xef\xbb\xbf{"hello": []}\r\n')
    assert game.send(b'{"hello": null, "agents": []}\r\n') == {"actions": {}}
    line = (
        '{"agents": {"é": {"observation": [1,2,3,4], "mask": [0,0,1], "done": 0, "action": null}, "7": []}}\n'
    )
    assert game.send(line.encode()) == {"actions": {"é": 2}}
    assert game.step(rival={"opponent_of": 7}, **{"é": {"done": 1, "metrics": []}}) == {}


BAD_LINES = {
    b"": "not JSON",
    b'{"agents": {"\xe9": {}}}': "UTF-8",
    b"[" * 100_000: "not JSON",
    b"[1]": "must be an object",
    b'{"agent": {}}': "unknown field 'agent'; did you mean agents?",
    b'{"agents": [{}]}': "agents is a list",
    b'{"agents": {"a": {"done": true}, "a": {}}}': "the key 'a' is given twice",
    b'{"status": "yes"}': "status is",
    b'{"max_upload": "fast"}': "max_upload",
    b'{"hello": {"action_space": "Discrete(3)"}}': "both observation_space and action_space",
    b'{"hello": {"observation_space": "Bx", "action_space": "Discrete(3)"}}': "observation_space: the name",
    b'{"hello": {"observation_space": "Discrete(3)", "action_space": "Discrete(3)"}}': "troubled.onnx",
    b'{"hello": {}, "agents": {}}': "alone",
}
BAD_ENTRIES = [
    (5, "the entry must be an object"),
    ({"obs": SEEN}, "unknown field 'obs'"),
    ({"observation": [1, 2]}, "observation has shape (2,)"),
    ({"observation": [1, 2, float("nan"), 4]}, "observation[2] is nan"),
    ({"observation": "1,2,3,4"}, "observation must hold numbers or base64"),
    ({"observation": "AAAA"}, "observation has 3 bytes"),
    ({"observation": {"image": "AAAA"}}, "observation is an image file"),
    ({"observation": SEEN, "mask": [0, 0, 0]}, "mask is all zeros"),
    ({"reward": "1"}, "reward must hold numbers"),
    ({"done": "true"}, "done is"),
    ({"observation": [1], "truncated": True}, "observation has shape (1,)"),
    ({"observation": SEEN, "action": 3}, "action is 3"),
    ({"action": 1}, "action needs the observation"),
    ({"metrics": {"score": 1}}, "metrics goes with done"),
    ({"done": True, "metrics": {"score": "high"}}, "metrics['score']"),
    ({"done": True, "result": "won"}, "result is 'won'"),
    ({"done": True, "abandon": True}, "abandon"),
    ({"policy": "boss"}, "policy is 'boss'"),
    ({"opponent_of": "nobody"}, "opponent_of is 'nobody'"),
    ({"teammate_of": "bad"}, "teammate_of leads in a circle"),
    ({"opponent_of": "old", "done": True, "result": "win"}, "result is 'win'"),
]


def test_a_bad_line_names_its_field_and_changes_nothing(bridge):
    game = bridge.join(**HELLO)
    game.step(old={"observation": SEEN, "explore": True})
    for line, problem in BAD_LINES.items():
        assert problem in game.send(line + b"\n")["error"]
    for entry, problem in BAD_ENTRIES:
        good = {"old": {"done": True, "result": "win"}, "new": {"observation": SEEN}}
        answer = game.ask(agents=good | {"bad": entry})
        assert answer["agent"] == "bad"
        assert answer["error"].startswith("agent 'bad': ")
        assert problem in answer["error"]
        # `old` has not ended, and `new` has not begun.
        assert "explore cannot change" in game.ask(agents={"old": {"explore": False}})["error"]
        assert "has no open episode" in game.ask(agents={"next": {"opponent_of": "new"}})["error"]


def test_a_value_of_any_depth_gets_an_error(bridge):
    game = bridge.join(**HELLO)
    for depth in range(950, 1010):
        assert "error" in game.send(b'{"agents": {"a": {"done": %b}}}\n' % (b"[" * depth + b"]" * depth))


def test_an_episode_of_a_file_samples_only_if_asked_to(bridge):
    for opening, samples in ({}, False), ({"explore": True}, True), ({"training": False}, True):
        entries = {str(i): {"observation": [0] * 4, **opening} for i in range(100)}
        assert (len(set(bridge.join(**HELLO).step(**entries).values())) > 1) == samples


def test_a_line_past_the_limit_gets_one_answer(bridge):
    game = bridge.join(**HELLO)
    assert "at most" in game.send(b" " * MAX_MESSAGE_BYTES + b'{"status": true}\n')["error"]
    assert game.step() == {}


@pytest.mark.parametrize("first", [b"POST / HTTP/1.1\r\n\r\n", b'{"agents": {}}\n', b"\n"])
def test_a_connection_that_does_not_begin_with_hello_is_closed(bridge, first):
    game = bridge.connect()
    assert "the first line must be" in game.send(first + b'{"hello": {}}\n')["error"]
    assert game.incoming.read() == b""


def test_a_hello_with_a_mistake_may_be_sent_again(bridge):
    game = bridge.connect()
    assert "action_space" in game.ask(hello=HELLO | {"action_space": "Discrete"})["error"]
    assert "no hello has succeeded" in game.ask(agents={})["error"]
    assert "version" in game.ask(hello=HELLO)


def test_it_listens_on_loopback_alone(bridge):
    with socket.socket() as beside:
        beside.bind(("127.0.0.2", bridge.port))
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.3", bridge.port))


def test_on_standard_streams_it_prints_only_answers_and_ends_with_its_game(link, cache):
    lines = [
        {"hello": HELLO | {"policy": "idle"}},
        {"agents": {"a": {"observation": SEEN, "mask": [0, 1, 0]}}},
    ]
    text = "".join(f"{json.dumps(each)}\n" for each in lines).encode()
    command = *COMMAND, "--stdio", "--server", link, "--cache-dir", cache
    result = subprocess.run(command, input=text, capture_output=True)
    assert (result.returncode, complaints(result.stderr)) == (0, b"")
    assert result.stdout == b'{"version": 0}\n{"actions": {"a": 1}}\n'


def test_a_mistake_in_the_flags_is_reported_before_any_game_connects(bridge):
    mistakes = {
        ("--file", "absent.onnx"): "cannot play from absent.onnx",
        ("--server", "ws://127.0.0.1:1"): "no token",
        ("--server", "ws://t@127.0.0.1:1", "--max-upload", "fast"): "--max-upload",
        ("--file", str(POLICY_FILE), "--stdio", "--protocol", "godot"): "cannot go with --stdio",
        ("--file", str(POLICY_FILE), "--port", str(bridge.port)): "is another bridge or trainer on it?",
    }
    for flags, problem in mistakes.items():
        result = subprocess.run([*COMMAND, *flags], capture_output=True)
        assert (result.returncode, result.stdout) == (1, b"")
        assert problem.encode() in result.stderr
