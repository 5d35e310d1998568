"""Shifts pictures by a few pixels during replay, so that the networks cannot learn stored frames by heart.

This is the augmentation of DrQ (Kostrikov et al. 2021).
"""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from rl_server.training.model.preprocessor import Image
from rl_shared.spaces.images import is_picture

_MIN_SIDE = 40
"""In a smaller picture, each pixel may be a place of its own."""
_GROUPS = 16
"""A minibatch gets this many different shifts, which is far faster than one for each step."""


def shift_pictures(observations: Tensor, images: Iterable[Image], pixels: int) -> None:
    """Moves each picture in `observations` [n, width] by up to `pixels` along both axes, in place.

    All frames of a stack move together. The strip that a picture leaves behind keeps its old pixels.
    """
    for image in images:
        _, height, width = image.shape
        if not pixels or min(height, width) < _MIN_SIDE or not is_picture(image.leaf):
            continue
        frames = observations[:, image.start : image.start + image.leaf.size].unflatten(1, image.leaf.shape)
        for group in (frames.movedim(-1, -3) if image.channels_last else frames).chunk(_GROUPS):
            down, right = np.random.randint(-pixels, pixels + 1, size=2)
            moved = group[..., _overlap(height, -down), _overlap(width, -right)].clone()
            group[..., _overlap(height, down), _overlap(width, right)] = moved


def _overlap(side: int, shift: int) -> slice:
    """Returns the part of an axis that a shifted copy of it covers."""
    return slice(max(shift, 0), side + min(shift, 0))
