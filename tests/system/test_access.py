"""TLS, tokens, and what a connection may do before it has shown one."""

import contextlib
import dataclasses
import datetime
import logging
import socket
import ssl
import stat
from urllib.error import HTTPError

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from typer.testing import CliRunner
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from rl_client import Client, RefusedError, UnreachableError
from rl_server import config, logs
from rl_server.app import build_server
from rl_server.cli import commands
from rl_server.gateway import listener, tls
from rl_server.gateway.auth import Auth
from rl_server.gateway.ws import connection
from rl_server.storage.data_folder import DataFolder
from rl_server.storage.players import Players
from rl_shared.errors import InputError
from rl_shared.protocol import keepalive, wire
from rl_shared.protocol.link import Link
from rl_shared.protocol.messages import MAX_HELLO_BYTES, Part
from tests.support.games import DISCRETE, trains_further
from tests.support.path_proxy import RECIPES, PathProxy
from tests.support.server import TOKEN, Server
from tests.support.waiting import eventually

SPACES = {"observation_space": DISCRETE.observation, "action_space": DISCRETE.action}


def command(server, *words):
    result = CliRunner().invoke(
        commands.app, [*words, "--data-dir", str(server.data_dir)], catch_exceptions=False
    )
    return result.stdout.strip()


@pytest.fixture
def quick_ticks(monkeypatch):
    monkeypatch.setattr(keepalive, "TICK_S", 0.05)
    monkeypatch.setattr(keepalive, "DEAD_TICKS", 10**6)


@pytest.mark.parametrize(
    ("host", "mode", "secure"),
    [("127.0.0.1", "auto", False), ("::1", "auto", False), ("0.0.0.0", "auto", True), ("::", "false", False)],
)
def test_tls_is_the_default_off_loopback(host, mode, secure, tmp_path):
    settings = config.load(assignments=[f"data_dir={tmp_path}", f"tls.mode={mode}"])
    assert (tls.identity(settings, host) is not None) == secure


def test_one_link_plays_over_tls_outlives_a_restart_and_leaves_no_secret_lying_open(serve, tmp_path, stack):
    server = serve("tls.mode=on", f"data_dir={tmp_path / 'data'}")
    link = command(server, "link")
    client = stack.enter_context(Client(link, **SPACES))
    trains_further(client)
    assert server.policy()["version"] >= 2
    server.stop()
    server = serve("tls.mode=on", f"data_dir={tmp_path / 'data'}", port=server.port)
    assert command(server, "link") == link
    trains_further(client)
    secrets = Link.parse(link).token.encode(), b"PRIVATE KEY"
    holders = [
        p for p in server.data_dir.iterdir() if p.is_file() and any(s in p.read_bytes() for s in secrets)
    ]
    assert {path.name: stat.S_IMODE(path.stat().st_mode) for path in holders} == {
        "key.pem": 0o600,
        "players.json": 0o600,
    }


def test_made_tokens_are_kept_private_and_all_different(tmp_path):
    def made(name):
        with build_server(config.load(assignments=[f"data_dir={tmp_path / name}", "port=0"])):
            assert stat.S_IMODE((tmp_path / name / "admin-token").stat().st_mode) == 0o600
            folder = DataFolder(tmp_path / name)
            return folder.read("admin-token"), Players(folder).token("default")

    assert made("one") == made("one")
    assert len({*made("one"), *made("other")}) == 4


def test_a_server_that_is_not_the_links_never_hears_the_token(serve, monkeypatch):
    server, hellos = serve("tls.mode=on"), []
    monkeypatch.setattr(Auth, "may_play", lambda _, token: hellos.append(token))
    link = dataclasses.replace(server.address, token=TOKEN)
    with pytest.raises(RefusedError, match="certificate is not the link's"):
        Client(dataclasses.replace(link, pin="0" * 32).with_secret())
    with pytest.raises(RefusedError, match=r"not trusted .* use the whole link"):
        Client(link.url, token=TOKEN)
    with pytest.raises(UnreachableError, match="if the server speaks wss://"):
        Client(f"ws://127.0.0.1:{server.port}", token=TOKEN, timeout=2)
    assert hellos == []


