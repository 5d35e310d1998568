"""Finds the parts of a nested observation by name, and leaves them out of its space or of its values.

A field's name is the keys that lead to it, joined by dots: `enemy.cards`, or `1` for a Tuple's second part.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from gymnasium.spaces import Dict, Space, Tuple

from rl_shared.errors import InputError
from rl_shared.spaces.description import Path, children


def find(space: Space[Any], names: Collection[str], source: str) -> frozenset[Path]:
    """Returns the paths of the named fields, of all their parts, and of any field that they fill entirely.

    Raises `InputError` for a name that is not in the space. `source` says where the names came from.
    """
    known = {".".join(map(str, path)): path for path in _paths(space, ()) if path}
    if unknown := [name for name in names if name not in known]:
        fields = f"Its fields are {', '.join(known):.500}" if known else "Only a Dict or a Tuple has fields"
        raise InputError(f"{source} names {unknown[0]!r}, which is not in the observation. {fields}")
    return frozenset(_covered(space, (), {known[name] for name in names}))


def space_without(space: Space[Any], paths: Collection[Path], path: Path = ()) -> Space[Any]:
    """Returns the space without the fields that `find` gave. In a Tuple, the later parts move up."""
    if not (paths and isinstance(space, Dict | Tuple)):
        return space
    kept = [
        (key, space_without(part, paths, (*path, key)))
        for key, part, _ in children(space, "")
        if (*path, key) not in paths
    ]
    return Dict(kept) if isinstance(space, Dict) else Tuple(part for _, part in kept)  # type: ignore[arg-type]


def value_without(value: Any, space: Space[Any], paths: Collection[Path], path: Path = ()) -> Any:
    """Removes those fields from a value of the whole `space`. The value may lack any of them already."""
    parts = {key: part for key, part, _ in children(space, "")}
    kept = [key for key in parts if (*path, key) not in paths]

    def inner(key: Any, item: Any) -> Any:
        return value_without(item, parts[key], paths, (*path, key)) if key in parts else item

    if isinstance(space, Dict) and isinstance(value, Mapping):
        return {key: inner(key, item) for key, item in value.items() if (*path, key) not in paths}
    if isinstance(space, Tuple) and isinstance(value, Sequence) and len(value) in (len(parts), len(kept)):
        items = dict(zip(parts if len(value) == len(parts) else kept, value, strict=True))
        return [inner(key, items[key]) for key in kept]
    return value


def _paths(space: Space[Any], path: Path) -> Iterator[Path]:
    yield path
    for key, part, _ in children(space, ""):
        yield from _paths(part, (*path, key))


def _covered(space: Space[Any], path: Path, named: Collection[Path]) -> set[Path]:
    if path in named:
        return set(_paths(space, path))
    parts = {(*path, key): part for key, part, _ in children(space, "")}
    covered = {each for at, part in parts.items() for each in _covered(part, at, named)}
    return covered | {path} if parts and covered >= parts.keys() else covered
