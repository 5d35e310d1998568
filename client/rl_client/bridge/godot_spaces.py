"""The spaces and observations of Godot RL Agents, in Gymnasium's terms."""

import math
from typing import Any

import numpy as np
from gymnasium import error
from gymnasium.spaces import Box, Dict, Discrete, Space

from rl_client.bridge.values import from_bytes
from rl_shared.errors import InputError
from rl_shared.spaces.description import MAX_ELEMENTS
from rl_shared.spaces.layout import Spaces

_MAX_CHANNELS = 4


def read_spaces(observation: object, action: object) -> Spaces:
    """Each is an object that maps keys to descriptions, and becomes a Dict with the same keys."""
    return Spaces(_dict("observation_space", observation), _dict("action_space", action))


def read_observation(space: Space[Any], given: object) -> object:
    """Decodes the images. An agent may send more keys than it has declared, and those are left out."""
    assert isinstance(space, Dict)
    if not isinstance(given, dict):
        return given
    declared = {key: value for key, value in given.items() if key in space.spaces}
    for key in filter(_is_image, declared):
        name = f"observation[{key!r}]"
        try:
            data = bytes.fromhex(declared[key])
        except (TypeError, ValueError):
            raise InputError(f"{name} has 2d in its key, so it must be an image in hexadecimal") from None
        declared[key] = from_bytes(name, data, space[key])
    return declared


def _is_image(key: str) -> bool:
    return "2d" in key


def _dict(name: str, parts: object) -> Dict:
    if not (isinstance(parts, dict) and parts and all(isinstance(x, dict) for x in parts.values())):
        raise InputError(f"{name} must map keys to their descriptions, but is {parts!r:.100}")
    spaces = {}
    for key, part in sorted(parts.items()):  # Godot 3 sorts the keys, and Godot 4 does not.
        try:
            spaces[key] = _space(key, part)
        except (AssertionError, TypeError, ValueError, error.Error) as cause:
            raise InputError(f"{name}[{key!r:.80}] is {part!r:.100}: {cause}") from None
    return Dict(spaces)


def _space(key: str, part: dict[str, Any]) -> Space[Any]:
    size, kind = part.get("size"), part.get("space", part.get("action_type"))
    if kind not in ("box", "discrete", "continuous"):
        raise ValueError("only box, discrete and continuous are supported")
    sides: list[Any] = size if isinstance(size, list) else [size]
    if not (sides and all(isinstance(x, int | float) and x >= 1 and x % 1 == 0 for x in sides)):
        raise ValueError("its size must be whole numbers of 1 or more")
    shape = tuple(map(int, sides))
    if math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"a space may have at most {MAX_ELEMENTS:,} elements")
    if kind == "discrete":
        return Discrete(math.prod(shape))
    if kind == "continuous":
        return Box(-1, 1, shape, np.float32)
    if _is_image(key):
        # The add-on's cameras declare their channels first, but send them last.
        is_declared_first = len(shape) == 3 and shape[0] <= _MAX_CHANNELS < shape[2]
        return Box(0, 255, (*shape[1:], shape[0]) if is_declared_first else shape, np.uint8)
    # The add-on's own trainer assumes -1 and 1, but nothing holds a game to that.
    bounds = part.get("low", -math.inf), part.get("high", math.inf)
    low, high = (np.broadcast_to(np.asarray(each, np.float32), shape) for each in bounds)
    return Box(low, high, shape, np.float32)
