"""Makes RLlib's V-trace look as far ahead as `train.gae_lambda` says, as PPO's GAE does.

V-trace's target is  v_t = V_t + rho_t (r_t + gamma ((1 - lambda) V_t+1 + lambda v_t+1) - V_t),  where
rho = min(pi_old / mu, 1). Used as it is, it looks much less far ahead than GAE, for two reasons:

- Games are a version behind, so rho averages about 0.94. That acts as a lambda of 0.91 in place of 0.97.
- RLlib computes it within each row of a minibatch, and most steps are close to their row's end.

A reward that comes late then hardly reaches the actions that earned it. In LunarLander, the agent hovers and
does not land. So lambda is divided by the mean of rho, and a row's last step gets the rest of the trace.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rl_server.config.settings import TrainSettings
from rl_server.training.algo.forward_pass import Predictions
from rl_server.training.algo.rollout_batch import RolloutBatch

_MIN_MEAN_RHO = 0.9
"""Play that is further off-policy than this keeps a shorter trace, which bounds the variance."""


class Inputs(NamedTuple):
    """For a V-trace that has no lambda, and the discount gamma * `train.gae_lambda`. Each is [slots]."""

    rewards: Tensor
    """Each has had the share of the next state's value added that the discount leaves out."""
    discount_factors: Tensor
    """What the discount must be multiplied by."""


def inputs(rollout: RolloutBatch, old: Predictions, rewards: Tensor, train: TrainSettings) -> Inputs:
    rho = (old.log_probs - rollout.log_probs).exp().clamp(max=1) * rollout.is_step
    factor = 1 / max(float(rho[rollout.is_step].mean()), _MIN_MEAN_RHO)
    lambda_, discounts = factor * train.gae_lambda, train.gamma * ~rollout.terminated
    next_values = old.values.roll(-1)
    errors = rewards + discounts * next_values - old.values
    corrections = _discounted_sums(rho * errors, rho * discounts * lambda_)

    ends_row = torch.zeros_like(rollout.is_step)
    ends_row[old.rows.starts + old.rows.lengths - 1] = True
    future = (1 - lambda_) * next_values + lambda_ * corrections.roll(-1) * ends_row
    return Inputs(rewards + discounts * future, factor * ~rollout.terminated)


def _discounted_sums(terms: Tensor, discounts: Tensor) -> Tensor:
    """Returns x, where x[t] = terms[t] + discounts[t] * x[t + 1]."""
    sums = [0.0]
    for term, discount in zip(terms.flip(0).tolist(), discounts.flip(0).tolist(), strict=True):
        sums.append(term + discount * sums[-1])
    return torch.tensor(sums[:0:-1], dtype=terms.dtype, device=terms.device)
