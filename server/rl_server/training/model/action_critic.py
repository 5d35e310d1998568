"""The action-value function Q(s, a), from which the actor learns when stored play is replayed.

Q is a state value plus an advantage, whose mean under the policy is zero (Wang et al. 2016). The advantage is
linear in a few features of the action: which choice each branch took, and the first three powers of each
number. The network sees only the state, and gives the coefficients. So one forward pass scores any number of
actions, in any action space. This is the factoring of decoupled Q-networks (Seyde et al. 2023).
"""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from rl_server.config.settings import ModelSettings
from rl_server.training.model.actor_critic import Actor, ActorOutput, Critic
from rl_server.training.model.bodies import BuiltIn, bounded_built_in, dense
from rl_server.training.model.custom import CustomActor, CustomCritic
from rl_server.training.model.preprocessor import Preprocessed
from rl_shared.spaces.layout import UNBOUNDED, ActionLayout

POWERS, _LINEAR_RANGE = 3, 4.0
_ADVANTAGE_GAIN = 0.25
"""One action changes the return far less than states differ, so its coefficients need finer steps."""
_SCALE_RATE = 0.05
"""The weight of the newest batch in the moving mean and deviation of returns."""
_MIN_STD = 1e-6


class ActionCritic(nn.Module):
    """Gives the coefficients of standardised action values. It stays on the server, on the training thread.

    Its dense layers have LayerNorm, which keeps values bounded however often a step is replayed.
    """

    offsets: Tensor
    """[branches]: the index of each branch's first coefficient."""
    logit_columns: Tensor
    """The coefficient that each logit of a user's actor belongs to."""
    low: Tensor
    high: Tensor
    """[numbers]: the bounds to which a client clips a Gaussian sample. They may be infinite."""
    mean: Tensor
    std: Tensor
    """The moving statistics of returns. The deviation is 0 until there have been some."""

    def __init__(self, actions: ActionLayout, actor: Actor, critic: Critic, settings: ModelSettings) -> None:
        super().__init__()
        self._branches, self._choices = actions.branches, actions.choices
        self.size = 1 + actions.choices + POWERS * actions.numbers
        """The coefficients of one state: its value, then the choices', then the powers'."""
        # A user's modules know the game's structure, so Q has its own copies of them.
        own_actor = actor.network.body if isinstance(actor.network.body, CustomActor) else None
        self.like_actor = copy.deepcopy(own_actor)
        remembered, width = actor.network.memory_output_width, settings.hidden[-1]
        self.body: BuiltIn | CustomCritic
        if isinstance(critic.body, CustomCritic):
            # It may give a single value, so the actor's features are added to its own.
            self.body = copy.deepcopy(critic.body)
            inputs = critic.body.width + actor.network.body.width + remembered
        else:
            layout = actor.preprocessor.layout.joined(critic.preprocessor.layout)
            self.body = bounded_built_in(layout, settings, remembered, layer_norm=True)
            inputs = self.body.width
        self.head: nn.Module = nn.Identity()
        if own_actor is not None or isinstance(self.body, CustomCritic):
            inputs += own_actor.width if own_actor else 0
            self.head = nn.Sequential(dense(inputs, width), nn.LayerNorm(width), nn.ReLU())
            inputs = width
        self.last = dense(inputs, self.size, gain=0.01)
        logit_columns = np.array(own_actor.logit_columns if own_actor else [], np.int64)

        low, high = _sample_bounds(actions)
        constants = {
            "offsets": 1 + actions.offsets,
            "logit_columns": 1 + logit_columns,
            "low": low,
            "high": high,
        }
        for name, constant in constants.items():
            self.register_buffer(name, torch.from_numpy(constant), persistent=False)
        for name in "mean", "std":
            self.register_buffer(name, torch.zeros((), dtype=torch.float64))

    def forward(self, inputs: Preprocessed, critic_inputs: Preprocessed, actor: ActorOutput) -> Tensor:
        """Returns coefficients [n, size], given the actor's and critic's inputs.

        Its loss also trains the actor's memory. The actor learns only what Q shows it, so nothing else would
        teach the memory to keep a cue that Q cannot see yet.
        """
        extra = actor.memory_outputs
        if isinstance(self.body, CustomCritic):
            remembered = sum(each.shape[1] for each in extra)
            extra = [actor.features[:, : actor.features.shape[1] - remembered].detach(), *extra]
        features, logits = self.body(critic_inputs, *extra).features, None
        if self.like_actor is not None:
            more_features, logits = self.like_actor(inputs)
            features = torch.cat([features, more_features], dim=1)
        coefficients: Tensor = self.last(self.head(features))
        # The copy's logit for a choice adds to that choice's value, and its mean for a number to the slope.
        return coefficients if logits is None else coefficients.index_add(1, self.logit_columns, logits)

    @property
    def is_bounded(self) -> Tensor:
        """[numbers]: which have bounds on both sides."""
        return (self.high - self.low).isfinite()

    def advantages(self, coefficients: Tensor, taken: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the standardised advantages of the `taken` actions, [n, 1], and of the `draws`, [n, k].

        Both are given as [n, count, sample size]. The draws come from the policy, so their mean is made 0.
        """
        indices, numbers = torch.cat([taken, draws], dim=1).tensor_split([self._branches], dim=-1)
        effects = coefficients.new_zeros(())
        if self._branches:
            chosen = coefficients.gather(1, (indices.long() + self.offsets).flatten(1))
            effects = effects + chosen.view(indices.shape).sum(-1)
        if numbers.numel():
            # The game sees the clipped sample. Where there is no bound, asinh keeps the powers moderate, and
            # the cube is left out, because it would promise ever more reward beyond the actions tried.
            clipped, bounded = numbers.clamp(self.low, self.high), self.is_bounded
            x = clipped.where(bounded, _LINEAR_RANGE * (clipped / _LINEAR_RANGE).asinh())
            powers = torch.cat([x, x**2, x**3 * bounded], dim=-1)
            effects = effects + (powers * coefficients[:, None, 1 + self._choices :]).sum(-1)
        centred = _ADVANTAGE_GAIN * (effects - effects[:, 1:].mean(1, keepdim=True))
        return centred[:, :1], centred[:, 1:]

    def in_reward_units(self, values: Tensor) -> Tensor:
        return values.double() * self.std + self.mean

    def standardised(self, returns: Tensor) -> Tensor:
        return ((returns - self.mean) / self.std).float()

    @torch.no_grad()
    def rescale(self, returns: Tensor) -> None:
        """Moves the statistics towards returns [n], and rescales the last layer to keep values (PopArt)."""
        old_std, constant = self.std.clone(), self.in_reward_units(self.last.bias[0])
        rate = _SCALE_RATE if old_std else 1.0
        self.mean.lerp_(returns.mean(), rate)
        variance = old_std.square().lerp((returns - self.mean).square().mean(), rate)
        self.std.copy_(variance.sqrt().clamp(min=_MIN_STD))
        if old_std:
            self.last.weight.mul_(old_std / self.std)
            self.last.bias.mul_(old_std / self.std)
            self.last.bias[0] = self.standardised(constant)

    @torch.no_grad()
    def reset(self) -> None:
        """Forgets the statistics and all predictions. The body keeps its features."""
        for each in self.mean, self.std, self.last.weight, self.last.bias:
            each.zero_()


def _sample_bounds(actions: ActionLayout) -> tuple[np.ndarray, np.ndarray]:
    """A client maps samples of -1 and 1 to a Box's bounds, where it has them."""
    boxes = [leaf.space for leaf in actions.leaves if leaf.is_box]

    def side(bounds: list[np.ndarray], sign: int) -> np.ndarray:
        sizes = np.abs(np.concatenate([np.zeros(0), *(each.ravel() for each in bounds)]))
        return np.where(sizes < UNBOUNDED, sign, sign * np.inf).astype(np.float32)

    return side([box.low for box in boxes], -1), side([box.high for box in boxes], 1)
