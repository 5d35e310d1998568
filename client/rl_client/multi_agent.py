"""What RLlib calls an episode: one agent's game, or that of several agents whose values come in dicts."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rl_client.acting.policy import Policy
from rl_client.client import Client, Status
from rl_client.episode import Episode
from rl_shared.errors import InputError

_log = logging.getLogger(__name__)

_ALONE = object()
"""The agent of a match whose values do not come in dicts."""


class AgentClient(Client):
    """A client that can hold new weights back, and check a move before anything is changed."""

    def __init__(self, link: str, *, holds: bool, **options: Any) -> None:
        super().__init__(link, **options)
        self.depth = _depth(self.observation_space)
        self._held, self._warned = self._session.policy, False
        if holds:
            self._newest = self._held_policy

    def update(self) -> None:
        self._held = self._session.policy

    def check(self, observation: object, *action: object) -> None:
        self._context.inputs.observation(observation)
        legal = self._context.masks.legal(observation, None)
        for each in action:
            self._context.distribution.to_sample(self._context.inputs.action(each), legal)

    def status(self) -> Status:
        policy = self._newest()
        return dataclasses.replace(super().status(), version=None if policy is None else policy.version)

    def _held_policy(self) -> Policy | None:
        held, grant = self._held or self._session.policy, self._session.uploader.grant
        if held and grant and held.version < grant.min_version and not (grant.finished or self._warned):
            self._warned = True
            _log.warning(
                "The held weights are too old to learn from, so steps are skipped until "
                "update_policy_weights(). Call it more often, or raise the server's train.max_lag."
            )
        return held


class MultiAgentEpisode:
    """A call that raises has changed nothing, for any agent."""

    def __init__(
        self, players: Mapping[str, AgentClient], mapping: Callable[[Any], str] | None, *, training: bool
    ) -> None:
        self._players, self._mapping, self._training = players, mapping, training
        self._several: bool | None = True if mapping else None
        self._seats: dict[object, AgentClient] = {}
        """Kept, since a mapping may draw its answer at random."""
        self._episodes: dict[object, Episode] = {}
        self._done: set[object] = set()
        """Reported done since the last move. They can be rewarded until the next, and do not take it."""
        self._left: set[object] = set()

    def check(self, observation: Any) -> None:
        for agent, seen in self._movers(observation).items():
            with _naming(agent):
                self._seat(agent).check(seen)

    def act(self, observation: Any) -> Any:
        movers = self._movers(observation)
        if _ALONE in movers:
            action = self._episode(_ALONE).act(observation)
            self._several = False
            return action
        self.check(observation)
        self._dismiss()
        return {agent: self._episode(agent).act(seen) for agent, seen in movers.items()}

    def record(self, observation: Any, action: Any) -> None:
        movers = self._movers(observation)
        if _ALONE in movers:
            self._episode(_ALONE).record(observation, action)
            self._several = False
            return
        for agent, seen in movers.items():
            if not (isinstance(action, Mapping) and agent in action):
                raise InputError(f"action must be a dict by agent, with the key {agent!r}")
            with _naming(agent):
                self._seat(agent).check(seen, action[agent])
        self._dismiss()
        for agent, seen in movers.items():
            self._episode(agent).record(seen, action[agent])

    def reward(self, amount: float) -> None:
        if self._several:
            raise InputError("this episode has several agents, so reward must be a dict by agent")
        self._episode(_ALONE).reward(amount)
        self._several = False

    def reward_agents(self, amounts: Mapping[object, float], done: Mapping[object, bool]) -> None:
        if self._several is False:
            raise InputError("this episode has one agent, so reward must be a number")
        paid = [agent for agent in amounts if agent not in self._left]
        for agent in paid:
            self._seat(agent)
        for agent in paid:
            self._episode(agent).reward(amounts[agent])
        self._several = True
        self._done -= {agent for agent, over in done.items() if not over}
        self._done |= {agent for agent, over in done.items() if over}
        if done.get("__all__"):
            self._done |= {*self._episodes, *self._left}

    def end(self) -> None:
        while self._episodes:
            _finish(self._episodes.popitem()[1])

    def _movers(self, observation: Any) -> Mapping[object, object]:
        """The observation of each agent that is to move."""
        several = self._several
        if several is None:  # A dict by agent is one level deeper than the space.
            several = _depth(observation) > next(iter(self._players.values())).depth
        if not several:
            return {_ALONE: observation}
        if not isinstance(observation, Mapping):
            raise InputError("this episode has several agents, so observation must be a dict by agent")
        return {agent: seen for agent, seen in observation.items() if agent not in self._done}

    def _dismiss(self) -> None:
        for agent in self._done & self._episodes.keys():
            _finish(self._episodes.pop(agent))
        self._left |= self._done
        self._several, self._done = True, set()

    def _seat(self, agent: object) -> AgentClient:
        if agent not in self._seats:
            name = next(iter(self._players)) if self._mapping is None else self._mapping(agent)
            if name not in self._players:
                raise InputError(f"policy_mapping_fn gave {name!r}, which is not in {list(self._players)}")
            self._seats[agent] = self._players[name]
        return self._seats[agent]

    def _episode(self, agent: object) -> Episode:
        """An agent that has left and moves again begins a new episode."""
        if agent not in self._episodes:
            self._episodes[agent] = self._seat(agent).episode(training=self._training)
            self._left.discard(agent)
        return self._episodes[agent]


def _finish(episode: Episode) -> None:
    """An agent that was only ever named in rewards has no return to report."""
    if episode.steps:
        episode.end()


def _depth(value: object) -> int:
    """How many dicts deep a value, or a space, goes."""
    return 1 + max(map(_depth, value.values()), default=0) if isinstance(value, Mapping) else 0


@contextlib.contextmanager
def _naming(agent: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise (error if agent is _ALONE else InputError(f"agent {agent!r}: {error}")) from None
