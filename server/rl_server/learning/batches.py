"""Fragments to the batches that RLlib's losses read.

A fragment of n steps fills n + 1 slots. The last holds only the final observation, for the critic to
bootstrap from, and is masked out of every loss.
"""

from collections.abc import Sequence

import numpy as np
import torch
from ray.rllib.core.columns import Columns
from ray.rllib.evaluation.postprocessing import Postprocessing
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.postprocessing.value_predictions import compute_value_targets
from torch import Tensor

from rl_server.learning.model import Critic
from rl_server.learning.module import ACTION_MASK, VALUE_GAIN, ActorCritic
from rl_shared.fragment import Fragment, joined_masks
from rl_shared.packing import Array

Slots = dict[str, Tensor]

NO_WEIGHT_LOG_PROB = 1e4
"""Gives a masked slot an importance weight of exactly 0.

RLlib's APPO masks the slot's discount but not its temporal difference, -V, which then cancels the bootstrap
value of the step before: every cut and every time limit would count as a death.
"""

_MAX_IMPORTANCE = 2.0
_VALUE_PASS_SLOTS = 4096


def lay_out(fragments: Sequence[Fragment], device: torch.device) -> Slots:
    """Fragments end to end; every column is [steps + fragments, ...]."""
    ends = np.cumsum([fragment.steps + 1 for fragment in fragments]) - 1
    real = np.ones(ends[-1] + 1, bool)
    real[ends] = False

    def column(pieces: list[Array], filler: float) -> Array:
        values = np.full((len(real), *pieces[0].shape[1:]), filler, pieces[0].dtype)
        values[real] = np.concatenate(pieces)
        return values

    terminated, truncated = np.zeros_like(real), ~real
    terminated[ends - 1] = [fragment.terminated for fragment in fragments]
    truncated[ends - 1] = ~terminated[ends - 1]
    columns = {
        Columns.OBS: np.concatenate([f.observations.astype(np.float32, copy=False) for f in fragments]),
        Columns.ACTIONS: column([f.actions for f in fragments], 0),
        Columns.REWARDS: column([f.rewards for f in fragments], 0),
        Columns.ACTION_LOGP: column([f.log_probs for f in fragments], NO_WEIGHT_LOG_PROB),
        Columns.TERMINATEDS: terminated,
        Columns.TRUNCATEDS: truncated,
        Columns.LOSS_MASK: real,
    }
    if (masks := joined_masks(fragments)) is not None:
        columns[ACTION_MASK] = column([masks], True)
    return {name: torch.from_numpy(values).to(device) for name, values in columns.items()}


@torch.no_grad()
def estimate_returns(
    slots: Slots, module: ActorCritic, gamma: float, lambda_: float
) -> tuple[Tensor, Tensor]:
    """The lambda-return and the critic's value at each slot, both in the game's reward units."""
    chunks = torch.split(slots[Columns.OBS], _VALUE_PASS_SLOTS)
    values = module.critic.in_reward_units(
        torch.cat([module.compute_values({Columns.OBS: c}) for c in chunks])
    )
    columns = (values, slots[Columns.REWARDS], slots[Columns.TERMINATEDS], slots[Columns.TRUNCATEDS])
    returns = compute_value_targets(*(column.double().cpu().numpy() for column in columns), gamma, lambda_)
    return torch.from_numpy(returns).to(values), values


@torch.no_grad()
def ppo_batch(slots: Slots, module: ActorCritic, returns: Tensor, values: Tensor) -> SampleBatch:
    """The real steps, shuffled (RLlib shuffles only from the second epoch on).

    The objective is decoupled: ratios are clipped around the learner's present policy, and each advantage
    is weighted by how much likelier its action is there than it was for the client. Clipping around a
    lagging client's policy would pull the learner back towards it.
    """
    order = _shuffled_steps(slots)
    batch = {
        name: slots[name][order] for name in (Columns.OBS, Columns.ACTIONS, ACTION_MASK) if name in slots
    }
    outputs = module.actor(batch[Columns.OBS], batch.get(ACTION_MASK))
    log_probs = module.actor.distribution(outputs).log_prob(batch[Columns.ACTIONS])
    importance = (log_probs - slots[Columns.ACTION_LOGP][order]).exp().clamp(max=_MAX_IMPORTANCE)
    advantages = (returns - values)[order] / module.critic.returns.std
    advantages = (advantages - advantages.mean()) / _spread(advantages)
    return SampleBatch(
        {
            **batch,
            Columns.ACTION_DIST_INPUTS: outputs,
            Columns.ACTION_LOGP: log_probs,
            Postprocessing.ADVANTAGES: advantages.float() * importance,
            Postprocessing.VALUE_TARGETS: module.critic.standardised(returns[order]),
        }
    )


def appo_batch(slots: Slots, critic: Critic, advantages: Tensor, gamma: float, row_steps: int) -> SampleBatch:
    """Rows [B, T + 1] of at most T steps and their final observation, so that shuffling keeps time intact."""
    ends = (~slots[Columns.LOSS_MASK]).nonzero()[:, 0].tolist()
    spans = [
        (start, min(row_steps, end - start))
        for previous, end in zip([-1, *ends], ends, strict=False)
        for start in range(previous + 1, end, row_steps)
    ]
    starts, lengths = torch.tensor(spans)[torch.randperm(len(spans))].to(slots[Columns.OBS].device).T
    time = torch.arange(int(lengths.max()) + 1, device=starts.device)
    real = time < lengths[:, None]
    rows = {name: column[starts[:, None] + time.minimum(lengths[:, None])] for name, column in slots.items()}
    # The critic's values are (V - mean) / std. Under these rewards they obey Bellman's equation.
    future_mean = gamma * critic.returns.mean * ~rows[Columns.TERMINATEDS]
    rewards = critic.standardised(rows[Columns.REWARDS] + future_mean)
    # RLlib's APPO does not standardise advantages. Scaling values and rewards alike does it from outside.
    gain = 1 / _spread(advantages[slots[Columns.LOSS_MASK]] / critic.returns.std)
    rows[Columns.REWARDS], rows[VALUE_GAIN] = gain * rewards, torch.full_like(rewards, gain)
    rows[Columns.ACTION_LOGP] = rows[Columns.ACTION_LOGP].where(real, NO_WEIGHT_LOG_PROB)
    rows[Columns.LOSS_MASK] = real
    return SampleBatch({**rows, Columns.SEQ_LENS: lengths}, _zero_padded=True, _max_seq_len=len(time))


def pick_states(slots: Slots, count: int) -> tuple[Tensor, Tensor | None]:
    """The observations and masks of up to `count` random steps, on the CPU."""
    chosen = _shuffled_steps(slots)[:count]
    masks = slots[ACTION_MASK][chosen].cpu() if ACTION_MASK in slots else None
    return slots[Columns.OBS][chosen].cpu(), masks


def _spread(advantages: Tensor) -> float:
    return max(float(advantages.std(correction=0)), 1e-4)


def _shuffled_steps(slots: Slots) -> Tensor:
    real = slots[Columns.LOSS_MASK].nonzero()[:, 0]
    return real[torch.randperm(len(real))]
