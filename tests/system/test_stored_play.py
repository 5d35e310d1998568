"""No step is wasted: not in an outage, a pause or a restart of either side."""

import pytest
from gymnasium.spaces import Discrete

from rl_client.sync import saved_steps
from rl_server.replay import store
from rl_server.storage import checkpoints
from rl_shared.spaces.layout import Spaces
from tests.support import puzzles
from tests.support.games import play
from tests.support.server import TOKEN
from tests.support.waiting import eventually

AUTO = "train.replay=auto", "replay.max_reuse=2"


def trained(server):
    return server.policy()["steps_trained"]


def cut_off(between, server, join, **options):
    """Returns a client that has joined through a proxy, once the proxy has cut it off."""
    client = join(proxy := between(server), **options)
    proxy.stall()
    proxy.cut()
    eventually(lambda: not client.status().connected)
    return client, proxy


def test_steps_too_few_for_a_batch_are_replayed_and_teach_the_game(serve, join):
    game = puzzles.guessing()
    server = serve("train.replay=auto", "replay.max_reuse=24", "train.batch_size=1536", "train.lr=0.003")
    client = join(server, game.spaces)
    for _ in range(1100):
        game(client.episode(), client._context.rng)
    eventually(lambda: server.policy()["steps_replayed"] >= 23 * 1100)
    policy = server.policy()
    assert (policy["steps_trained"], policy["steps_stored"], policy["replaying"]) == (1100, 1100, True)
    assert 23 <= policy["reuse"] <= 25
    eventually(lambda: client.status().version >= policy["version"])
    shown = [[6, 5, 5], [5, 6, 5], [5, 5, 6]]
    assert [client.episode(explore=False).act(each) for each in shown] == [0, 1, 2]


@pytest.mark.parametrize(
    ("replay", "batch_size", "awaited"), [("auto", 1536, 924), ("auto", 512, 412), ("off", 1536, 1436)]
)
def test_the_status_counts_down_to_the_first_update(serve, join, replay, batch_size, awaited):
    server = serve(f"train.replay={replay}", f"train.batch_size={batch_size}")
    play(join(server), 100)
    eventually(lambda: server.policy()["steps_received"] == 100)
    assert server.policy()["state"] == f"waiting for {awaited} more steps"


def test_every_step_of_an_outage_is_trained_on(serve, between, join):
    server = serve(*AUTO)
    client, proxy = cut_off(between, server, join)
    play(client, 9000)  # More than the outbox holds.
    proxy.resume()
    eventually(lambda: trained(server) == 9000)
    status = client.status()
    assert (status.steps_sent, status.steps_queued, status.steps_dropped) == (9000, 0, 0)


def test_a_reward_that_comes_after_other_games_have_moved_on_is_learned(serve, join):
    server = serve(*AUTO, "train.epochs=8", "train.lr=0.003", "model.hidden=64")
    spaces = Spaces(Discrete(4), Discrete(2))
    prompt, late = join(server, spaces), join(server, spaces)

    def finish(episode, is_right):
        episode.reward(float(is_right))
        episode.end()

    for _ in range(8):
        waiting = [(episode := late.episode(), episode.act(2 + n % 2) == n % 2) for n in range(128)]
        for n in range(4 * 128):
            prompt.wait_for_learner(10)
            finish(episode := prompt.episode(), episode.act(n % 2) != n % 2)
        for each in waiting:
            finish(*each)
    eventually(lambda: trained(server) == 8 * 5 * 128)
    eventually(lambda: [late.episode(explore=False).act(cue) for cue in range(4)] == [1, 0, 0, 1])


def test_a_game_that_closes_in_an_outage_sends_its_steps_at_its_next_start(serve, between, join):
    server = serve(*AUTO)
    client, proxy = cut_off(between, server, join)
    play(client, 1500)
    client.close(0)
    assert (client.status().steps_queued, client.status().steps_dropped) == (1500, 0)
    proxy.resume()
    again = [join(proxy), join(proxy)]
    eventually(lambda: trained(server) == 1500)
    assert sum(each.status().steps_sent for each in again) == server.policy()["steps_received"] == 1500


def test_saved_steps_follow_their_policy_to_a_new_address_and_no_others_do(serve, between, join):
    server = serve(*AUTO)
    for policy, steps in ("default", 300), ("other", 200):
        client, _ = cut_off(between, server, join, policy=policy)
        play(client, steps)
        client.close(0)
    moved = join(server)
    eventually(lambda: server.policy()["steps_received"] == 300)
    moved.close()
    assert (moved.status().steps_sent, moved.status().steps_dropped) == (300, 0)
    join(server, policy="other")
    eventually(lambda: server.policy("other")["steps_received"] == 200)


def test_past_its_bound_a_client_drops_its_oldest_steps_and_counts_them(serve, between, join, monkeypatch):
    monkeypatch.setattr(saved_steps, "MAX_BYTES", 50_000)
    client, _ = cut_off(between, serve(*AUTO), join)
    play(client, 5000)
    client.close(0)
    status = client.status()
    assert status.drop_reasons.keys() == {"cache_full"}
    assert 0 < status.steps_queued == 5000 - status.steps_dropped


