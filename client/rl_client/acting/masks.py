"""Converts action masks, in any of the forms that games use, to one flat boolean array."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Space, Tuple

from rl_client.acting.inputs import is_sequence, numbers
from rl_client.acting.invalid import InvalidValues, all_true
from rl_shared.errors import InputError
from rl_shared.packing import Array
from rl_shared.spaces.description import MASK_KEY, Path, children
from rl_shared.spaces.layout import ActionLayout, Spaces

_ENTRY = f"observation[{MASK_KEY!r}]"
_BIT_CHOICES = np.array([[True, False], [True, True]])
"""The legal values of a bit, by its one entry: 0 keeps it off, and 1 lets it be either."""
_GYMNASIUM_BIT_CHOICES = np.array([[True, False], [False, True], [True, True]])
"""The same for a mask that has a 2, as in `MultiBinary.sample`: 0 and 1 force that value, and 2 is free."""


class Masks:
    """Validates and combines action masks. Any thread may use it."""

    def __init__(self, spaces: Spaces, invalid: InvalidValues | None = None) -> None:
        self._space, self._layout, self.has_entry = spaces.action, spaces.actions, spaces.has_mask_entry
        self._invalid = invalid or InvalidValues()
        # The repairs of the observation's entry are counted when the observation is checked.
        self._entry_invalid = InvalidValues("repair" if self._invalid.repairs else "raise", silent=True)
        self._part_layouts: dict[Path, ActionLayout] = {(): self._layout}

    def legal(self, observation: Any, mask: object) -> Array | None:
        """Returns [choices], true where a choice may be sampled, or None if there is no mask."""
        return self.with_idle_branches(self.allowed(observation, mask))

    def legal_rows(self, masks: Sequence[object], count: int) -> Array | None:
        """Does the same for `count` agents, if each of `masks` is [count, choices] and valid.

        Otherwise it returns None, and `legal` must be called for each agent.
        """
        allowed = np.ones((count, self._layout.choices), bool)
        for each in masks:
            try:
                given = numbers("masks", each)
            except InputError:
                return None
            if given.shape != allowed.shape or not all_true((given == 0) | (given == 1)):
                return None
            allowed &= given != 0
        return self.with_idle_branches(allowed) if np.all(allowed.any(axis=1)) else None

    def with_idle_branches(self, allowed: Array | None) -> Array | None:
        """Makes the first choice legal, in place, in each branch of which nothing is allowed.

        With one legal choice its log-probability and its entropy are 0, so it adds nothing to any loss.
        """
        if allowed is not None and self._layout.branches > 1:
            offsets = self._layout.offsets
            allowed[..., offsets] |= ~np.logical_or.reduceat(allowed, offsets, axis=-1)
        return allowed

    def allowed(self, observation: Any, mask: object) -> Array | None:
        """Returns [choices], true where both `mask` and the observation's `action_mask` entry allow a choice.

        Returns None if there is neither. Raises `InputError` if they allow nothing at all.
        """
        if mask is None and not self.has_entry:
            return None
        given = {} if mask is None else {"mask": mask}
        if self.has_entry:
            given[_ENTRY] = observation[MASK_KEY]
        return self.combine(given)

    def combine(self, masks: Mapping[str, object]) -> Array | None:
        """Does the same for any masks, by the names that error messages give them."""
        if not masks:
            return None
        if not self._layout.choices:
            raise InputError("a mask needs a Discrete, MultiDiscrete or MultiBinary in the action space")
        allowed = np.ones(self._layout.choices, bool)
        for name, value in masks.items():
            invalid = self._entry_invalid if name == _ENTRY else self._invalid
            allowed &= self._flat(self._space, (), value, name, invalid)
        if not allowed.any():
            raise InputError(f"{' with '.join(masks)} is all zeros, but one choice must be legal")
        return allowed

    def _flat(self, space: Space[Any], path: Path, value: Any, name: str, invalid: InvalidValues) -> Array:
        """Flattens a mask that is flat or nested like the space. None allows every choice of its part."""
        if (parts := _parts(space, value, name)) is not None:
            flat = (self._flat(part, (*path, key), mask, at, invalid) for key, part, mask, at in parts)
            return np.concatenate([np.ones(0, bool), *flat])
        if path not in self._part_layouts:
            self._part_layouts[path] = ActionLayout(space)
        layout = self._part_layouts[path]
        if value is None:
            return np.ones(layout.choices, bool)
        given = numbers(name, value, invalid)
        if (per_bit := layout.mask_sizes.get(given.size)) is None:
            raise InputError(f"{name} has shape {given.shape}, but needs {layout.mask_needs}")
        if per_bit == 2:
            return _whole_numbers(given, 1, name, invalid).astype(bool)
        return self._with_bits(layout, given, per_bit, name, invalid)

    def _with_bits(
        self, layout: ActionLayout, given: Array, per_bit: int, name: str, invalid: InvalidValues
    ) -> Array:
        """Expands a flat mask that has one entry, or none, for each bit of a MultiBinary."""
        is_bit = layout.is_bit
        is_bit_entry = np.delete(is_bit, np.flatnonzero(is_bit)[:: 1 + per_bit])
        entries = _whole_numbers(given, 1 + is_bit_entry.reshape(given.shape), name, invalid)
        bit_choices = _GYMNASIUM_BIT_CHOICES if (entries == 2).any() else _BIT_CHOICES
        allowed = np.ones(layout.choices, bool)
        allowed[~is_bit] = entries[~is_bit_entry]
        if per_bit:
            allowed[is_bit] = bit_choices[entries[is_bit_entry].astype(int)].ravel()
        return allowed


def _whole_numbers(given: Array, largest: Array | int, name: str, invalid: InvalidValues) -> Array:
    """Returns a mask's entries, flat, once each is from 0 to `largest`. A repair gives 0 or 1."""
    if given.dtype != bool and not all_true(valid := (given == 0) | (given == 1) | (given == largest)):
        invalid.report(valid, name, given, "but must be 1 (legal) or 0 (illegal)")
        given = np.where(valid, given, given > 0.5)
    return given.ravel()


def _parts(space: Space[Any], value: Any, name: str) -> list[tuple[Any, Space[Any], Any, str]] | None:
    """Returns the key, space, mask and name of each part of a nested mask, or None if the mask is flat."""
    if isinstance(space, Dict) and isinstance(value, Mapping):
        if unknown := [key for key in value if key not in space.spaces]:
            raise InputError(f"{name} has the key {unknown[0]!r}, which is not in the action space")
        return [(key, part, value.get(key), part_name) for key, part, part_name in children(space, name)]
    if not (isinstance(space, MultiDiscrete | Tuple) and is_sequence(value) and any(map(_is_part, value))):
        return None
    if isinstance(space, MultiDiscrete):
        if not space.nvec.ndim:
            return None
        space = Tuple(
            MultiDiscrete(counts) if np.ndim(counts) else Discrete(int(counts)) for counts in space.nvec
        )
    if len(value) != len(space):
        raise InputError(f"{name} has {len(value)} parts, but that part of the action has {len(space)}")
    return [(index, part, value[index], part_name) for index, part, part_name in children(space, name)]


def _is_part(item: object) -> bool:
    return item is None or is_sequence(item) or isinstance(item, Mapping) or getattr(item, "ndim", 0) > 0
