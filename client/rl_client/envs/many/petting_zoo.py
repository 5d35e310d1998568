"""Adapts PettingZoo's two kinds of game: turn-based (AEC), and parallel. It does not import PettingZoo."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from rl_client.envs.many.events import Event, Kind, Options, ending
from rl_client.envs.viewer import Viewer
from rl_shared.errors import InputError
from rl_shared.spaces.description import MASK_KEY
from rl_shared.spaces.layout import Spaces


class _PettingZooGame:
    """What both kinds share."""

    def __init__(self, env: Any, number: int, viewer: Viewer) -> None:
        self._env, self._number, self._viewer = env, number, viewer
        self.possible_agents: Sequence[Hashable] = list(getattr(env, "possible_agents", ()))

    def spaces(self, agent: Hashable) -> Spaces:
        return Spaces(self._env.observation_space(agent), self._env.action_space(agent))

    def close(self) -> None:
        self._viewer.close()
        self._env.close()

    def _reset(self, seed: int | None, options: Options) -> Any:
        self._options, given = options, options([self._number])
        return self._env.reset(seed=seed, **({"options": given} if given else {}))

    def _turn(self, agent: Hashable, reward: object, observation: object, info: object) -> Event:
        mask = info.get(MASK_KEY) if isinstance(info, Mapping) else None
        return Event(Kind.ACTS, self._number, agent, reward, observation, mask)

    def _game_over(self) -> Event:
        self._viewer.end_episode()
        return Event(Kind.GAME_OVER, self._number)


class TurnBasedGame(_PettingZooGame):
    """An AEC environment as a `Game`.

    At an agent's turn, `last()` gives all that it has earned since its previous one. So a reward that another
    agent's move has caused, such as a defeat, goes to the agent's own last action.
    """

    def reset(self, seed: int | None, options: Options) -> list[Event]:
        self._reset(seed, options)
        self._viewer.show()
        return _required(self._events_until_a_turn())

    def step(self, actions: Sequence[Any]) -> list[Event]:
        self._env.step(actions[0])
        self._viewer.show()
        events = self._events_until_a_turn()
        return events if _has_turn(events) else [*events, self._game_over(), *self.reset(None, self._options)]

    def _events_until_a_turn(self) -> list[Event]:
        """Lets the agents that have finished leave, which each does with a step of None."""
        env, endings = self._env, dict[Hashable, Event]()
        while env.agents and (agent := env.agent_selection) not in endings:
            observation, reward, terminated, truncated, info = env.last()
            if not (terminated or truncated):
                return [*endings.values(), self._turn(agent, reward, observation, info)]
            endings[agent] = ending(self._number, agent, terminated, reward, observation, info)
            env.step(None)
        return list(endings.values())


class ParallelGame(_PettingZooGame):
    """A parallel environment as a `Game`. An agent that gets no observation sits that step out."""

    _playing: list[Hashable]
    _acting: list[Hashable]

    def reset(self, seed: int | None, options: Options) -> list[Event]:
        observations, infos = _dicts(self._reset(seed, options), "reset", "observations, infos")
        self._viewer.show()
        self._playing = []
        return _required(self._events(observations, {}, {}, {}, infos))

    def step(self, actions: Sequence[Any]) -> list[Event]:
        result = self._env.step(dict(zip(self._acting, actions, strict=True)))
        self._viewer.show()
        events = self._events(
            *_dicts(result, "step", "observations, rewards, terminations, truncations, infos")
        )
        return events if self._playing else [*events, self._game_over(), *self.reset(None, self._options)]

    def _events(self, *by_agent: Mapping[Hashable, Any]) -> list[Event]:
        observations, rewards, terminations, truncations, infos = by_agent
        is_present, was_playing = dict.fromkeys(self._env.agents), dict.fromkeys(self._playing)
        events, self._playing, self._acting = [], [], []
        for agent in was_playing | is_present:
            news = rewards.get(agent, 0.0), observations.get(agent), infos.get(agent)
            terminated, truncated = terminations.get(agent), truncations.get(agent)
            if terminated or truncated or agent not in is_present:
                events.append(ending(self._number, agent, terminated or not truncated, *news))
                continue
            self._playing.append(agent)
            if agent in observations:
                self._acting.append(agent)
                events.append(self._turn(agent, *news))
            else:
                events.append(Event(Kind.WAITS, self._number, agent, news[0]))
        return events


def _has_turn(events: list[Event]) -> bool:
    return any(each.kind is Kind.ACTS for each in events)


def _required(first_events: list[Event]) -> list[Event]:
    if not _has_turn(first_events):
        raise InputError("after its reset, the game has no agent that acts")
    return first_events


def _dicts(result: Any, method: str, names: str) -> Any:
    if not (
        isinstance(result, tuple | list)
        and len(result) == len(names.split())
        and all(isinstance(each, Mapping) for each in result)
    ):
        raise InputError(f"the {method} of a parallel game must return ({names}), each a dict by agent")
    return result
