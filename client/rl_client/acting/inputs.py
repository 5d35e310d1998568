"""What a game hands in, checked and copied into the form that the model and the wire use."""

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


class _Plain:
    """The usual observation, an array just as its Box declares it, in a quarter of the calls to numpy."""

    def __init__(self, space: Box) -> None:
        self._form = space.shape, space.dtype
        self._low, self._high = space.low, space.high
        if self._low.dtype.kind == "f":
            most = min(np.finfo(self._low.dtype).max, np.finfo(np.float32).max)
            self._low, self._high = (
                each.clip(-most, most).astype(each.dtype) for each in (space.low, space.high)
            )

    def record(self, value: object) -> bytes | None:
        """None for anything that needs a closer look. `fmax` replaces NaN, so that differs too."""
        if type(value) is not np.ndarray or (value.shape, value.dtype) != self._form:
            return None
        record = value.tobytes()
        return record if np.fmin(np.fmax(value, self._low), self._high).tobytes() == record else None


class Inputs:
    def __init__(self, spaces: Spaces) -> None:
        self._spaces = spaces
        self._warned = False
        self._plain = _Plain(spaces.observation) if isinstance(spaces.observation, Box) else None

    def observation(self, value: object) -> bytes:
        """One record. It is a copy, since games reuse their buffers."""
        if self._plain is not None and (record := self._plain.record(value)) is not None:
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
        """Each leaf, flat: a Box's numbers, or indices from 0."""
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
    if not isinstance(value, float):
        given = numbers(name, value)
        if given.size != 1:
            raise InputError(f"{name} has shape {given.shape}, but must be one number")
        value = float(given.item())
    if not abs(value) <= _MAX_NUMBER:
        raise InputError(f"{name} is {value}, but must be finite and at most {_MAX_NUMBER:g} in size")
    return float(value)


def metrics(given: object) -> dict[str, float]:
    if not isinstance(given, Mapping) or len(given) > MAX_METRICS:
        raise InputError(f"metrics must be a dict of at most {MAX_METRICS} numbers")
    for name in given:
        if not (isinstance(name, str) and 0 < len(name) <= MAX_METRIC_NAME and name.isprintable()):
            raise InputError(
                f"the metric {name!r:.80} needs a name of 1 to {MAX_METRIC_NAME} printable characters"
            )
    return {str.__str__(name): number(f"metrics[{name!r}]", value) for name, value in given.items()}


def numbers(name: str, value: object) -> Array:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold numbers, but is {value!r:.80}")
    return array


def require(holds: Array, name: str, values: Array, complaint: str) -> None:
    if not _all(holds):
        raise InputError(f"{_first_failure(holds, name, values)}, {complaint}")


def is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def split(space: Space[Any], value: Any, name: str) -> Iterator[object]:
    """The value of each leaf, in order."""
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
    for key, part, inner in children(space, name):
        yield from split(part, value[key], inner)


def shaped(leaf: Leaf, value: object) -> Array:
    given = numbers(leaf.name, value)
    if given.shape != leaf.shape and not given.size == leaf.size <= 1:
        raise InputError(f"{leaf.name} has shape {given.shape}, but its space has {leaf.shape}")
    return given.reshape(leaf.shape)


def _indices(leaf: Leaf, value: object) -> Array:
    given = shaped(leaf, value)
    with np.errstate(all="ignore"):
        whole = given.astype(np.int64)
        index = whole - np.asarray(getattr(leaf.space, "start", 0)).astype(np.int64)
    valid = (whole == given) & (index >= 0) & (index < leaf.counts.reshape(leaf.shape))
    if not _all(valid):
        raise InputError(f"{_first_failure(valid, leaf.name, given)}, but its space is {leaf.space!s:.200}")
    return np.asarray(index, leaf.dtype)


def _all(holds: Array) -> bool:
    """On small arrays, in a third of the time of `holds.all()`."""
    return bool(np.count_nonzero(holds) == holds.size)


def _first_failure(holds: Array, name: str, values: Array) -> str:
    index = tuple(np.argwhere(~holds)[0])
    return f"{name}{subscript(index)} is {values[index]!s}"
