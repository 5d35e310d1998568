"""A demonstration that waits for the disk holds up no other game, and costs its own game nothing."""

import threading
import time

import numpy as np
import pytest

from rl_server.gateway.ws import connection
from rl_server.storage.demonstrations import Demonstrations
from rl_shared.protocol import keepalive
from tests.support.games import trains_further
from tests.support.waiting import eventually


class SlowDisk:
    """Makes each demonstration's commit wait until `recover` is called."""

    def __init__(self, monkeypatch):
        self.is_waited_for, recovered, add = threading.Event(), threading.Event(), Demonstrations.add
        self.recover = recovered.set
        monkeypatch.setattr(
            Demonstrations,
            "add",
            lambda *a, **k: self.is_waited_for.set() or (recovered.wait() and add(*a, **k)),
        )


@pytest.fixture
def server(serve):
    return serve("imitation.epochs=0")


@pytest.fixture
def disk(server, monkeypatch, stack):
    disk = SlowDisk(monkeypatch)
    stack.callback(disk.recover)
    return disk


def record_a_step(client):
    episode = client.episode()
    episode.record(np.zeros(4), 1)
    episode.end()


def test_other_games_train_on_and_this_one_gets_their_versions(server, disk, join):
    teacher, player = join(server), join(server)
    record_a_step(teacher)
    assert disk.is_waited_for.wait(60)
    for _ in range(3):
        trains_further(player)
    eventually(lambda: teacher.status().version == server.policy()["version"])
    assert (server.health(), teacher.status().demonstrations_stored) == (True, 0)
    disk.recover()
    eventually(lambda: teacher.status().demonstrations_stored == server.policy()["demonstration_steps"] == 1)


def test_the_game_is_not_taken_for_dead_while_its_messages_go_unread(
    server, disk, between, join, monkeypatch
):
    monkeypatch.setattr(connection, "_READ_AHEAD_BYTES", 0)
    monkeypatch.setattr(keepalive, "TICK_S", 0.1)
    monkeypatch.setattr(keepalive, "DEAD_TICKS", 20)
    proxy = between(server)
    teacher = join(proxy)
    record_a_step(teacher)
    assert disk.is_waited_for.wait(60)
    time.sleep(2 * keepalive.DEAD_TICKS * keepalive.TICK_S)
    assert (teacher.status().connected, proxy.connections) == (True, 1)


def test_an_upload_that_arrived_before_the_game_closed_still_counts(server, disk, join, monkeypatch):
    failed, write = threading.Event(), connection.Connection._write_paced

    async def write_and_note_failure(*arguments, **options):
        try:
            await write(*arguments, **options)
        except connection.WebSocketDisconnect:
            failed.set()
            raise

    monkeypatch.setattr(connection.Connection, "_write_paced", write_and_note_failure)
    monkeypatch.setattr(connection, "_CLOSE_S", 0)  # No time limit may cut the reading short.
    teacher, player = join(server), join(server)
    record_a_step(teacher)
    assert disk.is_waited_for.wait(60)
    trains_further(player)  # The teacher's receipts for these versions come before its second upload.
    record_a_step(teacher)
    teacher.close(3)
    eventually(lambda: trains_further(player) or failed.is_set())
    trains_further(player)
    disk.recover()
    eventually(lambda: server.policy()["demonstration_steps"] == 2)
