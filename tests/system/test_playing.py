"""The client's interface, against a real server."""

import gc
import socket
import threading
import types
import urllib.error

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rl_client import Client, ClosedError, InputError, RefusedError, UnreachableError
from rl_shared.protocol.link import Link
from rl_shared.spaces.layout import Spaces
from tests.support.games import CONTINUOUS, DISCRETE, play, play_until
from tests.support.server import TOKEN
from tests.support.waiting import eventually

ZEROS = np.zeros(4)


def test_a_server_that_stops_blames_no_game_and_says_what_it_has_saved(serve, join, caplog):
    caplog.set_level("INFO", "rl_server")
    server = serve()
    join(server)
    server.stop()
    assert server._server.state.status().lost_clients == []
    assert "Policy 'default' has stopped, and is saved at version 0." in caplog.messages


def test_interleaved_episodes_keep_their_own_observations_actions_and_rewards(serve, join, trained_on):
    server = serve("train.batch_size=200")
    client, buffer = join(server), np.zeros(4, np.float32)
    episodes, actions = [client.episode() for _ in range(10)], [[] for _ in range(10)]
    for step in range(20):
        for number, episode in enumerate(episodes):
            buffer[:2] = number, step / 10
            actions[number].append(episode.act(buffer, mask=[1, number % 2, 1]))
            episode.reward(number)
            episode.reward(0.5)
    for number, episode in enumerate(episodes):
        episode.end([number, 2, 0, 0], truncated=number < 5)
    eventually(lambda: server.policy()["version"] == 1 and server.policy()["episodes"] == 10)

    assert server.policy()["return_mean"] == 20 * 5.0
    assert len(trained_on) == 10
    for number, fragment in enumerate(trained_on):
        # After a termination, the last observation is not looked at, and the one before it stands in.
        times = [*range(20), 20 if number < 5 else 19]
        assert fragment.observations["f0"][:, :2] == pytest.approx(
            np.array([[number, t / 10] for t in times])
        )
        assert fragment.actions[:, 0].tolist() == actions[number]
        assert fragment.rewards.tolist() == [number + 0.5] * 20
        assert fragment.masks.tolist() == [[True, number % 2 == 1, True]] * 20
        assert fragment.terminated == (number >= 5)


