"""The steps that a game has played, and their grouping into fragments."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rl_shared.packing import Array
from rl_shared.rollouts.fragment import Fragment
from rl_shared.spaces import images
from rl_shared.spaces.layout import ObservationLayout, Spaces


@dataclass(slots=True)
class PendingStep:
    """An action whose next observation is not known yet, with the inputs that it was chosen from.

    The game's thread owns it and adds rewards to it. It does not change after it becomes part of a `Step`.
    """

    run: bytes | None
    """The run whose policy chose the action. It is None for a random action or a demonstration."""
    version: int
    observation: bytes
    """The bytes of one observation record."""
    memory: Array
    """[memory size]: the model's recurrent state before this step."""
    mask: Array | None
    """[choices], true where a choice was legal."""
    sample: Array
    """[branches + numbers]: the action as it was sampled, before scaling and clipping."""
    log_prob: float
    layout: ObservationLayout | None = None
    """That of the step's records. By the time it is uploaded, the model may take images at other sizes."""
    reward: float = 0.0
    demonstrated: bool = False


class Step(NamedTuple):
    """An action and the observation that followed it. It is immutable, so any thread may read it.

    A step does not depend on its neighbours, so any step can be dropped.
    """

    episode: int
    position: int
    """The index of the step within its episode."""
    decision: PendingStep
    next_observation: bytes
    terminated: bool


def to_fragments(steps: Iterable[Step], spaces: Spaces, memory_grid: float = 0.0) -> list[Fragment]:
    """Groups interleaved steps into fragments: consecutive steps of one episode and one version.

    If `memory_grid` is not 0, memories are rounded to multiples of it so that they compress better.
    """
    groups: list[list[Step]] = []
    latest: dict[int, list[Step]] = {}
    for step in steps:
        group = latest.get(step.episode)
        if not group or (group[-1].position + 1, group[-1].decision.version) != (
            step.position,
            step.decision.version,
        ):
            group = latest[step.episode] = []
            groups.append(group)
        group.append(step)
    return [_fragment(group, spaces, memory_grid) for group in groups]


def _at_size(record: bytes, layout: ObservationLayout | None, spaces: Spaces) -> bytes:
    if layout is None or layout.width == spaces.observations.width:
        return record
    return images.converted(record, layout, spaces.observations)


def _fragment(steps: list[Step], spaces: Spaces, memory_grid: float) -> Fragment:
    decisions = [step.decision for step in steps]
    masks = None
    if any(decision.mask is not None for decision in decisions):
        all_legal = np.ones(spaces.actions.choices, bool)
        masks = np.array([all_legal if d.mask is None else d.mask for d in decisions])
    memory = decisions[0].memory
    if memory_grid:  # Adding zero turns -0.0 into 0.0, which compresses better.
        memory = np.rint(memory / memory_grid) * np.float32(memory_grid) + np.float32(0)
    records = [_at_size(d.observation, d.layout, spaces) for d in decisions]
    records.append(_at_size(steps[-1].next_observation, decisions[-1].layout, spaces))
    return Fragment(
        episode=steps[0].episode,
        start=steps[0].position,
        version=decisions[0].version,
        terminated=steps[-1].terminated,
        observations=np.frombuffer(b"".join(records), spaces.observations.dtype),
        actions=np.array([d.sample for d in decisions]),
        rewards=np.array([d.reward for d in decisions], np.float32),
        log_probs=np.array([d.log_prob for d in decisions], np.float32),
        masks=masks,
        memory=memory,
    )
