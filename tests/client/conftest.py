"""These tests also run where only the client is installed: on Windows, and on the oldest Python."""

import importlib.util
import os
import socket

import pytest

from rl_shared.protocol.link import Link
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
def dead_link():
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        yield f"ws://token@127.0.0.1:{unanswered.getsockname()[1]}"
