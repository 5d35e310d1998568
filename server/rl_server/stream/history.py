"""The recent keyframes and deltas of a stream. They lead any client to any recent version."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from rl_shared import delta, edits, wire
from rl_shared.messages import Delta, Holding, Keyframe
from rl_shared.replica import Replica

_MAX_DELTAS, _MAX_BYTES = 4096, 16 << 20
"""Past either, the oldest keyframe goes, with its deltas. The newest two always stay."""

Approach = Callable[[Replica, float], "Encoded"]
"""Leads any replica towards one version of the learner, within a budget of bytes. Any thread may call it."""


@dataclass(frozen=True)
class Encoded:
    data: bytes
    replica: Replica
    keyframe: Keyframe | None = None
    approach: Approach | None = None


class _Mark(NamedTuple):
    checksum: bytes
    bytes_so_far: int
    """Of all deltas up to this version."""


class History:
    def __init__(self, replica: Replica, seed: bytes, keyframe: Keyframe) -> None:
        self.version = 0
        self.replica = replica
        self.approach: Approach | None = None
        self._seed = seed
        self._keyframes = deque([keyframe])
        self._deltas: dict[int, Delta] = {}
        self._marks = {0: _Mark(replica.checksum, 0)}

    @property
    def oldest(self) -> int:
        """The first version that can still be reached."""
        return self._keyframes[0].version

    def append(self, encoded: Encoded) -> int:
        """Returns the size of the new delta's message."""
        self.version, self.replica, self.approach = self.version + 1, encoded.replica, encoded.approach
        newest = self._deltas[self.version] = Delta(self.version, self.replica.checksum, encoded.data)
        size = len(wire.encode(newest))
        self._marks[self.version] = _Mark(newest.checksum, self._marks[self.version - 1].bytes_so_far + size)
        if encoded.keyframe is not None:
            self._keyframes.append(encoded.keyframe)
        while len(self._keyframes) > 2 and self._too_long():
            for version in range(self._keyframes.popleft().version, self.oldest):
                del self._marks[version], self._deltas[version + 1]
        return size

    def knows(self, holding: Holding) -> bool:
        """Whether deltas can start from this replica. A version number alone does not name one."""
        mark = None if holding.version is None else self._marks.get(holding.version)
        return mark is not None and mark.checksum == holding.checksum

    def keyframe(self, version: int) -> Keyframe | None:
        return next((each for each in self._keyframes if each.version == version), None)

    def after(self, version: int | None, begun: tuple[Keyframe, int] | None = None) -> Delta | Keyframe:
        """The start of the cheapest way from `version` on. `begun` is a keyframe, and the bytes had of it."""

        def cost(keyframe: Keyframe) -> int:
            had = begun[1] if begun and begun[0] is keyframe else 0
            return keyframe.size - had + self._chain_bytes(keyframe.version)

        best = min(self._keyframes, key=cost)
        if version in self._marks and (best.version <= version or self._chain_bytes(version) <= cost(best)):
            return self._deltas[version + 1]
        return best

    def rebuilder(self, version: int) -> Callable[[], Replica]:
        """A function that makes this version's replica. It may take a while, and any thread may call it."""
        newest, specs = self.replica, self.replica.specs
        if version == self.version:
            return lambda: newest
        start = max(
            (each for each in self._keyframes if each.version <= version), key=lambda each: each.version
        )
        chain = [start.data, *(self._deltas[later + 1].data for later in range(start.version, version))]
        return lambda: edits.apply(
            Replica.seeded(specs, self._seed), (edit for data in chain for edit in delta.decode(data, specs))
        )

    def _chain_bytes(self, version: int) -> int:
        return self._marks[self.version].bytes_so_far - self._marks[version].bytes_so_far

    def _too_long(self) -> bool:
        held_bytes = self._chain_bytes(self.oldest) + sum(each.size for each in self._keyframes)
        return len(self._deltas) > _MAX_DELTAS or held_bytes > _MAX_BYTES
