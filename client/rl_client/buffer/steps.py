"""The steps that a game has made, and the fragments that they form."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rl_shared.packing import Array
from rl_shared.rollouts.fragment import Fragment
from rl_shared.spaces.layout import Spaces


@dataclass(slots=True)
class PendingStep:
    """An action whose outcome is still open."""

    run: bytes | None
    """None for an action chosen at random before any policy had arrived, or chosen elsewhere."""
    version: int
    observation: bytes
    memory: Array
    mask: Array | None
    sample: Array
    log_prob: float
    reward: float = 0.0
    demonstrated: bool = False


class Step(NamedTuple):
    """A choice and where it led. A step is whole in itself, so any of them can be skipped."""

    episode: int
    position: int
    choice: PendingStep
    next_observation: bytes
    terminated: bool


def to_fragments(steps: Iterable[Step], spaces: Spaces, memory_grid: float = 0.0) -> list[Fragment]:
    """Sorts interleaved steps into unbroken runs of one episode and one version."""
    runs: list[list[Step]] = []
    latest: dict[int, list[Step]] = {}
    for step in steps:
        run = latest.get(step.episode)
        if not run or (run[-1].position + 1, run[-1].choice.version) != (step.position, step.choice.version):
            run = latest[step.episode] = []
            runs.append(run)
        run.append(step)
    return [_fragment(run, spaces, memory_grid) for run in runs]


def _fragment(steps: list[Step], spaces: Spaces, memory_grid: float) -> Fragment:
    choices = [step.choice for step in steps]
    masks = None
    if any(choice.mask is not None for choice in choices):
        free = np.ones(spaces.actions.choices, bool)
        masks = np.array([free if c.mask is None else c.mask for c in choices])
    memory = choices[0].memory
    if memory_grid:  # Adding zero turns -0.0 into 0.0, which compresses better.
        memory = np.rint(memory / memory_grid) * np.float32(memory_grid) + np.float32(0)
    records = b"".join([*(c.observation for c in choices), steps[-1].next_observation])
    return Fragment(
        episode=steps[0].episode,
        start=steps[0].position,
        version=choices[0].version,
        terminated=steps[-1].terminated,
        observations=np.frombuffer(records, spaces.observations.dtype),
        actions=np.array([c.sample for c in choices]),
        rewards=np.array([c.reward for c in choices], np.float32),
        log_probs=np.array([c.log_prob for c in choices], np.float32),
        masks=masks,
        memory=memory,
    )
