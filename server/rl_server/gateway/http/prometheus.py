"""Converts the status to Prometheus metrics.

Prometheus takes any fall of a counter for a reset to 0, and then adds the whole count again. So a policy's
counters are the ones in its journal, which a crash cannot lower.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest

from rl_server.runs import outliers
from rl_server.status import Client, LimitedBy, Policy, Status, TroubleKind
from rl_server.storage.counters import Counters, ScoreCounters


class _Figure(NamedTuple):
    key: str
    kind: str
    help: str
    label: str | None = None
    """If the field is a dict, the name of the label that its keys become."""


_OF_SERVER = (
    _Figure("clients", "gauge", "Connected clients."),
    _Figure("lost_clients", "gauge", "Clients that have dropped out, and not come back."),
)
_OF_POLICIES = (
    _Figure("version", "gauge", "The newest version."),
    _Figure("parameters", "gauge", "The actor's parameters."),
    _Figure("paused", "gauge", "1 while the admin has paused training."),
    _Figure("failing", "gauge", "1 while the status has an error."),
    _Figure("limited_by", "gauge", "1 for what limits training.", "cause"),
    _Figure("episodes", "counter", "Training episodes that have ended."),
    _Figure("return_mean", "gauge", "The mean return of the last 100 training episodes."),
    _Figure("metrics", "gauge", "The game's own numbers, over the same episodes.", "name"),
    _Figure("evaluation_episodes", "counter", "Evaluation episodes that have ended."),
    _Figure("evaluation_return_mean", "gauge", "The mean return of the last evaluated version."),
    _Figure("evaluation_metrics", "gauge", "The game's own numbers, over the same evaluations.", "name"),
    _Figure("rating", "gauge", "The newest version's rating in self-play."),
    _Figure("demonstration_steps", "gauge", "Recorded steps on disk."),
    _Figure("demonstration_steps_damaged", "gauge", "Of those, the ones found damaged."),
    _Figure("demonstration_files_damaged", "gauge", "Damaged files of demonstrations, put aside."),
    _Figure("steps_received", "counter", "Steps received."),
    _Figure("steps_trained", "counter", "Steps trained on, even if a crash has undone that."),
    _Figure("steps_queued", "gauge", "Steps that wait, or are in training."),
    _Figure("steps_dropped", "counter", "Steps received and not trained on.", "reason"),
    _Figure("steps_replayed", "counter", "Stored steps learned from again, counting each use."),
    _Figure("steps_stored", "gauge", "Steps of play on disk."),
    _Figure("stored_bytes", "gauge", "The disk space that they take."),
    _Figure("lag_mean", "gauge", "Versions between playing and training, in the latest batch."),
    _Figure("update_bytes", "gauge", "The size of the latest delta."),
    _Figure("weights_bytes", "gauge", "The size of the whole actor."),
    _Figure(
        "last_update",
        "gauge",
        "Losses, entropy, gradient norms, KLs and seconds of the latest update.",
        "name",
    ),
    _Figure("observation_outliers", "counter", "Observed values that were clipped as outliers."),
    _Figure("reward_outliers", "counter", "Rewards that were clipped as outliers."),
)
_OF_CLIENTS = (
    _Figure("version", "gauge", "The version that it held at its last upload."),
    _Figure("bytes_sent", "counter", "Bytes sent to it, on this connection."),
    _Figure("bytes_received", "counter", "Bytes received from it, on this connection."),
    _Figure("steps_received", "counter", "Steps received from it, on this connection."),
    _Figure("steps_dropped", "counter", "Of those, the ones dropped on arrival.", "reason"),
    _Figure("steps_skipped", "counter", "Steps that it never uploaded.", "reason"),
    _Figure("trouble", "gauge", "1 for the worst thing that is wrong with it.", "kind"),
)


@dataclass(eq=False)
class _Snapshot:
    status: Status
    journalled: dict[str, Counters]

    def collect(self) -> Iterator[Metric]:
        policies = [
            ({"policy": name}, _policy_values(each) | _counter_values(self.journalled[name]))
            for name, each in self.status.policies.items()
        ]
        clients = [
            ({"policy": each.policy, "client": each.name, "id": each.id}, _client_values(each))
            for each in self.status.clients
        ]
        counts = {"clients": len(clients), "lost_clients": len(self.status.lost_clients)}
        yield from (_metric("rl", figure, [({}, counts)]) for figure in _OF_SERVER)
        yield from (_metric("rl_policy", figure, policies) for figure in _OF_POLICIES)
        yield from (_metric("rl_client", figure, clients) for figure in _OF_CLIENTS)


def page(status: Status, journalled: dict[str, Counters]) -> bytes:
    """Returns the text for `/metrics`. Any thread may call it."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Snapshot(status, journalled))
    return generate_latest(registry)


def _policy_values(policy: Policy) -> dict[str, Any]:
    """Returns the policy's fields, with the error and the bottleneck as numbers."""
    causes = {cause: policy.limited_by == cause for cause in get_args(LimitedBy)}
    return dict(policy) | {"failing": policy.error is not None, "limited_by": causes}


def _counter_values(counters: Counters) -> dict[str, Any]:
    return {
        "episodes": counters.scores.get("training", ScoreCounters()).episodes,
        "evaluation_episodes": counters.scores.get("evaluation", ScoreCounters()).episodes,
        "steps_received": counters.received,
        "steps_trained": counters.trained + counters.undone,
        "steps_dropped": counters.dropped,
        "steps_replayed": counters.replayed,
        "observation_outliers": counters.outliers.get(outliers.OBSERVATIONS, 0),
        "reward_outliers": counters.outliers.get(outliers.REWARDS, 0),
    }


def _client_values(client: Client) -> dict[str, Any]:
    """Returns the client's fields, with its trouble as numbers."""
    present = client.trouble and client.trouble.kind
    return dict(client) | {"trouble": {kind: kind == present for kind in get_args(TroubleKind)}}


def _metric(prefix: str, figure: _Figure, sources: list[tuple[dict[str, str], dict[str, Any]]]) -> Metric:
    metric = Metric(f"{prefix}_{figure.key}", figure.help, figure.kind)
    name = metric.name + ("_total" if figure.kind == "counter" else "")
    for labels, source in sources:
        if figure.label is not None:
            for key, value in source[figure.key].items():
                metric.add_sample(name, labels | {figure.label: key}, value)
        elif source[figure.key] is not None:
            metric.add_sample(name, labels, source[figure.key])
    return metric
