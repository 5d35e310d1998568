"""Converts observations and actions between JSON's values and the ones that episodes take."""

import base64
import io
import json
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Space, Tuple
from PIL import Image

from rl_client.acting.inputs import numbers
from rl_client.acting.invalid import InvalidValues
from rl_shared.errors import InputError
from rl_shared.packing import Array
from rl_shared.spaces.description import children
from rl_shared.spaces.images import channels_last
from rl_shared.spaces.layout import Leaf

MAX_MESSAGE_BYTES = 64 << 20
_IMAGE_FORMATS = "PNG", "JPEG", "BMP"
_IMAGE_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_KEEPS_NULLS = InvalidValues("repair", silent=True)
_ENCODER = json.JSONEncoder(default=lambda array: array.tolist(), check_circular=False)

Decoder = Callable[[Any], Any]


def to_json(message: object) -> bytes:
    """Returns one line of ASCII, without its line end."""
    return _ENCODER.encode(message).encode()


def make_decoder(space: Space[Any], name: str) -> Decoder:
    """Returns a function that unpacks flat lists, base64 and image files in a value of this space.

    It passes on whatever else it meets. The episode's own checks then say what is wrong with that.
    """
    if not isinstance(space, Dict | Tuple):
        leaf = Leaf(space, (), name)
        if leaf.is_box and leaf.dtype == np.float32:
            return partial(_decode_floats, leaf, struct.Struct(f"={leaf.size}f"))
        return partial(_decode_leaf, leaf)
    parts = {key: make_decoder(part, part_name) for key, part, part_name in children(space, name)}
    if isinstance(space, Tuple):
        return partial(_decode_tuple, list(parts.values()))
    return partial(_decode_dict, parts, {str(key): key for key in parts})


def _decode_tuple(parts: list[Decoder], value: object) -> object:
    if not (isinstance(value, list) and len(value) == len(parts)):
        return value
    return tuple(decode(each) for decode, each in zip(parts, value, strict=True))


def _decode_dict(parts: dict[Any, Decoder], keys: dict[str, Any], value: object) -> object:
    """JSON's keys are always text, where a space's may be numbers."""
    if not isinstance(value, dict):
        return value
    return {keys.get(key, key): parts[keys[key]](x) if key in keys else x for key, x in value.items()}


def _decode_floats(leaf: Leaf, floats: struct.Struct, value: Any) -> object:
    """The usual value is a flat list for a Box of float32. As an array of that, it is checked far faster."""
    try:
        return np.ndarray(leaf.shape, np.float32, floats.pack(*value))
    except (struct.error, TypeError, OverflowError):
        return _decode_leaf(leaf, value)


def _decode_leaf(leaf: Leaf, value: object) -> object:
    if isinstance(value, list):
        if len(leaf.shape) > 1 and (flat := numbers(leaf.name, value, _KEEPS_NULLS)).shape == (leaf.size,):
            return flat.reshape(leaf.shape)
        return value
    if isinstance(value, str) and leaf.shape:
        return from_bytes(leaf.name, _from_base64(leaf.name, value), leaf.space)
    if isinstance(value, dict) and value.keys() == {"image"}:
        return _from_image_file(leaf, _from_base64(f"{leaf.name}.image", value["image"]))
    return value


def from_bytes(name: str, data: bytes, space: Space[Any]) -> Array:
    """Reads an array of the space's shape and dtype, row by row and little-endian."""
    dtype, shape = np.dtype(space.dtype).newbyteorder("<"), space.shape or ()
    if len(data) != (needed := dtype.itemsize * int(np.prod(shape))):
        raise InputError(f"{name} has {len(data):,} bytes, but {shape} of {dtype.name} takes {needed:,}")
    return np.frombuffer(data, dtype).reshape(shape)


def _from_base64(name: str, text: object) -> bytes:
    """Some encoders break their output into lines."""
    try:
        return base64.b64decode("".join(str.split(text)), validate=True)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise InputError(f"{name} must hold numbers or base64, but is {text!r:.60}") from None


def _from_image_file(leaf: Leaf, data: bytes) -> Array:
    is_last, sides, channels = channels_last(leaf), leaf.shape, 1
    if len(sides) == 3:
        channels, sides = (sides[2], sides[:2]) if is_last else (sides[0], sides[1:])
    if not (leaf.is_box and leaf.dtype == np.uint8 and len(sides) == 2 and channels in _IMAGE_MODES):
        needs = "a Box of uint8 with a height, a width and 1, 3 or 4 channels"
        raise InputError(f"{leaf.name} is an image file, which needs {needs}, not {leaf.printed}")
    try:
        image = Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
        pixels = np.asarray(image.convert(_IMAGE_MODES[channels])) if image.size == sides[::-1] else None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        raise InputError(f"{leaf.name}.image is not a whole PNG, JPEG or BMP file") from None
    if pixels is None:
        found, wanted = (f"{width} wide and {height} high" for width, height in (image.size, sides[::-1]))
        raise InputError(f"{leaf.name}.image is {found}, but its space is {wanted}")
    return (pixels if is_last or channels == 1 else np.moveaxis(pixels, -1, 0)).reshape(leaf.shape)
