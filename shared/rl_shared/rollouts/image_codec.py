"""Lossless coding of image observations: floats go as bytes where they can, and stacked frames go once.

Both savings are found in the data, and checked bit for bit, so a game declares nothing and loses nothing.
"""

from itertools import product

import numpy as np

from rl_shared.errors import ProtocolError
from rl_shared.packing import Array, PlaneReader
from rl_shared.spaces.layout import Leaf

PACKED_FROM = 256
"""Elements. A smaller Box is a plain column."""
_MAX_STACK, _SHIFTS = 64, (1, -1, 3, -3, 2, -2, 4, -4)
_PROBES = 4
_USUAL_RANGES = (0.0, 1.0), (0.0, 255.0), (-1.0, 1.0), (-0.5, 0.5)


def pack(column: Array, leaf: Leaf) -> list[Array]:
    """The arrays that stand for a column [n, leaf.size]."""
    if not leaf.is_box or leaf.size < PACKED_FROM:
        return [column]
    # Compared as bits, since 0.0 equals -0.0 and NaN equals nothing.
    words = np.ascontiguousarray(column).view(f"u{column.itemsize}").reshape(-1, *leaf.shape)
    last, shift = _stacking(words)
    stacks = _stacks(words, last, shift)
    follows = np.concatenate([[False], _follows(stacks[:-1], stacks[1:], abs(shift))]) & bool(shift)
    pixels = np.concatenate([(s[-abs(shift) :] if f else s) for s, f in zip(stacks, follows, strict=True)])
    palette = _palette(pixels.ravel().view(column.dtype), leaf) if column.dtype.kind == "f" else None
    return [np.array([last, shift, palette is not None], np.int8), follows, *(palette or [pixels])]


def unpack(reader: PlaneReader, count: int, leaf: Leaf) -> Array:
    if not leaf.is_box or leaf.size < PACKED_FROM:
        return reader.take(leaf.dtype, count, leaf.size)
    last, shift, has_palette = reader.take(np.int8, 3).tolist()
    follows, column = reader.take(np.uint8, count) != 0, np.empty((count, *leaf.shape), leaf.dtype)
    stacks = _stacks(column, bool(last), shift)
    depth, new = stacks.shape[1], abs(shift)
    if follows[0] or new >= depth > 1 or (follows.any() and not 0 < new < depth):
        raise ProtocolError(f"the frames of {leaf.name} do not form stacks")
    ends = np.where(follows, new, depth).cumsum()
    shape = int(ends[-1]), *stacks.shape[2:]
    if has_palette:
        frames = reader.take(leaf.dtype, 256)[reader.take(np.uint8, *shape)]
    else:
        frames = reader.take(leaf.dtype, *shape)
    for stack, end in zip(stacks, ends.tolist(), strict=True):
        stack[:] = frames[end - depth : end]
    return column.reshape(count, -1)


def _stacks(column: Array, last: bool, shift: int) -> Array:
    """A view with the frames on axis 1, oldest first."""
    return (np.moveaxis(column, -1, 1) if last else column)[:, :: -1 if shift < 0 else 1]


def _follows(earlier: Array, later: Array, new: int) -> Array:
    if not new:
        return np.zeros(len(later), bool)
    same: Array = (earlier[:, new:] == later[:, :-new]).all(axis=tuple(range(1, later.ndim)))
    return same


def _stacking(column: Array) -> tuple[bool, int]:
    """Whether frames lie along the last axis, and how many are new at a step: negative if they come first."""
    probes = np.unique(np.linspace(0, len(column) - 2, _PROBES).astype(int))
    earlier, later, best, most = column[probes], column[probes + 1], (False, 0), 0
    for shift, last in product(_SHIFTS, (False, True)):
        depth = column.shape[-1 if last else 1]
        if 2 * abs(shift) <= depth <= _MAX_STACK and depth % shift == 0 and most < len(probes):
            found = int(
                _follows(_stacks(earlier, last, shift), _stacks(later, last, shift), abs(shift)).sum()
            )
            best, most = ((last, shift), found) if found > most else (best, most)
    return best


def _palette(values: Array, leaf: Leaf) -> list[Array] | None:
    """256 floats and a byte for each value, if the values are scaled bytes, however they were rounded."""
    bounds = float(leaf.space.low.flat[0]), float(leaf.space.high.flat[0])
    for low, high in dict.fromkeys((bounds, *_USUAL_RANGES)):
        tried = (_indexed(some, low, high) for some in (values[:: len(values) // 1024 + 1], values))
        if 0 < high - low < 1e30 and next(tried) and (found := next(tried)):
            return found
    return None


def _indexed(values: Array, low: float, high: float) -> list[Array] | None:
    with np.errstate(all="ignore"):
        indices = np.rint((values.astype(np.float32) - low) * (255 / (high - low))).astype(np.uint8)
    table, bits = np.zeros(256, values.dtype), f"u{values.itemsize}"
    table[indices] = values
    return [table, indices] if np.array_equal(table[indices].view(bits), values.view(bits)) else None
