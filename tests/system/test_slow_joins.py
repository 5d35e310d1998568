"""Joining and following through a shaped link that no flag tells the server about."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rl_server.gateway.ws import previews
from rl_shared.protocol.link import Link
from rl_shared.spaces.layout import Spaces
from tests.support.games import play, play_until
from tests.support.programs import run
from tests.support.proxy import total
from tests.support.server import TOKEN
from tests.support.waiting import eventually

ROOT = str(Path(__file__).parents[2])


@pytest.fixture
def trained(serve, join, tmp_path):
    """A server whose first join is one keyframe of many chunks, and the bytes that this takes."""
    folder = f"data_dir={tmp_path / 'data'}", "model.hidden=256,256", "stream.mode=lossless"
    first = serve(*folder)
    client = join(first, cache_dir=tmp_path / "first")
    play_until(client, lambda: client.status().version)
    client.close()
    first.stop()
    server = serve(*folder)
    size = join(server, cache_dir=tmp_path / "second").status().bytes_received
    assert size > 40_000
    return server, size


def test_games_that_start_together_on_one_pc_download_once(trained, between, join):
    server, size = trained
    proxy = between(server, down_bps=8 * size)
    with ThreadPoolExecutor(3) as games:
        clients = list(games.map(lambda _: join(proxy), range(3)))
    eventually(lambda: all(client.status().connected for client in clients))
    assert total(proxy.down) == pytest.approx(size, rel=0.1)


def test_a_game_that_waits_for_anothers_download_hears_of_its_progress(trained, between, join):
    server, size = trained
    proxy, heard = between(server, down_bps=4 * size), []
    first = join(proxy, timeout=0)
    eventually(lambda: first.status().connected)
    join(proxy, on_progress=lambda done, whole: heard.append(done / whole))
    assert heard == sorted(heard)
    assert 0 < heard[0] < heard[-1] < 1


def test_a_game_that_quits_in_mid_download_resumes_from_its_cache(trained, between, join):
    server, size = trained
    proxy = between(server, down_bps=2 * size)
    quitter = join(proxy, timeout=0)
    eventually(lambda: quitter.status().bytes_received > size / 2)
    proxy.stall()
    quitter.close(timeout=0)
    proxy.cut()
    proxy.down_bps = None
    proxy.resume()
    assert join(proxy).status().bytes_received < 0.6 * size


def stream_bps(client):
    """What it takes to follow the stream here. The machine's speed sets the time between updates."""
    started, before = time.monotonic(), client.status()
    play_until(client, lambda: client.status().version >= before.version + 8, steps=500)
    return 8 * (client.status().bytes_received - before.bytes_received) / (time.monotonic() - started)


def test_a_slow_client_takes_a_detour_and_comes_back(serve, between, join, tmp_path):
    spaces = Spaces(Box(-1, 1, (200,), np.float32), Discrete(20))
    server = serve("model.hidden=64", "stream.kl_fraction=0.002")
    with join(server, spaces, policy="rehearsal") as rehearsal:
        too_slow_bps = stream_bps(rehearsal) / 3
    proxy = between(server)
    fast, slow = join(server, spaces, name="fast"), join(proxy, spaces, name="slow", cache_dir=tmp_path)
    proxy.down_bps = too_slow_bps
    play_until(fast, lambda: server.client("slow")["stream"] == "detour", steps=500)
    assert server.client("slow")["link_bps"] < 1.1 * too_slow_bps
    assert server.client("fast")["stream"] == "shared"
    eventually(lambda: slow.status().version == server.policy()["version"])
    assert slow.status().bytes_received < fast.status().bytes_received

    proxy.down_bps = None
    play_until(fast, lambda: server.client("slow")["stream"] == "shared", steps=500)
    eventually(lambda: slow.status().version == server.policy()["version"])
    assert slow.status().error is None


def test_play_shows_a_long_download_and_outlasts_its_timeout_while_bytes_come(trained, between, tmp_path):
    server, size = trained
    (tmp_path / "game.py").write_text("from tests.support.troubled import Troubled as make")
    link = Link.to("127.0.0.1", between(server, down_bps=8 * size / 6).port, TOKEN).with_secret()
    flags = "--server", link, "--timeout", "4", "--episodes", "1"
    played = run(
        "rl-client", "play", "game:make", *flags, cwd=tmp_path, env=os.environ | {"PYTHONPATH": ROOT}
    )
    assert (played.returncode, played.stderr) == (0, "")
    assert re.search(r"(?s)Downloading the policy: \d+% of [\d,]+ kB\n.*connected", played.stdout)


def test_a_new_pc_plays_a_preview_while_the_rest_arrives(serve, between, join, tmp_path, monkeypatch):
    monkeypatch.setattr(previews, "_MAX_WAIT_S", 2)
    monkeypatch.setattr(previews, "_PREVIEW_S", 0.2)
    # A custom model's first weights come from no seed, so even a young policy has a long first download.
    settings = f"data_dir={tmp_path / 'data'}", "model.custom=tests.support.models:wide_model"
    first = serve(*settings)
    client = join(first, cache_dir=tmp_path / "first")
    play_until(client, lambda: client.status().version >= 2)
    first.stop()
    server = serve(*settings)
    size = join(server, cache_dir=tmp_path / "second").status().bytes_received
    proxy = between(server, down_bps=8 * size / 30)

    late = join(proxy, cache_dir=tmp_path / "third")
    status, trained = late.status(), server.policy()["steps_trained"]
    assert (status.preview, status.version) == (True, server.policy()["version"])
    assert status.bytes_received < size / 3
    play(late, 130, wait=True)
    eventually(lambda: server.policy()["steps_trained"] > trained)
    assert late.status().preview

    proxy.down_bps = None
    eventually(lambda: not late.status().preview and late.status().version == server.policy()["version"])
    assert late.status().error is None
