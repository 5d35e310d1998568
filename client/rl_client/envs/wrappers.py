"""Looks through an environment's wrappers, from Gymnasium, from gym or written by hand."""

import math
from typing import Any

_MAX_WRAPPERS = 100
_ADDED_BY_MAKE = "TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "StepAPICompatibility"


def layers(env: Any, *, standard_only: bool = False) -> list[Any]:
    """Lists the outermost wrapper first, and the game itself last. A wrapper keeps its game in `env`.

    With `standard_only`, anything that does not say what it wraps, by `unwrapped`, counts as the game.
    """
    found = [env]
    while len(found) < _MAX_WRAPPERS and hasattr(getattr(env, "env", None), "step"):
        if standard_only and getattr(env, "unwrapped", env) is env:
            break
        found.append(env := env.env)
    return found


def without_standard_wrappers(env: Any) -> tuple[Any, float]:
    """Takes off the wrappers that `make` adds, and returns the rest and their limit on an episode's steps.

    They accept only their own generation of the API, and their checks fail on values that `play` accepts.
    """
    max_steps = math.inf
    while type(env).__name__ in _ADDED_BY_MAKE and type(env).__module__.startswith(("gym.", "gymnasium.")):
        max_steps = min(max_steps, vars(env).get("_max_episode_steps") or math.inf)
        env = env.env
    return env, max_steps
