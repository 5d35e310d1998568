"""Stores a run: every version in the journal, and now and then the learner in a checkpoint and a snapshot."""

import time
from collections.abc import Callable, Sequence

from rl_server.runs.run import Run
from rl_server.storage import backlog, checkpoints, snapshots
from rl_server.storage.counters import Counters
from rl_server.storage.data_folder import PolicyFiles
from rl_server.storage.journal import Journal
from rl_server.storage.recovery import recorded_settings
from rl_server.storage.snapshots import Snapshots
from rl_server.training.interface import UpdateResult
from rl_shared.packing import Array
from rl_shared.protocol.messages import Delta, Keyframe

_MIN_INTERVAL_IN_WRITES = 10
"""Training waits for each checkpoint, so the gap to the next is at least this multiple of its duration."""

DiskJob = Callable[[], None]


class Checkpointer:
    """Takes snapshots of a run on the event loop, and returns jobs that write them on a disk thread.

    Only one job may run at a time, and none during an update.
    """

    def __init__(self, run: Run, files: PolicyFiles, trainer_state: Callable[[], dict[str, Array]]) -> None:
        self.due_at = time.monotonic() + run.settings.checkpoint.every_s
        """When the next checkpoint should be written."""
        self._run, self._files, self._trainer_state = run, files, trainer_state
        self._journal, self._snapshots = Journal(files.journal), Snapshots(files.snapshots)
        self._journalled_revision = 0
        self._checkpointed_position: tuple[int, ...] | None = None

    def store_new_run(self) -> None:
        """Writes the first checkpoint and starts the journal. It blocks, before any client has joined."""
        run = self._run
        self._snapshots.set_aside()
        self._checkpoint(run.counters())()
        self._journal.create(run.id, run.policy.model, run.policy.keyframe, run.counters())

    def mark_checkpoint_current(self) -> None:
        """Skips checkpoints until something changes, so that repeated restarts do not push out older ones."""
        self._checkpointed_position = self._position()

    def mark_checkpoint_outdated(self) -> None:
        self._checkpointed_position = None

    def journal_job(self, update: UpdateResult) -> DiskJob:
        """Returns a job that journals the run as it will be once this update is published."""
        delta, keyframe = self._run.stream.history.next_messages(update.encoded)
        counters = self._run.counters_after(update)
        return self._journal_entry([delta, keyframe] if keyframe else [delta], counters)

    def checkpoint_job(self) -> DiskJob:
        """Returns a job that writes a checkpoint, if anything has changed since the last one."""
        every_s = self._run.settings.checkpoint.every_s
        self.due_at = time.monotonic() + every_s  # Even if no job comes of this call.
        counters = self._run.counters()
        # The journal goes first, so that it has counted every step that the checkpoint holds.
        jobs = self._journal_entry([], counters), self._checkpoint(counters)

        def write() -> None:
            started = time.monotonic()
            try:
                for job in jobs:
                    job()
            finally:
                self.due_at = started + max(every_s, _MIN_INTERVAL_IN_WRITES * (time.monotonic() - started))

        return write

    def _position(self) -> tuple[int, ...]:
        """Returns figures that change whenever a checkpoint's contents would."""
        inbox, league = self._run.intake.inbox, self._run.league
        return self._run.stream.version, inbox.received, inbox.queued, league.games, len(league.members)

    def _journal_entry(self, weights: Sequence[Delta | Keyframe], counters: Counters) -> DiskJob:
        cursors, oldest = self._run.intake.cursors, self._run.stream.history.oldest
        changed, revision = cursors.changed_since(self._journalled_revision), cursors.revision

        def write() -> None:
            if weights or changed or counters != self._run.journalled:
                self._journal.append(weights, oldest, counters, changed)
                self._run.journalled, self._journalled_revision = counters, revision

        return write

    def _checkpoint(self, counters: Counters) -> DiskJob:
        run, waiting, position = self._run, self._run.intake.inbox.backlog(), self._position()
        header = checkpoints.CheckpointHeader(
            format=checkpoints.FORMAT,
            policy=run.name,
            run=run.id.hex(),
            version=run.stream.version,
            observation_space=run.policy.model.observation_space,
            action_space=run.policy.model.action_space,
            settings=recorded_settings(run.settings),
            tally=counters,
            real_time=run.policy.model.real_time,
            image_size=run.policy.spaces.image_size,
            league=run.league.record(),
        )
        league, replica, kept = run.league.arrays(), run.stream.history.replica, run.settings.checkpoint

        def write() -> None:
            if position != self._checkpointed_position:
                arrays = self._trainer_state() | backlog.to_arrays(waiting, run.policy.spaces) | league
                checkpoints.write(self._files.checkpoints, header, arrays, kept.keep)
                self._snapshots.add(header, snapshots.arrays_of(arrays, replica.floats()), kept.snapshots)
                self._checkpointed_position = position

        return write
