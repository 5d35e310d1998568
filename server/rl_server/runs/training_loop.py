"""Drives one policy's training: take a batch, train on it, write the journal, publish the new version."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from rl_server import logs
from rl_server.runs.checkpointer import Checkpointer
from rl_server.runs.health import Health
from rl_server.runs.run import Run
from rl_server.runs.training_thread import TrainingThread
from rl_server.runs.waiting import wait_at_most
from rl_server.training.interface import ImitationBatch, TrainerInterface, UpdateResult
from rl_shared.errors import Error
from rl_shared.rollouts.fragment import Fragment

_log, _progress_log = logging.getLogger(__name__), logging.getLogger(logs.PROGRESS)

_LOG_EVERY_S = 10.0
_JOURNAL_RETRY_S = 1.0
_MAX_IMITATION_BYTES = 512 << 20
_WARM_START_STEPS, _MIN_IMITATION_STEPS = 65_536, 256

UpdateCallback = Callable[[str, dict[str, Any]], object]
"""The user's `on_update`. It gets the policy's name, and its status as a dict."""


class TrainingLoop:
    """The task that decides what a policy trains on next, and when to checkpoint. The event loop owns it."""

    def __init__(
        self,
        run: Run,
        trainer: TrainerInterface,
        checkpointer: Checkpointer,
        thread: TrainingThread,
        on_update: UpdateCallback | None,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called when an update begins and when it ends, since clients need a new grant."""
        self._run, self._trainer, self._checkpointer, self._thread = run, trainer, checkpointer, thread
        self._on_update, self._on_change = on_update, on_change
        self._wakeup, self._closing = asyncio.Event(), asyncio.Event()
        self._checkpoint_wanted, self._checkpoint_done = False, asyncio.Event()
        self._checkpointed_version = 0
        self._logged_at = -math.inf

    @property
    def last_progress_at(self) -> float:
        return self._trainer.last_progress_at

    async def loop(self) -> None:
        """Trains until `close` is called, and then writes a last checkpoint.

        It is not started again after a crash, because the learner may then be out of step with the stream.
        """
        run = self._run
        try:
            while not self._closing.is_set():
                await self._step()
            if Health.JOURNAL_FAILED in run.health.faults:
                # The learner is one update ahead of the journal, and a checkpoint would hide that.
                _log.error("Policy %r: stopping with no new checkpoint, as a crash would.", run.name)
            else:
                await self._checkpoint()
        except Exception as error:
            run.health.report(Health.DEAD, error)
        finally:
            self._trainer.interrupt()  # The task may have been cancelled without `close`.

    def wake(self) -> None:
        """Makes the loop look for work, as after an upload."""
        self._wakeup.set()

    def close(self) -> None:
        self._trainer.interrupt()
        self._closing.set()
        self.wake()

    def pause(self, paused: bool) -> None:
        """Pauses or resumes training. An update that is under way runs to its end."""
        if paused != self._run.progress.paused:
            _log.info("Policy %r: training is %s", self._run.name, "paused" if paused else "resumed")
        self._run.progress.paused = paused
        self.wake()

    async def request_checkpoint(self) -> int:
        """Waits until a checkpoint has been written, and returns its version."""
        faults = self._run.health.faults
        if blocked := faults.get(Health.DEAD) or faults.get(Health.JOURNAL_FAILED):
            raise Error(blocked)
        self._checkpoint_wanted = True
        self.wake()
        await self._checkpoint_done.wait()
        if Health.CHECKPOINT_FAILED in faults:
            raise Error(faults[Health.CHECKPOINT_FAILED])
        return self._checkpointed_version

    async def _step(self) -> None:
        self._wakeup.clear()
        if self._checkpoint_wanted or time.monotonic() >= self._checkpointer.due_at:
            await self._checkpoint()
            if self._closing.is_set():
                return
        # Read once, because a disk thread may store more demonstrations at any moment.
        demonstration_steps = self._check_demonstrations()
        if (batch := self._take_batch(demonstration_steps)) is None:
            await wait_at_most(self._wakeup, self._checkpointer.due_at - time.monotonic())
            return
        self._on_change()
        published = await self._update(batch, demonstration_steps)
        self._on_change()
        if published:
            await self._report()

    def _check_demonstrations(self) -> int:
        """Reports any that cannot be used, and returns the number of stored steps."""
        run, store = self._run, self._run.intake.demonstrations
        if problem := store.problem:
            run.health.report(Health.DEMONSTRATIONS_SKIPPED, Error(problem))
        else:
            run.health.clear(Health.DEMONSTRATIONS_SKIPPED)
        if (gone := run.progress.cloned_steps - (steps := store.steps)) > 0:
            _log.warning("Policy %r: %d recorded steps are no longer in its file.", run.name, gone)
            run.progress.cloned_steps = steps  # Otherwise the warm start would miss as many new ones.
        return steps

    def _take_batch(self, demonstration_steps: int) -> list[Fragment] | None:
        """Returns None if there is nothing to train on, and an empty batch for a warm start alone."""
        inbox = self._run.intake.inbox
        if self._run.progress.paused:
            return None
        # A warm start's versions make the waiting steps stale, so it goes first only if it has more steps.
        warm_start_first = self._warm_start_steps(demonstration_steps) > inbox.queued
        try:
            return inbox.take_for_warm_start() if warm_start_first else inbox.take()
        except MemoryError as error:  # Joining the fragments copies them.
            self._run.health.report(Health.UPDATE_FAILED, error)
            inbox.finish(succeeded=False)
            self._on_change()
            return None

    def _warm_start_steps(self, demonstration_steps: int) -> int:
        """Returns the recorded steps that the warm start has not seen, or 0 once play is trained on."""
        run = self._run
        wanted = run.settings.imitation.epochs and not run.intake.inbox.trained and not run.progress.finished
        return max(0, demonstration_steps - run.progress.cloned_steps) if wanted else 0

    async def _update(self, batch: list[Fragment], demonstration_steps: int) -> bool:
        """Returns whether a new version was published."""
        run, update = self._run, None
        with run.health.attempt(Health.UPDATE_FAILED):
            update = await self._thread.run(self._training_job(batch, demonstration_steps))
        if update is None and self._closing.is_set():
            run.intake.inbox.give_back()
            return False
        run.progress.cloned_steps = demonstration_steps
        if update is None:
            run.intake.inbox.finish(succeeded=False)
            return False
        if journalled := await self._write_journal(update):
            run.publish(update, time.monotonic())
        return journalled

    def _training_job(
        self, batch: list[Fragment], demonstration_steps: int
    ) -> Callable[[], UpdateResult | None]:
        """Reads what the update needs from the run, and returns the work for the training thread.

        That work returns None for a warm start whose demonstrations cannot be read.
        """
        run, settings, store = self._run, self._run.settings.imitation, self._run.intake.demonstrations
        new_steps = self._warm_start_steps(demonstration_steps)
        faded = min(
            max((run.intake.inbox.trained - store.trained_steps_at_newest) / settings.fade_steps, 0), 1
        )
        weight = settings.weight * (1 - faded) if demonstration_steps else 0.0
        wanted = _WARM_START_STEPS if new_steps else max(run.settings.train.batch_size, _MIN_IMITATION_STEPS)
        wanted = min(wanted, _MAX_IMITATION_BYTES // run.policy.spaces.observations.dtype.itemsize)
        budget_bytes, rng = run.stream.budget.budget_bytes(), random.Random(run.stream.version)

        def train() -> UpdateResult | None:
            drawn = store.sample(wanted, rng) if new_steps or weight else []
            imitation = ImitationBatch(drawn, new_steps, weight) if drawn else None
            return self._trainer.train(batch, imitation, budget_bytes) if batch or drawn else None

        return train

    async def _write_journal(self, update: UpdateResult) -> bool:
        """Retries until the journal has the update. Returns False if the server stops first."""
        while True:
            with self._run.health.attempt(Health.JOURNAL_FAILED):
                await asyncio.to_thread(self._checkpointer.journal_job(update))
                return True
            if await wait_at_most(self._closing, _JOURNAL_RETRY_S):
                return False

    async def _report(self) -> None:
        run, finished = self._run, self._run.progress.finished
        if self._on_update is not None:
            with run.health.attempt(Health.CALLBACK_FAILED):
                await self._thread.run(partial(self._on_update, run.name, run.status().model_dump()))
        if finished or time.monotonic() - self._logged_at >= _LOG_EVERY_S:
            self._logged_at = time.monotonic()
            _progress_log.info("Policy %r: %s", run.name, run.status().summary())
        if finished:
            await self._checkpoint()
            _log.info(
                "Policy %r has finished (%s). Games may still play and evaluate it.", run.name, finished
            )

    async def _checkpoint(self) -> None:
        # A request that comes from now on waits for the next checkpoint.
        done, self._checkpoint_done, self._checkpoint_wanted = self._checkpoint_done, asyncio.Event(), False
        with self._run.health.attempt(Health.CHECKPOINT_FAILED):
            await asyncio.to_thread(self._checkpointer.checkpoint_job())
        self._checkpointed_version = self._run.stream.version
        done.set()
