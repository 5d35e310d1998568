"""Starts the episodes of one client or exported policy, and keeps track of those that are open."""

import itertools
import weakref
from collections.abc import Callable
from typing import Protocol

from rl_client.acting import lessons
from rl_client.acting.context import EpisodeContext
from rl_client.acting.lessons import Draw
from rl_client.acting.opponents import Opponents
from rl_client.acting.policy import Policy
from rl_client.buffer.outbox import Outbox
from rl_client.episode import Episode
from rl_client.match import Match, Side
from rl_shared.errors import InputError
from rl_shared.protocol.messages import MATCH, Lesson, Outcome

MAX_OPEN_EPISODES = 65_536


class Published(Protocol):
    """What the network thread has for the game's threads. Each value is replaced whole."""

    @property
    def lesson(self) -> Lesson | None: ...

    def opponents(self) -> Opponents:
        """Also makes it known that the game uses them."""


class Episodes:
    """Any of the game's threads may use it. An exported policy has no `outbox` or `published`."""

    def __init__(
        self,
        context: EpisodeContext,
        get_policy: Callable[[], Policy | None],
        outbox: Outbox | None = None,
        published: Published | None = None,
    ) -> None:
        self._context, self._get_policy, self._outbox, self._published = (
            context,
            get_policy,
            outbox,
            published,
        )
        self._numbers = itertools.count()
        self._open: weakref.WeakValueDictionary[int, Episode] = weakref.WeakValueDictionary()

    def draw(self) -> Draw:
        return lessons.draw(self._published.lesson if self._published else None, self._context.rng)

    def start(self, side: Side, draw: Draw | None = None) -> Episode:
        """Raises `InputError` if too many episodes are open."""
        if len(self._open) >= MAX_OPEN_EPISODES:
            self._forget_closed()
        number = next(self._numbers) % 2**32
        arguments = number, self._context, self._get_policy, self._outbox
        episode = Episode(*arguments, training=side.training, explore=side.explore)
        episode._place(self, side, self.draw() if draw is None else draw)
        if self._outbox is not None:
            self._open[number] = episode
        return episode

    def add_opponent(self, match: Match) -> None:
        """Chooses the second side. Only the newest version's play against a past one in training is rated."""
        first, outbox, past = match.sides[0], self._outbox, None
        if self._published is not None:
            past = self._published.opponents().choose(self._get_policy(), self._context.rng)
        if past is None and first.training:
            match.sides.append(first)
            return
        match.sides.append(Side(training=False, explore=True, policy=past, is_scored=False))
        if past is not None and first.training and outbox is not None:
            run, version = past.run, past.version
            match.report = lambda score: outbox.put_outcome(run, Outcome(score, kind=MATCH, version=version))

    def abandon_all(self) -> None:
        for episode in self._tracked():
            episode.abandon()

    def _tracked(self) -> list[Episode]:
        # valuerefs() copies atomically, so this is safe while another thread starts an episode.
        return list(filter(None, (reference() for reference in self._open.valuerefs())))

    def _forget_closed(self) -> None:
        for episode in self._tracked():
            if episode._closed_reason:
                self._open.pop(episode._number, None)
        if len(self._open) >= MAX_OPEN_EPISODES:
            raise InputError(
                f"{MAX_OPEN_EPISODES:,} episodes are open, which is the limit; end or abandon some"
            )
