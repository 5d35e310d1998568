"""The action-value function Q(s, a), from which the actor learns when stored play is replayed.

Q is linear in a few features of the action: which choice each branch took, and the first three powers of each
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
from rl_server.training.model.custom import CustomCritic
from rl_server.training.model.preprocessor import Preprocessed
from rl_shared.spaces.layout import UNBOUNDED, ActionLayout

_POWERS = 3
_SCALE_RATE = 0.05
"""The weight of the newest batch in the moving mean and deviation of returns."""
_MIN_STD = 1e-6


class ActionCritic(nn.Module):
    """Gives the coefficients of standardised action values. It stays on the server, on the training thread.

    Its dense layers have LayerNorm, which keeps values bounded however often a step is replayed.
    """

    offsets: Tensor
    """[branches]: the index of each branch's first coefficient."""
    low: Tensor
    high: Tensor
    """[numbers]: the bounds to which a client clips a Gaussian sample. They may be infinite."""
    mean: Tensor
    std: Tensor
    """The moving statistics of returns. The deviation is 0 until there have been some."""

    def __init__(self, actions: ActionLayout, actor: Actor, critic: Critic, settings: ModelSettings) -> None:
        super().__init__()
        self._branches, self._choices = actions.branches, actions.choices
        self.size = 1 + actions.choices + _POWERS * actions.numbers
        """The coefficients of one state: a constant, then the choices', then the powers'."""
        self.body: BuiltIn | CustomCritic
        self.head: nn.Module = nn.Identity()
        if isinstance(critic.body, CustomCritic):
            # A user's critic may give a single value, so the actor's features are added to its own.
            self.body, width = copy.deepcopy(critic.body), settings.hidden[-1]
            inputs = critic.body.width + actor.network.body.width + actor.network.memory_output_width
            self.head = nn.Sequential(dense(inputs, width), nn.LayerNorm(width), nn.ReLU())
        else:
            layout = actor.preprocessor.layout.joined(critic.preprocessor.layout)
            built_in = bounded_built_in(layout, settings, actor.network.memory_output_width, layer_norm=True)
            self.body, width = built_in, built_in.width
        self.last = dense(width, self.size, gain=0.01)

        low, high = _sample_bounds(actions)
        for name, constant in {"offsets": 1 + actions.offsets, "low": low, "high": high}.items():
            self.register_buffer(name, torch.from_numpy(constant), persistent=False)
        for name in "mean", "std":
            self.register_buffer(name, torch.zeros((), dtype=torch.float64))

    def forward(self, inputs: Preprocessed, actor: ActorOutput) -> Tensor:
        """Returns coefficients [n, size], given `Critic.own_inputs`. It does not train the actor's layers."""
        extra = [actor.features] if isinstance(self.body, CustomCritic) else actor.memory_outputs
        features = self.body(inputs, *(each.detach() for each in extra)).features
        coefficients: Tensor = self.last(self.head(features))
        return coefficients

    def values(self, coefficients: Tensor, samples: Tensor) -> Tensor:
        """Returns standardised values [n, k] for k action samples in each state: [n, k, sample size]."""
        indices, numbers = samples.tensor_split([self._branches], dim=-1)
        values = coefficients[:, :1]
        if self._branches:
            chosen = coefficients.gather(1, (indices.long() + self.offsets).flatten(1))
            values = values + chosen.view(indices.shape).sum(-1)
        if numbers.numel():
            # The game sees the clipped sample. Where there is no bound, asinh keeps the powers moderate.
            clipped = numbers.clamp(self.low, self.high)
            x = clipped.where((self.high - self.low).isfinite(), clipped.asinh())
            powers = torch.cat([x**power for power in range(1, _POWERS + 1)], dim=-1)
            values = values + (powers * coefficients[:, None, 1 + self._choices :]).sum(-1)
        return values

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


def _sample_bounds(actions: ActionLayout) -> tuple[np.ndarray, np.ndarray]:
    """A client maps samples of -1 and 1 to a Box's bounds, where it has them."""
    boxes = [leaf.space for leaf in actions.leaves if leaf.is_box]

    def side(bounds: list[np.ndarray], sign: int) -> np.ndarray:
        sizes = np.abs(np.concatenate([np.zeros(0), *(each.ravel() for each in bounds)]))
        return np.where(sizes < UNBOUNDED, sign, sign * np.inf).astype(np.float32)

    return side([box.low for box in boxes], -1), side([box.high for box in boxes], 1)
