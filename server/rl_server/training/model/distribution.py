"""The action distribution in torch, with the methods that RLlib's losses call. The client's must agree."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from rl_shared.spaces.layout import ActionLayout

_ILLEGAL_LOGIT = -1e9
"""Finite, because entropy and KL turn minus infinity into NaN."""
_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class DistributionFactory(nn.Module):
    """Makes the distributions of one action space. It stands in for an RLlib distribution class."""

    grid: Tensor

    def __init__(self, layout: ActionLayout) -> None:
        super().__init__()
        self.branches, self.choices, self.numbers = layout.branches, layout.choices, layout.numbers
        self.register_buffer("grid", torch.from_numpy(layout.grid()), persistent=False)

    def masked(self, outputs: Tensor, masks: Tensor | None) -> Tensor:
        """outputs [..., outputs], masks [..., choices]"""
        if masks is None:
            return outputs
        return outputs.masked_fill(nn.functional.pad(~masks, (0, 2 * self.numbers)), _ILLEGAL_LOGIT)

    def from_logits(self, outputs: Tensor) -> "Distribution":
        """Nothing here may insist on a shape: PPO also wraps a column that it never reads."""
        # Working out a part that is empty would cost as much as one that is not.
        if not self.numbers:
            return _Choices(outputs, self.grid)
        if not self.branches:
            return _Numbers(outputs)
        logits, rest = outputs.tensor_split([self.choices], dim=-1)
        return _Both(_Choices(logits, self.grid), _Numbers(rest), self.branches)


class Distribution(Protocol):
    """A categorical for each branch and a Gaussian for each number. Every method sums over them all."""

    def logp(self, samples: Tensor) -> Tensor: ...
    def entropy(self) -> Tensor: ...
    def kl(self, other: Any) -> Tensor: ...
    def coordinates(self) -> Tensor:
        """[..., n] in which, near this distribution, KL is half the squared distance."""


@dataclass
class _Choices:
    logits: Tensor
    grid: Tensor

    @cached_property
    def log_probs(self) -> Tensor:
        """[..., branches, widest]"""
        if self.grid.numel() == self.logits.shape[-1]:
            return torch.unflatten(self.logits, -1, self.grid.shape).log_softmax(dim=-1)
        padded = nn.functional.pad(self.logits, (0, 1), value=_ILLEGAL_LOGIT)
        return padded[..., self.grid].log_softmax(dim=-1)

    def logp(self, samples: Tensor) -> Tensor:
        return self.log_probs.gather(-1, samples.long().unsqueeze(-1)).sum((-2, -1))

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum((-2, -1))

    def kl(self, other: "_Choices") -> Tensor:
        return (self.log_probs.exp() * (self.log_probs - other.log_probs)).sum((-2, -1))

    def coordinates(self) -> Tensor:
        return 2 * (0.5 * self.log_probs).exp().flatten(-2)


class _Numbers:
    def __init__(self, outputs: Tensor) -> None:
        self.mean, self.log_std = outputs.tensor_split(2, dim=-1)

    def logp(self, samples: Tensor) -> Tensor:
        noise = (samples - self.mean) / self.log_std.exp()
        return -(0.5 * noise**2 + self.log_std + _HALF_LOG_TAU).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + _HALF_LOG_TAU)).sum(-1)

    def kl(self, other: "_Numbers") -> Tensor:
        ratio, shift = self.log_std - other.log_std, (self.mean - other.mean) / other.log_std.exp()
        return (0.5 * ((2 * ratio).exp() + shift**2 - 1) - ratio).sum(-1)

    def coordinates(self) -> Tensor:
        return torch.cat([self.mean / self.log_std.detach().exp(), math.sqrt(2) * self.log_std], dim=-1)


class _Both(NamedTuple):
    choices: _Choices
    numbers: _Numbers
    branches: int

    def logp(self, samples: Tensor) -> Tensor:
        indices, draws = samples.tensor_split([self.branches], dim=-1)
        return self.choices.logp(indices) + self.numbers.logp(draws)

    def entropy(self) -> Tensor:
        return self.choices.entropy() + self.numbers.entropy()

    def kl(self, other: "_Both") -> Tensor:
        return self.choices.kl(other.choices) + self.numbers.kl(other.numbers)

    def coordinates(self) -> Tensor:
        return torch.cat([self.choices.coordinates(), self.numbers.coordinates()], dim=-1)
