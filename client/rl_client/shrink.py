"""Reduces the resolution and bit depth of images, for games whose frames are too noisy to compress."""

from numbers import Integral
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Space

from rl_client.acting.inputs import finite, shaped, split
from rl_client.acting.invalid import InvalidValues, Mode
from rl_shared.errors import InputError
from rl_shared.packing import Array
from rl_shared.spaces.description import Path
from rl_shared.spaces.images import channels_last
from rl_shared.spaces.layout import Leaf, assemble, leaves, with_parts
from rl_shared.spaces.old_gym import to_gymnasium


class Shrink:
    """Makes the images in an observation smaller and coarser, so that they cost less to upload.

    Pass `shrink.space` to the client as its observation space, and `shrink(observation)` to the episode.
    Detail is lost before the policy acts, so the learner trains on exactly what the policy saw. A shipped
    game must shrink with the same settings as in training. Any thread may use it.
    """

    def __init__(
        self, space: Space[Any], *, downscale: int = 1, bits: int = 8, invalid: Mode = "raise"
    ) -> None:
        """Prepares to shrink every image in the observation space `space`.

        Each block of `downscale` x `downscale` pixels becomes its mean, quantised to `2 ** bits` levels and
        stored as a uint8. Raises `InputError` if the space has no image, or if an image lacks finite bounds
        or would become too small. `invalid` is as for `Client`, and applies to pixels that are not finite.
        """
        if not (isinstance(bits, Integral) and 1 <= bits <= 8):
            raise InputError(f"bits is {bits!r}, but must be a whole number from 1 to 8")
        if not (isinstance(downscale, Integral) and downscale >= 1):
            raise InputError(f"downscale is {downscale!r}, but must be a whole number of 1 or more")
        space, invalid_values = to_gymnasium(space), InvalidValues(invalid)
        self._original: Space[Any] = space
        self._images: dict[Path, _ImageShrinker] = {
            leaf.path: _ImageShrinker(leaf, downscale, bits, invalid_values)
            for leaf in leaves(space, "observation")
            if leaf.is_box and channels_last(leaf) is not None
        }
        if not self._images:
            raise InputError(f"there is no image to shrink in {space!s:.200}")
        self.space: Space[Any] = with_parts(space, {path: each.space for path, each in self._images.items()})
        """The space of the shrunk observations."""

    def __call__(self, observation: object) -> Any:
        """Returns the observation with its images shrunk. Its other parts are unchanged."""
        paths = (leaf.path for leaf in leaves(self._original, "observation"))
        values = dict(zip(paths, split(self._original, observation, "observation"), strict=True))
        values |= {path: image(values[path]) for path, image in self._images.items()}
        return assemble(self._original, values.__getitem__)


class _ImageShrinker:
    """Downscales and quantises one image of an observation."""

    def __init__(self, leaf: Leaf, downscale: int, bits: int, invalid: InvalidValues) -> None:
        self._invalid = invalid
        self._leaf, self._downscale, self._max_level = leaf, downscale, 2**bits - 1
        self._low, self._high = float(leaf.space.low.min()), float(leaf.space.high.max())
        if not 0 < self._high - self._low < 1e9:
            raise InputError(f"{leaf.name} needs finite bounds to be shrunk, but is {leaf.space!s:.200}")
        self._axis = len(leaf.shape) - (3 if channels_last(leaf) else 2)
        shape = list(leaf.shape)
        shape[self._axis : self._axis + 2] = (
            side // downscale for side in shape[self._axis : self._axis + 2]
        )
        self.space = Box(0, self._max_level, tuple(shape), np.uint8)
        if channels_last(Leaf(self.space, (), "")) != channels_last(leaf):
            raise InputError(
                f"downscale {downscale} leaves {leaf.name} as {tuple(shape)}, too small for an image"
            )

    def __call__(self, value: object) -> Array:
        pixels, step = finite(self._leaf, shaped(self._leaf, value), self._invalid), self._downscale
        for axis in (self._axis, self._axis + 1):
            end, before = step * self.space.shape[axis], (slice(None),) * axis
            pixels = sum(
                (pixels[(*before, slice(at, end, step))] for at in range(step)), np.zeros(1, np.float32)
            )
        level = (pixels / step**2 - self._low) * (self._max_level / (self._high - self._low))
        return np.asarray(np.rint(level).clip(0, self._max_level), np.uint8)
