"""Keeps uploads in the outbox until the link can carry them soon, with no socket and no clock.

Buffers in the PC and its router can hold many seconds of a slow upload, and steps go stale there. So a large
upload is followed by a WebSocket ping, whose answer says when it has arrived.
"""

import math

from rl_shared.protocol.link_meter import LinkMeter

_MIN_TIMED_BYTES, _MAX_TIMED_BYTES = 8 << 10, 256 << 10
_TIMED_S = 0.125
"""Pings are this many seconds of uploading apart, because each answer uses the server's scarce upload."""
_FIRST_UPLOAD_BYTES = 32 << 10
"""The size of uploads until the link has been measured."""
_WORTHWHILE_STEPS, _LONGEST_UPLOAD_S = 12, 1.0
"""Each upload starts with a whole extra observation, so one of few steps may take longer than is usual."""


def worthwhile_bytes(bytes_per_step: float, rate: float) -> float:
    """Returns the least that an upload of large steps should hold, at `rate` bytes per second."""
    return min(_WORTHWHILE_STEPS * bytes_per_step, _LONGEST_UPLOAD_S * rate)


class UploadWindow:
    """The rate estimate and the send window of one connection's uploads. The network thread owns it."""

    def __init__(self) -> None:
        self._meter, self._untimed_bytes, self._unanswered = LinkMeter(), 0, 0
        self._has_answer = False
        """Until a ping has been answered nothing is held back, in case a proxy swallows pings."""

    @property
    def rate(self) -> float:
        """Bytes per second. Infinite until it has been measured."""
        return self._meter.rate or math.inf

    @property
    def has_room(self) -> bool:
        """A measured link may always have two uploads in flight, so that it does not idle between them."""
        may_overlap = self._meter.rate is not None and self._unanswered < 2
        return self._meter.has_room or may_overlap or not self._has_answer

    def upload_bytes(self, seconds: float, bytes_per_step: float) -> float:
        """Returns the size of an upload that should take about `seconds` on this link."""
        if (rate := self._meter.rate) is None:
            return _FIRST_UPLOAD_BYTES if self._has_answer else math.inf
        return max(seconds * rate, worthwhile_bytes(bytes_per_step, rate), _MIN_TIMED_BYTES)

    def sent(self, now: float, size: int) -> bool:
        """Records an upload that began at `now`, and returns whether a ping must follow it."""
        self._untimed_bytes += size
        wanted_bytes = min(max((self._meter.rate or 0) * _TIMED_S, _MIN_TIMED_BYTES), _MAX_TIMED_BYTES)
        if is_timed := self._untimed_bytes >= wanted_bytes:
            self._meter.sent(now, size)
            self._untimed_bytes, self._unanswered = 0, self._unanswered + 1
        return is_timed

    def sent_bare_ping(self, now: float) -> None:
        """Records a ping with no upload before it, which measures the latency."""
        self._meter.sent(now, 0)
        self._unanswered += 1

    def answered(self, now: float) -> None:
        """Records the answer to the oldest unanswered ping."""
        self._has_answer, self._unanswered = True, self._unanswered - 1
        self._meter.arrived(now)
