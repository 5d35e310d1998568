"""The loop that decides what one policy trains on next, and hands it to the training thread."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Protocol

from rl_server.run import Run, Start, Update, summary
from rl_shared.errors import Error
from rl_shared.fragment import Fragment

_log = logging.getLogger(__name__)

_LOG_EVERY_S = 10.0
_LESSON_BYTES, _LESSON_STEPS = 512 << 20, 65_536
_LEAST_LESSON_STEPS = 256

Callback = Callable[[str, dict[str, Any]], object]


@dataclass(frozen=True)
class Lesson:
    demonstrations: Sequence[Fragment]
    warm_start_steps: int
    """How many steps of the store are new to the warm start. 0 means none is due."""
    weight: float
    """Of the extra loss."""


class Trains(Protocol):
    start: Start

    def train(
        self, fragments: Sequence[Fragment], lesson: Lesson | None, budget_bytes: float, /
    ) -> Update: ...

    def interrupt(self) -> None: ...


class Coach:
    def __init__(
        self,
        run: Run,
        trainer: Trains,
        thread: Executor,
        on_update: Callback | None,
        announce: Callable[[], None],
    ) -> None:
        self.arrival = asyncio.Event()
        """Set it when an upload has come."""
        self._run, self._trainer, self._thread = run, trainer, thread
        self._on_update, self._announce = on_update, announce
        self._cloned_steps = 0
        self._rng = random.Random(run.settings.seed)

    async def loop(self) -> None:
        try:
            await self._train_until_finished()
        except asyncio.CancelledError:
            self._trainer.interrupt()
            raise

    async def _train_until_finished(self) -> None:
        run, logged_at = self._run, -math.inf
        while not run.finished:
            while (batch := self._next_batch()) is None:
                self.arrival.clear()
                await self.arrival.wait()
            self._announce()
            updated = await self._update(batch)
            self._announce()
            if updated and self._on_update is not None:
                await self._attempt("on_update failed", self._on_update, run.name, run.status())
            if run.finished or time.monotonic() - logged_at >= _LOG_EVERY_S:
                logged_at = time.monotonic()
                _log.info("Policy %r: %s", run.name, summary(run.status()))
        _log.info(
            "Policy %r has finished (%s). Games may still play and evaluate it.", run.name, run.finished
        )

    @property
    def _warm_start_steps(self) -> int:
        """The warm start lasts until the first update from the policy's own play."""
        run = self._run
        wanted = run.settings.imitation.epochs and not run.lifetime_steps
        return run.demonstrations.steps - self._cloned_steps if wanted else 0

    def _next_batch(self) -> list[Fragment] | None:
        inbox = self._run.inbox
        # A warm start's versions make waiting steps stale, so it goes first only when it has more to offer.
        return inbox.take_nothing() if self._warm_start_steps > inbox.queued else inbox.take()

    async def _update(self, batch: list[Fragment]) -> bool:
        run, imitation, store = self._run, self._run.settings.imitation, self._run.demonstrations
        new_steps, self._cloned_steps = self._warm_start_steps, store.steps
        faded = min(max((run.lifetime_steps - store.newest_at) / imitation.fade_steps, 0), 1)
        weight = imitation.weight * (1 - faded) if store.steps else 0.0
        wanted = _LESSON_STEPS if new_steps else max(run.settings.train.batch_size, _LEAST_LESSON_STEPS)
        wanted = min(wanted, _LESSON_BYTES // run.start.spaces.observations.dtype.itemsize)
        budget_bytes = run.audience.budget_bytes()

        def train() -> Update:
            lesson = Lesson(store.draw(wanted, self._rng), new_steps, weight) if new_steps or weight else None
            return self._trainer.train(batch, lesson, budget_bytes)

        update = await self._attempt("the last update failed and was undone", train)
        if isinstance(update, Update):
            run.publish(update, time.monotonic())
            return True
        run.inbox.finish(succeeded=False)
        return False

    async def _attempt(self, complaint: str, function: Callable[..., object], *arguments: object) -> object:
        run = self._run
        try:
            result = await asyncio.wrap_future(self._thread.submit(function, *arguments))
        except Exception as error:
            if run.problems.get(complaint) != (problem := f"{complaint}: {error}"):
                _log.error("Policy %r: %s", run.name, problem, exc_info=not isinstance(error, Error))
            run.problems[complaint] = problem
            return None
        run.problems.pop(complaint, None)
        return result
