"""Caps, measured outside both programs. Each test gives the capped side more to send than it can."""

import time
from urllib.error import HTTPError

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rl_client import InputError
from rl_shared.spaces.layout import Spaces
from tests.support.games import play, play_until
from tests.support.proxy import busiest, total
from tests.support.waiting import eventually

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


def test_caps_are_set_and_lifted_while_running(serve, between, join):
    server = serve(*WHOLE_WEIGHTS)
    by_admin, by_game = between(server), between(server)
    wide = Spaces(Box(-1, 1, (3000,), np.float32), Discrete(2))
    player, receiver, uploader = join(by_admin), join(by_game), join(by_game, wide, policy="wide")
    limits = server.patch("/api/limits", {"max_upload_per_client": "64kbit"})
    assert limits == {"max_upload_bps": None, "max_upload_per_client_bps": 64_000}
    receiver.set_max_download("24kbit")
    uploader.set_max_upload("48kbit")
    play_until(player, lambda: server.policy()["state"] == "training")
    for log in (by_admin.down, by_game.down, by_game.up):
        log.clear()
    play(uploader, 100)
    time.sleep(WATCH_S)
    assert_held(by_admin.down, 64_000)
    assert_held(by_game.down, 24_000)
    assert_held(by_game.up, 48_000)

    server.patch("/api/limits", {"max_upload_per_client": None})
    receiver.set_max_download(None)
    uploader.set_max_upload(None)
    # Under the caps, these would take 20 s, 55 s and 190 s more.
    eventually(lambda: player.status().version and receiver.status().version, timeout_s=15)
    eventually(lambda: server.policy("wide")["steps_received"] == 100, timeout_s=15)


def test_a_bad_change_of_caps_changes_none(serve, join):
    server = serve("max_upload=1Mbit")
    client = join(server)
    for body, token, code in (
        ({"max_upload": "2Mbit"}, {"token": "wrong"}, 401),
        ({"max_upload": "2Mbit", "max_upload_per_client": 256}, {}, 422),
        ({"max_uplaod": "2Mbit"}, {}, 422),
    ):
        with pytest.raises(HTTPError) as refusal:
            server.patch("/api/limits", body, **token)
        assert refusal.value.code == code
    assert server.patch("/api/limits", {}) == server.get("/api/status")["limits"]
    assert server.get("/api/status")["limits"]["max_upload_bps"] == 1_000_000
    with pytest.raises(InputError, match="max_download"):
        client.set_max_download("256")


def test_a_stalled_upload_leaves_steps_in_the_outbox_and_not_in_the_links_buffers(serve, between, join):
    spaces = Spaces(Box(0, 255, (4096,), np.uint8), Discrete(2))
    server = serve("train.batch_size=2000", "train.fragment_steps=8")
    proxy = between(server)
    client = join(proxy, spaces)
    eventually(lambda: client._session.uploader.schedule.window._has_answer)
    proxy.stall()
    play(client, 200)
    eventually(lambda: client.status().steps_sent)
    time.sleep(0.3)
    assert client.status().steps_sent <= 16
    proxy.resume()
    eventually(lambda: server.policy()["steps_received"] == 200)
