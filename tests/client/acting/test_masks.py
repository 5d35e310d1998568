import re

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rl_client import InputError
from rl_client.acting.context import EpisodeContext, make_rng
from rl_client.acting.masks import Masks
from rl_shared.spaces.layout import Spaces

BRANCHES = MultiDiscrete([2, 3])
MIXED = Dict([("move", BRANCHES), ("keys", MultiBinary(1)), ("aim", Box(0, 1)), ("fire", Discrete(2))])


def legal(action, mask):
    return "".join(map(str, Masks(Spaces(Box(0, 1), action)).legal(0, mask).astype(int)))


@pytest.mark.parametrize(
    ("action", "mask", "expected"),
    [
        (Discrete(3), [True, False, 1.0], "101"),
        (Discrete(4), [[1, 0], [1, 1]], "1011"),
        (BRANCHES, [0, 1, 1, 0, 1], "01101"),
        (BRANCHES, (np.int8([0, 1]), [1, 0, 1]), "01101"),
        (BRANCHES, [None, [1, 0, 1]], "11101"),
        (MultiDiscrete([2, 2]), np.eye(2), "1001"),
        (MultiDiscrete([[2], [1]]), (([0, 1],), ([1],)), "011"),
        (Tuple([Box(0, 1), Discrete(2)]), (None, [0, 1]), "01"),
        (MIXED, {"move": [[0, 1], [1, 0, 1]]}, "111101101"),
        (MIXED, {"fire": [1, 0], "aim": None}, "101111111"),
        (MIXED, [1, 0, 0, 1, 1, 0, 1], "101101101"),
        (MIXED, [1, 0, 0, 0, 1, 1, 0, 1], "101001101"),
        (MIXED, [1, 0, 0, 1, 0, 1, 1, 0, 1], "100101101"),
        (MIXED, {"keys": [False]}, "111011111"),
        (MultiBinary(3), [[1, 0], [0, 1], [1, 1]], "100111"),
        (MultiBinary(3), [True, False, False, True, True, True], "100111"),
        (MultiBinary(3), [0, 1, 0], "101110"),
        (MultiBinary((2, 2)), np.eye(2), "11101011"),
        (MultiBinary(3), np.int8([0, 1, 2]), "100111"),
        (BRANCHES, [0, 1, 0, 0, 0], "01100"),
        (MIXED, {"move": [0, 0, 0, 1, 1]}, "111110011"),
    ],
)
def test_a_mask_may_be_flat_or_nested_like_the_action(action, mask, expected):
    assert legal(action, mask) == expected


def test_a_mask_means_the_same_whatever_came_before_it():
    masks = Masks(Spaces(Box(0, 1), MultiBinary(2)))
    masks.legal(0, np.int8([2, 0]))
    assert masks.legal(0, np.int8([1, 0])).tolist() == [True, True, True, False]


def test_an_entry_that_fits_no_mask_of_bits_is_reported_and_stays_an_observation(caplog):
    context = EpisodeContext(Spaces(Dict(action_mask=MultiBinary(5)), MultiBinary(2)), make_rng(0))
    assert context.masks.legal({"action_mask": [0] * 5}, None) is None
    assert "is not used as a mask: it has 5 entries" in caplog.text


def test_a_choice_must_be_legal_in_both_the_observations_mask_and_the_argument():
    masks, observation = (
        Masks(Spaces(Dict(action_mask=MultiBinary(3)), Discrete(3))),
        {"action_mask": [0, 1, 1]},
    )
    assert masks.legal(observation, None).tolist() == [False, True, True]
    assert masks.legal(observation, [1, 1, 0]).tolist() == [False, True, False]
    with pytest.raises(InputError, match=re.escape("observation['action_mask'] is all zeros")):
        masks.legal({"action_mask": [0, 0, 0]}, None)


@pytest.mark.parametrize(
    ("action", "mask", "message"),
    [
        (Discrete(3), [0, 0, 0], "mask is all zeros, but one choice must be legal"),
        (Discrete(3), [1, 0], "one entry for each choice"),
        (Discrete(3), [0, 1, 2], "mask[2] is 2"),
        (Box(0, 1), [1, 1], "needs a Discrete"),
        (BRANCHES, [0, 0, 0, 0, 0], "mask is all zeros"),
        (BRANCHES, [[1, 1]], "mask has 1 parts"),
        (BRANCHES, [[1, 1], [1, 1]], "mask[1] has shape (2,)"),
        (MultiBinary(2), [[0, 0], [0, 0]], "mask is all zeros"),
        (MultiBinary(2), [1, 1, 1], "4 in all, which is two for each bit"),
        (MultiBinary(2), [1, 3], "mask[1] is 3"),
        (MIXED, [2, 1, 1, 1, 1, 1, 1, 1], "mask[0] is 2"),
        (MIXED, {"jump": [1]}, "mask has the key 'jump'"),
    ],
)
def test_the_error_for_a_bad_mask_names_the_cause(action, mask, message):
    with pytest.raises(InputError, match=re.escape(message)):
        legal(action, mask)
