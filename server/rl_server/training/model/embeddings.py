"""Chooses which discrete inputs are embedded in place of being one-hot, and looks those up."""

import math
from collections import Counter

import numpy as np
import torch
from torch import Tensor, nn

from rl_shared.packing import Array

_MAX_ONE_HOT_COUNT = 1024
"""A choice among more values than this is always embedded."""
_MAX_ONE_HOT_WIDTH = 1 << 15
"""Narrower ones are embedded too, the costliest first, until the one-hot inputs of the rest are this few."""
_MIN_SIZE, _MAX_SIZE = 4, 32
_MAX_TABLE_WEIGHTS = 1 << 23
_GAIN = 24.0
"""A table's entries are stored this many times smaller than they are used. Adam moves every weight at about
one speed, and a row is updated only when its id occurs, so without this gain a row would hardly move."""
_INITIAL_STD = 0.1
"""Small, as used, so that a word that has never been trained on adds little noise."""


def embedded_counts(counts: Array) -> list[int]:
    """Given how many values each discrete element has, returns the counts whose elements are embedded.

    Elements with the same count are taken to be slots of one vocabulary.
    """
    slots = Counter[int](counts.tolist())
    embedded = [count for count in slots if count > _MAX_ONE_HOT_COUNT]
    widths = {count: count * n for count, n in slots.items() if count <= _MAX_ONE_HOT_COUNT}
    for count in sorted(widths, key=lambda count: (widths[count], count), reverse=True):
        if sum(widths.values()) > _MAX_ONE_HOT_WIDTH and count > 2 * _MIN_SIZE:
            embedded.append(count)
            del widths[count]
    return sorted(embedded)


class Embedding(nn.Module):
    """One vocabulary's table, which all of its slots share. The thread of its actor or critic owns it."""

    slots: Tensor
    """[slots]: which of the discrete elements these are."""

    def __init__(self, counts: Array, count: int) -> None:
        super().__init__()
        slots = np.flatnonzero(counts == count)
        size = min(
            max(2 ** round(math.log2(count) / 3), _MIN_SIZE), _MAX_SIZE, -(-_MAX_TABLE_WEIGHTS // count)
        )
        self.register_buffer("slots", torch.from_numpy(slots), persistent=False)
        self.table = nn.Parameter(torch.randn(count, size) * (_INITIAL_STD / _GAIN))
        self._pools = len(slots) > 1
        self.width = (len(slots) + self._pools) * size

    def forward(self, choices: Tensor) -> Tensor:
        """Maps all discrete elements [n, choices] to its own slots' vectors, side by side: [n, width].

        Their sum comes last. Through it, what is learned of an id in one slot holds in every other.
        """
        vectors = _GAIN * nn.functional.embedding(choices.index_select(1, self.slots), self.table)
        pooled = [vectors.sum(dim=1) / math.sqrt(len(self.slots))] if self._pools else []
        return torch.cat([vectors.flatten(1), *pooled], dim=1)
