"""Measures one direction of a link from arrival times, and limits how much is in flight on it.

TCP cannot take back bytes that it has been given. So weights wait in the server, and steps in the client,
where newer ones can still overtake them. Only such payload is timed, since other messages are too short.

An arrival time may be by any clock: the client's, in a receipt, or that of a ping's answer. The shortest
delay ever seen is subtracted, which removes both the offset between the clocks and the latency. What remains
is the time for which the link was busy with the message. It does not depend on how long a receipt took.
"""

import math
from collections import deque
from typing import NamedTuple

from rl_shared.errors import ProtocolError

_SAMPLES = 8
_FLIGHT_S = 0.5
_MIN_FLIGHT_BYTES, _MAX_FLIGHT_BYTES = 2048, 4 << 20
_CLOCK_RESOLUTION_S = 0.001
_SAMPLE_BYTES = 3000
"""Queued messages are timed together up to this size, because those in one TCP segment arrive together."""
_MAX_CLOCK_DRIFT = 2e-4
_MAX_UNCONFIRMED = 4096


class _Sent(NamedTuple):
    at: float
    payload_bytes: int
    """0 for a message that holds no payload, which is too short to time."""


class LinkMeter:
    """The rate estimate and the send window of one connection. One thread owns it."""

    def __init__(self) -> None:
        self.in_flight_bytes = 0
        self.cap_bps: int | None = None
        """The cap in force. It lets short bursts through, so timing small messages would not reveal it."""
        self._unconfirmed: deque[_Sent] = deque()
        self._samples: deque[tuple[float, int]] = deque(maxlen=_SAMPLES)
        self._measured_rate: float | None = None
        self._other_messages_s = 0.0
        """The time for which the link has been busy, without a pause, with messages that are no payload."""
        self._shortest_delay_s, self._last_sent, self._last_arrival = math.inf, 0.0, -math.inf

    @property
    def rate(self) -> float | None:
        """Bytes per second, or None before there are two samples."""
        measured = self._measured_rate
        return None if measured is None else min(measured, (self.cap_bps or math.inf) / 8)

    @property
    def has_room(self) -> bool:
        """Whether more payload may be sent now."""
        window = min(max((self.rate or 0) * _FLIGHT_S, _MIN_FLIGHT_BYTES), _MAX_FLIGHT_BYTES)
        return self.in_flight_bytes < window and len(self._unconfirmed) < _MAX_UNCONFIRMED // 2

    @property
    def overdue(self) -> bool:
        """Whether so many receipts are outstanding that nothing more should be sent."""
        return len(self._unconfirmed) >= _MAX_UNCONFIRMED

    @property
    def payload_due_at(self) -> float:
        """When the payload in flight should have arrived, even at half the rate. Infinite if unknown."""
        if not (self.in_flight_bytes and (rate := self.rate)):
            return math.inf
        oldest = next(each for each in self._unconfirmed if each.payload_bytes)
        return oldest.at + 2 * self.in_flight_bytes / rate

    def sent(self, now: float, payload_bytes: int) -> None:
        """`now` is before any cap has delayed the message, so a cap is measured like any other limit."""
        self._unconfirmed.append(_Sent(now, payload_bytes))
        self.in_flight_bytes += payload_bytes

    def arrived(self, at: float) -> None:
        """Confirms the oldest unconfirmed message."""
        if not self._unconfirmed:
            raise ProtocolError("a receipt names more messages than were sent")
        sent = self._unconfirmed.popleft()
        self.in_flight_bytes -= sent.payload_bytes
        drift_s = _MAX_CLOCK_DRIFT * (sent.at - self._last_sent)
        self._shortest_delay_s = min(self._shortest_delay_s + drift_s, at - sent.at)
        earliest = sent.at + self._shortest_delay_s
        was_queued = self._last_arrival > earliest
        # The messages that a payload had to wait behind count as part of its time.
        busy_s = at - self._last_arrival + self._other_messages_s if was_queued else at - earliest
        self._last_sent, self._last_arrival = sent.at, at
        self._other_messages_s = 0.0 if sent.payload_bytes else busy_s
        if sent.payload_bytes:
            self._add_sample(busy_s, sent.payload_bytes, was_queued)

    def _add_sample(self, busy_s: float, size: int, was_queued: bool) -> None:
        extends_last = was_queued and self._samples and self._samples[-1][1] < _SAMPLE_BYTES
        so_far_s, so_far_bytes = self._samples.pop() if extends_last else (0.0, 0)
        self._samples.append((max(so_far_s + busy_s, _CLOCK_RESOLUTION_S), so_far_bytes + size))
        if len(self._samples) >= 2:
            # The slowest sample is left out, so that one outage is not taken for a slow link.
            seconds, sizes = zip(*sorted(self._samples)[:-1], strict=True)
            self._measured_rate = sum(sizes) / sum(seconds)
