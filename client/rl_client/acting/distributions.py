"""From the model's output to an action, in numpy. The learner's torch distribution must agree with this."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from numpy.random import Generator

from rl_client.acting.inputs import require
from rl_shared.errors import InputError
from rl_shared.packing import Array
from rl_shared.rollouts.fragment import MAX_SAMPLE
from rl_shared.spaces.layout import Leaf, Spaces, assemble

_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Distribution:
    """A categorical for each branch and a Gaussian for each number, all independent."""

    def __init__(self, spaces: Spaces) -> None:
        self._space, self._layout = spaces.action, spaces.actions
        self._grid = self._layout.grid()
        self.uninformed = np.zeros(self._layout.outputs, np.float32)
        """The output of a model that knows nothing."""
        self._parts: dict[tuple[Any, ...], tuple[_Choices | _Numbers, slice]] = {}
        start = 0
        for leaf in sorted(self._layout.leaves, key=lambda leaf: leaf.is_box):
            self._parts[leaf.path] = (
                (_Numbers if leaf.is_box else _Choices)(leaf),
                slice(start, start + leaf.size),
            )
            start += leaf.size

    def choose(self, outputs: Array, mask: Array | None, rng: Generator | None) -> tuple[Array, float]:
        """The sample that the learner sees, and its log-probability; without `rng`, the likeliest."""
        layout, log_prob = self._layout, 0.0
        sample = np.empty(layout.branches + layout.numbers, np.float32)
        if layout.branches:
            flat = outputs[: layout.choices].astype(np.float64)
            if mask is not None:
                flat[~mask] = -np.inf
            sample[: layout.branches], log_prob = self._draw(flat, rng)
        if layout.numbers:
            mean, log_std = outputs[layout.choices :].reshape(2, -1)
            noise = np.zeros_like(mean) if rng is None else rng.standard_normal(len(mean), np.float32)
            sample[layout.branches :] = mean + np.exp(log_std) * noise
            log_prob -= (0.5 * noise**2 + log_std + _HALF_LOG_TAU).sum()
        return sample, float(log_prob)

    def _draw(self, flat: Array, rng: Generator | None) -> tuple[Any, float]:
        """The largest of logits plus Gumbel noise is a sample from their softmax."""
        noisy = flat if rng is None else flat + rng.gumbel(size=len(flat))
        if self._layout.branches == 1:  # The usual case, in half the calls to numpy.
            index = noisy.argmax()
            return index, flat[index] - np.logaddexp.reduce(flat)
        indices, offsets = np.append(noisy, -np.inf)[self._grid].argmax(axis=1), self._layout.offsets
        return indices, (flat[offsets + indices] - np.logaddexp.reduceat(flat, offsets)).sum()

    def to_action(self, sample: Array) -> Any:
        """The member of the action space that the game gets."""
        values = {path: part.to_action(sample[span]) for path, (part, span) in self._parts.items()}
        return assemble(self._space, values.__getitem__)

    def to_sample(self, leaves: Sequence[Array], mask: Array | None) -> Array:
        """The inverse of `to_action`, from the leaves of an action that was chosen elsewhere."""
        layout = self._layout
        sample = np.empty(layout.branches + layout.numbers, np.float32)
        for leaf, values in zip(layout.leaves, leaves, strict=True):
            part, span = self._parts[leaf.path]
            sample[span] = part.to_sample(values) if isinstance(part, _Numbers) else values
        if mask is not None and not mask[layout.offsets + sample[: layout.branches].astype(int)].all():
            raise InputError("the action is forbidden by the mask")
        return sample


class _Choices:
    def __init__(self, leaf: Leaf) -> None:
        self._leaf = leaf
        self._start = np.asarray(getattr(leaf.space, "start", 0), leaf.space.dtype)
        self._is_discrete = isinstance(leaf.space, Discrete)

    def to_action(self, indices: Array) -> Any:
        if self._is_discrete:
            return int(indices.item()) + int(self._start)
        return np.asarray(indices.astype(self._start.dtype).reshape(self._leaf.shape) + self._start)


class _Numbers:
    """Samples live on a scale where the space's bounds are -1 and 1, so every game starts out exploring."""

    def __init__(self, leaf: Leaf) -> None:
        self._leaf = leaf
        low, high = leaf.space.low.astype(np.float64).ravel(), leaf.space.high.astype(np.float64).ravel()
        # Games often write "unbounded" as the dtype's largest value.
        has_low, has_high = np.abs(low) < 1e9, np.abs(high) < 1e9
        low = np.where(has_low, low, np.where(has_high, high - 2, -1))
        high = np.where(has_high, high, low + 2)
        self._centre, self._radius = (high + low) / 2, (high - low) / 2

    def to_action(self, sample: Array) -> Array:
        space = self._leaf.space
        action = (self._centre + self._radius * sample).reshape(space.shape)
        action = action if space.dtype.kind == "f" else action.round()
        return np.asarray(np.minimum(np.maximum(action, space.low), space.high), space.dtype)

    def to_sample(self, values: Array) -> Array:
        sample: Array = (values - self._centre) / np.where(self._radius, self._radius, np.inf)
        require(np.abs(sample) < MAX_SAMPLE, self._leaf.name, values, "which is too large to learn from")
        return sample
