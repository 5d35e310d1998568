"""These tests also run where only the client is installed: on Windows, and on the oldest Python."""

import importlib.util
import os
import socket
from dataclasses import replace

import pytest

from rl_client import Client
from rl_shared.protocol.link import Link
from tests.support.proxy import Proxy
from tests.support.shared_server import LINK_VARIABLE, SETTINGS


@pytest.fixture(scope="module")
def link():
    if LINK_VARIABLE in os.environ:
        yield os.environ[LINK_VARIABLE]
        return
    if not importlib.util.find_spec("ray"):
        pytest.skip(f"needs the server, or its link in {LINK_VARIABLE}")
    from tests.support.server import TOKEN, Server

    with Server(*SETTINGS) as server:
        yield Link(server.url, TOKEN, server.address.pin).with_secret()


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "Données d'Éloïse #1 游戏"


@pytest.fixture
def proxy(link, stack):
    return stack.enter_context(Proxy(Link.parse(link).address[1]))


@pytest.fixture
def proxied_link(link, proxy):
    return replace(Link.parse(link), url=f"wss://127.0.0.1:{proxy.port}").with_secret()


@pytest.fixture
def join(proxied_link, cache, stack):
    return lambda **options: stack.enter_context(Client(proxied_link, cache_dir=cache, **options))


@pytest.fixture
def dead_link():
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        yield f"ws://token@127.0.0.1:{unanswered.getsockname()[1]}"
