"""Drives a Gymnasium environment with a client."""

import importlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium

from rl_client.episode import Episode
from rl_client.shrink import Shrink
from rl_shared.errors import InputError

Env = gymnasium.Env[Any, Any]


def make_env(name: str) -> Env:
    """From a Gymnasium id, `module:id` for an id that the module registers, or `module:factory`."""
    module_name, _, attribute = name.rpartition(":")
    if module_name.endswith(".py") or not all(p.isidentifier() for p in (module_name or "_").split(".")):
        raise InputError(f"cannot make {name}: name the module as Python imports it, such as my_game:make")
    try:
        if module_name:
            # A console script does not look in the working folder, where a user's own game is.
            sys.path.insert(0, str(Path.cwd()))
            module = importlib.import_module(module_name)
            if attribute.isidentifier() and attribute not in gymnasium.registry:
                return _from_factory(name, getattr(module, attribute, None))
        return gymnasium.make(attribute)
    except (ImportError, gymnasium.error.Error) as error:
        raise InputError(f"cannot make {name}: {error}") from error


def _from_factory(name: str, factory: object) -> Env:
    if not callable(factory):
        raise InputError(f"cannot make {name}: the module has no function or class of that name")
    env: Env = factory()
    if not all(
        hasattr(env, part) for part in ("observation_space", "action_space", "reset", "step", "close")
    ):
        raise InputError(f"{name} returned a {type(env).__name__}, not a Gymnasium environment")
    return env


def shrunk(env: Env, downscale: int, bits: int) -> Env:
    return _Shrunk(env, Shrink(env.observation_space, downscale=downscale, bits=bits))


class _Shrunk(Env):
    """Not one of Gymnasium's wrappers, which would refuse a game that only looks like an environment."""

    def __init__(self, env: Env, shrink: Shrink) -> None:
        self._env, self._shrink = env, shrink
        self.observation_space, self.action_space = shrink.space, env.action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self._env.reset(seed=seed)
        return self._shrink(observation), info

    def step(self, action: Any) -> Any:
        observation, *rest = self._env.step(action)
        return self._shrink(observation), *rest


def play(
    env: Env, start: Callable[[], Episode], ready: Callable[[], bool], seed: int | None
) -> Iterator[float | None]:
    """Plays for ever, a step whenever `ready()` holds. Yields a return as an episode ends, else None."""
    observation, _ = env.reset(seed=seed)
    episode = start()
    while True:
        if not ready():
            yield None
            continue
        observation, reward, terminated, truncated, info = env.step(episode.act(observation))
        episode.reward(reward)
        if terminated or truncated:
            metrics = info.get("metrics")
            episode.end(observation, not terminated, metrics if isinstance(metrics, Mapping) else None)
            yield episode.total_reward
            observation, _ = env.reset()
            episode = start()
        else:
            yield None


class Metronome:
    """Keeps a game's own pace, as a real one does. Without `fps` it never waits."""

    def __init__(self, fps: float | None) -> None:
        self._tick_s = 1 / fps if fps else 0.0
        self._next = time.monotonic()

    def __call__(self) -> bool:
        self._next = max(self._next + self._tick_s, time.monotonic())
        if (wait_s := self._next - time.monotonic()) > 0:
            time.sleep(wait_s)
        return True
