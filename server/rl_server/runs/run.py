"""One policy in training, as the event loop sees it: its inbox, its stream and its figures."""

import secrets
from typing import Any, Protocol

from rl_server.config.settings import Settings
from rl_server.runs.bottleneck import Bottleneck, Verdict
from rl_server.runs.inbox import Backlog, Inbox
from rl_server.runs.intake import Senders
from rl_server.runs.scores import WINDOW, Ranking, Scores, VersionScore
from rl_server.storage.counters import Counters, ScoreCounters
from rl_server.storage.demonstrations import Demonstrations
from rl_server.storage.journal import JournalState
from rl_server.stream.history import History
from rl_server.stream.link_budget import LinkBudget
from rl_server.training.interface import PolicyInfo, UpdateResult
from rl_shared.protocol.messages import DEMONSTRATION, EVALUATION, TRAINING, Outcome

UNRECORDED = "training waits until it can write"
DEAD = "training has stopped until the server is restarted"
HALTING = UNRECORDED, DEAD
"""The problems with which a policy cannot learn."""


class Follows(Protocol):
    def is_held_up(self) -> bool: ...


class Run:
    def __init__(
        self,
        name: str,
        start: PolicyInfo,
        settings: Settings,
        demonstrations: Demonstrations,
        earlier: JournalState | Counters | None = None,
        backlog: Backlog | None = None,
    ) -> None:
        """With a record, that run goes on. With a tally, a new run goes on counting from it."""
        if not isinstance(earlier, JournalState):
            history = History(start.replica, start.model.seed, start.keyframe)
            earlier = JournalState(secrets.token_bytes(8), start.model, history, earlier or Counters(), [])
        tally = earlier.tally
        self.name = name
        self.id = earlier.run
        self.policy = start
        self.settings = settings
        self.inbox = Inbox(settings.train.batch_size, settings.train.max_lag)
        self.inbox.resume(earlier.history.version, tally, backlog or Backlog())
        self.history = earlier.history
        self.senders = Senders(earlier.senders)
        self.link_budget = LinkBudget()
        self.clients: set[Follows] = set()
        self.paused = False
        self._bottleneck = Bottleneck()
        self.demonstrations = demonstrations
        self.cloned_steps = tally.cloned
        kinds = TRAINING, EVALUATION, DEMONSTRATION
        self.scores = {kind: Scores(tally.scores.get(kind, ScoreCounters())) for kind in kinds}
        self.ranking = Ranking(settings.evaluation.episodes)
        self.best: VersionScore | None = None
        """Of the version of this run that is kept on disk."""
        self.finished: str | None = None
        """Why training is over."""
        self.problems: dict[str, str] = {}
        """The last fault of each activity that has not succeeded since."""
        self._reached, self._first_version = tally.reached, self.history.version
        self._metrics: dict[str, float] = {}
        self._update_bytes: int | None = None
        self._all_update_bytes = 0
        self._check_stop()

    @property
    def evaluations(self) -> int:
        return self.scores[EVALUATION].episodes

    def look_for_bottleneck(self) -> None:
        if not self.paused:
            busy = self.inbox.training or not self.inbox.room
            self._bottleneck.look(learner_busy=busy, held_up=[each.is_held_up() for each in self.clients])

    def tally(self) -> Counters:
        inbox, scores = self.inbox, {kind: each.tally() for kind, each in self.scores.items()}
        return Counters(
            inbox.received, inbox.trained, dict(inbox.dropped), self.cloned_steps, scores, self._reached
        )

    def note_outcome(self, outcome: Outcome) -> None:
        if outcome.kind in self.scores:
            self.scores[outcome.kind].add(outcome)
        if (
            outcome.kind == EVALUATION
            and outcome.version is not None
            and outcome.version <= self.history.version
        ):
            self.ranking.add(outcome.version, outcome.total)

    def publish(self, update: UpdateResult, now: float) -> None:
        self.inbox.finish(succeeded=True)
        self._update_bytes = self.history.append(update.encoded)
        self.link_budget.note(now, self._update_bytes)
        self._all_update_bytes += self._update_bytes
        self._metrics = update.metrics
        self._check_stop()

    def status(self, problem: str | None = None) -> dict[str, Any]:
        """`problem` is the server's own."""
        inbox, lags, updates = self.inbox, self.inbox.lags, self.inbox.version - self._first_version
        state = "training" if inbox.training else f"waiting for {inbox.room} more steps"
        verdict = self._bottleneck.verdict(len(self.clients))
        if self.finished:
            state, verdict = f"finished: {self.finished}", Verdict(None, f"Finished: {self.finished}.")
        elif self.paused:
            state, verdict = "paused", Verdict(None, "Training is paused.")
        elif problem or not self.problems.keys().isdisjoint(HALTING):
            verdict = Verdict(None, "Training cannot go on; the error has the cause.")
        return {
            "version": inbox.version,
            "state": state,
            "limited_by": verdict.limited_by,
            "explanation": verdict.sentence,
            "paused": self.paused,
            "error": "; ".join(filter(None, (problem, *self.problems.values()))) or None,
            "device": self.policy.device,
            "parameters": self.policy.parameters,
            **self.scores[TRAINING].status(""),
            **self.scores[EVALUATION].status("evaluation_"),
            "evaluation_steps": self.scores[EVALUATION].steps,
            "best": self.best and self.best._asdict(),
            **self.scores[DEMONSTRATION].status("demonstration_"),
            "demonstration_steps": self.demonstrations.steps,
            "steps_received": inbox.received,
            "steps_trained": inbox.trained,
            "steps_queued": inbox.queued,
            "steps_dropped": dict(inbox.dropped),
            "batch_size": self.settings.train.batch_size,
            "steps_wanted": inbox.room,
            "lag_mean": sum(lag * steps for lag, steps in lags.items()) / lags.total() if lags else None,
            "lag_max": max(lags, default=None),
            "weights_bytes": 4 * self.policy.parameters,
            "update_bytes": self._update_bytes,
            "update_bytes_mean": self._all_update_bytes / updates if updates else None,
            "last_update": dict(self._metrics),
        }

    def _check_stop(self) -> None:
        stop, scores = self.settings.stop, self.scores[TRAINING]
        means = self._reached, scores.mean if scores.episodes >= WINDOW else None
        mean = max((each for each in means if each is not None), default=None)
        if stop.steps is not None and self.inbox.trained >= stop.steps:
            self.finished = f"stop.steps reached, at {self.inbox.trained:,}"
        elif stop.return_mean is not None and mean is not None and mean >= stop.return_mean:
            self.finished, self._reached = f"stop.return_mean reached, at {mean:.6g}", mean
        if self.finished:
            self.inbox.close()


def summary(status: dict[str, Any]) -> str:
    """A run's status in one line."""
    parts = [f"version {status['version']}", f"{status['steps_trained']:,} steps"]
    for label, key in (
        ("return", "return_mean"),
        ("evaluation", "evaluation_return_mean"),
        ("lag", "lag_mean"),
    ):
        if status[key] is not None:
            parts.append(f"{label} {status[key]:.1f}")
    if size := status["update_bytes"]:
        whole = status["weights_bytes"]
        parts.append(f"update {size:,} B of {whole:,} B ({whole / size:.0f}x)")
    return ", ".join(parts)
