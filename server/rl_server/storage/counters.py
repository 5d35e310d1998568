"""A run's counters as plain data, in the form in which they are stored."""

from dataclasses import dataclass, field

from rl_shared.protocol.messages import Outcome


@dataclass(frozen=True)
class ScoreCounters:
    episodes: int = 0
    steps: int = 0
    latest: tuple[Outcome, ...] = ()


@dataclass(frozen=True)
class Counters:
    received: int = 0
    trained: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    cloned: int = 0
    """Steps of the demonstrations that the warm start has seen."""
    scores: dict[str, ScoreCounters] = field(default_factory=dict)
    reached: float | None = None
    """The mean return at which training stopped."""

    @property
    def queued(self) -> int:
        return self.received - self.trained - sum(self.dropped.values())
