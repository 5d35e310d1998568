"""Arranges a rollout's columns for RLlib's losses, and cuts them into shards and minibatches."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from ray.rllib.core.columns import Columns
from torch import Tensor

from rl_server.training.algo.rollout_batch import RolloutBatch, Rows
from rl_server.training.rllib.learners import ZERO_WEIGHT_LOG_PROB
from rl_server.training.rllib.module import MEMORY, PRESENT

Batch = dict[str, Tensor]
"""Columns by name. Each is [steps, ...], or [rows, T, ...] where the order of steps matters."""

SLOT = "slot"
"""The column that says where each step's observation is in the `RolloutBatch`."""


def shuffled(columns: Batch, rows: Rows, is_step: Tensor) -> Batch:
    """Shuffles single steps, unless the model has a memory, which needs its rows whole."""
    return shuffled_rows(columns, rows) if rows.memory.numel() else shuffled_steps(columns, is_step)


def shuffled_steps(columns: Batch, is_step: Tensor) -> Batch:
    """Arranges [slots] columns as [steps], in random order."""
    steps = is_step.nonzero()[:, 0]
    order = steps[torch.randperm(len(steps))]
    return {name: column[order] for name, column in columns.items()} | {SLOT: order}


def shuffled_rows(columns: Batch, rows: Rows) -> Batch:
    """Arranges [slots] columns as padded [rows, T], for a memory or APPO's loss. The rows are shuffled."""
    rows = rows.pick(torch.randperm(len(rows.starts)))
    grid, present = rows.grid()
    log_probs = columns[Columns.ACTION_LOGP][grid]
    log_probs[~present] = ZERO_WEIGHT_LOG_PROB
    return {name: column[grid] for name, column in columns.items()} | {
        SLOT: grid,
        PRESENT: present,
        MEMORY: rows.memory,
        Columns.SEQ_LENS: rows.lengths,
        Columns.LOSS_MASK: present,
        Columns.ACTION_LOGP: log_probs,
    }


def rows_for(batch: Batch, steps: int) -> int:
    """Returns how many whole rows hold about `steps` steps. In a flat batch, a row is one step."""
    if Columns.SEQ_LENS not in batch:
        return max(steps, 1)
    rows, longest = batch[SLOT].shape
    return int(rows * (max(steps, longest + 1) / int(batch[Columns.SEQ_LENS].sum())))


def shard(batch: Batch, rank: int, world_size: int) -> Batch:
    """Returns one learner process's rows. The first rows are used twice where that makes the shards equal."""
    rows = len(batch[SLOT])
    own = torch.arange(rank, math.ceil(rows / world_size) * world_size, world_size) % rows
    return {name: column[own] for name, column in batch.items()}


def epochs(batch: Batch, size: int, count: float) -> Iterator[Batch]:
    """Yields minibatches of `size` rows for `count` epochs. The last of an epoch is filled from the next."""
    rows = len(batch[SLOT])
    size, order = min(size, rows), np.arange(rows)  # The batch is already shuffled for the first epoch.
    pending = order.copy()
    for _ in range(math.ceil(count * rows / size)):
        if len(pending) < size:
            np.random.shuffle(order)
            pending = np.concatenate([pending, order])
        chosen, pending = torch.from_numpy(pending[:size]), pending[size:]
        yield {name: column[chosen] for name, column in batch.items()}


def with_observations(minibatch: Batch, rollout: RolloutBatch) -> Batch:
    """Adds the observations of a minibatch's steps, packed without padding."""
    slots = minibatch[SLOT][minibatch.get(PRESENT, slice(None))]
    return minibatch | {Columns.OBS: rollout.observations(slots)}
