"""One game's episodes, by id. A step is checked whole before any of it is done, so a bad one does nothing."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rl_client import batch
from rl_client.acting import inputs
from rl_client.acting.batches import CheckedBatch
from rl_client.bridge.policies import Player, Policies
from rl_client.episode import Episode
from rl_client.errors import BatchInputError
from rl_client.match import Match, Result, Side
from rl_shared.errors import InputError

_SIDE_FIELDS = "opponent_of", "teammate_of"
OPENING_FIELDS = "policy", "training", "explore", *_SIDE_FIELDS
"""These say how an episode is played. Later entries may repeat them, but not change them."""


@dataclass(slots=True)
class Entry:
    """What a game says of one agent in one step. None stands for a field that was left out."""

    observation: Any = None
    reward: Any = None
    mask: Any = None
    action: Any = None
    """What a person or a script chose for `observation`."""
    done: bool = False
    truncated: bool = False
    metrics: Any = None
    result: Result | None = None
    abandon: bool = False
    opening: Mapping[str, Any] | None = None
    """Any of the `OPENING_FIELDS`."""


class AgentError(InputError):
    """One agent's entry is invalid."""

    def __init__(self, agent: str, problem: object) -> None:
        super().__init__(f"agent {agent!r:.80}: {problem}")
        self.agent = agent


class Answer(NamedTuple):
    """The outcome of a step, by agent."""

    actions: dict[str, Any]
    parameters: dict[str, dict[str, Any]]
    """What the curriculum asks of each episode that has just been opened."""


class _Agent(NamedTuple):
    player: Player
    episode: Episode
    opening: Mapping[str, Any]


