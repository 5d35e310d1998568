"""Games that see pixels, over real sockets."""

import io
import time
from dataclasses import replace
from functools import partial
from urllib.error import HTTPError

import numpy as np
import pytest
from PIL import Image

from rl_client import ExportedPolicy
from rl_client.sync.session import Session
from rl_server.storage import policy_file
from rl_server.storage.data_folder import DataFolder
from rl_shared.spaces import images
from rl_shared.spaces.layout import Spaces
from rl_shared.spaces.resizing import resize
from tests.support.games import DISCRETE, play, play_until
from tests.support.screens import SCREEN, play_screens, screen
from tests.support.waiting import eventually

SIZE = "model.image_size=48"
SMALL = images.shrink(SCREEN, 48)


def seen(step):
    return resize(screen(step), SMALL.image_sizes[0])


def frames(server, episode, **query):
    more = "".join(f"&{key}={value}" for key, value in query.items())
    with server.open(f"/api/episode/frames?id={episode['id']}{more}") as response:
        return np.asarray(Image.open(io.BytesIO(response.read()))).reshape(-1, *seen(0).shape)


def logits(episode):
    episode.act(screen(0))
    return episode._run_model(episode._validate(screen(1))[1])[0]


def stored(server, steps):
    eventually(lambda: server.policy()["steps_stored"] == steps)


def test_a_slow_link_costs_detail_and_no_steps(serve, between, join):
    server = serve(SIZE, "train.fragment_s=0.5")
    proxy = between(server, up_bps=256_000)
    client = join(proxy, SCREEN, name="game")
    pace = partial(time.sleep, 0.04)
    play_screens(client, 150, between=pace)
    assert 15 <= client.status().frame_quality < 100
    assert server.client("game")["frame_quality"] < 100
    stored(server, 150)
    (last,) = frames(server, server.get("/api/episode"), start=149, exact=True)
    assert 0 < np.abs(last - seen(149).astype(int)).mean() < 8

    proxy.up_bps = None
    eventually(lambda: play_screens(client, 10, between=pace) or client.status().frame_quality == 100)
    assert client.status().steps_dropped == 0


def test_a_backlog_of_recorded_steps_keeps_a_high_quality(serve, join):
    client, qualities = join(serve(SIZE, "imitation.epochs=0"), SCREEN, max_upload="64kbit"), set()
    episode = client.episode()
    for step in range(200):
        episode.record(screen(step), 1)
    episode.end()
    eventually(
        lambda: qualities.add(client.status().frame_quality) or client.status().demonstrations_stored > 20
    )
    client.close(0)
    assert min(qualities) == 75


def test_nothing_loses_detail_if_the_model_sees_no_images(serve, join):
    client = join(serve("model.images=none"), Spaces(SMALL.observation, SMALL.action), max_upload="256kbit")
    episode = client.episode()
    for step in range(30):
        episode.act(seen(step))
    episode.end()
    eventually(lambda: client.status().steps_sent >= 8)
    assert client.status().frame_quality == 100
    client.close(0)


def test_exact_frames_stay_exact_through_a_slow_link(serve, join):
    server = serve(SIZE)
    client = join(server, SCREEN, frames="exact", max_upload="500kbit")
    play_screens(client, 30)
    stored(server, 30)
    assert client.status().bytes_sent < 30 * 1.5 * seen(0).size
    assert (frames(server, server.get("/api/episode"), count=30, exact=True) == [*map(seen, range(30))]).all()


def test_a_client_that_does_not_shrink_trains_the_same_policy_and_shrinks_once_upgraded(
    serve, join, tmp_path, monkeypatch
):
    server, hello = serve(SIZE), Session.hello
    with monkeypatch.context() as patch:
        patch.setattr(Session, "hello", lambda self: replace(hello(self), images=False))
        with join(server, SCREEN, cache_dir=tmp_path) as older:
            play_screens(older, 10)
    stored(server, 10)
    assert older.status().bytes_sent > 10 * screen(0).size / 2
    assert (frames(server, server.get("/api/episode"), count=10, exact=True) == [*map(seen, range(10))]).all()

    upgraded = join(server, SCREEN, cache_dir=tmp_path)
    play_screens(upgraded, 10)
    stored(server, 20)
    assert upgraded.status().bytes_sent < older.status().bytes_sent / 4


