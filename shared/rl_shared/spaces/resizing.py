"""Changes the height and width of images. Clients, the server and exported graphs all do it this way.

A new pixel covers a rectangle of old ones. In a picture it becomes their mean, weighted by area. The mean of
two class ids or depths is a value that is nowhere in the scene, so in any other image it becomes the value
farthest from 0. That also keeps an object of one pixel on an empty background.
"""

from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from rl_shared.packing import Array

_SHORT_AXIS = 16
"""numpy broadcasts slowly along a last axis that is shorter than this, such as one of colours."""


@dataclass(frozen=True)
class ImageSize:
    """The size that one image of an observation is brought to. It is immutable, so any thread may read it.

    The field names appear on the wire, in checkpoints and in exports.
    """

    leaf: int
    """The image's index among the observation's leaves."""
    channels_last: bool
    height: int
    width: int
    averaged: bool

    @property
    def axes(self) -> tuple[int, int]:
        """The axes of height and width. They count from the end, so they also hold for a stack of frames."""
        return (-3, -2) if self.channels_last else (-2, -1)

    def applied_to(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return *shape[: self.axes[0]], self.height, self.width, *(shape[-1:] if self.channels_last else ())


class Taps(NamedTuple):
    """The old pixels that each new one covers, along one axis. Any thread may read it."""

    indices: Array
    """[taps, new pixels]. A pixel that covers fewer than `taps` repeats its last index."""
    weights: Array
    """[taps, new pixels]: float32 shares of the new pixel, which are 0 for a repeated index."""


@lru_cache(maxsize=256)
def taps(old: int, new: int) -> Taps:
    # In units of 1 / (old * new) of the side, an old pixel is `new` long and a new pixel is `old` long.
    starts = np.arange(new, dtype=np.int64) * old
    first, last = starts // new, (starts + old - 1) // new
    indices = first + np.arange((last - first).max() + 1)[:, None]
    overlaps = np.minimum((indices + 1) * new, starts + old) - np.maximum(indices * new, starts)
    return Taps(np.minimum(indices, last), (overlaps.clip(min=0) / old).astype(np.float32))


def resize(images: Array, size: ImageSize) -> Array:
    """Returns the images at this size, in their own dtype. They may have any number of leading axes."""
    values, sides = images, zip(size.axes, (size.height, size.width), strict=True)
    with np.errstate(all="ignore"):  # The observation after a termination may hold anything.
        # An axis that grows goes last, so that nothing in between is larger than both input and result.
        for axis, side in sorted(sides, key=lambda each: each[1] > images.shape[each[0]]):
            if values.shape[axis] != side:
                combine = _mean if size.averaged else _farthest_from_zero
                values = combine(values, axis, taps(values.shape[axis], side))
        is_fractional = values.dtype.kind == "f" and images.dtype.kind != "f"
        return np.asarray(np.rint(values) if is_fractional else values, images.dtype)


def _mean(values: Array, axis: int, covered: Taps) -> Array:
    weights = covered.weights.reshape(*covered.weights.shape, *[1] * (-1 - axis))
    if axis == -2 and values.shape[-1] < _SHORT_AXIS:
        weights = weights.repeat(values.shape[-1], -1)
    terms = (values.take(at, axis) * weight for at, weight in zip(covered.indices, weights, strict=True))
    total: Array = reduce(np.ndarray.__iadd__, terms)
    return total


def _farthest_from_zero(values: Array, axis: int, covered: Taps) -> Array:
    parts = [values.take(at, axis) for at in covered.indices]
    highest: Array = reduce(np.maximum, parts)
    if values.dtype.kind in "bu":
        return highest
    lowest = reduce(np.minimum, parts)
    return np.where(highest >= -lowest.astype(np.float64), highest, lowest)
