"""The actor that clients run and the critic that stays on the server, as plain torch modules."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rl_server.config.critic_only import actor_space, critic_only_fields
from rl_server.config.settings import ModelSettings
from rl_server.training.model.bodies import BuiltIn, ModelError, bounded_built_in, dense
from rl_server.training.model.custom import CustomActor, CustomCritic, Factory, make_modules
from rl_server.training.model.distribution import Distribution, DistributionFactory
from rl_server.training.model.examples import example_observations
from rl_server.training.model.memory import LSTM, Attention
from rl_server.training.model.preprocessor import Preprocessed, Preprocessor
from rl_server.training.model.running_mean_std import RunningMeanStd
from rl_shared.errors import Error
from rl_shared.spaces.layout import Spaces

_LOG_STD_RANGE = -7.0, 0.5


class DivergedError(Error):
    """An update produced numbers that are not finite."""


class Steps(NamedTuple):
    """The actor's input: rows of up to T consecutive steps, n steps in all. Any thread may read it.

    A model without memory reads only the observations.
    """

    observations: Tensor
    """[n, width]: the steps of all rows, concatenated without padding."""
    present: Tensor | None = None
    """[rows, T]: the padding mask, true at each of the n steps. None means that every row has one step."""
    memory: Tensor | None = None
    """[rows, memory_size]: the memory's state before each row."""


class ActorOutput(NamedTuple):
    """The result of the actor's forward pass on `Steps`. Any thread may read it."""

    outputs: Tensor
    """[n, outputs]: the parameters of the action distribution, before any mask."""
    features: Tensor
    """[n, width]: the input of the last layer."""
    memory_outputs: list[Tensor]
    """The memory's output [n, size] as a list of one tensor, or an empty list for a model without memory."""
    memory: Tensor | None
    """[rows, memory_size]: the memory's state after T steps."""


class Network(nn.Module):
    """The trainable part of an actor: body, optional memory and last layer. The actor's thread owns it.

    The last layer gives the logits and means that the body does not give itself.
    """

    order: Tensor
    """Sorts the last layer's outputs and the body's logits, side by side, into the distribution's order."""

    def __init__(self, spaces: Spaces, body: BuiltIn | CustomActor, settings: ModelSettings) -> None:
        super().__init__()
        self.body = body
        from_body = body.logit_columns if isinstance(body, CustomActor) else []
        numbers, self.body_gives_logits = spaces.actions.numbers, bool(from_body)
        from_last = sorted({*range(spaces.actions.choices + numbers)} - {*from_body})
        if from_last and not body.width:
            raise ModelError(
                "the custom model gives logits for only part of the action, so it needs 'features' too"
            )
        if not from_last and settings.memory != "none":
            raise ModelError(
                "the custom model gives all logits itself, so model.memory could not affect them"
            )

        self.memory: LSTM | Attention | None = None
        if settings.memory == "lstm":
            self.memory = LSTM(body.width, settings.memory_size)
        elif settings.memory == "attention":
            self.memory = Attention(body.width, settings.memory_size, settings.memory_steps)
        self.memory_output_width = 0 if self.memory is None else self.memory.size
        # A tiny last layer starts the policy near uniform, whatever the observations.
        self.last = (
            dense(body.width + self.memory_output_width, len(from_last), gain=0.01) if from_last else None
        )
        self.log_std = nn.Parameter(torch.zeros(numbers)) if numbers else None
        self.register_buffer("order", torch.from_numpy(np.argsort(from_last + from_body)), persistent=False)

    def forward(self, inputs: Preprocessed, steps: Steps) -> ActorOutput:
        (features, logits), memory_outputs, memory = self.body(inputs), [], None
        if self.memory is not None and steps.present is None:
            row, memory = self.memory(features[:, None], steps.memory)
            memory_outputs = [row[:, 0]]
        elif self.memory is not None:
            rows, memory = self.memory(padded(features, steps.present), steps.memory)
            memory_outputs = [rows[steps.present]]
        # A skip connection bypasses the memory, so behaviour that needs no memory is learned just as fast.
        features = torch.cat([features, *memory_outputs], dim=1)
        parts = [] if self.last is None else [self.last(features)]
        outputs = parts[0] if logits is None else torch.cat([*parts, logits], 1).index_select(1, self.order)
        if self.log_std is not None:
            outputs = torch.cat([outputs, self.log_std.expand(outputs.shape[0], -1)], dim=1)
        return ActorOutput(outputs, features, memory_outputs, memory)

    @torch.no_grad()
    def clamp_log_std(self, minimum: Tensor | None = None) -> None:
        """Clamps `log_std`, which the entropy bonus would raise without limit if an action has no effect."""
        if self.log_std is not None:
            self.log_std.clamp_(*_LOG_STD_RANGE)
            if minimum is not None:
                self.log_std.clamp_(min=minimum)


