"""Samples actions from the model's output, in numpy. The learner's torch distribution must agree with it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete
from numpy.random import Generator

from rl_client.acting.invalid import require
from rl_shared.errors import InputError
from rl_shared.packing import Array
from rl_shared.rollouts.fragment import MAX_SAMPLE
from rl_shared.spaces.layout import UNBOUNDED, Leaf, Spaces, assemble

_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Noise(NamedTuple):
    """The random part of a sample. All zeros give the likeliest action."""

    gumbel: Array
    """[..., choices]"""
    normal: Array
    """[..., numbers]"""


class Distribution:
    """The action distribution: an independent categorical for each branch and Gaussian for each number.

    It does not change after construction, so any thread may use it.
    """

    def __init__(self, spaces: Spaces) -> None:
        self._space, self._layout = spaces.action, spaces.actions
        self._grid = self._layout.grid()
        self._is_one_branch = self._layout.branches == 1 and not self._layout.numbers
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
        if not self._is_one_branch:
            sample, log_prob = self.sample(outputs, mask, self._noise(rng, ()))
            return sample, float(log_prob)
        # This is the usual case, and it needs a third as many numpy calls.
        logits = outputs.astype(np.float64)
        if mask is not None:
            logits[~mask] = -np.inf
        index = (logits if rng is None else logits + rng.gumbel(size=len(logits))).argmax()
        return np.array([index], np.float32), logits.item(index) - np.logaddexp.reduce(logits).item()

    def draw_noise(self, rng: Generator, explores: Array) -> Noise:
        """Draws what `choose` would for each of n agents in turn. Only those in `explores` [n] get any."""
        noise, count = self._noise(None, explores.shape), int(np.count_nonzero(explores))
        if not (self._layout.branches and self._layout.numbers):
            noise.gumbel[explores], noise.normal[explores] = self._noise(rng, (count,))
            return noise
        for row in np.flatnonzero(explores):  # The two kinds of draws alternate.
            noise.gumbel[row], noise.normal[row] = self._noise(rng, ())
        return noise

    def sample(self, outputs: Array, masks: Array | None, noise: Noise) -> tuple[Array, Array]:
        """Does what `choose` does, with the noise given. Each argument may have a first axis for agents."""
        layout, agents = self._layout, outputs.shape[:-1]
        samples = np.empty((*agents, layout.branches + layout.numbers), np.float32)
        log_probs: Any = 0.0
        if layout.branches:
            logits = outputs[..., : layout.choices].astype(np.float64)
            if masks is not None:
                logits[~masks] = -np.inf
            samples[..., : layout.branches], log_probs = self._sample_branches(logits, noise.gumbel)
        if layout.numbers:
            mean, log_std = outputs[..., layout.choices : -layout.numbers], outputs[..., -layout.numbers :]
            samples[..., layout.branches :] = mean + np.exp(log_std) * noise.normal
            log_probs = log_probs - (0.5 * noise.normal**2 + log_std + _HALF_LOG_TAU).sum(axis=-1)
        return samples, log_probs

    def _noise(self, rng: Generator | None, agents: tuple[int, ...]) -> Noise:
        choices, numbers = (*agents, self._layout.choices), (*agents, self._layout.numbers)
        return Noise(
            rng.gumbel(size=choices) if rng and choices[-1] else np.zeros(choices),
            rng.standard_normal(numbers, np.float32)
            if rng and numbers[-1]
            else np.zeros(numbers, np.float32),
        )

    def _sample_branches(self, logits: Array, gumbel: Array) -> tuple[Array, Array]:
        """Samples each branch by the Gumbel-max trick. Returns the indices and their log-probability."""
        choices, offsets = self._layout.choices, self._layout.offsets
        noisy = np.full((*logits.shape[:-1], choices + 1), -np.inf)
        np.add(logits, gumbel, out=noisy[..., :choices])
        indices = noisy.take(self._grid, axis=-1).argmax(axis=-1)
        row_starts = np.arange(0, logits.size, choices).reshape(*logits.shape[:-1], 1)
        chosen = logits.take(row_starts + offsets + indices)
        return indices, (chosen - np.logaddexp.reduceat(logits, offsets, axis=-1)).sum(axis=-1)

    def to_action(self, sample: Array) -> Any:
        """Converts a sample [branches + numbers] to a member of the action space."""
        if whole := self._parts.get(()):
            return whole[0].to_action(sample)
        values = {path: part.to_action(sample[span]) for path, (part, span) in self._parts.items()}
        return assemble(self._space, values.__getitem__)

    def to_actions(self, samples: Array) -> list[Any]:
        """Does the same for each of [n, branches + numbers]."""
        columns = [part.to_actions(samples[:, span]) for part, span in self._parts.values()]
        if () in self._parts:
            return columns[0]
        by_path = (dict(zip(self._parts, row, strict=True)) for row in zip(*columns, strict=True))
        return [assemble(self._space, values.__getitem__) for values in by_path]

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

    def to_actions(self, indices: Array) -> list[Any]:
        values = indices.astype(self._start.dtype).reshape(len(indices), *self._leaf.shape) + self._start
        return values.tolist() if self._is_discrete else _rows(values)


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
        """`sample` may have a first axis for agents."""
        space = self._leaf.space
        action = (self._centre + self._radius * sample).reshape(sample.shape[:-1] + space.shape)
        action = action if space.dtype.kind == "f" else action.round()
        return np.asarray(np.minimum(np.maximum(action, space.low), space.high), space.dtype)

    def to_actions(self, samples: Array) -> list[Any]:
        return _rows(self.to_action(samples))

    def to_sample(self, values: Array) -> Array:
        sample: Array = (values - self._centre) / np.where(self._radius, self._radius, np.inf)
        require(np.abs(sample) < MAX_SAMPLE, self._leaf.name, values, "which is too large to learn from")
        return sample


def _rows(values: Array) -> list[Array]:
    """The rows of a space with the shape () are arrays too, and not numpy's scalars."""
    return list(values) if values.ndim > 1 else list(map(np.asarray, values))
