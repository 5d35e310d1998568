import ctypes
import re
from array import array
from collections import deque
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rl_client import InputError
from rl_client.acting import inputs
from rl_client.acting.invalid import InvalidValues
from rl_shared.spaces.layout import Spaces
from tests.support.games import CONTINUOUS, DISCRETE

CLEAN = np.array([1, 2, 3, 4], np.float32)
BYTES = Spaces(Box(0, 255, (2,), np.uint8), Discrete(2))
BOARD = Spaces(
    Dict(board=MultiDiscrete([9] * 4), more=Tuple([MultiBinary(2), Discrete(3, start=1)])), Discrete(2)
)
GOOD = {"board": [0] * 4, "more": ([0, 1], 1)}


class Tensor:
    """Like one of torch's with a gradient."""

    def __array__(self, *_, **__):
        raise RuntimeError("can't call numpy() on a tensor that requires grad")

    def detach(self):
        return SimpleNamespace(cpu=lambda: CLEAN)


class Broken:
    def __array__(self, *_, **__):
        raise OSError("the frame has been released")


@pytest.mark.parametrize(
    "value",
    [
        *(CLEAN, [1, 2, 3, 4], (1.0, 2, 3, 4), CLEAN.astype(np.float64), CLEAN.astype(">f4")),
        *(
            range(1, 5),
            deque([1, 2, 3, 4]),
            array("d", CLEAN),
            memoryview(CLEAN),
            (ctypes.c_int * 4)(1, 2, 3, 4),
        ),
        *([Decimal(1), Fraction(4, 2), 3, 4.0], CLEAN.astype(object), np.ma.masked_array(CLEAN), Tensor()),
    ],
    ids=type,
)
def test_an_observation_in_any_form_becomes_a_clean_copy(value):
    assert inputs.Inputs(DISCRETE).observation(value) == CLEAN.tobytes()


def test_a_nested_observation_may_be_plain_python_in_any_order():
    record = inputs.Inputs(BOARD).observation({"more": [[True, 0], 3.0], "board": [8, 0, 1, 2]})
    assert record == bytes([8, 0, 1, 2, 1, 0, 2])


def test_a_scalar_fills_a_box_of_one():
    assert inputs.Inputs(Spaces(Box(0, 1, (1,)), Discrete(2))).observation(0.5) == np.float32(0.5).tobytes()


@pytest.mark.parametrize(
    ("spaces", "value", "message"),
    [
        (DISCRETE, [0, 0, np.nan, 0], "observation[2] is nan"),
        (DISCRETE, [0, 1e300, 0, 0], "observation[1] is 1e+300"),
        (DISCRETE, [0, 0, 0], "observation has shape (3,), but its space has (4,)"),
        (DISCRETE, None, "observation must hold numbers, but is None"),
        (DISCRETE, Broken(), "observation is not an array of numbers: the frame has been released"),
        (DISCRETE, [0, 10**400, 0, 0], "observation is not an array of numbers"),
        (DISCRETE, iter(CLEAN), "observation must hold numbers"),
        (DISCRETE, [0, None, 0, 0], "observation must hold numbers"),
        (DISCRETE, (CLEAN, {}), "observation is not an array of numbers"),
        (CONTINUOUS, [[0, 0, 0], [0, np.inf, 0]], "observation[1][1] is inf"),
        (BYTES, [0, 256], "observation[1] is 256, which does not fit its space's dtype, uint8"),
        (BYTES, [0.5, 1], "observation[0] is 0.5, which does not fit"),
        (
            BOARD,
            GOOD | {"board": [0, 0, 0, 12]},
            "observation['board'][3] is 12, but its space is MultiDiscrete",
        ),
        (BOARD, GOOD | {"board": [0, 0.5, 0, np.nan]}, "observation['board'][1] is 0.5"),
        (BOARD, GOOD | {"more": ([0, 2], 1)}, "observation['more'][0][1] is 2"),
        (
            BOARD,
            GOOD | {"more": ([0, 1], 0)},
            "observation['more'][1] is 0, but its space is Discrete(3, start=1)",
        ),
        (BOARD, GOOD | {"more": ([0, 1],)}, "observation['more'] is 1 long, but its space is a Tuple of 2"),
        (BOARD, GOOD | {"extra": 1}, "observation has the key 'extra'"),
        (BOARD, {"board": [0] * 4}, "observation lacks the key 'more'"),
        (BOARD, (GOOD, {}), "observation is a tuple, but its space is a Dict"),
    ],
)
def test_the_error_for_a_bad_observation_names_the_element(spaces, value, message):
    with pytest.raises(InputError, match=re.escape(message)):
        inputs.Inputs(spaces).observation(value)


