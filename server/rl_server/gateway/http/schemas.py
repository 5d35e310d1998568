"""What the HTTP routes take and give. Answers are checked against these, so the OpenAPI page stays true."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, WithJsonSchema

from rl_server.config.settings import Rate
from rl_server.runs.bottleneck import Limit

_WrittenRate = Annotated[Rate, WithJsonSchema({"type": "string"})]


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class Best(Schema):
    version: int
    return_mean: float
    episodes: int


class Policy(Schema):
    version: int
    state: str
    """Whether it is training, paused or finished, or how many steps it waits for."""
    limited_by: Limit | None
    """Over the last half minute. Null while it is paused, finished or unable to train."""
    explanation: str
    """The same in one sentence, for people."""
    paused: bool
    error: str | None
    """Every fault that has not mended yet."""
    device: str
    """Where the server's own copy of the parameters really is."""
    parameters: int
    """Of the actor."""
    weights_bytes: int
    """Of the whole actor, in float32."""
    episodes: int
    return_mean: float | None
    """Of the last 100 training episodes."""
    metrics: dict[str, float]
    """The game's own numbers, as means over the same episodes."""
    evaluation_episodes: int
    evaluation_return_mean: float | None
    """Of the last evaluated version's episodes: at most 100, and filled up to 10 with earlier ones."""
    evaluation_metrics: dict[str, float]
    evaluation_steps: int
    """Played in evaluations. They do not count as received."""
    best: Best | None
    """The best evaluated version, once this start of the server has found one."""
    demonstration_episodes: int
    """Episodes with a recorded action."""
    demonstration_return_mean: float | None
    demonstration_metrics: dict[str, float]
    demonstration_steps: int
    """On disk. They do not count as received."""
    steps_received: int
    """Trained + queued + dropped, always. All four go on over restarts."""
    steps_trained: int
    """Schedules and `stop.steps` count these."""
    steps_queued: int
    """The batch in training included."""
    steps_dropped: dict[str, int]
    """By reason."""
    batch_size: int
    steps_wanted: int
    """What the next batch still lacks."""
    lag_mean: float | None
    """Versions between playing and training, in the latest batch."""
    lag_max: int | None
    update_bytes: int | None
    """Of the latest delta's message."""
    update_bytes_mean: float | None
    """Since the server started."""
    last_update: dict[str, float]
    """Losses, entropy, the rates in force, seconds taken, and KLs."""


class Client(Schema):
    """Its counts are for its present connection, but for `steps_skipped`."""

    id: str
    """The same over its reconnects."""
    name: str
    address: str
    """Where it connects from."""
    policy: str
    version: int | None
    """What it held at its last upload."""
    stream: str
    """`shared`, or `detour` while its link is too slow for that."""
    link_bps: int | None
    """How fast weights reach it. Small deltas cannot show how much faster a fast link is."""
    bytes_sent: int
    """To it."""
    bytes_received: int
    steps_received: int
    steps_dropped: dict[str, int]
    """By the server as they arrived, by reason."""
    steps_skipped: dict[str, int]
    """Never uploaded, by reason, as of its last upload."""


class Learner(Schema):
    host: str
    pid: int
    device: str


class Limits(Schema):
    max_upload_bps: int | None
    max_upload_per_client_bps: int | None


class Status(Schema):
    policies: dict[str, Policy]
    clients: list[Client]
    learners: list[Learner]
    """Those on Ray. Empty when the server's own process trains."""
    limits: Limits


class History(Schema):
    steps: list[int]
    """Trained by each point."""
    series: dict[str, list[float | None]]
    """By their keys in the status, such as `return_mean` and `metrics/won`."""


class NewLimits(Schema):
    """A rate such as "256kbit" sets a cap, null lifts it, and a key that is left out stays as it is."""

    max_upload: _WrittenRate | None = None
    max_upload_per_client: _WrittenRate | None = None


class Training(Schema):
    paused: bool


class Saved(Schema):
    version: int
    """Which the newest checkpoint holds."""


class Failure(Schema):
    detail: str
    """The cause, for people."""
