"""What passes between the event loop and the training thread. Importing this loads neither torch nor Ray."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from rl_server.storage.checkpoints import Checkpoint
from rl_server.storage.policy_file import SavedPolicy
from rl_server.storage.recovery import StoredRun
from rl_server.stream.history import EncodedVersion
from rl_server.training.turns import Turns
from rl_shared.errors import Error
from rl_shared.packing import Array
from rl_shared.protocol.messages import Keyframe, Model
from rl_shared.rollouts.fragment import Fragment
from rl_shared.spaces.layout import Spaces
from rl_shared.weights.replica import Replica

Source = StoredRun | SavedPolicy | Checkpoint | None
"""What a trainer starts from: its own checkpoint, an exported actor, the snapshot of a fork, or nothing."""


class StoppingError(Error):
    """Work on the training thread was cut short, or never began, because the server is stopping."""

    def __init__(self) -> None:
        super().__init__("the server is stopping")


class OutOfMemoryError(Error):
    """A policy needs more memory than there is, on the host or the GPU. The message says what to change."""


@dataclass(frozen=True)
class PolicyInfo:
    """What a trainer reports about the policy that it has built. Immutable, so any thread may read it."""

    spaces: Spaces
    """With images at the size that the model sees. Clients join with `spaces.full`."""
    model: Model
    """The ONNX graph and the tensor list that clients download."""
    replica: Replica
    """The weights that the stream starts from."""
    keyframe: Keyframe
    """The newest keyframe at that time."""
    parameters: int
    device: str
    resumed: bool = False
    """Whether a stored stream goes on, so that clients can keep the model that they have."""
    inheritance: str = ""
    """What a new fork has kept of its origin, for the log."""

    @property
    def step_bytes(self) -> int:
        """The size of one decoded step: its observation, mask, action, reward and log-probability."""
        actions = self.spaces.actions
        sample_bytes = 4 * (actions.branches + actions.numbers)
        return self.spaces.observations.dtype.itemsize + actions.choices + sample_bytes + 8


@dataclass(frozen=True)
class ImitationBatch:
    """The demonstrations for one update, and what to do with them. The training thread draws and reads it."""

    demonstrations: Sequence[Fragment]
    warm_start_steps: int
    """How many stored steps the warm start has not seen yet. At 0 there is no warm start."""
    weight: float
    """The weight of the behaviour cloning loss beside the PPO or APPO loss."""


@dataclass(frozen=True)
class UpdateResult:
    """The outcome of one update, which the training thread hands to the event loop."""

    encoded: EncodedVersion
    metrics: dict[str, float]
    """Losses, rates, KLs and timings. The status shows them as `last_update`."""
    replayed: int = 0
    """How many stored steps it has learned from again, counting each use."""


class TrainerInterface(Protocol):
    """One policy's trainer, as the event loop sees it. `trainer.Trainer` implements and documents it."""

    policy: PolicyInfo
    last_progress_at: float
    turns: Turns

    def train(
        self,
        fragments: Sequence[Fragment],
        imitation: ImitationBatch | None,
        budget_bytes: float,
        late: int,
        is_self_play: bool,
        /,
    ) -> UpdateResult: ...

    def replay(
        self,
        fragments: Sequence[Fragment],
        rounds: Iterable[Sequence[Fragment]],
        imitation: ImitationBatch | None,
        budget_bytes: float,
        /,
    ) -> UpdateResult: ...

    def roll_back(self, snapshot: Checkpoint, /) -> UpdateResult: ...

    def values(self, fragments: Sequence[Fragment], /) -> list[float]: ...

    def state(self) -> dict[str, Array]: ...

    def interrupt(self) -> None: ...
