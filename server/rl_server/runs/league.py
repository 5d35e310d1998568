"""The past versions that a policy meets in self-play: who joins, who is chosen, and how strong each is.

Opponents are chosen by prioritised fictitious self-play (Vinyals et al. 2019): the more often a past version
still beats the newest, the more often it is played. Ratings are OpenSkill's. The newest version is one player
whose skill drifts, and a member starts from the rating that it had as the newest.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from openskill.models import PlackettLuce

from rl_server import status
from rl_server.config.settings import LeagueSettings
from rl_server.storage.league_record import LeagueRecord, Member, Rating
from rl_server.stream.history import History
from rl_server.stream.thinning import least_needed
from rl_shared.packing import Array
from rl_shared.protocol import messages
from rl_shared.protocol.messages import MAX_LEAGUE_WEIGHTS

_PREFIX = "league."
_HALF_LIFE_GAMES = 700
"""A result counts half as much after this many games against any member. So a member that is seldom played
is soon in doubt again, and is tried."""
_HARDNESS, _MIN_PRIORITY = 4, 0.001
"""A member's priority is its own expected result to this power, and never lower than the second figure."""
_DRIFT_PER_VERSION = 0.3
"""The standard deviation of the change in skill from one version to the next."""
_RESEND_SHARE = 0.1
"""Clients are told of new shares once that would change this much of their choices."""


class League:
    """One run's league. It is empty until a game asks for an opponent. The event loop owns it."""

    def __init__(self, settings: LeagueSettings, history: History) -> None:
        """It only reads `history`."""
        self._settings, self._history = settings, history
        self._size = min(settings.size, MAX_LEAGUE_WEIGHTS // history.replica.size)
        self._model = PlackettLuce(tau=0)  # A past version's skill does not drift.
        self._newest = Rating(self._model.mu, self._model.sigma)
        self.members: dict[int, Member] = {}
        """By version, oldest first."""
        self.chains: dict[int, bytes] = {}
        """Each member's weights."""
        self.games = 0
        self.message: messages.League | None = None
        """What clients should know. It is replaced only when they should be told again."""
        self._games_at_admission = self._games_at_version = 0

    def restore(self, record: LeagueRecord, arrays: Mapping[str, Array]) -> None:
        self._newest, self.games, self._games_at_version = record.rating, record.games, record.games
        self.members = {each.version: each for each in record.members}
        self.chains = {version: arrays[f"{_PREFIX}{version}"].tobytes() for version in self.members}
        self._make_room()
        self._update_message()

    def record(self) -> LeagueRecord | None:
        return LeagueRecord(tuple(self.members.values()), self._newest, self.games) if self.members else None

    def arrays(self) -> dict[str, Array]:
        return {f"{_PREFIX}{version}": np.frombuffer(x, np.uint8) for version, x in self.chains.items()}

    def start(self, steps_trained: int) -> None:
        if not self.members:
            self._admit(steps_trained)
            self._update_message()

    def note_version(self, steps_trained: int) -> None:
        """Call it after each new version. None joins while no games are played against the league."""
        if not self.members:
            return
        sigma = min(math.hypot(self._newest.sigma, _DRIFT_PER_VERSION), self._model.sigma)
        self._newest = replace(self._newest, sigma=sigma)
        decay, self._games_at_version = (
            0.5 ** ((self.games - self._games_at_version) / _HALF_LIFE_GAMES),
            self.games,
        )
        self.members = {v: replace(x, recent_games=decay * x.recent_games) for v, x in self.members.items()}
        gap = self._settings.every
        if len(self.members) < self._size:
            gap = min(gap, len(self.members))
        if self._history.version >= max(self.members) + gap and self.games > self._games_at_admission:
            self._admit(steps_trained)
        self._update_message()

    def note_rollback(self) -> None:
        """Nothing is known of how the weights that follow compare with the members."""
        self._newest = replace(self._newest, sigma=self._model.sigma)

    def add_result(self, version: int | None, score: float) -> None:
        """Counts a game of the newest version against a member, which may have left since."""
        if version is None or (member := self.members.get(version)) is None or score not in (0, 0.5, 1):
            return
        teams = [[self._model.rating(each.mu, each.sigma)] for each in (self._newest, member.rating)]
        (newest,), (past,) = self._model.rate(teams, ranks=[1 - score, score])
        self._newest, self.games = Rating(newest.mu, newest.sigma), self.games + 1
        self.members[version] = replace(
            member,
            rating=Rating(past.mu, past.sigma),
            games=member.games + 1,
            score=member.score + (score - member.score) / (member.recent_games + 1),
            recent_games=member.recent_games + 1,
        )

    def best(self) -> Member | None:
        """Returns the member that is strongest with some certainty, among those that have played."""
        played = (each for each in self.members.values() if each.games)
        return max(played, key=lambda each: each.rating.mu - each.rating.sigma, default=None)

    def status(self) -> status.League:
        best, shares = self.best(), self._shares() * (1 - self._settings.newest_share)
        members = [
            status.LeagueMember(
                version=each.version,
                steps=each.steps,
                rating=each.rating.mu,
                deviation=each.rating.sigma,
                games=each.games,
                newest_score=each.score,
                share=share,
            )
            for each, share in zip(self.members.values(), shares.tolist(), strict=True)
        ]
        return status.League(
            rating=self.rating,
            deviation=self._newest.sigma if self.games else None,
            games=self.games,
            best=best.version if best else None,
            members=members,
        )

    @property
    def rating(self) -> float | None:
        """That of the newest version, once it has played."""
        return self._newest.mu if self.games else None

    def _admit(self, steps_trained: int) -> None:
        version, checksum = self._history.version, self._history.replica.checksum
        self.members[version] = Member(version, steps_trained, checksum.hex(), self._newest)
        self.chains[version], self._games_at_admission = self._history.newest_chain(), self.games
        self._make_room()

    def _make_room(self) -> None:
        """Those that stay span the whole run, and favour the ones that are still hard to beat."""
        best = self.best()

        def worth(version: int) -> float:
            return math.inf if best and version == best.version else self._priority(version)

        while len(self.members) > self._size:
            if worth(leaving := least_needed(list(self.members), worth)) == math.inf:
                leaving = min(self.members)
            del self.members[leaving], self.chains[leaving]

    def _priority(self, version: int) -> float:
        member = self.members[version]
        # One imagined draw keeps a member with few games near an even result.
        expected = ((1 - member.score) * member.recent_games + 0.5) / (member.recent_games + 1)
        return max(expected**_HARDNESS, _MIN_PRIORITY)

    def _shares(self) -> Array:
        priorities = np.array([self._priority(version) for version in self.members])
        shares: Array = priorities / priorities.sum()
        return shares

    def _update_message(self) -> None:
        versions, shares, told = tuple(self.members), self._shares(), self.message
        if told is not None and told.versions == versions:
            known = np.frombuffer(told.shares, np.uint8)
            if np.abs(known / known.sum() - shares).sum() / 2 < _RESEND_SHARE:
                return
        scaled = np.ceil(255 * (shares / shares.max())).astype(np.uint8)
        self.message = messages.League(versions, scaled.tobytes(), self._settings.newest_share)
