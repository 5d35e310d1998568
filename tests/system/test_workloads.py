"""Three kinds of real bot, at their real sizes, trained through the network from their spaces alone."""

from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple

from rl_shared.spaces.layout import Spaces
from tests.support.games import play
from tests.support.waiting import bounded_by_steps, eventually

both = pytest.mark.parametrize("algo", ["algo=ppo", "algo=appo"])

_COUNTS = np.array_split([18] * 44 + [17] * 233, 43)
BOARD = Spaces(
    Tuple([*map(MultiDiscrete, _COUNTS), *[Discrete(17)] * 6, *[Box(0, 100, (12,))] * 7]),
    MultiDiscrete([8, 8, 5]),
)
FIGHT = Spaces(Box(0, 1, (240, 320, 1), np.float32), MultiDiscrete([2] * 9))
ENGINEERING = Spaces(Box(-1e4, 1e4, (6,), np.float64), Discrete(4))


def train_twice(server, client, play_a_batch):
    """The second update measures what the first one's delta left, on states that it was not fitted to."""
    for version in (1, 2):
        play_a_batch(seed=version)
        eventually(lambda v=version: server.policy()["error"] or client.status().version >= v, 240)
    policy = server.policy()
    assert (policy["error"], policy["steps_dropped"]) == (None, {})
    assert 0 < policy["last_update"]["replica_kl"] < 0.5 * policy["last_update"]["update_kl"]
    return policy


@both
def test_a_board_game_of_56_parts_with_masks_and_an_lstm(algo, serve, join):
    leaves = BOARD.observations.leaves
    assert (len(leaves), sum(len(x.counts) for x in leaves), sum(x.counts.sum() for x in leaves)) == (
        56,
        283,
        4855,
    )
    server = serve(algo, "model.hidden=1280,1280", "model.memory=lstm", "model.memory_size=512")
    client = join(server, BOARD, seed=0)
    joined_bytes = client.status().bytes_received

    def play_a_batch(seed):
        episode = client.episode()
        BOARD.observation.seed(seed)
        for step in range(128):
            mask = [None, np.arange(8) <= step % 8, [1, 0, 0, 0, 1]]
            action = episode.act(BOARD.observation.sample(), mask=mask)
            assert (action[1] <= step % 8, action[2] in (0, 4)) == (True, True)
            episode.reward(action[0])
        episode.end()

    policy = train_twice(server, client, play_a_batch)
    assert policy["parameters"] == pytest.approx(11.6e6, rel=0.01)
    assert joined_bytes < 20_000
    assert policy["update_bytes"] < policy["weights_bytes"] / 300


@both
@pytest.mark.parametrize("memory", ["attention", "lstm"])
def test_a_fighting_game_seen_as_a_large_picture(algo, memory, serve, join):
    server = serve(algo, "model.hidden=256,256", f"model.memory={memory}", "train.batch_size=40")
    client = join(server, FIGHT)
    train_twice(server, client, partial(play, client, 40, wait=True, episode_steps=20))


@both
@bounded_by_steps
@pytest.mark.long
def test_an_engineering_program_with_a_custom_model_and_tiny_batches(algo, serve, join):
    tiny = "train.batch_size=8", "train.minibatch_size=2", "train.value_lr=0.003", "train.epochs=4"
    server = serve(algo, "model.custom=tests.support.models:three_by_64", *tiny)
    client, rng = join(server, ENGINEERING), np.random.default_rng(0)

    def run(episode):
        readings = rng.uniform(-1e4, 1e4, 6)
        episode.reward(1e5 * (episode.act(list(readings)) == 2 * (readings[0] > 0)))
        episode.end()
        return episode.total_reward

    while client.status().version < 120:
        assert client.wait_for_learner(60)
        run(client.episode())
    assert np.mean([run(client.episode(explore=False)) for _ in range(100)]) > 7e4
    assert (server.policy()["error"], server.policy()["last_update"]["value_lr"]) == (None, 0.003)


@both
def test_a_huge_batch_gathers_through_a_bounded_outbox(algo, serve, join):
    server = serve(
        algo, "train.batch_size=32768", "train.epochs=1", "train.minibatch_size=4096", "train.lr=0.01"
    )
    client = join(server)
    play_a_batch = partial(play, client, 32_768, wait=True, episode_steps=512)
    assert train_twice(server, client, play_a_batch)["steps_trained"] == 2 * 32_768
