"""One policy in training, as the event loop sees it: its inbox, its stream and its figures."""

import secrets
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from rl_server.inbox import Inbox
from rl_server.scores import WINDOW, Ranking, Scores, Standing
from rl_server.settings import Settings
from rl_server.storage.demonstrations import Demonstrations
from rl_server.stream.audience import Audience
from rl_server.stream.history import Encoded, History
from rl_shared.layout import Spaces
from rl_shared.messages import DEMONSTRATION, EVALUATION, TRAINING, Keyframe, Model, Outcome
from rl_shared.replica import Replica

_REMEMBERED_CLIENTS = 65_536


@dataclass(frozen=True)
class Start:
    """What a new trainer hands over."""

    spaces: Spaces
    model: Model
    replica: Replica
    keyframe: Keyframe
    parameters: int
    device: str


@dataclass(frozen=True)
class Update:
    """What a trainer makes of one batch."""

    encoded: Encoded
    metrics: dict[str, float]


class Run:
    def __init__(
        self,
        name: str,
        start: Start,
        settings: Settings,
        demonstrations: Demonstrations,
        earlier_steps: int = 0,
    ) -> None:
        self.name = name
        self.id = secrets.token_bytes(8)
        self.start = start
        self.settings = settings
        self.inbox = Inbox(settings.train.batch_size, settings.train.max_lag)
        self.history = History(start.replica, start.model.seed, start.keyframe)
        self.audience = Audience()
        self.demonstrations = demonstrations
        self.scores = {kind: Scores() for kind in (TRAINING, EVALUATION, DEMONSTRATION)}
        self.ranking = Ranking(settings.evaluation.episodes)
        self.best: Standing | None = None
        """Of the version of this run that is kept on disk."""
        self.finished: str | None = None
        """Why training is over."""
        self.problems: dict[str, str] = {}
        """The last fault of each activity that has not succeeded since."""
        self._earlier_steps = earlier_steps
        self._sequences: OrderedDict[bytes, int] = OrderedDict()
        self._metrics: dict[str, float] = {}
        self._update_bytes: int | None = None
        self._all_update_bytes = 0
        self._check_stop()

    @property
    def lifetime_steps(self) -> int:
        """Trained on, over all starts of the server."""
        return self._earlier_steps + self.inbox.trained

    def last_sequence(self, client: bytes) -> int:
        """The newest upload from this client, over all its connections."""
        return self._sequences.get(client, 0)

    def note_sequence(self, client: bytes, sequence: int) -> None:
        self._sequences[client] = sequence
        self._sequences.move_to_end(client)
        if len(self._sequences) > _REMEMBERED_CLIENTS:
            self._sequences.popitem(last=False)

    def note_outcome(self, outcome: Outcome) -> None:
        if outcome.kind in self.scores:
            self.scores[outcome.kind].add(outcome)
        if (
            outcome.kind == EVALUATION
            and outcome.version is not None
            and outcome.version <= self.history.version
        ):
            self.ranking.add(outcome.version, outcome.total)

    def publish(self, update: Update, now: float) -> None:
        self.inbox.finish(succeeded=True)
        self._update_bytes = self.history.append(update.encoded)
        self.audience.note(now, self._update_bytes)
        self._all_update_bytes += self._update_bytes
        self._metrics = update.metrics
        self._check_stop()

    def status(self) -> dict[str, Any]:
        inbox, lags = self.inbox, self.inbox.lags
        busy = "training" if inbox.training else f"waiting for {inbox.room} more steps"
        return {
            "version": inbox.version,
            "state": f"finished: {self.finished}" if self.finished else busy,
            "error": "; ".join(self.problems.values()) or None,
            "device": self.start.device,
            "parameters": self.start.parameters,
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
            "steps_lifetime": self.lifetime_steps,
            "lag_mean": sum(lag * steps for lag, steps in lags.items()) / lags.total() if lags else None,
            "lag_max": max(lags, default=None),
            "weights_bytes": 4 * self.start.parameters,
            "update_bytes": self._update_bytes,
            "update_bytes_mean": self._all_update_bytes / inbox.version if inbox.version else None,
            "last_update": dict(self._metrics),
        }

    def _check_stop(self) -> None:
        stop, scores = self.settings.stop, self.scores[TRAINING]
        mean = scores.mean if scores.episodes >= WINDOW else None
        if stop.steps is not None and self.lifetime_steps >= stop.steps:
            self.finished = f"stop.steps reached, at {self.lifetime_steps:,}"
        elif stop.return_mean is not None and mean is not None and mean >= stop.return_mean:
            self.finished = f"stop.return_mean reached, at {mean:.6g}"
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
