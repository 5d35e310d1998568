"""Puts one run on disk: each version in the journal, and now and then the learner in a checkpoint.

A method looks at the run, on the event loop, and returns the slow part as a function for another thread. Only
one of those may be under way at a time, and none during an update.
"""

import dataclasses
import time
from collections.abc import Callable, Sequence

from rl_server.runs.run import Run
from rl_server.storage import backlog, checkpoints
from rl_server.storage.counters import Counters
from rl_server.storage.data_folder import PolicyFiles
from rl_server.storage.journal import Journal
from rl_server.storage.recovery import recorded
from rl_server.training.interface import UpdateResult
from rl_shared.packing import Array
from rl_shared.protocol.messages import Delta, Keyframe

_REST_PER_WRITE = 10
"""Training waits for a checkpoint, so a slow one puts off the next by this many times as long."""

Job = Callable[[], None]


class Checkpointer:
    def __init__(self, run: Run, files: PolicyFiles, learner_state: Callable[[], dict[str, Array]]) -> None:
        self.due_at = time.monotonic() + run.settings.checkpoint.every_s
        self._run, self._files, self._learner_state = run, files, learner_state
        self._journal = Journal(files.journal)
        self._journalled: tuple[Counters, int] = run.tally(), 0
        self._checkpointed: tuple[int, int, int] | None = None

    def begin(self) -> None:
        """For a new run, before anyone has joined it."""
        run = self._run
        self._checkpoint(run.tally())()
        self._journal.begin(run.id, run.policy.model, run.policy.keyframe, run.tally())

    def note_checkpoint_is_current(self) -> None:
        """Or a server that restarts in a loop would replace all checkpoints with copies of one."""
        self._checkpointed = self._progress()

    def record(self, update: UpdateResult) -> Job:
        """What the run will be once this update is published."""
        run, encoded, tally = self._run, update.encoded, self._run.tally()
        delta, keyframe = run.history.next_messages(encoded)
        tally = dataclasses.replace(tally, trained=tally.trained + run.inbox.training_steps)
        return self._entry([delta, keyframe] if keyframe else [delta], tally)

    def save(self) -> Job:
        """Whatever has changed. The journal goes first, so that it has counted the checkpoint's steps."""
        tally, every_s = self._run.tally(), self._run.settings.checkpoint.every_s
        jobs = self._entry([], tally), self._checkpoint(tally)

        def write() -> None:
            started = time.monotonic()
            try:
                for job in jobs:
                    job()
            finally:
                self.due_at = started + max(every_s, _REST_PER_WRITE * (time.monotonic() - started))

        return write

    def _progress(self) -> tuple[int, int, int]:
        inbox = self._run.inbox
        return inbox.version, inbox.received, inbox.queued

    def _entry(self, weights: Sequence[Delta | Keyframe], tally: Counters) -> Job:
        run = self._run
        oldest, changes = run.history.oldest, run.senders.changes
        senders = run.senders.since(self._journalled[1])

        def write() -> None:
            if weights or (tally, changes) != self._journalled:
                self._journal.append(weights, oldest, tally, senders)
                self._journalled = tally, changes

        return write

    def _checkpoint(self, tally: Counters) -> Job:
        run, spaces, waiting = self._run, self._run.policy.spaces, self._run.inbox.backlog()
        header = checkpoints.CheckpointHeader(
            format=checkpoints.FORMAT,
            policy=run.name,
            run=run.id.hex(),
            version=run.history.version,
            observation_space=run.policy.model.observation_space,
            action_space=run.policy.model.action_space,
            settings=recorded(run.settings),
            tally=tally,
        )
        progress = self._progress()

        def write() -> None:
            if progress != self._checkpointed:
                arrays = self._learner_state() | backlog.to_arrays(waiting, spaces)
                checkpoints.write(self._files.checkpoints, header, arrays, run.settings.checkpoint.keep)
                self._checkpointed = progress

        return write
