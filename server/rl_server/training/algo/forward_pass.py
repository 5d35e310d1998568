"""One pass of the present model over a batch, before it trains: values, log-probabilities and memories."""

from typing import NamedTuple

import torch
from ray.rllib.core.columns import Columns
from torch import Tensor

from rl_server.training.algo.rollout_batch import RolloutBatch, Rows
from rl_server.training.model.actor_critic import Actor, Critic


class Survey(NamedTuple):
    rows: Rows
    """The real steps, cut into rows."""
    log_probs: Tensor
    """[slots]"""
    values: Tensor
    """[slots], in the game's reward units."""


@torch.no_grad()
def survey(slots: RolloutBatch, actor: Actor, critic: Critic | None, row_steps: int) -> Survey:
    """A fragment starts from the memory that its client had. Later rows take over from the one before."""
    whole = slots.fragments
    counts = (whole.lengths + row_steps - 1) // row_steps
    owner = torch.repeat_interleave(counts)
    depth = torch.arange(len(owner), device=slots.device) - (counts.cumsum(0) - counts)[owner]
    left = whole.lengths[owner] - depth * row_steps
    rows = Rows(whole.starts[owner] + depth * row_steps, left.clamp(max=row_steps), whole.memory[owner])

    log_probs, values = torch.zeros(2, len(slots.is_step), device=slots.device)
    turn = depth if actor.memory_size else torch.zeros_like(depth)
    for number in range(int(turn.max()) + 1):
        for chunk in (
            (turn == number).nonzero()[:, 0].split(max(1, slots.pass_slots // int(rows.lengths.max())))
        ):
            steps, where = slots.steps(rows.pick(chunk))
            seen = actor.preprocessor(steps.observations)
            output = actor.network(seen, steps)
            policy = actor.distribution(output.outputs, slots.masks(where))
            log_probs[where] = policy.logp(slots.columns[Columns.ACTIONS][where])
            if critic is not None:
                values[where] = critic(seen, output.recalled)
            if output.memory is not None:
                goes_on = left[chunk] > row_steps
                rows.memory[chunk[goes_on] + 1] = output.memory[goes_on]

    real = rows._replace(lengths=(left - 1).clamp(max=row_steps))
    values = values if critic is None else critic.in_reward_units(values)
    return Survey(real.pick(real.lengths > 0), log_probs, values)
