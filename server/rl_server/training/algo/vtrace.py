"""Makes RLlib's V-trace look as far ahead as `train.gae_lambda` says, as PPO's GAE does.

V-trace's target is  v_t = V_t + rho_t (r_t + gamma ((1 - lambda) V_t+1 + lambda v_t+1) - V_t),  where
rho = min(pi_old / mu, 1). Used as it is, it looks much less far ahead than GAE, for two reasons:

- Games are always a version behind, so rho averages about 0.94. That acts as a lambda of 0.91, and not 0.97.
- RLlib computes it within each row of a minibatch, and most steps are close to their row's end.

A reward that comes late then hardly reaches the actions that earned it. In LunarLander, the agent hovers and
does not land. So here rho = min(2 pi_old / mu, 1), which cuts the trace only at an action that the learner
finds less than half as likely as the game did. And a row's last step gets the rest of the trace.

Raising lambda to make up for the mean of rho is no remedy: it makes APPO fail at LunarLander more often.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rl_server.config.settings import TrainSettings
from rl_server.training.algo.forward_pass import Predictions
from rl_server.training.algo.rollout_batch import RolloutBatch

_TOLERATED_RATIO = 2.0


class Inputs(NamedTuple):
    """For a plain V-trace that has no lambda, and the discount gamma * lambda. Each is [slots]."""

    rewards: Tensor
    """Each includes the share of the future that this discount, or the end of a row, leaves out."""
    behaviour_log_probs: Tensor
    """log max(mu / 2, pi_old). The floor leaves the loss as it is, and keeps pi / mu from overflowing."""


def inputs(rollout: RolloutBatch, old: Predictions, rewards: Tensor, train: TrainSettings) -> Inputs:
    behaviour_log_probs = old.log_probs.maximum(rollout.log_probs - math.log(_TOLERATED_RATIO))
    rho = (old.log_probs - behaviour_log_probs).exp() * rollout.is_step
    lambda_, discounts = train.gae_lambda, train.gamma * ~rollout.terminated
    next_values = old.values.roll(-1)
    errors = rewards + discounts * next_values - old.values
    corrections = _discounted_sums(rho * errors, rho * discounts * lambda_)

    ends_row = torch.zeros_like(rollout.is_step)
    ends_row[old.rows.starts + old.rows.lengths - 1] = True
    future = (1 - lambda_) * next_values + lambda_ * corrections.roll(-1) * ends_row
    return Inputs(rewards + discounts * future, behaviour_log_probs)


def _discounted_sums(terms: Tensor, discounts: Tensor) -> Tensor:
    """Returns x, where x[t] = terms[t] + discounts[t] * x[t + 1]."""
    sums = [0.0]
    for term, discount in zip(terms.flip(0).tolist(), discounts.flip(0).tolist(), strict=True):
        sums.append(term + discount * sums[-1])
    return torch.tensor(sums[:0:-1], dtype=terms.dtype, device=terms.device)
