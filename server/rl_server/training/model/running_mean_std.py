"""A running mean, standard deviation and range."""

import torch
from torch import Tensor, nn

_MIN_STD = 1e-4


class RunningMeanStd(nn.Module):
    """Starts at mean 0 and deviation 1. A module, so that its state goes wherever the weights go."""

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
    def reach(self) -> Tensor:
        """How far from the mean a sample has been."""
        return torch.maximum(self.high - self.mean, self.mean - self.low).clamp(min=0)

    @property
    def std(self) -> Tensor:
        return self.variance.sqrt().clamp(min=_MIN_STD)

    def add(self, samples: Tensor) -> None:
        """samples: [n, *shape]"""
        variance, mean = torch.var_mean(samples.double(), dim=0, correction=0)
        self.count += len(samples)
        share, shift = len(samples) / self.count, mean - self.mean
        self.variance.copy_((1 - share) * (self.variance + share * shift**2) + share * variance)
        self.mean += share * shift
        self.low.copy_(self.low.minimum(samples.amin(0)))
        self.high.copy_(self.high.maximum(samples.amax(0)))
