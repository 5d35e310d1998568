"""Decides which parts of an observation are images, which are pictures, and how far to shrink them."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rl_shared.packing import Array
from rl_shared.spaces.layout import Leaf, ObservationLayout, Spaces, can_shrink
from rl_shared.spaces.resizing import ImageSize, resize

PICTURE_RANGES = (0.0, 1.0), (0.0, 255.0), (-1.0, 1.0), (-0.5, 0.5)
"""The bounds that colours are usually scaled to."""
_NAMES_OF_DATA = re.compile(
    r"categor|depth|label|segment|semantic|(?<![a-z])(class(es)?|mask|id|seg|tile)s?(map)?(?![a-z])"
)
_CAMEL_CASE_GAP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_SMALLEST_SIDE = 5
SMALLEST_GREY_SIDE = 16
"""A 2D array with a shorter side than this is more often a table of features than an image."""
_SMALLEST_SCREEN_SIDE = 48


def channels_last(leaf: Leaf, setting: str = "auto") -> bool | None:
    """Returns whether an image's channels are on its last axis, or None if the leaf is not an image.

    `setting` is the value of the server's `model.images`. A 2D image has no channel axis, and gives False.
    """
    shape = leaf.frame_shape
    if (
        setting == "none"
        or not (leaf.is_box or leaf.is_binary)
        or len(shape) not in (2, 3, 4)
        or not leaf.size
    ):
        return None
    if len(shape) == 2:
        return False if min(shape) >= SMALLEST_GREY_SIDE else None
    first, middle, last = shape[-3:]
    if setting != "auto":
        return setting == "channels_last"
    # Two adjacent axes of equal length are the height and width. Otherwise the shorter of the first and last
    # axes holds the channels.
    is_last = first == middle or (middle != last and last <= first)
    return is_last if min(middle, first if is_last else last) >= _SMALLEST_SIDE else None


def is_picture(leaf: Leaf) -> bool:
    """Whether an image holds colours, which may be blended, and not categories or distances.

    Its bounds must be those of colours, and its name must not say otherwise.
    """
    words = _CAMEL_CASE_GAP.sub(" ", " ".join(map(str, leaf.path))).lower()
    if not leaf.is_box or _NAMES_OF_DATA.search(words) or _may_be_table(leaf):
        return False
    bounds = float(leaf.space.low.min()), float(leaf.space.high.max())
    return bounds in PICTURE_RANGES if leaf.dtype.kind == "f" else bounds == (0, 255)


def _may_be_table(leaf: Leaf) -> bool:
    """Whether it is as narrow as a list of units and their features, whose rows must never be mixed."""
    shape = leaf.frame_shape
    return len(shape) == 2 and leaf.dtype != np.uint8 and min(shape) < _SMALLEST_SCREEN_SIDE


def shrink(spaces: Spaces, longest: int, setting: str = "auto") -> Spaces:
    """Shrinks each image that has a side above `longest`. If that is 0, nothing is shrunk.

    Every cell of a board may matter, so one that is no picture stays whole unless it also has more
    cells than a square of that side.
    """
    return spaces.shrunk([*_sizes_within(spaces, longest, setting)] if longest else [])


def _sizes_within(spaces: Spaces, longest: int, setting: str) -> Iterator[ImageSize]:
    for index, leaf in enumerate(spaces.observations.leaves):
        if (
            (is_last := channels_last(leaf, setting)) is None
            or spaces.source_of(leaf)[0]
            or _may_be_table(leaf)
        ):
            continue
        height, width = sides = leaf.shape[-3:-1] if is_last else leaf.shape[-2:]
        scaled = (max(round(side * longest / max(sides)), min(side, SMALLEST_GREY_SIDE)) for side in sides)
        size = ImageSize(index, is_last, next(scaled), next(scaled), is_picture(leaf))
        if max(sides) > longest and (size.averaged or height * width > longest**2) and can_shrink(leaf, size):
            yield size


def converted(record: bytes, old: ObservationLayout, new: ObservationLayout) -> bytes:
    """Converts one observation between two layouts that differ only in the sizes of their images."""
    values, parts = np.frombuffer(record, old.dtype)[0], []
    for name, before, after in zip(old.fields, old.leaves, new.leaves, strict=True):
        parts.append(at_size_of(after, values[name].reshape(before.shape), before.shrunk_to).tobytes())
    return b"".join(parts)


def at_size_of(leaf: Leaf, images: Array, present: ImageSize | None) -> Array:
    """Resizes images for the leaf. `present` is their size now, or None if they have not been shrunk."""
    if leaf.shrunk_to is not None:
        return resize(images, leaf.shrunk_to)
    if present is None:
        return images
    height, width = (leaf.shape[axis] for axis in present.axes)
    return resize(images, replace(present, height=height, width=width))
