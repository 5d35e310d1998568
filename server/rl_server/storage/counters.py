"""A run's counters, as the journal and the checkpoints store them. The field names are the format."""

from dataclasses import dataclass, field
from typing import NamedTuple

from rl_shared.protocol.messages import Outcome

MAX_CURSORS = 65_536
"""How many clients' upload cursors a run remembers."""


@dataclass(frozen=True)
class ScoreCounters:
    """The counts for one kind of episode: training, evaluation or demonstration. Any thread may read it."""

    episodes: int = 0
    steps: int = 0
    latest: tuple[Outcome, ...] = ()
    """The outcomes of the most recent episodes."""


@dataclass(frozen=True)
class LessonChange:
    """When a lesson began, on both axes of the curves. Any thread may read it."""

    lesson: int
    steps: int
    play_hours: float


@dataclass(frozen=True)
class Counters:
    """A snapshot of a run's step counts and scores. Any thread may read it."""

    received: int = 0
    trained: int = 0
    undone: int = 0
    """Steps that counted as trained until a crash took the learner back. They now count as dropped."""
    dropped: dict[str, int] = field(default_factory=dict)
    cloned: int = 0
    """How many demonstration steps the warm start (behaviour cloning) has covered."""
    scores: dict[str, ScoreCounters] = field(default_factory=dict)
    reached: float | None = None
    """The mean return at which training stopped, if `stop.return_mean` stopped it."""
    outliers: dict[str, int] = field(default_factory=dict)
    """The totals of `observation_outliers` and `reward_outliers`."""
    steps_by_version: dict[str, int] = field(default_factory=dict)
    """How many steps each of the last few versions had been trained on, oldest first."""
    replayed: int = 0
    """How many stored steps have been learned from again, counting each use."""
    play_s: float = 0.0
    """For how long games have played, summed over the games."""
    lesson: int = 1
    lesson_changes: tuple[LessonChange, ...] = ()
    left_version: int | None = None
    """The version that the last rollback has left. Its snapshot is kept, so that this can be undone."""

    @property
    def queued(self) -> int:
        """The steps that have been received, but neither trained on nor dropped."""
        return self.received - self.trained - sum(self.dropped.values())


class UploadCursor(NamedTuple):
    """The position in one client's uploads, across all its connections. Any thread may read it."""

    client: bytes
    sequence: int = 0
    """The sequence number of the client's newest upload."""
    steps: int = 0
    """The total steps in the client's uploads, up to and including the newest."""
