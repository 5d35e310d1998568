"""The part of a run that measures how well it is going."""

from rl_server import status
from rl_server.runs.bottleneck import BottleneckDetector
from rl_server.runs.outliers import Outliers
from rl_server.runs.scores import Ranking, Scores
from rl_server.storage.counters import Counters, ScoreCounters
from rl_shared.protocol.messages import DEMONSTRATION, EVALUATION, TRAINING, Outcome


class Statistics:
    """A run's scores, latest losses, outliers and bottleneck. The event loop owns it."""

    def __init__(self, policy_name: str, stored: Counters, min_evaluation_episodes: int) -> None:
        kinds = TRAINING, EVALUATION, DEMONSTRATION
        self._scores = {kind: Scores(stored.scores.get(kind, ScoreCounters())) for kind in kinds}
        self.training, self.evaluation, self.demonstration = self._scores.values()
        self.ranking = Ranking(min_evaluation_episodes)
        self.best: status.Best | None = None
        """The version that is in best.onnx. The exporter writes it."""
        self.replayed, self.play_s = stored.replayed, stored.play_s
        self.last_update: dict[str, float] = {}
        self.outliers = Outliers(policy_name, stored.outliers)
        self.detector = BottleneckDetector()

    def add_outcome(self, outcome: Outcome, newest_version: int, lesson: int | None = None) -> None:
        """`lesson` is the policy's, if it has lessons. A released client plays none of them."""
        is_current, version = lesson in (None, outcome.lesson), outcome.version
        if outcome.kind in self._scores:
            self._scores[outcome.kind].add(outcome, is_current=is_current)
        if outcome.kind == EVALUATION and is_current and version is not None and version <= newest_version:
            self.ranking.add(version, outcome.total)

    def begin_lesson(self) -> None:
        """Evaluations from different lessons cannot be compared."""
        self.evaluation.latest.clear()
        self.ranking.clear()

    def counters(self) -> dict[str, ScoreCounters]:
        return {kind: scores.counters() for kind, scores in self._scores.items()}
