"""The server's status, which `/api/status`, the dashboard, the terminal, the metrics and `on_update` show.

These class and field names are the HTTP API, and the fields' docstrings are its OpenAPI descriptions. The
event loop builds a status. It is immutable, so any thread may read it.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from rl_shared.rollouts.observation_codec import EXACT

LimitedBy = Literal["learner", "link", "steps"]
TroubleKind = Literal["silent", "rejected", "upload_cap", "slow_download"]


class Schema(BaseModel):
    """The base of every JSON object that the API takes or returns."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


class Best(Schema):
    """The version with the highest rating in self-play, or else the highest mean return in evaluations."""

    version: int
    return_mean: float
    """If it has a `rating`, this is its recent mean result against the newest version, from 0 to 1."""
    episodes: int
    """0 if best.onnx is from a release that did not record it."""
    rating: float | None = None


class Lesson(Schema):
    """A policy's place in its curriculum."""

    number: int
    """From 1."""
    lessons: int
    parameters: dict[str, Any]


class LeagueMember(Schema):
    """A past version that is an opponent in self-play."""

    version: int
    steps: int
    rating: float
    deviation: float
    """The standard deviation of the rating."""
    games: int
    newest_score: float
    """The newest version's recent mean result against it: 1 for a win, 0.5 for a draw, 0 for a loss."""
    share: float
    """The share of all opponents that it plays."""


class League(Schema):
    """A policy's past versions and their ratings. Ratings start at 25, and 6.5 more means 3 wins in 4."""

    rating: float | None
    """That of the newest version. Null until it has played a member."""
    deviation: float | None
    games: int
    best: int | None
    """The version whose rating, less its deviation, is the highest."""
    members: list[LeagueMember]
    """Oldest first. It is empty until a game has asked for an opponent."""


class Policy(Schema):
    """One policy's progress and health."""

    version: int
    state: str
    """Whether it is training, paused or finished, or how many steps it waits for."""
    limited_by: LimitedBy | None
    """The bottleneck over the last half minute. Null while it is paused, finished or unable to train."""
    explanation: str
    """The bottleneck, or the reason for not training, in one sentence for people."""
    paused: bool
    error: str | None
    """Every fault that is still present."""
    device: str
    """The device that holds the server's own copy of the parameters."""
    parameters: int
    """The number of the actor's parameters."""
    weights_bytes: int
    """The size of the whole actor in float32."""
    episodes: int
    return_mean: float | None
    """The mean return of the last 100 training episodes."""
    metrics: dict[str, float]
    """The game's own numbers, as means over the same episodes."""
    recent_return_mean: float | None = None
    """The mean return of the last 10 training episodes."""
    play_hours: float = 0.0
    """For how long games have played training episodes, summed over the games."""
    evaluation_episodes: int
    evaluation_return_mean: float | None
    """The mean over at most 100 episodes of the last evaluated version. If that version has fewer than 10,
    episodes of earlier versions make up the number."""
    evaluation_metrics: dict[str, float]
    evaluation_steps: int
    """Steps played in evaluations. They do not count as received."""
    best: Best | None
    """The version in best.onnx."""
    rating: float | None = None
    """The newest version's rating in self-play."""
    lesson: Lesson | None = None
    run: str = ""
    """Changes when the policy's versions begin again at 0, as after a reset."""
    demonstration_episodes: int
    """Episodes with at least one recorded action."""
    demonstration_return_mean: float | None
    demonstration_metrics: dict[str, float]
    demonstration_steps: int
    """Recorded steps on disk. They do not count as received."""
    demonstration_steps_damaged: int = 0
    """Of those, the ones that training has found damaged since the server started, and skips."""
    demonstration_files_damaged: int = 0
    """Damaged files of demonstrations that have been put aside in the policy's folder."""
    steps_received: int
    """Always the sum of the trained, queued and dropped steps. All four counts go on over restarts."""
    steps_trained: int
    """The count that schedules and `stop.steps` go by."""
    steps_queued: int
    """Steps that wait for the learner, or are in the batch that it is training on."""
    steps_dropped: dict[str, int]
    """Steps that were received and will never be trained on, by reason."""
    steps_replayed: int = 0
    """Stored steps that have been learned from again, counting each use."""
    reuse: float | None = None
    """Replayed steps for each trained one."""
    replaying: bool = False
    """Whether the latest update learned from stored play, and not from a fresh batch."""
    steps_stored: int = 0
    """Steps of play on disk."""
    stored_bytes: int = 0
    """The disk space that they take."""
    batch_size: int
    steps_wanted: int
    """Steps that the next batch still lacks."""
    lag_mean: float | None
    """Versions between playing and training, for the latest update's fresh steps."""
    lag_max: int | None
    update_bytes: int | None
    """The size of the latest delta's message."""
    update_bytes_mean: float | None
    """The mean size of those messages since the server started."""
    last_update: dict[str, float]
    """The latest update's losses, entropy, learning rates, gradient norms, seconds, KLs and outliers."""
    observation_outliers: int
    """Observed values so far from the usual that they were clipped, and kept out of the statistics."""
    reward_outliers: int
    """The same for rewards. Both counts go on over restarts."""

    def summary(self) -> str:
        """Returns the main figures in one line."""
        means = {"return": self.return_mean, "evaluation": self.evaluation_return_mean, "lag": self.lag_mean}
        means["rating"] = self.rating
        parts = [f"version {self.version}", f"{self.steps_trained:,} steps"]
        if self.lesson:
            parts.append(f"lesson {self.lesson.number} of {self.lesson.lessons}")
        # Adding 0 turns -0.0 into 0.0.
        parts += [f"{label} {round(x, 1) + 0:.1f}" for label, x in means.items() if x is not None]
        if self.reuse:
            parts.append(f"reuse {self.reuse:.0f}x")
        if size := self.update_bytes:
            parts.append(f"update {size:,} B of {self.weights_bytes:,} B ({self.weights_bytes / size:.0f}x)")
        return ", ".join(parts)


