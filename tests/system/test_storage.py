"""What outlives the server: policies, the best of them, exports and demonstrations."""

import contextlib
import shutil
import sqlite3

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rl_client import ExportedPolicy, InputError, RefusedError
from rl_server.storage import policy_file
from rl_server.storage.data_folder import DataFolder
from rl_server.storage.demonstrations import Demonstrations
from rl_shared.errors import Error
from rl_shared.spaces.layout import Spaces
from tests.support import puzzles
from tests.support.games import CONTINUOUS, NESTED, play, play_until, trains_further
from tests.support.waiting import eventually

FAR_OFF = Spaces(Box(0, 2000, (3,)), Box(-1, 1, (2,)))
PROBE = [1000, 1001, 999]


@pytest.fixture
def folder(tmp_path):
    return DataFolder(tmp_path / "dätä")


@pytest.fixture
def serve_here(serve, folder):
    return lambda *assignments, **options: serve(f"data_dir={folder.path}", *assignments, **options)


def greedy(player, observations=(PROBE,)):
    episode = player.episode(explore=False)
    return [episode.act(observation) for observation in observations]


def train_to_the_end(client):
    while client.wait_for_learner(60):
        play(client, 10)


@pytest.mark.parametrize("memory", ["none", "lstm", "attention"])
def test_an_export_plays_as_the_client_did_with_no_server(memory, serve_here, join, folder, tmp_path):
    server = serve_here(f"model.memory={memory}", "stop.steps=300", "train.lr=0.01")
    client = join(server, NESTED)
    train_to_the_end(client)
    observations = [NESTED.observation.sample() for _ in range(40)]
    expected = greedy(client, observations)
    server.stop()
    policy_file.export(folder, None, tmp_path / "policy.onnx", best=False)
    shutil.rmtree(folder.path)

    shipped = ExportedPolicy(tmp_path / "policy.onnx")
    assert (shipped.observation_space, shipped.action_space) == (NESTED.observation, NESTED.action)
    for ours, theirs in zip(greedy(shipped, observations), expected, strict=True):
        assert ours[7].pop("level") == pytest.approx(theirs[7].pop("level"), abs=1e-4)
        np.testing.assert_equal(ours, theirs)


def test_the_best_evaluated_version_is_kept_though_training_has_moved_on(serve_here, join, folder):
    server = serve_here("train.lr=0.01", "evaluation.episodes=2")
    client, evaluations = join(server, FAR_OFF), []
    for _ in range(3):
        version = client.status().version
        play_until(client, lambda: client.status().version > version)  # noqa: B023
        evaluations.append([client.episode(explore=False) for _ in range(3)])
    play_until(client, lambda: client.status().version > version + 3)

    def finish(episode, total):
        action = episode.act(PROBE)
        episode.reward(total)
        episode.end()
        return action

    def best():
        return (server.policy()["best"] or {}).get("return_mean")

    first, second, third = evaluations
    finish(third[0], 1000)
    good, _ = (finish(episode, 5) for episode in first[:2])
    lucky, _ = (finish(episode, 7) for episode in second[:2])
    eventually(lambda: best() == 7)
    assert greedy(ExportedPolicy(folder.policy("default").best))[0] == pytest.approx(lucky, abs=1e-5)
    finish(second[2], -14)
    eventually(lambda: best() == 5)
    assert greedy(ExportedPolicy(folder.policy("default").best))[0] == pytest.approx(good, abs=1e-5)
    assert np.abs(good - lucky).max() > 1e-3

    server.stop()
    server = serve_here()
    client = join(server, FAR_OFF)
    finish(client.episode(explore=False), 6)
    eventually(lambda: best() == 6)
    finish(client.episode(explore=False), 0)
    eventually(lambda: best() == 5)
    server.stop()
    assert policy_file.read(folder.policy("default").best).manifest.evaluation_return == 5


