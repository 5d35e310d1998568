"""The loop that decides what one policy trains on next, and hands it to the training thread."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from rl_server import logs
from rl_server.runs.checkpointer import Checkpointer
from rl_server.runs.run import DEAD, HALTING, UNRECORDED, Run, summary
from rl_server.runs.training_thread import TrainingThread
from rl_server.runs.waiting import wait_at_most
from rl_server.training.interface import (
    ImitationBatch,
    StoppingError,
    TrainerInterface,
    UpdateResult,
)
from rl_shared.errors import Error
from rl_shared.rollouts.fragment import Fragment

_log, _progress = logging.getLogger(__name__), logging.getLogger(logs.PROGRESS)

_LOG_EVERY_S = 10.0
_LESSON_BYTES, _LESSON_STEPS = 512 << 20, 65_536
_LEAST_LESSON_STEPS = 256
_RETRY_S = 1.0
_FATAL_FAILURES = 3

_UNDONE = "the last update failed and was undone"
_UNSAVED = "the last checkpoint failed, and is tried again at the next interval"

_Result = TypeVar("_Result")
Callback = Callable[[str, dict[str, Any]], object]


class TrainingLoop:
    def __init__(
        self,
        run: Run,
        trainer: TrainerInterface,
        checkpointer: Checkpointer,
        thread: TrainingThread,
        on_update: Callback | None,
        announce: Callable[[], None],
    ) -> None:
        self.arrival = asyncio.Event()
        """Set it when an upload has come."""
        self._run, self._trainer, self._checkpointer, self._thread = run, trainer, checkpointer, thread
        self._on_update, self._announce = on_update, announce
        self._closing = asyncio.Event()
        self._saved = asyncio.Event()
        self._save_wanted, self._saved_version = False, 0
        self._failures = 0
        self._logged_at = -math.inf

    @property
    def last_progress_at(self) -> float:
        return self._trainer.last_progress_at

    async def loop(self) -> None:
        """Ends after `close`, with a checkpoint written."""
        try:
            while not self._closing.is_set():
                await self._take_turn()
            if UNRECORDED in self._run.problems:
                # The learner is ahead of the journal, and must not be stored as if it were level with it.
                _log.error("Policy %r: stopping with no new checkpoint, as a crash would.", self._run.name)
            else:
                await self._save()
        except Exception as error:
            _log.exception("Policy %r: %s", self._run.name, DEAD)
            self._run.problems[DEAD] = f"{DEAD}: {error!r}"
        finally:
            self._trainer.interrupt()  # For a task that is cancelled without `close`.

    def close(self) -> None:
        self._trainer.interrupt()
        self._closing.set()
        self.arrival.set()

    def pause(self, paused: bool) -> None:
        """An update that is under way goes on to its end."""
        if paused != self._run.paused:
            _log.info("Policy %r: training is %s", self._run.name, "paused" if paused else "resumed")
        self._run.paused = paused
        self.arrival.set()

    async def save_soon(self) -> int:
        """Returns the version, once it is in a checkpoint."""
        problems = self._run.problems
        if blocked := problems.get(DEAD) or problems.get(UNRECORDED):
            raise Error(blocked)
        self._save_wanted = True
        self.arrival.set()
        await self._saved.wait()
        if _UNSAVED in problems:
            raise Error(problems[_UNSAVED])
        return self._saved_version

    def is_healthy(self) -> bool:
        """False if the policy cannot learn. Waiting for steps, however long, is healthy."""
        return self._failures < _FATAL_FAILURES and self._run.problems.keys().isdisjoint(HALTING)

    async def _take_turn(self) -> None:
        self.arrival.clear()
        if self._save_wanted or time.monotonic() >= self._checkpointer.due_at:
            await self._save()
            if self._closing.is_set():
                return
        if (batch := self._next_batch()) is None:
            await wait_at_most(self.arrival, self._checkpointer.due_at - time.monotonic())
            return
        self._announce()
        updated = await self._update(batch)
        self._announce()
        if updated:
            await self._report()

    @property
    def _warm_start_steps(self) -> int:
        """The warm start lasts until the first update from the policy's own play."""
        run = self._run
        wanted = run.settings.imitation.epochs and not run.inbox.trained and not run.finished
        return max(0, run.demonstrations.steps - run.cloned_steps) if wanted else 0

    def _next_batch(self) -> list[Fragment] | None:
        inbox = self._run.inbox
        if self._run.paused:
            return None
        # A warm start's versions make waiting steps stale, so it goes first only when it has more to offer.
        return inbox.take_nothing() if self._warm_start_steps > inbox.queued else inbox.take()

    async def _update(self, batch: list[Fragment]) -> bool:
        run, shown_steps = self._run, self._run.demonstrations.steps
        update = await self._attempt(_UNDONE, self._thread.run(self._training(batch)))
        if update is None and self._closing.is_set():
            run.inbox.give_back()
            return False
        run.cloned_steps = shown_steps
        if update is None:
            self._failures += 1
            run.inbox.finish(succeeded=False)
            return False
        self._failures = 0
        if recorded := await self._record(update):
            run.publish(update, time.monotonic())
        return recorded

    def _training(self, batch: list[Fragment]) -> Callable[[], UpdateResult]:
        run, settings, store = self._run, self._run.settings.imitation, self._run.demonstrations
        new_steps = self._warm_start_steps
        faded = min(max((run.inbox.trained - store.newest_at) / settings.fade_steps, 0), 1)
        weight = settings.weight * (1 - faded) if store.steps else 0.0
        wanted = _LESSON_STEPS if new_steps else max(run.settings.train.batch_size, _LEAST_LESSON_STEPS)
        wanted = min(wanted, _LESSON_BYTES // run.policy.spaces.observations.dtype.itemsize)
        budget_bytes, rng = run.link_budget.budget_bytes(), random.Random(run.history.version)

        def train() -> UpdateResult:
            imitation = (
                ImitationBatch(store.draw(wanted, rng), new_steps, weight) if new_steps or weight else None
            )
            return self._trainer.train(batch, imitation, budget_bytes)

        return train

    async def _record(self, update: UpdateResult) -> bool:
        """Tries until the journal has the update, or the server stops."""
        while True:
            await self._attempt(UNRECORDED, asyncio.to_thread(self._checkpointer.record(update)))
            if UNRECORDED not in self._run.problems:
                return True
            if await wait_at_most(self._closing, _RETRY_S):
                return False

    async def _report(self) -> None:
        run = self._run
        if self._on_update is not None:
            await self._attempt(
                "on_update failed", self._thread.run(partial(self._on_update, run.name, run.status()))
            )
        if run.finished or time.monotonic() - self._logged_at >= _LOG_EVERY_S:
            self._logged_at = time.monotonic()
            _progress.info("Policy %r: %s", run.name, summary(run.status()))
        if run.finished:
            await self._save()
            _log.info(
                "Policy %r has finished (%s). Games may still play and evaluate it.", run.name, run.finished
            )

    async def _save(self) -> None:
        # Whoever asks from now on waits for the next one.
        saved, self._saved, self._save_wanted = self._saved, asyncio.Event(), False
        await self._attempt(_UNSAVED, asyncio.to_thread(self._checkpointer.save()))
        self._saved_version = self._run.history.version
        saved.set()

    async def _attempt(self, complaint: str, work: Awaitable[_Result]) -> _Result | None:
        """None if it raised. The status then has the complaint, until such work succeeds."""
        run = self._run
        try:
            result = await work
        except StoppingError:
            return None
        except Exception as error:
            if run.problems.get(complaint) != (problem := f"{complaint}: {error}"):
                _log.error("Policy %r: %s", run.name, problem, exc_info=not isinstance(error, Error))
            run.problems[complaint] = problem
            return None
        run.problems.pop(complaint, None)
        return result
