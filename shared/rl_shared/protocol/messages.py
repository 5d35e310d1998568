"""The messages of the wire protocol. docs/protocol.md gives the meaning of each field.

The names of the classes and their fields appear on the wire. Every class is immutable, so any thread may read
its instances.
"""

from dataclasses import dataclass, field
from typing import Any

from rl_shared.spaces.description import Description
from rl_shared.spaces.real_time import RealTime
from rl_shared.spaces.resizing import ImageSize
from rl_shared.weights.replica import TensorSpec

DEFAULT_POLICY = "default"
PROTOCOL = 1
"""The protocol's version number. The client and the server must have the same one."""
MAX_HELLO_BYTES = 2 << 20
MAX_MEMORY = 1 << 18
"""The most float32 elements in a model's memory (its recurrent state)."""
MAX_PROBE_BYTES = 1 << 20
MAX_LEAGUE, MAX_LEAGUE_WEIGHTS = 64, 1 << 26
"""The most past versions in a league, and the most weights in all of them."""
MAX_PARAMETER = 1 << 53
"""The largest magnitude of a number among a lesson's parameters."""
_MAX_POLICY_NAME = 64
POLICY_NAME_RULE = f"a policy's name must be 1 to {_MAX_POLICY_NAME} printable characters"


def is_policy_name(name: str) -> bool:
    return 0 < len(name) <= _MAX_POLICY_NAME and name.isprintable()


@dataclass(frozen=True)
class Begun:
    """Part of `Holding`: an interrupted keyframe download, of which the client has `received` bytes."""

    version: int
    received: int


@dataclass(frozen=True)
class Holding:
    """Part of `Hello`: what the client already has, so that the server sends only what is missing.

    The client has the model of `run`. It may also have a version of the shared stream, and part of a
    keyframe. `shrunk` says whether its model has that field.
    """

    run: bytes
    version: int | None = None
    checksum: bytes = b""
    begun: Begun | None = None
    shrunk: bool = False


@dataclass(frozen=True)
class Acknowledged:
    """Part of `Hello`: the client's last acknowledged upload, so a server can count steps lost in a crash.

    `steps` is the total of all uploads to `run`, up to and including number `sequence`.
    """

    run: bytes
    sequence: int
    steps: int


@dataclass(frozen=True)
class Hello:
    """The client's first message on each connection. It authenticates the client and names a policy to join.

    `receipts`, `detours`, `previews`, `pulses` and `confirmations` opt in to those messages, and `late_steps`
    to sending steps that are no longer fresh. `images` offers to shrink images and to code them lossily, and
    `agents` to say how many agents the client plays. `league` and `lessons` opt in to self-play and to a
    curriculum. With `probing` set, the client joins no policy and only measures the link.
    """

    protocol: int
    token: str = field(repr=False)
    client: bytes
    name: str = ""
    policy: str = DEFAULT_POLICY
    observation_space: Description | None = None
    action_space: Description | None = None
    max_download_bps: int | None = None
    holding: Holding | None = None
    receipts: bool = False
    detours: bool = False
    acknowledged: Acknowledged | None = None
    pulses: bool = False
    probing: bool = False
    confirmations: bool = False
    real_time: RealTime | None = None
    late_steps: bool = False
    images: bool = False
    previews: bool = False
    agents: bool = False
    league: bool = False
    lessons: bool = False


@dataclass(frozen=True)
class ShrunkModel:
    """Part of `Model`: the sizes that the model shrinks images to, and a graph that takes them so."""

    sizes: tuple[ImageSize, ...]
    graph: bytes


@dataclass(frozen=True)
class Model:
    """Part of `Welcome`: the spaces, ONNX graph, tensor list and seed. With the weights, a client can act."""

    observation_space: Description
    action_space: Description
    graph: bytes
    tensors: tuple[TensorSpec, ...]
    seed: bytes
    memory: int = 0
    real_time: RealTime | None = None
    shrunk: ShrunkModel | None = None


