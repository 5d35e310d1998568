import json
import ssl
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from rl_client.envs.loading import EnvSpec
from rl_client.envs.pool.env_pool import EnvPool
from rl_shared.protocol.link import Link
from tests.support.prerequisites import needs_windows
from tests.support.programs import complaints
from tests.support.waiting import eventually

pytestmark = needs_windows

APARTMENT = """
import ctypes, pathlib, gymnasium
{on_import}
def make():
    kind, qualifier = ctypes.c_int(), ctypes.c_int()
    ctypes.oledll.ole32.CoGetApartmentType(ctypes.byref(kind), ctypes.byref(qualifier))
    pathlib.Path("apartment").write_text("many threads" if kind.value == 1 else "one thread")
    ctypes.windll.user32.SetTimer(None, None, 10, on_timer)
    return gymnasium.make("CartPole-v1")
on_timer = ctypes.WINFUNCTYPE(None, *[ctypes.c_void_p] * 4)(lambda *_: pathlib.Path("pumped").touch())
"""


@pytest.mark.parametrize(
    ("on_import", "apartment"),
    [("", "one thread"), ("import sys; sys.coinit_flags = 0; import comtypes", "many threads")],
)
def test_a_worker_is_in_an_apartment_and_handles_messages_while_it_waits(
    on_import, apartment, tmp_path, monkeypatch, stack
):
    monkeypatch.chdir(tmp_path)
    Path("com_game.py").write_text(APARTMENT.format(on_import=on_import))
    stack.callback(
        EnvPool({"com_game": EnvSpec("com_game:make")}, None, start_timeout_s=60, hang_timeout_s=60).close
    )
    assert Path("apartment").read_text() == apartment
    eventually(Path("pumped").exists)


def test_the_example_trains_with_two_workers(link, tmp_path):
    any_certificate = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    any_certificate.check_hostname, any_certificate.verify_mode = False, ssl.CERT_NONE

    def status():
        server = Link.parse(link)
        headers = {"Authorization": f"Bearer {server.token}"}
        request = urllib.request.Request(server.url.replace("ws", "http", 1) + "/api/status", None, headers)
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=any_certificate)
        with urllib.request.build_opener(*handlers).open(request) as response:
            return json.load(response)["policies"].get("tank", {})

    play = "play", "com_tank:Tank", "--policy", "tank", "--server", link, "--targets", "1", "2"
    command = [sys.executable, "-m", "rl_client", *play, "--cache-dir", tmp_path]
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[3] / "examples", stderr=subprocess.PIPE
    ) as played:
        try:
            both = {"last error of tank 1", "last error of tank 2"}
            eventually(lambda: set(status().get("metrics", ())) == both and status()["version"] >= 3, 120)
        finally:
            played.kill()
        assert complaints(played.stderr.read()) == b""
