"""The server stops, dies, fills its disk or is put back to a backup, and its games play on."""

import errno
import os
import shutil
import socket
import sqlite3
import ssl
import threading
from dataclasses import replace

import pytest
from websockets.client import ClientProtocol
from websockets.uri import parse_uri

from rl_client import Client
from rl_client.sync.weight_receiver import WeightReceiver
from rl_server.cli.processes import Processes
from rl_server.runs import manager
from rl_server.runs.inbox import Inbox
from rl_server.storage import checkpoints
from rl_server.storage.data_folder import DataFolder
from rl_server.training.trainer import Trainer
from rl_shared.protocol.messages import Keyframe
from tests.support import models
from tests.support.games import DISCRETE, play, play_until, trains_further
from tests.support.programs import run
from tests.support.server import SMALL, TOKEN
from tests.support.waiting import eventually


@pytest.fixture
def keyframes(monkeypatch):
    """The versions of those that any client has been sent."""
    versions, apply = [], WeightReceiver.apply

    def spy(receiver, message):
        versions.extend([message.version] if isinstance(message, Keyframe) else [])
        apply(receiver, message)

    monkeypatch.setattr(WeightReceiver, "apply", spy)
    return versions


def test_through_kill_9_and_sigterm_a_client_needs_no_keyframe_and_the_counts_add_up(join, stack, keyframes):
    processes = stack.enter_context(Processes())
    processes.start_server(*(f"--set={each}" for each in SMALL))
    client = join(processes, token=processes.token)
    refused = run("rl-server", "serve", "--port", "0", "--data-dir", processes.data_dir)
    assert "another server is using the data folder" in refused.stderr

    trains_further(client)
    played = client.status().version
    processes.children["server"].kill()
    play(client, 100)
    processes.restart_server()
    assert processes.status()["policies"]["default"]["version"] >= played
    trains_further(client)
    client.close(60)
    eventually(
        lambda: processes.status()["policies"]["default"]["steps_received"] == client.status().steps_sent
    )
    assert keyframes == [0]

    before = processes.status()["policies"]["default"]
    processes.children["server"].terminate()
    assert processes.children["server"].wait() == 0
    tally = checkpoints.newest(DataFolder(processes.data_dir).policy("default").checkpoints).header.tally
    assert (tally.received, tally.dropped) == (before["steps_received"], before["steps_dropped"])


def test_a_stop_in_mid_update_loses_no_step(serve, join, tmp_path):
    server = serve(f"data_dir={tmp_path}", "train.epochs=1000", "train.minibatch_size=1")
    client = join(server)
    play_until(client, lambda: server.policy()["state"] == "training")
    server.stop()
    server = serve(f"data_dir={tmp_path}", port=server.port)
    eventually(lambda: client.status().version)
    assert server.policy()["steps_dropped"] == {}


def test_a_return_that_stopped_training_still_does_after_worse_play_and_a_restart(serve, join, tmp_path):
    server = serve(f"data_dir={tmp_path}", "stop.return_mean=9.5")
    client = join(server)
    while client.wait_for_learner(60):
        play(client, 10)
    play(client, 100, episode_steps=1)
    eventually(lambda: server.policy()["return_mean"] == 1)
    server.stop()
    for goal, state in [(9.5, "finished"), (11, "waiting")]:
        with serve(f"data_dir={tmp_path}", f"stop.return_mean={goal}") as again:
            assert again.policy()["state"].startswith(state)


def test_a_client_that_is_ahead_of_a_restored_backup_follows_it_and_so_does_its_cache(serve, join, tmp_path):
    data, backup = tmp_path / "data", tmp_path / "backup"
    server = serve(f"data_dir={data}")
    client = join(server)
    shutil.copytree(data, backup, ignore=shutil.ignore_patterns(".draft-*"))
    trains_further(client)
    client.close()
    server.stop()
    with serve(f"data_dir={backup}", port=server.port):
        client = join(server)
        assert client.status().version == 0
        client.close()
    assert join(server).status().version == 0


