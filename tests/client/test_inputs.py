import re

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rl_client import InputError, inputs
from rl_shared.spaces import Spaces
from tests.support.games import CONTINUOUS, DISCRETE

CLEAN = np.array([1, 2, 3, 4], np.float32)
BYTES = Spaces(Box(0, 255, (2,), np.uint8), Discrete(2))


@pytest.mark.parametrize(
    "value", [CLEAN, [1, 2, 3, 4], (1.0, 2, 3, 4), CLEAN.astype(np.float64), CLEAN.astype(">f4")]
)
def test_an_observation_in_any_form_becomes_a_clean_copy(value):
    seen = inputs.Inputs(DISCRETE).observation(value)
    assert seen.tobytes() == CLEAN.tobytes()
    assert not np.shares_memory(seen, CLEAN)


def test_a_scalar_fills_a_box_of_one():
    assert inputs.Inputs(Spaces(Box(0, 1, (1,)), Discrete(2))).observation(0.5).tolist() == [0.5]


@pytest.mark.parametrize(
    ("spaces", "value", "complaint"),
    [
        (DISCRETE, [0, 0, np.nan, 0], "observation[2] is nan"),
        (DISCRETE, [0, 1e300, 0, 0], "observation[1] is 1e+300"),
        (DISCRETE, [0, 0, 0], "observation has shape (3,), but its space has (4,)"),
        (DISCRETE, None, "observation must hold numbers, but is None"),
        (DISCRETE, (CLEAN, {}), "observation is not an array of numbers"),
        (CONTINUOUS, [[0, 0, 0], [0, np.inf, 0]], "observation[1][1] is inf"),
        (BYTES, [0, 256], "observation[1] is 256, which does not fit its space's dtype, uint8"),
        (BYTES, [0.5, 1], "observation[0] is 0.5, which does not fit"),
    ],
)
def test_a_bad_observation_is_named(spaces, value, complaint):
    with pytest.raises(InputError, match=re.escape(complaint)):
        inputs.Inputs(spaces).observation(value)


def test_a_value_out_of_bounds_warns_once_and_is_kept(caplog):
    checks = inputs.Inputs(DISCRETE)
    assert [checks.observation([0, 11, 0, 0])[1] for _ in range(3)] == [11, 11, 11]
    (warning,) = caplog.messages
    assert "observation[1] is 11.0, outside the bounds" in warning


@pytest.mark.parametrize(
    ("spaces", "mask", "complaint"),
    [
        (DISCRETE, [0, 0, 0], "all zeros"),
        (DISCRETE, [1, 0], "one entry for each action"),
        (DISCRETE, [0, 1, 2], "mask[2] is 2"),
        (CONTINUOUS, [1, 1], "needs a Discrete"),
    ],
)
def test_a_bad_mask_is_named(spaces, mask, complaint):
    with pytest.raises(InputError, match=re.escape(complaint)):
        inputs.Inputs(spaces).mask(mask)


@pytest.mark.parametrize("value", [1, 1.0, True, np.float32(1), np.array([1.0]), np.int8(1)])
def test_a_reward_may_be_any_one_number(value):
    assert repr(inputs.reward(value)) == "1.0"


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e300, None, "1", [1, 2]])
def test_a_bad_reward_is_refused(value):
    with pytest.raises(InputError, match="reward"):
        inputs.reward(value)