def test_a_restart_and_start_from_both_take_up_weights_and_normalisers(serve, serve_here, join, folder):
    server = serve_here("stop.steps=300", "train.lr=0.01")
    client, rng = join(server, FAR_OFF), np.random.default_rng(0)
    while client.wait_for_learner(60):  # Larger actions pay, so the policy leaves its start.
        episode = client.episode()
        episode.reward(episode.act(rng.normal(1000, 500, 3).clip(0, 2000)).sum())
        episode.end()
    (expected,), steps = greedy(client), server.policy()["steps_trained"]
    server.stop()
    assert np.abs(expected).max() > 0.01

    again = serve_here("stop.steps=300")
    assert greedy(join(again, spaces=None))[0].tolist() == expected.tolist()
    assert (again.policy()["steps_trained"], again.policy()["state"][:8]) == (steps, "finished")
    with pytest.raises(RefusedError, match=r"observation_space\.shape"):
        join(again, CONTINUOUS)

    for source in (folder.path, folder.policy("default").latest):
        heir = serve(f"start_from={source}", "train.lr=0", "train.batch_size=10")
        client = join(heir, FAR_OFF)
        assert (greedy(client)[0].tolist(), heir.policy()["steps_trained"]) == (expected.tolist(), 0)
        episode = client.episode()
        for _ in range(11):
            episode.act([0, 0, 0])
        eventually(lambda: client.status().version == 1)  # noqa: B023
        assert greedy(client)[0] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(RefusedError, match=r"observation_space\.shape is \[2, 3\] in this game"):
        join(heir, CONTINUOUS, policy="other")


def test_an_actor_with_no_checkpoint_that_does_not_fit_or_is_damaged_stops_the_start_and_is_left_alone(
    serve_here, join, folder
):
    server = serve_here()
    join(server)
    server.stop()
    stored = folder.policy("default").latest
    whole = stored.read_bytes()
    shutil.rmtree(folder.policy("default").checkpoints)
    with pytest.raises(Error, match=r"first\.bias is \(16,\) there, but \(8,\) here"):
        serve_here("model.hidden=8")
    assert stored.read_bytes() == whole
    for damaged in (whole[:-20], b"", whole.replace(b'"format": 1', b'"format": 2')):
        stored.write_bytes(damaged)
        with pytest.raises(InputError, match=r"cannot read the policy .*latest\.onnx"):
            serve_here()
        with pytest.raises(InputError, match="cannot play from"):
            ExportedPolicy(stored)
        assert stored.read_bytes() == damaged


def demonstrate(client, episodes):
    for answer in np.arange(episodes) % 3:
        episode = client.episode(explore=bool(answer))
        episode.record(np.eye(3)[answer] + 5, answer)
        episode.reward(1)
        episode.end()


def score(client, game, episodes=60):
    played = [client.episode(training=False) for _ in range(episodes)]
    for seed, episode in enumerate(played):
        game(episode, np.random.default_rng(seed))
    return np.mean([episode.total_reward for episode in played])


def test_recorded_play_is_stored_teaches_at_once_and_teaches_a_later_run_again(serve_here, join, folder):
    game, server = puzzles.guessing(), serve_here("model.hidden=64,64")
    teacher = join(server, game.spaces)
    demonstrate(teacher, 900)
    teacher.close(60)
    assert (teacher.status().demonstrations_stored, teacher.status().steps_sent) == (900, 0)
    pupil = join(server, game.spaces)
    eventually(lambda: score(pupil, game) > 0.95)
    policy = server.policy()
    assert (policy["demonstration_steps"], policy["demonstration_return_mean"]) == (900, 1)
    assert (policy["steps_received"], policy["episodes"]) == (0, 0)

    server.stop()
    folder.policy("default").latest.unlink()
    shutil.rmtree(folder.policy("default").checkpoints)
    server = serve_here("model.hidden=32,32,32")
    with pytest.raises(RefusedError, match="recorded with other spaces"):
        join(server, Spaces(game.spaces.observation, Discrete(4)))
    pupil = join(server, game.spaces)
    eventually(lambda: score(pupil, game) > 0.95)


