"""Gives every generation of the Gym API the interface of today's Gymnasium, and collects a game's masks.

    gym up to 0.21     seed(seed); reset() -> observation; step() -> four values
    gym 0.22 to 0.25   reset(seed=, return_info=); step() -> four or five values
    gym 0.26 onwards   reset(seed=) -> observation, info; step() -> five values

A game is judged by what it takes and returns, not by its base class, because many mix the generations. That
is also why Shimmy is not used: it has one wrapper for 0.21 and one for 0.26, and needs Gymnasium 1.0.
"""

import inspect
import logging
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import gymnasium
from gymnasium.spaces import Dict, Tuple
from gymnasium.utils.step_api_compatibility import convert_to_terminated_truncated_step_api

from rl_client.acting import inputs
from rl_client.acting.invalid import InvalidValues
from rl_client.acting.masks import Masks
from rl_shared.errors import InputError
from rl_shared.spaces.description import MASK_KEY
from rl_shared.spaces.layout import Spaces
from rl_shared.spaces.old_gym import to_gymnasium

_log = logging.getLogger(__name__)

Env = gymnasium.Env[Any, Any]
_MAX_WRAPPERS = 100


class EnvAdapter(Env):
    """Wraps one single-agent game. The thread that made the game owns it.

    An `info` holds only a flat `action_mask` while an episode goes on, and the game's `metrics` at its end.
    The observation after a termination is None, because nothing needs it.

    It is not a Gymnasium wrapper, because those reject an environment that does not subclass `gymnasium.Env`.
    """

    def __init__(self, env: Any, name: str, invalid: InvalidValues) -> None:
        """Raises `InputError`, which calls the game `name`, if it is of a kind that cannot be played."""
        _require_one_agent(env, name)
        self._env, self._name = env, name
        spaces = Spaces(to_gymnasium(env.observation_space), to_gymnasium(env.action_space))
        self.observation_space, self.action_space = spaces.observation, spaces.action
        self._masks = Masks(spaces, invalid) if spaces.actions.choices else None
        layers = list(islice(_layers(env), _MAX_WRAPPERS))
        self._mask_source = next((each for each in layers if hasattr(each, "action_masks")), None)
        self._takes_seed = all(_reset_takes(each, "seed") for each in layers)
        self._takes_return_info = all(_reset_takes(each, "return_info") for each in layers) and any(
            "return_info" in _reset_parameters(each) for each in layers
        )
        hides_mask = any(map(_has_mask_entry, layers)) and not _has_mask_entry(env)
        self._warns_of_hidden_mask = self._masks is not None and hides_mask

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        arguments: dict[str, Any] = {"return_info": True} if self._takes_return_info else {}
        if seed is not None and self._takes_seed:
            arguments["seed"] = seed
        elif seed is not None and callable(getattr(self._env, "seed", None)):
            self._env.seed(seed)
        result = self._env.reset(**arguments)
        observation, info = result if self._includes_info(result) else (result, None)
        return observation, self._mask_info(info if isinstance(info, Mapping) else {})

    def step(self, action: Any) -> Any:
        result = self._env.step(action)
        if not (isinstance(result, tuple | list) and len(result) in (4, 5)):
            raise InputError(
                f"the step of {self._name} must return (observation, reward, terminated, truncated, info)"
            )
        observation, reward, *flags, info = result
        done = [each is not None and bool(inputs.one_number("the step's end flag", each)) for each in flags]
        info = dict(info) if isinstance(info, Mapping) else {}
        step: Any = observation, reward, *done, info
        _, _, terminated, truncated, _ = convert_to_terminated_truncated_step_api(step)
        if not (terminated or truncated):
            return observation, reward, False, False, self._mask_info(info)
        metrics = {"metrics": info["metrics"]} if isinstance(info.get("metrics"), Mapping) else {}
        return None if terminated else observation, reward, bool(terminated), not terminated, metrics

    def close(self) -> None:
        close(self._env)

    def _includes_info(self, result: object) -> bool:
        """Whether `reset` returned (observation, info), and not an observation that looks the same."""
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping | None)):
            return False
        space = self.observation_space
        second = space[1] if isinstance(space, Tuple) and len(space) == 2 else None
        return not (isinstance(second, Dict) and result[1] and result[1].keys() == second.spaces.keys())

    def _mask_info(self, info: Mapping[str, object]) -> dict[str, object]:
        if self._masks is None:
            return {}
        given = {f"info[{MASK_KEY!r}]": info.get(MASK_KEY)}
        if self._mask_source is not None:
            method = self._mask_source.action_masks
            given["action_masks()"] = method() if callable(method) else method
        mask = self._masks.combine({name: each for name, each in given.items() if each is not None})
        if mask is None and self._warns_of_hidden_mask:
            self._warns_of_hidden_mask = False
            _log.warning(
                "A wrapper removes %r from the observations of %s, so illegal actions may be chosen. "
                "Take that wrapper off: nested observations need no flattening.",
                MASK_KEY,
                self._name,
            )
        return {} if mask is None else {MASK_KEY: mask}


def close(env: object) -> None:
    """Closes a game. One that does not derive from an `Env` may have nothing to close."""
    if callable(method := getattr(env, "close", None)):
        method()


def _require_one_agent(env: Any, name: str) -> None:
    bases = {each.__name__ for each in type(env).__mro__}
    if bases & {"VectorEnv", "VecEnv"} or getattr(env, "is_vector_env", False):
        raise InputError(
            f"{name} is a vector environment. Name a single one, and pass --copies N for several"
        )
    if bases & {"AECEnv", "ParallelEnv", "MultiAgentEnv"} or callable(getattr(env, "action_space", None)):
        raise InputError(
            f"{name} is a game of several agents, as in PettingZoo. Play it in your own loop, with one "
            "episode of a Client for each agent"
        )
    if not all(hasattr(env, part) for part in ("observation_space", "action_space", "reset", "step")):
        raise InputError(f"{name} returned a {type(env).__name__}, not a Gymnasium environment")


def _layers(env: Any) -> Iterator[Any]:
    """Yields the outermost wrapper first, and the game itself last."""
    yield env
    while getattr(env, "unwrapped", env) is not env and hasattr(env, "env"):
        yield (env := env.env)


def _has_mask_entry(env: object) -> bool:
    parts = getattr(getattr(env, "observation_space", None), "spaces", None)
    return isinstance(parts, Mapping) and MASK_KEY in parts


def _reset_parameters(env: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(env.reset).parameters
    except ValueError:  # A compiled method may have no signature. It is taken to be of today's kind.
        return inspect.signature(gymnasium.Env.reset).parameters


def _reset_takes(env: object, keyword: str) -> bool:
    parameters = _reset_parameters(env)
    return keyword in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
