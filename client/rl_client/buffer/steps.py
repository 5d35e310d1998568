"""The steps that a game has played, and their grouping into fragments.

A step is a plain tuple of numbers, bytes and other such tuples, which any thread may read. Those are cheap to
cut from a batch and to join for an upload. Python's garbage collector also ignores them. It does not ignore
named tuples, and thousands of those a second would make it stop the game for tens of milliseconds.
"""

from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from rl_shared.packing import Array
from rl_shared.rollouts.fragment import Columns
from rl_shared.spaces import images
from rl_shared.spaces.layout import Spaces
from rl_shared.spaces.resizing import ImageSize

Source = tuple[bytes | None, int, tuple[tuple[Any, ...], ...]]
"""What chose an action: (run, version, image sizes).

The run is `DEMONSTRATED` for a recorded action, and None for a random one. The sizes are the fields of each
`ImageSize` of the step's records. By the time it is uploaded, the model may take images at other sizes.
"""
Decision = tuple[Source, bytes, bytes, bytes | None, bytes, float]
"""An action and what it was chosen from: (source, observation, memory, mask, sample, log-probability).

    observation   one record
    memory        [memory size] float32: the model's recurrent state before this step
    mask          [choices] bool, true where a choice was legal
    sample        [branches + numbers] float32: the action as it was sampled, before scaling and clipping
"""
Step = tuple[Source, bytes, bytes, bytes | None, bytes, float, int, int, bytes, float, bool]
"""A decision's fields, and then: episode, position in the episode, next observation, reward, terminated.

A step does not depend on its neighbours, so any step can be dropped.
"""

DEMONSTRATED = b"demonstrated"

source_of, observation_of, episode_of = itemgetter(0), itemgetter(1), itemgetter(6)


def version_of(step: Step) -> int:
    return step[0][1]


def to_columns(steps: Sequence[Step], spaces: Spaces, memory_grid: float = 0.0) -> Columns:
    """Groups interleaved steps into fragments: consecutive steps of one episode and one version.

    If `memory_grid` is not 0, memories are rounded to multiples of it so that they compress better.
    """
    values: list[Any] = list(chain.from_iterable(steps))
    fields = [values[index :: len(steps[0])] for index in range(len(steps[0]))]
    sources, observations, memories, masks, samples, log_probs = fields[:6]
    episodes, positions, following, rewards, terminated = fields[6:]
    if any(sizes != plain_sizes(spaces.image_sizes) for _, _, sizes in set(sources)):
        observations, following = (_resized(each, sources, spaces) for each in (observations, following))

    order = np.argsort(np.array(episodes, np.int64), kind="stable")
    versions = list(map(itemgetter(1), sources))
    episode, position, version = (np.array(x, np.int64)[order] for x in (episodes, positions, versions))
    is_break = (np.diff(episode) != 0) | (np.diff(position) != 1) | (np.diff(version) != 0)
    starts = np.flatnonzero(np.append(True, is_break))
    lengths = np.diff(starts, append=len(steps))
    firsts, lasts = order[starts].tolist(), order[starts + lengths - 1].tolist()

    # The observation after each fragment is put behind all others, and then moved to its place.
    records = np.frombuffer(
        b"".join([*observations, *(following[i] for i in lasts)]), spaces.observations.dtype
    )
    records = records.take(np.insert(order, starts + lengths, np.arange(len(steps), len(records))))
    choices, is_masked = spaces.actions.choices, np.zeros(len(starts), bool)
    if any(masks):
        is_masked = np.logical_or.reduceat(np.array([each is not None for each in masks])[order], starts)
    sent_masks = [masks[i] or b"\1" * choices for i in order[np.repeat(is_masked, lengths)].tolist()]
    memory = _rows([memories[i] for i in firsts])
    if memory_grid:  # Adding zero turns -0.0 into 0.0, which compresses better.
        memory = np.rint(memory / memory_grid) * np.float32(memory_grid) + np.float32(0)
    headers = episode[starts], position[starts], lengths, version[starts], [terminated[i] for i in lasts]
    return Columns(
        np.column_stack([*headers, is_masked]),
        records,
        _rows(samples)[order],
        np.array(rewards, np.float32)[order],
        np.array(log_probs, np.float32)[order],
        np.frombuffer(b"".join(sent_masks), bool).reshape(len(sent_masks), choices),
        memory,
    )


def plain_sizes(sizes: Sequence[ImageSize]) -> tuple[tuple[Any, ...], ...]:
    """Returns them as a `Source` holds them."""
    return tuple(tuple(vars(each).values()) for each in sizes)


def _rows(floats: list[bytes]) -> Array:
    return np.frombuffer(b"".join(floats), np.float32).reshape(len(floats), -1)


def _resized(records: list[bytes], sources: list[Source], spaces: Spaces) -> list[bytes]:
    full, wanted = spaces.full, spaces.observations
    layouts = {x: full.shrunk([ImageSize(*each) for each in x[2]]).observations for x in set(sources)}
    return [images.converted(record, layouts[x], wanted) for record, x in zip(records, sources, strict=True)]
