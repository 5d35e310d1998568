"""Behaviour cloning. Demonstrations have no log-probability of their own, so they enter no ratio."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import torch
from ray.rllib.core.columns import Columns
from torch import Tensor

from rl_server.config.settings import ImitationSettings
from rl_server.training.algo.forward_pass import survey
from rl_server.training.algo.rollout_batch import RolloutBatch
from rl_server.training.model.actor_critic import Actor
from rl_shared.rollouts.fragment import Fragment
from rl_shared.spaces.layout import Spaces

_MINIBATCH_STEPS = 64
_MAX_WARM_START_MINIBATCHES = 5000
_LEAST_LOG_STD = -2.0
"""People repeat an action exactly, and a policy that copied that would never explore again."""


def demonstration_slots(
    fragments: Sequence[Fragment], spaces: Spaces, actor: Actor, device: torch.device
) -> RolloutBatch:
    # Demonstrations outlive any one model, so they hold no memory, and each stretch starts from an empty one.
    empty = np.zeros(actor.memory_size, np.float32)
    return RolloutBatch(
        [dataclasses.replace(fragment, memory=empty) for fragment in fragments], spaces, device
    )


class Imitation:
    def __init__(self, slots: RolloutBatch, actor: Actor, row_steps: int) -> None:
        self._slots, self._actor = slots, actor
        self._rows = survey(slots, actor, None, row_steps if actor.memory_size else 1).rows
        self._minibatch_rows = math.ceil(_MINIBATCH_STEPS / float(self._rows.lengths.float().mean()))
        self.last_loss = math.nan

    def loss(self) -> Tensor:
        """The mean negative log-probability of a random minibatch."""
        slots = self._slots
        steps, where = slots.steps(
            self._rows.pick(torch.randperm(len(self._rows.starts))[: self._minibatch_rows])
        )
        policy = self._actor.distribution(self._actor(steps).outputs, slots.masks(where))
        loss = -policy.logp(slots.columns[Columns.ACTIONS][where]).mean()
        self.last_loss = loss.item()
        return loss

    def warm_start(self, new_steps: int, settings: ImitationSettings, grad_clip: float) -> None:
        network = self._actor.network
        optimiser = torch.optim.Adam(network.parameters(), settings.lr)
        for _ in range(
            min(math.ceil(new_steps * settings.epochs / _MINIBATCH_STEPS), _MAX_WARM_START_MINIBATCHES)
        ):
            optimiser.zero_grad()
            torch.autograd.backward(self.loss())
            torch.nn.utils.clip_grad_norm_(network.parameters(), grad_clip)
            optimiser.step()
            if network.log_std is not None:
                network.log_std.data.clamp_(min=_LEAST_LOG_STD)
        optimiser.zero_grad()
        network.keep_in_range()