class Agents:
    """The thread that talks to the game owns it."""

    def __init__(self, policies: Policies) -> None:
        self._policies = policies
        self.players: dict[str, Player] = {}
        """The policies that this game has joined, by its names for them."""
        self._open: dict[str, _Agent] = {}

    def step(self, entries: Mapping[str, Entry]) -> Answer:
        """Raises `AgentError`, and changes nothing, if an entry is invalid. The entries are used up."""
        players = {name: self._check(name, entries) for name in entries}
        acting: dict[Player, list[str]] = defaultdict(list)
        for name, entry in entries.items():
            if entry.observation is not None and entry.action is None and not (entry.done or entry.abandon):
                acting[players[name]].append(name)
        checked = {player: _check_batch(player, names, entries) for player, names in acting.items()}
        opened = self._open_new(entries, players)

        for name, entry in entries.items():
            self._apply(name, entry, is_new=name in opened)
        actions: dict[str, Any] = {}
        for player, names in acting.items():
            if self._policies.options.waits_for_learner:
                player.wait_for_learner()
            episodes = [self._open[name].episode for name in names]
            actions.update(zip(names, batch.act(player.context, episodes, checked[player]), strict=True))
        return Answer(actions, {name: each.parameters for name, each in opened.items() if each.parameters})

    def abandon_all(self) -> None:
        while self._open:
            self._open.popitem()[1].episode.abandon()

    def _check(self, name: str, entries: Mapping[str, Entry]) -> Player:
        """Checks all of an entry that is not checked in a batch, and leaves it with the checked values."""
        entry, agent = entries[name], self._open.get(name)
        player = agent.player if agent and not entry.opening else self._player_of(name, entries)
        try:
            if entry.reward is not None:
                entry.reward = inputs.number("reward", entry.reward, player.context.invalid)
            if entry.metrics is not None:
                entry.metrics = inputs.metrics(entry.metrics, player.context.invalid)
            if entry.action is not None:
                entry.observation = player.observation(entry.observation)
                entry.action = player.action(entry.action)
                player.dry_run.check(entry.observation, entry.mask, entry.action)
            elif entry.truncated and entry.observation is not None:
                entry.observation = player.observation(entry.observation)
                player.dry_run.check_last(entry.observation)
        except InputError as error:
            raise AgentError(name, error) from None
        return player

    def _player_of(self, name: str, entries: Mapping[str, Entry]) -> Player:
        opening = entries[name].opening or {}
        if (agent := self._open.get(name)) is not None:
            for field, value in opening.items():
                if agent.opening.get(field) != value:
                    raise AgentError(name, f"{field} cannot change while its episode is open")
            return agent.player
        if (first := self._chain(name, entries)[-1]) in self._open:
            player = self._open[first].player
        else:
            player = self._named_player(first, entries[first].opening or {})
        if "policy" in opening and self._named_player(name, opening) is not player:
            raise AgentError(name, f"policy must be that of {first!r:.80}, whose game it joins")
        return player

    def _named_player(self, name: str, opening: Mapping[str, Any]) -> Player:
        unnamed = self._policies.options.unnamed
        policy = opening.get("policy", unnamed if unnamed in self.players else next(iter(self.players)))
        if policy not in self.players:
            raise AgentError(name, f"policy is {policy!r:.80}, but no hello has named that")
        return self.players[policy]

    def _chain(self, name: str, entries: Mapping[str, Entry]) -> list[str]:
        """Follows `opponent_of` and `teammate_of` to an agent that is open, or that starts a game."""
        chain = {name: None}
        while name not in self._open and (side := _side(entries[name])):
            field, other = side
            if other in chain:
                raise AgentError(name, f"{field} leads in a circle; leave it out for one agent of each game")
            if other not in self._open and other not in entries:
                raise AgentError(name, f"{field} is {other!r:.80}, which has no open episode")
            chain[name := other] = None
        return list(chain)

    def _open_new(self, entries: Mapping[str, Entry], players: Mapping[str, Player]) -> dict[str, Episode]:
        """Results can be checked only once every agent has a side. So if that fails, this is undone."""
        opened: dict[str, Episode] = {}
        matches: dict[Match, Match] = {}
        name = ""
        try:
            for new in [each for each in entries if each not in self._open]:
                for name in reversed(self._chain(new, entries)):
                    if name not in self._open:
                        opened[name] = self._start(name, entries[name], players[name])
            for name, entry in entries.items():
                if entry.result is not None and (match := (episode := self._open[name].episode)._match):
                    matches.setdefault(match, copy.copy(match)).state(episode._side, entry.result)
        except InputError as error:
            for each in opened:
                self._open.pop(each).episode.abandon()
            raise AgentError(name, error) from None
        return opened

    def _start(self, name: str, entry: Entry, player: Player) -> Episode:
        opening = entry.opening or {}
        if side := _side(entry):
            other = self._open[side[1]].episode
            episode = other.opponent() if side[0] == "opponent_of" else other.teammate()
        else:
            wants_training = opening.get("training", True) and opening.get("explore", True) and not entry.done
            # Flags such as --evaluate have the last word, and count only the episodes that would train.
            training = wants_training and self._policies.source.next_explores()
            explore = opening.get("explore", training or not wants_training)
            episode = player.policy._episodes.start(Side(training, explore))
        policy = next((each for each in self.players if self.players[each] is player), None)
        defaults = {"policy": policy, "training": episode._training, "explore": episode._rng is not None}
        self._open[name] = _Agent(player, episode, defaults | dict(opening))
        return episode

    def _apply(self, name: str, entry: Entry, *, is_new: bool) -> None:
        player, episode, _ = self._open[name]
        if entry.reward is not None:
            episode.reward(entry.reward)
        if entry.action is not None:
            episode.record(entry.observation, entry.action, entry.mask)
        if not (entry.done or entry.abandon):
            return
        del self._open[name]
        # A game may say `done` in several frames running. Only the first of them ends any play.
        if entry.abandon or (is_new and episode._match is None):
            episode.abandon()
            return
        episode._end_with_any(entry.observation, entry.truncated, entry.metrics, entry.result)
        if episode._is_scored:
            self._policies.note_return(player, episode.total_reward)


def _side(entry: Entry) -> tuple[str, str] | None:
    """Returns the field that puts a new agent into another's game, and that agent."""
    opening = entry.opening or {}
    return next(((field, opening[field]) for field in _SIDE_FIELDS if field in opening), None)


def _check_batch(player: Player, names: list[str], entries: Mapping[str, Entry]) -> CheckedBatch:
    try:
        return player.check_batch([entries[x].observation for x in names], [entries[x].mask for x in names])
    except BatchInputError as error:
        raise AgentError(names[error.index], error.problem) from None
