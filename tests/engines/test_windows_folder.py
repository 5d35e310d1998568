"""The folder that `make windows-folder` builds, under a Wine that has no Python of its own."""

import os
import subprocess

import pytest

from rl_shared.protocol.link import Link
from scripts.build_windows_folder import build
from tests.platforms import windows
from tests.support.bridges import HELLO, POLICY_FILE, Bridge
from tests.support.server import TOKEN


@pytest.mark.long
def test_it_trains_and_plays_a_file_wherever_it_is_put(serve, stack, tmp_path):
    build(tmp_path / "built")
    folder = (tmp_path / "built").rename(tmp_path / "Mes jeux é")
    variables = os.environ | windows.WINE | {"WINEPREFIX": str(tmp_path / "wine"), "PYTHONHOME": "C:\\absent"}
    stack.callback(subprocess.run, [windows.wine("wineserver"), "--kill"], env=variables)
    command = windows.wine("wine"), folder / "rl-client.exe", "bridge"

    server = serve("tls.mode=on")
    link = Link(server.url, TOKEN, server.address.pin).with_secret()
    bridge = stack.enter_context(Bridge("--server", link, command=command, env=variables))
    game = bridge.join(**HELLO)
    while game.status()["version"] < 2:
        game.step(a={"observation": [1, 2, 3, 4], "reward": 1})
    assert server.policy()["steps_trained"] >= 128

    lines = b'{"hello": {}}\r\n{"agents": {"a": {"observation": [1, 2, 3, 4], "mask": [0, 0, 1]}}}\r\n'
    offline = [*command, "--stdio", "--file", f"Z:{POLICY_FILE}"]
    result = subprocess.run(offline, input=lines, env=variables, capture_output=True)
    assert (result.returncode, result.stdout.splitlines()[1:]) == (0, [b'{"actions": {"a": 2}}'])
