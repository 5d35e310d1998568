"""A link that has died without a word is noticed, and one that is only slow or idle is left alone."""

import time

import pytest

from rl_shared.protocol import keepalive
from tests.support.games import play, trains_further
from tests.support.waiting import eventually


@pytest.fixture
def hurry(monkeypatch):
    """Two seconds of silence are death."""
    monkeypatch.setattr(keepalive, "TICK_S", 0.1)
    monkeypatch.setattr(keepalive, "DEAD_TICKS", 20)


def test_both_ends_notice_a_half_open_link(serve, between, join, hurry):
    server = serve()
    proxy = between(server)
    client = join(proxy)
    proxy.stall()
    play(client, 100)
    eventually(lambda: "nothing has come" in (client.status().error or ""))
    eventually(lambda: server.get("/api/status")["clients"] == [])
    proxy.resume()
    trains_further(client)


def test_neither_an_idle_link_nor_one_message_that_takes_long_is_taken_for_dead(
    serve, between, join, hurry, monkeypatch
):
    server = serve()
    join(server).close()
    monkeypatch.setattr("tests.support.proxy.SEGMENT", 20)
    proxy = between(server, down_bps=9000)
    started = time.monotonic()
    client = join(proxy, cache_dir=server.data_dir / "another cache")
    assert (
        time.monotonic() - started > keepalive.DEAD_TICKS * keepalive.TICK_S
    )  # Or this test would show nothing.
    time.sleep(1.5 * keepalive.DEAD_TICKS * keepalive.TICK_S)
    assert (client.status().connected, proxy.connections) == (True, 1)
