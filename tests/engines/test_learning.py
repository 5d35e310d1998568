"""A Godot game and a .NET program learn through a slow link, and play on when the server is killed."""

import itertools
import os
import re
import shutil
import subprocess
from pathlib import Path

from rl_server.cli.processes import Processes
from rl_shared.protocol.link import Link
from tests.support.bridges import Bridge
from tests.support.proxy import Proxy
from tests.support.waiting import bounded_by_steps

MAX_HUNDREDS = 150
"""How many hundreds of episodes a game may take to learn."""


class Game:
    """It prints a score for each hundred episodes. Random play scores about 25 in one, and 3 in the other."""

    def __init__(self, stack, *command, **variables):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.process = stack.enter_context(subprocess.Popen(command, env=os.environ | variables, **pipes))
        stack.callback(self.process.kill)

    def scores(self):
        others = []
        for line in self.process.stdout:
            assert "SCRIPT ERROR" not in line
            if found := re.search(r"(\d+) of 100", line):
                yield int(found[1])
            else:
                others.append(line)
        raise AssertionError(f"the game has ended: {others}")


def learns_and_plays_on(stack, start_game):
    processes = stack.enter_context(Processes())
    processes.start_server("--seed=0")
    proxy = stack.enter_context(Proxy(processes.port, down_bps=64_000))
    scores = start_game(Link(f"ws://127.0.0.1:{proxy.port}", processes.token).with_secret()).scores()
    assert next(scores) < 50
    assert any(score >= 90 for score in itertools.islice(scores, MAX_HUNDREDS))
    processes.children["server"].kill()
    processes.children["server"].wait()
    assert sum(itertools.islice(scores, 5)) > 5 * 75


@bounded_by_steps
def test_a_godot_game(godot, stack, tmp_path):
    project = shutil.copytree(Path(__file__).parents[2] / "examples" / "godot", tmp_path / "game")

    def start(link):
        bridge = stack.enter_context(Bridge("--server", link, "--protocol=godot", "--wait-for-learner"))
        flags = "--path", project, "--fixed-fps", "60", f"--port={bridge.port}"
        return Game(stack, "stdbuf", "-oL", godot, *flags, XDG_DATA_HOME=str(tmp_path))

    learns_and_plays_on(stack, start)


@bounded_by_steps
def test_a_dotnet_program(dotnet, stack):
    program = dotnet.build("examples/dotnet/Catch.csproj")
    learns_and_plays_on(stack, lambda link: Game(stack, *program, "--server", link, **dotnet.variables))
