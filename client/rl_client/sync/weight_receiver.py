"""Applies one run's keyframes, deltas and detours, and verifies each result against the server's checksum."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

from rl_client.acting.policy import Policy, load_runtime
from rl_shared.errors import ProtocolError
from rl_shared.packing import decompress
from rl_shared.protocol.messages import MAX_MEMORY, Begun, Delta, Detour, Holding, Keyframe, Model
from rl_shared.spaces.layout import Spaces
from rl_shared.weights import chain, delta, edits
from rl_shared.weights.replica import MAX_WEIGHTS, Replica

_MAX_GRAPH_BYTES = 16 << 20
_MAX_DIMENSIONS = 32
_MAX_KEYFRAME_BYTES_PER_WEIGHT, _KEYFRAME_SLACK_BYTES = 8, 1 << 16

Weights = Delta | Keyframe | Detour


class VersionedReplica(NamedTuple):
    """A replica and its version number. It is immutable, so any thread may read it."""

    version: int
    replica: Replica


class WeightReceiver:
    """A client's model and replicas for one run. The network thread owns it."""

    def __init__(self, run: bytes, model: Model) -> None:
        _check_sizes(model)
        self.run = run
        self.model = model
        self.size = sum(spec.size for spec in model.tensors)
        self.spaces = Spaces.described(model.observation_space, model.action_space, model.real_time)
        self.shrunk_spaces = self.spaces.shrunk(model.shrunk.sizes if model.shrunk else ())
        """The spaces of what the runtime takes, and what uploads hold."""
        self.shared: VersionedReplica | None = None
        """The newest replica of the shared stream, which all clients receive."""
        self.detour: VersionedReplica | None = None
        """An approximation of a later version, which the server made for this client alone."""
        self.is_preview = False
        """Whether the detour stands in while a long download goes on. Any thread may read it."""
        self.postponed: list[Delta] = []
        """Cached deltas that follow `shared`. Applying them is slow, and needless if a keyframe comes."""
        self._partial_keyframe: Keyframe | None = None
        self._chunks = bytearray()
        self._runtime = load_runtime(decompress((model.shrunk or model).graph, _MAX_GRAPH_BYTES))

    @property
    def version(self) -> int | None:
        """The version of the detour if there is one, else of the shared replica. None before any weights."""
        newest = self.postponed[-1] if self.postponed else self.detour or self.shared
        return None if newest is None else newest.version

    @property
    def identity(self) -> tuple[bytes, int, bytes, bool]:
        """A value that changes whenever `policy()` would return a different policy."""
        newest = self._newest()
        return self.run, newest.version, newest.replica.checksum, newest is self.shared

    @property
    def download(self) -> tuple[int, int] | None:
        """The received and total bytes of a keyframe download in progress. Any thread may read it."""
        begun = self._partial_keyframe
        return None if begun is None else (len(self._chunks), begun.size)

    @property
    def holding(self) -> Holding:
        """What to report in a `Hello`, so that the server sends only what is missing."""
        begun = (
            None
            if self._partial_keyframe is None
            else Begun(self._partial_keyframe.version, len(self._chunks))
        )
        holding = partial(Holding, self.run, begun=begun, shrunk=self.model.shrunk is not None)
        if self.shared is None:
            return holding()
        if self.postponed:
            return holding(self.postponed[-1].version, self.postponed[-1].checksum)
        return holding(self.shared.version, self.shared.replica.checksum)

    def apply(self, message: Weights) -> None:
        """Applies one message. If it is invalid, raises `ProtocolError` and leaves the weights unchanged."""
        if isinstance(message, Delta):
            self.replay([message])
        elif isinstance(message, Detour):
            self.replay([])
            base = self.shared if message.fork else self.detour
            self._set_detour(
                _apply_edits(VersionedReplica(0, self._seeded) if message.from_seed else base, [message]),
                message.preview,
            )
        elif (whole := self._assemble(message)) is not None:
            self._set_shared(_apply_edits(VersionedReplica(0, self._seeded), [whole]))

    def replay(self, deltas: Sequence[Delta]) -> None:
        """Applies the postponed deltas, and then these consecutive ones. Verifies the last checksum."""
        if not (deltas := [*self.postponed, *deltas]):
            return
        for count, each in enumerate(deltas, 1):
            if self.shared is None or each.version != self.shared.version + count:
                raise ProtocolError(f"delta {each.version} does not follow the version that this client has")
        self._set_shared(_apply_edits(self.shared, deltas))

    def keyframe(self) -> Keyframe:
        """Encodes the shared replica as one keyframe, for the cache."""
        assert self.shared is not None
        version, replica = self.shared
        data = self._from_seed(replica)
        return Keyframe(version, replica.checksum, len(data), data)

    def policy(self) -> Policy:
        """Builds a policy from the newest weights, which are the detour's if there is one."""
        return self.policy_of(self._newest(), shared=not self.detour)

    def policy_of(self, versioned: VersionedReplica, *, shared: bool = True) -> Policy:
        weights, sizes = versioned.replica.floats(), self.shrunk_spaces.image_sizes
        return Policy(self.run, versioned.version, self._runtime, weights, self.model.memory, shared, sizes)

    def as_chain(self, replica: Replica) -> bytes:
        """Encodes any replica of this run, for the cache."""
        return chain.pack([self._from_seed(replica)])

    def rebuild(self, version: int, checksum: bytes, data: bytes) -> VersionedReplica:
        """Decodes a past version from its chain, or raises `ProtocolError`."""
        return _verified(version, chain.apply(self._seeded, data), checksum)

    def _from_seed(self, replica: Replica) -> bytes:
        return delta.encode(edits.between(self._seeded, replica), replica.specs)

    def _newest(self) -> VersionedReplica:
        self.replay([])
        newest = self.detour or self.shared
        assert newest is not None
        return newest

    @cached_property
    def _seeded(self) -> Replica:
        """The seeded replica.

        It is cached because generating a large tensor holds the GIL for longer than a game's frame.
        """
        return Replica.seeded(self.model.tensors, self.model.seed)

    def _set_shared(self, shared: VersionedReplica) -> None:
        self._validate_first(shared)
        self.shared, self.postponed = shared, []
        if self.detour is not None and self.detour.version <= shared.version:
            self.detour, self.is_preview = None, False

    def _set_detour(self, detour: VersionedReplica, is_preview: bool) -> None:
        self._validate_first(detour)
        self.detour, self.is_preview = detour, is_preview

    def _validate_first(self, weights: VersionedReplica) -> None:
        if self.shared is None and self.detour is None:
            self.policy_of(weights, shared=True).validate(self.shrunk_spaces)

    def _assemble(self, chunk: Keyframe) -> Keyframe | None:
        """Adds a chunk, and returns the whole keyframe if that was its last."""
        header = dataclasses.replace(chunk, data=b"", offset=0)
        if not chunk.offset:
            self._partial_keyframe, self._chunks = header, bytearray()
        max_bytes = min(chunk.size, _MAX_KEYFRAME_BYTES_PER_WEIGHT * self.size + _KEYFRAME_SLACK_BYTES)
        follows = (header, chunk.offset) == (self._partial_keyframe, len(self._chunks))
        if not follows or chunk.offset + len(chunk.data) > max_bytes:
            raise ProtocolError(f"a chunk of keyframe {chunk.version} does not fit those before it")
        self._chunks += chunk.data
        if len(self._chunks) < chunk.size:
            return None
        whole = dataclasses.replace(header, data=bytes(self._chunks))
        self._partial_keyframe, self._chunks = None, bytearray()
        return whole


