"""Gymnasium spaces as plain data, and the check that two sides mean the same ones."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Box, Discrete, Space

from rl_shared.errors import InputError, ProtocolError
from rl_shared.packing import Array

Description = dict[str, Any]

if TYPE_CHECKING:  # Discrete takes a type argument only in recent releases of Gymnasium.
    ActionSpace = Box | Discrete[Any]

MAX_ELEMENTS = 1 << 18
_DTYPES = (
    *("bool", "float16", "float32", "float64"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)


@dataclass(frozen=True)
class Spaces:
    """What a policy sees and what it may do."""

    observation: Box
    action: "ActionSpace"

    @classmethod
    def of(cls, observation: object, action: object) -> "Spaces":
        if not isinstance(observation, Box):
            raise InputError(f"observation_space is {_kind(observation)}, but only Box is supported")
        if not isinstance(action, Box | Discrete):
            raise InputError(f"action_space is {_kind(action)}, but only Discrete and Box are supported")
        for name, space in (("observation_space", observation), ("action_space", action)):
            if not 1 <= width(space) <= MAX_ELEMENTS:
                raise InputError(f"{name} has {width(space):,} elements; the range is 1 to {MAX_ELEMENTS:,}")
        return cls(observation, action)


def width(space: "ActionSpace") -> int:
    """The elements of a Box, or the choices of a Discrete."""
    return int(space.n) if isinstance(space, Discrete) else math.prod(space.shape)


def describe(space: object) -> Description:
    if isinstance(space, Discrete):
        return {"kind": "discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, Box):
        return {
            "kind": "box",
            "shape": list(space.shape),
            "dtype": space.low.dtype.name,
            "low": _shortest(space.low),
            "high": _shortest(space.high),
        }
    raise InputError(f"the space is {_kind(space)}, but only Box and Discrete are supported")


def build(description: Description) -> Space[Any]:
    """The inverse of `describe`, for a description that came over the wire."""
    try:
        match description:
            case {"kind": "discrete", "n": int(n), "start": int(start)} if n > 0:
                return Discrete(n, start=start)
            case {"kind": "box", "shape": list(shape), "dtype": dtype, "low": list(low), "high": list(high)}:
                if dtype not in _DTYPES:
                    raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}")
                if len(shape) > 8 or not all(type(n) is int and n > 0 for n in shape):
                    raise ValueError("shape must be at most 8 positive integers")
                if math.prod(shape) > MAX_ELEMENTS:
                    raise ValueError(f"a Box may have at most {MAX_ELEMENTS:,} elements")
                return Box(_expand(low, shape, dtype), _expand(high, shape, dtype), dtype=dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise ProtocolError(f"invalid space: {error}") from error
    raise ProtocolError(f"unknown or incomplete space of kind {description.get('kind')!r:.40}")


def difference(name: str, client: Space[Any], server: Space[Any]) -> str | None:
    """Names the first field in which two spaces differ."""
    ours, theirs = describe(client), describe(server)
    for field in ours:
        mine, other = ours[field], theirs[field]
        if mine != other:
            if field in ("low", "high"):
                bounds = getattr(client, field), getattr(server, field)
                index = tuple(np.argwhere(bounds[0] != bounds[1])[0])
                field, mine, other = field + subscript(index), bounds[0][index], bounds[1][index]
            return f"{name}.{field} is {mine!s} on this client, but {other!s} on the server"
    return None


def subscript(index: tuple[int, ...]) -> str:
    return "".join(f"[{i}]" for i in index)


def _kind(space: object) -> str:
    return "missing" if space is None else f"a {type(space).__name__}"


def _shortest(bound: Array) -> list[float]:
    flat = bound.ravel()
    values: list[float] = (flat[:1] if (flat == flat[:1]).all() else flat).tolist()
    return values


def _expand(values: list[float], shape: list[int], dtype: str) -> Array:
    return np.broadcast_to(np.array(values, dtype), math.prod(shape)).reshape(shape).copy()
