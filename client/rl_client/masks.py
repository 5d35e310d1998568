"""Which choices are legal, from any of the ways in which games write that."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Space, Tuple

from rl_client.inputs import is_sequence, numbers, require
from rl_shared.errors import InputError
from rl_shared.layout import MASK_KEY, ActionLayout, Spaces
from rl_shared.packing import Array
from rl_shared.spaces import children, subscript


class Masks:
    def __init__(self, spaces: Spaces) -> None:
        self._spaces = spaces
        self._layout = layout = spaces.actions
        # A MultiBinary's bits are branches too, but no mask has entries for them.
        self._maskable = np.concatenate([np.full(x.counts.sum(), not x.is_binary) for x in layout.leaves])

    def legal(self, observation: Any, mask: object) -> Array | None:
        """[choices], true where both `mask` and the observation's own entry allow. None without either."""
        given = {} if mask is None else {"mask": mask}
        if self._spaces.has_mask_entry:
            given[f"observation[{MASK_KEY!r}]"] = observation[MASK_KEY]
        if not given:
            return None
        if not self._layout.maskable:
            raise InputError("a mask needs a Discrete or MultiDiscrete in the action space")
        legal = np.ones(self._layout.choices, bool)
        for name, value in given.items():
            legal[self._maskable] &= _flat(self._spaces.action, value, name)
        possible = np.logical_or.reduceat(legal, self._layout.offsets)
        if not possible.all():
            branch = _branch_name(self._layout, int(possible.argmin()))
            raise InputError(
                f"{' with '.join(given)} is all zeros for {branch}, but one choice must be legal"
            )
        return legal


def _flat(space: Space[Any], value: Any, name: str) -> Array:
    """`value` is flat, or nested like the space, with None for a part that is free."""
    if isinstance(space, Dict | Tuple):
        inside = list(children(space, name))
        parts = [(part, inner) for _, part, inner in inside]
        if isinstance(value, Mapping) and isinstance(space, Dict):
            if unknown := [key for key in value if key not in space.spaces]:
                raise InputError(f"{name} has the key {unknown[0]!r}, which is not in the action space")
            value = [value.get(key) for key, _, _ in inside]
            return _joined(parts, value)
        nests = isinstance(space, Tuple)
    elif nests := isinstance(space, MultiDiscrete) and space.nvec.ndim > 0:
        branches = [MultiDiscrete(n) if np.ndim(n) else Discrete(int(n)) for n in getattr(space, "nvec")]  # noqa: B009
        parts = [(branch, f"{name}[{i}]") for i, branch in enumerate(branches)]
    size = _size(space)
    if value is None:
        return np.ones(size, bool)
    if (
        nests
        and is_sequence(value)
        and any(part is None or is_sequence(part) or isinstance(part, Mapping) for part in value)
    ):
        if len(value) != len(parts):
            raise InputError(f"{name} has {len(value)} parts, but that part of the action has {len(parts)}")
        return _joined(parts, value)
    given = numbers(name, value)
    if given.size != size:
        raise InputError(f"{name} has shape {given.shape}, but needs one entry for each choice: {(size,)}")
    require((given == 0) | (given == 1), name, given, "but must be 1 (legal) or 0 (illegal)")
    return given.astype(bool).ravel()


def _joined(parts: list[tuple[Space[Any], str]], values: Any) -> Array:
    flat = (_flat(part, value, name) for (part, name), value in zip(parts, values, strict=True))
    return np.concatenate([np.ones(0, bool), *flat])


def _size(space: Space[Any]) -> int:
    if isinstance(space, Discrete | MultiDiscrete):
        return int(space.n if isinstance(space, Discrete) else space.nvec.sum())
    return sum(_size(part) for _, part, _ in children(space, ""))


def _branch_name(layout: ActionLayout, branch: int) -> str:
    return [
        leaf.name + subscript(index)
        for leaf in layout.leaves
        if not leaf.is_box
        for index in np.ndindex(leaf.shape)
    ][branch]
