"""Every message of the protocol. docs/protocol.md gives the meaning of each field."""

from dataclasses import dataclass, field

from rl_shared.spaces.description import Description
from rl_shared.weights.replica import TensorSpec

PROTOCOL = 1
MAX_HELLO_BYTES = 2 << 20
MAX_MEMORY = 1 << 18
MAX_PROBE_BYTES = 1 << 20


@dataclass(frozen=True)
class Begun:
    """A keyframe of which a client has the first `received` bytes."""

    version: int
    received: int


@dataclass(frozen=True)
class Holding:
    """What a returning client already has: a run's model, and perhaps some of its weights."""

    run: bytes
    version: int | None = None
    checksum: bytes = b""
    begun: Begun | None = None


@dataclass(frozen=True)
class Acknowledged:
    """The last upload that a run has acknowledged, and the steps in all uploads to that run up to it."""

    run: bytes
    sequence: int
    steps: int


@dataclass(frozen=True)
class Hello:
    protocol: int
    token: str = field(repr=False)
    client: bytes
    name: str = ""
    policy: str = "default"
    observation_space: Description | None = None
    action_space: Description | None = None
    max_download_bps: int | None = None
    holding: Holding | None = None
    receipts: bool = False
    detours: bool = False
    acknowledged: Acknowledged | None = None
    pulses: bool = False
    probing: bool = False


@dataclass(frozen=True)
class Model:
    """All that a client needs to act, but for the weights."""

    observation_space: Description
    action_space: Description
    graph: bytes
    tensors: tuple[TensorSpec, ...]
    seed: bytes
    memory: int = 0


@dataclass(frozen=True)
class Welcome:
    protocol: int
    run: bytes
    version: int
    fragment_steps: int
    fragment_s: float
    model: Model | None = None
    memory_grid: float = 0.0
    retry_s: float = 0.0


@dataclass(frozen=True)
class Delta:
    """Edits that turn the previous version into this one."""

    version: int
    checksum: bytes
    data: bytes


@dataclass(frozen=True)
class Keyframe:
    """Edits that turn the seed's words into this version: `size` bytes, of which `data` is a chunk."""

    version: int
    checksum: bytes
    size: int
    data: bytes
    offset: int = 0


@dataclass(frozen=True)
class Detour:
    """Edits for one slow client, which make a coarser stand-in for this version.

    They apply to its last detour or, if `fork`, to the last version that it has of the shared stream.
    """

    version: int
    checksum: bytes
    data: bytes
    fork: bool = False


@dataclass(frozen=True)
class Grant:
    """Uploads up to `ack` have arrived. Later ones may hold `steps` steps, of `min_version` or newer."""

    ack: int
    steps: int
    min_version: int
    finished: bool = False


TRAINING, EVALUATION, DEMONSTRATION = "training", "evaluation", "demonstration"
MAX_METRICS = MAX_METRIC_NAME = 64
MAX_TOTAL = 1e100


@dataclass(frozen=True)
class Outcome:
    """How an episode ended."""

    total: float
    steps: int = 0
    kind: str = TRAINING
    version: int | None = None
    """The one version that played an evaluation."""
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Upload:
    sequence: int
    version: int
    data: bytes = b""
    demonstrations: bytes = b""
    outcomes: tuple[Outcome, ...] = ()
    skipped: dict[str, int] = field(default_factory=dict)
    capped: bool = False


@dataclass(frozen=True)
class Receipt:
    """When each of the server's next messages arrived, by the client's own clock."""

    arrivals_ms: tuple[int, ...]


@dataclass(frozen=True)
class Limit:
    """Replaces the cap that `hello` gave."""

    max_download_bps: int | None = None


@dataclass(frozen=True)
class Pulse:
    """Says only that its sender is there."""


@dataclass(frozen=True)
class Probe:
    """Measures the link. The server answers each with `wanted` bytes of padding, and its cap."""

    wanted: int = 0
    padding: bytes = b""
    cap_bps: int | None = None


@dataclass(frozen=True)
class Refusal:
    code: str
    reason: str

    @property
    def printable(self) -> str:
        """The reason, made safe for a terminal."""
        return "".join(c if c.isprintable() else " " for c in self.reason[:2000])


@dataclass(frozen=True)
class Part:
    """A slice of a message too long to send at once."""

    data: bytes
    last: bool


Message = (
    Hello
    | Welcome
    | Delta
    | Keyframe
    | Detour
    | Grant
    | Upload
    | Receipt
    | Limit
    | Pulse
    | Probe
    | Refusal
    | Part
)
