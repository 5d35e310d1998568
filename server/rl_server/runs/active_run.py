"""A run together with the background tasks that train it, export it and record its curves."""

import asyncio
from functools import partial

from rl_server.config import plugins
from rl_server.replay.store import ReplayStore
from rl_server.runs.exporter import PolicyExporter
from rl_server.runs.factory import BuiltRun
from rl_server.runs.metrics_logger import MetricsLogger
from rl_server.runs.past_versions import PastVersions
from rl_server.runs.training_loop import TrainingLoop
from rl_server.runs.training_thread import TrainingThread
from rl_shared.errors import RefusedError


class ActiveRun:
    """Starts a run's tasks, and wakes each when it has work. The event loop owns it."""

    def __init__(self, built: BuiltRun, thread: TrainingThread) -> None:
        self.run, self.files, self.started_by = built.run, built.files, built.started_by
        self.trainer, self.thread = built.trainer, thread
        self.versions = PastVersions(self.run, self.files)
        self.refusal: RefusedError | None = None
        """What its clients are told, once it has been stopped for a reset or for good."""
        self._stopped, self._told = asyncio.Event(), self._news()
        on_update = plugins.load("on_update", self.run.settings.on_update)
        self.subscribers: set[asyncio.Event] = set()
        """One event for each connection. All are set when an update begins or ends."""
        self.training_loop = TrainingLoop(
            self.run, built.trainer, built.checkpointer, thread, on_update, self._notify_change
        )
        self.metrics_logger = MetricsLogger(self.run, self.files)
        self._exporter = PolicyExporter(self.run, self.files, built.best)
        self._training_ended = asyncio.Event()
        supervise = partial(self.run.health.supervise, stop=self._training_ended)
        loops = (
            self._train(),
            supervise("exporting", self._exporter.loop),
            supervise("recording the curves", self.metrics_logger.loop),
        )
        writer = self.run.intake.replay_writer
        storing = [supervise("storing play", writer.loop)] if writer else []
        self.tasks = [asyncio.create_task(each) for each in (*loops, *storing)]
        """They end after `training_loop.close()`, with everything on disk."""

    def notify_upload(self) -> None:
        self.training_loop.note_upload()
        self._exporter.wake()
        self.notify_if_news()

    def notify_if_news(self) -> None:
        """Wakes the connections if the lesson or the league has changed."""
        if self._news() != self._told:
            self._notify_change()

    def close(self) -> None:
        """Interrupts training. `tasks` then end."""
        self.thread.close()
        self.training_loop.close()

    def stop(self, refusal: RefusedError) -> None:
        """Does the same, and ends its connections with this refusal."""
        self.refusal = refusal
        self._stopped.set()
        self.close()

    async def refuse_when_stopped(self) -> None:
        await self._stopped.wait()
        assert self.refusal is not None
        raise RefusedError(self.refusal.code, str(self.refusal))

    async def clear_stored_play(self) -> int:
        """Returns how many steps were stored. With replay off, an earlier start may have left some."""
        if replay := self.run.replay:
            steps = replay.store.steps
            await self.training_loop.clear_stored_play()
        else:
            store = await asyncio.to_thread(ReplayStore, self.files.replay, max_bytes=0, step_bytes=1)
            steps = store.steps
            await asyncio.to_thread(store.clear)
        return steps

    def _news(self) -> tuple[object, object]:
        return self.run.curriculum.message, self.run.league.message

    def _notify_change(self) -> None:
        self._told = self._news()
        self._exporter.wake()
        for event in self.subscribers:
            event.set()

    async def _train(self) -> None:
        try:
            await self.training_loop.loop()
        finally:
            self._training_ended.set()
            self._exporter.close()
            self.metrics_logger.close()
            if writer := self.run.intake.replay_writer:
                writer.close()
