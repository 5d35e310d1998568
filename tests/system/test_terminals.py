"""What the commands print to a terminal. The other tests read them through pipes."""

import contextlib
import os
import pty
import re
import subprocess

import pytest
from typer.main import get_command

from rl_server.cli.commands import app
from tests.support.programs import BIN, run
from tests.support.server import SMALL


@contextlib.contextmanager
def on_terminal(program, *arguments, **options):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen([BIN / program, *arguments], env=environment, **streams, **options) as process:
        os.close(theirs)
        shown = bytearray()

        def until(pattern):
            while not (found := re.search(pattern, shown.decode(errors="replace"))):
                shown.extend(os.read(ours, 4096))
            return found

        try:
            yield until
        finally:
            process.kill()
            os.close(ours)


def test_serve_and_play_write_over_their_progress(tmp_path):
    flags = [f"--set={each}" for each in SMALL]
    with on_terminal("rl-server", "serve", "--port", "0", *flags, cwd=tmp_path) as server_shows:
        link = server_shows(r"Join link: (\S+)\r")[1]
        server_shows("Waiting for the first game")
        with on_terminal(
            "rl-client", "play", "CartPole-v1", "--server", link, "--policy", "[red]"
        ) as game_shows:
            assert "\n" not in game_shows(r"\rconnected  version [1-9]").string
            log = server_shows(r"\[red\]\S* +version [1-9].*\n.*Clients: 1").string
    assert "joined policy '[red]'" in log
    assert "Policy '[red]': version" not in log


def test_every_command_and_flag_of_the_server_has_help():
    commands = list(get_command(app).commands.values())
    for command in commands:
        commands += getattr(command, "commands", {}).values()
        assert command.help, command.name
        assert [each.name for each in command.params if not each.help] == [], command.name


@pytest.mark.parametrize("words", ["rl-server", "rl-server players add", "rl-client", "rl-client play"])
def test_every_command_tells_its_version(words):
    assert re.fullmatch(r"rl-\w+ \d+\.\d+\.\d+\n", run(*words.split(), "--version").stdout)
