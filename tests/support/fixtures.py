"""Fixtures for tests that run a real server and real clients."""

import pytest

from rl_client import Client
from rl_client.cli import main
from rl_server.training.trainer import Trainer
from tests.support.games import DISCRETE
from tests.support.proxy import Proxy
from tests.support.server import TOKEN, Server


@pytest.fixture
def serve(stack):
    return lambda *assignments, **options: stack.enter_context(Server(*assignments, **options))


@pytest.fixture
def between(stack):
    return lambda server, **link: stack.enter_context(Proxy(server.port, **link))


@pytest.fixture
def join(stack):
    def join(peer, spaces=DISCRETE, **options):
        declared = {"observation_space": spaces.observation, "action_space": spaces.action} if spaces else {}
        return stack.enter_context(
            Client(f"ws://127.0.0.1:{peer.port}", **{"token": TOKEN} | declared | options)
        )

    return join


@pytest.fixture
def no_detours(monkeypatch):
    """On a busy machine a client may get a detour, and so not play a version's exact weights."""
    monkeypatch.setattr("rl_server.gateway.ws.weight_sender._MAX_DETOUR_WEIGHTS", 0)


@pytest.fixture
def trained_on(monkeypatch):
    """The fragments that reach the learner."""
    fragments, train = [], Trainer.train
    monkeypatch.setattr(
        Trainer, "train", lambda self, batch, *a: fragments.extend(batch) or train(self, batch, *a)
    )
    return fragments


@pytest.fixture
def client_command(monkeypatch):
    """`rl-client` as a function, kept from changing this process's signal handlers and logging."""
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    return main
