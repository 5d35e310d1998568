"""Applies `model.critic_only` to a policy's spaces."""

from typing import Any

from gymnasium import Space

from rl_server.config.settings import ModelSettings
from rl_shared.errors import InputError
from rl_shared.spaces import fields
from rl_shared.spaces.description import MASK_KEY, Path
from rl_shared.spaces.layout import Spaces

_SETTING = "model.critic_only"


def critic_only_fields(spaces: Spaces, settings: ModelSettings) -> frozenset[Path]:
    """Returns the paths of the fields that the actor must not see. Raises `InputError` for a wrong name."""
    # The names are those of the game's own fields, which keep their paths when frames are stacked.
    hidden = fields.find(spaces.game.observation, settings.critic_only, _SETTING)
    if () in hidden:
        raise InputError(f"{_SETTING} names every field of the observation, which leaves the actor nothing")
    if spaces.has_mask_entry and any(path[0] == MASK_KEY for path in hidden):
        raise InputError(f"{_SETTING} names {MASK_KEY!r}, which a shipped game needs in order to act")
    return hidden


def actor_space(spaces: Spaces, settings: ModelSettings) -> Space[Any]:
    """Returns the space of what the actor sees."""
    return fields.space_without(spaces.observation, critic_only_fields(spaces, settings))
