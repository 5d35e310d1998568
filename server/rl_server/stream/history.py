"""The recent keyframes and deltas of a stream. They lead any client to any recent version."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rl_shared import delta, edits, wire
from rl_shared.messages import Delta, Holding, Keyframe, Model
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
        self.version = keyframe.version
        self.replica = replica
        self.approach: Approach | None = None
        self._seed = seed
        self._keyframes = deque([keyframe])
        self._deltas: dict[int, Delta] = {}
        self._marks = {keyframe.version: _Mark(keyframe.checksum, 0)}

    @classmethod
    def replayed(cls, model: Model, keyframes: Sequence[Keyframe], deltas: Sequence[Delta]) -> "History":
        """From stored messages, oldest first. Raises unless they lead to the weights that they name."""
        history = cls(Replica.seeded(model.tensors, model.seed), model.seed, keyframes[0])
        by_version = {each.version: each for each in keyframes}
        for each in deltas:
            if each.version == history.version + 1:
                history._add(each, by_version.get(each.version))
            elif each.version != keyframes[0].version:
                raise ValueError(f"delta {history.version + 1} is missing")
        history.replica = history._from_keyframe(history.version)()
        if history.replica.checksum != history._marks[history.version].checksum:
            raise ValueError(f"the weights of version {history.version} do not match their checksum")
        return history

    @property
    def oldest(self) -> int:
        """The first version that can still be reached."""
        return self._keyframes[0].version

    def append(self, encoded: Encoded) -> int:
        """Returns the size of the new delta's message."""
        self.replica, self.approach = encoded.replica, encoded.approach
        return self._add(Delta(self.version + 1, self.replica.checksum, encoded.data), encoded.keyframe)

    def _add(self, newest: Delta, keyframe: Keyframe | None) -> int:
        self.version, self._deltas[newest.version] = newest.version, newest
        size = len(wire.encode(newest))
        self._marks[self.version] = _Mark(newest.checksum, self._marks[self.version - 1].bytes_so_far + size)
        if keyframe is not None:
            self._keyframes.append(keyframe)
        while len(self._keyframes) > 2 and self._too_long():
            for version in range(self._keyframes.popleft().version, self.oldest):
                del self._marks[version], self._deltas[version + 1]
        return size

    def knows(self, holding: Holding) -> bool:
        """Whether deltas can start from this replica. A version number alone does not name one."""
        mark = None if holding.version is None else self._marks.get(holding.version)
        return mark is not None and mark.checksum == holding.checksum

    def contradicts(self, holding: Holding) -> bool:
        """Whether this replica is from a future that the run no longer has, as after a backup is restored."""
        return holding.version is not None and holding.version >= self.oldest and not self.knows(holding)

    def tail(self) -> tuple[Keyframe, list[Delta]]:
        """The newest keyframe, and the deltas from its own on."""
        keyframe = self._keyframes[-1]
        return keyframe, [each for version, each in self._deltas.items() if version >= keyframe.version]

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
        newest = self.replica
        return (lambda: newest) if version == self.version else self._from_keyframe(version)

    def _from_keyframe(self, version: int) -> Callable[[], Replica]:
        specs = self.replica.specs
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
