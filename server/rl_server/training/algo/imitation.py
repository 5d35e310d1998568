"""Behaviour cloning from demonstrations: a warm start before any play, and an extra loss beside PPO or APPO.

A demonstration has no behaviour policy, so it never enters an importance ratio or trains the critic.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rl_server.training.algo import normalisation
from rl_server.training.algo.forward_pass import forward_pass
from rl_server.training.algo.learner import Learner, TrainResult
from rl_server.training.algo.rollout_batch import RolloutBatch
from rl_server.training.model.actor_critic import Actor
from rl_shared.rollouts.fragment import Fragment

_MINIBATCH_STEPS = 64
_MAX_WARM_START_MINIBATCHES = 5000
_MIN_LOG_STD = -2.0
"""People repeat an action exactly, and a policy that copied that would never explore again."""


def demonstration_batch(fragments: Sequence[Fragment], learner: Learner) -> RolloutBatch:
    """Demonstrations outlive any one model and store no memory, so each fragment starts with an empty one."""
    empty = np.zeros(learner.module.actor.memory_size, np.float32)
    with_memory = [dataclasses.replace(fragment, memory=empty) for fragment in fragments]
    return RolloutBatch(with_memory, learner.spaces, learner.device)


class BehaviourCloning:
    """The behaviour cloning loss on a set of demonstrations. The training thread owns it."""

    def __init__(self, demonstrations: RolloutBatch, actor: Actor, row_steps: int) -> None:
        self._demonstrations, self._actor = demonstrations, actor
        self._rows = forward_pass(demonstrations, actor, None, row_steps if actor.memory_size else 1).rows
        self._minibatch_rows = math.ceil(_MINIBATCH_STEPS / float(self._rows.lengths.float().mean()))
        self.last_loss = math.nan

    def loss(self) -> Tensor:
        """Returns the mean negative log-probability of the actions in a random minibatch."""
        demonstrations = self._demonstrations
        chosen = torch.randperm(len(self._rows.starts))[: self._minibatch_rows]
        steps, slots = demonstrations.steps(self._rows.pick(chosen))
        policy = self._actor.distribution(self._actor(steps).outputs, demonstrations.masks(slots))
        loss = -policy.logp(demonstrations.actions[slots]).mean()
        self.last_loss = loss.item()
        return loss


def warm_start(learner: Learner, demonstrations: RolloutBatch, new_steps: int) -> TrainResult:
    """Trains the actor on demonstrations alone, for as long as `imitation.epochs` over `new_steps` take."""
    settings, actor, network = learner.settings, learner.module.actor, learner.module.actor.network
    learner.reseed(new_steps)
    outliers = normalisation.add_observations(learner.module, demonstrations)
    if move := normalisation.plan_move(learner.module):
        move(1.0)
    cloning = BehaviourCloning(demonstrations, actor, settings.model.memory_steps)
    optimiser = torch.optim.Adam(network.parameters(), settings.imitation.lr)
    minibatches = math.ceil(new_steps * settings.imitation.epochs / _MINIBATCH_STEPS)
    for _ in range(min(minibatches, _MAX_WARM_START_MINIBATCHES)):
        optimiser.zero_grad()
        torch.autograd.backward(cloning.loss())
        torch.nn.utils.clip_grad_norm_(network.parameters(), settings.train.grad_clip)
        optimiser.step()
        if network.log_std is not None:
            network.log_std.data.clamp_(min=_MIN_LOG_STD)
    optimiser.zero_grad()
    network.clamp_log_std()
    learner.sync_target_network()
    learner.module.replay.count_learned_otherwise(new_steps)

    metrics = outliers | {"imitation_loss": cloning.last_loss}
    learner.require_finite(metrics)
    return TrainResult(metrics, forward_pass(demonstrations, actor, None, settings.model.memory_steps).rows)
