"""What episodes have scored: lately, and for each evaluated version."""

from collections import defaultdict, deque
from itertools import takewhile
from statistics import fmean
from typing import Any, NamedTuple

from rl_server.storage.counters import ScoreCounters
from rl_shared.protocol.messages import Outcome

WINDOW, _LEAST_WINDOW = 100, 10
_MAX_NAMES = 256


class Scores:
    def __init__(self, earlier: ScoreCounters) -> None:
        self.episodes = earlier.episodes
        self.steps = earlier.steps
        self._latest = deque(earlier.latest, maxlen=WINDOW)

    def tally(self) -> ScoreCounters:
        return ScoreCounters(self.episodes, self.steps, tuple(self._latest))

    def add(self, outcome: Outcome) -> None:
        self.episodes += 1
        self.steps += outcome.steps
        self._latest.append(outcome)

    @property
    def mean(self) -> float | None:
        return fmean(outcome.total for outcome in self._recent()) if self._latest else None

    def _recent(self) -> list[Outcome]:
        """Only evaluations have a version. Those of older versions would hide how the last one did."""
        latest = list(self._latest)
        alike = sum(1 for _ in takewhile(lambda each: each.version == latest[-1].version, latest[::-1]))
        return latest[-max(alike, _LEAST_WINDOW) :]

    def status(self, prefix: str) -> dict[str, Any]:
        named = defaultdict(list)
        for outcome in self._recent():
            for name, value in outcome.metrics.items():
                named[name].append(value)
        metrics = {name: fmean(named[name]) for name in sorted(named)[:_MAX_NAMES]}
        return {
            f"{prefix}episodes": self.episodes,
            f"{prefix}return_mean": self.mean,
            f"{prefix}metrics": metrics,
        }


class VersionScore(NamedTuple):
    return_mean: float
    version: int
    episodes: int


class Ranking:
    """A version's score is the mean of all its evaluations, so more of them can also cost it the lead."""

    def __init__(self, min_episodes: int) -> None:
        self._min_episodes = min_episodes
        self._standings: dict[int, VersionScore] = {}

    def add(self, version: int, total: float) -> None:
        mean, _, episodes = self._standings.get(version, (0.0, version, 0))
        self._standings[version] = VersionScore(mean + (total - mean) / (episodes + 1), version, episodes + 1)

    def leader(self, oldest: int, kept: int | None) -> VersionScore | None:
        """Forgets the versions whose weights are gone: those before `oldest`, except the one `kept`."""
        self._standings = {v: s for v, s in self._standings.items() if v >= oldest or v == kept}
        return max((s for s in self._standings.values() if s.episodes >= self._min_episodes), default=None)
