"""Fragments (consecutive steps of one episode) and their encoding, which has one column for each field."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rl_shared.errors import ProtocolError
from rl_shared.packing import Array, PlaneReader, compress, decompress, to_planes
from rl_shared.rollouts import observation_codec
from rl_shared.rollouts.observation_codec import EXACT
from rl_shared.spaces.layout import Spaces

MAX_BYTES = 24 << 20
"""The most that the fragments of one upload may take before compression."""
MAX_STEPS = 4096
"""The most steps in one upload."""
_MAX_FLOAT32 = float(np.finfo(np.float32).max)
MAX_SAMPLE = 1e6
"""A Gaussian sample or an element of a memory is valid only if its magnitude is below this."""
_MIN_LOG_PROB, _MAX_LOG_DENSITY = -100.0, 10.0
"""The valid log-probabilities for each component of an action. No real policy gives one outside them."""


@dataclass(frozen=True, eq=False)
class Fragment:
    """Consecutive steps of one episode. It is not changed after construction, so any thread may read it."""

    episode: int
    start: int
    """The index of the first step within the episode."""
    version: int
    """The version that chose the actions. In a joined fragment, it is the version of the first step."""
    terminated: bool
    """Whether the last observation is terminal. It is False after a time limit, or if the episode goes on."""
    observations: Array
    """[steps + 1] records: the observation before each action, then the one after the last action."""
    actions: Array
    """[steps, branches + numbers] float32 samples, before scaling and clipping."""
    rewards: Array
    """[steps] float32."""
    log_probs: Array
    """[steps] float32: the log-probability of each action under the replica that chose it."""
    masks: Array | None
    """[steps, choices], true where a choice was legal."""
    memory: Array
    """[memory size]: the model's recurrent state before the first step. It is empty if the model has none."""
    quality: int = EXACT
    """The lowest quality at which any of its pictures has travelled."""

    @property
    def steps(self) -> int:
        return len(self.rewards)

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, np.ndarray))


class Summary(NamedTuple):
    """A fragment's place in its episode, and the sum of its rewards. Any thread may read it."""

    episode: int
    start: int
    steps: int
    terminated: bool
    total: float


def joined_masks(fragments: Sequence[Fragment]) -> Array | None:
    """Concatenates the fragments' masks to [steps, choices], or returns None if no fragment has masks.

    Every choice is legal in the steps of a fragment that has no masks.
    """
    choices = max((f.masks.shape[1] for f in fragments if f.masks is not None), default=0)
    if not choices:
        return None
    return np.concatenate(
        [np.ones((f.steps, choices), bool) if f.masks is None else f.masks for f in fragments]
    )


class Columns(NamedTuple):
    """The fragments of one upload, end to end, with no object for each. Any thread may read it."""

    headers: Array
    """[fragments, 6]: episode, start, steps, version, terminated, and whether the fragment has masks."""
    observations: Array
    """[steps + fragments] records."""
    actions: Array
    rewards: Array
    log_probs: Array
    masks: Array
    """[steps, choices], with only the steps of fragments that have masks."""
    memories: Array
    """[fragments, memory size]"""

    def encode(self, spaces: Spaces, quality: int = EXACT) -> bytes:
        """Returns the compressed data of an upload. docs/protocol.md gives the format.

        Below the quality `EXACT`, pictures lose detail.
        """
        choices, numbers = np.hsplit(self.actions, [spaces.actions.branches])
        columns = [
            np.array([len(self.headers)], np.uint32),
            self.headers.astype(np.uint32),
            *observation_codec.pack(self.observations, spaces.observations, quality),
            choices.astype(np.int32),
            numbers,
            self.rewards,
            self.log_probs,
            self.masks,
            self.memories,
        ]
        return compress(to_planes(columns))

    def split(self, quality: int = EXACT) -> list[Fragment]:
        # The parts are copied, because a view of one short fragment would keep the whole upload in memory.
        fragments, first, first_mask = [], 0, 0
        for i, (episode, start, steps, version, terminated, masked) in enumerate(self.headers.tolist()):
            own = slice(first, first := first + steps)
            masks = self.masks[first_mask : (first_mask := first_mask + steps)].copy() if masked else None
            fragments.append(
                Fragment(
                    *(episode, start, version, terminated != 0),
                    observations=self.observations[own.start + i : own.stop + i + 1].copy(),
                    actions=self.actions[own].copy(),
                    rewards=self.rewards[own].copy(),
                    log_probs=self.log_probs[own].copy(),
                    masks=masks,
                    memory=self.memories[i].copy(),
                    quality=quality,
                )
            )
        return fragments


def encode(fragments: Sequence[Fragment], spaces: Spaces, quality: int = EXACT) -> bytes:
    """Does what `Columns.encode` does, for separate fragments."""
    if not fragments:
        return b""
    headers = [(f.episode, f.start, f.steps, f.version, f.terminated, f.masks is not None) for f in fragments]
    return Columns(
        np.array(headers),
        np.concatenate([f.observations for f in fragments]),
        np.concatenate([f.actions for f in fragments]),
        np.concatenate([f.rewards for f in fragments]),
        np.concatenate([f.log_probs for f in fragments]),
        np.concatenate([f.masks for f in fragments if f.masks is not None] or [np.zeros(0, bool)]),
        np.stack([f.memory for f in fragments]),
    ).encode(spaces, quality)


