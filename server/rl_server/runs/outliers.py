"""Totals the outliers that updates report, and warns of them in the log."""

import logging
import math
from collections import Counter
from collections.abc import Mapping

_log = logging.getLogger(__name__)

OBSERVATIONS, REWARDS = "observation_outliers", "reward_outliers"
"""These are keys of an update's metrics, and of the stored totals."""
_WARN_EVERY_S = 600.0


class Outliers:
    """One run's counts of values that the normalisers have left out. The event loop owns it."""

    def __init__(self, policy_name: str, stored: Mapping[str, int]) -> None:
        self.totals = Counter(stored)
        self._policy_name = policy_name
        self._totals_at_warning, self._warned_at = self.totals, -math.inf

    def totals_with(self, metrics: Mapping[str, float]) -> Counter[str]:
        """Returns the totals as they will be once an update with these metrics is added."""
        return self.totals + Counter({key: round(metrics.get(key, 0)) for key in (OBSERVATIONS, REWARDS)})

    def add(self, metrics: Mapping[str, float], now: float) -> None:
        self.totals = self.totals_with(metrics)
        if (new := self.totals - self._totals_at_warning) and now - self._warned_at >= _WARN_EVERY_S:
            self._totals_at_warning, self._warned_at = self.totals, now
            _log.warning(
                "Policy %r: the game may be glitching. Values far from the usual were clipped: %d in "
                "observations and %d in rewards. Check how the game reads them. The status counts them all, "
                "and this warning comes at most every %.0f minutes.",
                self._policy_name,
                new[OBSERVATIONS],
                new[REWARDS],
                _WARN_EVERY_S / 60,
            )
