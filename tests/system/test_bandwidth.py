"""Caps, measured outside both programs. Each test gives the capped side more to send than it can."""

import time

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rl_shared.layout import Spaces
from tests.support.games import play, play_until
from tests.support.proxy import busiest, total

WHOLE_WEIGHTS = ("stream.mode=lossless", "model.hidden=256,256")
WATCH_S = 12


def assert_held(log, bps):
    assert 0.85 * bps <= busiest(log) <= 1.1 * bps


def test_the_servers_total_holds_and_is_shared_evenly(serve, between, join):
    server = serve(*WHOLE_WEIGHTS, "max_upload=64kbit")
    proxies = [between(server) for _ in range(3)]
    clients = [join(proxy) for proxy in proxies]
    play_until(clients[0], lambda: server.policy()["state"] == "training")
    time.sleep(WATCH_S)
    assert_held([entry for proxy in proxies for entry in proxy.down], 64_000)
    assert [total(proxy.down) for proxy in proxies] == pytest.approx([total(proxies[0].down)] * 3, rel=0.15)


def test_each_client_gets_the_lower_of_the_servers_cap_for_it_and_its_own(serve, between, join):
    server = serve(*WHOLE_WEIGHTS, "max_upload_per_client=8kB/s")
    modest, greedy = between(server), between(server)
    join(modest, max_download="24kbit")
    play_until(join(greedy, max_download="1Gbit"), lambda: server.policy()["state"] == "training")
    time.sleep(WATCH_S)
    assert_held(modest.down, 24_000)
    assert_held(greedy.down, 64_000)


def test_the_clients_upload_holds_though_one_step_is_seconds_of_it(serve, between, join):
    proxy = between(serve())
    client = join(proxy, Spaces(Box(-1, 1, (3000,), np.float32), Discrete(2)), max_upload="48 kbit/s")
    play(client, 500)
    time.sleep(WATCH_S)
    assert_held(proxy.up, 48_000)
    assert client.status().bytes_sent == pytest.approx(total(proxy.up), rel=0.05)
