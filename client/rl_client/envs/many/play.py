"""The loop that plays a game of many agents, with one `act_batch` for each policy in each step."""

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rl_client.acting.context import dry_run
from rl_client.acting.lessons import Draw
from rl_client.client import Client
from rl_client.envs import adapter
from rl_client.envs.loading import EnvSpec
from rl_client.envs.many.events import ONLY_AGENT, Event, Game, Kind
from rl_client.envs.many.policy_names import PolicyNames
from rl_client.envs.many.teams import Teams
from rl_client.envs.players import Players, Returns
from rl_client.episode import Episode
from rl_client.errors import BatchInputError
from rl_client.exported import ExportedPolicy
from rl_client.match import Side
from rl_client.shrink import Shrink
from rl_shared.errors import InputError
from rl_shared.spaces.layout import Spaces


class _Agent(NamedTuple):
    policy: str
    episode: Episode


@dataclass
class _Match:
    """One episode of one environment, with the episodes of its agents."""

    explores: bool
    counts: bool
    """One past `--episodes` only keeps its environment moving. It is neither trained on nor reported."""
    draw: Draw | None
    """The parameters that its environment was reset with."""
    sides: list[Episode] = field(default_factory=list)
    """In self-play, an episode for each side that never acts. The agents are its teammates, so they may
    come and go."""
    agents: dict[Hashable, _Agent] = field(default_factory=dict)
    returns: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))


class ManyAgents:
    """A `Game`, and the episodes of its agents. The thread that made the game owns it."""

    def __init__(
        self, game: Game, names: PolicyNames, spec: EnvSpec, seed: int | None, teams: Teams | None = None
    ) -> None:
        """Resets the game and checks what it shows, before any client has joined."""
        self._teams, self._rng = teams, random.Random(seed)
        self._draws: dict[int, Draw] = {}
        self._game, self._names, self._spec, self._seed = game, names, spec, seed
        self._shrinks: dict[str, Shrink | None] = {}
        self._players: dict[str, Client | ExportedPolicy] = {}
        self._matches: dict[int, _Match] = {}
        self._matches_left = math.inf
        self._first = game.reset(seed, self._options)
        turns = [(names.of(each.agent), each) for each in self._first if each.kind is Kind.ACTS]
        checks = {policy: dry_run(self._spaces(policy), spec.invalid) for policy in names.spaces}
        for policy, event in turns:
            try:
                checks[policy].check(self._seen(policy, event), event.mask)
            except InputError as error:
                problem = f"the game's first observation does not fit its spaces: {_naming(event, error)}"
                raise InputError(problem) from None

    def play(self, players: Players, episodes: int | None) -> Generator[Returns | None, None, None]:
        """Plays without end. It yields the returns when an environment's episode ends, and otherwise None.

        Only the first `episodes` to start are counted. Taking the first few to end would favour short ones.
        """
        self._matches_left = math.inf if episodes is None else episodes
        policies = {name: self._spaces(name) for name in self._names.spaces}
        self._players = dict(zip(policies, players.join(policies), strict=True))
        ready, events = players.make_ready(), self._first
        if self._spec.runs_on or self._options([]):
            events = self._game.reset(self._seed, self._options)
        try:
            while True:
                turns = []
                for event in events:
                    if event.kind is Kind.GAME_OVER:
                        yield self._end_match(event.env)
                    elif (agent := self._note(event, players)) and event.kind is Kind.ACTS:
                        turns.append((agent, event))
                while not ready():
                    yield None
                events = self._game.step(self._act(turns))
                yield None
        finally:
            for match in self._matches.values():
                for agent in match.agents.values():
                    agent.episode.abandon()

    def close(self) -> None:
        self._game.close()

    def _options(self, envs: Sequence[int]) -> dict[str, Any] | None:
        """The first policy's curriculum sets the game up."""
        if (leader := next(iter(self._players.values()), None)) is None:
            return None
        draw = leader._episodes.draw()
        self._draws |= dict.fromkeys(envs, draw)
        return dict(draw.parameters) or None

    def _note(self, event: Event, players: Players) -> _Agent | None:
        """Gives an agent its reward, and starts or ends its episode. One that has never acted has none."""
        if (match := self._matches.get(event.env)) is None:
            self._matches_left -= 1
            draw, counts = self._draws.pop(event.env, None), self._matches_left >= 0
            match = self._matches[event.env] = _Match(players.next_explores() and counts, counts, draw)
        if (agent := match.agents.get(event.agent)) is None:
            if event.kind is not Kind.ACTS:
                return None
            agent = match.agents[event.agent] = self._start(event.agent, match, players)
        try:
            agent.episode.reward(event.reward)
            if event.kind is Kind.TERMINATED or event.kind is Kind.TRUNCATED:
                self._end(match, event)
        except InputError as error:
            raise InputError(_naming(event, error)) from None
        return agent

    def _start(self, name: Hashable, match: _Match, players: Players) -> _Agent:
        policy = self._names.of(name)
        if policy not in self._players:
            (self._players[policy],) = players.join({policy: self._spaces(policy)})
        is_leader = policy == next(iter(self._players))
        side, draw = Side(match.explores, match.explores), match.draw if is_leader else None
        if self._teams is None or not is_leader:
            return _Agent(policy, self._players[policy]._episodes.start(side, draw))
        if not match.sides:
            match.sides = [newest := self._players[policy]._episodes.start(side, draw), newest.opponent()]
            self._rng.shuffle(match.sides)
        return _Agent(policy, match.sides[self._teams.side_of(name)].teammate())

    def _end(self, match: _Match, event: Event) -> None:
        policy, episode = match.agents.pop(event.agent)
        if match.counts:
            is_truncated, result = event.kind is Kind.TRUNCATED, event.result if match.sides else None
            episode._end_with_any(self._seen(policy, event), is_truncated, event.metrics, result)
            if episode._is_scored:
                match.returns[policy].append(episode.total_reward)
        episode.abandon()

    def _end_match(self, env: int) -> Returns | None:
        match = self._matches.pop(env)
        for name in list(match.agents):
            self._end(match, Event(Kind.TERMINATED, env, name))
        for side in match.sides:
            side.abandon()
        return (
            {name: statistics.fmean(each) for name, each in match.returns.items()} if match.counts else None
        )

    def _act(self, turns: list[tuple[_Agent, Event]]) -> list[Any]:
        actions: list[Any] = [None] * len(turns)
        for policy, player in self._players.items():
            if not (places := [i for i, (agent, _) in enumerate(turns) if agent.policy == policy]):
                continue
            episodes, events = [turns[i][0].episode for i in places], [turns[i][1] for i in places]
            try:
                chosen = player.act_batch(
                    episodes, [self._seen(policy, x) for x in events], [x.mask for x in events]
                )
            except BatchInputError as error:
                raise InputError(_naming(events[error.index], error.problem)) from None
            for place, action in zip(places, chosen, strict=True):
                actions[place] = action
        return actions

    def _spaces(self, policy: str) -> Spaces:
        """Returns the spaces that the policy is joined with."""
        spaces = self._names.spaces[policy]
        shrink = self._shrinks[policy] = self._spec.shrink(spaces.observation)
        return spaces if shrink is None else Spaces(shrink.space, spaces.action)

    def _seen(self, policy: str, event: Event) -> object:
        if (shrink := self._shrinks[policy]) is None:
            return event.observation
        return adapter.convert(shrink, event.observation, is_last=event.kind is not Kind.ACTS)


def _naming(event: Event, problem: object) -> str:
    who = f"environment {event.env}" if event.agent == ONLY_AGENT else f"agent {event.agent!r}"
    return f"{who}: {problem}"
