"""V-trace (Espeholt et al. 2018) with a lambda, computed once for an update over whole fragments.

RLlib computes it anew for each minibatch. That gives a late reward too little credit, in three ways:

- Games are always a version behind, so min(pi_old / mu, 1) averages about 0.94. That acts as a lambda of 0.91
  in place of 0.97. Here the trace is cut only at an action that pi_old finds less than half as likely as mu.
- The trace ends with the minibatch's row, and most steps are close to their row's end.
- It uses the critic that is being fitted to the same returns, which over the epochs absorbs the advantages.

In LunarLander, the agent then often hovers and does not land.
"""

from torch import Tensor

from rl_server.config.settings import TrainSettings
from rl_server.training.algo.forward_pass import Predictions
from rl_server.training.algo.returns import discounted_sums
from rl_server.training.algo.rollout_batch import RolloutBatch

_TOLERATED_RATIO = 2.0


def estimate(
    rollout: RolloutBatch, old: Predictions, rewards: Tensor, train: TrainSettings
) -> tuple[Tensor, Tensor]:
    """Returns the advantages A and the critic's targets V + rho A. Each is [slots], in reward units.

    A_t = r_t + gamma V_t+1 - V_t + gamma lambda rho_t+1 A_t+1,  where  rho = min(2 pi_old / mu, 1).
    """
    rho = (_TOLERATED_RATIO * (old.log_probs - rollout.log_probs).exp()).clamp(max=1) * rollout.is_step
    discounts = train.gamma * ~rollout.terminated
    errors = rewards + discounts * old.values.roll(-1) - old.values
    advantages = discounted_sums(errors, discounts * train.gae_lambda * rho.roll(-1))
    return advantages, old.values + rho * advantages