def test_on_a_full_disk_training_waits_and_nothing_stored_is_harmed(serve, join, tmp_path, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def full(*_):
        raise sqlite3.OperationalError("database or disk is full")

    server = serve(f"data_dir={tmp_path}", "checkpoint.every_s=0.05")
    client, folder = join(server), DataFolder(tmp_path).policy("default").checkpoints
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", no_space)
        play_until(client, lambda: "checkpoint failed" in (server.policy()["error"] or ""))
        assert "No space left on device" in server.policy()["error"]
        stored = {path: path.read_bytes() for path in folder.glob("*.zip")}
        trains_further(client)

        patch.setattr(sqlite3, "connect", full)
        while server.health() is True:
            play(client, 10)
        assert "training waits until it can write" in server.policy()["error"]
        assert {path: path.read_bytes() for path in folder.iterdir()} == stored
    trains_further(client)
    play_until(client, lambda: server.policy()["error"] is None)
    assert server.health() is True


@pytest.mark.parametrize("fault", ["fails", "hangs", "dies"])
def test_a_dead_trainer_turns_health_red_and_the_status_says_why(fault, serve, join, monkeypatch, stack):
    server, thaw = serve(), threading.Event()
    client = join(server)
    stack.callback(thaw.set)
    monkeypatch.setattr(manager, "_HUNG_AFTER_S", 0.2)
    assert server.health() is True
    with monkeypatch.context() as patch:
        if fault == "dies":
            patch.setattr(Inbox, "finish", lambda *_, **__: 1 / 0)
        else:
            patch.setattr(Trainer, "train", lambda *_: (fault == "fails" or thaw.wait()) and 1 / 0)
        eventually(lambda: play(client, 20) or server.health() == 503)
    assert ("hung" if fault == "hangs" else "division by zero") in server.policy()["error"]
    if fault != "dies":
        thaw.set()
        trains_further(client)
        eventually(lambda: server.health() is True)


def test_a_hang_that_has_ended_is_cleared_though_nobody_asks_again(serve, join, monkeypatch, stack):
    server, thaw, train = (
        serve("on_update=tests.support.models:keep_status"),
        threading.Event(),
        Trainer.train,
    )
    client = join(server)
    stack.callback(thaw.set)
    monkeypatch.setattr(models, "STATUSES", [])
    with monkeypatch.context() as patch:
        patch.setattr(manager, "_HUNG_AFTER_S", 0.2)
        patch.setattr(Trainer, "train", lambda *a: thaw.wait() and train(*a))
        eventually(lambda: play(client, 20) or server.health() == 503)
    thaw.set()
    play_until(client, lambda: models.STATUSES and models.STATUSES[-1]["error"] is None)


def test_a_hung_policy_holds_up_neither_the_stop_nor_the_others_checkpoints(
    serve, join, tmp_path, monkeypatch, stack
):
    server, thaw = serve(f"data_dir={tmp_path}"), threading.Event()
    clients = {name: join(server, policy=name) for name in ("hung", "behind it")}
    stack.callback(thaw.set)
    monkeypatch.setattr(manager, "_STOP_S", 3)
    monkeypatch.setattr(Trainer, "train", lambda *_: thaw.wait() and 1 / 0)
    for name, client in clients.items():
        eventually(lambda: play(client, 20) or server.policy(name)["state"] == "training")  # noqa: B023
    server.stop()
    assert checkpoints.newest(DataFolder(tmp_path).policy("behind it").checkpoints).header.tally.queued >= 128


def test_a_client_that_is_halfway_out_does_not_cost_the_last_checkpoint(serve, stack, tmp_path):
    server = serve("tls.mode=on", f"data_dir={tmp_path}")
    link = replace(server.address, token=TOKEN).with_secret()
    with Client(link, observation_space=DISCRETE.observation, action_space=DISCRETE.action) as client:
        trains_further(client)
    trust = ssl.create_default_context(cafile=server.data_dir / "certificate.pem")
    line = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
    line = stack.enter_context(trust.wrap_socket(line, server_hostname="localhost"))
    leaver = ClientProtocol(parse_uri(server.url))
    for say in (lambda: leaver.send_request(leaver.connect()), leaver.send_close):
        say()
        line.sendall(b"".join(leaver.data_to_send()))
        leaver.receive_data(line.recv(4096))
    server.stop()
    assert checkpoints.newest(DataFolder(tmp_path).policy("default").checkpoints).header.version >= 2
