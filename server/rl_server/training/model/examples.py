"""Draws observations that a game could give, for checking a model before any game has played."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rl_shared.packing import Array
from rl_shared.spaces.layout import UNBOUNDED, Leaf

_MAX_INTEGER = 1 << 24


def example_observations(leaves: Sequence[Leaf], count: int, seed: int = 0) -> Tensor:
    """Returns the model's input [count, width] for `count` members of the observation space.

    A space does not say what its fields mean, so these avoid what most often makes no sense to a model: flags
    that are all alike, and a count at either end of its range, which may both mean "no entities at all".
    """
    rng = np.random.default_rng(seed)
    rows = [[_example(leaf, rng, as_flags=row % 2 == 1) for leaf in leaves] for row in range(count)]
    return torch.from_numpy(np.stack([np.concatenate(row, dtype=np.float32) for row in rows]))


def _example(leaf: Leaf, rng: np.random.Generator, *, as_flags: bool) -> Array:
    """Returns [size]. With `as_flags`, a float Box has only its bounds, since it may hold flags."""
    low, high = _range(leaf, negative=not as_flags)
    if leaf.dtype.kind == "f" and not as_flags:
        return rng.uniform(low, high)
    rows = np.arange(leaf.size).reshape(leaf.shape or (1,))
    is_high = rng.permuted(rows % 2 == rng.integers(2), axis=-1).ravel()
    flags = np.where(is_high, high, low)
    if leaf.dtype.kind == "f":
        return flags
    return np.where(high - low > 1, np.floor(rng.uniform(low + 1, np.maximum(high, low + 1))), flags)


def _range(leaf: Leaf, *, negative: bool) -> tuple[Array, Array]:
    """Returns each element's least and greatest value. A side without a bound gets one near 0."""
    if not leaf.is_box:
        return np.zeros(leaf.size), leaf.counts - 1.0
    low, high = (each.astype(np.float64).ravel() for each in (leaf.space.low, leaf.space.high))
    is_float = leaf.dtype.kind == "f"
    limit = UNBOUNDED if is_float else _MAX_INTEGER
    low = np.where(np.abs(low) < limit, low, np.minimum(high, -2.0 if is_float and negative else 0.0))
    return low, np.where(np.abs(high) < limit, high, np.maximum(low + 2, 2))
