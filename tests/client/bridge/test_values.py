import base64
import io
import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from PIL import Image

from rl_client import InputError
from rl_client.bridge.godot_spaces import read_observation, read_spaces
from rl_client.bridge.values import make_decoder, to_json

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)


def decode(space, value):
    return make_decoder(space, "observation")(value)


def screen(*shape):
    return Box(0, 255, shape, np.uint8)


def image_file(pixels, kind="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return {"image": base64.b64encode(file.getvalue()).decode()}


def test_every_form_of_an_image_gives_the_same_pixels():
    opaque = np.dstack([PIXELS, np.full((20, 30), 255, np.uint8)])
    lists = PIXELS.tolist(), PIXELS.ravel().tolist()
    texts = base64.b64encode(PIXELS).decode(), base64.encodebytes(PIXELS.tobytes()).decode()
    for form in (*lists, *texts, image_file(PIXELS), image_file(PIXELS, "BMP"), image_file(opaque)):
        assert np.array_equal(decode(screen(20, 30, 3), form), PIXELS)


def test_an_image_file_takes_the_order_and_channels_of_its_space():
    grey = PIXELS[..., 0].copy()
    assert np.array_equal(decode(screen(3, 20, 30), image_file(PIXELS)), PIXELS.transpose(2, 0, 1))
    for shape in ((20, 30), (20, 30, 1), (1, 20, 30)):
        assert np.array_equal(decode(screen(*shape), image_file(grey)), grey.reshape(shape))
    assert np.abs(decode(screen(20, 30), image_file(0 * grey + 90, "JPEG")) - 90.0).max() <= 1


def test_a_bad_image_file_is_named():
    with pytest.raises(InputError, match="is 30 wide and 20 high, but its space is 20 wide and 30 high"):
        decode(screen(30, 20, 3), image_file(PIXELS))
    for bad in (image_file(PIXELS)["image"][:400], image_file(PIXELS, "GIF")["image"]):
        with pytest.raises(InputError, match=r"observation\['eye'\].image is not a whole PNG"):
            decode(Dict(eye=screen(20, 30, 3)), {"eye": {"image": bad}})


def test_nested_values_go_to_json_and_back():
    space = Dict({1: Tuple([Discrete(3), Box(-1, 1, (2, 2))]), 2: MultiBinary(3)}, seed=0)
    value = space.sample()
    np.testing.assert_equal(decode(space, json.loads(to_json(value))), value)


MOVE = {"move": {"size": 2, "action_type": "continuous"}}


def test_godots_camera_declares_its_channels_first_and_sends_them_last():
    for size in ([3, 20, 30], [20, 30, 3]):
        space = read_spaces({"camera_2d": {"size": size, "space": "box"}}, MOVE).observation
        seen = read_observation(space, {"camera_2d": PIXELS.tobytes().hex(), "undeclared": 1})
        np.testing.assert_equal(seen, {"camera_2d": PIXELS})


def test_godots_spaces():
    observation = {
        "rays": {"size": [2.0], "space": "box", "low": 0, "high": [1, 2]},
        "obs": {"size": [3], "space": "box"},
        "room": {"size": 5, "space": "discrete"},
    }
    spaces = read_spaces(observation, MOVE | {"jump": {"size": 2, "action_type": "discrete"}})
    rays = Box(0, np.float32([1, 2]))
    assert spaces.observation == Dict({"obs": Box(-np.inf, np.inf, (3,)), "rays": rays, "room": Discrete(5)})
    assert spaces.action == Dict({"jump": Discrete(2), "move": Box(-1, 1, (2,))})


@pytest.mark.parametrize(
    "part",
    [
        {"space": "repeated", "max_length": 3},
        {"space": "box"},
        {"space": "box", "size": [0]},
        {"space": "box", "size": [10**6, 10**6]},
        {"space": "box", "size": [2], "low": [0, 0, 0]},
    ],
)
def test_a_godot_space_that_cannot_be_used_is_named(part):
    with pytest.raises(InputError, match=r"observation_space\['obs'\]"):
        read_spaces({"obs": part}, MOVE)