@pytest.mark.parametrize("replay", ["off", "auto"])
def test_clients_share_one_port_and_every_step_is_accounted_for(serve, join, replay):
    server = serve(f"train.replay={replay}")
    clients = [join(server, name=f"pc{n}") for n in range(3)]
    threads = [threading.Thread(target=play, args=(c, 1000, n > 0)) for n, c in enumerate(clients)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        policy = server.policy()
        # A replay update takes steps of any age. A slow machine may get one even from games this fast.
        assert policy["lag_max"] in (None, 0, 1) or (replay == "auto" and policy["replaying"])
    assert sorted(c["name"] for c in server.get("/api/status")["clients"]) == ["pc0", "pc1", "pc2"]
    for client in clients:
        client.close()

    statuses = [client.status() for client in clients]
    assert [s.steps_sent + s.steps_dropped for s in statuses] == [1000] * 3
    eventually(lambda: server.policy()["steps_received"] == sum(s.steps_sent for s in statuses))
    assert server.policy()["version"] >= 5
    assert server.policy()["episodes"] == 300


def test_with_no_lag_allowed_every_step_is_on_policy(serve, join):
    server = serve("train.max_lag=0", "train.replay=off")
    play_until(join(server), lambda: server.policy()["lag_max"] == 1 or server.policy()["version"] == 4)
    assert server.policy()["lag_max"] == 0


def test_spaces_come_from_the_first_client_of_each_policy(serve, join):
    server = serve()
    with pytest.raises(RefusedError, match="first client must pass"):
        join(server, spaces=None)
    join(server)
    assert join(server, spaces=None).action_space == DISCRETE.action
    with pytest.raises(RefusedError, match=r"action_space\.n is 5 on this client, but 3 on the server"):
        join(server, Spaces(DISCRETE.observation, Discrete(5)))
    other = join(server, CONTINUOUS, policy="other")
    play_until(other, lambda: other.status().version >= 1)
    assert server.policy()["steps_received"] == 0
    assert server.policy()["parameters"] == (4 + 1) * 16 + (16 + 1) * 3


def test_a_token_is_always_required(serve, join, monkeypatch):
    server = serve()
    with pytest.raises(InputError, match="no token"):
        join(server, token=None)
    with pytest.raises(RefusedError, match="token is wrong"):
        join(server, token="guess")
    for token in (None, "guess", "é"):
        with pytest.raises(urllib.error.HTTPError, match="401"):
            server.get("/api/status", token)
    assert server.get("/healthz", None) == {"status": "ok"}
    limits = {"max_upload_bps": None, "max_upload_per_client_bps": None}
    assert server.get("/api/status") == {
        "forks": {},
        "policies": {},
        "clients": [],
        "lost_clients": [],
        "learners": [],
        "limits": limits,
        "error": None,
    }

    monkeypatch.setenv("RL_TOKEN", TOKEN)
    assert join(server, token=None).status().connected
    monkeypatch.setenv("RL_TOKEN", "another server's")
    with Client(Link(server.url, TOKEN).with_secret()) as client:
        assert client.status().connected


def test_evaluation_is_reported_apart_and_never_trained_on(serve, join):
    server = serve()
    client = join(server)
    for options in ({"training": False}, {"explore": False}):
        episode = client.episode(**options)
        actions = {episode.act(ZEROS) for _ in range(200)}
        assert len(actions) == (3 if "training" in options else 1)
        episode.reward(7)
        episode.end(ZEROS)
    eventually(lambda: server.policy()["evaluation_episodes"] == 2)
    policy = server.policy()
    assert (policy["evaluation_return_mean"], policy["return_mean"], policy["steps_received"]) == (7, None, 0)


def test_bad_input_loses_nothing_and_the_episode_stays_usable(serve, join):
    server = serve()
    client = join(server)
    episode = client.episode()
    episode.act(ZEROS)
    for call in (
        lambda: episode.act([np.nan] * 4),
        lambda: episode.act(ZEROS, mask=[0, 0, 0]),
        lambda: episode.reward(np.nan),
        lambda: episode.end([1, 2], truncated=True),
    ):
        with pytest.raises(InputError):
            call()
    episode.reward(3)
    episode.end(ZEROS)
    with pytest.raises(ClosedError, match="has ended"):
        episode.act(ZEROS)
    eventually(lambda: (server.policy()["steps_received"], server.policy()["return_mean"]) == (1, 3))


def test_closing_flushes_counts_open_steps_and_ends_the_one_thread(serve, join):
    server = serve("train.fragment_s=3600")
    join(server).close()
    before = set(threading.enumerate())
    client = join(server)
    (thread,) = set(threading.enumerate()) - before
    kept, forgotten = client.episode(), client.episode()
    for _ in range(5):
        kept.act(ZEROS)
        forgotten.act(ZEROS)
    del forgotten
    gc.collect()
    assert client.status().drop_reasons == {"unfinished": 1}
    client.close()
    assert not thread.is_alive()
    assert (client.status().steps_sent, client.status().drop_reasons) == (8, {"unfinished": 2})
    eventually(lambda: server.policy()["steps_received"] == 8)
    for call in (client.episode, client.wait_for_learner, lambda: kept.act(ZEROS)):
        with pytest.raises(ClosedError):
            call()


def test_a_game_may_start_before_its_server(serve, join):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        absent = types.SimpleNamespace(port=placeholder.getsockname()[1])
    with pytest.raises(UnreachableError, match=f"127.0.0.1:{absent.port}"):
        join(absent, timeout=0.3)
    client = join(absent, timeout=0)
    play(client, 50)
    assert (client.status().version, client.status().drop_reasons) == (None, {"no_policy": 50})
    serve(port=absent.port)
    play_until(client, lambda: client.status().version)
    assert client.status().error is None


def test_a_restarted_game_downloads_only_what_it_missed(serve, join, tmp_path, caplog):
    server = serve("train.max_lag=0")
    first = join(server, cache_dir=tmp_path / "é a")
    play_until(first, lambda: first.status().version == 3)
    first.close()
    again = join(server, cache_dir=tmp_path / "é a")
    again.close()
    assert again.status().version == 3
    assert again.status().bytes_received < 200

    (file,) = (tmp_path / "é a").glob("*.sqlite")
    file.write_bytes(file.read_bytes()[:5000])
    fresh = join(server, cache_dir=tmp_path / "é a").status()
    assert (fresh.version, fresh.bytes_received > 1000) == (3, True)
    assert "Doing without the cache" in caplog.text


@pytest.mark.parametrize("outage", ["refusing", "silent"])
def test_a_game_starts_from_its_cache_while_the_server_is_away(serve, between, join, outage):
    server = serve()
    proxy = between(server)
    first = join(proxy)
    play_until(first, lambda: first.status().version >= 1)
    first.close()
    proxy.stall() if outage == "silent" else server.stop()
    again = join(proxy, spaces=None, timeout=1)
    play(again, 20)
    assert (again.status().connected, again.status().version) == (False, first.status().version)
    with pytest.raises(UnreachableError):
        join(proxy, CONTINUOUS, timeout=0.5)


def test_steps_that_a_cap_keeps_from_leaving_are_not_counted_as_sent(serve, join):
    server = serve()
    client = join(server, Spaces(Box(-1, 1, (3000,)), Discrete(2)), max_upload="16kbit")
    play(client, 10)
    client.close()
    status = client.status()
    assert (status.steps_sent, status.steps_queued, status.drop_reasons) == (0, 10, {})
    assert server.policy()["steps_received"] == 0


def test_closing_waits_for_the_first_grant(serve, join):
    server = serve()
    client = join(server, max_download="16kbit")
    play(client, 50)
    client.close()
    assert (client.status().steps_sent, client.status().error) == (50, None)


def test_a_bad_seed_is_refused(serve, join):
    with pytest.raises(InputError, match="seed is -1"):
        join(serve(), seed=-1)
