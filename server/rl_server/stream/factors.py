"""One matrix's residual as a few integer rank-one terms, chosen where they lower the KL most.

For a residual R [rows, columns], the KL between the two policies is about power * tr(G R A R') / 2. G and A
say which directions of the rows and of the columns the policy feels. Both are far from round, so a handful of
directions carry nearly all the KL, however large R is in plain norm.

G and A are only ever applied, through their samples, so the cost grows with R's size and no faster.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_RANK = 32
_SPARE_RANK = 8
_ITERATIONS = 3
_DAMPING = 0.03
"""Added to A and G as a share of their mean diagonal, for the states that the sample missed."""
_WORTH = 0.02
"""A term is sent only if it removes this much error, in units of coarseness squared, for each integer."""
_ROUND_UP_FROM = 0.6
"""A slight dead zone: zeros are the cheapest integers."""
_MAX_INTEGER = 2**15
_TINY = 1e-30


class Sensitivity(NamedTuple):
    """G and A are the second moments of these samples, scaled to a mean diagonal of 1."""

    rows: Tensor
    """[n, rows]"""
    columns: Tensor
    """[n, columns]"""
    power: float
    """The mean Fisher information of one element."""


class _Metric:
    def __init__(self, samples: Tensor) -> None:
        # By the largest first, so that a nearly deterministic policy does not underflow float32.
        samples = samples / (samples.abs().max() + _TINY)
        self._samples = samples / math.sqrt(len(samples) * float(samples.square().mean()) + _TINY)

    def __call__(self, vectors: Tensor) -> Tensor:
        return self._samples.T @ (self._samples @ vectors) + _DAMPING * vectors


class Factoriser:
    """Finds the directions once, so that trying several coarsenesses is cheap."""

    def __init__(self, residual: Tensor, sensitivity: Sensitivity) -> None:
        self._residual = residual
        self._power = sensitivity.power + _TINY
        self._g, a = _Metric(sensitivity.rows), _Metric(sensitivity.columns)

        # Subspace iteration towards the top eigenvectors of R A R' G, which are the best left factors.
        basis = residual @ a(torch.randn(residual.shape[1], min(_MAX_RANK + _SPARE_RANK, *residual.shape)))
        for _ in range(_ITERATIONS):
            basis = residual @ a(residual.T @ self._g(torch.linalg.qr(basis).Q))
        basis = torch.linalg.qr(basis).Q
        lower = torch.linalg.cholesky(basis.T @ self._g(basis))
        basis = torch.linalg.solve_triangular(lower, basis.T, upper=False).T
        rights = residual.T @ self._g(basis)
        energies, mixes = torch.linalg.eigh((rights.T @ a(rights)).double())
        self._energies: list[float] = energies.flip(0)[:_MAX_RANK].tolist()
        self._lefts = (basis @ mixes.flip(1)[:, :_MAX_RANK].float()).T

    def terms(self, coarseness: float, unit: float) -> list[tuple[int, Tensor, Tensor]]:
        """(multiplier, left [rows], right [columns]) such that R ~ unit * sum(multiplier * left right').

        Steps are set so that rounding any one integer, in any tensor, costs the same KL: coarseness^2 / 24.
        """
        step = coarseness / math.sqrt(self._power)
        rest = self._residual.clone()
        terms = []
        for energy, direction in zip(self._energies, self._lefts, strict=True):
            if energy <= _WORTH * step**2 * sum(rest.shape):
                break
            left = _rounded(direction * (math.sqrt(energy) / step))
            if not left.any():
                break
            # The right factor is fitted to the rounded left one, and so absorbs part of its rounding error.
            weighted = self._g(left)
            norm = float(left @ weighted)
            multiplier = min(max(round(step / math.sqrt(norm) / unit), 1), 2**30)
            right = _rounded(weighted @ rest / (norm * multiplier * unit))
            if not right.any():
                break
            rest.addr_(left, right, alpha=-multiplier * unit)
            terms.append((multiplier, left, right))
        return terms


def _rounded(values: Tensor) -> Tensor:
    return values.sign() * (values.abs() + (1 - _ROUND_UP_FROM)).floor().clamp(max=_MAX_INTEGER)
