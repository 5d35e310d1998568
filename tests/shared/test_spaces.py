import msgpack
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, Text

from rl_shared.errors import InputError, ProtocolError
from rl_shared.spaces import Spaces, build, describe, difference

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
    ],
    ids=str,
)
def test_a_space_survives_the_wire_in_few_bytes(space):
    data = msgpack.packb(describe(space))
    rebuilt = build(msgpack.unpackb(data) | {"from_the_future": 1})
    assert rebuilt == space
    assert difference("space", rebuilt, space) is None
    assert len(data) < 120


@pytest.mark.parametrize(
    ("client", "server", "expected"),
    [
        (Discrete(2), Discrete(3), "s.n is 2 on this client, but 3 on the server"),
        (Discrete(2), Box(0, 1), "s.kind is discrete on this client, but box on the server"),
        (Box(0, 1, (2,)), Box(0, 1, (3,)), "s.shape is [2] on this client, but [3] on the server"),
        (Box(0, 1, dtype=np.uint8), Box(0, 1), "s.dtype is uint8 on this client, but float32 on the server"),
        (
            Box(0, np.float32([1, 4.8])),
            Box(0, 1, (2,)),
            "s.high[1] is 4.8 on this client, but 1.0 on the server",
        ),
    ],
)
def test_a_difference_names_its_field(client, server, expected):
    assert difference("s", client, server) == expected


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
    ],
)
def test_a_bad_description_is_refused(description):
    with pytest.raises(ProtocolError):
        build(description)


def test_an_unsupported_space_is_refused_by_name():
    with pytest.raises(InputError, match="action_space is a Text"):
        Spaces.of(Box(0, 1), Text(3))
