"""The steps that a game has played, and their grouping into fragments.

A step holds its arrays as bytes. Those are cheap to cut from a batch and to join for an upload.
"""

from collections.abc import Sequence
from itertools import compress
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from rl_shared.rollouts.fragment import Columns
from rl_shared.spaces import images
from rl_shared.spaces.layout import ObservationLayout, Spaces


class Decision(NamedTuple):
    """An action, with the inputs that it was chosen from. It is immutable, so any thread may read it."""

    run: bytes | None
    """The run whose policy chose the action. It is None for a random action or a demonstration."""
    version: int
    observation: bytes
    """One observation record."""
    memory: bytes
    """[memory size] float32: the model's recurrent state before this step."""
    mask: bytes | None
    """[choices] bool, true where a choice was legal."""
    sample: bytes
    """[branches + numbers] float32: the action as it was sampled, before scaling and clipping."""
    log_prob: float
    layout: ObservationLayout | None = None
    """That of the step's records. By the time it is uploaded, the model may take images at other sizes."""
    demonstrated: bool = False


class Step(NamedTuple):
    """An action and what followed it. It is immutable, so any thread may read it.

    A step does not depend on its neighbours, so any step can be dropped.
    """

    episode: int
    position: int
    """The index of the step within its episode."""
    decision: Decision
    next_observation: bytes
    terminated: bool
    reward: float = 0.0


episode_of = itemgetter(0)


def to_columns(steps: Sequence[Step], spaces: Spaces, memory_grid: float = 0.0) -> Columns:
    """Groups interleaved steps into fragments: consecutive steps of one episode and one version.

    If `memory_grid` is not 0, memories are rounded to multiples of it so that they compress better.
    """
    count, in_order = len(steps), sorted(steps, key=episode_of)
    episodes, positions, decisions, following, terminated, rewards = zip(*in_order, strict=True)
    _, versions, observations, memories, masks, samples, log_probs, layouts, _ = zip(*decisions, strict=True)
    if any(_needs_resizing(layout, spaces) for layout in set(layouts)):
        observations, following = (_resized(each, layouts, spaces) for each in (observations, following))

    episode, position, version = (np.fromiter(x, np.int64, count) for x in (episodes, positions, versions))
    is_break = (np.diff(episode) != 0) | (np.diff(position) != 1) | (np.diff(version) != 0)
    firsts = np.flatnonzero(np.append(True, is_break))
    lengths = np.diff(firsts, append=count)

    records: list[bytes] = []
    is_terminated, is_masked, first_memories = [], [], []
    for first, end in zip(firsts.tolist(), (firsts + lengths).tolist(), strict=True):
        records += observations[first:end]
        records.append(following[end - 1])
        is_terminated.append(terminated[end - 1])
        is_masked.append(any(masks[first:end]))
        first_memories.append(memories[first])

    choices = spaces.actions.choices
    sent_masks = [mask or b"\1" * choices for mask in compress(masks, np.repeat(is_masked, lengths).tolist())]
    memory = np.frombuffer(b"".join(first_memories), np.float32).reshape(len(firsts), -1)
    if memory_grid:  # Adding zero turns -0.0 into 0.0, which compresses better.
        memory = np.rint(memory / memory_grid) * np.float32(memory_grid) + np.float32(0)
    return Columns(
        np.column_stack(
            [episode[firsts], position[firsts], lengths, version[firsts], is_terminated, is_masked]
        ),
        np.frombuffer(b"".join(records), spaces.observations.dtype),
        np.frombuffer(b"".join(samples), np.float32).reshape(count, -1),
        np.fromiter(rewards, np.float32, count),
        np.fromiter(log_probs, np.float32, count),
        np.frombuffer(b"".join(sent_masks), bool).reshape(len(sent_masks), choices),
        memory,
    )


def _needs_resizing(layout: ObservationLayout | None, spaces: Spaces) -> bool:
    return layout is not None and layout.width != spaces.observations.width


def _resized(
    records: Sequence[bytes], layouts: Sequence[ObservationLayout], spaces: Spaces
) -> tuple[bytes, ...]:
    return tuple(
        images.converted(record, layout, spaces.observations) if _needs_resizing(layout, spaces) else record
        for record, layout in zip(records, layouts, strict=True)
    )
