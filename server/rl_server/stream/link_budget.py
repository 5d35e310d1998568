"""What a stream asks of its clients' links, and what those can carry."""

import math
import statistics
from collections import deque
from itertools import pairwise

_SHARE_OF_INTERVAL = 0.5
"""A delta should arrive this early, so that steps played with it are in time for the next batch."""
_MIN_DELIVERY_S, _MAX_DELIVERY_S = 0.5, 4.0
_MIN_BUDGET_BYTES = 64
_RECENT = 6


class LinkBudget:
    def __init__(self) -> None:
        self.rates: dict[object, float] = {}
        """Bytes per second, for each connection that has been measured."""
        self.detours: set[object] = set()
        """The connections that are off the shared stream."""
        self._published: deque[tuple[float, int]] = deque(maxlen=_RECENT)

    def note(self, now: float, size: int) -> None:
        self._published.append((now, size))

    def forget(self, connection: object) -> None:
        self.rates.pop(connection, None)
        self.detours.discard(connection)

    @property
    def stream_rate(self) -> float:
        """Bytes per second that it takes to keep up."""
        return statistics.fmean([size for _, size in self._published] or [0]) / self._interval_s

    def budget_bytes(self, rate: float | None = None) -> float:
        """For one delta. The shared stream suits the fastest client, so a slow one never coarsens it."""
        rate = max(self.rates.values(), default=math.inf) if rate is None else rate
        delivery_s = min(max(_SHARE_OF_INTERVAL * self._interval_s, _MIN_DELIVERY_S), _MAX_DELIVERY_S)
        return max(rate * delivery_s, _MIN_BUDGET_BYTES)

    @property
    def _interval_s(self) -> float:
        gaps = [later - earlier for (earlier, _), (later, _) in pairwise(self._published)]
        return max(statistics.median(gaps), 1e-3) if gaps else math.inf
