"""Drives one policy's training: take a batch, train on it, write the journal, publish the new version."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from rl_server import logs
from rl_server.replay.schedule import Update
from rl_server.runs.checkpointer import Checkpointer
from rl_server.runs.health import Health
from rl_server.runs.run import Run
from rl_server.runs.training_thread import TrainingThread
from rl_server.runs.update_job import update_job
from rl_server.runs.waiting import wait_at_most
from rl_server.storage.checkpoints import Checkpoint
from rl_server.training.interface import StoppingError, TrainerInterface, UpdateResult
from rl_shared.errors import Error

_log, _progress_log = logging.getLogger(__name__), logging.getLogger(logs.PROGRESS)

_LOG_EVERY_S = 10.0
_JOURNAL_RETRY_S = 1.0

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
        trainer.turns = thread.turns
        self._wakeup, self._closing = asyncio.Event(), asyncio.Event()
        self._checkpoint_wanted, self._checkpoint_done = False, asyncio.Event()
        self._checkpointed_version = 0
        self._logged_at = -math.inf
        self._must_forget = self._has_ended = False
        self._rollback: tuple[Checkpoint, asyncio.Future[int]] | None = None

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
                if Health.CHECKPOINT_FAILED not in run.health.faults:
                    _log.info(
                        "Policy %r has stopped, and is saved at version %d.", run.name, run.stream.version
                    )
        except Exception as error:
            run.health.report(Health.DEAD, error)
        finally:
            self._trainer.interrupt()  # The task may have been cancelled without `close`.
            self._has_ended = True
            self._checkpoint_done.set()
            if self._rollback is not None:
                self._rollback[1].set_exception(StoppingError())

    def note_upload(self) -> None:
        if replay := self._run.replay:
            replay.schedule.batch_steps = self._run.intake.inbox.batch_steps
            replay.schedule.note_waiting(self._run.intake.inbox.fresh_steps, time.monotonic())
        self.wake()

    def wake(self) -> None:
        """Makes the loop look for work."""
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
        self._require_running()
        self._checkpoint_wanted = True
        self.wake()
        await self._checkpoint_done.wait()
        if self._has_ended:
            self._require_running()
        self._require_checkpoint()
        return self._checkpointed_version

    async def roll_back(self, snapshot: Checkpoint) -> int:
        """Returns the number of the new version that has the snapshot's weights."""
        self._require_running()
        if self._rollback is not None:
            raise Error(f"policy {self._run.name!r} is being rolled back already")
        done: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._rollback = snapshot, done
        self.wake()
        return await asyncio.shield(done)

    async def clear_stored_play(self) -> None:
        """Deletes it from the disk at once, and from memory before the next update. Waiting steps go too."""
        if writer := self._run.intake.replay_writer:
            self._run.intake.inbox.drop_waiting("cleared")
            self._must_forget = True
            self._on_change()
            await writer.clear()

    def _require_checkpoint(self) -> None:
        if problem := self._run.health.faults.get(Health.CHECKPOINT_FAILED):
            raise Error(problem)

    def _require_running(self) -> None:
        faults = self._run.health.faults
        if blocked := faults.get(Health.DEAD) or faults.get(Health.JOURNAL_FAILED):
            raise Error(blocked)
        if self._closing.is_set():
            raise Error(f"policy {self._run.name!r} is being stopped")

    async def _step(self) -> None:
        self._wakeup.clear()
        if self._rollback is not None:
            snapshot, done = self._rollback
            try:
                done.set_result(await self._roll_back(snapshot))
            except Error as error:
                done.set_exception(error)
            self._rollback = None
            return
        if self._must_forget and self._run.replay:
            self._run.replay.forget()
            self._must_forget = False
        if self._checkpoint_wanted or time.monotonic() >= self._checkpointer.due_at:
            await self._checkpoint()
            if self._closing.is_set():
                return
        # Read once, because a disk thread may store more demonstrations at any moment.
        demonstration_steps = self._check_demonstrations()
        kind, due_at = self._next_update(demonstration_steps, now := time.monotonic())
        if due_at > now:
            await wait_at_most(self._wakeup, min(due_at, self._checkpointer.due_at) - now)
            return
        published = await self._update(kind, demonstration_steps)
        self._on_change()
        if published:
            await self._report()

    async def _roll_back(self, snapshot: Checkpoint) -> int:
        """The checkpoint before it leaves a snapshot, by which the rollback can be undone."""
        run, inbox = self._run, self._run.intake.inbox
        run.left_version = run.stream.version
        self._checkpointer.mark_checkpoint_outdated()
        await self._checkpoint()
        self._require_checkpoint()
        inbox.take_none()
        try:
            update = await self._thread.run(partial(self._trainer.roll_back, snapshot))
            if not await self._write_journal(update):
                raise StoppingError
        except Error:
            inbox.finish(succeeded=False)
            raise
        run.publish_rollback(update, time.monotonic())
        self._on_change()
        await self._checkpoint()
        versions = snapshot.header.version, run.stream.version
        _log.info("Policy %r has gone back to the weights of version %d, as version %d.", run.name, *versions)
        self._require_checkpoint()
        return run.stream.version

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

    def _next_update(self, demonstration_steps: int, now: float) -> tuple[Update | None, float]:
        """Returns the kind of the next update, which is None for a warm start alone, and when it is due."""
        run, inbox = self._run, self._run.intake.inbox
        if run.progress.paused or inbox.closed:
            return None, math.inf
        # A warm start's versions make the waiting steps stale, so it goes first only if it has more steps.
        if (warm_start_steps := self._warm_start_steps(demonstration_steps)) > inbox.queued:
            return None, now
        if run.replay is None:
            return Update.FRESH, now if inbox.has_batch else math.inf
        run.replay.schedule.batch_steps = inbox.batch_steps
        kind, due_at = run.replay.schedule.next_update(inbox.fresh_steps, inbox.late_steps, now)
        # Replay does no warm start, so one that has never been done goes before it.
        needs_warm_start = warm_start_steps and not run.progress.cloned_steps and kind is Update.REPLAY
        return None if needs_warm_start else kind, due_at

    def _warm_start_steps(self, demonstration_steps: int) -> int:
        """Returns the recorded steps that the warm start has not seen, or 0 once play is trained on."""
        run = self._run
        wanted = run.settings.imitation.epochs and not run.intake.inbox.trained and not run.progress.finished
        return max(0, demonstration_steps - run.progress.cloned_steps) if wanted else 0

    async def _update(self, kind: Update | None, demonstration_steps: int) -> bool:
        """Returns whether a new version was published."""
        run, inbox, update = self._run, self._run.intake.inbox, None
        with run.health.attempt(Health.UPDATE_FAILED):  # Even taking the batch can run out of memory.
            job = update_job(
                run, self._trainer, kind, self._warm_start_steps(demonstration_steps), self._must_yield
            )
            self._on_change()
            update = await self._thread.run(job)
        if run.replay and kind is not None:
            run.replay.end(update, time.monotonic())
        if update is None and self._closing.is_set():
            inbox.give_back()
            return False
        run.progress.cloned_steps = demonstration_steps
        if update is None:
            inbox.finish(succeeded=False)
            return False
        if journalled := await self._write_journal(update):
            run.publish(update, time.monotonic())
        return journalled

    def _must_yield(self) -> bool:
        """Whether replay should end early. The training thread calls it."""
        is_asked = self._checkpoint_wanted or self._must_forget or self._rollback is not None
        return is_asked or self._run.progress.paused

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
