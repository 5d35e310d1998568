"""Converts Gymnasium spaces to plain data and back, and finds where two spaces differ."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

from rl_shared.errors import InputError, ProtocolError
from rl_shared.packing import Array

Description = dict[str, Any]
"""A space as plain data, which msgpack and JSON can both hold. docs/protocol.md gives the fields."""
Key = str | int
Path = tuple[Key, ...]
"""The keys that lead from the top of a nested space to one of its parts."""

MASK_KEY = "action_mask"
"""In a Dict observation, the entry that marks the legal choices."""

MAX_ELEMENTS = 8_000_000
MAX_DEPTH = 32
MAX_PARTS = 4096
"""The most parts in one space, counting every Dict, Tuple and leaf."""

_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_DTYPES = ("bool", "float16", "float32", "float64", *_INTEGERS)
_SUPPORTED = "Box, Discrete, MultiDiscrete, MultiBinary, Dict and Tuple"


def children(space: Space[Any], name: str) -> Iterator[tuple[Key, Space[Any], str]]:
    """Yields the key, space and name of each part of a Dict or Tuple, and nothing for any other space.

    A Dict's keys are sorted, integers before text, so the order in which a game declared them never matters.
    """
    parts: list[tuple[Any, Space[Any]]] = []
    if isinstance(space, Tuple):
        parts = list(enumerate(space.spaces))
    elif isinstance(space, Dict):
        parts = sorted(
            ((_plain_key(key, name), part) for key, part in space.spaces.items()),
            key=lambda entry: (isinstance(entry[0], str), entry[0]),
        )
    return ((key, part, f"{name}[{key!r}]") for key, part in parts)


def describe(space: object, name: str = "the space", depth: int = 0) -> Description:
    """Converts a space to plain data. Raises `InputError`, which calls it `name`, if it is not supported."""
    if depth > MAX_DEPTH:
        raise InputError(f"a space may be nested at most {MAX_DEPTH} deep")
    if isinstance(space, Dict | Tuple):
        parts = {key: describe(part, part_name, depth + 1) for key, part, part_name in children(space, name)}
        keys = {"kind": "dict", "keys": list(parts)} if isinstance(space, Dict) else {"kind": "tuple"}
        return {**keys, "spaces": list(parts.values())}
    if not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        kind = "missing" if space is None else f"a {type(space).__name__}"
        raise InputError(f"{name} is {kind}, but the supported spaces are {_SUPPORTED}")
    shape, dtype = list(space.shape or ()), np.dtype(space.dtype).name
    if dtype not in _DTYPES:
        raise InputError(f"{name} has the dtype {dtype}, but the supported ones are {', '.join(_DTYPES)}")
    if isinstance(space, Discrete):
        return {"kind": "discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
    if isinstance(space, MultiBinary):
        return {"kind": "multi_binary", "shape": shape}
    kind, fields = (
        ("box", ("low", "high")) if isinstance(space, Box) else ("multi_discrete", ("nvec", "start"))
    )
    return {"kind": kind, "shape": shape, "dtype": dtype} | {f: _compact(getattr(space, f)) for f in fields}


def build(description: Description) -> Space[Any]:
    """Builds the space for an untrusted description. Raises `ProtocolError` if the description is invalid."""
    try:
        return _Builder().build(description, depth=0)
    except (TypeError, ValueError, OverflowError) as error:
        raise ProtocolError(f"invalid space: {error}") from error


def difference(name: str, one: Space[Any], other: Space[Any]) -> tuple[str, object, object] | None:
    """Returns the name of the first field in which two spaces differ and its value in each, or None."""
    description, other_description = describe(one), describe(other)
    for field, value in description.items():
        if value == other_description[field]:
            continue
        if field == "spaces":
            if len(value) != len(other_description[field]):
                return f"the length of {name}", len(value), len(other_description[field])
            pairs = zip(children(one, name), children(other, name), strict=True)
            return next(filter(None, (difference(part_name, a, b) for (_, a, part_name), (_, b, _) in pairs)))
        if field in ("low", "high", "nvec") or (field == "start" and isinstance(value, list)):
            a, b = getattr(one, field), getattr(other, field)
            index = tuple(np.argwhere(a != b)[0])
            return f"{name}.{field}{subscript(index)}", a[index], b[index]
        return f"{name}.{field}", value, other_description[field]
    return None


def listed_values(description: Description) -> int:
    """Counts the bounds that a description lists element by element."""
    own = (len(description.get(field, ())) for field in ("low", "high", "nvec"))
    return sum(count for count in own if count > 1) + sum(map(listed_values, description.get("spaces", ())))


def subscript(index: tuple[int, ...]) -> str:
    """Formats an array index for an error message, such as `[2][0]`."""
    return "".join(f"[{i}]" for i in index)


class _Builder:
    """Builds a space and counts its parts and elements, so that a short description cannot exhaust memory."""

    def __init__(self) -> None:
        self._parts = self._elements = 0

    def build(self, description: object, depth: int) -> Space[Any]:
        self._parts += 1
        if depth > MAX_DEPTH or self._parts > MAX_PARTS:
            raise ValueError(f"a space may have at most {MAX_PARTS} parts, nested at most {MAX_DEPTH} deep")
        match description:
            case {"kind": "discrete", "n": int(n), "start": int(start), **rest} if n > 0:
                dtype = _dtype(rest.get("dtype") or "int64", _INTEGERS)
                space: Any = Discrete(n, start=start)
                # Older releases of Gymnasium have no dtype argument for Discrete.
                space.dtype, space.n, space.start = dtype, dtype.type(n), dtype.type(start)
                built: Space[Any] = space
                return built
            case {"kind": "box", "shape": shape, "dtype": dtype, "low": list(low), "high": list(high)}:
                shape, dtype = self._shape(shape), _dtype(dtype, _DTYPES)
                low = [-math.inf if bound is None else bound for bound in low]
                high = [math.inf if bound is None else bound for bound in high]
                lows, highs = _expand(low, shape, dtype), _expand(high, shape, dtype)
                if not (lows <= highs).all():  # Older releases of Gymnasium accept a NaN bound.
                    raise ValueError("each low must be a number, and no more than its high")
                return Box(lows, highs, shape, dtype.type)
            case {
                "kind": "multi_discrete",
                "shape": shape,
                "dtype": dtype,
                "nvec": list(n),
                "start": list(start),
            }:
                shape, dtype = self._shape(shape), _dtype(dtype, _INTEGERS)
                if not all(type(count) is int and count > 0 for count in n):
                    raise ValueError("nvec must be positive integers")
                return MultiDiscrete(_expand(n, shape, dtype), dtype.type, start=_expand(start, shape, dtype))
            case {"kind": "multi_binary", "shape": list(shape)} if all(shape):
                shape = self._shape(shape)
                return MultiBinary(shape[0] if len(shape) == 1 else shape)
            case {"kind": "tuple", "spaces": list(parts)}:
                return Tuple([self.build(part, depth + 1) for part in parts])
            case {"kind": "dict", "keys": list(keys), "spaces": list(parts)}:
                if not all(type(key) in (str, int) for key in keys) or len(set(keys)) != len(parts):
                    raise ValueError("a dict needs one key for each space, all different, text or integers")
                return Dict(list(zip(keys, [self.build(part, depth + 1) for part in parts], strict=True)))
        kind = description.get("kind") if isinstance(description, dict) else None
        raise ValueError(f"unknown or incomplete space of kind {kind!r:.40}")

    def _shape(self, shape: Any) -> tuple[int, ...]:
        if len(shape) > 8 or not all(type(n) is int and n >= 0 for n in shape):
            raise ValueError("shape must be at most 8 integers, none negative")
        self._elements += math.prod(shape)
        if self._elements > MAX_ELEMENTS:
            raise ValueError(f"a space may have at most {MAX_ELEMENTS:,} elements")
        return tuple(shape)


def _plain_key(key: object, name: str) -> Key:
    if isinstance(key, str):
        return str.__str__(key)  # This gives a string enum member's value, where str() gives its name.
    if isinstance(key, int | np.integer):
        return int(key)
    raise InputError(f"{name} has the key {key!r:.40}, but a Dict's keys must be text or integers")


def _dtype(name: Any, allowed: tuple[str, ...]) -> np.dtype[Any]:
    if name not in allowed:
        raise ValueError(f"dtype must be one of {', '.join(allowed)}")
    dtype: np.dtype[Any] = np.dtype(name)
    return dtype


def _compact(values: Array) -> list[float | None]:
    """Lists the values, or only one if all are equal. An infinity becomes None, because JSON has none."""
    flat = values.ravel()
    return [None if math.isinf(v) else v for v in (flat[:1] if (flat == flat[:1]).all() else flat).tolist()]


def _expand(values: list[float], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return np.broadcast_to(np.array(values, dtype), math.prod(shape)).reshape(shape).copy()
