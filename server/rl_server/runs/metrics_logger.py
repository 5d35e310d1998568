"""Records a run's figures over time, as curves for the dashboard and as events for TensorBoard."""

import asyncio
import math
import time
from itertools import islice

from rl_server import status
from rl_server.runs.health import Health
from rl_server.runs.run import Run
from rl_server.runs.waiting import wait_at_most
from rl_server.storage.curves import MAX_SERIES, Curves, Point
from rl_server.storage.data_folder import PolicyFiles
from rl_server.storage.tensorboard import TensorBoardWriter

_EVERY_S = 1.0
_EVENT_GAP_SHARE, _MAX_EVENT_GAP_S = 0.01, 60.0
"""Event files only grow, so the gap between events is this share of the uptime, up to a limit."""
_NUMBERS = (
    "version",
    "return_mean",
    "recent_return_mean",
    "play_hours",
    "reuse",
    "evaluation_return_mean",
    "rating",
    "lag_mean",
    "update_bytes",
    "observation_outliers",
    "reward_outliers",
)
_GROUPS = "last_update", "metrics", "evaluation_metrics"
"""These fields of the status get curves. A number in a group has a name such as `last_update/entropy`."""


class MetricsLogger:
    """The task that records one run's curves. The event loop owns it, and disk threads do the writing."""

    def __init__(self, run: Run, files: PolicyFiles) -> None:
        self.curves = Curves(files.curves)
        self._run, self._tensorboard = run, TensorBoardWriter(files.tensorboard)
        self._closing = asyncio.Event()
        self._started, self._last_event_at = time.monotonic(), -math.inf
        # Nothing is written until the run moves on, because after a restart the status lacks figures that
        # the last stored point has.
        self._curves_position = self._events_position = self._position()

    async def loop(self) -> None:
        """Records until `close` is called, and then writes a last point."""
        while not await wait_at_most(self._closing, _EVERY_S):
            await self._record(min(_EVENT_GAP_SHARE * (time.monotonic() - self._started), _MAX_EVENT_GAP_S))
        await self._record(0)
        self._tensorboard.close()

    def close(self) -> None:
        self._closing.set()

    def _position(self) -> tuple[int, int]:
        return self._run.stream.version, self._run.stats.evaluation.episodes

    async def _record(self, event_gap_s: float) -> None:
        position = self._position()
        if position == self._curves_position == self._events_position:
            return
        with self._run.health.attempt(Health.CURVES_FAILED):
            point = _point(self._run.status())
            if position != self._curves_position:
                await asyncio.to_thread(self.curves.add, point)
                self._curves_position = position
            if time.monotonic() - self._last_event_at >= event_gap_s:
                await asyncio.to_thread(self._tensorboard.add, point)
                self._events_position, self._last_event_at = position, time.monotonic()


def _point(policy: status.Policy) -> Point:
    figures = {key: value for key in _NUMBERS if (value := getattr(policy, key)) is not None}
    figures |= {"lesson": policy.lesson.number} if policy.lesson else {}
    figures |= {f"{key}/{name}": value for key in _GROUPS for name, value in getattr(policy, key).items()}
    return Point(policy.steps_trained, dict(islice(figures.items(), MAX_SERIES)))
