"""The steps that a game has made, and the fragments that they form."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rl_shared.fragment import Fragment
from rl_shared.packing import Array


@dataclass(slots=True)
class Choice:
    """An action whose outcome is still open."""

    run: bytes | None
    """None for an action chosen at random, before any policy had arrived."""
    version: int
    observation: Array
    mask: Array | None
    sample: Any
    log_prob: float
    reward: float = 0.0


class Step(NamedTuple):
    """A choice and where it led. A step is whole in itself, so any of them can be skipped."""

    episode: int
    position: int
    choice: Choice
    next_observation: Array
    terminated: bool


def to_fragments(steps: Iterable[Step]) -> list[Fragment]:
    """Sorts interleaved steps into unbroken runs of one episode and one version."""
    runs: list[list[Step]] = []
    latest: dict[int, list[Step]] = {}
    for step in steps:
        run = latest.get(step.episode)
        if not run or (run[-1].position + 1, run[-1].choice.version) != (step.position, step.choice.version):
            run = latest[step.episode] = []
            runs.append(run)
        run.append(step)
    return [_fragment(run) for run in runs]


def _fragment(steps: list[Step]) -> Fragment:
    choices = [step.choice for step in steps]
    masks = None
    if legal := next((len(c.mask) for c in choices if c.mask is not None), 0):
        masks = np.array([np.ones(legal, bool) if c.mask is None else c.mask for c in choices])
    return Fragment(
        episode=steps[0].episode,
        start=steps[0].position,
        version=choices[0].version,
        terminated=steps[-1].terminated,
        observations=np.array([*(c.observation for c in choices), steps[-1].next_observation]),
        actions=np.array([c.sample for c in choices]),
        rewards=np.array([c.reward for c in choices], np.float32),
        log_probs=np.array([c.log_prob for c in choices], np.float32),
        masks=masks,
    )
