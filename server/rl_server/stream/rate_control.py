"""Finds the coarsest quantiser, and so the fewest bytes, that keeps the replica close to the learner."""

import math
from collections.abc import Callable
from typing import TypeVar

_Delta = TypeVar("_Delta")

_MIN_UPDATE_KL = 1e-4
"""A learner that has all but stopped is not worth following more closely than one that moves this much."""
_MAX_UPDATE_KL = 0.05
"""After a leap, such as a warm start, a share of it would still leave the replica far off."""
_SMOOTHING = 0.3
_MAX_TRIALS = 8
_CLOSE_ENOUGH = 1.12
_FINEST, _COARSEST = 1e-5, 1.0


class RateControl:
    def __init__(self, kl_fraction: float) -> None:
        self._kl_fraction = kl_fraction
        self._update_kl: float | None = None
        self._coarseness = 0.005

    def choose(
        self, quantise: Callable[[float], _Delta], measure: Callable[[_Delta], float], update_kl: float
    ) -> _Delta:
        """From the last delta's coarseness, doubles or halves to bracket the target, then bisects."""
        update_kl = min(update_kl, _MAX_UPDATE_KL)
        usual = update_kl if self._update_kl is None else self._update_kl
        self._update_kl = usual + _SMOOTHING * (update_kl - usual)
        target = self._kl_fraction * max(self._update_kl, _MIN_UPDATE_KL)

        trials: list[tuple[float, float, _Delta]] = []
        fine, coarse, coarseness = 0.0, math.inf, self._coarseness
        while len(trials) < _MAX_TRIALS and coarse > _CLOSE_ENOUGH * fine:
            candidate = quantise(coarseness)
            kl = measure(candidate)
            trials.append((coarseness, kl, candidate))
            fine, coarse = (coarseness, coarse) if kl <= target else (fine, coarseness)
            step = coarse / 2 if not fine else 2 * fine if coarse == math.inf else math.sqrt(fine * coarse)
            coarseness = min(max(step, _FINEST), _COARSEST)

        # Where the target is out of reach, finer steps only buy bytes: settle for nearly the best KL seen.
        best = min(kl for _, kl, _ in trials)
        enough = target if best <= target else 1.25 * best
        self._coarseness, _, chosen = max((t for t in trials if t[1] <= enough), key=lambda t: t[0])
        return chosen
