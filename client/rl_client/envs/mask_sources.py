"""Collects the masks that an environment gives outside of its observation."""

from collections.abc import Mapping
from typing import Any

from rl_client.acting.invalid import InvalidValues
from rl_client.acting.masks import Masks
from rl_client.envs.wrappers import layers
from rl_shared.errors import InputError
from rl_shared.packing import Array
from rl_shared.spaces.description import MASK_KEY
from rl_shared.spaces.layout import Spaces
from rl_shared.spaces.old_gym import to_gymnasium


class MaskSources:
    """Reads `info["action_mask"]` and `action_masks()`. The thread that made the game owns it.

    It warns once if a wrapper makes a mask unusable.
    """

    def __init__(self, env: Any, spaces: Spaces, invalid: InvalidValues) -> None:
        self._masks, self._invalid = Masks(spaces, invalid), invalid
        self._has_choices, every = bool(spaces.actions.choices), layers(env)
        self._owner = next((each for each in every if hasattr(each, "action_masks")), None)
        self._entry_is_hidden = any(map(_has_mask_entry, every)) and not _has_mask_entry(env)
        self._actions_are_changed = any(
            to_gymnasium(getattr(each, "action_space", spaces.action)) != spaces.action for each in every
        )

    def read(self, info: Mapping[str, object]) -> Array | None:
        """Returns [choices], true where every source allows a choice, or None if there is no mask."""
        if not self._has_choices:
            return None
        given = {f"info[{MASK_KEY!r}]": info.get(MASK_KEY)}
        if self._owner is not None:
            method = self._owner.action_masks
            given["action_masks()"] = method() if callable(method) else method
        try:
            mask = self._masks.combine({name: each for name, each in given.items() if each is not None})
        except InputError as error:
            if not self._actions_are_changed:
                raise
            _warn(
                self._invalid, f"changes the action space, and {error}", "Give that wrapper a mask of its own"
            )
            return None
        if mask is None and self._entry_is_hidden:
            warn_of_hidden_mask(self._invalid)
        return mask


def warn_of_hidden_mask(invalid: InvalidValues) -> None:
    _warn(invalid, f"removes {MASK_KEY!r} from the observation", "Nested observations need no flattening")


def _warn(invalid: InvalidValues, cause: str, advice: str) -> None:
    invalid.warn_once(MASK_KEY, f"A wrapper {cause}, so illegal actions may be chosen. {advice}.")


def _has_mask_entry(env: object) -> bool:
    parts = getattr(getattr(env, "observation_space", None), "spaces", None)
    return isinstance(parts, Mapping) and MASK_KEY in parts
