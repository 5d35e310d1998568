"""The JSON bodies of the HTTP routes, apart from the status. Their names and fields are the API.

They are immutable, so any thread may read them.
"""

from typing import Annotated

from pydantic import BeforeValidator, WithJsonSchema

from rl_server.config.settings import Rate
from rl_server.status import Best, Schema


def _none_as_null(value: object) -> object:
    return None if isinstance(value, str) and value.strip().lower() == "none" else value


_Cap = Annotated[Annotated[Rate, WithJsonSchema({"type": "string"})] | None, BeforeValidator(_none_as_null)]


class LessonStart(Schema):
    """When a lesson began."""

    lesson: int
    steps: int
    play_hours: float


class History(Schema):
    """A policy's curves."""

    steps: list[int]
    """The steps trained at each point."""
    series: dict[str, list[float | None]]
    """The values at those points, by their keys in the status, such as `return_mean` and `metrics/won`."""
    lessons: list[LessonStart]
    """Each change of lesson in the whole run."""


class NewLimits(Schema):
    """A rate such as "256kbit" sets a cap, null or "none" lifts it, and a key that is left out stays."""

    max_upload: _Cap = None
    max_upload_per_client: _Cap = None


class Training(Schema):
    """Whether a policy's training is paused."""

    paused: bool


class Saved(Schema):
    """A checkpoint that has been written."""

    version: int
    """The version that it holds."""


class Listed(Schema):
    """A policy, with the versions that it can be rolled back to, forked from or exported at."""

    name: str
    state: str
    clients: int
    version: int | None = None
    """Null for a fork that waits for its first client."""
    steps_trained: int = 0
    return_mean: float | None = None
    best: Best | None = None
    demonstration_steps: int = 0
    oldest_recent_version: int | None = None
    """Every version from this one to the newest is kept."""
    older_versions: tuple[int, ...] = ()
    """The earlier ones that are kept too."""


class Done(Schema):
    """A change to a policy that has been made."""

    detail: str
    """What has happened, for people."""
    version: int | None = None
    """After a rollback, the new version. For a fork, the version that it starts from."""


class NewLesson(Schema):
    """The lesson for a policy's games to go to."""

    number: int
    """From 1."""


class Cleared(Schema):
    """Stored play that has been deleted."""

    steps: int


class Episode(Schema):
    """A training episode in the stored play."""

    id: str
    first_step: int
    end_step: int
    """One more than the index of its last stored step."""
    total: float
    """The sum of its stored rewards."""
    is_whole: bool
    """Whether it is over, and every step is there."""
    images: list[str]
    """The names of the first four images in its observations."""
    fps: float | None
    """The policy's steps per second, if its first client gave them."""
    page_steps: int
    """How many steps /api/episode/steps gives at once."""


class Steps(Schema):
    """Consecutive steps of an episode. Each list has one entry for each step that is stored."""

    steps: list[int]
    """Their indices in the episode."""
    rewards: list[float | None]
    values: list[float | None]
    """What the critic now expects from each step on, in the game's reward units."""
    actions: dict[str, list[float | None]]
    """Up to 24 elements of the action, by name. A Box's are as drawn, with its bounds at -1 and 1."""
    fields: dict[str, list[float | None]]
    """Up to 24 elements of the observation that are not part of an image, by name."""


class Failure(Schema):
    """A request that did not work."""

    detail: str
    """The cause, for people."""
