"""Schedules, for settings whose value depends on the number of steps trained."""

import math
import re
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

_FORMAT_HINT = "should be a number, or pairs of steps and value such as [[0, 0.0003], [1000000, 0.0001]]"


@dataclass(frozen=True)
class Schedule:
    """A piecewise linear function of the steps trained. Immutable, so any thread may read it.

    It is constant before the first point and after the last.
    """

    steps: tuple[float, ...]
    values: tuple[float, ...]

    @classmethod
    def parse(cls, given: object, max_value: float = math.inf) -> "Schedule":
        """Parses a number or a list of [steps, value] pairs, either of which may be given as text.

        Pairs may also be written as `0:0.1, 1e6:0`. Values must be from 0 to `max_value`.
        """
        try:
            numbers = [float(word) for word in re.split(r"[\s\[\](),:]+", str(given)) if word]
        except ValueError:
            raise ValueError(_FORMAT_HINT) from None
        if len(numbers) == 1:
            numbers.insert(0, 0)
        elif not numbers or len(numbers) % 2 or not re.search(r":|[\[(]\s*[\[(]", str(given)):
            raise ValueError(_FORMAT_HINT)
        steps, values = tuple(numbers[0::2]), tuple(numbers[1::2])
        if not all(a < b for a, b in pairwise((-1, *steps, math.inf))):
            raise ValueError("should have steps that start at 0 or later, and rise")
        if not all(0 <= value <= max_value and math.isfinite(value) for value in values):
            raise ValueError(f"should be from 0 to {max_value}")
        return cls(steps, values)

    def at(self, steps: int) -> float:
        return float(np.interp(steps, self.steps, self.values))

    def __str__(self) -> str:
        pairs = [[round(steps), value] for steps, value in zip(self.steps, self.values, strict=True)]
        return str(pairs if pairs[1:] else self.values[0])
