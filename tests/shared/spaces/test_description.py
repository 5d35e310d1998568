import json

import msgpack
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple
from hypothesis import given

from rl_shared.errors import InputError, ProtocolError
from rl_shared.spaces.description import build, describe, difference
from rl_shared.spaces.layout import Spaces
from tests.support.games import EVERYTHING
from tests.support.spaces import any_space, discrete

BOX = describe(Box(0, 1, (2,)))


@pytest.mark.parametrize(
    "space",
    [
        Discrete(5, start=-2),
        Box(-np.inf, np.inf, (3,)),
        Box(np.array([-4.8, -np.inf], np.float32), np.array([4.8, 0.1], np.float32)),
        Box(0, 255, (84, 84, 3), np.uint8),
        Box(-(2**62) - 1, 2**62 + 1, (2,), np.int64),
        Box(0, 1, (), np.float64),
        Box(0, 1, (2,), np.bool_),
        discrete(3, dtype=np.uint8),
        MultiDiscrete([9] * 283, np.int8, start=[1] * 283),
        MultiBinary((2, 3)),
        MultiBinary(9),
    ],
    ids=str,
)
def test_a_space_survives_the_wire_in_few_bytes(space):
    data = msgpack.packb(describe(space))
    rebuilt = build(msgpack.unpackb(data) | {"from_the_future": 1})
    assert rebuilt == space
    assert difference("space", rebuilt, space) is None
    assert len(data) < 120


@pytest.mark.filterwarnings("ignore:.*Casting input")
@given(any_space)
def test_any_space_survives_strict_json(space):
    rebuilt = build(json.loads(json.dumps(describe(space), allow_nan=False)))
    assert describe(rebuilt) == describe(space)
    # This avoids ==, because Gymnasium treats MultiBinary(3) and MultiBinary([3]) as unequal.
    space.seed(0)
    assert all(space.sample() in rebuilt for _ in range(5))


def test_the_order_of_a_dicts_keys_does_not_change_its_description():
    assert describe(Dict(list(EVERYTHING.spaces.items())[::-1])) == describe(EVERYTHING)


@pytest.mark.parametrize(
    ("client", "server", "expected"),
    [
        (Discrete(2), Discrete(3), "s.n 2 3"),
        (Discrete(2), Box(0, 1), "s.kind discrete box"),
        (Box(0, 1, (2,)), Box(0, 1, (3,)), "s.shape [2] [3]"),
        (Box(0, 1, dtype=np.uint8), Box(0, 1), "s.dtype uint8 float32"),
        (Box(0, np.float32([1, 4.8])), Box(0, 1, (2,)), "s.high[1] 4.8 1.0"),
        (Dict(a=Discrete(2)), Dict(b=Discrete(2)), "s.keys ['a'] ['b']"),
        (Tuple([Discrete(2)]), Tuple([]), "the length of s 1 0"),
        (
            Dict(a=Tuple([MultiDiscrete([2, 3])])),
            Dict(a=Tuple([MultiDiscrete([2, 4])])),
            "s['a'][0].nvec[1] 3 4",
        ),
    ],
)
def test_a_difference_names_its_field(client, server, expected):
    assert " ".join(map(str, difference("s", client, server))) == expected


@pytest.mark.parametrize(
    "description",
    [
        {},
        {"kind": "discrete", "n": 0, "start": 0},
        {"kind": "discrete", "n": 2**64 - 1, "start": 0},
        BOX | {"dtype": "object"},
        BOX | {"shape": [1 << 20, 1 << 20]},
        BOX | {"shape": [-2]},
        BOX | {"low": [0, 0, 0]},
        BOX | {"low": [{}]},
        BOX | {"low": [2.0]},
        BOX | {"low": [float("nan")]},
        {"kind": "tuple", "spaces": [BOX | {"shape": [5_000_000]}] * 2},
        {"kind": "tuple", "spaces": [BOX] * 5000},
        {"kind": "tuple", "spaces": [7]},
        {"kind": "dict", "keys": ["a", "a"], "spaces": [BOX, BOX]},
        {"kind": "dict", "keys": [[]], "spaces": [BOX]},
        {"kind": "multi_discrete", "shape": [2], "dtype": "int64", "nvec": [0], "start": [0]},
        {"kind": "multi_binary", "shape": [0]},
    ],
)
def test_a_bad_description_is_refused(description):
    with pytest.raises(ProtocolError):
        build(description)


@pytest.mark.parametrize(
    ("observation", "action", "message"),
    [
        (Box(0, 1), Text(3), "action_space is a Text"),
        (
            Dict(a=Tuple([Box(0, 1), Sequence(Box(0, 1))])),
            Box(0, 1),
            "observation_space['a'][1] is a Sequence",
        ),
        (Dict({(1, 2): Box(0, 1)}), Box(0, 1), "keys must be text or integers"),
        (Dict(), Box(0, 1), "an observation's bytes come to 0"),
        (Box(0, 1, (1500, 1500)), Box(0, 1), "an observation's bytes come to 9,000,000"),
        (Dict(word=Discrete(2**24 + 1)), Box(0, 1), "the choices of observation['word'] come to 16,777,217"),
        (Box(0, 1), Discrete(2**40), "outputs for action_space"),
        (
            Dict(action_mask=MultiBinary(3)),
            Discrete(4),
            "has 3 entries, but needs one entry for each choice, 4 in all",
        ),
    ],
)
def test_an_unsupported_space_is_refused_by_name(observation, action, message):
    with pytest.raises(InputError) as error:
        Spaces(observation, action)
    assert message in str(error.value)
