"""Writes down how a run's figures change, for the dashboard and for TensorBoard."""

import asyncio
import logging
import math
import time

from rl_server.runs.run import Run
from rl_server.runs.waiting import wait_at_most
from rl_server.storage.curves import Curves, Point
from rl_server.storage.data_folder import PolicyFiles
from rl_server.storage.tensorboard import TensorBoardWriter
from rl_shared.errors import Error

_log = logging.getLogger(__name__)

_EVERY_S = 1.0
_EVENT_SHARE, _SLOWEST_EVENT_S = 0.01, 60.0
"""Event files only grow, so events come ever more rarely: a hundredth of the time so far apart."""
_UNWRITTEN = "the curves are not being kept"


class MetricsLogger:
    def __init__(self, run: Run, files: PolicyFiles) -> None:
        self.curves = Curves(files.curves)
        self._run, self._events = run, TensorBoardWriter(files.tensorboard)
        self._closing = asyncio.Event()
        self._started, self._event_at = time.monotonic(), -math.inf
        # Until something happens, the status lacks figures that the last stored point has.
        self._in_curves = self._in_events = self._progress()

    async def loop(self) -> None:
        """Ends after `close`, with the last point written."""
        while not await wait_at_most(self._closing, _EVERY_S):
            await self._note(min(_EVENT_SHARE * (time.monotonic() - self._started), _SLOWEST_EVENT_S))
        await self._note(0)
        self._events.close()

    def close(self) -> None:
        self._closing.set()

    def _progress(self) -> tuple[int, int]:
        return self._run.inbox.version, self._run.evaluations

    async def _note(self, event_gap_s: float) -> None:
        run, progress = self._run, self._progress()
        if progress == self._in_curves == self._in_events:
            return
        point = Point.of(run.status())
        try:
            if progress != self._in_curves:
                await asyncio.to_thread(self.curves.add, point)
                self._in_curves = progress
            if time.monotonic() - self._event_at >= event_gap_s:
                await asyncio.to_thread(self._events.add, point)
                self._in_events, self._event_at = progress, time.monotonic()
        except Error as error:
            if _UNWRITTEN not in run.problems:
                _log.error("Policy %r: %s: %s", run.name, _UNWRITTEN, error)
            run.problems[_UNWRITTEN] = f"{_UNWRITTEN}: {error}"
        else:
            run.problems.pop(_UNWRITTEN, None)
