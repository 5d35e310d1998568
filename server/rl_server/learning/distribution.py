"""The action distribution in torch, with the methods that RLlib's losses call. The client's must agree."""

import math
from functools import cached_property

import torch
from torch import Tensor, nn

from rl_shared.layout import ActionLayout

_ILLEGAL_LOGIT = -1e9
"""Finite, because entropy and KL turn minus infinity into NaN."""
_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Family(nn.Module):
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
        return Distribution(self, outputs)


class Distribution:
    """A categorical for each branch and a Gaussian for each number. Every method sums over them all."""

    def __init__(self, family: Family, outputs: Tensor) -> None:
        self._family, self._outputs = family, outputs

    @cached_property
    def _parts(self) -> tuple[Tensor, Tensor, Tensor]:
        """Log-probabilities [..., branches, widest]; means and log deviations [..., numbers]."""
        family = self._family
        logits, mean, log_std = self._outputs.split([family.choices, family.numbers, family.numbers], dim=-1)
        padded = nn.functional.pad(logits, (0, 1), value=_ILLEGAL_LOGIT)
        return padded[..., family.grid].log_softmax(dim=-1), mean, log_std

    def logp(self, samples: Tensor) -> Tensor:
        log_probs, mean, log_std = self._parts
        indices, draws = torch.split(samples, [self._family.branches, self._family.numbers], dim=-1)
        chosen = log_probs.gather(-1, indices.long().unsqueeze(-1)).sum((-2, -1))
        return chosen - (0.5 * ((draws - mean) / log_std.exp()) ** 2 + log_std + _HALF_LOG_TAU).sum(-1)

    def entropy(self) -> Tensor:
        log_probs, _, log_std = self._parts
        return (log_std + 0.5 + _HALF_LOG_TAU).sum(-1) - (log_probs.exp() * log_probs).sum((-2, -1))

    def kl(self, other: "Distribution") -> Tensor:
        (log_p, mean, log_std), (log_q, other_mean, other_log_std) = self._parts, other._parts
        ratio, shift = log_std - other_log_std, (mean - other_mean) / other_log_std.exp()
        gaussian = 0.5 * ((2 * ratio).exp() + shift**2 - 1) - ratio
        return (log_p.exp() * (log_p - log_q)).sum((-2, -1)) + gaussian.sum(-1)

    def coordinates(self) -> Tensor:
        """[..., n] in which, near this distribution, KL is half the squared distance."""
        log_probs, mean, log_std = self._parts
        roots = 2 * (0.5 * log_probs).exp().flatten(-2)
        return torch.cat([roots, mean / log_std.detach().exp(), math.sqrt(2) * log_std], dim=-1)