def test_a_certificate_from_an_authority_needs_no_pin(serve, tmp_path, monkeypatch, stack):
    def certificate(name, key, authority):
        names = (x509.Name.from_rfc4514_string(f"CN={each}") for each in ("authority", name))
        dates = datetime.datetime(2020, 1, 1), datetime.datetime(2999, 1, 1)
        builder = x509.CertificateBuilder(*names, key.public_key(), 1 + authority, *dates)
        builder = builder.add_extension(x509.BasicConstraints(authority, None), critical=True)
        builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        return builder.sign(signer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    signer, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    forms = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (tmp_path / "own.pem").write_bytes(certificate("localhost", key, False))
    (tmp_path / "own.key").write_bytes(key.private_bytes(*forms, serialization.BestAvailableEncryption(b"x")))
    own = f"tls.certificate={tmp_path / 'own.pem'}", f"tls.key={tmp_path / 'own.key'}", "address=localhost"
    with pytest.raises(InputError, match="have no password"):
        serve(*own)
    (tmp_path / "own.key").write_bytes(key.private_bytes(*forms, serialization.NoEncryption()))
    server = serve(*own)
    assert server.address == Link(f"wss://localhost:{server.port}", None, pin=None)

    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trust.load_verify_locations(cadata=certificate("authority", signer, True).decode())
    monkeypatch.setattr("rl_client.sync.connect._context", lambda pinned: None if pinned else trust)
    assert stack.enter_context(Client(command(server, "link"), **SPACES)).status().connected


def test_behind_a_proxy_links_point_at_the_proxy(serve):
    server = serve("address=https://rl.example.org/games")
    assert Link.parse(command(server, "link")).url == "wss://rl.example.org:443/games"
    assert server.address.pin is None


def test_players_come_and_go_while_the_server_runs_and_cannot_use_the_api(serve, stack, quick_ticks):
    server = serve()
    links = [command(server, "players", "add", name) for name in ("../Éloïse's PC", "bob")]
    eloise, bob = (stack.enter_context(Client(link, **SPACES)) for link in links)
    assert command(server, "players", "list").splitlines() == ["default", "../Éloïse's PC", "bob"]
    assert command(server, "link", "--player", "bob") == links[1]
    for ask in (server.get, lambda path, token: server.patch("/api/limits", {"max_upload": "1kbit"}, token)):
        with pytest.raises(HTTPError, match="403"):
            ask("/api/status", Link.parse(links[1]).token)
    with pytest.raises(InputError, match="'bob' already"):
        command(server, "players", "add", "bob")
    with pytest.raises(InputError, match=r"no player 'Bob'.*'bob'"):
        command(server, "players", "revoke", "Bob")

    command(server, "players", "revoke", "bob")
    eventually(lambda: "revoked" in (bob.status().error or ""))
    with pytest.raises(RefusedError, match="wrong or revoked"):
        Client(links[1])
    for half_saved in ("", "{ half an edit"):
        (server.data_dir / "players.json").write_text(half_saved)
        assert stack.enter_context(Client(links[0])).status().connected
    trains_further(eloise)


def test_one_player_cannot_start_every_policy_even_across_a_restart(serve, tmp_path):
    def start(link, policy):
        Client(link, policy=policy, **SPACES).close()

    settings = f"data_dir={tmp_path}", "max_policies_per_player=1"
    with Server(*settings) as server:
        start(command(server, "players", "add", "Éloïse"), "hers")
    server = serve(*settings)
    eloise = command(server, "link", "--player", "Éloïse")
    with pytest.raises(RefusedError, match=r"'Éloïse' has started 1 .*max_policies_per_player"):
        start(eloise, "more")
    start(command(server, "players", "add", "bob"), "his")
    start(eloise, "his")
    start(Link(server.url, TOKEN).with_secret(), "the admin's")
    assert set(server.get("/api/status")["policies"]) == {"hers", "his", "the admin's"}


def test_past_max_clients_one_is_told_so_and_gets_in_when_there_is_room(serve, join):
    server = serve("max_clients=1")
    first, second = join(server), join(server, timeout=0)
    eventually(lambda: "max_clients" in (second.status().error or ""))
    first.close()
    eventually(lambda: second.status().connected)


def is_closed(raw):
    raw.setblocking(False)
    try:
        return raw.recv(1) == b""
    except BlockingIOError:
        return False
    except ConnectionResetError:
        return True


def test_strangers_crowd_out_only_each_other_and_do_not_stay(serve, join, stack, monkeypatch, quick_ticks):
    monkeypatch.setattr(listener, "MAX_UNAUTHENTICATED", 8)
    server = serve()
    client = join(server, name="early")

    def call(source):
        return stack.enter_context(socket.create_connection(("127.0.0.1", server.port), None, (source, 0)))

    patient, crowd = call("127.0.0.1"), [call("127.0.0.2") for _ in range(30)]
    eventually(lambda: sum(map(is_closed, crowd)) == 23)
    assert not is_closed(patient)
    join(server, name="late")
    patient.sendall(b"GET /healthz HTTP/1.1\r\nHost: never finished")
    with monkeypatch.context() as patch:
        patch.setattr(listener, "AUTHENTICATE_WITHIN_S", 0.1)
        eventually(lambda: all(map(is_closed, [patient, *crowd])))
    trains_further(client)
    assert [each["name"] for each in server.get("/api/status")["clients"]] == ["early", "late"]


def test_a_stranger_may_send_a_hello_and_no_more(serve, monkeypatch):
    server = serve()
    with connect(server.url, proxy=None) as raw:
        for _ in range(3):
            raw.send(wire.encode(Part(bytes(MAX_HELLO_BYTES // 3 + 1), last=False)))
        assert "at most 2,097,152 bytes" in wire.decode(raw.recv()).reason
    with connect(server.url, proxy=None) as raw, pytest.raises(ConnectionClosed) as closed:  # noqa: PT012
        raw.send(bytes(20 << 20))
        raw.recv()
    assert closed.value.rcvd is None  # Cut off in mid-message, and not after all of it was held.
    with socket.create_connection(("127.0.0.1", server.port)) as raw, pytest.raises(ConnectionError):  # noqa: PT012
        raw.sendall(b"PATCH /api/limits HTTP/1.1\r\nHost: x\r\nContent-Length: 999999999\r\n\r\n")
        for _ in range(100):
            raw.sendall(bytes(1 << 20))
    monkeypatch.setattr(connection, "_HELLO_S", 0.1)
    with connect(server.url, proxy=None) as raw:
        assert "no hello within" in wire.decode(raw.recv()).reason


def test_no_token_reaches_a_log(serve, caplog):
    caplog.set_level(logging.INFO)
    server = serve()
    with contextlib.suppress(RefusedError):
        Client(server.url, token="nearly-right")
    Client(server.url, token=TOKEN, **SPACES).close()
    server.policy()
    assert "joined" in caplog.text
    assert TOKEN not in caplog.text
    assert "nearly-right" not in caplog.text


def test_strangers_fill_neither_the_log_nor_the_uplinks_queue(serve, join, caplog, monkeypatch):
    for name in logs.THROTTLED:
        monkeypatch.setattr(logging.getLogger(name), "filters", [])
    logs.throttle()
    server = serve("max_upload=8kbit")
    for _ in range(150):  # Through the queue, their handshakes would take a minute.
        with connect(server.url, proxy=None) as raw:
            raw.send(b"junk")
            raw.recv()
    assert caplog.text.count("Closing the connection") == 10
    assert join(server, timeout=30).status().connected


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_game_joins_at_a_proxys_path_without_its_final_slash(serve, stack, recipe):
    link = f"ws://127.0.0.1:{stack.enter_context(PathProxy(serve().port, recipe)).port}/rl"
    spaces = {"observation_space": DISCRETE.observation, "action_space": DISCRETE.action}
    with Client(link, token=TOKEN, timeout=60, **spaces) as client:
        assert client.status().connected
