"""Gives every generation of the Gym API the interface of today's Gymnasium.

    gym up to 0.21     seed(seed); reset() -> observation; step() -> four values
    gym 0.22 to 0.25   reset(seed=, return_info=); step() -> four or five values
    gym 0.26 onwards   reset(seed=) -> observation, info; step() -> five values

A game is judged by what it takes and returns, not by its base class, because many mix the generations. That
is also why Shimmy is not used: it has one wrapper for 0.21 and one for 0.26, and needs Gymnasium 1.0.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
from gymnasium.spaces import Dict, Tuple
from gymnasium.utils.step_api_compatibility import convert_to_terminated_truncated_step_api

from rl_client.acting import inputs
from rl_client.acting.context import dry_run
from rl_client.acting.invalid import InvalidValues
from rl_client.envs import wrappers
from rl_client.envs.mask_sources import MaskSources
from rl_client.envs.viewer import Viewer
from rl_shared.errors import InputError
from rl_shared.spaces.description import MASK_KEY
from rl_shared.spaces.layout import Spaces
from rl_shared.spaces.old_gym import to_gymnasium

Env = gymnasium.Env[Any, Any]

_SIGNS_OF_SEVERAL = "num_envs", "n_agents", "num_agents", "possible_agents", "agents"
_FOR_A_VECTOR = "Name a single one, and pass --num-envs N for several"
_FOR_AGENTS = "Give it PettingZoo's API, or play it in your own loop with an episode for each agent"
_FOR_A_WORKER = "which --copies and --targets cannot run. Leave those out, or start one command for each"


class EnvAdapter(Env):
    """Wraps one single-agent game. The thread that made the game owns it.

    An `info` holds only a flat `action_mask` while an episode goes on, and the game's `metrics` at its end.
    The observation after a termination is None, because nothing needs it.

    It is not a Gymnasium wrapper, because those reject an environment that does not subclass `gymnasium.Env`.
    """

    def __init__(self, env: Any, name: str, invalid: InvalidValues, viewer: Viewer) -> None:
        """Raises `InputError`, which calls the game `name`, if it is of a kind that cannot be played."""
        env, self._max_steps = wrappers.without_standard_wrappers(env)
        _require_one_agent(env, name)
        self._env, self._name, self._steps, self._viewer = env, name, 0, viewer
        spaces = Spaces(to_gymnasium(env.observation_space), to_gymnasium(env.action_space))
        self.observation_space, self.action_space = spaces.observation, spaces.action
        self._mask_sources = MaskSources(env, spaces, invalid)
        # A standard wrapper passes the arguments of `reset` on, so the layer below must take them too.
        resetting = wrappers.layers(env, standard_only=True)
        self._takes_seed = all(_reset_takes(each, "seed") for each in resetting)
        self._takes_options = all(_reset_takes(each, "options") for each in resetting)
        self._takes_return_info = all(_reset_takes(each, "return_info") for each in resetting) and any(
            "return_info" in _reset_parameters(each) for each in resetting
        )
        if any(hasattr(env, each) for each in _SIGNS_OF_SEVERAL):
            self._require_one_reward(spaces)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        arguments: dict[str, Any] = {"return_info": True} if self._takes_return_info else {}
        if seed is not None and self._takes_seed:
            arguments["seed"] = seed
        elif seed is not None and callable(getattr(self._env, "seed", None)):
            self._env.seed(seed)
        if options and not self._takes_options:
            problem = f"the server has lessons, but the reset of {self._name} takes no options"
            raise InputError(f"{problem}, through which their parameters are passed")
        if options:
            arguments["options"] = options
        result, self._steps = self._env.reset(**arguments), 0
        self._viewer.end_episode()
        self._viewer.show()
        observation, info = result if self._includes_info(result) else (result, None)
        return observation, self._mask_info(info if isinstance(info, Mapping) else {})

    def step(self, action: Any) -> Any:
        result = self._env.step(action)
        if not (isinstance(result, tuple | list) and len(result) in (4, 5)):
            raise InputError(
                f"the step of {self._name} must return (observation, reward, terminated, truncated, info)"
            )
        self._viewer.show()
        observation, reward, *flags, info = result
        names = ("terminated", "truncated") if flags[1:] else ("done",)
        done = [
            x is not None and bool(inputs.one_number(name, x)) for name, x in zip(names, flags, strict=True)
        ]
        info = dict(info) if isinstance(info, Mapping) else {}
        step: Any = observation, reward, *done, info
        _, _, terminated, truncated, _ = convert_to_terminated_truncated_step_api(step)
        self._steps += 1
        if not (terminated or truncated or self._steps >= self._max_steps):
            return observation, reward, False, False, self._mask_info(info)
        metrics = {"metrics": info["metrics"]} if isinstance(info.get("metrics"), Mapping) else {}
        return None if terminated else observation, reward, bool(terminated), not terminated, metrics

    def close(self) -> None:
        self._viewer.close()
        close(self._env)

    def _includes_info(self, result: object) -> bool:
        """Whether `reset` returned (observation, info), and not an observation that looks the same."""
        if not (
            isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping | None)
        ):
            return False
        space = self.observation_space
        second = space[1] if isinstance(space, Tuple) and len(space) == 2 else None
        return not (isinstance(second, Dict) and result[1] and result[1].keys() == second.spaces.keys())

    def _mask_info(self, info: Mapping[str, object]) -> dict[str, object]:
        mask = self._mask_sources.read(info)
        return {} if mask is None else {MASK_KEY: mask}

    def _require_one_reward(self, spaces: Spaces) -> None:
        """Takes one step, since the spaces of several games or agents can look like those of one."""
        observation, info = self.reset()
        check_first_observation(self, observation, info, "repair")
        context = dry_run(spaces, "repair")
        distribution, legal = context.distribution, context.masks.legal(observation, info.get(MASK_KEY))
        sample, _ = distribution.choose(distribution.default_outputs, legal, None)
        reward = self._env.step(distribution.to_action(sample))[1]
        if isinstance(reward, Mapping) or inputs.numbers("reward", reward, context.invalid).size > 1:
            if hasattr(self._env, "num_envs"):
                raise InputError(
                    f"{self._name} is a vector environment, but not Gymnasium's. {_FOR_A_VECTOR}"
                )
            raise InputError(f"{self._name} gives a reward for each of several agents. {_FOR_AGENTS}")


def check_first_observation(env: Env, observation: object, info: Mapping[str, object], invalid: str) -> None:
    """Raises `InputError` unless what a new environment shows fits its own spaces.

    Call it before the client joins, because a new policy keeps the first spaces that it is given.
    """
    try:
        dry_run(Spaces(env.observation_space, env.action_space), invalid).check(
            observation, info.get(MASK_KEY)
        )
    except InputError as error:
        raise InputError(f"the game's first observation does not fit its spaces: {error}") from None


def convert(function: Callable[[object], object], observation: object, *, is_last: bool) -> object:
    """Returns `function(observation)`, or None for an episode's last observation that it refuses."""
    try:
        return None if is_last and observation is None else function(observation)
    except InputError:
        if is_last:
            return None
        raise


