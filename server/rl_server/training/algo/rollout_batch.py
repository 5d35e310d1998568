"""The fragments of one update, laid end to end as tensors.

A fragment of n steps fills n + 1 slots. The last slot holds only the final observation, from which the critic
bootstraps, and no loss is computed on it.

Observations are stored once, on the host and in their own dtypes. They go to the device one minibatch at a
time, and become floats there. Shuffling moves only slot numbers, so it never copies an image.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_server.training.model.actor_critic import Steps
from rl_shared.packing import Array
from rl_shared.rollouts.fragment import Fragment, joined_masks
from rl_shared.spaces.layout import Spaces

_CHUNK_FLOATS, _MAX_CHUNK_SLOTS = 1 << 21, 4096


class Rows(NamedTuple):
    """Sequences of consecutive slots, for a memory or APPO's loss. The training thread owns them."""

    starts: Tensor
    """[rows]: the first slot of each."""
    lengths: Tensor
    """[rows]"""
    memory: Tensor
    """[rows, memory_size]: the model's memory before each row's first step."""

    def pick(self, which: Tensor | slice) -> "Rows":
        return Rows(*(column[which] for column in self))

    def grid(self) -> tuple[Tensor, Tensor]:
        """Returns two [rows, longest] tensors: the slot at each place, and whether the row is that long."""
        time = torch.arange(int(self.lengths.max()), device=self.starts.device)
        return self.starts[:, None] + time.minimum(self.lengths[:, None] - 1), time < self.lengths[:, None]


class RolloutBatch:
    """The rollout that one update trains on. Each tensor is [slots, ...]. The training thread owns it."""

    def __init__(self, fragments: Sequence[Fragment], spaces: Spaces, device: torch.device) -> None:
        self.fragments, self.device = fragments, device
        self._layout = spaces.observations
        self._records = np.concatenate([f.observations for f in fragments])
        self.chunk_slots = min(max(_CHUNK_FLOATS // self._layout.width, 1), _MAX_CHUNK_SLOTS)
        """How many observations to run through a model at once, so that memory use stays bounded."""

        def tensor(values: Array) -> Tensor:
            return torch.from_numpy(values).to(device)

        lengths = np.array([fragment.steps + 1 for fragment in fragments])
        final_slots = lengths.cumsum() - 1
        is_step = np.ones(lengths.sum(), bool)
        is_step[final_slots] = False

        def column(pieces: list[Array], final_value: float = 0) -> Tensor:
            values = np.full((len(is_step), *pieces[0].shape[1:]), final_value, pieces[0].dtype)
            values[is_step] = np.concatenate(pieces)
            return tensor(values)

        self.is_step = tensor(is_step)
        """False for the final slot of each fragment."""
        self.actions = column([f.actions for f in fragments])
        self.rewards = column([f.rewards for f in fragments])
        self.log_probs = column([f.log_probs for f in fragments])
        """Each action's log-probability under the behaviour policy, as its client reported it."""
        masks = joined_masks(fragments)
        self.action_masks = None if masks is None else column([masks], True)

        terminated, truncated = np.zeros_like(is_step), ~is_step
        terminated[final_slots - 1] = [fragment.terminated for fragment in fragments]
        truncated[final_slots - 1] = ~terminated[final_slots - 1]
        # A finished game's last observation may hold anything. If the model gave NaN on it, 0 * NaN is NaN.
        after_termination = np.flatnonzero(terminated) + 1
        self._records[after_termination] = self._records[after_termination - 1]
        self.terminated = tensor(terminated)
        self.truncated = tensor(truncated)
        """True where a fragment ends and its episode has not terminated, and for every final slot."""

        memories = np.stack([fragment.memory for fragment in fragments])
        self.fragment_rows = Rows(tensor(final_slots + 1 - lengths), tensor(lengths), tensor(memories))
        """One row for each fragment, with its final slot."""

    def observations(self, slots: Tensor) -> Tensor:
        """Returns [len(slots), width] floats."""
        records = self._records.take(slots.cpu().numpy())
        if self.device.type == "cpu":
            return torch.from_numpy(self._layout.flatten(records))
        # Neighbouring fields of one dtype share a transfer.
        parts = [
            torch.from_numpy(np.concatenate(list(fields), axis=1, dtype=dtype)).to(self.device).float()
            for dtype, fields in groupby((records[name] for name in self._layout.fields), _transfer_dtype)
        ]
        return torch.cat(parts, dim=1) if parts[1:] else parts[0]

    def step_observations(self) -> Iterator[Tensor]:
        """Yields the observation of every step, a chunk at a time."""
        return map(self.observations, self.is_step.nonzero()[:, 0].split(self.chunk_slots))

    def masks(self, slots: Tensor) -> Tensor | None:
        return None if self.action_masks is None else self.action_masks[slots]

    def steps(self, rows: Rows) -> tuple[Steps, Tensor]:
        """Returns these rows as the model's input, and the slot of each step in it."""
        grid, present = rows.grid()
        return Steps(self.observations(grid[present]), present, rows.memory), grid[present]


def _transfer_dtype(field: Array) -> np.dtype[np.generic]:
    """Returns the field's own dtype if that is narrower than float32, and otherwise float32."""
    return field.dtype.newbyteorder("=") if field.itemsize < 4 else np.dtype(np.float32)
