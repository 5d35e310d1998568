"""Tests a client against a real server, in the areas where operating systems differ."""

import contextlib
import errno
import signal
import socket
import sqlite3
import time
from types import SimpleNamespace

import pytest

from rl_client import Client, Error, InputError, ProtocolError, RefusedError
from rl_client.sync import connection
from rl_client.sync.session import Session
from rl_client.sync.weight_receiver import WeightReceiver
from tests.support.games import play, play_until
from tests.support.shared_server import IDLE, SPACES
from tests.support.waiting import eventually


def train(client, versions):
    goal = client.status().version + versions
    play_until(client, lambda: client.status().version >= goal)


def test_it_trains_and_its_replica_has_the_servers_checksum_at_every_version(join, monkeypatch, caplog):
    checksums, replay = [], WeightReceiver.replay

    def recording_replay(receiver, deltas):
        replay(receiver, deltas)
        checksums.extend((receiver.shared.replica.checksum, each.checksum) for each in deltas[-1:])

    monkeypatch.setattr(WeightReceiver, "replay", recording_replay)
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
    monkeypatch.setattr(connection, "time", later)
    eventually(lambda: "was asleep" in caplog.text)
    train(client, 2)


def test_a_client_leaves_the_games_signal_wakeups_alone(dead_link, cache, stack):
    _, writer = map(stack.enter_context, socket.socketpair())
    writer.setblocking(False)
    stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
    Client(dead_link, timeout=0, cache_dir=cache, **SPACES).close()
    assert signal.set_wakeup_fd(-1) == writer.fileno()


def test_open_episodes_have_a_limit_and_ended_ones_do_not_count(join, monkeypatch):
    monkeypatch.setattr("rl_client.episodes.MAX_OPEN_EPISODES", 3)
    client = join()
    episodes = [client.episode() for _ in range(3)]
    with pytest.raises(InputError, match="3 episodes are open"):
        client.episode()
    episodes[0].end()
    client.episode()


def test_a_close_is_a_normal_one_even_if_steps_still_wait(join):
    client = join(**IDLE)
    client._session.uploader.next = lambda *_, **__: None
    play(client, 10)
    socket = client._network.connection.socket
    client.close(timeout=0)
    assert socket.protocol.close_sent.code == 1000
    assert (client.status().steps_queued, client.status().drop_reasons) == (10, {})


def test_steps_that_the_server_may_never_have_read_count_as_dropped(join, proxy):
    answered, unanswered = join(**IDLE), join(**IDLE)
    play(answered, 10, wait=True)
    answered.close(timeout=60)
    assert (answered.status().steps_sent, answered.status().drop_reasons) == (10, {})
    assert unanswered.wait_for_learner(60)
    proxy.stall()
    play(unanswered, 10)
    eventually(lambda: unanswered.status().steps_sent == 10)
    unanswered.close(timeout=0)
    assert (unanswered.status().steps_sent, unanswered.status().drop_reasons) == (0, {"unconfirmed": 10})


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(
    ("function", "error", "said"),
    [
        ("session.Session.next_message", MemoryError(), "failed on this machine (MemoryError)"),
        ("connect.CountingSocket", OSError(errno.EMFILE, "Too many open files"), "failed on this machine"),
        ("session.Session.receive", ProtocolError("an old onnxruntime"), "Cannot use what"),
        ("session.Session.receive", RefusedError("busy", "too many"), "refused this client for now"),
        ("cache._stored_run", MemoryError(), "Doing without the cache"),
    ],
)
def test_only_the_links_own_failures_are_blamed_on_it(function, error, said, join, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(f"rl_client.sync.{function}", raising(error))
        client = join(timeout=0, **SPACES)
        eventually(lambda: said in caplog.text)
    eventually(lambda: client.status().connected)
    assert "No connection" not in caplog.text


def test_an_error_that_ends_the_thread_reaches_the_log_the_status_and_a_waiting_game(
    join, proxy, monkeypatch, caplog
):
    client = join()
    monkeypatch.setattr(Session, "use_cached_policy", raising(ZeroDivisionError()))
    proxy.cut()
    eventually(lambda: "ZeroDivisionError" in caplog.text)
    assert ("ZeroDivisionError" in client.status().error, client.status().connected) == (True, False)
    with pytest.raises(Error, match="network thread has failed"):
        client.wait_for_learner()
    play(client, 10)
    client.close()
    assert client.status().steps_dropped == 10
