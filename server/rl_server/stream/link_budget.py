"""Compares the bytes that the stream needs with the bytes that the clients' links can carry."""

import math
import statistics
from collections import deque
from itertools import pairwise

_SHARE_OF_INTERVAL = 0.5
"""A delta should arrive within this share of the time between updates. The steps played with it are then in
time for the next batch."""
_MIN_DELIVERY_S, _MAX_DELIVERY_S = 0.5, 4.0
_MIN_BUDGET_BYTES = 64
_RECENT_DELTAS = 6


class LinkBudget:
    """The clients' measured link rates, and the byte budget for a delta. The event loop owns it."""

    def __init__(self) -> None:
        self.rates: dict[object, float] = {}
        """Bytes per second, for each connection that has been measured."""
        self.detours: set[object] = set()
        """The connections that are on a detour."""
        self._published: deque[tuple[float, int]] = deque(maxlen=_RECENT_DELTAS)

    def add_delta(self, now: float, size: int) -> None:
        self._published.append((now, size))

    def forget(self, connection: object) -> None:
        self.rates.pop(connection, None)
        self.detours.discard(connection)

    @property
    def stream_rate(self) -> float:
        """The bytes per second that a link needs in order to keep up with the shared stream."""
        return statistics.fmean([size for _, size in self._published] or [0]) / self._interval_s

    def budget_bytes(self, rate: float | None = None) -> float:
        """Returns the size of a delta that a link of `rate` bytes per second delivers in time.

        The default is the fastest client's rate, so that a slow client never makes the shared stream coarser.
        """
        rate = max(self.rates.values(), default=math.inf) if rate is None else rate
        delivery_s = min(max(_SHARE_OF_INTERVAL * self._interval_s, _MIN_DELIVERY_S), _MAX_DELIVERY_S)
        return max(rate * delivery_s, _MIN_BUDGET_BYTES)

    @property
    def _interval_s(self) -> float:
        gaps = [later - earlier for (earlier, _), (later, _) in pairwise(self._published)]
        return max(statistics.median(gaps), 1e-3) if gaps else math.inf
