"""The action distribution in torch, with the methods that RLlib's losses call.

The client has its own implementation, in `rl_client.acting.distributions`, and the two must agree.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from rl_shared.spaces.layout import ActionLayout

_ILLEGAL_LOGIT = -1e9
"""The logit of a masked choice. It is finite, because entropy and KL turn minus infinity into NaN."""
_TINY = 1e-30
_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class DistributionFactory(nn.Module):
    """Makes the distributions of one action space, in place of an RLlib distribution class.

    It never changes once it is on its device, so any thread may use it.
    """

    grid: Tensor
    """[branches, widest]: the index of each logit. A narrower branch is padded with the index `choices`."""

    def __init__(self, layout: ActionLayout) -> None:
        super().__init__()
        self.branches, self.choices, self.numbers = layout.branches, layout.choices, layout.numbers
        self.size = self.choices + 2 * self.numbers
        """How many outputs of the actor make one distribution."""
        self.register_buffer("grid", torch.from_numpy(layout.grid()), persistent=False)

    def masked(self, outputs: Tensor, masks: Tensor | None) -> Tensor:
        """Makes the logits in `outputs` [..., outputs] illegal wherever `masks` [..., choices] is false."""
        if masks is None:
            return outputs
        return outputs.masked_fill(nn.functional.pad(~masks, (0, 2 * self.numbers)), _ILLEGAL_LOGIT)

    def from_logits(self, outputs: Tensor) -> "Distribution":
        """Wraps `outputs` [..., outputs]: the logits, then the means, then the log standard deviations.

        This must not check the shape, because RLlib's PPO also wraps a column that it never reads.
        """
        # An empty part is left out, because computing it would take as long as computing a real one.
        if not self.numbers:
            return _MultiCategorical(outputs, self.grid)
        if not self.branches:
            return _DiagonalGaussian(outputs)
        logits, rest = outputs.tensor_split([self.choices], dim=-1)
        return _Hybrid(_MultiCategorical(logits, self.grid), _DiagonalGaussian(rest), self.branches)

    def of_choices(self, logits: Tensor) -> "Distribution":
        """Wraps `logits` [..., choices] as the distribution of the discrete branches alone."""
        return _MultiCategorical(logits, self.grid)


class Distribution(Protocol):
    """A categorical for each discrete branch of the action, and a Gaussian for each continuous number.

    The parts are independent, so `logp`, `entropy` and `kl` sum over them. The thread that makes it owns it.
    """

    def sample(self, count: int) -> Tensor:
        """Draws [n, count, branches + numbers] from distributions of shape [n, 1]."""

    def logp(self, samples: Tensor) -> Tensor: ...
    def entropy(self) -> Tensor: ...
    def kl(self, other: Any) -> Tensor: ...
    def fisher_coordinates(self) -> Tensor:
        """Returns coordinates [..., n] in which the Fisher information is the identity.

        Near this distribution, the KL is half the squared Euclidean distance in these coordinates.
        """


@dataclass
class _MultiCategorical:
    logits: Tensor
    grid: Tensor

    @cached_property
    def log_probs(self) -> Tensor:
        """[..., branches, widest]: the log-probability of each choice, with narrower branches padded."""
        if self.grid.numel() == self.logits.shape[-1]:
            return torch.unflatten(self.logits, -1, self.grid.shape).log_softmax(dim=-1)
        padded = nn.functional.pad(self.logits, (0, 1), value=_ILLEGAL_LOGIT)
        return padded[..., self.grid].log_softmax(dim=-1)

    def sample(self, count: int) -> Tensor:
        """Draws one from each of `count` equal slices of probability, which takes most noise out of a mean.

        Each branch has the slices in its own random order, so the branches stay independent.
        """
        ends = self.log_probs[:, 0].exp().cumsum(-1)
        noise = torch.rand(2, *ends.shape[:2], count, device=ends.device)
        quantiles = (noise[0].argsort(-1) + noise[1]) / count
        # Rounding must not carry a quantile past the last legal choice, or leave one before the first.
        drawn = torch.searchsorted(ends, (quantiles * ends[..., -1:]).clamp(min=_TINY))
        return drawn.transpose(1, 2).float()

    def logp(self, samples: Tensor) -> Tensor:
        log_probs = self.log_probs.expand(*samples.shape, -1)
        return log_probs.gather(-1, samples.long().unsqueeze(-1)).sum((-2, -1))

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum((-2, -1))

    def kl(self, other: "_MultiCategorical") -> Tensor:
        return (self.log_probs.exp() * (self.log_probs - other.log_probs)).sum((-2, -1))

    def fisher_coordinates(self) -> Tensor:
        return 2 * (0.5 * self.log_probs).exp().flatten(-2)


class _DiagonalGaussian:
    def __init__(self, outputs: Tensor) -> None:
        self.mean, self.log_std = outputs.tensor_split(2, dim=-1)

    def sample(self, count: int) -> Tensor:
        """Draws in opposite pairs, which cancels the first-order noise in a mean over the draws."""
        noise = torch.randn_like(self.mean.expand(-1, math.ceil(count / 2), -1))
        return self.mean + self.log_std.exp() * torch.cat([noise, -noise], dim=1)[:, :count]

    def logp(self, samples: Tensor) -> Tensor:
        noise = (samples - self.mean) / self.log_std.exp()
        return -(0.5 * noise**2 + self.log_std + _HALF_LOG_TAU).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + _HALF_LOG_TAU)).sum(-1)

    def kl(self, other: "_DiagonalGaussian") -> Tensor:
        log_ratio, shift = self.log_std - other.log_std, (self.mean - other.mean) / other.log_std.exp()
        return (0.5 * ((2 * log_ratio).exp() + shift**2 - 1) - log_ratio).sum(-1)

    def fisher_coordinates(self) -> Tensor:
        return torch.cat([self.mean / self.log_std.detach().exp(), math.sqrt(2) * self.log_std], dim=-1)


class _Hybrid(NamedTuple):
    choices: _MultiCategorical
    numbers: _DiagonalGaussian
    branches: int

    def sample(self, count: int) -> Tensor:
        """Both numbers of an opposite pair get the same choices, whose effect then cancels between them."""
        choices = self.choices.sample(math.ceil(count / 2)).repeat(1, 2, 1)[:, :count]
        return torch.cat([choices, self.numbers.sample(count)], dim=-1)

    def logp(self, samples: Tensor) -> Tensor:
        indices, draws = samples.tensor_split([self.branches], dim=-1)
        return self.choices.logp(indices) + self.numbers.logp(draws)

    def entropy(self) -> Tensor:
        return self.choices.entropy() + self.numbers.entropy()

    def kl(self, other: "_Hybrid") -> Tensor:
        return self.choices.kl(other.choices) + self.numbers.kl(other.numbers)

    def fisher_coordinates(self) -> Tensor:
        return torch.cat([self.choices.fisher_coordinates(), self.numbers.fisher_coordinates()], dim=-1)