def _check_sizes(model: Model) -> None:
    # Shapes are checked before sizes, because multiplying out a very long shape takes minutes.
    for spec in model.tensors:
        if len(spec.shape) > _MAX_DIMENSIONS or max(spec.shape, default=0) > MAX_WEIGHTS:
            raise ProtocolError(f"tensor {spec.name!r:.80} has its shape out of range")
    if sum(spec.size for spec in model.tensors) > MAX_WEIGHTS or model.memory > MAX_MEMORY:
        raise ProtocolError(f"a model may have {MAX_WEIGHTS:,} weights and a memory of {MAX_MEMORY:,}")


def _apply_edits(base: VersionedReplica | None, messages: Sequence[Weights]) -> VersionedReplica:
    """Applies the messages' edits to `base`, and verifies the checksum of the last message."""
    last = messages[-1]
    if base is None:
        raise ProtocolError(f"version {last.version} builds on weights that this client does not have")
    specs = base.replica.specs
    replica = edits.apply(
        base.replica, (edit for each in messages for edit in delta.decode(each.data, specs))
    )
    return _verified(last.version, replica, last.checksum)


def _verified(version: int, replica: Replica, checksum: bytes) -> VersionedReplica:
    if replica.checksum != checksum:
        raise ProtocolError(f"the weights of version {version} do not match their checksum")
    return VersionedReplica(version, replica)
