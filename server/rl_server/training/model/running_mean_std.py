"""A running mean, standard deviation and range."""

import torch
from torch import Tensor, nn

_MIN_STD = 1e-4


class RunningMeanStd(nn.Module):
    """The statistics of all samples so far, from a mean of 0 and a deviation of 1 before the first.

    It is a torch module so that it is saved, copied and moved with the weights. The training thread owns it.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))
        self.register_buffer("low", torch.full(shape, torch.inf, dtype=torch.float64))
        self.register_buffer("high", torch.full(shape, -torch.inf, dtype=torch.float64))

    @property
    def max_deviation(self) -> Tensor:
        """The largest distance of any sample so far from the current mean."""
        return torch.maximum(self.high - self.mean, self.mean - self.low).clamp(min=0)

    @property
    def std(self) -> Tensor:
        return self.variance.sqrt().clamp(min=_MIN_STD)

    def add(self, samples: Tensor) -> None:
        """Merges `samples` [n, *shape] into the statistics, by Chan's parallel variance algorithm."""
        variance, mean = torch.var_mean(samples.double(), dim=0, correction=0)
        self.count += len(samples)
        share, shift = len(samples) / self.count, mean - self.mean
        self.variance.copy_((1 - share) * (self.variance + share * shift**2) + share * variance)
        self.mean += share * shift
        self.low.copy_(self.low.minimum(samples.amin(0)))
        self.high.copy_(self.high.maximum(samples.amax(0)))
