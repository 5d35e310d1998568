import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from hypothesis import given

from rl_client.acting.distributions import Distribution
from rl_client.acting.inputs import Inputs
from rl_shared.spaces.layout import Spaces
from tests.support.games import EVERYTHING
from tests.support.spaces import any_space


def distribution_over(space):
    return Distribution(Spaces(Box(0, 1), space))


def random_actions(space, count):
    rng, distribution = np.random.default_rng(0), distribution_over(space)
    return [
        distribution.to_action(distribution.choose(distribution.default_outputs, None, rng)[0])
        for _ in range(count)
    ]


def test_sampled_frequencies_match_the_log_probabilities():
    rng, distribution = np.random.default_rng(0), distribution_over(MultiDiscrete([4, 2], start=[-1, 0]))
    logits, mask = np.log(np.float32([1, 2, 50, 5, 1, 3])), np.array([1, 1, 0, 1, 1, 1], bool)
    expected, counts = np.outer([1, 2, 0, 5], [1, 3]) / 32, np.zeros((4, 2))
    for _ in range(8000):
        sample, log_prob = distribution.choose(logits, mask, rng)
        place = tuple(distribution.to_action(sample) - [-1, 0])
        counts[place] += 1
        assert abs(np.exp(log_prob) - expected[place]) < 1e-6
    assert counts / 8000 == pytest.approx(expected, abs=0.02)
    assert distribution.choose(logits, mask, None)[0].tolist() == [3, 1]


@given(any_space)
def test_an_action_is_a_member_of_its_space_and_can_be_recorded_as_it_is(space):
    distribution, inputs = distribution_over(space), Inputs(Spaces(Box(0, 1), space))
    for action in random_actions(space, 5):
        assert action in space
        again = distribution.to_action(distribution.to_sample(inputs.action(action), None))
        assert np.concatenate(inputs.action(again)) == pytest.approx(
            np.concatenate(inputs.action(action)), abs=1e-6
        )


def test_every_value_is_reachable_and_keys_come_in_the_games_own_order():
    actions = random_actions(EVERYTHING, 300)
    assert list(actions[0]) == list(EVERYTHING.spaces)
    assert {action["z"] for action in actions} == {-2, -1, 0, 1, 2}
    assert {int(action["a"][0]) for action in actions} == set(range(10))
    assert {bool(action["switch"][0]) for action in actions} == {False, True}
    assert type(random_actions(Discrete(2), 1)[0]) is int


@pytest.mark.parametrize(
    "space",
    [
        Box(100, 300, (2, 2)),
        Box(10, np.inf, (1,), np.float64),
        Box(-np.inf, -5, (1,)),
        Box(-0.1, 0.1, ()),
        Box(0, 9, (3,), np.int8),
    ],
    ids=str,
)
def test_a_box_action_explores_within_its_bounds(space):
    actions = random_actions(space, 200)
    assert all(action in space for action in actions)
    assert len(np.unique(actions)) >= 10


def test_samples_of_minus_one_and_one_are_the_bounds():
    assert distribution_over(Box(100, 300, (4,))).to_action(np.float32([-1, 0, 1, 7])).tolist() == [
        100,
        200,
        300,
        300,
    ]
