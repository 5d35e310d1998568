"""A setting that changes with the steps trained."""

import math
import re
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

_HOW = "should be a number, or pairs of steps and value such as [[0, 0.0003], [1000000, 0.0001]]"


@dataclass(frozen=True)
class Schedule:
    """Straight lines between the points, and level before the first and after the last."""

    steps: tuple[float, ...]
    values: tuple[float, ...]

    @classmethod
    def parse(cls, given: object, most: float = math.inf) -> "Schedule":
        """From a number, nested lists, or either as text. `0:0.1, 1e6:0` is the same as pairs."""
        try:
            numbers = [float(word) for word in re.split(r"[\s\[\](),:]+", str(given)) if word]
        except ValueError:
            raise ValueError(_HOW) from None
        if len(numbers) == 1:
            numbers.insert(0, 0)
        elif not numbers or len(numbers) % 2 or not re.search(r":|[\[(]\s*[\[(]", str(given)):
            raise ValueError(_HOW)
        steps, values = tuple(numbers[0::2]), tuple(numbers[1::2])
        if not all(a < b for a, b in pairwise((-1, *steps, math.inf))):
            raise ValueError("should have steps that start at 0 or later, and rise")
        if not all(0 <= value <= most and math.isfinite(value) for value in values):
            raise ValueError(f"should be from 0 to {most}")
        return cls(steps, values)

    def at(self, steps: int) -> float:
        return float(np.interp(steps, self.steps, self.values))

    def __str__(self) -> str:
        pairs = [[round(steps), value] for steps, value in zip(self.steps, self.values, strict=True)]
        return str(pairs if pairs[1:] else self.values[0])
