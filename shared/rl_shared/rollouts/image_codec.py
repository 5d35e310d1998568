"""Lossless coding of image observations.

A frame that repeats in consecutive frame stacks is sent once, and floats that are scaled bytes are sent as
indices into a palette. Both cases are detected in the data and verified bit for bit, so a game does not have
to declare them.
"""

import math

import numpy as np

from rl_shared.packing import Array, PlaneReader
from rl_shared.rollouts import frame_stacks
from rl_shared.spaces.images import PICTURE_RANGES
from rl_shared.spaces.layout import MIN_IMAGE_ELEMENTS, Leaf


def pack(column: Array, leaf: Leaf) -> list[Array]:
    """Encodes one leaf's column [n, leaf.size] as the arrays that docs/protocol.md lists under "Images"."""
    if not leaf.is_box or leaf.size < MIN_IMAGE_ELEMENTS:
        return [column]
    # Values are compared as bits, because as floats 0.0 equals -0.0 and NaN does not equal itself.
    words = np.ascontiguousarray(column).view(f"u{column.itemsize}").reshape(-1, *leaf.shape)
    stacking, pixels = frame_stacks.unstack(words, may_be_last=True)
    palette = _palette(pixels.ravel().view(column.dtype), leaf) if column.dtype.kind == "f" else None
    form = np.array([stacking.last, stacking.shift, palette is not None], np.int8)
    return [form, stacking.follows, *(palette or [pixels])]


def unpack(reader: PlaneReader, count: int, leaf: Leaf, shape: tuple[int, ...] | None = None) -> Array:
    """Reads the arrays that `pack` made, and returns the column [count, elements].

    `shape` is that of one observation as it was packed, if it is not the leaf's.
    """
    shape = shape or leaf.shape
    if not leaf.is_box or math.prod(shape) < MIN_IMAGE_ELEMENTS:
        return reader.take(leaf.dtype, count, math.prod(shape))
    last, shift, has_palette = reader.take(np.int8, 3).tolist()

    def read(frames_shape: tuple[int, ...]) -> Array:
        if not has_palette:
            return reader.take(leaf.dtype, *frames_shape)
        looked_up: Array = reader.take(leaf.dtype, 256)[reader.take(np.uint8, *frames_shape)]
        return looked_up

    stacking = frame_stacks.Stacking(bool(last), shift, reader.take(np.uint8, count) != 0)
    return frame_stacks.restack(stacking, shape, leaf.dtype, read).reshape(count, -1)


def _palette(values: Array, leaf: Leaf) -> list[Array] | None:
    """Returns a palette of 256 floats and a uint8 index for each value, or None if that would lose bits.

    It succeeds when the values are scaled bytes, however the scaling was rounded.
    """
    bounds = float(leaf.space.low.flat[0]), float(leaf.space.high.flat[0])
    for low, high in dict.fromkeys((bounds, *PICTURE_RANGES)):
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
