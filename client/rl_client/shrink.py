"""Smaller, coarser images, for games whose frames are too noisy to compress."""

from numbers import Integral
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space, Tuple

from rl_client.acting.inputs import require, shaped, split
from rl_shared.errors import InputError
from rl_shared.packing import Array
from rl_shared.rollouts.fragment import representable
from rl_shared.spaces.description import children
from rl_shared.spaces.images import channels_last
from rl_shared.spaces.layout import Leaf, Path, assemble, leaves


class Shrink:
    """Declare `shrink.space` to the client, and hand it `shrink(observation)`.

    The loss thus comes before the game acts, and the learner sees just what the actor saw.
    """

    def __init__(self, space: Space[Any], *, downscale: int = 1, bits: int = 8) -> None:
        """Each `downscale` x `downscale` block becomes its mean, as one of `2 ** bits` levels in a uint8."""
        if not (isinstance(bits, Integral) and 1 <= bits <= 8):
            raise InputError(f"bits is {bits!r}, but must be a whole number from 1 to 8")
        if not (isinstance(downscale, Integral) and downscale >= 1):
            raise InputError(f"downscale is {downscale!r}, but must be a whole number of 1 or more")
        self._original: Space[Any] = space
        self._images: dict[Path, _Image] = {
            leaf.path: _Image(leaf, downscale, bits)
            for leaf in leaves(space, "observation")
            if leaf.is_box and channels_last(leaf) is not None
        }
        if not self._images:
            raise InputError(f"there is no image to shrink in {space!s:.200}")
        self.space: Space[Any] = self._replaced(space, ())

    def __call__(self, observation: object) -> Any:
        paths = (leaf.path for leaf in leaves(self._original, "observation"))
        values = dict(zip(paths, split(self._original, observation, "observation"), strict=True))
        values |= {path: image(values[path]) for path, image in self._images.items()}
        return assemble(self._original, values.__getitem__)

    def _replaced(self, space: Space[Any], path: Path) -> Space[Any]:
        parts: dict[Any, Space[Any]] = {
            key: self._replaced(part, (*path, key)) for key, part, _ in children(space, "")
        }
        if isinstance(space, Dict | Tuple):
            return Dict(parts) if isinstance(space, Dict) else Tuple(parts.values())
        return self._images[path].space if path in self._images else space


class _Image:
    def __init__(self, leaf: Leaf, downscale: int, bits: int) -> None:
        self._leaf, self._downscale, self._levels = leaf, downscale, 2**bits - 1
        self._low, self._high = float(leaf.space.low.min()), float(leaf.space.high.max())
        if not 0 < self._high - self._low < 1e9:
            raise InputError(f"{leaf.name} needs finite bounds to be shrunk, but is {leaf.space!s:.200}")
        self._axis = len(leaf.shape) - (3 if channels_last(leaf) else 2)
        shape = list(leaf.shape)
        shape[self._axis : self._axis + 2] = (
            side // downscale for side in shape[self._axis : self._axis + 2]
        )
        self.space = Box(0, self._levels, tuple(shape), np.uint8)
        if channels_last(Leaf(self.space, (), "")) != channels_last(leaf):
            raise InputError(
                f"downscale {downscale} leaves {leaf.name} as {tuple(shape)}, too small for an image"
            )

    def __call__(self, value: object) -> Array:
        pixels, step = shaped(self._leaf, value), self._downscale
        require(representable(pixels), self._leaf.name, pixels, "but must be a finite float32")
        for axis in (self._axis, self._axis + 1):
            end, before = step * self.space.shape[axis], (slice(None),) * axis
            pixels = sum(
                (pixels[(*before, slice(at, end, step))] for at in range(step)), np.zeros(1, np.float32)
            )
        level = (pixels / step**2 - self._low) * (self._levels / (self._high - self._low))
        return np.asarray(np.rint(level).clip(0, self._levels), np.uint8)