def test_a_policy_keeps_its_size_and_its_export_takes_the_games_frames(serve, join, tmp_path):
    folder = f"data_dir={tmp_path / 'data'}"
    server = serve(SIZE, folder)
    client = join(server, SCREEN, frame_stack=2, previous_actions=1)
    play_until(client, lambda: client.status().version)
    server.stop()

    server = serve("model.image_size=0", folder)
    client, path = join(server, None), DataFolder(tmp_path / "data").policy("default").latest
    assert client.observation_space == SCREEN.observation
    exported = ExportedPolicy(path)
    assert (exported.observation_space, policy_file.read(path).manifest.image_size) == (
        SCREEN.observation,
        48,
    )
    assert logits(client.episode(explore=False)) == pytest.approx(logits(exported.episode()), abs=1e-5)

    heir = serve(f"start_from={path}")
    join(heir, SCREEN, frame_stack=2, previous_actions=1)
    assert heir.policy()["parameters"] == server.policy()["parameters"]


def test_steps_recorded_before_the_policy_arrived_are_shrunk_too(serve, between, join):
    server = serve(SIZE, "imitation.epochs=1")
    proxy = between(server)
    proxy.stall()
    client = join(proxy, SCREEN, timeout=0, frame_stack=2)
    episode = client.episode()
    for step in range(6):
        episode.record(screen(step), 1)
        if step == 2:
            proxy.resume()
            eventually(lambda: client.status().version is not None)
    episode.end()
    eventually(lambda: client.status().demonstrations_stored == 6)
    eventually(lambda: server.policy()["version"] > 0)
    assert (server.policy()["error"], client.status().error) == (None, None)


def test_the_best_the_worst_and_a_recent_episode_are_found_also_after_a_restart(serve, join, tmp_path):
    settings = SIZE, f"data_dir={tmp_path / 'data'}"
    server = serve(*settings)
    client = join(server, SCREEN)
    with pytest.raises(HTTPError, match="404"):
        server.get("/api/episode")
    for number, reward in enumerate([2, 5, -1, 3]):
        play_screens(client, 4, reward, first=10 * number, truncated=number == 1)
        stored(server, 4 * (number + 1))
    unfinished = client.episode()
    for step in range(3):
        unfinished.act(screen(step))
        unfinished.reward(100)
    stored(server, 18)
    server.stop()

    server = serve(*settings)
    found = {which: server.get(f"/api/episode?which={which}") for which in ("best", "worst", "recent")}
    assert [(each["total"], each["is_whole"]) for each in found.values()] == [
        (20, True),
        (-4, True),
        (12, True),
    ]
    assert (frames(server, found["best"], start=1, count=9, exact=True) == [*map(seen, (11, 12, 13))]).all()
    assert np.abs(frames(server, found["worst"], count=2) - np.int64([seen(20), seen(21)])).mean() < 6
    steps = server.get(f"/api/episode/steps?id={found['worst']['id']}&start=1")
    assert (steps["steps"], steps["rewards"], steps["fields"]) == ([1, 2, 3], [-1, -1, -1], {})
    assert len(steps["values"]) == len(steps["actions"]["action"]) == 3
    for path in "steps?id=none", f"steps?id={found['best']['id']}&start=4", "frames?id=none&image=1":
        with pytest.raises(HTTPError, match="404"):
            server.get(f"/api/episode/{path}")


def test_an_episode_without_images_has_its_fields_and_the_critics_values(serve, join):
    server = serve("train.gamma=0", "train.value_lr=0.01")
    client = join(server, DISCRETE)
    play_until(client, lambda: client.status().version >= 3)
    episode = server.get("/api/episode")
    steps = server.get(f"/api/episode/steps?id={episode['id']}")
    assert (episode["images"], list(steps["fields"])) == ([], [f"observation[{at}]" for at in range(4)])
    assert steps["values"] == pytest.approx(10 * [1], abs=0.1)


def test_frames_keep_to_the_cap(serve, join):
    server = serve(SIZE)
    play_screens(join(server, SCREEN), 16)
    stored(server, 16)
    episode, started = server.get("/api/episode"), time.monotonic()
    server.patch("/api/limits", {"max_upload": "200kbit"})
    with server.open(f"/api/episode/frames?id={episode['id']}&count=16&exact=true") as response:
        size = len(response.read())
    assert size > 20_000
    assert time.monotonic() - started > 0.7 * size / 25_000


def test_a_new_policy_starts_in_the_middle_of_anothers_update(serve, join):
    server = serve("train.epochs=1000", "train.minibatch_size=1", "train.replay=off")
    play(join(server), 130)
    eventually(lambda: server.policy()["state"] == "training")
    join(server, policy="second", timeout=60)
    assert (server.policy()["state"], server.policy()["version"]) == ("training", 0)
