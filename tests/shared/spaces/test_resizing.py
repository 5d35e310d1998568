import tracemalloc

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from rl_shared.errors import ProtocolError
from rl_shared.spaces import images
from rl_shared.spaces.layout import Spaces
from rl_shared.spaces.real_time import RealTime
from rl_shared.spaces.resizing import ImageSize, resize

rng = np.random.default_rng(0)


def shrunk(space, longest=84, real_time=None, setting="auto"):
    return images.shrink(Spaces(space, Discrete(2)).with_real_time(real_time), longest, setting)


@pytest.mark.parametrize("sides", [(4, 6), (7, 5), (12, 18), (1, 1), (20, 31)])
def test_a_new_pixel_of_a_picture_is_the_mean_of_the_area_that_it_covers(sides):
    picture = rng.random((2, 12, 18, 3), np.float32)
    fine = picture.repeat(sides[0], 1).repeat(sides[1], 2)
    expected = fine.reshape(2, sides[0], 12, sides[1], 18, 3).mean((2, 4))
    assert resize(picture, ImageSize(0, True, *sides, averaged=True)) == pytest.approx(expected, abs=1e-5)


def test_an_image_that_grows_in_height_and_shrinks_in_width_takes_little_memory():
    flat = np.zeros((20, 1, 1920, 3), np.uint8)
    tracemalloc.start()
    small = resize(flat, ImageSize(0, True, 47, 84, averaged=True))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20 * small.nbytes


def test_a_white_picture_stays_white():
    white = np.full((3, 1080, 1920), 255, np.uint8)
    assert (resize(white, ImageSize(0, False, 47, 84, averaged=True)) == 255).all()


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.float32])
def test_other_images_get_no_new_values_and_keep_objects_of_one_pixel(dtype):
    tiles = np.zeros((200, 300), dtype)
    tiles[:100], tiles[150, 7], tiles[199, 299] = 5, 9, -128
    small = resize(tiles, ImageSize(0, False, 56, 84, averaged=False))
    assert (small.dtype, set(small.flat)) == (dtype, {0, 5, 9, -128})


@pytest.mark.parametrize(
    ("space", "shape", "averaged"),
    [
        (Box(0, 255, (240, 320, 3), np.uint8), (63, 84, 3), True),
        (Box(0, 255, (240, 320), np.uint8), (63, 84), True),
        (Box(0, 1, (4, 3, 210, 160)), (4, 3, 84, 64), True),
        (Box(0, 255, (3, 20, 640), np.uint8), (3, 16, 84), True),
        (Box(0, 255, (5, 640, 8), np.uint8), (5, 84, 8), True),
        (Box(0, 20, (240, 320), np.uint8), (63, 84), False),
        (Box(0, 9, (240, 320)), (63, 84), False),
        (Box(0, 1, (240, 320), bool), (63, 84), False),
        (Box(0, 65535, (240, 320, 1), np.uint16), (63, 84, 1), False),
    ],
)
def test_a_large_image_is_shrunk_to_its_longer_side(space, shape, averaged):
    spaces = shrunk(space)
    assert (spaces.observation.shape, spaces.observation.dtype) == (shape, space.dtype)
    assert (spaces.image_sizes[0].averaged, spaces.image_size, spaces.full.observation) == (
        averaged,
        84,
        space,
    )
    (leaf,), (whole,) = spaces.observations.leaves, spaces.full.observations.leaves
    assert images.channels_last(leaf) == images.channels_last(whole)


@pytest.mark.parametrize(
    "space",
    [
        Box(0, 255, (4, 84, 84), np.uint8),
        Box(-9, 9, (128, 32)),
        Box(-1, 1, (100, 20)),
        Box(-np.inf, np.inf, (256, 32)),
        Box(0, 255, (512, 40), np.int32),
        Box(0, 1, (100_000,)),
        MultiBinary((200, 200)),
    ],
)
def test_small_images_tables_and_vectors_stay_whole(space):
    assert shrunk(space).observation == space


def test_shrinking_can_be_turned_off():
    space = Box(0, 255, (240, 320), np.uint8)
    assert shrunk(space, 0).observation == shrunk(space, setting="none").observation == space


def test_a_name_can_say_that_an_image_is_no_picture():
    names = "screen", "video", "grid", "depth", "Labels", "tile_map", "unit_ids"
    names += "tilemap", "segMap", "objectIds", "classes", "classic_view", "unmasked"
    spaces = shrunk(Dict({name: Box(0, 255, (240, 320, 1), np.uint8) for name in names}))
    pictures = {leaf.path[0] for leaf in spaces.observations.leaves if leaf.shrunk_to.averaged}
    assert pictures == {"screen", "video", "grid", "classic_view", "unmasked"}


def test_stacked_frames_are_shrunk_before_they_are_stacked():
    spaces = shrunk(Box(0, 255, (240, 320), np.uint8), real_time=RealTime(4, 1))
    assert (spaces.observation["observation"].shape, spaces.game.observation.shape) == ((4, 63, 84), (63, 84))


@pytest.mark.parametrize(
    "size", [(2, False, 9, 9), (0, False, 9, 9), (1, True, 9, 9), (1, False, 0, 9), (1, False, 9, 10**9)]
)
def test_a_size_that_does_not_fit_the_space_is_refused(size):
    spaces = Spaces(Dict(a=Discrete(3), b=Box(0, 1, (99, 99))), Discrete(2))
    with pytest.raises(ProtocolError):
        spaces.shrunk([ImageSize(*size, averaged=True)])
