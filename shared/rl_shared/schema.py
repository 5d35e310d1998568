"""Converts between dataclasses and the plain data of msgpack or JSON. Messages and stored files both use it.

A dataclass is its own schema. Fields at their default are left out, unknown fields are ignored, and a value
of the wrong type is a `ProtocolError` that names the field.
"""

import dataclasses
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from rl_shared.errors import ProtocolError

MAX_ENTRIES = 1 << 16
"""The most entries in one array or map. There is a limit because each entry is checked in Python."""
_TYPE_NAMES = {int: "an integer", float: "a number", str: "a string", bytes: "binary", bool: "a boolean"}


@cache
def _schema(kind: type) -> list[tuple[str, Any, object]]:
    """Returns the name, type and default of each field of a dataclass."""
    hints = get_type_hints(kind)
    return [
        (
            f.name,
            hints[f.name],
            f.default if f.default_factory is dataclasses.MISSING else f.default_factory(),
        )
        for f in dataclasses.fields(kind)
    ]


def fields(value: Any) -> dict[str, object]:
    """Returns the fields of a dataclass instance that differ from their defaults, by name."""
    kind: type = type(value)
    return {name: item for name, _, default in _schema(kind) if (item := getattr(value, name)) != default}


def read(kind: Any, value: Any, path: str) -> Any:
    """Validates plain data and converts it to the type `kind`. `path` names the value in error messages."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin is UnionType:
        return None if value is None else read(arguments[0], value, path)
    if origin is tuple:
        _expect(isinstance(value, list), path, "an array")
        _expect(len(value) <= MAX_ENTRIES, path, f"at most {MAX_ENTRIES:,} long")
        return tuple(read(arguments[0], item, f"{path}[]") for item in value)
    if origin is dict:
        _expect(isinstance(value, dict) and all(type(key) is str for key in value), path, "a map of strings")
        return {key: read(arguments[1], item, f"{path}.{key:.40}") for key, item in value.items()}
    if kind in _TYPE_NAMES:
        value = float(value) if kind is float and type(value) is int else value
        _expect(type(value) is kind, path, _TYPE_NAMES[kind])
        _expect(kind is not int or value >= 0, path, "zero or more")
        return value
    _expect(isinstance(value, dict), path, "a map")
    present = {
        name: read(hint, value.get(name), f"{path}.{name}")
        for name, hint, default in _schema(kind)
        if value.get(name) is not None or default is dataclasses.MISSING
    }
    return kind(**present)


def _expect(condition: bool, path: str, what: str) -> None:
    if not condition:
        raise ProtocolError(f"{path} must be {what}")