@pytest.mark.parametrize(
    ("dtype", "number"),
    [(dtype, number) for dtype in ("f2", "f4", "f8") for number in (np.nan, np.inf, -np.inf)]
    + [("f8", 1e39), (">f8", 1e39)],
)
def test_a_box_without_bounds_still_needs_finite_numbers(dtype, number):
    checks = inputs.Inputs(Spaces(Box(-np.inf, np.inf, (2,), dtype), Discrete(2)))
    with pytest.raises(InputError, match=r"observation\[1\] is .*, but must be a finite float32"):
        checks.observation(np.array([0, number], dtype))


@pytest.mark.parametrize(
    ("space", "value", "repaired"),
    [
        (MultiDiscrete([5] * 6), [-18, 9, 2.6, np.nan, np.inf, None], [0, 4, 3, 0, 4, 0]),
        (MultiDiscrete([3, 3], start=[10, -1]), [0, 2**70], [10, 1]),
        (MultiBinary(2), [-1, 2], [0, 1]),
        (Box(5, 9, (4,)), [np.nan, -np.inf, np.inf, 1e300], [5, 5, 9, 9]),
        (Box(-np.inf, np.inf, (3,)), [np.nan, -np.inf, np.inf], [0, 0, 0]),
        (Box(-3e38, 3e38, (1,)), [np.inf], [0]),
        (Box(0, 200, (4,), np.uint8), [-1, 256, 0.75, np.nan], [0, 200, 1, 0]),
        (Box(0, 2**63 - 1, (1,), np.int64), [1e30], [2**63 - 1]),
        (Box(-np.inf, np.inf, (1,), np.float16), [1e6], [65504]),
    ],
    ids=str,
)
def test_a_repair_gives_the_nearest_choice_or_a_harmless_number(space, value, repaired):
    spaces, invalid = Spaces(space, Discrete(2)), InvalidValues("repair")
    assert inputs.Inputs(spaces, invalid).observation(value) == inputs.Inputs(spaces).observation(repaired)
    assert invalid.count == len(value)


def test_a_wrong_shape_or_key_is_not_repaired():
    checks = inputs.Inputs(BOARD, InvalidValues("repair"))
    for value in GOOD | {"board": [0] * 3}, {"board": [0] * 4}:
        with pytest.raises(InputError):
            checks.observation(value)


@pytest.mark.parametrize("form", [list, np.float32])
def test_a_value_out_of_bounds_warns_once_and_is_kept(caplog, form):
    checks, value = inputs.Inputs(DISCRETE), form([0, 11, 0, 0])
    assert {checks.observation(value) for _ in range(3)} == {np.float32(value).tobytes()}
    (warning,) = caplog.messages
    assert "observation[1] is 11.0, outside the bounds" in warning


@pytest.mark.parametrize("value", [1, 1.0, True, np.float32(1), np.array([1.0]), np.int8(1)])
def test_a_reward_may_be_any_one_number(value):
    assert repr(inputs.number("reward", value)) == "1.0"


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e300, None, "1", [1, 2]])
def test_a_bad_reward_is_refused(value):
    with pytest.raises(InputError, match="reward"):
        inputs.number("reward", value)


@pytest.mark.parametrize("metrics", [{"score": np.nan}, {"": 1}, {3: 1}, {"a\nb": 1}, {"score": "high"}, [1]])
def test_bad_metrics_are_refused(metrics):
    with pytest.raises(InputError, match="metric"):
        inputs.metrics(metrics)
