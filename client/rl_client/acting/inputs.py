"""Validates a game's observations, actions, rewards and metrics, and copies them into the wire's form."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space, Tuple

from rl_client.acting.invalid import InvalidValues, all_true, first_failure
from rl_shared.errors import InputError
from rl_shared.packing import Array
from rl_shared.protocol.messages import MAX_METRIC_NAME, MAX_METRICS
from rl_shared.rollouts.fragment import representable
from rl_shared.spaces.description import children
from rl_shared.spaces.layout import UNBOUNDED, Leaf, Spaces

MAX_NUMBER = 1e30
"""The limit on the magnitude of a reward or a metric."""
_STRICT = InvalidValues()
_FLOATS = float, np.float32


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

    `invalid` says whether an invalid value raises `InputError` or is repaired. A wrong shape or key always
    raises. A value outside a Box's bounds is kept, and the first one is logged.
    """

    def __init__(self, spaces: Spaces, invalid: InvalidValues | None = None) -> None:
        self._spaces, self._invalid = spaces, invalid or InvalidValues()
        self._checks_bounds = True
        self._fast_path = _BoxFastPath(spaces.observation) if isinstance(spaces.observation, Box) else None

    def observation(self, value: object) -> bytes:
        """Returns the observation as the bytes of one record. They are a copy, since games reuse buffers."""
        if self._fast_path is not None and (record := self._fast_path.record(value)) is not None:
            return record
        values = split(self._spaces.observation, value, "observation")
        return as_record(self._checked(self._spaces.observations.leaves, values))

    def observations(self, columns: Sequence[object], count: int) -> Array | None:
        """Given each leaf's values for `count` agents, returns records [count].

        Returns None if any value is wrong or needs a repair. `observation` then says which.
        """
        layout = self._spaces.observations
        records = np.empty(count, layout.dtype)
        for leaf, name, column in zip(layout.leaves, layout.fields, columns, strict=True):
            try:
                if (given := numbers(leaf.name, column)).shape != (count, *leaf.shape):
                    return None
                records[name] = self._checked_leaf(leaf, given, _STRICT).reshape(count, leaf.size)
            except InputError:
                return None
        return records

    def action(self, value: object) -> list[Array]:
        """Returns one flat array for each leaf of the action: a Box's values, or else indices from 0."""
        values = split(self._spaces.action, value, "action")
        return [each.ravel() for each in self._checked(self._spaces.actions.leaves, values)]

    def _checked(self, leaves: list[Leaf], values: Iterator[object]) -> Iterator[Array]:
        for leaf, value in zip(leaves, values, strict=True):
            yield self._checked_leaf(leaf, shaped(leaf, value, self._invalid), self._invalid)

    def _checked_leaf(self, leaf: Leaf, given: Array, invalid: InvalidValues) -> Array:
        """`given` may have a first axis for agents."""
        return self._box(leaf, given, invalid) if leaf.is_box else self._indices(leaf, given, invalid)

    def _box(self, leaf: Leaf, given: Array, invalid: InvalidValues) -> Array:
        typed = given = finite(leaf, given, invalid)
        if given.dtype != leaf.dtype:
            with np.errstate(all="ignore"):
                typed = given.astype(leaf.dtype)
            if not all_true(fits := np.isfinite(typed) if typed.dtype.kind == "f" else typed == given):
                problem = f"which does not fit its space's dtype, {leaf.dtype}"
                invalid.report(fits, leaf.name, given, problem)
                typed = np.where(fits, typed, _nearest_member(leaf, given))
        low, high = leaf.space.low, leaf.space.high
        if self._checks_bounds and not all_true(inside := (low <= typed) & (typed <= high)):
            self._checks_bounds = False
            problem = f"{first_failure(inside, leaf.name, typed)}, outside the bounds of its space"
            self._invalid.warn_once("bounds", f"{problem}. Play goes on, with no further warning.")
        return typed

    def _indices(self, leaf: Leaf, given: Array, invalid: InvalidValues) -> Array:
        """Converts the value of a discrete leaf to indices from 0."""
        start, counts = getattr(leaf.space, "start", 0), leaf.counts.reshape(leaf.shape)
        with np.errstate(all="ignore"):
            integers = given.astype(np.int64)
            index = integers - np.asarray(start).astype(np.int64)
        if not all_true(valid := (integers == given) & (index >= 0) & (index < counts)):
            invalid.report(valid, leaf.name, given, f"but its space is {leaf.printed}")
            nearest = np.nan_to_num(np.rint(given.astype(np.float64) - start)).clip(0, counts - 1)
            index = np.where(valid, index, nearest)
        return np.asarray(index, leaf.dtype)


def as_record(leaves: Iterable[Array]) -> bytes:
    """Joins the checked values of a space's leaves into the bytes of one record."""
    return b"".join(leaf.tobytes() for leaf in leaves)


