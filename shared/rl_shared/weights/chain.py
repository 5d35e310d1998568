"""One version's weights as a single string of bytes: the edits of a keyframe and of the deltas after it."""

import struct
from collections.abc import Iterable, Iterator

from rl_shared.errors import ProtocolError
from rl_shared.weights import delta, edits
from rl_shared.weights.replica import Replica

_LENGTH = struct.Struct("<I")
_MAX_PARTS = 4097


def pack(parts: Iterable[bytes]) -> bytes:
    return b"".join(_LENGTH.pack(len(part)) + part for part in parts)


def apply(seeded: Replica, chain: bytes) -> Replica:
    """Returns the replica that the chain leads to. Raises `ProtocolError` if it is malformed."""
    return edits.apply(seeded, (edit for part in _parts(chain) for edit in delta.decode(part, seeded.specs)))


def _parts(chain: bytes) -> Iterator[bytes]:
    end = 0
    for _ in range(_MAX_PARTS):
        start = end + _LENGTH.size
        if start > len(chain) or (end := start + _LENGTH.unpack_from(chain, end)[0]) > len(chain):
            raise ProtocolError("a chain of edits ends within a part")
        yield chain[start:end]
        if end == len(chain):
            return
    raise ProtocolError(f"a chain of edits may have at most {_MAX_PARTS:,} parts")
