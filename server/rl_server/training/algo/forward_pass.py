"""Runs the actor and the critic over a whole rollout without gradients, in chunks of bounded size."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rl_server.training.algo.rollout_batch import RolloutBatch, Rows
from rl_server.training.model.actor_critic import Actor, ActorOutput
from rl_server.training.model.preprocessor import Preprocessed

Evaluate = Callable[[Preprocessed, ActorOutput], Tensor]
"""Runs a critic on the actor's inputs and output for n steps, and returns [n, ...]."""


class Predictions(NamedTuple):
    """What the model computes for a rollout before it trains on it. The training thread owns it."""

    rows: Rows
    """The rollout's steps cut into rows, each with the memory that the model has at its start."""
    outputs: Tensor
    """[slots, outputs]: the parameters of the action distribution, with masks applied."""
    log_probs: Tensor
    """[slots]: the log-probability of each action that was taken."""
    values: Tensor
    """[slots, ...]: what the critic gave, or zeros if there was none."""


@torch.no_grad()
def forward_pass(rollout: RolloutBatch, actor: Actor, critic: Evaluate | None, row_steps: int) -> Predictions:
    """Cuts each fragment into rows of at most `row_steps` steps, and runs the model on them.

    A fragment's first row starts from the memory that the client uploaded. Each later row starts from the
    memory that the present weights compute for the row before it.
    """
    whole = rollout.fragment_rows
    row_counts = (whole.lengths + row_steps - 1) // row_steps
    fragment = torch.repeat_interleave(row_counts)
    place = torch.arange(len(fragment), device=rollout.device) - (row_counts.cumsum(0) - row_counts)[fragment]
    slots_left = whole.lengths[fragment] - place * row_steps
    starts = whole.starts[fragment] + place * row_steps
    rows = Rows(starts, slots_left.clamp(max=row_steps), whole.memory[fragment])

    log_probs, evaluated = torch.zeros(len(rollout.is_step), device=rollout.device), []
    outputs = torch.zeros(len(rollout.is_step), actor.distributions.size, device=rollout.device)
    chunk_rows = max(1, rollout.chunk_slots // int(rows.lengths.max()))
    # With a memory, all first rows are run before all second rows, and so on.
    stage = place if actor.memory_size else torch.zeros_like(place)
    for number in range(int(stage.max()) + 1):
        for chunk in (stage == number).nonzero()[:, 0].split(chunk_rows):
            steps, slots = rollout.steps(rows.pick(chunk))
            inputs = actor.preprocessor(steps.observations)
            output = actor.network(inputs, steps)
            outputs[slots] = masked = actor.distributions.masked(output.outputs, rollout.masks(slots))
            log_probs[slots] = actor.distributions.from_logits(masked).logp(rollout.actions[slots])
            if critic is not None:
                evaluated.append((slots, critic(inputs, output)))
            if output.memory is not None:
                has_next_row = slots_left[chunk] > row_steps
                rows.memory[chunk[has_next_row] + 1] = output.memory[has_next_row]

    without_final_slots = rows._replace(lengths=(slots_left - 1).clamp(max=row_steps))
    values = torch.zeros_like(log_probs)
    if evaluated:
        order, parts = zip(*evaluated, strict=True)
        values = torch.cat(parts)[torch.cat(order).argsort()]
    return Predictions(without_final_slots.pick(without_final_slots.lengths > 0), outputs, log_probs, values)
