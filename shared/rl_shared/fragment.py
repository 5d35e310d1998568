"""Consecutive steps of one episode, and their bytes: one column for each field, in its own dtype."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Discrete

from rl_shared.errors import ProtocolError
from rl_shared.packing import Array, PlaneReader, compress, decompress, to_planes
from rl_shared.spaces import Spaces, width

MAX_BYTES = 16 << 20
"""The most that the fragments of one upload may take before compression."""
MAX_STEPS = 4096
"""The most steps in one upload."""

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MAX_GAUSSIAN_SAMPLE = 1e6


@dataclass(frozen=True, eq=False)
class Fragment:
    episode: int
    start: int
    """The index of the first step within the episode."""
    version: int
    """The version that chose every action here."""
    terminated: bool
    """Whether the last observation is terminal. After a time limit or a mere cut it is not."""
    observations: Array
    """[steps + 1, *shape]: the last one is where the last action led."""
    actions: Array
    """[steps] indices from 0, or [steps, width] Gaussian samples before scaling and clipping."""
    rewards: Array
    log_probs: Array
    masks: Array | None
    """[steps, choices], true where an action was legal."""

    @property
    def steps(self) -> int:
        return len(self.rewards)


def joined_masks(fragments: Sequence[Fragment]) -> Array | None:
    """The masks of all steps, with every action legal where a fragment has none. None if none has any."""
    choices = max((f.masks.shape[1] for f in fragments if f.masks is not None), default=0)
    masks = [np.ones((f.steps, choices), bool) if f.masks is None else f.masks for f in fragments]
    return np.concatenate(masks) if choices else None


def encode(fragments: Sequence[Fragment]) -> bytes:
    if not fragments:
        return b""
    headers = [(f.episode, f.start, f.steps, f.version, f.terminated, f.masks is not None) for f in fragments]
    masks = [f.masks for f in fragments if f.masks is not None]
    columns = [
        np.array([len(fragments)], np.uint32),
        np.array(headers, np.uint32),
        np.concatenate([f.observations for f in fragments]),
        np.concatenate([f.actions for f in fragments]),
        np.concatenate([f.rewards for f in fragments]),
        np.concatenate([f.log_probs for f in fragments]),
        *([np.concatenate(masks)] if masks else []),
    ]
    return compress(to_planes(columns))


def decode(data: bytes, spaces: Spaces) -> list[Fragment]:
    if not data:
        return []
    reader = PlaneReader(decompress(data, MAX_BYTES))
    count = int(reader.take(np.uint32, 1)[0])
    headers = reader.take(np.uint32, count, 6).astype(np.int64)
    lengths, masked = headers[:, 2], headers[:, 5] != 0
    steps = int(lengths.sum())
    if not 1 <= steps <= MAX_STEPS or not lengths.all():
        raise ProtocolError(f"an upload holds 1 to {MAX_STEPS} steps, and each fragment at least one")
    discrete = isinstance(spaces.action, Discrete)
    if masked.any() and not discrete:
        raise ProtocolError("only Discrete actions have masks")

    def column(dtype: np.dtype | type, rows: Array, *shape: int) -> list[Array]:
        return np.split(reader.take(dtype, int(rows.sum()), *shape), np.cumsum(rows)[:-1])

    observations = column(spaces.observation.low.dtype, lengths + 1, *spaces.observation.shape)
    actions = column(np.int32, lengths) if discrete else column(np.float32, lengths, width(spaces.action))
    rewards = column(np.float32, lengths)
    log_probs = column(np.float32, lengths)
    masks = column(np.uint8, lengths * masked, width(spaces.action))
    reader.finish()
    return [
        Fragment(
            episode,
            start,
            version,
            terminated != 0,
            observations[i],
            actions[i],
            rewards[i],
            log_probs[i],
            masks[i] != 0 if masked[i] else None,
        )
        for i, (episode, start, _, version, terminated, _) in enumerate(headers.tolist())
    ]


def flaw(fragment: Fragment, spaces: Spaces) -> str | None:
    """Why a well-formed fragment must not reach the learner, which would swallow a NaN in silence."""
    if not representable(fragment.observations).all():
        return "an observation is not finite"
    if not np.isfinite(fragment.rewards).all():
        return "a reward is not finite"
    if not np.isfinite(fragment.log_probs).all():
        return "a log-probability is not finite"
    actions = fragment.actions
    if not isinstance(spaces.action, Discrete):
        return None if (np.abs(actions) < _MAX_GAUSSIAN_SAMPLE).all() else "an action is out of range"
    if not ((actions >= 0) & (actions < width(spaces.action))).all():
        return "an action is out of range"
    if fragment.masks is not None and not fragment.masks[np.arange(fragment.steps), actions].all():
        return "an action is forbidden by its own mask"
    return None


def representable(values: Array) -> Array:
    """True where a value is finite as the float32 that the model computes with."""
    within: Array = np.abs(values) <= _FLOAT32_MAX if values.dtype == np.float64 else np.isfinite(values)
    return within
