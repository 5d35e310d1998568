"""What a game hands in, checked and copied into the form that the model and the wire use."""

import logging

import numpy as np
from gymnasium.spaces import Discrete

from rl_shared.errors import InputError
from rl_shared.fragment import representable
from rl_shared.packing import Array
from rl_shared.spaces import Spaces, subscript, width

_log = logging.getLogger(__name__)
_MAX_REWARD = 1e30


class Inputs:
    def __init__(self, spaces: Spaces) -> None:
        self.spaces = spaces
        self._warned = False

    def observation(self, value: object) -> Array:
        """A copy in the space's dtype, since games reuse their buffers."""
        space = self.spaces.observation
        given = _numbers("observation", value)
        if given.shape != space.shape:
            if given.size != 1 or space.low.size != 1:
                raise InputError(f"observation has shape {given.shape}, but its space has {space.shape}")
            given = given.reshape(space.shape)
        _require(representable(given), "observation", given, "but must be a finite float32")
        with np.errstate(all="ignore"):
            copy = given.astype(space.dtype)
        if copy.dtype != given.dtype:
            fits = np.isfinite(copy) if copy.dtype.kind == "f" else copy == given
            _require(fits, "observation", given, f"which does not fit its space's dtype, {space.dtype}")
        if not self._warned and not (inside := (space.low <= copy) & (copy <= space.high)).all():
            self._warned = True
            where = _first_failure(inside, "observation", copy)
            _log.warning("%s, outside the bounds of its space. Play goes on, with no further warning.", where)
        return copy

    def mask(self, value: object) -> Array | None:
        if value is None:
            return None
        if not isinstance(self.spaces.action, Discrete):
            raise InputError("a mask needs a Discrete action space, but this one is a Box")
        given, shape = _numbers("mask", value), (width(self.spaces.action),)
        if given.shape != shape:
            raise InputError(f"mask has shape {given.shape}, but needs one entry for each action: {shape}")
        _require((given == 0) | (given == 1), "mask", given, "but must be 1 (legal) or 0 (illegal)")
        if not given.any():
            raise InputError("mask is all zeros, but at least one action must be legal")
        return given.astype(bool)


def reward(value: object) -> float:
    if not isinstance(value, float):
        given = _numbers("reward", value)
        if given.size != 1:
            raise InputError(f"reward has shape {given.shape}, but must be one number")
        value = float(given.item())
    if not abs(value) <= _MAX_REWARD:
        raise InputError(f"reward is {value}, but must be finite and at most {_MAX_REWARD:g} in size")
    return float(value)


def _numbers(name: str, value: object) -> Array:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold numbers, but is {value!r:.80}")
    return array


def _require(holds: Array, name: str, values: Array, complaint: str) -> None:
    if not holds.all():
        raise InputError(f"{_first_failure(holds, name, values)}, {complaint}")


def _first_failure(holds: Array, name: str, values: Array) -> str:
    index = tuple(np.argwhere(~holds)[0])
    return f"{name}{subscript(index)} is {values[index]!s}"
