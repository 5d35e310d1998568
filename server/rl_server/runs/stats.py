"""The part of a run that measures how well it is going."""

from rl_server.runs.bottleneck import BottleneckDetector
from rl_server.runs.outliers import Outliers
from rl_server.runs.scores import Ranking, Scores, VersionScore
from rl_server.storage.counters import Counters, ScoreCounters
from rl_shared.protocol.messages import DEMONSTRATION, EVALUATION, TRAINING, Outcome


class Statistics:
    """A run's scores, latest losses, outliers and bottleneck. The event loop owns it."""

    def __init__(self, policy_name: str, stored: Counters, min_evaluation_episodes: int) -> None:
        kinds = TRAINING, EVALUATION, DEMONSTRATION
        self._scores = {kind: Scores(stored.scores.get(kind, ScoreCounters())) for kind in kinds}
        self.training, self.evaluation, self.demonstration = self._scores.values()
        self.ranking = Ranking(min_evaluation_episodes)
        self.best: VersionScore | None = None
        """The version that is in best.onnx. The exporter writes it."""
        self.replayed, self.play_s = stored.replayed, stored.play_s
        self.last_update: dict[str, float] = {}
        self.outliers = Outliers(policy_name, stored.outliers)
        self.detector = BottleneckDetector()

    def add_outcome(self, outcome: Outcome, newest_version: int) -> None:
        if outcome.kind in self._scores:
            self._scores[outcome.kind].add(outcome)
        if outcome.kind == EVALUATION and outcome.version is not None and outcome.version <= newest_version:
            self.ranking.add(outcome.version, outcome.total)

    def counters(self) -> dict[str, ScoreCounters]:
        return {kind: scores.counters() for kind, scores in self._scores.items()}
