"""Slots to the batches that RLlib's losses read."""

import math

import torch
from ray.rllib.core.columns import Columns
from ray.rllib.evaluation.postprocessing import Postprocessing
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.postprocessing.value_predictions import compute_value_targets
from torch import Tensor

from rl_server.training.algo.forward_pass import Survey
from rl_server.training.algo.rollout_batch import ACTION_MASK, NO_WEIGHT_LOG_PROB, RolloutBatch, Rows
from rl_server.training.model.actor_critic import Critic
from rl_server.training.rllib.module import FIRST_LOG_PROB, MEMORY, PRESENT, VALUE_GAIN

_MAX_IMPORTANCE = 2.0


def lambda_returns(slots: RolloutBatch, values: Tensor, gamma: float, lambda_: float) -> Tensor:
    """[slots], in the game's reward units, as `values` are."""
    columns = values, *(slots.columns[c] for c in (Columns.REWARDS, Columns.TERMINATEDS, Columns.TRUNCATEDS))
    returns = compute_value_targets(*(column.double().cpu().numpy() for column in columns), gamma, lambda_)
    return torch.from_numpy(returns).to(values)


def ppo_batch(slots: RolloutBatch, found: Survey, critic: Critic, returns: Tensor) -> SampleBatch:
    """Single steps, or rows for a model with memory.

    The objective is decoupled: ratios are clipped around the learner's present policy, and each advantage
    is weighted by how much likelier its action is there than it was for the client. Clipping around a
    lagging client's policy would pull the learner back towards it.
    """
    importance = (found.log_probs - slots.columns[Columns.ACTION_LOGP]).exp().clamp(max=_MAX_IMPORTANCE)
    advantages = (returns - found.values) / critic.returns.std
    advantages = (advantages - advantages[slots.is_step].mean()) / _spread(advantages[slots.is_step])
    columns = {
        **{name: slots.columns[name] for name in (Columns.ACTIONS, ACTION_MASK) if name in slots.columns},
        Columns.ACTION_LOGP: found.log_probs,
        FIRST_LOG_PROB: found.log_probs,
        # RLlib insists on this column, but reads it only for a KL loss, which is off.
        Columns.ACTION_DIST_INPUTS: torch.zeros_like(found.log_probs),
        Postprocessing.ADVANTAGES: advantages.float() * importance,
        Postprocessing.VALUE_TARGETS: critic.standardised(returns),
    }
    if found.rows.memory.numel():
        return _in_rows(columns, found.rows, extra_slot=False)
    # RLlib shuffles only from the second epoch on.
    order = slots.is_step.nonzero()[:, 0][torch.randperm(int(slots.is_step.sum()))]
    return SampleBatch({Columns.OBS: order} | {name: column[order] for name, column in columns.items()})


def appo_batch(
    slots: RolloutBatch, found: Survey, critic: Critic, returns: Tensor, gamma: float, lambda_: float
) -> SampleBatch:
    """Rows of steps and their final observation, so that shuffling keeps time intact."""
    columns = slots.columns | {FIRST_LOG_PROB: found.log_probs}
    # RLlib's V-trace has no lambda. It gets one from a discount of gamma * lambda, with the rest of the next
    # value paid as reward. The mean is there because the critic's values are (V - mean) / std.
    future = gamma * ((1 - lambda_) * found.values.roll(-1) + lambda_ * critic.returns.mean)
    rewards = critic.standardised(columns[Columns.REWARDS] + future * ~columns[Columns.TERMINATEDS])
    # RLlib's APPO does not standardise advantages. Scaling values and rewards alike does it from outside.
    gain = 1 / _spread((returns - found.values)[slots.is_step] / critic.returns.std)
    columns[Columns.REWARDS], columns[VALUE_GAIN] = gain * rewards, torch.full_like(rewards, gain)
    batch = _in_rows(columns, found.rows, extra_slot=True)
    batch[Columns.ACTION_LOGP] = batch[Columns.ACTION_LOGP].where(
        batch[Columns.LOSS_MASK], NO_WEIGHT_LOG_PROB
    )
    return batch


def share(batch: SampleBatch, rank: int, ranks: int) -> SampleBatch:
    """Whole rows, where RLlib would cut through them. The first are used twice if that evens the shares."""
    rows = len(batch[Columns.OBS])
    own = torch.arange(rank, math.ceil(rows / ranks) * ranks, ranks) % rows
    columns = {name: column[own] for name, column in batch.items()}
    return SampleBatch(columns, _zero_padded=batch.zero_padded, _max_seq_len=batch.max_seq_len)


def _in_rows(columns: dict[str, Tensor], rows: Rows, *, extra_slot: bool) -> SampleBatch:
    rows = rows.pick(torch.randperm(len(rows.starts)))
    grid, present = rows._replace(lengths=rows.lengths + extra_slot).grid()
    batch = {name: column[grid] for name, column in columns.items()} | {
        Columns.OBS: grid,
        Columns.LOSS_MASK: torch.arange(grid.shape[1], device=grid.device) < rows.lengths[:, None],
        Columns.SEQ_LENS: rows.lengths,
        PRESENT: present,
        MEMORY: rows.memory,
    }
    return SampleBatch(batch, _zero_padded=True, _max_seq_len=grid.shape[1])


def _spread(advantages: Tensor) -> float:
    return max(float(advantages.std(correction=0)), 1e-4)
