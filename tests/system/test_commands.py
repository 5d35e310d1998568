"""The commands, as separate processes."""

import contextlib
import os
import re
import signal
import socket
from pathlib import Path

import pytest
from gymnasium.spaces import Box

from benchmarks import learning
from rl_server.cli.processes import Processes
from rl_shared.errors import Error
from rl_shared.protocol.link import Link
from tests.support.programs import run, started
from tests.support.server import TOKEN
from tests.support.waiting import bounded_by_steps, eventually


def group(leader):
    """The live processes that `leader` started, and itself."""
    members = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, group_id = stat.read_text().rpartition(")")[2].split()[:3]
            members += [stat.parent.name] if int(group_id) == leader.pid and state != "Z" else []
    return members


@bounded_by_steps
def test_the_demo_solves_cartpole_with_ppo_and_leaves_no_process():
    with started("rl-server", "demo", "--seed", "0") as demo:
        output, errors = demo.communicate()
    assert (demo.returncode, errors) == (0, "")
    assert re.search(r"version \d+, .* return \d+.*, lag [01]\.\d, update [\d,]+ B of 270,344 B", output)
    assert int(re.search(r"Solved .* after ([\d,]+) steps", output)[1].replace(",", "")) < 100_000
    assert group(demo) == []


@bounded_by_steps
@pytest.mark.long
def test_appo_solves_cartpole_in_small_updates():
    result = learning.run("CartPole-v1", "appo", seed=0, max_steps=120_000, assignments=[])
    assert result.solved
    assert result.wire_bytes < 1500
    assert result.lag_max <= 1
    assert result.dropped_after_upload < 0.05


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_demo_leaves_no_process(how, tmp_path, stack):
    # Run in a shell's background, the tests ignore SIGINT, and so would their children.
    stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    with started("rl-server", "demo", env=os.environ | {"TMPDIR": str(tmp_path)}) as demo:
        eventually(lambda: len(group(demo)) == 2)
        demo.send_signal(how)
        output, errors = demo.communicate()
    assert "Solved" not in output
    assert "Traceback" not in errors
    eventually(lambda: group(demo) == [])


def test_serve_prints_a_link_that_plays_a_users_own_game(tmp_path):
    (tmp_path / "my_game.py").write_text("import gymnasium\ndef make(): return gymnasium.make('Pendulum-v1')")
    with started("rl-server", "serve", "--port", "0", "--device", "cpu", cwd=tmp_path) as server:
        link = server.stdout.readline().removeprefix("Join link: ").strip()
        assert run("rl-server", "link", cwd=tmp_path).stdout.strip() == link
        played = run("rl-client", "play", "my_game:make", "--server", link, "--episodes", "2", cwd=tmp_path)
        assert (played.returncode, played.stderr) == (0, "")
        assert re.search(r"connected  version 0  return -\d+", played.stdout)
        server.terminate()
        log = server.communicate()[1]
    assert server.returncode == 0
    assert [re.sub(r"^\S+ ('.*?' )?", "", line)[:16] for line in log.splitlines()] == [
        "Starting rl-serv",
        "Using cpu: the d",
        "Policy 'default'",
        "Policy 'default'",
        "joined policy 'd",
        "left",
        "Policy 'default'",
    ]
    assert Link.parse(link).token not in log
    admin = tmp_path / "rl-data" / "admin-token"
    assert (admin.stat().st_mode & 0o777, admin.read_text().strip() in link + log) == (0o600, False)


def test_a_policy_is_trained_evaluated_exported_and_played_from_the_command_line(serve, tmp_path):
    server = serve(f"data_dir={tmp_path / 'rl-data'}", "stop.steps=1500", "train.lr=0.01")
    online = "play", "CartPole-v1", "--server", Link(server.url, TOKEN).with_secret()
    assert "finished training" in run("rl-client", *online).stdout
    assert "no best version yet" in run("rl-server", "export", "--best", cwd=tmp_path).stderr
    evaluated = run("rl-client", *online, "--evaluate", "--episodes", "5", "--seed", "1").stdout
    eventually(lambda: (server.policy()["best"] or {}).get("episodes") == 5)
    assert "'default'" in run("rl-server", "export", "--policy", "other", cwd=tmp_path).stderr
    assert "which scored" in run("rl-server", "export", "my bot.onnx", "--best", cwd=tmp_path).stdout
    server.stop()

    offline = "--file", "my bot.onnx", "--episodes", "5", "--seed", "1"
    played = run("rl-client", "play", "CartPole-v1", *offline, cwd=tmp_path).stdout
    assert re.findall(r"return (\S+)", played)[-1] == re.findall(r"return (\S+)", evaluated)[-1]
    assert "in this game, but" in run("rl-client", "play", "Acrobot-v1", *offline, cwd=tmp_path).stderr


def test_play_shrinks_images_before_the_policy_sees_them(serve, join, tmp_path):
    (tmp_path / "snow.py").write_text(
        "import gymnasium\n"
        "def make():\n"
        "    screen = gymnasium.spaces.Box(0, 255, (40, 60, 3), 'uint8')\n"
        "    game = gymnasium.make('CartPole-v1')\n"
        "    return gymnasium.wrappers.TransformObservation(game, lambda _: screen.sample(), screen)\n"
    )
    server = serve()
    online = "--server", Link(server.url, TOKEN).with_secret(), "--episodes", "2"
    run("rl-client", "play", "snow:make", *online, "--downscale", "4", "--bits", "3", cwd=tmp_path)
    assert server.policy()["episodes"] == 2
    assert join(server, spaces=None).observation_space == Box(0, 7, (10, 15, 3), "uint8")


def test_a_child_that_fails_takes_the_run_down_with_its_message():
    with Processes() as processes, pytest.raises(Error, match=r"did you mean train\.lr"):
        processes.start_server("--set", "train.rl=1")


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("rl-server serve --max-upload 256 --algo dqn", r"(?s)--algo.*--max-upload.*needs a unit"),
        ("rl-server serve --port {busy}", "cannot listen on 127.0.0.1 port"),
        ("rl-server serve --port 0 --data-dir /dev/null/data", "data folder"),
        ("rl-server link", "no server has run"),
        ("rl-client play CartPole-v1 --server ws://127.0.0.1:{busy}", "no token"),
        ("rl-client play Cartpole-v1 --server ws://t@127.0.0.1:{busy}", "Did you mean: `CartPole`"),
        ("rl-client play nowhere:make --server ws://t@127.0.0.1:{busy}", "No module named 'nowhere'"),
        ("rl-client play ./game.py:make --server ws://t@127.0.0.1:{busy}", "such as my_game:make"),
        ("rl-client play os:nothing --server ws://t@127.0.0.1:{busy}", "no function or class"),
        ("rl-client play CartPole-v1 --file none.onnx", "cannot play from none.onnx"),
        ("rl-server export", "holds no policy"),
        (
            "rl-server serve --port 0 --set model.custom=nowhere:make",
            "model.custom.*No module named 'nowhere'",
        ),
        ("rl-client play CartPole-v1 --server ws://t@127.0.0.1:{busy} --max-upload 9", "needs a unit"),
    ],
)
def test_a_mistake_gets_one_clear_message(command, complaint, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        result = run(*command.format(busy=busy.getsockname()[1]).split(), cwd=tmp_path)
    assert result.returncode == 1
    assert re.search(complaint, result.stderr)
    assert "Traceback" not in result.stderr
