"""Tests a client against a real server, in the areas where operating systems differ."""

import contextlib
import signal
import socket
import sqlite3
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from rl_client import Client, InputError
from rl_client.sync import network_thread
from rl_client.sync.weight_receiver import WeightReceiver
from rl_shared.protocol.link import Link
from rl_shared.protocol.messages import Delta
from tests.support.games import DISCRETE, play_until
from tests.support.proxy import Proxy
from tests.support.waiting import eventually


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "Données d'Éloïse #1 游戏"


@pytest.fixture
def proxy(link, stack):
    return stack.enter_context(Proxy(Link.parse(link).address[1]))


@pytest.fixture
def join(link, proxy, cache, stack):
    def join():
        proxied = replace(Link.parse(link), url=f"wss://127.0.0.1:{proxy.port}")
        return stack.enter_context(Client(proxied.with_secret(), cache_dir=cache))

    return join


def train(client, versions):
    goal = client.status().version + versions
    play_until(client, lambda: client.status().version >= goal)


def test_it_trains_and_its_replica_has_the_servers_checksum_at_every_version(join, monkeypatch, caplog):
    checksums, apply = [], WeightReceiver.apply

    def recording_apply(receiver, message):
        apply(receiver, message)
        if isinstance(message, Delta):
            checksums.append((receiver.shared.replica.checksum, message.checksum))

    monkeypatch.setattr(WeightReceiver, "apply", recording_apply)
    play_until(join(), lambda: len(set(checksums)) >= 5)
    client_checksums, server_checksums = zip(*checksums, strict=True)
    assert client_checksums == server_checksums
    assert [record for record in caplog.records if record.name.startswith("rl_client")] == []


def test_games_share_a_cache_that_is_open_and_start_from_it_alone(join, proxy, cache, caplog):
    first, second = join(), join()
    (file,) = cache.glob("*.sqlite")
    # A virus scanner holds files open like this. On Windows, an open file cannot be replaced or deleted.
    with file.open("rb"):
        train(first, 2)
        train(second, 2)
    version = second.status().version
    for client in (first, second):
        client.close()
    assert "Doing without" not in caplog.text
    proxy.close()
    offline = join().status()
    assert not offline.connected
    assert offline.version >= version


@pytest.mark.parametrize("fault", ["damaged", "locked"])
def test_a_damaged_or_locked_cache_that_is_held_open_costs_only_a_download(
    fault, join, cache, stack, monkeypatch
):
    join().close()
    (file,) = cache.glob("*.sqlite")
    with contextlib.ExitStack() as holder:
        if fault == "damaged":
            file.write_bytes(b"not a database" * 100)
            holder.enter_context(file.open("rb"))
        else:
            connect = sqlite3.connect
            holder.enter_context(contextlib.closing(connect(file))).execute("BEGIN EXCLUSIVE")
            monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: connect(*a, **k, timeout=0.05))
        train(client := join(), 1)
    train(client, 2)
    client.close()
    with contextlib.closing(sqlite3.connect(file)) as repaired:
        assert repaired.execute("SELECT max(version) FROM stream").fetchone() == (client.status().version,)


def test_after_the_pc_has_slept_the_client_reconnects_and_keeps_training(join, monkeypatch, caplog):
    client = join()
    train(client, 1)
    clocks = {name: getattr(time, name) for name in ("time", "monotonic", "perf_counter")}
    later = SimpleNamespace(**{name: lambda now=now: now() + 8 * 3600 for name, now in clocks.items()})
    monkeypatch.setattr(network_thread, "time", later)
    eventually(lambda: "was asleep" in caplog.text)
    train(client, 2)


def test_a_client_leaves_the_games_signal_wakeups_alone(dead_link, cache, stack):
    _, writer = map(stack.enter_context, socket.socketpair())
    writer.setblocking(False)
    stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
    spaces = {"observation_space": DISCRETE.observation, "action_space": DISCRETE.action}
    Client(dead_link, timeout=0, cache_dir=cache, **spaces).close()
    assert signal.set_wakeup_fd(-1) == writer.fileno()


def test_open_episodes_have_a_limit_and_ended_ones_do_not_count(join, monkeypatch):
    monkeypatch.setattr("rl_client.client.MAX_OPEN_EPISODES", 3)
    client = join()
    episodes = [client.episode() for _ in range(3)]
    with pytest.raises(InputError, match="3 episodes are open"):
        client.episode()
    episodes[0].end()
    client.episode()
