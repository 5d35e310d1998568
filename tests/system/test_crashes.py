"""An unexpected error in any of the server's tasks or threads turns health red, and the server recovers."""

import asyncio
import socket
import threading

import numpy as np
import pytest

from rl_server.gateway.listener import Listener
from rl_server.gateway.ws.session import Session
from rl_server.gateway.ws.upload_job import UploadJob
from rl_server.runs import health, inbox, watchdog
from rl_server.runs.checkpointer import Checkpointer
from rl_server.runs.exporter import PolicyExporter
from rl_server.runs.factory import RunFactory
from rl_server.runs.metrics_logger import MetricsLogger
from rl_server.runs.run import Run
from rl_server.storage.journal import Journal
from rl_server.training.interface import OutOfMemoryError
from rl_server.training.trainer import Trainer
from rl_shared.protocol import keepalive
from tests.support.games import play, trains_further
from tests.support.server import Server
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def server():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(health, "_RESTART_S", 0.01)
        patch.setattr("rl_server.runs.metrics_logger._EVERY_S", 0.05)
        patch.setattr("rl_server.runs.bottleneck.SAMPLE_EVERY_S", 0.05)
        patch.setattr(watchdog, "_CHECK_EVERY_S", 0.05)
        patch.setattr(keepalive, "TICK_S", 0.05)
        patch.setattr(keepalive, "DEAD_TICKS", 10**6)
        with Server() as server:
            yield server


@pytest.fixture
def client(server, join, monkeypatch):
    """A game, for which the server must be healthy and training again once the test has ended."""
    client = join(server)
    yield client
    monkeypatch.undo()
    trains_further(client)
    monkeypatch.setattr(health, "_CRASH_SHOWN_S", 0)
    eventually(lambda: server.health() is True and not errors(server))
    for monitor in server._server.state.manager._monitors():
        monitor._crashes.clear()


def errors(server):
    status = server.get("/api/status")
    return "; ".join(filter(None, [status["error"], status["policies"]["default"]["error"]]))


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def turns_red(server, client):
    eventually(lambda: play(client, 20) or server.health() == 503)
    return errors(server)


@pytest.mark.parametrize(
    ("owner", "name", "shown"),
    [
        (PolicyExporter, "_export", "exporting failed"),
        (MetricsLogger, "_position", "recording the curves failed"),
        (Run, "sample_bottleneck", "sampling the bottleneck failed"),
        (UploadJob, "run", "a connection failed"),
        (Session, "next_message", "a connection failed"),
        (Checkpointer, "journal_job", "training waits until it can write"),
    ],
)
def test_work_that_keeps_crashing_is_red_with_the_cause(owner, name, shown, server, client, monkeypatch):
    monkeypatch.setattr(owner, name, raising(KeyError("a bug")))
    assert f"{shown}: KeyError: 'a bug'" in turns_red(server, client)


def test_connections_without_a_token_are_closed_again_after_a_crash(server, client, monkeypatch, stack):
    monkeypatch.setattr("rl_server.gateway.listener.AUTHENTICATE_WITHIN_S", 0)
    with monkeypatch.context() as patch:
        patch.setattr(Listener, "_evict", raising(KeyError("a bug")))
        idle = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 60))
        assert "closing connections without a token failed" in turns_red(server, client)
    assert idle.recv(1) == b""


@pytest.mark.parametrize(
    ("owner", "name"), [(Trainer, "_new_version"), (Journal, "append"), (UploadJob, "run")]
)
def test_stop_iteration_on_a_thread_leaves_no_task_waiting(owner, name, server, client, monkeypatch):
    monkeypatch.setattr(owner, name, raising(StopIteration()))
    assert "StopIteration" in turns_red(server, client)


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (Trainer, "train", OutOfMemoryError("lower train.batch_size")),
        (inbox, "join_consecutive", MemoryError()),
        (UploadJob, "run", MemoryError()),
    ],
)
def test_a_failed_allocation_is_red_at_once_and_names_the_setting(
    owner, name, error, server, client, monkeypatch
):
    monkeypatch.setattr(health, "_MAX_FAILURES", np.inf)
    monkeypatch.setattr(owner, name, raising(error))
    assert "train.batch_size" in turns_red(server, client)
    with pytest.raises(OSError, match="503") as answer:
        server.get("/healthz")
    assert b'"fault":"out_of_memory"' in answer.value.read()


@pytest.mark.parametrize(
    ("owner", "name", "pool"), [(Journal, "append", "files"), (UploadJob, "run", "uploads")]
)
def test_a_job_that_never_ends_is_red(owner, name, pool, server, client, monkeypatch):
    thaw, job = threading.Event(), getattr(owner, name)
    monkeypatch.setattr(watchdog, "_HUNG_AFTER_S", 0.2)
    monkeypatch.setattr(owner, name, lambda *arguments: thaw.wait() and job(*arguments))
    try:
        eventually(lambda: pool in turns_red(server, client))
    finally:
        thaw.set()


@pytest.mark.parametrize("where", ["a thread", "the event loop"])
def test_an_error_that_nothing_catches_is_red_with_the_cause(where, server, client, monkeypatch):
    def start(_):
        if where == "a thread":
            threading.Thread(target=raising(KeyError("a bug"))).start()
        else:
            asyncio.get_running_loop().call_soon(raising(KeyError("a bug")))

    monkeypatch.setattr(Run, "sample_bottleneck", start)
    assert turns_red(server, client) == f"{where} failed: KeyError: 'a bug'"


def test_a_crash_in_building_a_policy_is_shown_though_its_client_has_left(server, client, join, monkeypatch):
    begun, go_on = threading.Event(), threading.Event()
    monkeypatch.setattr(RunFactory, "create", lambda *_: begun.set() or (go_on.wait() and {}["a bug"]))
    leaving = join(server, policy="new", timeout=0)
    assert begun.wait(60)
    leaving.close(0)
    eventually(lambda: server._server.state.listener.sessions == 1)
    go_on.set()
    eventually(lambda: errors(server) == "starting a new policy failed: KeyError: 'a bug'")


def test_a_checkpoint_that_cannot_be_prepared_does_not_end_training(server, client, monkeypatch):
    monkeypatch.setattr(Checkpointer, "_checkpoint", raising(KeyError("a bug")))
    with pytest.raises(OSError, match="503"):
        server.post("/api/checkpoint")
    trains_further(client)
    assert "checkpoint failed" in errors(server)
    monkeypatch.undo()
    server.post("/api/checkpoint")
