"""The part of a run that goes out to clients."""

from rl_server.stream.history import EncodedVersion, History
from rl_server.stream.link_budget import LinkBudget


class WeightStream:
    """A run's published versions. The event loop owns it.

    Only the training loop publishes. Each connection reads the history, and reports its rate to the budget.
    """

    def __init__(self, history: History) -> None:
        self.history = history
        self.budget = LinkBudget()
        self.last_delta_bytes: int | None = None
        self._first_version, self._total_delta_bytes = history.version, 0

    @property
    def version(self) -> int:
        return self.history.version

    @property
    def mean_delta_bytes(self) -> float | None:
        """The mean size of the deltas that this start of the server has published."""
        deltas = self.version - self._first_version
        return self._total_delta_bytes / deltas if deltas else None

    def publish(self, encoded: EncodedVersion, now: float) -> None:
        self.last_delta_bytes = size = self.history.append(encoded)
        self._total_delta_bytes += size
        self.budget.add_delta(now, size)
