"""The actor that clients run and the critic that stays on the server, as plain torch modules."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rl_server.config.settings import ModelSettings
from rl_server.training.model.bodies import BuiltIn, Custom, Factory, dense
from rl_server.training.model.distribution import Distribution, DistributionFactory
from rl_server.training.model.memory import LSTM, Attention
from rl_server.training.model.preprocessor import Preprocessed, Preprocessor
from rl_server.training.model.running_mean_std import RunningMeanStd
from rl_shared.errors import Error
from rl_shared.spaces.layout import Spaces

_LOG_STD_RANGE = -7.0, 0.5


class DivergedError(Error):
    """An update left numbers that are not finite."""


class Steps(NamedTuple):
    """Rows of consecutive steps, packed end to end. A model without memory reads only the observations."""

    observations: Tensor
    """[n, width]"""
    present: Tensor | None = None
    """[rows, T] with n trues: where each step lies. None for rows of one step."""
    memory: Tensor | None = None
    """[rows, memory_size]: the state before each row."""


class ActorOutput(NamedTuple):
    outputs: Tensor
    """[n, outputs]: the parameters of the action distribution, before any mask."""
    features: Tensor
    """[n, width]: what the last layer read."""
    recalled: list[Tensor]
    """What the memory gave, [n, size], if there is one."""
    memory: Tensor | None
    """[rows, memory_size]: the state after T steps."""


class Network(nn.Module):
    """All of the actor that is trained."""

    def __init__(
        self, spaces: Spaces, preprocessor: Preprocessor, settings: ModelSettings, factory: Factory | None
    ) -> None:
        super().__init__()
        self.body = (
            BuiltIn(preprocessor, settings.hidden)
            if factory is None
            else Custom(factory, spaces, preprocessor)
        )
        self.memory: LSTM | Attention | None = None
        if settings.memory == "lstm":
            self.memory = LSTM(self.body.width, settings.memory_size)
        elif settings.memory == "attention":
            self.memory = Attention(self.body.width, settings.memory_size, settings.memory_steps)
        self.recalled_width = 0 if self.memory is None else self.memory.size
        self._choices, numbers = spaces.actions.choices, spaces.actions.numbers
        # A tiny last layer starts the policy near uniform, whatever the observations.
        self.last = dense(self.body.width + self.recalled_width, self._choices + numbers, gain=0.01)
        self.log_std = nn.Parameter(torch.zeros(numbers)) if numbers else None

    def forward(self, seen: Preprocessed, steps: Steps) -> ActorOutput:
        features, recalled, memory = self.body(seen), [], None
        if self.memory is not None and steps.present is None:
            row, memory = self.memory(features[:, None], steps.memory)
            recalled = [row[:, 0]]
        elif self.memory is not None:
            rows, memory = self.memory(padded(features, steps.present), steps.memory)
            recalled = [rows[steps.present]]
        # The present skips the memory, so that what needs none is learned as fast as without one.
        features = torch.cat([features, *recalled], dim=1)
        outputs = self.last(features)
        if self.log_std is not None:
            outputs = torch.cat([outputs, self.log_std.expand(len(outputs), -1)], dim=1)
        return ActorOutput(outputs, features, recalled, memory)

    @torch.no_grad()
    def keep_in_range(self) -> None:
        """Where a game is indifferent to an action, the entropy bonus would widen it without end."""
        if self.log_std is not None:
            self.log_std.clamp_(*_LOG_STD_RANGE)


class Actor(nn.Module):
    def __init__(self, spaces: Spaces, settings: ModelSettings, factory: Factory | None = None) -> None:
        super().__init__()
        # "senses" is the preprocessor's name in checkpoints and ONNX graphs, so this attribute cannot change.
        self.senses = Preprocessor(spaces.observations, settings)
        self.network = Network(spaces, self.preprocessor, settings, factory)
        self.distributions = DistributionFactory(spaces.actions)
        self.observation_width = spaces.observations.width
        self.memory_size = 0 if self.network.memory is None else self.network.memory.state_size

    @property
    def preprocessor(self) -> Preprocessor:
        return self.senses

    def forward(self, steps: Steps) -> ActorOutput:
        output: ActorOutput = self.network(self.preprocessor(steps.observations), steps)
        return output

    def distribution(self, outputs: Tensor, masks: Tensor | None) -> Distribution:
        return self.distributions.from_logits(self.distributions.masked(outputs, masks))

    def weights(self) -> dict[str, Tensor]:
        """What travels to clients. Tied tensors come once; integer buffers are constants of the graph."""
        named = dict(self.named_parameters()) | dict(self.named_buffers())
        return {n: named[n] for n in self.state_dict() if n in named and named[n].dtype == torch.float32}

    @torch.no_grad()
    def set_weights(self, weights: dict[str, Tensor]) -> None:
        for name, tensor in self.weights().items():
            tensor.copy_(weights[name])


class Critic(nn.Module):
    """Values [n], standardised by the returns seen so far, so that any reward scale works.

    It has a body of its own, and reads the actor's memory without training it.
    """

    def __init__(self, actor: Actor, settings: ModelSettings) -> None:
        super().__init__()
        self.body = BuiltIn(actor.preprocessor, settings.hidden, extra=actor.network.recalled_width)
        self.last = dense(self.body.width, 1, gain=0.01)
        self.returns = RunningMeanStd(())

    def forward(self, seen: Preprocessed, recalled: list[Tensor]) -> Tensor:
        values: Tensor = self.last(self.body(seen, *(each.detach() for each in recalled)))
        return values.squeeze(-1)

    def in_reward_units(self, values: Tensor) -> Tensor:
        return values.double() * self.returns.std + self.returns.mean

    def standardised(self, returns: Tensor) -> Tensor:
        return ((returns - self.returns.mean) / self.returns.std).float()

    @torch.no_grad()
    def rescale(self, returns: Tensor) -> None:
        """Takes in new returns and adjusts the last layer so that no prediction changes (PopArt)."""
        first, old_std, bias = not self.returns.count, self.returns.std, self.in_reward_units(self.last.bias)
        self.returns.add(returns)
        # An untrained critic predicts noise at an arbitrary scale, which is not worth keeping.
        if not first:
            self.last.weight.mul_(old_std / self.returns.std)
            self.last.bias.copy_(self.standardised(bias))


def padded(packed: Tensor, present: Tensor | None) -> Tensor:
    """[n, ...] -> [rows, T, ...], with zeros where there is no step."""
    if present is None:
        return packed
    return packed.new_zeros(*present.shape, *packed.shape[1:]).index_put((present,), packed)
