"""Consecutive steps of one episode, and their bytes: one column for each field, in its own dtype."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rl_shared.errors import ProtocolError
from rl_shared.packing import Array, PlaneReader, compress, decompress, to_planes
from rl_shared.rollouts import image_codec
from rl_shared.spaces.layout import Spaces

MAX_BYTES = 24 << 20
"""The most that the fragments of one upload may take before compression."""
MAX_STEPS = 4096
"""The most steps in one upload."""
_MAX_FLOAT32 = float(np.finfo(np.float32).max)
MAX_SAMPLE = 1e6
"""The largest Gaussian draw, or element of a memory, that is believed."""
_LEAST_LOG_PROB, _MOST_LOG_DENSITY = -100.0, 10.0
"""For each part of an action. No sample is that unlikely, and no model's Gaussian that narrow."""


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
    """[steps + 1] records: the last one is where the last action led."""
    actions: Array
    """[steps, branches + numbers] float32 samples, before scaling and clipping."""
    rewards: Array
    log_probs: Array
    masks: Array | None
    """[steps, choices], true where a choice was legal."""
    memory: Array
    """What the model remembered before the first step. Empty if it has no memory."""

    @property
    def steps(self) -> int:
        return len(self.rewards)


def joined_masks(fragments: Sequence[Fragment]) -> Array | None:
    """The masks of all steps, with every action legal where a fragment has none. None if none has any."""
    choices = max((f.masks.shape[1] for f in fragments if f.masks is not None), default=0)
    masks = [np.ones((f.steps, choices), bool) if f.masks is None else f.masks for f in fragments]
    return np.concatenate(masks) if choices else None


def encode(fragments: Sequence[Fragment], spaces: Spaces) -> bytes:
    if not fragments:
        return b""
    headers = [(f.episode, f.start, f.steps, f.version, f.terminated, f.masks is not None) for f in fragments]
    observations = np.concatenate([f.observations for f in fragments])
    choices, numbers = np.hsplit(np.concatenate([f.actions for f in fragments]), [spaces.actions.branches])
    fields = zip(spaces.observations.leaves, spaces.observations.fields, strict=True)
    columns = [
        np.array([len(fragments)], np.uint32),
        np.array(headers, np.uint32),
        *(part for leaf, name in fields for part in image_codec.pack(observations[name], leaf)),
        choices.astype(np.int32),
        numbers,
        np.concatenate([f.rewards for f in fragments]),
        np.concatenate([f.log_probs for f in fragments]),
        *(f.masks for f in fragments if f.masks is not None),
        np.concatenate([f.memory for f in fragments]),
    ]
    return compress(to_planes(columns))


def decode(data: bytes, spaces: Spaces, memory_size: int) -> list[Fragment]:
    if not data:
        return []
    reader = PlaneReader(decompress(data, MAX_BYTES))
    count = int(reader.take(np.uint32, 1)[0])
    headers = reader.take(np.uint32, count, 6).astype(np.int64)
    lengths, masked = headers[:, 2], headers[:, 5] != 0
    steps = int(lengths.sum())
    if not 1 <= steps <= MAX_STEPS or not lengths.all():
        raise ProtocolError(f"an upload holds 1 to {MAX_STEPS} steps, and each fragment at least one")
    seen, done = spaces.observations, spaces.actions
    if (steps + count) * seen.dtype.itemsize > MAX_BYTES:
        raise ProtocolError(f"the observations of an upload may take {MAX_BYTES:,} bytes once unpacked")
    if masked.any() and not done.choices:
        raise ProtocolError("Box actions have no masks")

    def split(column: Array, rows: Array) -> list[Array]:
        # Copies, or one short fragment that is kept would keep a whole upload in memory.
        return [part.copy() for part in np.split(column, np.cumsum(rows)[:-1])]

    fields = [image_codec.unpack(reader, steps + count, leaf).view(np.uint8) for leaf in seen.leaves]
    observations = split(np.hstack(fields).view(seen.dtype)[:, 0], lengths + 1)
    samples = reader.take(np.int32, steps, done.branches), reader.take(np.float32, steps, done.numbers)
    actions = split(np.hstack(samples).astype(np.float32), lengths)
    rewards = split(reader.take(np.float32, steps), lengths)
    log_probs = split(reader.take(np.float32, steps), lengths)
    masks = split(reader.take(np.uint8, int(lengths[masked].sum()), done.choices) != 0, lengths * masked)
    memories = reader.take(np.float32, count, memory_size)
    reader.finish()
    return [
        Fragment(
            *(episode, start, version, terminated != 0),
            *(observations[i], actions[i], rewards[i], log_probs[i]),
            masks=masks[i] if masked[i] else None,
            memory=memories[i].copy(),
        )
        for i, (episode, start, _, version, terminated, _) in enumerate(headers.tolist())
    ]


def invalid_reason(fragment: Fragment, spaces: Spaces) -> str | None:
    """Why a well-formed fragment must not reach the learner, which would swallow a NaN in silence."""
    seen, done = spaces.observations, spaces.actions
    for leaf, name in zip(seen.leaves, seen.fields, strict=True):
        values = fragment.observations[name]
        if not (representable(values) if leaf.is_box else (values >= 0) & (values < leaf.counts)).all():
            return f"{leaf.name} is {'not finite' if leaf.is_box else 'out of range'}"
    if not np.isfinite(fragment.rewards).all():
        return "a reward is not finite"
    least, most = _LEAST_LOG_PROB * (done.branches + done.numbers), _MOST_LOG_DENSITY * done.numbers + 1e-3
    if not ((fragment.log_probs >= least) & (fragment.log_probs <= most)).all():
        return "a log-probability is not finite, or is not that of a sampled action"
    if not (np.abs(fragment.memory) < MAX_SAMPLE).all():
        return "the memory is out of range"
    choices, numbers = np.hsplit(fragment.actions, [done.branches])
    if not (((choices >= 0) & (choices < done.counts)).all() and (np.abs(numbers) < MAX_SAMPLE).all()):
        return "an action is out of range"
    chosen = choices.astype(np.int64) + done.offsets
    if fragment.masks is not None and not np.take_along_axis(fragment.masks, chosen, axis=1).all():
        return "an action is forbidden by its own mask"
    return None


def representable(values: Array) -> Array:
    """True where a value is finite as the float32 that the model computes with."""
    within: Array = np.abs(values) <= _MAX_FLOAT32 if values.dtype == np.float64 else np.isfinite(values)
    return within
