"""Follows one run's weight stream, and proves by checksum that it holds what the server thinks it holds."""

from rl_client.policy import Policy, load_runtime
from rl_shared import delta
from rl_shared.errors import ProtocolError
from rl_shared.messages import Delta, Holding, Keyframe, Model
from rl_shared.replica import Replica
from rl_shared.spaces import Spaces, build


class Follower:
    def __init__(self, run: bytes, model: Model) -> None:
        self.run = run
        self.model = model
        self.spaces = Spaces.of(build(model.observation_space), build(model.action_space))
        self.version = 0
        self.replica = self._origin()
        self._runtime = load_runtime(model.graph)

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
        return Policy(self.run, self.version, self._runtime, self.replica.floats())

    def _origin(self) -> Replica:
        return Replica.seeded(self.model.tensors, self.model.seed)