def finite(leaf: Leaf, given: Array, invalid: InvalidValues) -> Array:
    """Returns the value of a Box once all of it is finite as a float32.

    A repaired infinity becomes the bound on its side. A NaN, or an infinity on a side without a bound,
    becomes the value nearest to 0 within the bounds.
    """
    if all_true(valid := representable(given)):
        return given
    invalid.report(valid, leaf.name, given, "but must be a finite float32")
    low, high = leaf.space.low.astype(np.float64), leaf.space.high.astype(np.float64)
    bound = np.where(given > 0, high, low)
    harmless = np.where(~np.isnan(given) & (np.abs(bound) < UNBOUNDED), bound, np.clip(0, low, high))
    return np.where(valid, given, harmless)


def _nearest_member(leaf: Leaf, given: Array) -> Array:
    """Rounds and clips finite values to a Box's dtype and bounds."""
    low, high, values = leaf.space.low, leaf.space.high, given.astype(np.float64)
    if leaf.dtype.kind == "f":
        largest = np.finfo(leaf.dtype).max
        return np.asarray(values.clip(-largest, largest).clip(low, high), leaf.dtype)
    values = np.rint(values)
    with np.errstate(all="ignore"):  # The bounds are never cast, since a float64 cannot hold every integer.
        return np.where(values <= low, low, np.where(values >= high, high, values.astype(leaf.dtype)))


def number(name: str, value: object, invalid: InvalidValues = _STRICT) -> float:
    """Converts a value to one finite float, or raises an `InputError` that names it. A repair gives 0."""
    amount = float(value) if isinstance(value, _FLOATS) else one_number(name, value, invalid)
    return amount if -MAX_NUMBER <= amount <= MAX_NUMBER or _is_usable(name, amount, invalid) else 0.0


def one_number(name: str, value: object, invalid: InvalidValues = _STRICT) -> float:
    """Converts a value to one float, which may be a NaN or an infinity."""
    if isinstance(value, int) and abs(value) <= MAX_NUMBER:
        return float(value)
    given = numbers(name, value, invalid)
    if given.size != 1:
        raise InputError(f"{name} has shape {given.shape}, but must be one number")
    return float(given.item())


def _is_usable(name: str, amount: float, invalid: InvalidValues) -> bool:
    if not (is_usable := abs(amount) <= MAX_NUMBER):
        problem = f"but must be finite and at most {MAX_NUMBER:g} in size"
        invalid.report(np.asarray(False), name, np.asarray(amount), problem)
    return is_usable


def is_metric_name(name: object) -> bool:
    return isinstance(name, str) and 0 < len(name) <= MAX_METRIC_NAME and name.isprintable()


def metrics(given: object, invalid: InvalidValues = _STRICT) -> dict[str, float]:
    """Validates an episode's metrics, and returns plain strings and floats. A repair leaves one out."""
    if not isinstance(given, Mapping) or len(given) > MAX_METRICS:
        raise InputError(f"metrics must be a dict of at most {MAX_METRICS} numbers")
    checked = {}
    for name, value in given.items():
        if not is_metric_name(name):
            raise InputError(
                f"the metric {name!r:.80} needs a name of 1 to {MAX_METRIC_NAME} printable characters"
            )
        field = f"metrics[{name!r}]"
        if _is_usable(field, amount := one_number(field, value, invalid), invalid):
            checked[str.__str__(name)] = amount
    return checked


def numbers(name: str, value: Any, invalid: InvalidValues = _STRICT) -> Array:
    """Converts any array-like to a numeric array, or raises `InputError`.

    If values are repaired, a None counts as a NaN, since that is what a failed reading often gives.
    """
    try:
        # A torch tensor gives numpy its values only if it has no gradient and is on the CPU.
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        if array.dtype.kind == "O":  # For example Decimals, or a pandas row of mixed types.
            kinds = (Number, np.bool_, type(None)) if invalid.repairs else (Number, np.bool_)
            array = array.astype(np.float64) if all(isinstance(x, kinds) for x in array.flat) else array
    except Exception as error:  # The value's own library converts it, and may raise anything.
        raise InputError(f"{name} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold numbers, but is {reprlib.repr(value):.80}")
    return array


def is_sequence(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, list | tuple) or (isinstance(value, Sequence) and not isinstance(value, str))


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


def shaped(leaf: Leaf, value: object, invalid: InvalidValues = _STRICT) -> Array:
    """Converts a value to an array with the leaf's shape. A one-element leaf accepts a scalar."""
    given = numbers(leaf.name, value, invalid)
    if given.shape != leaf.shape and not given.size == leaf.size <= 1:
        raise InputError(f"{leaf.name} has shape {given.shape}, but its space has {leaf.shape}")
    return given.reshape(leaf.shape)
