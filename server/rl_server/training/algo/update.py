"""One PPO or APPO update, from top to bottom.

Games play on while the learner trains, so an update involves three policies:

    behaviour policy   mu       the replica that chose the action on a client, perhaps a version ago
    proximal policy    pi_old   the learner's policy as the update begins
    current policy     pi       the learner's policy as it is being optimised

Both algorithms minimise  -min(r A, clip(r, 1 - clip, 1 + clip) A) + value loss - entropy weight * entropy,
and RLlib computes that loss. They differ in the ratio r and the advantage A, as `_ppo_batch` and
`_appo_batch` describe.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from ray.rllib.core.columns import Columns
from ray.rllib.utils.postprocessing.value_predictions import compute_value_targets
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from rl_server.config.settings import TrainSettings
from rl_server.training.algo.forward_pass import Predictions, forward_pass
from rl_server.training.algo.imitation import BehaviourCloning
from rl_server.training.algo.learner import Learner, TrainResult
from rl_server.training.algo.rollout_batch import RolloutBatch, Rows
from rl_server.training.model.actor_critic import Critic
from rl_server.training.rllib.learners import ZERO_WEIGHT_LOG_PROB
from rl_server.training.rllib.module import ACTION_MASK, MEMORY, PRESENT, VALUE_SCALE

Batch = dict[str, Tensor]
"""Columns by name. Each is [steps, ...], or [rows, T, ...] where the order of steps matters."""

SLOT = "slot"
"""The column that says where each step's observation is in the `RolloutBatch`."""
_PROXIMAL_LOG_PROB = "proximal_log_prob"
_MAX_IMPORTANCE_WEIGHT = 2.0


