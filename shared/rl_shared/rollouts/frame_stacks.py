"""Finds the frames that consecutive observations share, so that a codec handles each of them once."""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from rl_shared.errors import ProtocolError
from rl_shared.packing import Array

_MAX_STACK, _SHIFTS = 64, (1, -1, 3, -3, 2, -2, 4, -4)
_SAMPLED_PAIRS = 4


class Stacking(NamedTuple):
    """How n observations overlap. Any thread may read it."""

    last: bool
    """Whether an observation's frames are its slices along the last axis, and not the first."""
    shift: int
    """The new frames in each step. It is negative if the newest comes first, and 0 for no overlap."""
    follows: Array
    """[n]: whether an observation's older frames are the newer ones of the observation before."""


def unstack(column: Array, *, may_be_last: bool) -> tuple[Stacking, Array]:
    """Returns how the observations [n, ...] overlap, and their distinct frames, oldest first."""
    last, shift = _detect_stacking(column, may_be_last)
    stacks = _stacks(column, last, shift)
    follows = np.concatenate([[False], _follows(stacks[:-1], stacks[1:], abs(shift))])
    frames = np.concatenate([(s[-abs(shift) :] if f else s) for s, f in zip(stacks, follows, strict=True)])
    return Stacking(last, shift, follows), frames


def restack(
    stacking: Stacking, shape: tuple[int, ...], dtype: np.dtype[Any], read: Callable[[tuple[int, ...]], Array]
) -> Array:
    """Undoes `unstack` for observations of this shape. `read` is given the shape of the frames to return."""
    last, shift, follows = stacking
    column = np.empty((len(follows), *shape), dtype)
    stacks = _stacks(column, last, shift)
    depth, new_frames = stacks.shape[1], abs(shift)
    if follows[0] or new_frames >= depth > 1 or (follows.any() and not 0 < new_frames < depth):
        raise ProtocolError("the frames of an image do not form stacks")
    ends = np.where(follows, new_frames, depth).cumsum()
    frames = read((int(ends[-1]), *stacks.shape[2:]))
    for stack, end in zip(stacks, ends.tolist(), strict=True):
        stack[:] = frames[end - depth : end]
    return column


def _stacks(column: Array, last: bool, shift: int) -> Array:
    """Returns a view of the observations with their frames on axis 1, oldest first."""
    return (np.moveaxis(column, -1, 1) if last else column)[:, :: -1 if shift < 0 else 1]


def _follows(earlier: Array, later: Array, new_frames: int) -> Array:
    """Returns, for each pair of stacks, whether the later is the earlier advanced by `new_frames` frames."""
    if not new_frames:
        return np.zeros(len(later), bool)
    same: Array = (earlier[:, new_frames:] == later[:, :-new_frames]).all(axis=tuple(range(1, later.ndim)))
    return same


def _detect_stacking(column: Array, may_be_last: bool) -> tuple[bool, int]:
    """Returns `last` and `shift`, judging by a few pairs of consecutive observations that differ.

    The channels of a blank screen that stands still would pass for a stack of frames.
    """
    pairs = np.flatnonzero((column[1:] != column[:-1]).any(axis=tuple(range(1, column.ndim))))
    if not len(pairs):
        return False, 0
    sampled = pairs[np.unique(np.linspace(0, len(pairs) - 1, _SAMPLED_PAIRS).astype(int))]
    earlier, later, best, best_matches = column[sampled], column[sampled + 1], (False, 0), 0
    for shift, last in product(_SHIFTS, (False, True)[: 1 + may_be_last]):
        depth = column.shape[-1 if last else 1]
        if 2 * abs(shift) <= depth <= _MAX_STACK and depth % shift == 0 and best_matches < len(sampled):
            matches = int(
                _follows(_stacks(earlier, last, shift), _stacks(later, last, shift), abs(shift)).sum()
            )
            best, best_matches = ((last, shift), matches) if matches > best_matches else (best, best_matches)
    return best
