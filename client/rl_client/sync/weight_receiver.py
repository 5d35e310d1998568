"""Follows one run's weight stream, and proves by checksum that it holds what the server thinks it holds."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from rl_client.acting.policy import Policy, load_runtime
from rl_shared.errors import ProtocolError
from rl_shared.packing import decompress
from rl_shared.protocol.messages import MAX_MEMORY, Begun, Delta, Detour, Holding, Keyframe, Model
from rl_shared.spaces.layout import Spaces
from rl_shared.weights import delta, edits
from rl_shared.weights.replica import MAX_WEIGHTS, Replica

_MAX_GRAPH_BYTES = 16 << 20
_MAX_DIMENSIONS = 32
_MAX_KEYFRAME_BYTES_PER_WEIGHT, _KEYFRAME_SLACK_BYTES = 8, 1 << 16

Weights = Delta | Keyframe | Detour


class Held(NamedTuple):
    version: int
    replica: Replica


class WeightReceiver:
    def __init__(self, run: bytes, model: Model) -> None:
        _check_sizes(model)
        self.run = run
        self.model = model
        self.spaces = Spaces.described(model.observation_space, model.action_space)
        self.shared: Held | None = None
        """From the stream that all clients follow."""
        self.detour: Held | None = None
        """A stand-in for a later version, made for this client alone."""
        self._begun: Keyframe | None = None
        self._chunks = bytearray()
        self._runtime = load_runtime(decompress(model.graph, _MAX_GRAPH_BYTES))

    @property
    def version(self) -> int | None:
        newest = self.detour or self.shared
        return None if newest is None else newest.version

    @property
    def identity(self) -> tuple[bytes, int, bytes, bool]:
        """Differs whenever `policy()` would."""
        newest = self.detour or self.shared
        assert newest is not None
        return self.run, newest.version, newest.replica.checksum, newest is self.shared

    @property
    def download(self) -> tuple[int, int] | None:
        """Bytes so far and in all, while a keyframe is on its way. Any thread may ask."""
        begun = self._begun
        return None if begun is None else (len(self._chunks), begun.size)

    @property
    def holding(self) -> Holding:
        begun = None if self._begun is None else Begun(self._begun.version, len(self._chunks))
        if self.shared is None:
            return Holding(self.run, begun=begun)
        return Holding(self.run, self.shared.version, self.shared.replica.checksum, begun)

    def apply(self, message: Weights) -> None:
        """Moves on by this message, or raises and keeps the weights that it had."""
        if isinstance(message, Delta):
            self.replay([message])
        elif isinstance(message, Detour):
            self.detour = _edited(self.shared if message.fork else self.detour, [message])
        elif (whole := self._assemble(message)) is not None:
            self._arrive(_edited(Held(0, self._seeded), [whole]))

    def replay(self, deltas: Sequence[Delta]) -> None:
        """Faster than one by one, since only the last checksum is computed."""
        for count, each in enumerate(deltas, 1):
            if self.shared is None or each.version != self.shared.version + count:
                raise ProtocolError(f"delta {each.version} does not follow the version that this client has")
        self._arrive(_edited(self.shared, deltas))

    def keyframe(self) -> Keyframe:
        assert self.shared is not None
        version, replica = self.shared
        changes = edits.between(self._seeded, replica)
        data = delta.encode(changes, replica.specs)
        return Keyframe(version, replica.checksum, len(data), data)

    def policy(self) -> Policy:
        newest = self.detour or self.shared
        assert newest is not None
        return self._policy_of(newest, shared=not self.detour)

    def _policy_of(self, held: Held, *, shared: bool) -> Policy:
        return Policy(self.run, held.version, self._runtime, held.replica.floats(), self.model.memory, shared)

    @cached_property
    def _seeded(self) -> Replica:
        """Kept, because hashing out a large tensor holds the GIL for longer than a game's frame."""
        return Replica.seeded(self.model.tensors, self.model.seed)

    def _arrive(self, shared: Held) -> None:
        if self.shared is None:
            self._policy_of(shared, shared=True).try_out(self.spaces)
        self.shared = shared
        if self.detour is not None and self.detour.version <= shared.version:
            self.detour = None

    def _assemble(self, chunk: Keyframe) -> Keyframe | None:
        header = dataclasses.replace(chunk, data=b"", offset=0)
        if not chunk.offset:
            self._begun, self._chunks = header, bytearray()
        weights = sum(spec.size for spec in self.model.tensors)
        most = min(chunk.size, _MAX_KEYFRAME_BYTES_PER_WEIGHT * weights + _KEYFRAME_SLACK_BYTES)
        follows = (header, chunk.offset) == (self._begun, len(self._chunks))
        if not follows or chunk.offset + len(chunk.data) > most:
            raise ProtocolError(f"a chunk of keyframe {chunk.version} does not fit those before it")
        self._chunks += chunk.data
        if len(self._chunks) < chunk.size:
            return None
        whole = dataclasses.replace(header, data=bytes(self._chunks))
        self._begun, self._chunks = None, bytearray()
        return whole


def _check_sizes(model: Model) -> None:
    # Shapes first, since the product of a very long one takes minutes.
    for spec in model.tensors:
        if len(spec.shape) > _MAX_DIMENSIONS or max(spec.shape, default=0) > MAX_WEIGHTS:
            raise ProtocolError(f"tensor {spec.name!r:.80} has its shape out of range")
    if sum(spec.size for spec in model.tensors) > MAX_WEIGHTS or model.memory > MAX_MEMORY:
        raise ProtocolError(f"a model may have {MAX_WEIGHTS:,} weights and a memory of {MAX_MEMORY:,}")


def _edited(base: Held | None, messages: Sequence[Weights]) -> Held:
    last = messages[-1]
    if base is None:
        raise ProtocolError(f"version {last.version} builds on weights that this client does not have")
    specs = base.replica.specs
    replica = edits.apply(
        base.replica, (edit for each in messages for edit in delta.decode(each.data, specs))
    )
    if replica.checksum != last.checksum:
        raise ProtocolError(f"the weights of version {last.version} do not match their checksum")
    return Held(last.version, replica)
