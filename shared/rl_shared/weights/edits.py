"""The three kinds of edit that change a replica. Edits are immutable, so any thread may read them.

All arithmetic is on 32-bit integers and wraps. That makes it exact on any platform, and avoids BLAS, whose
threads would compete with the game.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rl_shared.weights.replica import Replica, Words


@dataclass(frozen=True, eq=False)
class Dense:
    """Adds `values` [size] to a tensor's words."""

    tensor: int
    values: Words


@dataclass(frozen=True, eq=False)
class LowRank:
    """Adds the sum over k of `multipliers[k] * outer(left[k], right[k])` to some rows and columns of a layer.

    multipliers is [rank], left [rank, len(rows)] and right [rank, len(columns)]. `rows` and `columns` are
    ascending indices. If the layer has a `bias` tensor, the bias counts as one more column.
    """

    tensor: int
    bias: int | None
    multipliers: Words
    rows: NDArray[np.intp]
    left: Words
    columns: NDArray[np.intp]
    right: Words


@dataclass(frozen=True)
class Round:
    """Rounds a tensor's words to multiples of `2 ** shift`, so that a keyframe needs few bits for them."""

    tensor: int
    shift: int


Edit = Dense | LowRank | Round


def apply(replica: Replica, edits: Iterable[Edit]) -> Replica:
    """Returns a new replica with the edits applied in order. It shares unedited tensors with the old one."""
    words = list(replica.words)

    def writable(tensor: int) -> Words:
        if words[tensor] is replica.words[tensor]:
            words[tensor] = words[tensor].copy()
        return words[tensor]

    for edit in edits:
        values = writable(edit.tensor)
        if isinstance(edit, Dense):
            values += edit.values
        elif isinstance(edit, Round):
            values += (1 << edit.shift) >> 1
            values &= -1 << edit.shift
        else:
            matrix, columns = values.reshape(replica.specs[edit.tensor].rows, -1), edit.columns
            change = np.einsum("kr,kc->rc", edit.left * edit.multipliers[:, None], edit.right)
            if edit.bias is not None and matrix.shape[1] in columns[-1:]:
                writable(edit.bias)[edit.rows] += change[:, -1]
                change, columns = change[:, :-1], columns[:-1]
            matrix[np.ix_(edit.rows, columns)] += change
    return Replica(replica.specs, tuple(words))


def between(old: Replica, new: Replica) -> list[Edit]:
    """Returns the dense edits that turn `old` into exactly `new`."""
    pairs = enumerate(zip(old.words, new.words, strict=True))
    changes = ((tensor, after - before) for tensor, (before, after) in pairs if after is not before)
    return [Dense(tensor, change) for tensor, change in changes if change.any()]
