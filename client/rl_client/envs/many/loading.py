"""Tells a game of many agents from one with a single agent, and adapts it."""

import contextlib
from typing import Any

import gymnasium

from rl_client.acting.invalid import InvalidValues
from rl_client.envs import adapter
from rl_client.envs.loading import EnvSpec
from rl_client.envs.many.copies import Copies, SingleAgentGame
from rl_client.envs.many.events import Game
from rl_client.envs.many.petting_zoo import ParallelGame, TurnBasedGame
from rl_client.envs.many.vector import VectorGame
from rl_shared.errors import InputError

MAX_ENVS = 4096


def has_many_agents(env: object) -> bool:
    return isinstance(env, gymnasium.vector.VectorEnv) or adapter.is_petting_zoo(env)


def make_game(spec: EnvSpec, first: Any, count: int | None) -> Game:
    """Adapts `first`, which `spec` has made, and makes copies up to `count`. A failure closes them all."""
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(adapter.close, first)
        if isinstance(first, gymnasium.vector.VectorEnv):
            if count is not None:
                raise InputError(f"{spec.name} is a vector environment already, so leave out --num-envs")
            game: Game = VectorGame(first, InvalidValues(spec.invalid), spec.viewer(first))
        else:
            games, unwatched = [_adapted(spec, first, 0)], spec.unwatched()
            for number in range(1, count or 1):
                on_failure.callback(adapter.close, env := unwatched.make_raw())
                games.append(_adapted(unwatched, env, number))
            game = Copies(games)
        on_failure.pop_all()
    return game


def _adapted(spec: EnvSpec, env: Any, number: int) -> Game:
    if adapter.is_petting_zoo(env):
        return (TurnBasedGame if hasattr(env, "last") else ParallelGame)(env, number, spec.viewer(env))
    return SingleAgentGame(
        adapter.EnvAdapter(env, spec.name, InvalidValues(spec.invalid), spec.viewer(env)), number
    )