class Actor(nn.Module):
    """The policy that clients run: a preprocessor, a network and an action distribution.

    The training thread owns the learner's actor. Each of the encoder's coders has a copy of its own.
    """

    def __init__(self, spaces: Spaces, settings: ModelSettings, module: nn.Module | None = None) -> None:
        """`module` is the user's own body, if there is one."""
        super().__init__()
        hidden, self.observations = critic_only_fields(spaces, settings), spaces.observations
        # "senses" is the preprocessor's name in checkpoints and ONNX graphs, so this attribute cannot change.
        self.senses = Preprocessor(
            (x for x in self.observations.starts() if x[0].path not in hidden), settings
        )
        if module is None:
            body: BuiltIn | CustomActor = bounded_built_in(self.senses.layout, settings)
        else:
            examples = self.senses(example_observations(self.observations.leaves, 2))
            body = CustomActor(module, actor_space(spaces, settings), self.senses.layout, spaces, examples)
        self.network = Network(spaces, body, settings)
        self.distributions = DistributionFactory(spaces.actions)
        self.memory_size = 0 if self.network.memory is None else self.network.memory.state_size

    @property
    def preprocessor(self) -> Preprocessor:
        return self.senses

    @property
    def device(self) -> torch.device:
        return self.network.order.device

    def example_inputs(self, count: int) -> Preprocessed:
        """Returns observations that the game could give, preprocessed and on the actor's device."""
        inputs: Preprocessed = self.senses(
            example_observations(self.observations.leaves, count).to(self.device)
        )
        return inputs

    def forward(self, steps: Steps) -> ActorOutput:
        output: ActorOutput = self.network(self.preprocessor(steps.observations), steps)
        return output

    def distribution(self, outputs: Tensor, masks: Tensor | None) -> Distribution:
        """Returns the action distribution for `outputs` [..., outputs] and `masks` [..., choices]."""
        return self.distributions.from_logits(self.distributions.masked(outputs, masks))

    def weights(self) -> dict[str, Tensor]:
        """Returns the float32 parameters and persistent buffers, which are the tensors that clients receive.

        A tied tensor appears once. Integer buffers are left out, because they are constants of the graph.
        """
        named = dict(self.named_parameters()) | dict(self.named_buffers())
        return {n: named[n] for n in self.state_dict() if n in named and named[n].dtype == torch.float32}

    @torch.no_grad()
    def set_weights(self, weights: dict[str, Tensor]) -> None:
        for name, tensor in self.weights().items():
            tensor.copy_(weights[name])


class Critic(nn.Module):
    """The value function, which stays on the server. The training thread owns it.

    Its values are standardised by the returns seen so far, so that any reward scale works. It sees the fields
    that the actor sees and those of `model.critic_only`, and reads the output of the actor's memory without
    training that memory.
    """

    def __init__(
        self, spaces: Spaces, actor: Actor, settings: ModelSettings, module: nn.Module | None = None
    ) -> None:
        """`module` is the user's own body, if there is one. It may share layers with the actor's."""
        super().__init__()
        hidden, remembered = critic_only_fields(spaces, settings), actor.network.memory_output_width
        self.preprocessor = Preprocessor(
            (x for x in actor.observations.starts() if x[0].path in hidden), settings
        )
        """It has only the fields that the actor does not see."""
        self._has_own_fields = bool(hidden)
        layout = actor.preprocessor.layout.joined(self.preprocessor.layout)
        self.body: BuiltIn | CustomCritic
        if module is None:
            self.body = bounded_built_in(layout, settings, extra=remembered)
            self.last = dense(self.body.width, 1, gain=0.01)
        else:
            self.body = CustomCritic(
                module, spaces.observation, layout, self.own_inputs(actor.example_inputs(2))
            )
            self.last = dense(self.body.width + remembered, 1, gain=0.01)
            if self.body.width == 1:  # The module gives values, which the last layer only has to rescale.
                nn.init.ones_(self.last.weight[:, 0])
        self.returns = RunningMeanStd(())

    def forward(self, inputs: Preprocessed, memory_outputs: list[Tensor]) -> Tensor:
        """Returns standardised values [n], given the actor's inputs and `ActorOutput.memory_outputs`."""
        output = self.body(self.own_inputs(inputs), *(each.detach() for each in memory_outputs))
        values: Tensor = self.last(output.features)
        return values.squeeze(-1)

    def own_inputs(self, inputs: Preprocessed) -> Preprocessed:
        """Adds the critic's own fields to the actor's inputs."""
        return inputs.joined(self.preprocessor(inputs.observations)) if self._has_own_fields else inputs

    def in_reward_units(self, values: Tensor) -> Tensor:
        """Converts standardised values to returns, as float64."""
        return values.double() * self.returns.std + self.returns.mean

    def standardised(self, returns: Tensor) -> Tensor:
        """Converts returns to the critic's standardised scale."""
        return ((returns - self.returns.mean) / self.returns.std).float()

    @torch.no_grad()
    def rescale(self, returns: Tensor) -> None:
        """Adds returns [n] to the statistics, and rescales the last layer to preserve values (PopArt)."""
        first, old_std, bias = not self.returns.count, self.returns.std, self.in_reward_units(self.last.bias)
        self.returns.add(returns)
        # An untrained critic predicts noise at an arbitrary scale, which is not worth keeping.
        if not first:
            self.last.weight.mul_(old_std / self.returns.std)
            self.last.bias.copy_(self.standardised(bias))

    @torch.no_grad()
    def reset(self) -> None:
        """Forgets the statistics and all predictions. The body keeps its features."""
        self.returns.reset(self.returns.count > 0)
        self.last.weight.zero_()
        self.last.bias.zero_()


def make_networks(spaces: Spaces, settings: ModelSettings, factory: Factory | None) -> tuple[Actor, Critic]:
    modules = make_modules(factory, spaces, actor_space(spaces, settings))
    actor = Actor(spaces, settings, modules.actor)
    return actor, Critic(spaces, actor, settings, modules.critic)


def check_on_device(actor: Actor, critic: Critic) -> None:
    """Raises `ModelError` unless the user's modules, if there are any, train where they have been moved."""
    if isinstance(actor.network.body, CustomActor):
        actor.network.body.check_on_device(actor.example_inputs(2))
    if isinstance(critic.body, CustomCritic):
        critic.body.check_on_device(critic.own_inputs(actor.example_inputs(2)))


def padded(packed: Tensor, present: Tensor | None) -> Tensor:
    """Pads [n, ...] to [rows, T, ...], with zeros where `present` is false, unless that is None."""
    if present is None:
        return packed
    return packed.new_zeros(*present.shape, *packed.shape[1:]).index_put((present,), packed)
