"""Lossless coding of image observations.

A frame that repeats in consecutive frame stacks is sent once, and floats that are scaled bytes are sent as
indices into a palette. Both cases are detected in the data and verified bit for bit, so a game does not have
to declare them.
"""

from itertools import product

import numpy as np

from rl_shared.errors import ProtocolError
from rl_shared.packing import Array, PlaneReader
from rl_shared.spaces.layout import Leaf

MIN_IMAGE_ELEMENTS = 256
"""A Box with fewer elements than this is sent as a plain column."""
_MAX_STACK, _SHIFTS = 64, (1, -1, 3, -3, 2, -2, 4, -4)
_SAMPLED_PAIRS = 4
_USUAL_RANGES = (0.0, 1.0), (0.0, 255.0), (-1.0, 1.0), (-0.5, 0.5)


def pack(column: Array, leaf: Leaf) -> list[Array]:
    """Encodes one leaf's column [n, leaf.size] as the arrays that docs/protocol.md lists under "Images"."""
    if not leaf.is_box or leaf.size < MIN_IMAGE_ELEMENTS:
        return [column]
    # Values are compared as bits, because as floats 0.0 equals -0.0 and NaN does not equal itself.
    words = np.ascontiguousarray(column).view(f"u{column.itemsize}").reshape(-1, *leaf.shape)
    last, shift = _detect_stacking(words)
    stacks = _stacks(words, last, shift)
    follows = np.concatenate([[False], _follows(stacks[:-1], stacks[1:], abs(shift))]) & bool(shift)
    pixels = np.concatenate([(s[-abs(shift) :] if f else s) for s, f in zip(stacks, follows, strict=True)])
    palette = _palette(pixels.ravel().view(column.dtype), leaf) if column.dtype.kind == "f" else None
    return [np.array([last, shift, palette is not None], np.int8), follows, *(palette or [pixels])]


def unpack(reader: PlaneReader, count: int, leaf: Leaf) -> Array:
    """Reads the arrays that `pack` made, and returns the column [count, leaf.size]."""
    if not leaf.is_box or leaf.size < MIN_IMAGE_ELEMENTS:
        return reader.take(leaf.dtype, count, leaf.size)
    last, shift, has_palette = reader.take(np.int8, 3).tolist()
    follows, column = reader.take(np.uint8, count) != 0, np.empty((count, *leaf.shape), leaf.dtype)
    stacks = _stacks(column, bool(last), shift)
    depth, new_frames = stacks.shape[1], abs(shift)
    if follows[0] or new_frames >= depth > 1 or (follows.any() and not 0 < new_frames < depth):
        raise ProtocolError(f"the frames of {leaf.name} do not form stacks")
    ends = np.where(follows, new_frames, depth).cumsum()
    shape = int(ends[-1]), *stacks.shape[2:]
    if has_palette:
        frames = reader.take(leaf.dtype, 256)[reader.take(np.uint8, *shape)]
    else:
        frames = reader.take(leaf.dtype, *shape)
    for stack, end in zip(stacks, ends.tolist(), strict=True):
        stack[:] = frames[end - depth : end]
    return column.reshape(count, -1)


def _stacks(column: Array, last: bool, shift: int) -> Array:
    """Returns a view of the observations with their frames on axis 1, oldest first."""
    return (np.moveaxis(column, -1, 1) if last else column)[:, :: -1 if shift < 0 else 1]


def _follows(earlier: Array, later: Array, new_frames: int) -> Array:
    """Returns, for each pair of stacks, whether the later is the earlier advanced by `new_frames` frames."""
    if not new_frames:
        return np.zeros(len(later), bool)
    same: Array = (earlier[:, new_frames:] == later[:, :-new_frames]).all(axis=tuple(range(1, later.ndim)))
    return same


def _detect_stacking(column: Array) -> tuple[bool, int]:
    """Detects frame stacking from a few pairs of consecutive observations.

    Returns whether the frames lie along the last axis, and the shift, which is the number of new frames in
    each step. The shift is negative if the newest frame comes first, and 0 if no stacking was found.
    """
    sampled = np.unique(np.linspace(0, len(column) - 2, _SAMPLED_PAIRS).astype(int))
    earlier, later, best, best_matches = column[sampled], column[sampled + 1], (False, 0), 0
    for shift, last in product(_SHIFTS, (False, True)):
        depth = column.shape[-1 if last else 1]
        if 2 * abs(shift) <= depth <= _MAX_STACK and depth % shift == 0 and best_matches < len(sampled):
            matches = int(
                _follows(_stacks(earlier, last, shift), _stacks(later, last, shift), abs(shift)).sum()
            )
            best, best_matches = ((last, shift), matches) if matches > best_matches else (best, best_matches)
    return best


def _palette(values: Array, leaf: Leaf) -> list[Array] | None:
    """Returns a palette of 256 floats and a uint8 index for each value, or None if that would lose bits.

    It succeeds when the values are scaled bytes, however the scaling was rounded.
    """
    bounds = float(leaf.space.low.flat[0]), float(leaf.space.high.flat[0])
    for low, high in dict.fromkeys((bounds, *_USUAL_RANGES)):
        tried = (_indexed(some, low, high) for some in (values[:: len(values) // 1024 + 1], values))
        if 0 < high - low < 1e30 and next(tried) and (found := next(tried)):
            return found
    return None


def _indexed(values: Array, low: float, high: float) -> list[Array] | None:
    """Tries to build the palette on the assumption that bytes 0 to 255 were scaled to `low` to `high`."""
    with np.errstate(all="ignore"):
        indices = np.rint((values.astype(np.float32) - low) * (255 / (high - low))).astype(np.uint8)
    table, bits = np.zeros(256, values.dtype), f"u{values.itemsize}"
    table[indices] = values
    return [table, indices] if np.array_equal(table[indices].view(bits), values.view(bits)) else None
