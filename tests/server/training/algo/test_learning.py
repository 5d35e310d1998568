"""Games with a known answer, each of which only one ability solves."""

import pytest
import torch

from tests.support import models, puzzles
from tests.support.learners import Loop
from tests.support.waiting import bounded_by_steps

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
pytestmark = [
    bounded_by_steps,
    pytest.mark.parametrize("algo", ["algo=ppo", "algo=appo"]),
    pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)]),
]
QUICK = (
    "model.hidden=32,32",
    "train.lr=0.003",
    "train.value_lr=0.003",
    "train.epochs=4",
    "train.minibatch_size=64",
)


@pytest.fixture
def trained(algo, device):
    def trained(game, updates, *assignments, **options):
        loop = Loop(game.spaces, algo, *QUICK, *assignments, device=device, **options)
        assert loop.trainer.policy.device.startswith(device)
        loop.learn(game, updates)
        return loop

    return trained


@pytest.mark.parametrize(("reward", "scale"), [(1, 1), (300_000, 1000)])
def test_rewards_and_observations_may_have_any_scale(trained, reward, scale):
    game = puzzles.guessing(reward, scale)
    assert trained(game, 12).score(game, explore=True) > 0.9 * reward


@pytest.mark.parametrize(
    ("memory", "low", "high"), [("lstm", 0.95, 1), ("attention", 0.95, 1), ("none", 0, 0.65)]
)
def test_only_a_memory_recalls_the_cue(trained, memory, low, high):
    loop = trained(
        puzzles.recall, 10, f"model.memory={memory}", "model.memory_size=16", "model.memory_steps=8"
    )
    assert low <= loop.score(puzzles.recall) <= high


@pytest.mark.parametrize("channels_last", [True, False])
def test_a_spot_is_found_in_a_picture(trained, channels_last):
    game = puzzles.spotting((11, 14), channels_last)
    assert trained(game, 8, "train.lr=0.001").score(game) > 0.9


def test_masks_hold_in_every_branch_and_the_best_legal_choice_is_learned(trained):
    assert trained(puzzles.highest_legal, 8).score(puzzles.highest_legal) > 0.95


@pytest.mark.parametrize(("truncated", "best"), [(True, 2), (False, 3)])
def test_a_time_limit_is_bootstrapped_and_an_end_is_not(trained, truncated, best):
    game = puzzles.cashing_out(truncated)
    assert trained(game, 20, "train.gamma=0.9").score(game, 1) == best


def test_every_key_of_a_dict_action_keeps_its_meaning(trained):
    assert trained(puzzles.mixed, 22).score(puzzles.mixed) > 0.9


@pytest.mark.long
def test_a_custom_model_learns_and_gets_small_deltas(trained):
    loop = trained(puzzles.mixed, 40, "train.lr=0.001", factory=models.Elaborate)
    assert loop.score(puzzles.mixed) > 0.9
    assert sum(loop.sizes) / 40 < 4 * loop.trainer.policy.parameters / 100
