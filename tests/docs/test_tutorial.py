"""The tutorial and the recipes, run from their pages as a reader would run them."""

import json
import os
import re
import shlex
import signal
from pathlib import Path

import pytest

from rl_shared.protocol.link import Link
from tests.support.programs import run, started
from tests.support.server import TOKEN

DOCS = Path(__file__).parents[2] / "docs"
_ON_LOOPBACK = {"--host 0.0.0.0": "--set tls.mode=on", "192.168.1.20": "127.0.0.1"}
"""One machine stands in for the reader's two."""
_INSTALLING = "make install", "source .venv/bin/activate", "pip install ."
"""These have tests of their own, in tests/deployment and tests/system/test_packaging.py."""


def save_files(page, folder):
    for name, code in re.findall(r"(?s)Save this as `(\w+\.py)`.*?```python\n(.*?)```", page):
        (folder / name).write_text(code)


def commands(page):
    for old, new in _ON_LOOPBACK.items():
        page = page.replace(old, new)
    lines = "".join(re.findall(r"(?s)```bash\n(.*?)```", page)).splitlines()
    return [line for line in lines if line not in _INSTALLING]


def test_the_tutorial_leads_from_a_game_to_a_shipped_agent(tmp_path, stack):
    # Run in a shell's background, the tests ignore SIGINT, and so would the server.
    stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    page, server, link, printed = (DOCS / "tutorial.md").read_text(), None, None, []
    save_files(page, tmp_path)
    options = {"cwd": tmp_path, "env": os.environ | {"RL_PORT": "0"}}
    for command in commands(page):
        if command.startswith("rl-server serve"):
            if server:
                server.send_signal(signal.SIGINT)
                assert server.wait() == 128 + signal.SIGINT
            server = stack.enter_context(started(*shlex.split(command), **options))
            link = next(line for line in server.stdout if line.startswith("Join link:")).split()[-1]
        else:
            done = run(*shlex.split(command.replace("LINK", link)), **options)
            assert (done.returncode, done.stderr) == (0, ""), command
            printed.append(done.stdout)

    learning, free, moved, capped, _, _, shipped = printed
    first, *_ = (int(each) for each in re.findall(r"caught (\d+) of 50", learning))
    assert first < 25
    assert link.startswith("wss://")
    assert int(re.search(r"caught (\d+) of 50", moved)[1]) > 32
    assert ("64 kbit/s" in free, "64 kbit/s" in capped) == (False, True)
    assert int(re.fullmatch(r"caught (\d+) of 100\n", shipped)[1]) > 75


@pytest.fixture
def recipes():
    return (DOCS / "recipes.md").read_text()


def test_the_bridge_answers_as_its_recipe_shows(recipes, serve):
    (command,) = (each for each in commands(recipes) if each.startswith("rl-client bridge"))
    server = serve()
    asked, answers = (re.findall(f"(?m)^{mark} (.*)", recipes) for mark in "><")
    link = Link(server.url, TOKEN).with_secret()
    done = run(*shlex.split(command.replace("LINK", link)), "--stdio", input="\n".join(asked) + "\n")
    with_any_action = re.sub(r'"car": ?[012]', '"car": 2', done.stdout)
    assert list(map(json.loads, with_any_action.splitlines())) == list(map(json.loads, answers))
    assert server.policy("racer")["return_mean"] == 1


@pytest.mark.long
def test_self_play_finds_perfect_play_as_its_recipe_says(recipes, serve, tmp_path):
    save_files(recipes, tmp_path)
    done = run("python", "nim.py", Link(serve(small=False).url, TOKEN).with_secret(), cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines()[-1].endswith(re.search(r"should become `(.*?)`", recipes)[1])
