"""The recent deltas of a stream, from which any client is brought up to date."""

from rl_shared import delta
from rl_shared.messages import Delta, Holding, Keyframe
from rl_shared.replica import Replica

_KEYFRAME_BYTES_PER_WEIGHT = 2
"""About what a keyframe takes. A longer chain of deltas would never be the cheaper way, so none is kept."""
_MIN_DELTAS = 2


class History:
    def __init__(self, origin: Replica) -> None:
        self.version = 0
        self.replica = origin
        self._origin = origin
        self._deltas: dict[int, Delta] = {}
        self._bytes = 0
        self._checksums = {0: origin.checksum}
        self._keyframe: Keyframe | None = None

    def append(self, data: bytes, replica: Replica) -> Delta:
        self.version, self.replica, self._keyframe = self.version + 1, replica, None
        newest = self._deltas[self.version] = Delta(self.version, replica.checksum, data)
        self._checksums[self.version] = replica.checksum
        self._bytes += len(data)
        while self._bytes > _KEYFRAME_BYTES_PER_WEIGHT * replica.size and len(self._deltas) > _MIN_DELTAS:
            oldest = self._deltas.pop(next(iter(self._deltas)))
            del self._checksums[oldest.version - 1]
            self._bytes -= len(oldest.data)
        return newest

    def knows(self, holding: Holding) -> bool:
        """Whether deltas can start from this replica. A version number alone does not name one."""
        return self._checksums.get(holding.version) == holding.checksum

    def after(self, version: int | None) -> Delta | Keyframe:
        """The next message for a client that is behind: at `version`, or on weights that are not known."""
        if version is not None and version + 1 in self._deltas:
            return self._deltas[version + 1]
        if self._keyframe is None:
            data = delta.encode(delta.between(self._origin, self.replica))
            self._keyframe = Keyframe(self.version, self.replica.checksum, data)
        return self._keyframe
