"""Chooses which of a run's versions to give up, so that the rest still span the whole run."""

import math
from collections.abc import Callable, Sequence


def least_needed(versions: Sequence[int], worth: Callable[[int], float] = lambda _: 1.0) -> int:
    """Of at least three ascending versions, returns the one that leaves the smallest gap for its age.

    The first and the last always stay. Gaps then grow with the square root of age. If they grew in proportion
    to it, the first half of a run would keep hardly any version.
    """

    def cost(index: int) -> float:
        before, version, after = versions[index - 1 : index + 2]
        return worth(version) * (after - before) / math.sqrt(versions[-1] - before)

    return versions[min(range(1, len(versions) - 1), key=cost)]
