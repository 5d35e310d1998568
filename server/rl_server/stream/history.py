"""The recent keyframes and deltas of a run, from which any client can reach any recent version."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rl_shared.protocol import wire
from rl_shared.protocol.messages import Delta, Holding, Keyframe, Model
from rl_shared.weights import chain, delta, edits
from rl_shared.weights.replica import Replica

_MAX_DELTAS, _MAX_BYTES = 4096, 16 << 20
"""Past either limit, the oldest keyframe is dropped with its deltas. The newest two keyframes always stay."""

DetourEncoder = Callable[[Replica, float], "EncodedVersion"]
"""Encodes edits that move any replica towards one version, within a budget of bytes. It is thread-safe."""


@dataclass(frozen=True)
class EncodedVersion:
    """New weights as the encoder made them, before they have a number. Any thread may read it."""

    data: bytes
    """The edits from the previous replica."""
    replica: Replica
    """The result of those edits."""
    keyframe: bytes | None = None
    """The edits from the seed to the same replica, when a keyframe is due."""
    encode_detour: DetourEncoder | None = None


class _VersionInfo(NamedTuple):
    checksum: bytes
    total_delta_bytes: int
    """The size of all deltas up to this version."""


class History:
    """A run's recent versions. This is the only place that numbers them. The event loop owns it."""

    def __init__(self, replica: Replica, seed: bytes, keyframe: Keyframe) -> None:
        self.version = keyframe.version
        """The newest version."""
        self.replica = replica
        """The weights of the newest version."""
        self.encode_detour: DetourEncoder | None = None
        """Leads towards the newest version. None in a lossless stream, and until a run's first update."""
        self._seed = seed
        self._keyframes = deque([keyframe])
        self._deltas: dict[int, Delta] = {}
        self._versions = {keyframe.version: _VersionInfo(keyframe.checksum, 0)}

    @classmethod
    def replayed(cls, model: Model, keyframes: Sequence[Keyframe], deltas: Sequence[Delta]) -> "History":
        """Rebuilds a history from stored messages, oldest first. Raises `ValueError` if one is damaged."""
        history = cls(Replica.seeded(model.tensors, model.seed), model.seed, keyframes[0])
        by_version = {each.version: each for each in keyframes}
        for each in deltas:
            if each.version == history.version + 1:
                history._add(each, by_version.get(each.version))
            elif each.version != keyframes[0].version:
                raise ValueError(f"delta {history.version + 1} is missing")
        history.replica = history._from_keyframe(history.version)()
        if history.replica.checksum != history._versions[history.version].checksum:
            raise ValueError(f"the weights of version {history.version} do not match their checksum")
        return history

    @property
    def oldest(self) -> int:
        """The first version that can still be rebuilt."""
        return self._keyframes[0].version

    def next_messages(self, encoded: EncodedVersion) -> tuple[Delta, Keyframe | None]:
        """Numbers new weights as the next version, without adding them yet."""
        version, checksum, keyframe = self.version + 1, encoded.replica.checksum, encoded.keyframe
        return (
            Delta(version, checksum, encoded.data),
            None if keyframe is None else Keyframe(version, checksum, len(keyframe), keyframe),
        )

    def append(self, encoded: EncodedVersion) -> int:
        """Adds the next version, and returns the size of its delta's message."""
        self.replica, self.encode_detour = encoded.replica, encoded.encode_detour
        return self._add(*self.next_messages(encoded))

    def knows(self, holding: Holding) -> bool:
        """Whether deltas can start from the client's weights. Both version and checksum must match."""
        known = None if holding.version is None else self._versions.get(holding.version)
        return known is not None and known.checksum == holding.checksum

    def contradicts(self, holding: Holding) -> bool:
        """Whether the client has a recent version that this history lacks, as after a backup is restored."""
        return holding.version is not None and holding.version >= self.oldest and not self.knows(holding)

    def tail(self) -> tuple[Keyframe, list[Delta]]:
        """Returns the newest keyframe, and the deltas of its version and every later one."""
        keyframe = self._keyframes[-1]
        return keyframe, [each for version, each in self._deltas.items() if version >= keyframe.version]

    def keyframe(self, version: int) -> Keyframe | None:
        return next((each for each in self._keyframes if each.version == version), None)

    def after(self, version: int | None, begun: tuple[Keyframe, int] | None = None) -> Delta | Keyframe:
        """Returns the first message of the cheapest way from `version` to the newest.

        `begun` is a keyframe that the client has in part, with the number of its bytes that have been sent.
        """
        return self._cheapest_way(version, begun)[0]

    def bytes_after(self, version: int | None, begun: tuple[Keyframe, int] | None = None) -> int:
        """Returns the size of the whole way that `after` begins."""
        return self._cheapest_way(version, begun)[1]

    def seeded(self) -> Replica:
        """Returns the replica that keyframes start from. That is slow, and any thread may do it."""
        return Replica.seeded(self.replica.specs, self._seed)

    def rebuilder(self, version: int) -> Callable[[], Replica]:
        """Returns a function that computes this version's replica. That is slow, and any thread may do it."""
        newest = self.replica
        return (lambda: newest) if version == self.version else self._from_keyframe(version)

    def newest_chain(self) -> bytes:
        """Returns the newest version in the form of `weights.chain`, which outlasts this history."""
        return chain.pack(self._parts(self.version))

    def _cheapest_way(
        self, version: int | None, begun: tuple[Keyframe, int] | None
    ) -> tuple[Delta | Keyframe, int]:
        def cost(keyframe: Keyframe) -> int:
            sent = begun[1] if begun and begun[0] is keyframe else 0
            return keyframe.size - sent + self._delta_bytes_since(keyframe.version)

        best = min(self._keyframes, key=cost)
        if version in self._versions and (
            best.version <= version or self._delta_bytes_since(version) <= cost(best)
        ):
            return self._deltas[version + 1], self._delta_bytes_since(version)
        return best, cost(best)

    def _add(self, newest: Delta, keyframe: Keyframe | None) -> int:
        size = len(wire.encode(newest))
        total = self._versions[self.version].total_delta_bytes + size
        self.version = newest.version
        self._deltas[self.version], self._versions[self.version] = (
            newest,
            _VersionInfo(newest.checksum, total),
        )
        if keyframe is not None:
            self._keyframes.append(keyframe)
        while len(self._keyframes) > 2 and self._too_long():
            for version in range(self._keyframes.popleft().version, self.oldest):
                del self._versions[version], self._deltas[version + 1]
        return size

    def _parts(self, version: int) -> list[bytes]:
        start = max(
            (each for each in self._keyframes if each.version <= version), key=lambda each: each.version
        )
        return [start.data, *(self._deltas[later + 1].data for later in range(start.version, version))]

    def _from_keyframe(self, version: int) -> Callable[[], Replica]:
        specs, parts = self.replica.specs, self._parts(version)
        return lambda: edits.apply(
            self.seeded(), (edit for data in parts for edit in delta.decode(data, specs))
        )

    def _delta_bytes_since(self, version: int) -> int:
        return self._versions[self.version].total_delta_bytes - self._versions[version].total_delta_bytes

    def _too_long(self) -> bool:
        held_bytes = self._delta_bytes_since(self.oldest) + sum(each.size for each in self._keyframes)
        return len(self._deltas) > _MAX_DELTAS or held_bytes > _MAX_BYTES
