"""Drives a Gymnasium environment with a client."""

import importlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium

from rl_client.client import Client
from rl_shared.errors import InputError

Env = gymnasium.Env[Any, Any]

_WAIT_SLICE_S = 0.5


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


def play(env: Env, client: Client, fps: float | None, seed: int | None) -> Iterator[float | None]:
    """Plays for ever. Yields often: an episode's return as it ends, and otherwise None.

    With `fps` the game keeps its own pace, as a real one does. Without, it runs flat out and pauses whenever
    the learner has all it can use.
    """
    next_tick = time.monotonic()
    observation, _ = env.reset(seed=seed)
    episode = client.episode()
    while True:
        if fps:
            next_tick = max(next_tick + 1 / fps, time.monotonic())
            time.sleep(max(0, next_tick - time.monotonic()))
        elif not client.wait_for_learner(_WAIT_SLICE_S):
            yield None
            continue
        observation, reward, terminated, truncated, _ = env.step(episode.act(observation))
        episode.reward(reward)
        if terminated or truncated:
            episode.end(observation, truncated=not terminated)
            yield episode.total_reward
            observation, _ = env.reset()
            episode = client.episode()
        else:
            yield None
