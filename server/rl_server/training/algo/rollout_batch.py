"""Fragments end to end, and the rows into which they are cut.

A fragment of n steps fills n + 1 slots. The last holds only the final observation, for the critic to
bootstrap from, and is masked out of every loss.

Observations stay here once, in their own dtypes. Batches hold only slot numbers, so RLlib's shuffling and
slicing never copy an image.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from ray.rllib.core.columns import Columns
from torch import Tensor

from rl_server.training.model.actor_critic import Steps
from rl_shared.packing import Array
from rl_shared.rollouts.fragment import Fragment, joined_masks
from rl_shared.spaces.layout import Spaces

ACTION_MASK = "action_mask"

NO_WEIGHT_LOG_PROB = 1e4
"""Gives a masked slot an importance weight of exactly 0.

RLlib's APPO masks the slot's discount but not its temporal difference, -V, which then cancels the bootstrap
value of the step before: every cut and every time limit would count as a death.
"""

_PASS_FLOATS, _PASS_SLOTS = 1 << 23, 4096


class Rows(NamedTuple):
    starts: Tensor
    lengths: Tensor
    memory: Tensor
    """[rows, memory_size]: the state before each."""

    def pick(self, which: Tensor | slice) -> "Rows":
        return Rows(*(column[which] for column in self))

    def grid(self) -> tuple[Tensor, Tensor]:
        """[rows, longest]: the slot at each place, and whether the row reaches that far."""
        time = torch.arange(int(self.lengths.max()), device=self.starts.device)
        return self.starts[:, None] + time.minimum(self.lengths[:, None] - 1), time < self.lengths[:, None]


class RolloutBatch:
    def __init__(self, fragments: Sequence[Fragment], spaces: Spaces, device: torch.device) -> None:
        self.sources, self.device = fragments, device
        self._layout = spaces.observations
        self._records = np.concatenate([f.observations for f in fragments])
        self.pass_slots = min(max(_PASS_FLOATS // self._layout.width, 1), _PASS_SLOTS)
        """How many to run through a model at once."""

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
            Columns.ACTIONS: column([f.actions for f in fragments], 0),
            Columns.REWARDS: column([f.rewards for f in fragments], 0),
            Columns.ACTION_LOGP: column([f.log_probs for f in fragments], NO_WEIGHT_LOG_PROB),
            Columns.TERMINATEDS: terminated,
            Columns.TRUNCATEDS: truncated,
            Columns.LOSS_MASK: real,
        }
        if (masks := joined_masks(fragments)) is not None:
            columns[ACTION_MASK] = column([masks], True)
        self.columns = {name: torch.from_numpy(values).to(device) for name, values in columns.items()}
        self.is_step: Tensor = self.columns[Columns.LOSS_MASK]
        lengths = np.array([fragment.steps + 1 for fragment in fragments])
        whole = ends + 1 - lengths, lengths, np.stack([fragment.memory for fragment in fragments])
        self.fragments = Rows(*(torch.from_numpy(values).to(device) for values in whole))
        """Each with its final slot."""

    def observations(self, slots: Tensor) -> Tensor:
        return torch.from_numpy(self._layout.flatten(self._records.take(slots.cpu().numpy()))).to(self.device)

    def masks(self, slots: Tensor) -> Tensor | None:
        return self.columns[ACTION_MASK][slots] if ACTION_MASK in self.columns else None

    def steps(self, rows: Rows) -> tuple[Steps, Tensor]:
        """The rows as a model reads them, and the slot of each step."""
        grid, present = rows.grid()
        return Steps(self.observations(grid[present]), present, rows.memory), grid[present]
