"""Adapts a Gymnasium vector environment, in each of the ways that it may reset a finished environment.

NextStep   the step that ends an episode gives its last observation; the next ignores its action and resets
SameStep   that step gives the next episode's first observation, and the last one is in its info
Disabled   the caller resets those that have finished
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Dict
from gymnasium.vector.utils import concatenate, create_empty_array

from rl_client.acting.batches import rows
from rl_client.acting.invalid import InvalidValues
from rl_client.acting.masks import Masks
from rl_client.envs.many.events import ONLY_AGENT, Event, Kind, Options, ending
from rl_client.envs.mask_sources import warn_of_hidden_mask
from rl_client.envs.viewer import Viewer
from rl_shared.errors import InputError
from rl_shared.spaces.description import MASK_KEY
from rl_shared.spaces.layout import Spaces

_IS_BEFORE_1_0 = gymnasium.__version__.startswith("0.")


class VectorGame:
    """A vector environment as a `Game`. The viewer follows its first environment."""

    possible_agents: Sequence[Hashable] = (ONLY_AGENT,)

    def __init__(self, env: Any, invalid: InvalidValues, viewer: Viewer) -> None:
        self._env, self._count, self._viewer = env, int(env.num_envs), viewer
        self._spaces = Spaces(env.single_observation_space, env.single_action_space)
        self._masks, self._mode = Masks(self._spaces, invalid), _autoreset_mode(env)
        call = None if _IS_BEFORE_1_0 else getattr(env.unwrapped, "call", None)
        # Calling a method that they lack would end the processes of an AsyncVectorEnv.
        self._has_mask_methods = call is not None and all(call("has_wrapper_attr", "action_masks"))
        inner = env.unwrapped.single_observation_space
        if isinstance(inner, Dict) and MASK_KEY in inner.spaces and self._spaces.mask_entries is None:
            warn_of_hidden_mask(invalid)
        self._acting: list[int] = []
        self._actions: list[Any] = [None] * self._count
        """The latest of each environment. One that is about to be reset gets it again, and ignores it."""

    def spaces(self, agent: Hashable) -> Spaces:
        return self._spaces

    def reset(self, seed: int | None, options: Options) -> list[Event]:
        self._options, given = options, self._checked(options(range(self._count)))
        observations, info = self._env.reset(seed=seed, **({"options": given} if given else {}))
        self._viewer.show()
        self._acting = list(range(self._count))
        return self._turns(observations, [0.0] * self._count, [info] * self._count)

    def step(self, actions: Sequence[Any]) -> list[Event]:
        for number, action in zip(self._acting, actions, strict=True):
            self._actions[number] = action
        space = self._spaces.action
        batch = concatenate(space, self._actions, create_empty_array(space, self._count))
        observations, rewards, terminated, truncated, info = self._env.step(batch)
        rewards, is_over = np.asarray(rewards).tolist(), np.logical_or(terminated, truncated)
        finished, infos, events = np.flatnonzero(is_over).tolist(), [info] * self._count, list[Event]()
        self._show(is_over[0])

        last = rows(observations, self._count) if finished else []
        for i in finished:
            observation, last_info = last[i], {"metrics": _entry(info, "metrics", i)}
            if self._mode == "SameStep":
                observation = _entry(info, "final_observation" if _IS_BEFORE_1_0 else "final_obs", i)
                last_info = _entry(info, "final_info", i)
            events += (
                ending(i, ONLY_AGENT, terminated[i], rewards[i], observation, last_info),
                Event(Kind.GAME_OVER, i),
            )
            rewards[i] = 0.0

        # A vector environment's own resets take no options, so with a lesson this does them instead.
        given = self._checked(self._options(finished)) if finished else None
        if is_reset := bool(finished and (given or self._mode == "Disabled")):
            observations, first_info = self._env.reset(options=(given or {}) | {"reset_mask": is_over})
            infos = [first_info if over else info for over in is_over]
            if is_over[0]:
                self._viewer.show()
        sits_out = self._mode == "NextStep" and not is_reset
        self._acting = np.flatnonzero(~is_over).tolist() if sits_out else list(range(self._count))
        return events + self._turns(observations, rewards, infos)

    def close(self) -> None:
        self._viewer.close()
        self._env.close()

    def _checked(self, options: dict[str, Any] | None) -> dict[str, Any] | None:
        inner = self._env.unwrapped
        is_standard = isinstance(inner, gymnasium.vector.SyncVectorEnv | gymnasium.vector.AsyncVectorEnv)
        if options and not (self._mode == "Disabled" or (is_standard and hasattr(inner, "autoreset_mode"))):
            problem = "the server has lessons, but this vector environment cannot reset one game at a time"
            raise InputError(f"{problem}. Name a single game, and pass --num-envs N")
        return options

    def _show(self, is_over: bool) -> None:
        if is_over and self._mode == "SameStep":  # The screen already shows the next episode.
            self._viewer.end_episode()
        self._viewer.show()
        if is_over and self._mode != "SameStep":
            self._viewer.end_episode()

    def _turns(self, observations: object, rewards: list[float], infos: list[Any]) -> list[Event]:
        seen, from_methods = rows(observations, self._count), self._masks_from_methods()
        return [
            Event(Kind.ACTS, i, ONLY_AGENT, rewards[i], seen[i], self._mask(infos[i], from_methods[i], i))
            for i in self._acting
        ]

    def _masks_from_methods(self) -> list[Any]:
        if self._has_mask_methods:
            return list(self._env.unwrapped.call("action_masks"))
        owners = (each for each in (self._env, self._env.unwrapped) if hasattr(each, "action_masks"))
        return list(owner.action_masks()) if (owner := next(owners, None)) else [None] * self._count

    def _mask(self, info: object, from_method: object, number: int) -> object:
        if not self._spaces.actions.choices:
            return None
        if (from_info := _entry(info, MASK_KEY, number)) is None or from_method is None:
            return from_method if from_info is None else from_info
        return self._masks.combine({f"info[{MASK_KEY!r}]": from_info, "action_masks()": from_method})


def _autoreset_mode(env: Any) -> str:
    """The attribute goes first, since all vector environments of one game share their metadata."""
    mode = getattr(env.unwrapped, "autoreset_mode", None) or getattr(env, "metadata", {}).get(
        "autoreset_mode"
    )
    return str(getattr(mode, "value", mode) or ("SameStep" if _IS_BEFORE_1_0 else "NextStep"))


def _entry(info: Any, key: str, number: int) -> Any:
    """Returns what one environment has put in the info under `key`, or None.

    A vector's info has an array for each key, and under `_key` says which environments have given a value.
    """
    if isinstance(info, list):  # As the wrapper DictInfoToList gives it.
        return info[number].get(key)
    if key not in info or (f"_{key}" in info and not info[f"_{key}"][number]):
        return None
    if not isinstance(value := info[key], Mapping):
        return value[number]
    flags = {f"_{name}" for name in value}
    entries = {name: _entry(value, name, number) for name in value if name not in flags}
    return {name: each for name, each in entries.items() if each is not None}
