"""Both doctors, through their command lines."""

import re
import socket
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from rl_client import Client
from rl_client.cli import commands as client_cli
from rl_client.cli import doctor
from rl_server.cli import commands as server_cli
from rl_server.runs.health import Health
from rl_server.runs.manager import RunManager
from rl_shared.errors import InputError
from rl_shared.protocol.link import Link
from rl_shared.protocol.rates import parse_rate
from tests.support.games import DISCRETE
from tests.support.server import TOKEN


@pytest.fixture
def examine(capsys, monkeypatch):
    monkeypatch.setattr(client_cli.signal, "signal", lambda *_: None)
    return lambda link: (client_cli.main(["doctor", link]), capsys.readouterr().out)


def on_server(*words):
    return CliRunner().invoke(server_cli.app, list(map(str, words)), catch_exceptions=False)


def link_to(server, port=None, token=TOKEN, pin=None):
    url = server.url.replace(str(server.port), str(port or server.port))
    return Link(url, token, pin or server.address.pin).with_secret()


def test_a_slow_link_gets_a_cap_below_its_rate_and_no_policy_is_made(serve, between, examine, monkeypatch):
    monkeypatch.setattr(doctor, "_MIN_TRANSFER_S", 0.5)
    server = serve("tls.mode=on")
    status, said = examine(link_to(server, between(server, down_bps=256_000).port))
    subjects = ["Server", "Certificate", "Token", "Round trip", "Download", "Upload"]
    assert (status, re.findall(r"(?m)^ok +(\w+(?: trip)?)", said)) == (0, subjects)
    measured = parse_rate(re.search(r"Download +(.*)", said)[1])
    assert parse_rate(re.search(r"rl-server serve --max-upload (\S+)", said)[1]) < measured < 270_000
    assert server.get("/api/status")["policies"] == {}
    assert TOKEN not in said


def test_a_probe_keeps_to_the_servers_cap(serve, examine):
    said = examine(link_to(serve("max_upload=64kbit")))[1]
    assert parse_rate(re.search(r"Download +(.*)", said)[1]) < 70_000
    assert re.search("own cap (of|is) 64 kbit/s", said)


def test_each_fault_of_a_link_is_blamed_on_its_step(serve, examine):
    server = serve("tls.mode=on")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        faults = {
            link_to(
                server, port=closed.getsockname()[1]
            ): r"Server .* at wss://127.0.0.1:\d+\n.* means this PC",
            link_to(server, pin=32 * "0"): "Certificate .* not the link's",
            Link(server.url, TOKEN).with_secret(): "Certificate .* not trusted",
            f"ws://t@127.0.0.1:{server.port}": "Server .* if the server speaks wss://.*\n$",
            link_to(server, token="wrong"): "Token .* wrong or revoked",
        }
        for link, complaint in faults.items():
            status, said = examine(link)
            assert status == 1
            assert re.search(complaint, said[said.index("FAIL") :])


def test_no_answer_from_another_machine_questions_its_address_and_its_firewall(examine, monkeypatch):
    async def refuse(*_):
        raise ConnectionRefusedError

    monkeypatch.setattr(doctor, "open_tcp", refuse)
    assert re.search("is server.invalid its address.*firewall", examine("ws://t@server.invalid")[1])


@pytest.mark.parametrize(
    ("address", "is_noted"),
    [
        ("192.168.1.20:9000", True),
        ("192.168.1.30", False),
        ("localhost", False),
        ("wss://example.org", False),
    ],
)
def test_a_home_address_of_another_machine_is_pointed_out(address, is_noted, tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.net_if_addrs", lambda: {"eth0": [SimpleNamespace(address="192.168.1.30")]})
    flags = "--address", address, "--max-upload", "64kbit"
    said = on_server("doctor", "--port", 0, "--data-dir", tmp_path, *flags)
    assert (said.exit_code, "not an address of this machine" in said.stdout) == (0, is_noted)


def test_the_servers_doctor_changes_nothing_and_reports_every_fault_at_once(tmp_path):
    well = on_server("doctor", "--port", 0, "--data-dir", tmp_path / "new" / "data")
    assert (well.exit_code, "FAIL" in well.stdout, list(tmp_path.iterdir())) == (0, False, [])
    (tmp_path / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as busy:
        place = "--port", busy.getsockname()[1], "--data-dir", tmp_path / "file" / "data"
        ill = on_server(
            "doctor", *place, "--set", "model.custom=no:such", "--device", "cuda", "--learners", 99
        )
    assert ill.exit_code == 1
    assert re.findall(r"(?m)^FAIL +(\w+)", ill.stdout) == ["Port", "Data", "Your", "Device"]


@pytest.mark.parametrize("tls", ["tls.mode=on", "tls.mode=auto"])
def test_health_follows_the_running_server(serve, tls, monkeypatch):
    server = serve(tls)
    place = "--port", server.port, "--set", tls
    assert on_server("health", *place).stdout == "healthy\n"
    assert "and is healthy" in on_server("doctor", *place, "--data-dir", server.data_dir).stdout
    monkeypatch.setattr(RunManager, "health", lambda _: Health.HUNG)
    with pytest.raises(InputError, match="not healthy"):
        on_server("health", *place)
    server.stop()
    with pytest.raises(InputError, match="no server answers"):
        on_server("health", *place)


@pytest.mark.parametrize(("tls", "public"), [("on", "rl.example.org:443"), ("off", "wss://example.org/rl")])
def test_a_link_can_go_past_the_router_or_the_proxy(serve, tls, public):
    server = serve(f"tls.mode={tls}", f"address={public}")
    link = on_server("link", "--data-dir", server.data_dir, "--address", "localhost").stdout
    assert "example" not in link
    Client(link, observation_space=DISCRETE.observation, action_space=DISCRETE.action, timeout=60).close()
