import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rl_client.distributions import Categorical, Gaussian


def test_choices_come_as_often_as_their_log_probabilities_say():
    rng, categorical = np.random.default_rng(0), Categorical(Discrete(4, start=-1))
    logits, mask = np.log(np.float32([1, 2, 50, 5])), np.array([1, 1, 0, 1], bool)
    draws = [categorical.choose(logits, mask, rng) for _ in range(8000)]
    expected = np.array([1, 2, 0, 5]) / 8
    assert np.bincount([index for index, _ in draws]) / 8000 == pytest.approx(expected, abs=0.02)
    assert all(np.exp(log_prob) == pytest.approx(expected[index], rel=1e-5) for index, log_prob in draws)
    assert {categorical.to_action(index) for index, _ in draws} == {-1, 0, 2}
    assert categorical.choose(logits, mask, None)[0] == 3


@pytest.mark.parametrize(
    "space",
    [
        Box(100, 300, (2, 2)),
        Box(-np.inf, np.inf, (2,)),
        Box(0, np.inf, (1,), np.float64),
        Box(-0.1, 0.1, ()),
        Box(0, 9, (3,), np.int8),
    ],
    ids=str,
)
def test_a_box_action_is_always_a_member_of_its_space(space):
    rng, gaussian = np.random.default_rng(0), Gaussian(space)
    actions = [gaussian.to_action(gaussian.choose(gaussian.uninformed, None, rng)[0]) for _ in range(200)]
    assert all(action in space for action in actions)
    assert len(np.unique(actions)) >= 10


def test_samples_of_minus_one_and_one_are_the_bounds():
    assert Gaussian(Box(100, 300, (4,))).to_action(np.float32([-1, 0, 1, 7])).tolist() == [100, 200, 300, 300]
