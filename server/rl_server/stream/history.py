"""The recent deltas of a stream. They bring any client up to date, and lead back to any recent version."""

from collections.abc import Callable

from rl_shared import delta
from rl_shared.messages import Delta, Holding, Keyframe
from rl_shared.replica import Replica

_KEYFRAME_BYTES_PER_WEIGHT = 2
"""About what a keyframe takes. Past that, a chain of deltas is the dearer way to catch up."""
_MIN_DELTAS, _MAX_DELTAS = 2, 4096
_MIN_BYTES = 16 << 20


class History:
    def __init__(self, origin: Replica) -> None:
        self.version = 0
        self.oldest = 0
        """The first version that can still be reached."""
        self.replica = origin
        self._origin = origin
        self._deltas: dict[int, Delta] = {}
        self._bytes_up_to = {0: 0}
        self._checksums = {0: origin.checksum}
        self._keyframe: Keyframe | None = None
        self._keyframe_bytes = _KEYFRAME_BYTES_PER_WEIGHT * origin.size

    def append(self, data: bytes, replica: Replica) -> Delta:
        self.version, self.replica, self._keyframe = self.version + 1, replica, None
        newest = self._deltas[self.version] = Delta(self.version, replica.checksum, data)
        self._checksums[self.version] = replica.checksum
        self._bytes_up_to[self.version] = self._bytes_up_to[self.version - 1] + len(data)
        room = max(self._keyframe_bytes, _MIN_BYTES)
        while len(self._deltas) > _MAX_DELTAS or not self._within(self.oldest, room):
            del self._checksums[self.oldest], self._bytes_up_to[self.oldest], self._deltas[self.oldest + 1]
            self.oldest += 1
        return newest

    def knows(self, holding: Holding) -> bool:
        """Whether deltas can start from this replica. A version number alone does not name one."""
        return self._checksums.get(holding.version) == holding.checksum

    def after(self, version: int | None) -> Delta | Keyframe:
        """The next message for a client that is behind: at `version`, or on weights that are not known."""
        if version is not None and version >= self.oldest and self._within(version, self._keyframe_bytes):
            return self._deltas[version + 1]
        if self._keyframe is None:
            data = delta.encode(delta.between(self._origin, self.replica))
            self._keyframe = Keyframe(self.version, self.replica.checksum, data)
        return self._keyframe

    def rewinder(self, version: int) -> Callable[[], Replica]:
        """A function that makes this version's replica. It may take a while, and any thread may call it."""
        newest, since = self.replica, [self._deltas[later] for later in range(version + 1, self.version + 1)]

        def rewind() -> Replica:
            replica = newest
            for each in since:  # Sums can be undone in any order.
                replica = delta.undo(replica, delta.decode(each.data, replica.specs))
            return replica

        return rewind

    def _within(self, version: int, most_bytes: int) -> bool:
        chain_bytes = self._bytes_up_to[self.version] - self._bytes_up_to[version]
        return chain_bytes <= most_bytes or self.version - version <= _MIN_DELTAS
