"""One policy in training, as the event loop sees it: its inbox, its stream and its figures."""

import secrets
from collections import OrderedDict, deque
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from rl_server.inbox import Inbox
from rl_server.settings import TrainSettings
from rl_server.stream.history import History
from rl_shared import wire
from rl_shared.messages import Model
from rl_shared.replica import Replica
from rl_shared.spaces import Spaces

_RETURN_WINDOW = 100
_REMEMBERED_CLIENTS = 65_536


@dataclass(frozen=True)
class Start:
    """What a new trainer hands over."""

    spaces: Spaces
    model: Model
    replica: Replica
    parameters: int
    device: str


@dataclass(frozen=True)
class Update:
    """What a trainer makes of one batch."""

    data: bytes
    replica: Replica
    metrics: dict[str, float]


class Returns:
    def __init__(self) -> None:
        self.episodes = 0
        self._latest: deque[float] = deque(maxlen=_RETURN_WINDOW)

    def add(self, returns: tuple[float, ...]) -> None:
        self.episodes += len(returns)
        self._latest.extend(returns)

    @property
    def mean(self) -> float | None:
        return fmean(self._latest) if self._latest else None


class Run:
    def __init__(self, name: str, start: Start, settings: TrainSettings) -> None:
        self.name = name
        self.id = secrets.token_bytes(8)
        self.start = start
        self.settings = settings
        self.inbox = Inbox(settings.batch_size, settings.max_lag)
        self.history = History(start.replica)
        self.returns = Returns()
        self.evaluation_returns = Returns()
        self._sequences: OrderedDict[bytes, int] = OrderedDict()
        self._metrics: dict[str, float] = {}
        self._update_bytes: int | None = None
        self._all_update_bytes = 0
        self._error: str | None = None

    def last_sequence(self, client: bytes) -> int:
        """The newest upload from this client, over all its connections."""
        return self._sequences.get(client, 0)

    def note_sequence(self, client: bytes, sequence: int) -> None:
        self._sequences[client] = sequence
        self._sequences.move_to_end(client)
        if len(self._sequences) > _REMEMBERED_CLIENTS:
            self._sequences.popitem(last=False)

    def publish(self, update: Update) -> None:
        self.inbox.finish(succeeded=True)
        self._update_bytes = len(wire.encode(self.history.append(update.data, update.replica)))
        self._all_update_bytes += self._update_bytes
        self._metrics, self._error = update.metrics, None

    def fail(self, error: Exception) -> None:
        self.inbox.finish(succeeded=False)
        self._error = f"the last update failed and was undone: {error}"

    def status(self) -> dict[str, Any]:
        inbox, lags = self.inbox, self.inbox.lags
        return {
            "version": inbox.version,
            "state": "training" if inbox.training else f"waiting for {inbox.room} more steps",
            "error": self._error,
            "device": self.start.device,
            "parameters": self.start.parameters,
            "episodes": self.returns.episodes,
            "return_mean": self.returns.mean,
            "evaluation_episodes": self.evaluation_returns.episodes,
            "evaluation_return_mean": self.evaluation_returns.mean,
            "steps_received": inbox.received,
            "steps_trained": inbox.trained,
            "steps_queued": inbox.queued,
            "steps_dropped": dict(inbox.dropped),
            "lag_mean": sum(lag * steps for lag, steps in lags.items()) / lags.total() if lags else None,
            "lag_max": max(lags, default=None),
            "weights_bytes": 4 * self.start.parameters,
            "update_bytes": self._update_bytes,
            "update_bytes_mean": self._all_update_bytes / inbox.version if inbox.version else None,
            "last_update": self._metrics,
        }


def summary(status: dict[str, Any]) -> str:
    """A run's status in one line."""
    parts = [f"version {status['version']}", f"{status['steps_trained']:,} steps"]
    if status["return_mean"] is not None:
        parts.append(f"return {status['return_mean']:.1f}")
    if size := status["update_bytes"]:
        parts.append(f"lag {status['lag_mean']:.1f}")
        parts.append(
            f"update {size:,} B of {status['weights_bytes']:,} B ({status['weights_bytes'] / size:.0f}x)"
        )
    return ", ".join(parts)