def update(
    learner: Learner,
    rollout: RolloutBatch,
    steps_before: int,
    demonstrations: RolloutBatch | None = None,
    imitation_weight: float = 0.0,
) -> TrainResult:
    """Trains on one batch of play. `steps_before` is how many steps the policy has been trained on so far."""
    settings, train, rllib = learner.settings, learner.settings.train, learner.rllib
    actor, critic = learner.module.actor, learner.module.critic
    steps_after = steps_before + int(rollout.is_step.sum())
    learner.reseed(steps_after)

    # 1. Follow the schedules of the learning rates and the entropy bonus.
    lr, value_lr, entropy_weight = (
        each.at(steps_before) for each in (train.lr, train.value_lr, train.entropy)
    )
    rllib.set_learning_rate("actor", lr)
    rllib.set_learning_rate("critic", value_lr)
    rllib.set_entropy_weight(entropy_weight)

    # 2. Update the observation normalisers.
    learner.module.update_normalisers(rollout.step_observations())

    # 3. Run the proximal policy and the critic over the rollout, for log pi_old(a | s) and V(s).
    row_steps = settings.model.memory_steps if settings.algo == "ppo" else train.vtrace_steps
    old = forward_pass(rollout, actor, critic, row_steps)

    # 4. Estimate returns with GAE, and fit the critic's output scale to them (PopArt).
    returns = _lambda_returns(rollout, old.values, train)
    if train.normalise_returns:
        critic.rescale(returns[rollout.is_step])

    # 5. Build the loss's inputs, correcting for the lag between mu and pi_old.
    if settings.algo == "ppo":
        batch = _ppo_batch(rollout, old, returns, critic)
    else:
        batch = _appo_batch(rollout, old, returns, critic, train)
    minibatch_rows = _minibatch_rows(batch, train.minibatch_size // learner.world_size)
    if learner.world_size > 1:
        batch = _shard(batch, learner.rank, learner.world_size)
        learner.reseed(steps_after + learner.rank + 1)

    cloning = None
    if demonstrations is not None and imitation_weight:
        cloning = BehaviourCloning(demonstrations, actor, settings.model.memory_steps)

    # 6. Optimise for some epochs of minibatch gradient descent.
    max_kl_reached = False
    for minibatch in _minibatches(batch, minibatch_rows, train.epochs):
        slots = minibatch[SLOT][minibatch[PRESENT]] if PRESENT in minibatch else minibatch[SLOT]
        minibatch[Columns.OBS] = rollout.observations(slots)
        loss, log_probs = rllib.loss(minibatch)
        if cloning is not None:
            loss = loss + imitation_weight * cloning.loss()

        # Early stopping, for the actor alone. Clipping by itself lets a confident policy drift far enough in
        # one update to forget a game that it had solved.
        if _approximate_kl(log_probs, minibatch, learner.world_size) > train.max_kl:
            max_kl_reached = True
            rllib.set_learning_rate("actor", 0.0)

        gradients = rllib.backward(loss)
        # Each network is clipped by itself, so that a large value error cannot shrink the actor's gradient.
        for network in (actor, critic):
            clip_grad_norm_(network.parameters(), train.grad_clip, foreach=True)
        rllib.apply_gradients(gradients)
        actor.network.clamp_log_std()

    # 7. APPO's target network is the next update's proximal policy.
    learner.sync_target_network()

    metrics = rllib.last_losses() | {"lr": lr, "value_lr": value_lr, "entropy_weight": entropy_weight}
    metrics["max_kl_reached"] = int(max_kl_reached)
    if cloning is not None:
        metrics |= {"imitation_loss": cloning.last_loss, "imitation_weight": imitation_weight}
    learner.require_finite(metrics)
    return TrainResult(metrics, old.rows)


def _lambda_returns(rollout: RolloutBatch, values: Tensor, train: TrainSettings) -> Tensor:
    """Returns V(s) plus the generalised advantage estimate (GAE): [slots], in the game's reward units.

    A terminated episode is worth 0 after its end. Any other fragment bootstraps from its last observation.
    """
    columns = values, rollout.rewards, rollout.terminated, rollout.truncated
    arrays = (column.double().cpu().numpy() for column in columns)
    return torch.from_numpy(compute_value_targets(*arrays, train.gamma, train.gae_lambda)).to(values)


def _ppo_batch(rollout: RolloutBatch, old: Predictions, returns: Tensor, critic: Critic) -> Batch:
    """Decoupled PPO:  r = pi / pi_old,  A = min(pi_old / mu, 2) * the normalised GAE advantage.

    Plain PPO would clip around mu, which pulls the learner back towards a lagging client. Here the clip is
    around pi_old, and the importance weight pi_old / mu corrects for the lag.
    """
    importance = (old.log_probs - rollout.log_probs).exp().clamp(max=_MAX_IMPORTANCE_WEIGHT)
    advantages = (returns - old.values) / critic.returns.std
    advantages = (advantages - advantages[rollout.is_step].mean()) / _std(advantages[rollout.is_step])
    columns = _common_columns(rollout, old) | {
        Columns.ACTION_LOGP: old.log_probs,
        Columns.ADVANTAGES: advantages.float() * importance,
        Columns.VALUE_TARGETS: critic.standardised(returns),
        # RLlib requires this column, but reads it only for its KL penalty, which is off.
        Columns.ACTION_DIST_INPUTS: torch.zeros_like(old.log_probs),
    }
    if old.rows.memory.numel():
        return _shuffled_rows(columns, old.rows, with_next_observation=False)
    steps = rollout.is_step.nonzero()[:, 0]
    order = steps[torch.randperm(len(steps))]
    return {name: column[order] for name, column in columns.items()} | {SLOT: order}


def _appo_batch(
    rollout: RolloutBatch, old: Predictions, returns: Tensor, critic: Critic, train: TrainSettings
) -> Batch:
    """APPO:  r = min(mu / pi_old, 2) * pi / mu,  A = the V-trace advantage of pi_old against mu.

    RLlib's loss computes V-trace anew for each minibatch, from rewards. The rewards are changed here so that
    `train.gae_lambda` and `train.entropy` mean the same as they do in PPO.
    """
    # RLlib's V-trace has no lambda. It is given gamma * lambda as its discount, and the remaining share of
    # the next state's value is added to the reward. The mean appears because the critic predicts
    # (V - mean) / std.
    gamma, lambda_ = train.gamma, train.gae_lambda
    future = gamma * ((1 - lambda_) * old.values.roll(-1) + lambda_ * critic.returns.mean)
    rewards = critic.standardised(rollout.rewards + future * ~rollout.terminated)
    # RLlib's APPO does not normalise advantages. Scaling rewards and values alike has that effect.
    scale = 1 / _std((returns - old.values)[rollout.is_step] / critic.returns.std)
    columns = _common_columns(rollout, old) | {
        Columns.ACTION_LOGP: rollout.log_probs,
        Columns.REWARDS: scale * rewards,
        Columns.TERMINATEDS: rollout.terminated,
        VALUE_SCALE: torch.full_like(rewards, scale),
    }
    batch = _shuffled_rows(columns, old.rows, with_next_observation=True)
    is_step = batch[Columns.LOSS_MASK]
    batch[Columns.ACTION_LOGP] = batch[Columns.ACTION_LOGP].where(is_step, ZERO_WEIGHT_LOG_PROB)
    return batch


@torch.no_grad()
def _approximate_kl(log_probs: Tensor, minibatch: Batch, world_size: int) -> float:
    """Estimates KL(pi_old, pi) as the mean of r - 1 - log r, where r = pi / pi_old for the actions taken."""
    log_ratios = log_probs - minibatch[_PROXIMAL_LOG_PROB]
    if Columns.LOSS_MASK in minibatch:
        log_ratios = log_ratios[minibatch[Columns.LOSS_MASK]]
    kl = (log_ratios.expm1() - log_ratios).mean()
    if world_size > 1:  # All learner processes must stop the actor at the same minibatch.
        torch.distributed.all_reduce(kl.div_(world_size))
    return float(kl)


def _std(advantages: Tensor) -> float:
    return max(float(advantages.std(correction=0)), 1e-4)


def _common_columns(rollout: RolloutBatch, old: Predictions) -> Batch:
    columns = {Columns.ACTIONS: rollout.actions, _PROXIMAL_LOG_PROB: old.log_probs}
    return columns if rollout.action_masks is None else columns | {ACTION_MASK: rollout.action_masks}


def _shuffled_rows(columns: Batch, rows: Rows, *, with_next_observation: bool) -> Batch:
    """Arranges [slots] columns as padded [rows, T], for a memory or for V-trace. The rows are shuffled."""
    rows = rows.pick(torch.randperm(len(rows.starts)))
    grid, present = rows._replace(lengths=rows.lengths + with_next_observation).grid()
    return {name: column[grid] for name, column in columns.items()} | {
        SLOT: grid,
        PRESENT: present,
        MEMORY: rows.memory,
        Columns.SEQ_LENS: rows.lengths,
        Columns.LOSS_MASK: torch.arange(grid.shape[1], device=grid.device) < rows.lengths[:, None],
    }


def _minibatch_rows(batch: Batch, steps: int) -> int:
    """Returns how many whole rows hold about `steps` steps. In a flat batch, a row is one step."""
    if Columns.SEQ_LENS not in batch:
        return max(steps, 1)
    rows, longest = batch[SLOT].shape
    return int(rows * (max(steps, longest + 1) / int(batch[Columns.SEQ_LENS].sum())))


def _shard(batch: Batch, rank: int, world_size: int) -> Batch:
    """Returns one learner process's rows. The first rows are used twice where that makes the shards equal."""
    rows = len(batch[SLOT])
    own = torch.arange(rank, math.ceil(rows / world_size) * world_size, world_size) % rows
    return {name: column[own] for name, column in batch.items()}


def _minibatches(batch: Batch, size: int, epochs: int) -> Iterator[Batch]:
    """Yields minibatches of `size` rows. One that reaches the end of an epoch is filled from the next."""
    rows = len(batch[SLOT])
    size, order = min(size, rows), np.arange(rows)  # The batch is already shuffled for the first epoch.
    pending = order.copy()
    for _ in range(math.ceil(epochs * rows / size)):
        if len(pending) < size:
            np.random.shuffle(order)
            pending = np.concatenate([pending, order])
        chosen, pending = torch.from_numpy(pending[:size]), pending[size:]
        yield {name: column[chosen] for name, column in batch.items()}
