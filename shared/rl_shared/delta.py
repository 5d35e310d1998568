"""Edits to a replica, and their bytes.

All arithmetic is on 32-bit integers and wraps. That makes it exact in any order on any platform, and keeps
it out of BLAS, whose threads would compete with the game.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rl_shared.errors import ProtocolError
from rl_shared.packing import PlaneReader, compress, decompress, to_planes
from rl_shared.replica import Replica, TensorSpec, Words

_DENSE, _LOW_RANK = 0, 1
MAX_RANK = 64


@dataclass(frozen=True, eq=False)
class Dense:
    """Adds `values` [size] to a tensor's words."""

    tensor: int
    values: Words


@dataclass(frozen=True, eq=False)
class LowRank:
    """Adds the sum over k of `multipliers[k] * outer(left[k], right[k])` to a layer.

    multipliers is [rank], left [rank, rows] and right [rank, columns]. Where the layer has a `bias` tensor,
    right has one more column, which goes there.
    """

    tensor: int
    bias: int | None
    multipliers: Words
    left: Words
    right: Words


Edit = Dense | LowRank


def apply(replica: Replica, edits: Sequence[Edit]) -> Replica:
    words = list(replica.words)
    for edit in edits:
        if isinstance(edit, Dense):
            words[edit.tensor] = words[edit.tensor] + edit.values
            continue
        change = np.einsum("kr,kc->rc", edit.left * edit.multipliers[:, None], edit.right)
        if edit.bias is not None:
            words[edit.bias] = words[edit.bias] + change[:, -1]
            change = change[:, :-1]
        words[edit.tensor] = words[edit.tensor] + change.ravel()
    return Replica(replica.specs, tuple(words))


def undo(replica: Replica, edits: Sequence[Edit]) -> Replica:
    """The replica that `edits` were applied to. Wrapping arithmetic loses nothing, so this is exact."""
    opposites: list[Edit] = [
        replace(e, values=-e.values) if isinstance(e, Dense) else replace(e, multipliers=-e.multipliers)
        for e in edits
    ]
    return apply(replica, opposites)


def between(old: Replica, new: Replica) -> list[Edit]:
    """The dense edits that turn `old` into exactly `new`."""
    changes = (after - before for before, after in zip(old.words, new.words, strict=True))
    return [Dense(tensor, change) for tensor, change in enumerate(changes) if change.any()]


def encode(edits: Sequence[Edit]) -> bytes:
    pieces = [np.array([], np.int32)]
    for edit in edits:
        if isinstance(edit, Dense):
            pieces += [np.array([_DENSE, edit.tensor], np.int32), edit.values]
        else:
            header = [_LOW_RANK, edit.tensor, -1 if edit.bias is None else edit.bias, len(edit.multipliers)]
            pieces += [np.array(header, np.int32), edit.multipliers, edit.left.ravel(), edit.right.ravel()]
    numbers = np.concatenate(pieces)
    # Zigzag: small numbers of either sign leave the three high planes at zero.
    return compress(to_planes([(numbers << 1) ^ (numbers >> 31)]))


def decode(data: bytes, specs: Sequence[TensorSpec]) -> list[Edit]:
    planes = decompress(data, max_bytes=sum(16 * spec.size + 4096 for spec in specs))
    reader = PlaneReader(planes)
    zigzag = reader.take(np.uint32, len(planes) // 4)
    reader.finish()
    numbers = _Numbers(((zigzag >> 1) ^ -(zigzag & 1)).view(np.int32))
    edits: list[Edit] = []
    while numbers.rest.size:
        if len(edits) == 2 * len(specs):
            raise ProtocolError("a delta may have at most two edits for each tensor of the model")
        edits.append(_read_edit(numbers, specs))
    return edits


@dataclass
class _Numbers:
    rest: Words

    def take(self, count: int) -> Words:
        if count > self.rest.size:
            raise ProtocolError("the delta ends in the middle of an edit")
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken

    def one(self, name: str, low: int, high: int) -> int:
        value = int(self.take(1)[0])
        if not low <= value <= high:
            raise ProtocolError(f"an edit's {name} is {value}, outside {low} to {high}")
        return value


def _read_edit(numbers: _Numbers, specs: Sequence[TensorSpec]) -> Edit:
    kind = numbers.one("kind", _DENSE, _LOW_RANK)
    tensor = numbers.one("tensor", 0, len(specs) - 1)
    spec = specs[tensor]
    if kind == _DENSE:
        return Dense(tensor, numbers.take(spec.size))
    bias = numbers.one("bias", -1, len(specs) - 1)
    rank = numbers.one("rank", 1, MAX_RANK)
    rows = spec.rows
    if not spec.size or (bias >= 0 and specs[bias].shape != (rows,)):
        raise ProtocolError("a low-rank edit needs a matrix, and a bias with one element for each row")
    columns = spec.size // rows + (bias >= 0)
    return LowRank(
        tensor,
        bias if bias >= 0 else None,
        multipliers=numbers.take(rank),
        left=numbers.take(rank * rows).reshape(rank, rows),
        right=numbers.take(rank * columns).reshape(rank, columns),
    )
