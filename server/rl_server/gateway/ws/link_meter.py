"""Measures one client's link from its receipts, and keeps little in flight on it.

TCP cannot take back what it has been given. So weights wait here, where a newer message can still overtake
them.

Receipts carry the client's own clock. Less the shortest delay ever seen, which takes out both the clocks'
difference and the distance, that leaves the time that the link was busy with a message. It does not depend on
how long the receipt itself took, behind the client's uploads.
"""

import math
from collections import deque
from typing import NamedTuple

from rl_shared.errors import ProtocolError

_SAMPLES = 8
_FLIGHT_S = 0.5
_MIN_FLIGHT_BYTES, _MAX_FLIGHT_BYTES = 2048, 4 << 20
_TICK_S = 0.001
_SAMPLE_BYTES = 3000
"""Queued messages are timed together up to this, since the first in a TCP segment takes all its time."""
_CLOCK_DRIFT = 2e-4
_MAX_UNCONFIRMED = 4096


class _Sent(NamedTuple):
    at: float
    weights_bytes: int
    """0 for any other message: it is too short to time."""


class LinkMeter:
    def __init__(self) -> None:
        self.in_flight_bytes = 0
        self.cap_bps: int | None = None
        """A cap lets a short burst through, so small messages alone would not reveal it."""
        self._unconfirmed: deque[_Sent] = deque()
        self._samples: deque[tuple[float, int]] = deque(maxlen=_SAMPLES)
        self._ahead_s = 0.0
        """Spent on other messages since the last weights, with no pause."""
        self._shortest_s, self._last_sent, self._last_arrival = math.inf, 0.0, -math.inf

    @property
    def rate(self) -> float | None:
        """Bytes per second. Without the slowest sample, so that one outage is not taken for a slow link."""
        if len(self._samples) < 2:
            return None
        seconds, sizes = zip(*sorted(self._samples)[:-1], strict=True)
        return min(float(sum(sizes) / sum(seconds)), (self.cap_bps or math.inf) / 8)

    @property
    def has_room(self) -> bool:
        window = min(max((self.rate or 0) * _FLIGHT_S, _MIN_FLIGHT_BYTES), _MAX_FLIGHT_BYTES)
        return self.in_flight_bytes < window and len(self._unconfirmed) < _MAX_UNCONFIRMED // 2

    @property
    def overdue(self) -> bool:
        """Whether so many receipts are owed that nothing more should be sent."""
        return len(self._unconfirmed) >= _MAX_UNCONFIRMED

    def sent(self, now: float, weights_bytes: int) -> None:
        """`now` is before any cap has held the message back, so caps are measured like any other limit."""
        self._unconfirmed.append(_Sent(now, weights_bytes))
        self.in_flight_bytes += weights_bytes

    def arrived(self, at: float) -> None:
        if not self._unconfirmed:
            raise ProtocolError("a receipt names more messages than were sent")
        sent = self._unconfirmed.popleft()
        self.in_flight_bytes -= sent.weights_bytes
        self._shortest_s = min(self._shortest_s + _CLOCK_DRIFT * (sent.at - self._last_sent), at - sent.at)
        earliest = sent.at + self._shortest_s
        queued = self._last_arrival > earliest
        # What weights had to wait behind is part of their cost.
        busy_s = at - self._last_arrival + self._ahead_s if queued else at - earliest
        self._last_sent, self._last_arrival = sent.at, at
        self._ahead_s = 0.0 if sent.weights_bytes else busy_s
        if sent.weights_bytes:
            joins = queued and self._samples and self._samples[-1][1] < _SAMPLE_BYTES
            so_far_s, so_far_bytes = self._samples.pop() if joins else (0.0, 0)
            self._samples.append((max(so_far_s + busy_s, _TICK_S), so_far_bytes + sent.weights_bytes))
