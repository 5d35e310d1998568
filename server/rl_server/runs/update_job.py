"""Takes what one update needs from a run, on the event loop, and returns the work for the training thread."""

import random
import time
from collections.abc import Callable

from rl_server.replay.schedule import Update
from rl_server.runs.run import Run
from rl_server.training.interface import ImitationBatch, TrainerInterface, UpdateResult

_MAX_IMITATION_BYTES = 512 << 20
_WARM_START_STEPS, _MIN_IMITATION_STEPS = 65_536, 256


def update_job(
    run: Run,
    trainer: TrainerInterface,
    kind: Update | None,
    warm_start_steps: int,
    must_yield: Callable[[], bool],
) -> Callable[[], UpdateResult | None]:
    """Starts the update in the inbox. A `kind` of None is a warm start alone.

    The work returns None for a warm start whose demonstrations cannot be read.
    """
    inbox, replay = run.intake.inbox, run.replay
    take = {None: inbox.take_none, Update.FRESH: inbox.take, Update.REPLAY: inbox.take_for_replay}
    batch, received, late_steps = take[kind]() or [], inbox.in_training, inbox.late_training_steps
    if replay and kind is not None:
        replay.schedule.begin(kind, inbox.training_steps, time.monotonic())
    budget_bytes, version = run.stream.budget.budget_bytes(), run.stream.version
    draw_imitation, is_self_play = _imitation(run, warm_start_steps), bool(run.league.members)

    def work() -> UpdateResult | None:
        imitation = draw_imitation()
        if replay and kind is Update.REPLAY:
            replay.buffer.add(received)
            return trainer.replay(
                batch, replay.rounds(version, time.monotonic, must_yield), imitation, budget_bytes
            )
        update = None
        if batch or imitation:
            update = trainer.train(batch, imitation, budget_bytes, late_steps, is_self_play)
        if replay:
            replay.buffer.add(received)
        return update

    return work


def _imitation(run: Run, warm_start_steps: int) -> Callable[[], ImitationBatch | None]:
    """Returns a function that reads the demonstrations for this update from the disk."""
    settings, store = run.settings.imitation, run.intake.demonstrations
    faded = min(max((run.intake.inbox.trained - store.trained_steps_at_newest) / settings.fade_steps, 0), 1)
    weight = settings.weight * (1 - faded) if store.steps else 0.0
    wanted = (
        _WARM_START_STEPS if warm_start_steps else max(run.settings.train.batch_size, _MIN_IMITATION_STEPS)
    )
    wanted = min(wanted, _MAX_IMITATION_BYTES // run.policy.spaces.observations.dtype.itemsize)
    rng = random.Random(run.stream.version)

    def draw() -> ImitationBatch | None:
        drawn = store.sample(wanted, rng) if warm_start_steps or weight else []
        return ImitationBatch(drawn, warm_start_steps, weight) if drawn else None

    return draw
