"""From the model's output to an action, in numpy. The learner's torch distributions must agree with these."""

import math
from typing import Any, Protocol

import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy.random import Generator

from rl_shared.packing import Array
from rl_shared.spaces import Spaces, width

_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Distribution(Protocol):
    uninformed: Array
    """The output of a model that knows nothing."""

    def choose(self, outputs: Array, mask: Array | None, rng: Generator | None, /) -> tuple[Any, float]:
        """The sample that the learner sees, and its log-probability; without `rng`, the likeliest."""

    def to_action(self, sample: Any, /) -> Any:
        """The member of the action space that the game gets."""


class Categorical:
    def __init__(self, space: "Discrete[Any]") -> None:
        self._start = int(space.start)
        self.uninformed = np.zeros(width(space), np.float32)

    def choose(self, logits: Array, mask: Array | None, rng: Generator | None) -> tuple[Any, float]:
        if mask is not None:
            logits = np.where(mask, logits, -np.inf)
        # The largest of logits plus Gumbel noise is a sample from their softmax.
        index = (logits if rng is None else logits + rng.gumbel(size=len(logits))).argmax()
        return np.int32(index), float(logits[index] - np.logaddexp.reduce(logits))

    def to_action(self, index: Any) -> int:
        return self._start + int(index)


class Gaussian:
    """Samples live on a scale where the space's bounds are -1 and 1, so every game starts out exploring."""

    def __init__(self, space: Box) -> None:
        self._space = space
        low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
        # Games often write "unbounded" as the dtype's largest value.
        bounded = (np.abs(low) < 1e9) & (np.abs(high) < 1e9)
        low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
        self._centre, self._radius = (high + low) / 2, (high - low) / 2
        self.uninformed = np.zeros(2 * width(space), np.float32)

    def choose(self, outputs: Array, mask: Array | None, rng: Generator | None) -> tuple[Any, float]:
        mean, log_std = outputs.reshape(2, -1)
        noise = np.zeros_like(mean) if rng is None else rng.standard_normal(len(mean), np.float32)
        return mean + np.exp(log_std) * noise, -float((0.5 * noise**2 + log_std + _HALF_LOG_TAU).sum())

    def to_action(self, sample: Array) -> Array:
        space = self._space
        action = (self._centre + self._radius * sample).reshape(space.shape)
        action = action if space.low.dtype.kind == "f" else action.round()
        return np.asarray(np.minimum(np.maximum(action, space.low), space.high), space.dtype)


def distribution_for(spaces: Spaces) -> Distribution:
    return Categorical(spaces.action) if isinstance(spaces.action, Discrete) else Gaussian(spaces.action)