def close(env: object) -> None:
    """Closes a game. One that does not derive from an `Env` may have nothing to close."""
    if callable(method := getattr(env, "close", None)):
        method()


def is_petting_zoo(env: object) -> bool:
    """PettingZoo's spaces are methods that take an agent."""
    return callable(getattr(env, "action_space", None))


def _require_one_agent(env: Any, name: str) -> None:
    if isinstance(env, gymnasium.vector.VectorEnv) or is_petting_zoo(env):
        raise InputError(f"{name} has several agents or environments, {_FOR_A_WORKER}")
    bases = {each.__name__ for each in type(env).__mro__}
    if bases & {"VectorEnv", "VecEnv"} or getattr(env, "is_vector_env", False):
        raise InputError(f"{name} is a vector environment, but not Gymnasium's. {_FOR_A_VECTOR}")
    if "MultiAgentEnv" in bases:
        raise InputError(f"{name} is a game of several agents. {_FOR_AGENTS}")
    if not all(hasattr(env, part) for part in ("observation_space", "action_space", "reset", "step")):
        raise InputError(f"{name} returned a {type(env).__name__}, not a Gymnasium environment")


def _reset_parameters(env: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(env.reset).parameters
    except ValueError:  # A compiled method may have no signature. It is taken to be of today's kind.
        return inspect.signature(gymnasium.Env.reset).parameters


def _reset_takes(env: object, keyword: str) -> bool:
    parameters = _reset_parameters(env)
    return keyword in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
