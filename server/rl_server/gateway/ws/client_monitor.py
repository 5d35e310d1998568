"""Works out whether one connected game is in trouble, and why."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

from rl_server.gateway.ws.session import Session
from rl_server.status import Trouble
from rl_shared.protocol import keepalive
from rl_shared.protocol.rates import format_rate

_WINDOW = 20
"""Uploads are judged by this many samples that had any, so a verdict stands while a game sends nothing."""
_CAPPED_SHARE = 0.25
_BEHIND_TICKS = 2
SILENT_CAUSES = "its game is frozen, or its PC or its link is down"
_REJECTIONS = {
    "stale": "they are too old when they arrive; its link may be too slow",
    "inbox_full": "it sends more than the server asks for",
}


class _Uploaded(NamedTuple):
    """What arrived between two samples."""

    steps: int
    dropped: Counter[str]
    capped: bool


class ClientMonitor:
    """Samples one session for the status and the bottleneck detector. The event loop owns it."""

    def __init__(self, session: Session, bytes_read: Callable[[], int | None], *, pulses: bool) -> None:
        """`bytes_read` returns the socket's count, or None while the server itself is not reading.

        `pulses` says whether the client sends keepalives. Without them, silence alone means nothing.
        """
        self.name = session.name
        self._session, self._bytes_read, self._pulses = session, bytes_read, pulses
        self._bytes, self._heard_at = bytes_read(), time.monotonic()
        self._up_to_date_at = self._heard_at
        self._last_upload, self._steps, self._dropped = session.uploads.last_upload, 0, Counter[str]()
        self._window: deque[_Uploaded] = deque(maxlen=_WINDOW)
        self._upload_trouble: Trouble | None = None

    def is_waiting_for_link(self) -> bool:
        return self._session.is_waiting_for_link()

    def trouble(self) -> Trouble | None:
        """Takes a sample, and returns the worst thing that is wrong now."""
        self._sample(now := time.monotonic())
        return self._silence(now) or self._upload_trouble or self._slow_download(now)

    def _sample(self, now: float) -> None:
        uploads, read = self._session.uploads, self._bytes_read()
        if read is None or read != self._bytes:
            self._bytes, self._heard_at = read, now
        if self._session.weights.is_up_to_date:
            self._up_to_date_at = now
        if (last := uploads.last_upload) is not None and last is not self._last_upload:
            steps, dropped = uploads.steps_received, uploads.steps_dropped.copy()
            self._window.append(_Uploaded(steps - self._steps, dropped - self._dropped, last.capped))
            self._last_upload, self._steps, self._dropped = last, steps, dropped
            self._upload_trouble = self._judge_uploads()

    def _silence(self, now: float) -> Trouble | None:
        """A client is silent once it has missed a keepalive, or is late to confirm weights."""
        silent_s, tick_s = now - self._heard_at, keepalive.TICK_S
        limit_s = (keepalive.KEEPALIVE_TICKS + 2) * tick_s if self._pulses else math.inf
        is_late = min(silent_s, now - self._session.meter.payload_due_at) > tick_s
        if not (is_late or silent_s > limit_s):
            return None
        return Trouble(
            kind="silent", explanation=f"It has been silent for {silent_s:.0f} s: {SILENT_CAUSES}."
        )

    def _judge_uploads(self) -> Trouble | None:
        steps = sum(each.steps for each in self._window)
        dropped = sum((each.dropped for each in self._window if each.dropped), Counter[str]())

        def rejected(reason: str, why: str | None) -> Trouble | None:
            if 2 * dropped[reason] <= steps:
                return None
            share = f"{dropped[reason] / steps:.0%}"
            return Trouble(kind="rejected", explanation=f"The server rejects {share} of its steps: {why}.")

        if invalid := rejected("invalid", self._session.uploads.invalid_reason):
            return invalid
        # A cap also makes steps arrive late, so it is named before that.
        if sum(each.capped for each in self._window) >= _CAPPED_SHARE * len(self._window):
            advice = "Raise its max_upload, or make its observations smaller."
            return Trouble(kind="upload_cap", explanation=f"Its upload cap holds its steps back. {advice}")
        return next(filter(None, (rejected(*each) for each in _REJECTIONS.items())), None)

    def _slow_download(self, now: float) -> Trouble | None:
        session = self._session
        if not session.weights.has_detour and now - self._up_to_date_at < _BEHIND_TICKS * keepalive.TICK_S:
            return None
        rate, cap = session.meter.rate, session.meter.cap_bps
        speed = f", at {format_rate(8 * rate)}" if rate else ""
        whose = "its own max_download" if cap == session.max_download_bps else "the server's cap"
        limit = f", under {whose} of {format_rate(cap)}" if cap else ""
        return Trouble(kind="slow_download", explanation=f"Weights reach it too slowly{speed}{limit}.")