def test_the_extra_loss_fades_and_a_new_demonstration_brings_it_back(serve, join, trained_on):
    server = serve("imitation.fade_steps=600", "imitation.epochs=0")
    client, weights = join(server, puzzles.guessing().spaces), []

    def weight():
        weights.append(server.policy()["last_update"].get("imitation_weight"))
        return weights[-1]

    for _ in range(2):
        demonstrate(client, 5)
        play_until(client, weight)
        play_until(client, lambda: not weight())
    assert 0.1 < max(filter(None, weights)) <= 0.2
    assert len(set(weights)) >= 4
    assert all((fragment.log_probs < 0).all() for fragment in trained_on)


def test_a_few_played_steps_do_not_hold_up_the_warm_start(serve, join):
    server = serve()
    client = join(server, puzzles.guessing().spaces)
    play(client, 10)
    eventually(lambda: server.policy()["steps_queued"] == 10)
    demonstrate(client, 50)
    eventually(lambda: client.status().version)
    assert server.policy()["steps_trained"] == 0


def test_to_a_policy_started_afresh_all_demonstrations_are_new(tmp_path):
    Demonstrations(tmp_path / "shown", FAR_OFF).add(b"client", 1, 1, b"", trained_steps=900)
    assert [
        Demonstrations(tmp_path / "shown", FAR_OFF, steps).trained_steps_at_newest for steps in (999, 0, 500)
    ] == [
        900,
        0,
        0,
    ]


def test_a_person_may_take_over_in_mid_episode(serve, join, trained_on):
    server = serve("train.batch_size=4", "imitation.epochs=0")
    episode = (client := join(server)).episode()
    for step in range(7):
        episode.record([step] * 4, 2, mask=[0, 1, 1]) if step in (2, 3, 6) else episode.act([step] * 4)
        episode.reward(step)
    with pytest.raises(InputError, match="forbidden by the mask"):
        episode.record([0] * 4, 0, mask=[0, 1, 1])
    with pytest.raises(InputError, match=r"action is 3, but its space is Discrete\(3\)"):
        episode.record([0] * 4, 3)
    client.close(60)
    eventually(lambda: server.policy()["version"] == 1)
    assert [(f.rewards.tolist(), f.terminated) for f in trained_on] == [([0, 1], False), ([4, 5], False)]
    assert server.policy()["demonstration_steps"] == 3


def test_demonstrations_that_cannot_be_stored_are_not_acknowledged_and_come_again(serve, join, monkeypatch):
    def full(*_):
        raise sqlite3.OperationalError("database or disk is full")

    server = serve()
    client = join(server, puzzles.guessing().spaces)
    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", full)
        demonstrate(client, 5)
        eventually(lambda: "cannot write to its disk" in (client.status().error or ""))
        assert (client.status().demonstrations_stored, client.status().demonstrations_queued) == (0, 5)
    eventually(lambda: client.status().demonstrations_stored == server.policy()["demonstration_steps"] == 5)


def test_a_full_store_is_reported_at_both_ends_while_the_same_game_trains_on(serve, join, caplog):
    server = serve("imitation.max_size=1kB")
    client = join(server, puzzles.guessing().spaces)
    demonstrate(client, 5)
    eventually(lambda: "imitation.max_size" in (client.status().error or ""))
    trains_further(client)
    assert (client.status().connected, client.status().demonstrations_queued) == (True, 5)
    assert "imitation.max_size" in server.policy()["error"]
    assert caplog.text.count("has not stored recorded steps") == 1


def test_training_goes_on_past_a_damaged_demonstration_and_says_so(serve_here, join, folder):
    server = serve_here("imitation.epochs=0")
    client = join(server, puzzles.guessing().spaces)
    demonstrate(client, 5)
    eventually(lambda: client.status().demonstrations_stored == 5)
    with contextlib.closing(sqlite3.connect(folder.policy("default").demonstrations)) as database, database:
        database.execute("UPDATE uploads SET data = x'00'")
    trains_further(client)
    eventually(lambda: "damaged row" in (server.policy()["error"] or ""))
    assert server.policy()["demonstration_steps_damaged"] == 5
