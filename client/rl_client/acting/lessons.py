"""Draws each episode's parameters from the lesson that the server has set."""

import copy
from typing import Any, NamedTuple

import numpy as np

from rl_shared.errors import ProtocolError
from rl_shared.protocol.messages import MAX_PARAMETER, Lesson


class Draw(NamedTuple):
    """The parameters of one game. Its episodes share them."""

    lesson: int | None
    parameters: dict[str, Any]


def checked(lesson: Lesson | None) -> Lesson | None:
    """Raises `ProtocolError` for a lesson that `draw` could not use."""
    for name, bounds in lesson.ranges.items() if lesson else ():
        are_numbers = all(type(each) in (int, float) and abs(each) <= MAX_PARAMETER for each in bounds)
        if not (len(bounds) == 2 and are_numbers and bounds[0] <= bounds[1]):
            raise ProtocolError(f"the range of the parameter {name!r:.80} must be two numbers, lowest first")
    return lesson


def draw(lesson: Lesson | None, rng: np.random.Generator) -> Draw:
    """A range of two whole numbers gives a whole number, and includes both of its ends."""
    if lesson is None:
        return Draw(None, {})
    parameters = copy.deepcopy(lesson.fixed)
    for name, (low, high) in lesson.ranges.items():
        is_whole = isinstance(low, int) and isinstance(high, int)
        parameters[name] = int(rng.integers(low, high + 1)) if is_whole else float(rng.uniform(low, high))
    return Draw(lesson.number, parameters)
