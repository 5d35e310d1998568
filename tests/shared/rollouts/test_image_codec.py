import contextlib

import numpy as np
import pytest
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st

from rl_shared.errors import ProtocolError
from rl_shared.packing import PlaneReader, to_planes
from rl_shared.rollouts import image_codec
from rl_shared.spaces.layout import Leaf

FRAME = 16 * 16


def stacked(steps=20, axis=0, new=1, newest_first=False):
    """Returns stacks of four random frames. Only the frames that repeat between stacks are compressible."""
    frames = np.random.default_rng(0).integers(256, size=(new * (steps + 3), 16, 16), dtype=np.uint8)
    stacks = np.stack([frames[new * step : new * (step + 4)] for step in range(steps)])
    return np.moveaxis(stacks[:, ::-1] if newest_first else stacks, 1, axis + 1 if axis >= 0 else axis)


def sent_bytes(observations, low=0, high=255):
    leaf = Leaf(Box(low, high, observations.shape[1:], observations.dtype), (), "observation")
    column = observations.reshape(len(observations), -1)
    reader = PlaneReader(data := to_planes(image_codec.pack(column, leaf)))
    assert image_codec.unpack(reader, len(column), leaf).tobytes() == column.tobytes()
    reader.finish()
    return len(data) - 3 - len(column)


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("new", [1, 3])
@pytest.mark.parametrize("newest_first", [False, True])
def test_each_frame_of_a_stack_is_sent_once(axis, new, newest_first):
    assert sent_bytes(stacked(20, axis, new, newest_first)) == 23 * new * FRAME


def test_a_stack_that_does_not_follow_the_last_is_sent_whole():
    assert sent_bytes(np.concatenate([stacked(), stacked()])) == 46 * FRAME
    assert sent_bytes(stacked()[::5]) == 16 * FRAME


@pytest.mark.parametrize(
    ("scale", "bounds"),
    [
        (lambda x: x.astype(np.float32) / 255, (0, 1)),
        (lambda x: x.astype(np.float32) * np.float32(1 / 255), (0, 1)),
        (lambda x: (x / 255).astype(np.float32), (-np.inf, np.inf)),
        (lambda x: x / 127.5 - 1, (-1, 1)),
        (lambda x: (x / 255).astype(np.float16), (0, 1)),
        (lambda x: x.astype(np.float32), (0, 1000)),
        (lambda x: (3 + x / 51).astype(np.float32), (3, 8)),
    ],
)
def test_floats_that_were_bytes_travel_as_bytes(scale, bounds):
    floats = scale(stacked())
    assert sent_bytes(floats, *bounds) == 23 * FRAME + 256 * floats.itemsize


@pytest.mark.parametrize("odd_one", [0.1234567, -0.0, np.nan, 1e30])
def test_one_float_that_was_not_a_byte_is_not_lost(odd_one):
    floats = stacked().astype(np.float32) / 255
    floats[-1, -1, 3, 3] = odd_one
    assert sent_bytes(floats, 0, 1) == 23 * FRAME * 4


@given(st.binary(min_size=6, max_size=6) | st.lists(st.integers(0, 4), min_size=6, max_size=6).map(bytes))
def test_any_header_is_read_or_refused(header):
    for shape in ((4, 16, 16), (1, 256), (256,)):
        leaf = Leaf(Box(0, 1, shape), (), "observation")
        with contextlib.suppress(ProtocolError):
            assert image_codec.unpack(PlaneReader(header + bytes(20_000)), 3, leaf).shape == (3, leaf.size)
