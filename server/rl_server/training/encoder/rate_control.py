"""Chooses each delta's coarseness: the fewest bytes that keep the replica close to the learner.

What counts is the KL on states that a delta was not fitted to, and those come only with the next batch. So
this is a feedback loop that runs one update late, and nearly every delta takes a single draft.
"""

import math
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from rl_server.training.encoder.low_rank import kl_per_byte

_MIN_UPDATE_KL = 1e-4
"""A learner that has all but stopped is not worth following more closely than one that moves this much."""
_LEAP_KL, _LEAP_FACTOR = 0.05, 3.0
"""An update past this KL and this many usual ones, such as a warm start, counts for no more than that. A
share of all of it would leave the replica far off."""
_SMOOTHING = 0.2
_GAIN = 0.2
_MAX_REDRAFTS = 5
_FINEST, _COARSEST = 1e-5, 1.0
_MIN_CAUTION, _MAX_CAUTION = 2.5, 10.0
"""Even where the sample fits new states well, less than this makes deltas larger for the same KL."""
_USUAL_GAP = 3.0
"""Of the KL on new states to the KL on the sample."""
_LEAST_MENDED = 0.05
"""Steps get no finer once twice the bytes could not mend this share of the KL. The rest is out of reach."""


class _Drafted(Protocol):
    @property
    def data(self) -> bytes: ...
    @property
    def kl(self) -> float: ...


_Draft = TypeVar("_Draft", bound=_Drafted)


class RateControl:
    def __init__(self, kl_fraction: float) -> None:
        self.coarseness = 0.01
        self.caution = _MIN_CAUTION
        """How far the coder should distrust its sample. It rises while deltas do much worse on new states."""
        self._kl_fraction = kl_fraction
        self._update_kl: float | None = None
        self._fitted_kl: float | None = None
        self._starved = self._spent = False

    def state(self) -> list[float]:
        kls = (math.nan if kl is None else kl for kl in (self._update_kl, self._fitted_kl))
        return [self.coarseness, self.caution, self._starved, self._spent, *kls]

    def restore(self, state: Sequence[float], *, judge_last: bool) -> None:
        self.coarseness, self.caution, starved, spent, *kls = state
        self._starved, self._spent = bool(starved), bool(spent)
        self._update_kl, fitted_kl = (None if math.isnan(kl) else kl for kl in kls)
        self._fitted_kl = fitted_kl if judge_last else None

    @property
    def target(self) -> float:
        return self._kl_fraction * max(self._update_kl or 0.0, _MIN_UPDATE_KL)

    def observe(self, update_kl: float, unseen_kl: float) -> None:
        """The KL of the last update, and the KL that its delta has turned out to leave."""
        if self._fitted_kl is not None and not self._starved:
            slack = max(1 - unseen_kl / self.target, -3)
            # Finer steps cannot mend what the sample does not show. They would only fit it more closely.
            if slack > 0 or (self._fitted_kl > 0.05 * self.target and not self._spent):
                self.coarseness = _within(self.coarseness * math.exp(_GAIN * slack), _FINEST, _COARSEST)
            if unseen_kl > 0.1 * self.target:
                excess = min(unseen_kl / (_USUAL_GAP * self._fitted_kl + 1e-12) - 1, 2)
                self.caution = _within(self.caution * math.exp(_GAIN * excess), _MIN_CAUTION, _MAX_CAUTION)
        update_kl = min(update_kl, max(_LEAP_KL, _LEAP_FACTOR * (self._update_kl or 0.0)))
        usual = update_kl if self._update_kl is None else self._update_kl
        self._update_kl = usual + _SMOOTHING * (update_kl - usual)

    def choose(self, draft: Callable[[float], _Draft], budget_bytes: float) -> _Draft:
        best = draft(self.coarseness)
        for _ in range(_MAX_REDRAFTS):
            if best.kl <= 1.5 * self.target or len(best.data) >= budget_bytes or self._is_spent(best):
                break
            coarseness = max(self.coarseness * max(self.target / best.kl, 0.25), _FINEST)
            if (finer := draft(coarseness)).kl > 0.95 * best.kl and len(finer.data) > 1.5 * len(best.data):
                break
            self.coarseness, best = coarseness, finer
        self._starved, self._spent = len(best.data) > budget_bytes, self._is_spent(best)
        # A replica that is more than an update away would be worse than one that comes an update late.
        best = squeezed(draft, best, self.coarseness, budget_bytes, self.target / self._kl_fraction)
        self._fitted_kl = best.kl
        return best

    def _is_spent(self, draft: _Drafted) -> bool:
        return len(draft.data) * kl_per_byte(self.coarseness) < _LEAST_MENDED * draft.kl


def squeezed(
    draft: Callable[[float], _Draft], best: _Draft, coarseness: float, budget_bytes: float, most_kl: float
) -> _Draft:
    """Coarsens `best` until it fits the budget, or the next step would pass `most_kl`."""
    for _ in range(_MAX_REDRAFTS):
        if len(best.data) <= budget_bytes:
            break
        step = _within(len(best.data) / budget_bytes, 1.3, 2.0 if most_kl < math.inf else 4.0)
        if (coarser := draft(coarseness * step)).kl > most_kl:
            break
        best, coarseness = coarser, coarseness * step
    return best


def _within(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)
