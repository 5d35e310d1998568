import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from rl_client import InputError, Shrink

PICTURE = Box(0, 255, (21, 40, 3), np.uint8)


@pytest.mark.parametrize(
    ("shape", "smaller"),
    [
        ((41, 64), (20, 32)),
        ((3, 20, 30), (3, 10, 15)),
        ((20, 30, 1), (10, 15, 1)),
        ((4, 20, 30, 3), (4, 10, 15, 3)),
    ],
)
def test_only_the_height_and_width_shrink(shape, smaller):
    shrink = Shrink(space := Box(-1, 1, shape), downscale=2, bits=4)
    assert shrink.space == Box(0, 15, smaller, np.uint8)
    assert shrink(space.sample()) in shrink.space


def test_a_pixel_is_the_mean_of_its_block_and_the_rest_passes_through():
    shrink = Shrink(Tuple([Dict(screen=PICTURE, lives=Discrete(3)), Box(0, 9, (2,))]), downscale=2, bits=2)
    screen = np.zeros(PICTURE.shape, np.uint8)
    screen[:2, :2, 0], screen[2, 2, 1] = 255, 255
    shrunk, vector = shrink([{"screen": screen.tolist(), "lives": 2}, [4, 5]])
    assert (shrunk["lives"], vector) == (2, [4, 5])
    assert (shrunk["screen"][0, 0, 0], shrunk["screen"][1, 1, 1], shrunk["screen"].sum()) == (3, 1, 4)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Shrink(PICTURE, bits=9), "bits is 9"),
        (lambda: Shrink(PICTURE, downscale=0.5), "downscale is 0.5"),
        (lambda: Shrink(PICTURE, downscale=8), "too small for an image"),
        (lambda: Shrink(PICTURE, downscale=80), "too small for an image"),
        (lambda: Shrink(Box(0, 1, (4,)), bits=4), "no image"),
        (lambda: Shrink(Box(0, np.inf, (32, 32)), bits=4), "finite bounds"),
        (lambda: Shrink(PICTURE, bits=4)(np.zeros((3, 21, 40))), "has shape"),
        (lambda: Shrink(PICTURE, bits=4)(np.full(PICTURE.shape, np.nan)), "is nan"),
    ],
)
def test_the_error_for_a_bad_argument_names_the_cause(attempt, message):
    with pytest.raises(InputError, match=message):
        attempt()


def test_pixels_that_are_not_finite_are_repaired_if_asked():
    depth = np.tile([np.nan, np.inf], (16, 8))
    assert Shrink(Box(0, 9, (16, 16)), bits=1, invalid="repair")(depth).tolist() == [[0, 1] * 8] * 16