@dataclass(frozen=True)
class Lesson:
    """The parameters for episodes from now on. The first is part of `Welcome`, and each change is a message.

    Each of `ranges` has the lowest and highest value, between which every episode draws its own.
    """

    number: int
    fixed: dict[str, Any] = field(default_factory=dict)
    ranges: dict[str, tuple[Any, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Welcome:
    """The server's answer to an accepted `Hello`. It names the run and its newest version.

    It also sets how often the client uploads. `model` is left out when the client can keep the one it has.
    """

    protocol: int
    run: bytes
    version: int
    fragment_steps: int
    fragment_s: float
    model: Model | None = None
    memory_grid: float = 0.0
    retry_s: float = 0.0
    confirmations: bool = False
    late_steps: bool = False
    lossy_images: bool = False
    agents: bool = False
    league: bool = False
    lesson: Lesson | None = None


@dataclass(frozen=True)
class Delta:
    """The edits that turn the previous version into this one. The server sends one after each update."""

    version: int
    checksum: bytes
    data: bytes


@dataclass(frozen=True)
class Keyframe:
    """A chunk of the edits that turn the seeded replica into this version.

    The server sends a keyframe to a client that has no usable weights, or when it is smaller than the deltas
    that the client missed. The edits take `size` bytes in all, and `data` starts at `offset` within them.
    """

    version: int
    checksum: bytes
    size: int
    data: bytes
    offset: int = 0


@dataclass(frozen=True)
class Detour:
    """Coarser edits that the server sends to one client whose connection is too slow for the shared deltas.

    They give an approximation of this version. They apply to the client's last detour or, if `fork` is set,
    to its last version of the shared stream. A `preview` stands in during a long download, and the first one
    may apply to the seeded replica instead.
    """

    version: int
    checksum: bytes
    data: bytes
    fork: bool = False
    preview: bool = False
    from_seed: bool = False


@dataclass(frozen=True)
class Grant:
    """The server's acknowledgement of uploads and its request for more steps. Each grant replaces the last.

    Uploads up to number `ack` have arrived. Later ones may hold `steps` steps in all, chosen by `min_version`
    or newer. `finished` means that training is over and the last version has been sent.

    `late` allows one more upload of late steps, of any version. Later grants do not take that back.
    """

    ack: int
    steps: int
    min_version: int
    finished: bool = False
    late: bool = False


@dataclass(frozen=True)
class League:
    """The past versions that are opponents in self-play, oldest first. Each such message replaces the last.

    `shares` has a byte for each, in proportion to how often it should be chosen if the newest is not. A
    version is named before the delta that follows it, so a client can keep it without a download.
    """

    versions: tuple[int, ...]
    shares: bytes
    newest_share: float


@dataclass(frozen=True)
class SelfPlay:
    """The client's word that its game uses opponents. That starts the league, if the run has none.

    It may also ask for the weights of one member, `wanted`, from byte `offset` on.
    """

    wanted: int | None = None
    offset: int = 0


@dataclass(frozen=True)
class Opponent:
    """A chunk of the weights that a `SelfPlay` has asked for, which `weights.chain` describes."""

    version: int
    checksum: bytes
    size: int
    data: bytes
    offset: int = 0


TRAINING, EVALUATION, DEMONSTRATION = "training", "evaluation", "demonstration"
MATCH = "match"
"""An outcome of this kind is a result against the past `version`: 1 for a win, 0.5 or 0 as its `total`."""
MAX_METRICS = MAX_METRIC_NAME = 64
MAX_TOTAL = 1e100
"""The server accepts an episode's return and metrics only if their magnitudes are below this."""


@dataclass(frozen=True)
class Outcome:
    """Part of `Upload`: the return, length and metrics of one episode that has ended."""

    total: float
    steps: int = 0
    kind: str = TRAINING
    version: int | None = None
    """The version that an evaluation scores. It is set only if that version played the whole episode."""
    metrics: dict[str, float] = field(default_factory=dict)
    lesson: int | None = None
    """The number of the lesson that gave the episode its parameters."""


@dataclass(frozen=True)
class Upload:
    """The client's fragments or demonstrations for training, and the outcomes of its episodes.

    The client keeps each upload until a `Grant` acknowledges its `sequence`. The server ignores duplicates.
    """

    sequence: int
    version: int
    data: bytes = b""
    demonstrations: bytes = b""
    outcomes: tuple[Outcome, ...] = ()
    skipped: dict[str, int] = field(default_factory=dict)
    capped: bool = False
    late: bool = False
    agents: int = 0
    """How many episodes the client plays side by side, if they are many and the `Welcome` has asked."""


@dataclass(frozen=True)
class Confirmation:
    """The server's answer to an upload of demonstrations: they are on its disk, unless there is a `problem`.

    A grant acknowledges the upload either way, so that play behind it goes on. The client may send it again
    later, unless the problem is `final`.
    """

    sequence: int
    problem: str = ""
    final: bool = False


@dataclass(frozen=True)
class Receipt:
    """The client's confirmation of the server's messages, from which the server measures the connection.

    It has the arrival time, by the client's clock, of each message since the last receipt.
    """

    arrivals_ms: tuple[int, ...]


@dataclass(frozen=True)
class Limit:
    """The client's request to replace the download cap that it gave in `Hello`. None lifts the cap."""

    max_download_bps: int | None = None


@dataclass(frozen=True)
class Pulse:
    """A keepalive. Either side sends one when it is idle, so that the peer can detect a dead connection."""


@dataclass(frozen=True)
class Probe:
    """A bandwidth test, which a client sends after a `Hello` with `probing` set.

    The server answers each probe with one that has `wanted` bytes of padding and the cap on what it sends.
    """

    wanted: int = 0
    padding: bytes = b""
    cap_bps: int | None = None


@dataclass(frozen=True)
class Refusal:
    """The server's last message to a client that it rejects. `code` determines whether the client retries."""

    code: str
    reason: str

    @property
    def printable(self) -> str:
        """The reason, shortened and without control characters, so that it is safe to print."""
        return "".join(c if c.isprintable() else " " for c in self.reason[:2000])


@dataclass(frozen=True)
class Part:
    """A slice of a long encoded message. Either side sends parts to keep its frames small and under a cap."""

    data: bytes
    last: bool


Message = (
    Hello
    | Welcome
    | Delta
    | Keyframe
    | Detour
    | Grant
    | Lesson
    | League
    | SelfPlay
    | Opponent
    | Upload
    | Confirmation
    | Receipt
    | Limit
    | Pulse
    | Probe
    | Refusal
    | Part
)