def decode(data: bytes, spaces: Spaces, memory_size: int) -> list[Fragment]:
    """Decodes the data of one upload, or raises `ProtocolError`. `invalid_reason` checks the values."""
    if not data:
        return []
    reader = PlaneReader(decompress(data, MAX_BYTES))
    headers, action_layout = _read_headers(reader), spaces.actions
    lengths, masked = headers[:, 2], headers[:, 5] != 0
    count, steps = len(headers), int(lengths.sum())
    if masked.any() and not action_layout.choices:
        raise ProtocolError("Box actions have no masks")
    records, quality = observation_codec.unpack(reader, steps + count, spaces.observations, MAX_BYTES)
    samples = (
        reader.take(np.int32, steps, action_layout.branches),
        reader.take(np.float32, steps, action_layout.numbers),
    )
    columns = Columns(
        headers,
        records,
        actions=np.hstack(samples).astype(np.float32),
        rewards=reader.take(np.float32, steps),
        log_probs=reader.take(np.float32, steps),
        masks=reader.take(np.uint8, int(lengths[masked].sum()), action_layout.choices) != 0,
        memories=reader.take(np.float32, count, memory_size),
    )
    reader.finish()
    return columns.split(quality)


def summaries(data: bytes, spaces: Spaces, memory_size: int) -> list[Summary]:
    """Describes an upload's fragments without decoding their observations. May raise `ProtocolError`."""
    headers = _read_headers(PlaneReader(planes := decompress(data, MAX_BYTES)))
    lengths, masked = headers[:, 2], headers[:, 5] != 0
    steps = int(lengths.sum())
    # Only arrays of known sizes follow the rewards, so those are found from the end.
    tail = 8 * steps + int(lengths[masked].sum()) * spaces.actions.choices + 4 * len(headers) * memory_size
    rewards = PlaneReader(planes[-tail:]).take(np.float32, steps)
    with np.errstate(invalid="ignore"):
        totals = np.add.reduceat(rewards.astype(np.float64), lengths.cumsum() - lengths)
    return [
        Summary(episode, start, length, terminated != 0, total)
        for (episode, start, length, _, terminated, _), total in zip(
            headers.tolist(), totals.tolist(), strict=True
        )
    ]


def _read_headers(reader: PlaneReader) -> Array:
    headers = reader.take(np.uint32, int(reader.take(np.uint32, 1)[0]), 6).astype(np.int64)
    if not (1 <= headers[:, 2].sum() <= MAX_STEPS and headers[:, 2].all()):
        raise ProtocolError(f"an upload holds 1 to {MAX_STEPS} steps, and each fragment at least one")
    return headers


def invalid_reasons(fragments: Sequence[Fragment], spaces: Spaces) -> list[str | None]:
    """Returns the `invalid_reason` of each. They are first checked as one, which is far faster for many."""
    if len(fragments) > 2:
        arrays = "observations", "actions", "rewards", "log_probs", "memory"
        joined: dict[str, Any] = {name: np.concatenate([vars(f)[name] for f in fragments]) for name in arrays}
        if not invalid_reason(Fragment(0, 0, 0, False, masks=joined_masks(fragments), **joined), spaces):
            return [None] * len(fragments)
    return [invalid_reason(each, spaces) for each in fragments]


def invalid_reason(fragment: Fragment, spaces: Spaces) -> str | None:
    """Returns why a decoded fragment's values must not be trained on, or None if they are valid.

    The learner does not check them itself, and would train on a NaN without any error.
    """
    observation_layout, action_layout = spaces.observations, spaces.actions
    for leaf, name in zip(observation_layout.leaves, observation_layout.fields, strict=True):
        # Nothing reads the observation after a termination, so it may hold anything.
        values = fragment.observations[name][: -1 if fragment.terminated else None]
        if not (representable(values) if leaf.is_box else (values >= 0) & (values < leaf.counts)).all():
            return f"{leaf.name} is {'not finite' if leaf.is_box else 'out of range'}"
    if not np.isfinite(fragment.rewards).all():
        return "a reward is not finite"
    lowest, highest = (
        _MIN_LOG_PROB * (action_layout.branches + action_layout.numbers),
        _MAX_LOG_DENSITY * action_layout.numbers + 1e-3,
    )
    if not ((fragment.log_probs >= lowest) & (fragment.log_probs <= highest)).all():
        return "a log-probability is not finite, or is not that of a sampled action"
    if not (np.abs(fragment.memory) < MAX_SAMPLE).all():
        return "the memory is out of range"
    choices, numbers = np.hsplit(fragment.actions, [action_layout.branches])
    if not (
        ((choices >= 0) & (choices < action_layout.counts)).all() and (np.abs(numbers) < MAX_SAMPLE).all()
    ):
        return "an action is out of range"
    chosen = choices.astype(np.int64) + action_layout.offsets
    if fragment.masks is not None and not np.take_along_axis(fragment.masks, chosen, axis=1).all():
        return "an action is forbidden by its own mask"
    return None


def representable(values: Array) -> Array:
    """Returns a mask that is true where a value is finite as a float32, which the model computes in."""
    is_wider = values.dtype.kind == "f" and values.itemsize > 4
    within: Array = np.abs(values) <= _MAX_FLOAT32 if is_wider else np.isfinite(values)
    return within
