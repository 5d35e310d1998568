"""Tells outliers from ordinary observations and rewards, by comparing them with those of recent batches.

A running mean and variance never forget, so one glitch of 1e6 would make every real value look like 0 for
good. The classes here remember a little of the last 64 batches, and answer two questions: which values of
this batch to keep out of the running statistics, and whether those statistics are already far too wide.

Both answers allow more while few batches have been seen, since a small sample can miss much of the range.
Replay takes in new steps a few at a time, and each such part counts as its `share` of a batch.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

_BATCHES = 64

_VALUES_PER_BATCH = 8
_TAIL = 0.05
"""The share of a feature's recent values, at each end, that lies outside its usual range."""
_FENCE = 3.0
"""A value is an outlier beyond this many usual ranges from that range: 11 deviations, for a Gaussian."""
_MAX_STD = 2.0
"""A deviation of more than this many usual ranges cannot have come from values like the recent ones."""

_USUAL_SHARE = 0.25
"""Rewards of a size that this share of the recent batches reach are usual, however large they are."""
_MAX_REWARD = 30.0
"""Rewards are clipped to this many usual returns."""
_MAX_RETURN_STD = 10.0
"""A deviation of more than this many usual returns cannot have come from rewards like the recent ones."""


class Fences(NamedTuple):
    """What recent values say about each feature. Every tensor is [features]. The training thread owns it."""

    low: Tensor
    high: Tensor
    """Values below `low` or above `high` are outliers."""
    max_std: Tensor
    """Running statistics with a larger deviation have been spoiled by outliers."""


class RecentObservations(nn.Module):
    """A random sample of the values that each feature has lately changed to. The training thread owns it.

    Sampling changes, and not steps, makes a flag that is set once in 10,000 steps half of its own sample, so
    it is no outlier. It also makes a reading that sticks at a wrong value count only once.
    """

    values: Tensor
    """[capacity, features]: the newest first."""
    count: Tensor
    """[features]: how many of each feature's places are filled."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("values", torch.zeros(_BATCHES * _VALUES_PER_BATCH, features))
        self.register_buffer("count", torch.zeros(features, dtype=torch.int64))

    @staticmethod
    def sample_changes(steps: Tensor) -> Tensor:
        """Draws from consecutive `steps` [n, features] the candidates for `add`. NaN stands for none."""
        return _draw(steps[1:].where(steps[1:] != steps[:-1], torch.nan))

    def add(self, candidates: Iterable[Tensor], share: float = 1.0) -> None:
        """Takes in one batch, given as the result of `sample_changes` for each of its chunks."""
        drawn = _draw(torch.cat(list(candidates)))
        if share < 1:
            drawn = drawn[: int(share * _VALUES_PER_BATCH + torch.rand(()))]
        # Each feature's older values move down by as many places as it has new ones.
        new = (~drawn.isnan()).sum(0)
        place = torch.arange(len(self.values), device=new.device)[:, None]
        source = torch.where(place < new, place, place - new + len(drawn))
        self.values.copy_(torch.cat([drawn, self.values]).gather(0, source))
        self.count.add_(new).clamp_(max=len(self.values))

    def fences(self) -> Fences:
        """Returns Tukey's fences around each feature's usual range. They are infinite if it has none yet."""
        empty = torch.arange(len(self.values), device=self.count.device)[:, None] >= self.count
        trimmed, deepest = (_TAIL * self.count).ceil().long()[None], math.ceil(_TAIL * len(self.values))

        def trimmed_maximum(values: Tensor) -> Tensor:
            largest = values.masked_fill(empty, -torch.inf).topk(deepest + 1, dim=0).values
            return largest.gather(0, trimmed)[0].double()

        low, high = -trimmed_maximum(-self.values), trimmed_maximum(self.values)
        known, fill = high > low, self.count / len(self.values)
        margin = _FENCE * (high - low) / fill.sqrt()
        return Fences(
            (low - margin).where(known, -torch.inf),
            (high + margin).where(known, torch.inf),
            (_MAX_STD * (high - low) / fill).where(known, torch.inf),
        )


def _draw(values: Tensor) -> Tensor:
    """Draws a few of each column's numbers at random, without replacement. NaNs are drawn last."""
    priority = torch.rand_like(values).masked_fill_(values.isnan(), -1)
    return values.gather(0, priority.topk(min(_VALUES_PER_BATCH, len(values)), dim=0).indices)


class RewardLimits(NamedTuple):
    """What recent rewards say about a batch. Immutable, so any thread may read it."""

    max_reward: float
    """A reward of a larger magnitude is an outlier."""
    max_std: float
    """Running statistics of returns with a larger deviation have been spoiled by outliers."""


class RecentRewards(nn.Module):
    """How large a return each recent batch's rewards could add up to. The training thread owns it.

    One step cannot show whether a huge reward is a glitch or a jackpot, but a jackpot comes back. Until it
    has, it is clipped to a size that still makes it by far the best thing in its batch.
    """

    bounds: Tensor
    """[batches]: the newest first, then zeros. A batch without any reward has no entry."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("bounds", torch.zeros(_BATCHES, dtype=torch.float64))
        self._newest_share = 1.0
        """How much of a batch has come since the newest entry began. A restart ends that entry."""
        self._first_usual = math.inf
        """The usual return while there is only one entry."""

    def add(self, rewards: Tensor, terminations: int, gamma: float, share: float = 1.0) -> RewardLimits:
        """Takes in one batch's `rewards` [steps], and returns the limits for that batch."""
        sizes = rewards.double().abs()
        horizon = 1 / (1 - gamma + terminations / len(sizes) + 1e-6)

        def return_bound(sizes: Tensor) -> float:
            return float(sizes.max() + horizon * sizes.mean())

        begins_entry = max(self._newest_share, share) >= 1 or not self.bounds[0]
        self._newest_share += share
        if not sizes.any():
            return RewardLimits(math.inf, math.inf)
        if not self.bounds[0]:
            # With no batch to compare it with, the largest reward is compared with the others.
            self._first_usual = return_bound(sizes.index_fill(0, sizes.argmax(), 0)) or return_bound(sizes)
        if begins_entry:
            self.bounds.copy_(self.bounds.roll(1))
            self.bounds[0], self._newest_share = 0, share
        self.bounds[0].clamp_(min=return_bound(sizes))
        return self.limits()

    def limits(self) -> RewardLimits:
        """Returns the limits as they stand, which stored rewards are held to."""
        count, usual = int(self.bounds.count_nonzero()), self._first_usual
        if count > 1:
            usual = float(self.bounds.topk(max(2, math.ceil(_USUAL_SHARE * count))).values[-1])
        return RewardLimits(_MAX_REWARD * usual, _MAX_RETURN_STD * usual * (_BATCHES / max(count, 1)) ** 2)
