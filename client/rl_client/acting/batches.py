"""Validates the observations and masks of many agents, given as a list or as a vector environment's batch.

They are first checked all at once. If that finds anything amiss they are checked one by one, as single calls
would check them. So errors and repairs are the same, and an error can name its agent.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Dict, MultiDiscrete, Space, Tuple

from rl_client.acting import inputs
from rl_client.acting.context import EpisodeContext
from rl_client.errors import BatchInputError
from rl_shared.errors import InputError
from rl_shared.packing import Array
from rl_shared.spaces.description import MASK_KEY, children


class CheckedBatch(NamedTuple):
    """What n agents have seen, copied into the wire's form."""

    records: list[bytes]
    legal: Array | None
    """[n, choices], or None if no agent has a mask."""


def check(context: EpisodeContext, observations: Any, masks: Any, count: int) -> CheckedBatch:
    """Raises `InputError`, with the agent's index, for the first observation or mask that is invalid."""
    game = context.spaces.game
    if isinstance(observations, Mapping) and not isinstance(game.observation, Dict):
        raise InputError("observations is a dict, but must be a list with an entry for each episode")
    observations = _as_list_or_batch(observations, "observations", count, isinstance(game.observation, Tuple))
    if masks is not None:
        masks = _as_list_or_batch(masks, "masks", count, _are_masks_by_part(masks, game.action))
        masks = None if isinstance(masks, list) and all(each is None for each in masks) else masks
    if not count:
        return CheckedBatch([], None)
    if context.select is not None:
        observations = [context.select(each) for each in rows(observations, count)]
    at_once = _check_at_once(context, observations, masks, count) if count > 1 else None
    return at_once or _check_each(context, rows(observations, count), rows(masks, count))


def rows(batch: Any, count: int) -> list[Any]:
    """Splits a batch into one value for each agent. Dicts and tuples hold a batch of each of their parts."""
    if batch is None:
        return [None] * count
    if not isinstance(batch, Mapping | tuple):
        return list(batch)
    parts = [rows(each, count) for each in (batch.values() if isinstance(batch, Mapping) else batch)]
    by_agent = list(zip(*parts, strict=True)) or [()] * count
    return by_agent if isinstance(batch, tuple) else [dict(zip(batch, x, strict=True)) for x in by_agent]


def row_bytes(array: Array) -> list[bytes]:
    """Returns the bytes of each row of [n, ...]."""
    if not array.size:
        return [b""] * len(array)
    whole: list[bytes] = np.frombuffer(array.tobytes(), f"V{array.nbytes // len(array)}").tolist()
    return whole


def _are_masks_by_part(masks: Any, action: Space[Any]) -> bool:
    """Whether a tuple has the masks of all agents for each part of the action.

    A vector environment's `call("action_masks")` gives a tuple too, but with a flat mask for each agent.
    """
    if not (isinstance(masks, tuple) and isinstance(action, Tuple | MultiDiscrete) and action.shape != ()):
        return False
    is_flat = (inputs.is_sequence(each) and all(map(np.isscalar, each)) for each in masks)
    return len(masks) == len(action) and not any(is_flat)


def _as_list_or_batch(value: Any, name: str, count: int, has_parts: bool) -> Any:
    """A tuple is a batch of each part if `has_parts` is set, and otherwise stands for a list."""
    if isinstance(value, Sequence | Iterator) and not isinstance(value, str):
        value = value if isinstance(value, tuple) and has_parts else list(value)
    _require_length(value, name, count)
    return value


def _require_length(batch: Any, name: str, count: int, *, is_part: bool = False) -> None:
    if isinstance(batch, Mapping | tuple):
        for key, part in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
            _require_length(part, f"{name}[{key!r}]", count, is_part=True)
        return
    if isinstance(batch, list) or getattr(batch, "ndim", 0) > 0:
        if len(batch) != count:
            raise InputError(f"{name} has {len(batch)} entries, but there are {count} episodes")
    elif not (batch is None and is_part):
        raise InputError(
            f"{name} is a {type(batch).__name__}, but must be a list with an entry for each episode"
        )


def _check_at_once(context: EpisodeContext, observations: Any, masks: Any, count: int) -> CheckedBatch | None:
    """Returns None unless everything is valid, and in a usual form."""
    game = context.spaces.game
    try:
        columns = _columns(game.observation, observations)
    except (InputError, TypeError):  # A part that is None cannot be iterated.
        return None
    if (records := context.inputs.observations(columns, count)) is None:
        return None
    sources = [] if masks is None else [masks]
    if context.masks.has_entry:
        is_list = not isinstance(observations, Mapping)
        sources.append([each[MASK_KEY] for each in observations] if is_list else observations[MASK_KEY])
    if any(isinstance(each, tuple) for each in sources):  # Its parts could pass for the agents.
        return None
    legal = context.masks.legal_rows(sources, count) if sources else None
    return None if sources and legal is None else CheckedBatch(row_bytes(records), legal)


def _columns(space: Space[Any], observations: Any) -> list[Any]:
    """Returns the values of all agents for each leaf. Any part of a batch may be a list by agent."""
    if not isinstance(space, Dict | Tuple):
        if isinstance(observations, Mapping | tuple):
            raise InputError("a leaf has no parts")
        return [observations]
    if not isinstance(observations, Mapping | tuple):
        return list(zip(*(inputs.split(space, each, "") for each in observations), strict=True))
    parts = {key: part for key, part, _ in children(space, "")}
    given = dict(observations.items() if isinstance(observations, Mapping) else enumerate(observations))
    if given.keys() != parts.keys() or isinstance(observations, tuple) != isinstance(space, Tuple):
        raise InputError("the batch is not nested like its space")
    return [column for key, part in parts.items() for column in _columns(part, given[key])]


def _check_each(context: EpisodeContext, observations: list[Any], masks: list[Any]) -> CheckedBatch:
    records, legal = [], []
    for index, (observation, mask) in enumerate(zip(observations, masks, strict=True)):
        try:
            records.append(context.inputs.observation(observation))
            legal.append(context.masks.legal(observation, mask))
        except InputError as error:
            raise BatchInputError(index, str(error)) from None
    if all(each is None for each in legal):
        return CheckedBatch(records, None)
    everything = np.ones(context.spaces.actions.choices, bool)
    return CheckedBatch(records, np.array([everything if each is None else each for each in legal]))
