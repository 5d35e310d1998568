"""A running mean, standard deviation and range."""

import torch
from torch import Tensor, nn

_MIN_STD = 1e-4
_INITIAL = {"count": 0.0, "mean": 0.0, "variance": 1.0, "low": torch.inf, "high": -torch.inf}


class RunningMeanStd(nn.Module):
    """Each feature's statistics over its samples so far, from a mean of 0 and a deviation of 1 before any.

    It is a torch module so that it is saved, copied and moved with the weights. The training thread owns it.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        for name, value in _INITIAL.items():
            self.register_buffer(name, torch.full(shape, value, dtype=torch.float64))

    @property
    def max_deviation(self) -> Tensor:
        """The largest distance of any sample so far from the current mean."""
        return torch.maximum(self.high - self.mean, self.mean - self.low).clamp(min=0)

    @property
    def std(self) -> Tensor:
        return self.variance.sqrt().clamp(min=_MIN_STD)

    def add(self, samples: Tensor, skip: Tensor | None = None) -> None:
        """Merges `samples` [n, *shape] into the statistics, by Chan's parallel variance algorithm.

        The values at which `skip` [n, *shape] is true are left out.
        """
        samples = samples.double()
        if skip is None:
            count = torch.full_like(self.count, len(samples))
            variance, mean = torch.var_mean(samples, dim=0, correction=0)
            low, high = samples.amin(0), samples.amax(0)
        else:
            count = (~skip).sum(0)
            mean = samples.masked_fill(skip, 0).sum(0) / count.clamp(min=1)
            variance = (samples - mean).masked_fill_(skip, 0).square_().sum(0) / count.clamp(min=1)
            low = samples.masked_fill(skip, torch.inf).amin(0)
            high = samples.masked_fill(skip, -torch.inf).amax(0)
        self.count += count
        share, shift = count / self.count.clamp(min=1), mean - self.mean
        self.variance.copy_((1 - share) * (self.variance + share * shift**2) + share * variance)
        self.mean += share * shift
        self.low.copy_(self.low.minimum(low))
        self.high.copy_(self.high.maximum(high))

    def reset(self, which: Tensor) -> None:
        """Forgets all samples of the features at which `which` [*shape] is true."""
        for name, value in _INITIAL.items():
            self.get_buffer(name).masked_fill_(which, value)