class Trouble(Schema):
    """What keeps a connected game from playing its part."""

    kind: TroubleKind
    explanation: str
    """The cause, for people."""


class Client(Schema):
    """One connected game. Its counts are for its present connection, except for `steps_skipped`."""

    id: str
    """Stays the same when the client reconnects."""
    name: str
    address: str
    """The address that it connects from."""
    policy: str
    version: int | None
    """The version that it held at its last upload."""
    stream: str
    """`shared`, or `detour` while its link is too slow for the shared deltas."""
    link_bps: int | None
    """How fast weights reach it. Deltas are too small to measure a fast link's full rate."""
    bytes_sent: int
    """Bytes that the server has sent to it."""
    bytes_received: int
    steps_received: int
    steps_dropped: dict[str, int]
    """Steps that the server dropped as they arrived, by reason."""
    steps_skipped: dict[str, int]
    """Steps that the client never uploaded, by reason, as of its last upload."""
    frame_quality: int = EXACT
    """100 while its pictures arrive exactly. Anything lower is the quality that fits its link, down to 0."""
    trouble: Trouble | None = None
    """The worst thing that is wrong with it now."""


class LostClient(Schema):
    """A game whose connection ended without the game closing it, and that has not come back."""

    id: str
    name: str
    address: str
    policy: str
    lost_at: int
    """The Unix time at which the connection ended."""
    explanation: str
    """How it ended, for people."""


class Learner(Schema):
    """One learner process on Ray."""

    host: str
    pid: int
    device: str


class Limits(Schema):
    """The caps on the server's upload, in bits per second. Null means no cap."""

    max_upload_bps: int | None
    max_upload_per_client_bps: int | None


class Status(Schema):
    """The whole server."""

    policies: dict[str, Policy]
    clients: list[Client]
    lost_clients: list[LostClient]
    """The latest 32 since the server started, oldest first."""
    learners: list[Learner]
    """Empty when the server's own process trains."""
    limits: Limits
    error: str | None = None
    """The faults of the server itself. Each policy has its own."""
    forks: dict[str, str] = Field(default_factory=dict)
    """The forks that wait for their first client, each with the policy that it starts from."""
