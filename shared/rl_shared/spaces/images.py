"""Decides from its shape whether a part of an observation is an image, and where its channels are."""

from rl_shared.spaces.layout import Leaf

_SMALLEST_SIDE = 5
_SMALLEST_GREY_SIDE = 16
"""A 2D array with a shorter side than this is more often a table of features than an image."""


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
        return False if min(shape) >= _SMALLEST_GREY_SIDE else None
    first, middle, last = shape[-3:]
    if setting != "auto":
        return setting == "channels_last"
    # Two adjacent axes of equal length are the height and width. Otherwise the shorter of the first and last
    # axes holds the channels.
    is_last = first == middle or (middle != last and last <= first)
    return is_last if min(middle, first if is_last else last) >= _SMALLEST_SIDE else None
