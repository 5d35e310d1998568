"""One layer's residual as a few integer rank-one terms, chosen where they lower the KL most.

For a residual R [out, in], the KL between the two policies is about tr(G R A R') / 2, where A is the second
moment of the layer's inputs and G that of the log-probability's gradients at its outputs. Both are far from
round, so a handful of directions carry nearly all the KL, however large R is in plain norm.
"""

import math

import torch
from torch import Tensor

_MAX_RANK = 32
_DAMPING = 0.03
"""Added to A and G as a share of their mean diagonal, for the states that the sample missed."""
_WORTH = 0.02
"""A term is sent only if it removes this much error, in units of coarseness squared, for each integer."""
_ROUND_UP_FROM = 0.6
"""A slight dead zone: zeros are the cheapest integers."""
_MAX_INTEGER = 2**15
_TINY = 1e-20


class Factoriser:
    """Does the eigendecomposition once, so that trying several coarsenesses is cheap."""

    def __init__(self, residual: Tensor, inputs: Tensor, gradients: Tensor) -> None:
        """residual: [out, in]; inputs: [n, in]; gradients: [n, out]"""
        self._residual = residual
        self._input_power = float(inputs.square().mean()) + _TINY
        self._gradient_power = float(gradients.square().mean()) + _TINY
        # G is held at a mean diagonal of 1, so that a nearly deterministic policy does not underflow float32.
        gradients = gradients / math.sqrt(self._gradient_power)
        self._metric = gradients.T @ gradients / len(gradients) + _DAMPING * torch.eye(len(residual))

        lower = torch.linalg.cholesky(self._metric)
        whitened = lower.T @ residual
        # A can be far larger than the sample, so it is applied through the inputs and never formed.
        moved = whitened @ inputs.T
        error = moved @ moved.T / len(inputs) + _DAMPING * self._input_power * whitened @ whitened.T
        energies, directions = torch.linalg.eigh(error.double())
        rank = min(_MAX_RANK, *residual.shape)
        self._energies: list[float] = energies.flip(0)[:rank].tolist()
        self._lefts = torch.linalg.solve_triangular(
            lower.T, directions.flip(1)[:, :rank].float(), upper=True
        ).T

    def terms(self, coarseness: float, unit: float) -> list[tuple[int, Tensor, Tensor]]:
        """(multiplier, left [out], right [in]) such that residual ~ unit * sum(multiplier * left right').

        Steps are set so that rounding any one integer, in any layer, costs the same KL: coarseness^2 / 24.
        """
        step = coarseness / math.sqrt(self._gradient_power)
        rest = self._residual.clone()
        terms = []
        for energy, direction in zip(self._energies, self._lefts, strict=True):
            if energy <= _WORTH * step**2 * sum(rest.shape):
                break
            left = _rounded(direction * (math.sqrt(energy) / step))
            if not left.any():
                break
            # The right factor is fitted to the rounded left one, and so absorbs part of its rounding error.
            weighted = self._metric @ left
            norm = float(left @ weighted)
            multiplier = min(max(round(step / math.sqrt(self._input_power * norm) / unit), 1), 2**30)
            right = _rounded(weighted @ rest / (norm * multiplier * unit))
            if not right.any():
                break
            rest.addr_(left, right, alpha=-multiplier * unit)
            terms.append((multiplier, left, right))
        return terms


def _rounded(values: Tensor) -> Tensor:
    return values.sign() * (values.abs() + (1 - _ROUND_UP_FROM)).floor().clamp(max=_MAX_INTEGER)
