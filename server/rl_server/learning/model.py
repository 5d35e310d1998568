"""The actor that clients run and the critic that stays on the server, as plain torch modules."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from rl_server.learning.moments import Moments
from rl_shared.spaces import Spaces, width

_LOG_STD_RANGE = -7.0, 0.5
_ILLEGAL_LOGIT = -1e9
"""Finite, because entropy and KL turn minus infinity into NaN."""


def layer_sizes(spaces: Spaces, hidden: Sequence[int]) -> list[int]:
    return [width(spaces.observation), *hidden, width(spaces.action)]


def _dense(sizes: Sequence[int], output_gain: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for index, (inputs, outputs) in enumerate(pairwise(sizes), start=2):
        layer = nn.Linear(inputs, outputs)
        nn.init.normal_(layer.weight, std=(output_gain if index == len(sizes) else 1.0) / inputs**0.5)
        nn.init.zeros_(layer.bias)
        layers += [layer, nn.Tanh()]
    return nn.Sequential(*layers[:-1])


class Normaliser(nn.Module):
    """Flattens and standardises observations. Its statistics are weights, and travel with them."""

    mean: Tensor
    log_std: Tensor

    CLIP = 5.0
    SLACK = 0.03
    """A statistic stays put until it is this many standard deviations off: what stays costs no bytes."""

    def __init__(self, shape: Sequence[int], size: int) -> None:
        super().__init__()
        self._dims = len(shape)
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("log_std", torch.zeros(size))

    def flatten(self, observations: Tensor) -> Tensor:
        """[..., *shape] -> [..., size]"""
        return observations.reshape(*observations.shape[: observations.dim() - self._dims], -1)

    def forward(self, observations: Tensor) -> Tensor:
        scaled = (self.flatten(observations) - self.mean) * torch.exp(-self.log_std)
        return scaled.clamp(-self.CLIP, self.CLIP)

    def follow(self, moments: Moments) -> None:
        mean, std = moments.mean.float(), moments.std.float()
        moved = ((mean - self.mean).abs() > self.SLACK * std) | (
            (std.log() - self.log_std).abs() > self.SLACK
        )
        self.mean.copy_(torch.where(moved, mean, self.mean))
        self.log_std.copy_(torch.where(moved, std.log(), self.log_std))


class Head(nn.Module):
    """Features -> logits [..., choices], or means and log standard deviations [..., 2 * width]."""

    def __init__(self, sizes: Sequence[int], *, discrete: bool) -> None:
        super().__init__()
        # A tiny last layer starts the policy near uniform, whatever the observations.
        self.layers = _dense(sizes, output_gain=0.01)
        self.log_std = None if discrete else nn.Parameter(torch.zeros(sizes[-1]))

    @torch.no_grad()
    def keep_in_range(self) -> None:
        """Where a game is indifferent to an action, the entropy bonus would widen it without end."""
        if self.log_std is not None:
            self.log_std.clamp_(*_LOG_STD_RANGE)

    def forward(self, features: Tensor, masks: Tensor | None = None) -> Tensor:
        outputs: Tensor = self.layers(features)
        if self.log_std is not None:
            return torch.cat([outputs, self.log_std.expand_as(outputs)], dim=-1)
        return outputs if masks is None else outputs.masked_fill(~masks, _ILLEGAL_LOGIT)


class Actor(nn.Module):
    """Observations [..., *shape] -> the parameters of the action distribution."""

    def __init__(self, spaces: Spaces, hidden: Sequence[int]) -> None:
        super().__init__()
        self.discrete = isinstance(spaces.action, Discrete)
        self.normaliser = Normaliser(spaces.observation.shape, width(spaces.observation))
        self.head = Head(layer_sizes(spaces, hidden), discrete=self.discrete)

    def forward(self, observations: Tensor, masks: Tensor | None = None) -> Tensor:
        outputs: Tensor = self.head(self.normaliser(observations), masks)
        return outputs

    def distribution(self, outputs: Tensor) -> Distribution:
        if self.discrete:
            return Categorical(logits=outputs, validate_args=False)
        mean, log_std = outputs.chunk(2, dim=-1)
        return Independent(Normal(mean, log_std.exp(), validate_args=False), 1)


class Critic(nn.Module):
    """Features -> values [...], standardised by the returns seen so far, so that any reward scale works."""

    def __init__(self, spaces: Spaces, hidden: Sequence[int]) -> None:
        super().__init__()
        self.layers = _dense([width(spaces.observation), *hidden, 1], output_gain=0.01)
        self.returns = Moments(())

    def forward(self, features: Tensor) -> Tensor:
        values: Tensor = self.layers(features)
        return values.squeeze(-1)

    def in_reward_units(self, values: Tensor) -> Tensor:
        return values.double() * self.returns.std + self.returns.mean

    def standardised(self, returns: Tensor) -> Tensor:
        return ((returns - self.returns.mean) / self.returns.std).float()

    @torch.no_grad()
    def rescale(self, returns: Tensor) -> None:
        """Takes in new returns and adjusts the last layer so that no prediction changes (PopArt)."""
        last = self.layers[-1]
        assert isinstance(last, nn.Linear)
        first, old_std, bias = not self.returns.count, self.returns.std, self.in_reward_units(last.bias)
        self.returns.add(returns)
        # An untrained critic predicts noise at an arbitrary scale, which is not worth keeping.
        if not first:
            last.weight.mul_(old_std / self.returns.std)
            last.bias.copy_(self.standardised(bias))
