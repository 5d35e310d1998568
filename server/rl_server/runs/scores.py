"""Episode returns: the recent mean, and the ranking of evaluated versions."""

from collections import defaultdict, deque
from collections.abc import Mapping
from itertools import takewhile
from statistics import fmean
from typing import NamedTuple

from rl_server.storage.counters import ScoreCounters
from rl_shared.protocol.messages import Outcome

WINDOW, _MIN_WINDOW = 100, 10
_MAX_METRIC_NAMES = 256
_STORED_VERSIONS = 32


class Scores:
    """The count and the latest outcomes of one kind of episode. The event loop owns it."""

    def __init__(self, stored: ScoreCounters) -> None:
        self.episodes = stored.episodes
        self.steps = stored.steps
        self.latest = deque(stored.latest, maxlen=WINDOW)

    def counters(self) -> ScoreCounters:
        return ScoreCounters(self.episodes, self.steps, tuple(self.latest))

    def add(self, outcome: Outcome, *, is_current: bool = True) -> None:
        """An outcome of an earlier lesson is only counted."""
        self.episodes += 1
        self.steps += outcome.steps
        if is_current:
            self.latest.append(outcome)

    @property
    def return_mean(self) -> float | None:
        return fmean(outcome.total for outcome in self._recent()) if self.latest else None

    @property
    def recent_mean(self) -> float | None:
        """The mean of the last few returns, which follows a fast learner more closely than `return_mean`."""
        return fmean(each.total for each in list(self.latest)[-_MIN_WINDOW:]) if self.latest else None

    @property
    def winsorised_mean(self) -> float | None:
        """The mean of a full window, with the highest return counted as the second highest."""
        if len(self.latest) < WINDOW:
            return None
        *others, _ = sorted(outcome.total for outcome in self.latest)
        return fmean([*others, others[-1]])

    @property
    def metric_means(self) -> dict[str, float]:
        """The mean of each of the game's own numbers, over the same episodes as `return_mean`."""
        values = defaultdict(list)
        for outcome in self._recent():
            for name, value in outcome.metrics.items():
                values[name].append(value)
        return {name: fmean(values[name]) for name in sorted(values)[:_MAX_METRIC_NAMES]}

    def _recent(self) -> list[Outcome]:
        """For evaluations, leaves out older versions once the last one has enough episodes of its own.

        Other outcomes have no version, so the whole window counts.
        """
        latest = list(self.latest)
        same_version = sum(
            1 for _ in takewhile(lambda each: each.version == latest[-1].version, latest[::-1])
        )
        return latest[-max(same_version, _MIN_WINDOW) :]


class VersionScore(NamedTuple):
    """One version's result over all its evaluations. A better one sorts higher. Any thread may read it."""

    return_mean: float
    version: int
    episodes: int


class VersionSteps:
    """How many steps each recent version had been trained on. The event loop owns it."""

    def __init__(self, stored: Mapping[str, int], newest: int, steps_trained: int) -> None:
        self._steps = {int(version): steps for version, steps in stored.items()}
        self._steps.setdefault(newest, steps_trained)

    def __getitem__(self, version: int) -> int:
        return self._steps[version]

    def estimate(self, version: int) -> int:
        """Versions whose counts a restart has lost are taken to be evenly spaced."""
        return self._steps.get(version, self._steps[self.oldest] * version // max(self.oldest, 1))

    @property
    def oldest(self) -> int:
        return next(iter(self._steps))

    def add(self, version: int, steps_trained: int, oldest: int) -> None:
        """Adds the newest version, and forgets those before `oldest`."""
        self._steps[version] = steps_trained
        for forgotten in range(self.oldest, oldest):
            self._steps.pop(forgotten, None)

    def counters(self) -> dict[str, int]:
        """Returns the last few, which games may still be evaluating after a restart."""
        return {str(version): steps for version, steps in list(self._steps.items())[-_STORED_VERSIONS:]}


class Ranking:
    """Ranks versions by their mean evaluation return, which can also fall. The event loop owns it."""

    def __init__(self, min_episodes: int) -> None:
        self._min_episodes = min_episodes
        self._scores: dict[int, VersionScore] = {}

    def add(self, version: int, total: float) -> None:
        mean, _, episodes = self._scores.get(version, (0.0, version, 0))
        self._scores[version] = VersionScore(mean + (total - mean) / (episodes + 1), version, episodes + 1)

    def clear(self) -> None:
        self._scores = {}

    def leader(self, oldest: int, exported: int | None) -> VersionScore | None:
        """Returns the best version that has enough episodes.

        Versions before `oldest` are forgotten, because their weights are gone, except for the `exported` one.
        """
        self._scores = {v: score for v, score in self._scores.items() if v >= oldest or v == exported}
        return max((s for s in self._scores.values() if s.episodes >= self._min_episodes), default=None)
