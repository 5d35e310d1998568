"""Converts action masks, in any of the forms that games use, to one flat boolean array."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Space, Tuple

from rl_client.acting.inputs import is_sequence, numbers, require
from rl_shared.errors import InputError
from rl_shared.packing import Array
from rl_shared.spaces.description import children, subscript
from rl_shared.spaces.layout import MASK_KEY, ActionLayout, Spaces


class Masks:
    """Validates and combines action masks. It is immutable, so any thread may use it."""

    def __init__(self, spaces: Spaces) -> None:
        self._spaces = spaces
        self._layout = layout = spaces.actions
        # A MultiBinary's bits are branches too, but a game's mask has no entries for them.
        self._maskable = np.concatenate([np.full(x.counts.sum(), not x.is_binary) for x in layout.leaves])

    def legal(self, observation: Any, mask: object) -> Array | None:
        """Returns [choices], true where both `mask` and the observation's `action_mask` entry allow a choice.

        Returns None if there is neither. Raises `InputError` if a branch is left with no legal choice.
        """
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
        has_legal_choice = np.logical_or.reduceat(legal, self._layout.offsets)
        if not has_legal_choice.all():
            branch = _branch_name(self._layout, int(has_legal_choice.argmin()))
            raise InputError(
                f"{' with '.join(given)} is all zeros for {branch}, but one choice must be legal"
            )
        return legal


def _flat(space: Space[Any], value: Any, name: str) -> Array:
    """Flattens a mask that is flat or nested like the space. None allows every choice of its part."""
    if (parts := _parts(space, value, name)) is not None:
        return np.concatenate(
            [np.ones(0, bool), *(_flat(part, value, part_name) for part, value, part_name in parts)]
        )
    size = _size(space)
    if value is None:
        return np.ones(size, bool)
    given = numbers(name, value)
    if given.size != size:
        raise InputError(f"{name} has shape {given.shape}, but needs one entry for each choice: {(size,)}")
    require((given == 0) | (given == 1), name, given, "but must be 1 (legal) or 0 (illegal)")
    return given.astype(bool).ravel()


def _parts(space: Space[Any], value: Any, name: str) -> list[tuple[Space[Any], Any, str]] | None:
    """Returns the space, mask and name of each part of a nested mask, or None if the mask is flat."""
    if isinstance(space, Dict) and isinstance(value, Mapping):
        if unknown := [key for key in value if key not in space.spaces]:
            raise InputError(f"{name} has the key {unknown[0]!r}, which is not in the action space")
        return [(part, value.get(key), part_name) for key, part, part_name in children(space, name)]
    if not (is_sequence(value) and any(x is None or is_sequence(x) or isinstance(x, Mapping) for x in value)):
        return None
    if isinstance(space, MultiDiscrete) and space.nvec.ndim:
        space = Tuple(
            MultiDiscrete(counts) if np.ndim(counts) else Discrete(int(counts)) for counts in space.nvec
        )
    if not isinstance(space, Tuple):
        return None
    if len(value) != len(space):
        raise InputError(f"{name} has {len(value)} parts, but that part of the action has {len(space)}")
    return [(part, value[index], part_name) for index, part, part_name in children(space, name)]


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
