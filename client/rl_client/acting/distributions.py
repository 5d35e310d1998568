"""Samples actions from the model's output, in numpy. The learner's torch distribution must agree with it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from numpy.random import Generator

from rl_client.acting.invalid import require
from rl_shared.errors import InputError
from rl_shared.packing import Array
from rl_shared.rollouts.fragment import MAX_SAMPLE
from rl_shared.spaces.layout import UNBOUNDED, Leaf, Spaces, assemble

_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Distribution:
    """The action distribution: an independent categorical for each branch and Gaussian for each number.

    It does not change after construction, so any thread may use it.
    """

    def __init__(self, spaces: Spaces) -> None:
        self._space, self._layout = spaces.action, spaces.actions
        self._grid = self._layout.grid()
        self.default_outputs = np.zeros(self._layout.outputs, np.float32)
        """[outputs]: the parameters to use without a policy. They give uniform choices and unit Gaussians."""
        self._parts: dict[tuple[Any, ...], tuple[_DiscreteLeaf | _BoxLeaf, slice]] = {}
        start = 0
        for leaf in sorted(self._layout.leaves, key=lambda leaf: leaf.is_box):
            self._parts[leaf.path] = (
                (_BoxLeaf if leaf.is_box else _DiscreteLeaf)(leaf),
                slice(start, start + leaf.size),
            )
            start += leaf.size

    def choose(self, outputs: Array, mask: Array | None, rng: Generator | None) -> tuple[Array, float]:
        """Returns a sample [branches + numbers] and its log-probability.

        `outputs` is [choices + 2 * numbers] and `mask` is [choices]. If `rng` is None, the sample is the
        likeliest one.
        """
        layout, log_prob = self._layout, 0.0
        sample = np.empty(layout.branches + layout.numbers, np.float32)
        if layout.branches:
            logits = outputs[: layout.choices].astype(np.float64)
            if mask is not None:
                logits[~mask] = -np.inf
            sample[: layout.branches], log_prob = self._sample_branches(logits, rng)
        if layout.numbers:
            mean, log_std = outputs[layout.choices :].reshape(2, -1)
            noise = np.zeros_like(mean) if rng is None else rng.standard_normal(len(mean), np.float32)
            sample[layout.branches :] = mean + np.exp(log_std) * noise
            log_prob -= (0.5 * noise**2 + log_std + _HALF_LOG_TAU).sum()
        return sample, float(log_prob)

    def _sample_branches(self, logits: Array, rng: Generator | None) -> tuple[Any, float]:
        """Samples each branch by the Gumbel-max trick. Returns the indices and their log-probability."""
        noisy = logits if rng is None else logits + rng.gumbel(size=len(logits))
        if self._layout.branches == 1:  # This is the usual case, and it needs half as many numpy calls.
            index = noisy.argmax()
            return index, logits[index] - np.logaddexp.reduce(logits)
        indices, offsets = np.append(noisy, -np.inf)[self._grid].argmax(axis=1), self._layout.offsets
        return indices, (logits[offsets + indices] - np.logaddexp.reduceat(logits, offsets)).sum()

    def to_action(self, sample: Array) -> Any:
        """Converts a sample [branches + numbers] to a member of the action space."""
        values = {path: part.to_action(sample[span]) for path, (part, span) in self._parts.items()}
        return assemble(self._space, values.__getitem__)

    def to_sample(self, leaves: Sequence[Array], allowed: Array | None) -> Array:
        """Converts the leaves of a demonstrated action to a sample. This is the inverse of `to_action`.

        A branch of which `allowed` [choices] allows nothing is idle, and gets its first choice.
        """
        layout = self._layout
        sample = np.empty(layout.branches + layout.numbers, np.float32)
        for leaf, values in zip(layout.leaves, leaves, strict=True):
            part, span = self._parts[leaf.path]
            sample[span] = part.to_sample(values) if isinstance(part, _BoxLeaf) else values
        if allowed is not None:
            indices, is_idle = sample[: layout.branches], ~np.logical_or.reduceat(allowed, layout.offsets)
            if not (allowed[layout.offsets + indices.astype(int)] | is_idle).all():
                raise InputError("the action is forbidden by the mask")
            indices[is_idle] = 0
        return sample


class _DiscreteLeaf:
    """Converts indices to the values of a Discrete, MultiDiscrete or MultiBinary."""

    def __init__(self, leaf: Leaf) -> None:
        self._leaf = leaf
        self._start = np.asarray(getattr(leaf.space, "start", 0), leaf.space.dtype)
        self._is_discrete = isinstance(leaf.space, Discrete)

    def to_action(self, indices: Array) -> Any:
        if self._is_discrete:
            return int(indices.item()) + int(self._start)
        return np.asarray(indices.astype(self._start.dtype).reshape(self._leaf.shape) + self._start)


class _BoxLeaf:
    """Converts between samples and the values of a Box.

    Samples of -1 and 1 map to the Box's bounds, so a new policy explores the whole range whatever its scale.
    """

    def __init__(self, leaf: Leaf) -> None:
        self._leaf = leaf
        low, high = leaf.space.low.astype(np.float64).ravel(), leaf.space.high.astype(np.float64).ravel()
        has_low, has_high = np.abs(low) < UNBOUNDED, np.abs(high) < UNBOUNDED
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
