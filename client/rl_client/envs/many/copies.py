"""Steps several environments side by side in this process, for `--num-envs`."""

import contextlib
from collections.abc import Hashable, Sequence
from itertools import islice
from typing import Any

from rl_client.envs.adapter import Env
from rl_client.envs.many.events import ONLY_AGENT, Event, Game, Kind, Options, ending
from rl_shared.spaces.description import MASK_KEY
from rl_shared.spaces.layout import Spaces


class SingleAgentGame:
    """An `EnvAdapter` as a `Game`."""

    possible_agents: Sequence[Hashable] = (ONLY_AGENT,)

    def __init__(self, env: Env, number: int) -> None:
        self._env, self._number = env, number

    def spaces(self, agent: Hashable) -> Spaces:
        return Spaces(self._env.observation_space, self._env.action_space)

    def reset(self, seed: int | None, options: Options) -> list[Event]:
        self._options = options
        observation, info = self._env.reset(seed=seed, options=options([self._number]))
        return [Event(Kind.ACTS, self._number, ONLY_AGENT, 0.0, observation, info.get(MASK_KEY))]

    def step(self, actions: Sequence[Any]) -> list[Event]:
        observation, reward, terminated, truncated, info = self._env.step(actions[0])
        if not (terminated or truncated):
            return [Event(Kind.ACTS, self._number, ONLY_AGENT, reward, observation, info.get(MASK_KEY))]
        last = ending(self._number, ONLY_AGENT, terminated, reward, observation, info)
        return [last, Event(Kind.GAME_OVER, self._number), *self.reset(None, self._options)]

    def close(self) -> None:
        self._env.close()


class Copies:
    """Several games as one. They must be alike, and have the numbers 0, 1 and so on."""

    def __init__(self, games: Sequence[Game]) -> None:
        self._games, self.possible_agents = games, games[0].possible_agents
        self._acting: list[int] = []
        """How many agents of each game act next."""

    def spaces(self, agent: Hashable) -> Spaces:
        return self._games[0].spaces(agent)

    def reset(self, seed: int | None, options: Options) -> list[Event]:
        return self._joined(
            [game.reset(None if seed is None else seed + i, options) for i, game in enumerate(self._games)]
        )

    def step(self, actions: Sequence[Any]) -> list[Event]:
        left, games = iter(actions), zip(self._games, self._acting, strict=True)
        return self._joined([game.step(list(islice(left, count))) for game, count in games])

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            for game in self._games:
                closing.callback(game.close)

    def _joined(self, by_game: list[list[Event]]) -> list[Event]:
        self._acting = [[each.kind for each in events].count(Kind.ACTS) for events in by_game]
        return [each for events in by_game for each in events]
