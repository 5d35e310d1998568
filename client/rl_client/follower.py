"""Follows one run's weight stream, and proves by checksum that it holds what the server thinks it holds."""

from rl_client.policy import Policy, load_runtime
from rl_shared import delta
from rl_shared.errors import ProtocolError
from rl_shared.layout import Spaces
from rl_shared.messages import Delta, Holding, Keyframe, Model
from rl_shared.packing import decompress
from rl_shared.replica import Replica

_MAX_GRAPH_BYTES = 16 << 20


class Follower:
    def __init__(self, run: bytes, model: Model) -> None:
        self.run = run
        self.model = model
        self.spaces = Spaces.described(model.observation_space, model.action_space)
        self.version = 0
        self.replica = self._origin()
        self._runtime = load_runtime(decompress(model.graph, _MAX_GRAPH_BYTES))

    @property
    def holding(self) -> Holding:
        return Holding(self.run, self.version, self.replica.checksum)

    def apply(self, message: Delta | Keyframe) -> None:
        """Moves to the message's version, or raises and stays where it was."""
        if isinstance(message, Delta) and message.version != self.version + 1:
            raise ProtocolError(f"delta {message.version} does not follow version {self.version}")
        base = self.replica if isinstance(message, Delta) else self._origin()
        replica = delta.apply(base, delta.decode(message.data, base.specs))
        if replica.checksum != message.checksum:
            raise ProtocolError(f"the weights of version {message.version} do not match their checksum")
        self.version, self.replica = message.version, replica

    def keyframe(self) -> Keyframe:
        edits = delta.between(self._origin(), self.replica)
        return Keyframe(self.version, self.replica.checksum, delta.encode(edits))

    def policy(self) -> Policy:
        return Policy(self.run, self.version, self._runtime, self.replica.floats(), self.model.memory)

    def _origin(self) -> Replica:
        seeded = Replica.seeded(self.model.tensors, self.model.seed)
        return (
            delta.apply(seeded, delta.decode(self.model.edits, seeded.specs)) if self.model.edits else seeded
        )