def test_a_damaged_file_of_unsent_steps_costs_only_those(serve, between, join, tmp_path):
    server = serve(*AUTO)
    client, proxy = cut_off(between, server, join, cache_dir=tmp_path / "game")
    play(client, 100)
    client.close(0)
    (path,) = (tmp_path / "game").glob("*.unsent")
    path.write_bytes(b"damaged" * 1000)
    proxy.resume()
    play(join(proxy, cache_dir=tmp_path / "game"), 50)
    eventually(lambda: server.policy()["steps_received"] == 50)


def test_steps_outlast_an_outage_though_they_cannot_be_written(serve, between, join, tmp_path):
    server = serve(*AUTO)
    client, proxy = cut_off(between, server, join, cache_dir=tmp_path)
    (file,) = tmp_path.rglob("*.unsent")
    file.unlink()
    file.mkdir()
    play(client, 10_000)
    eventually(lambda: client._saved.own_steps > 1000)
    proxy.resume()
    eventually(lambda: trained(server) == 10_000)
    assert (client.status().steps_queued, client.status().steps_dropped) == (0, 0)


def test_play_that_was_stored_can_be_deleted_after_replay_is_turned_off(serve, join, tmp_path):
    first = serve(*AUTO, f"data_dir={tmp_path}")
    play(join(first), 100)
    eventually(lambda: first.policy()["steps_stored"] == 100)
    first.stop()
    assert serve("train.replay=off", f"data_dir={tmp_path}")._ask("DELETE", "/api/replay", TOKEN) == {
        "steps": 100
    }
    assert not list(tmp_path.rglob("replay/*"))


def test_stored_play_gives_way_on_a_full_disk_while_no_game_plays(serve, join, monkeypatch):
    server = serve(*AUTO)
    play(join(server), 100)
    eventually(lambda: server.policy()["steps_stored"] == 100)
    monkeypatch.setattr(store, "spare_bytes", lambda *_: -1)
    eventually(lambda: server.policy()["steps_stored"] == 0)


def test_a_restart_before_any_update_leaves_the_policy_new(serve, join, tmp_path):
    first = serve(*AUTO, f"data_dir={tmp_path}")
    join(first)
    first.stop()
    serve(*AUTO, f"data_dir={tmp_path}").post("/api/checkpoint")
    (folder,) = tmp_path.rglob("checkpoints")
    assert not checkpoints.newest(folder).arrays["learner.module.replay.has_learned_otherwise"]


def test_steps_that_wait_and_steps_that_are_stored_outlive_the_server(serve, join, tmp_path):
    settings = *AUTO, f"data_dir={tmp_path / 'data'}"
    first = serve(*settings)
    client = join(first)
    first.patch("/api/training", {"paused": True})
    play(client, 1200)
    client.close(60)
    eventually(lambda: first.policy()["steps_queued"] == 1200)
    first.stop()

    second = serve(*settings)
    eventually(lambda: trained(second) == 1200 and second.policy()["steps_replayed"])
    assert second.policy()["steps_stored"] == 1200
    second.open("/api/replay", "DELETE").close()
    assert second.policy()["steps_stored"] == 0
    assert not list(second.data_dir.glob("policies/*/replay/*"))


def test_steps_that_wait_are_deleted_with_the_stored_play(serve, join):
    server = serve(*AUTO)
    client = join(server)
    server.patch("/api/training", {"paused": True})
    play(client, 1200)
    eventually(lambda: server.policy()["steps_queued"] == 1200)
    server.open("/api/replay", "DELETE").close()
    assert (server.policy()["steps_queued"], server.policy()["steps_dropped"]) == (0, {"cleared": 1200})
    server.patch("/api/training", {"paused": False})
    play(client, 1100)
    eventually(lambda: trained(server) == server.policy()["steps_stored"] == 1100)


def test_training_goes_on_while_play_cannot_be_stored(serve, join):
    server = serve(*AUTO)
    client = join(server)
    (folder,) = server.data_dir.glob("policies/*")
    (folder / "replay").write_text("in the folder's place")
    play(client, 1100)
    eventually(lambda: trained(server) == 1100)
    assert "is not being stored" in server.policy()["error"]
    assert server.health() is True
    (folder / "replay").unlink()
    play(client, 10)
    eventually(lambda: server.policy()["error"] is None)


def test_with_replay_off_nothing_is_kept_on_either_side(serve, between, join, tmp_path):
    server = serve("train.replay=off")
    play(join(server), 100)
    client, _ = cut_off(between, server, join, cache_dir=tmp_path / "game")
    play(client, 100)
    client.close(0)
    assert client.status().drop_reasons == {"closed": 100}
    eventually(lambda: server.policy()["steps_received"] == 100)
    assert [*(tmp_path / "game").glob("*.unsent"), *server.data_dir.glob("policies/*/replay")] == []


def test_no_steps_are_saved_for_a_server_that_has_finished(serve, join):
    client = join(serve("stop.steps=0"))
    eventually(lambda: client.status().finished)
    play(client, 100)
    client.close()
    assert (client.status().steps_queued, client.status().drop_reasons) == (0, {"stale": 100})


def test_play_evaluates_in_every_nth_episode(serve, client_command):
    server = serve()
    arguments = ["play", "CartPole-v1", "--server", server.url, "--token", TOKEN]
    assert client_command([*arguments, "--evaluate-every", "3", "--episodes", "9", "--fps", "10000"]) == 0
    eventually(lambda: (server.policy()["episodes"], server.policy()["evaluation_episodes"]) == (6, 3))
    assert server.policy()["play_hours"] == pytest.approx(server.policy()["steps_received"] / 10000 / 3600)
