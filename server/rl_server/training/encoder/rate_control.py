"""Chooses each delta's quantisation step size, to keep the replica close to the learner in the fewest bytes.

The KL that matters is on held-out states, which a delta was not fitted to, and those arrive only with the
next batch. So this is a feedback loop that runs one update late: an integral controller on the logarithm of
the step size, and another on that of the damping. Nearly every delta needs only one candidate.
"""

import math
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from rl_server.training.encoder.low_rank import marginal_kl_per_byte

_MIN_UPDATE_KL = 1e-4
"""A learner that has nearly stopped is tracked no more closely than one whose updates have this KL."""
_OUTLIER_KL, _OUTLIER_FACTOR = 0.05, 3.0
"""An update's KL is clipped to the larger of this KL and this multiple of the average. After an outlier such
as a warm start, a fraction of the unclipped KL would leave the replica far from the learner."""
_SMOOTHING = 0.2
"""The weight of the newest update in the exponential moving average of the updates' KL."""
_GAIN = 0.2
_MAX_RETRIES = 5
_MIN_STEP_SIZE, _MAX_STEP_SIZE = 1e-5, 1.0
_MIN_DAMPING, _MAX_DAMPING = 2.5, 10.0
"""Even where the sample represents new states well, less damping makes deltas larger for the same KL."""
_EXPECTED_KL_RATIO = 3.0
"""The usual ratio of a delta's KL on held-out states to its KL on the sample."""
_MIN_KL_REDUCTION = 0.05
"""The step size stops shrinking once twice the bytes could not remove this share of the KL. The remaining KL
is treated as irreducible."""


class _CandidateLike(Protocol):
    """What rate control reads of a `coder.Candidate`."""

    @property
    def data(self) -> bytes: ...
    @property
    def kl(self) -> float: ...


_Candidate = TypeVar("_Candidate", bound=_CandidateLike)


class RateControl:
    """Steers the held-out KL of deltas to `kl_fraction` of an update's KL. The training thread owns it."""

    def __init__(self, kl_fraction: float) -> None:
        self.step_size = 0.01
        """The quantisation step size of all matrices. A larger one gives fewer bytes and a higher KL."""
        self.damping = _MIN_DAMPING
        """The damping of the K-FAC factors. It rises while deltas overfit the sample."""
        self._kl_fraction = kl_fraction
        self._mean_update_kl: float | None = None
        self._fitted_kl: float | None = None
        """The last delta's KL on the sample that it was fitted to."""
        self._over_budget = False
        """Whether the last delta exceeded its budget at `step_size`."""
        self._saturated = False
        """Whether more bytes would hardly have lowered the last delta's KL."""

    def state(self) -> list[float]:
        """Returns the numbers that a checkpoint stores, with NaN for None."""
        kls = (math.nan if kl is None else kl for kl in (self._mean_update_kl, self._fitted_kl))
        return [self.step_size, self.damping, self._over_budget, self._saturated, *kls]

    def restore(self, state: Sequence[float], *, evaluate_last_delta: bool) -> None:
        """Loads `state`. Without `evaluate_last_delta`, the next `observe` ignores its held-out KL."""
        self.step_size, self.damping, over_budget, saturated, *kls = state
        self._over_budget, self._saturated = bool(over_budget), bool(saturated)
        self._mean_update_kl, fitted_kl = (None if math.isnan(kl) else kl for kl in kls)
        self._fitted_kl = fitted_kl if evaluate_last_delta else None

    @property
    def target_kl(self) -> float:
        """The held-out KL that a delta should leave between the learner and the replica."""
        return self._kl_fraction * max(self._mean_update_kl or 0.0, _MIN_UPDATE_KL)

    def observe(self, update_kl: float, held_out_kl: float) -> None:
        """Adjusts the controllers, given the last update's KL and the held-out KL that its delta left."""
        if self._fitted_kl is not None and not self._over_budget:
            slack = max(1 - held_out_kl / self.target_kl, -3)
            # Finer steps cannot remove an error that the sample does not show. They would only overfit.
            if slack > 0 or (self._fitted_kl > 0.05 * self.target_kl and not self._saturated):
                step_size = self.step_size * math.exp(_GAIN * slack)
                self.step_size = _clamp(step_size, _MIN_STEP_SIZE, _MAX_STEP_SIZE)
            if held_out_kl > 0.1 * self.target_kl:
                overfit = min(held_out_kl / (_EXPECTED_KL_RATIO * self._fitted_kl + 1e-12) - 1, 2)
                self.damping = _clamp(self.damping * math.exp(_GAIN * overfit), _MIN_DAMPING, _MAX_DAMPING)
        update_kl = min(update_kl, max(_OUTLIER_KL, _OUTLIER_FACTOR * (self._mean_update_kl or 0.0)))
        mean = update_kl if self._mean_update_kl is None else self._mean_update_kl
        self._mean_update_kl = mean + _SMOOTHING * (update_kl - mean)

    def choose(self, build: Callable[[float], _Candidate], budget_bytes: float) -> _Candidate:
        """Returns the candidate to send. `build` makes a candidate from a step size.

        The step size is lowered while even the KL on the sample is far above the target. Coarsening to meet
        the budget applies to this delta alone.
        """
        best = build(self.step_size)
        for _ in range(_MAX_RETRIES):
            if best.kl <= 1.5 * self.target_kl or len(best.data) >= budget_bytes or self._is_saturated(best):
                break
            step_size = max(self.step_size * max(self.target_kl / best.kl, 0.25), _MIN_STEP_SIZE)
            if (finer := build(step_size)).kl > 0.95 * best.kl and len(finer.data) > 1.5 * len(best.data):
                break
            self.step_size, best = step_size, finer
        self._over_budget, self._saturated = len(best.data) > budget_bytes, self._is_saturated(best)
        # The budget may not raise the KL above that of a whole update. Such a replica would be worse than one
        # that arrives an update late.
        best = fit_to_budget(build, best, self.step_size, budget_bytes, self.target_kl / self._kl_fraction)
        self._fitted_kl = best.kl
        return best

    def _is_saturated(self, candidate: _CandidateLike) -> bool:
        return len(candidate.data) * marginal_kl_per_byte(self.step_size) < _MIN_KL_REDUCTION * candidate.kl


def fit_to_budget(
    build: Callable[[float], _Candidate],
    best: _Candidate,
    step_size: float,
    budget_bytes: float,
    max_kl: float,
) -> _Candidate:
    """Raises the step size from that of `best` until a candidate fits the budget, and returns the candidate.

    The search also ends after a few tries, or before the KL would exceed `max_kl`, so the result may not fit.
    """
    for _ in range(_MAX_RETRIES):
        if len(best.data) <= budget_bytes:
            break
        factor = _clamp(len(best.data) / budget_bytes, 1.3, 2.0 if max_kl < math.inf else 4.0)
        if (coarser := build(step_size * factor)).kl > max_kl:
            break
        best, step_size = coarser, step_size * factor
    return best


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
