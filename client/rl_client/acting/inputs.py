"""Validates a game's observations, actions, rewards and metrics, and copies them into the wire's form."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space, Tuple

from rl_shared.errors import InputError
from rl_shared.packing import Array
from rl_shared.protocol.messages import MAX_METRIC_NAME, MAX_METRICS
from rl_shared.rollouts.fragment import representable
from rl_shared.spaces.description import children, subscript
from rl_shared.spaces.layout import Leaf, Spaces

_log = logging.getLogger(__name__)
_MAX_NUMBER = 1e30


class _BoxFastPath:
    """A fast check for the usual observation, which is an array with the shape and dtype of its Box.

    It makes a quarter as many numpy calls as the full check.
    """

    def __init__(self, space: Box) -> None:
        self._shape_and_dtype = space.shape, space.dtype
        self._low, self._high = space.low, space.high
        if self._low.dtype.kind == "f":
            largest = min(np.finfo(self._low.dtype).max, np.finfo(np.float32).max)
            self._low, self._high = (
                each.clip(-largest, largest).astype(each.dtype) for each in (space.low, space.high)
            )

    def record(self, value: object) -> bytes | None:
        """Returns the array's bytes, or None if it needs the full check.

        An array passes if clipping it to the bounds changes nothing. `fmax` replaces a NaN, so a NaN fails
        too.
        """
        if type(value) is not np.ndarray or (value.shape, value.dtype) != self._shape_and_dtype:
            return None
        record = value.tobytes()
        return record if np.fmin(np.fmax(value, self._low), self._high).tobytes() == record else None


class Inputs:
    """Validates observations and actions against their spaces. Any of the game's threads may use it.

    An invalid value raises `InputError`. A value outside a Box's bounds is kept, and the first one is logged.
    """

    def __init__(self, spaces: Spaces) -> None:
        self._spaces = spaces
        self._warned = False
        self._fast_path = _BoxFastPath(spaces.observation) if isinstance(spaces.observation, Box) else None

    def observation(self, value: object) -> bytes:
        """Returns the observation as the bytes of one record. They are a copy, since games reuse buffers."""
        if self._fast_path is not None and (record := self._fast_path.record(value)) is not None:
            return record
        parts = zip(
            self._spaces.observations.leaves,
            split(self._spaces.observation, value, "observation"),
            strict=True,
        )
        return b"".join(
            (self._box(leaf, part) if leaf.is_box else _indices(leaf, part)).tobytes() for leaf, part in parts
        )

    def action(self, value: object) -> list[Array]:
        """Returns one flat array for each leaf of the action: a Box's values, or else indices from 0."""
        parts = zip(self._spaces.actions.leaves, split(self._spaces.action, value, "action"), strict=True)
        return [
            (self._box(leaf, part) if leaf.is_box else _indices(leaf, part)).ravel() for leaf, part in parts
        ]

    def _box(self, leaf: Leaf, value: object) -> Array:
        given = typed = shaped(leaf, value)
        require(representable(given), leaf.name, given, "but must be a finite float32")
        if given.dtype != leaf.dtype:
            with np.errstate(all="ignore"):
                typed = given.astype(leaf.dtype)
            fits = np.isfinite(typed) if typed.dtype.kind == "f" else typed == given
            require(fits, leaf.name, given, f"which does not fit its space's dtype, {leaf.dtype}")
        if not self._warned and not _all(inside := (leaf.space.low <= typed) & (typed <= leaf.space.high)):
            self._warned = True
            where = _first_failure(inside, leaf.name, typed)
            _log.warning("%s, outside the bounds of its space. Play goes on, with no further warning.", where)
        return typed


def number(name: str, value: object) -> float:
    """Converts a value to one finite float, or raises an `InputError` that calls the value `name`."""
    if not isinstance(value, float):
        given = numbers(name, value)
        if given.size != 1:
            raise InputError(f"{name} has shape {given.shape}, but must be one number")
        value = float(given.item())
    if not abs(value) <= _MAX_NUMBER:
        raise InputError(f"{name} is {value}, but must be finite and at most {_MAX_NUMBER:g} in size")
    return float(value)


def metrics(given: object) -> dict[str, float]:
    """Validates an episode's metrics, and returns them as plain strings and floats."""
    if not isinstance(given, Mapping) or len(given) > MAX_METRICS:
        raise InputError(f"metrics must be a dict of at most {MAX_METRICS} numbers")
    for name in given:
        if not (isinstance(name, str) and 0 < len(name) <= MAX_METRIC_NAME and name.isprintable()):
            raise InputError(
                f"the metric {name!r:.80} needs a name of 1 to {MAX_METRIC_NAME} printable characters"
            )
    return {str.__str__(name): number(f"metrics[{name!r}]", value) for name, value in given.items()}


def numbers(name: str, value: object) -> Array:
    """Converts a value to a numeric array of any shape, or raises `InputError`."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold numbers, but is {value!r:.80}")
    return array


def require(valid: Array, name: str, values: Array, problem: str) -> None:
    """Raises `InputError` unless `valid` is true everywhere. The message names the first invalid element."""
    if not _all(valid):
        raise InputError(f"{_first_failure(valid, name, values)}, {problem}")


def is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def split(space: Space[Any], value: Any, name: str) -> Iterator[object]:
    """Yields the value of each leaf in order. Raises `InputError` if `value` is not nested like `space`."""
    if isinstance(space, Dict):
        if not isinstance(value, Mapping):
            raise InputError(f"{name} is a {type(value).__name__}, but its space is a Dict")
        if missing := [key for key in space.spaces if key not in value]:
            raise InputError(f"{name} lacks the key {missing[0]!r}")
        if unknown := [key for key in value if key not in space.spaces]:
            raise InputError(f"{name} has the key {unknown[0]!r}, which is not in its space")
    elif isinstance(space, Tuple):
        if not is_sequence(value) or len(value) != len(space.spaces):
            given = f"{len(value)} long" if is_sequence(value) else f"a {type(value).__name__}"
            raise InputError(f"{name} is {given}, but its space is a Tuple of {len(space.spaces)}")
    else:
        yield value
        return
    for key, part, part_name in children(space, name):
        yield from split(part, value[key], part_name)


def shaped(leaf: Leaf, value: object) -> Array:
    """Converts a value to an array with the leaf's shape. A one-element leaf accepts a scalar."""
    given = numbers(leaf.name, value)
    if given.shape != leaf.shape and not given.size == leaf.size <= 1:
        raise InputError(f"{leaf.name} has shape {given.shape}, but its space has {leaf.shape}")
    return given.reshape(leaf.shape)


def _indices(leaf: Leaf, value: object) -> Array:
    """Validates the value of a discrete leaf, and converts it to indices from 0."""
    given = shaped(leaf, value)
    with np.errstate(all="ignore"):
        integers = given.astype(np.int64)
        index = integers - np.asarray(getattr(leaf.space, "start", 0)).astype(np.int64)
    valid = (integers == given) & (index >= 0) & (index < leaf.counts.reshape(leaf.shape))
    if not _all(valid):
        raise InputError(f"{_first_failure(valid, leaf.name, given)}, but its space is {leaf.space!s:.200}")
    return np.asarray(index, leaf.dtype)


def _all(valid: Array) -> bool:
    """Computes `valid.all()`, in a third of the time on small arrays."""
    return bool(np.count_nonzero(valid) == valid.size)


def _first_failure(valid: Array, name: str, values: Array) -> str:
    index = tuple(np.argwhere(~valid)[0])
    return f"{name}{subscript(index)} is {values[index]!s}"
