"""One matrix's residual as a few sparse integer rank-one terms, chosen where they lower the KL most.

For a residual R [rows, columns], the KL between the two policies is about power * tr(G R A R') / 2. G and A
say which directions of the rows and of the columns the policy feels. Both are far from round, so a handful of
directions carry nearly all the KL, however large R is in plain norm.

G and A are formed only for the thousand rows and columns that matter most, so a wide layer costs little.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rl_server.training.encoder.matching_pursuit import bits_of, pursue
from rl_shared.weights.replica import Words

_MAX_RANK = 48
_CANDIDATES = 1024
_SPARE_DIRECTIONS, _ITERATIONS = 4, 2
_PRICE = 0.07
"""Of a bit, in squared steps."""
_TERM_BITS = 16
_LEAST_MULTIPLIER = 32
_LEAST_VARIED = 0.03
_TINY = 1e-30


class Sensitivity(NamedTuple):
    """G and A are the second moments of these samples, scaled to a mean diagonal of 1."""

    rows: Tensor
    """[n, rows]"""
    columns: Tensor
    """[n, columns]"""
    power: float
    """The mean Fisher information of one element."""


class Terms(NamedTuple):
    """The fields of a `LowRank` edit."""

    multipliers: Words
    rows: NDArray[np.intp]
    left: Words
    columns: NDArray[np.intp]
    right: Words


def kl_per_byte(coarseness: float) -> float:
    """What the last bytes of a delta buy."""
    return 8 * _PRICE * coarseness**2 / 2


class _Metric:
    def __init__(self, samples: Tensor, damping: float) -> None:
        # By the largest first, so that a nearly deterministic policy does not underflow float32.
        samples = samples / (samples.abs().max() + _TINY)
        self._samples = samples.mul_(math.sqrt(samples.shape[1]) / (float(samples.norm()) + _TINY))
        # Any sample shows the mean. What it may have missed is in proportion to the variation around that.
        varied = 1 - len(samples) * float(self._samples.mean(dim=0).square().mean())
        self._damping = damping * max(varied, _LEAST_VARIED)
        self._whole = self._gram(self._samples) if samples.shape[1] <= _CANDIDATES else None

    def __call__(self, vectors: Tensor) -> Tensor:
        if self._whole is not None:
            return self._whole @ vectors
        return self._samples.T @ (self._samples @ vectors) + self._damping * vectors

    def narrowed(self, pulls: Tensor) -> "_Side":
        """Keeps the elements that can do most for `pulls` [size, rank]."""
        if self._whole is not None:
            return _Side(np.arange(len(pulls)), self._whole, pulls)
        worth = pulls.square().sum(dim=1) / (self._samples.square().sum(dim=0) + self._damping)
        kept = worth.topk(_CANDIDATES).indices.sort().values
        return _Side(kept.numpy(), self._gram(self._samples.index_select(1, kept)), pulls[kept])

    def _gram(self, samples: Tensor) -> Tensor:
        gram = samples.T @ samples
        gram.diagonal().add_(self._damping)
        return gram


class _Side(NamedTuple):
    kept: NDArray[np.intp]
    gram: Tensor
    pulls: Tensor

    def pursue(self, pull: Tensor) -> Tensor:
        return torch.from_numpy(pursue(self.gram.numpy(), pull.numpy(), _PRICE))


class Factoriser:
    """Finds the directions once, so that trying several coarsenesses is cheap."""

    def __init__(
        self, residual: Tensor, sensitivity: Sensitivity, row_damping: float, column_damping: float
    ) -> None:
        """Damping is the weight of the directions that the samples do not show."""
        self._power = sensitivity.power + _TINY
        g, a = _Metric(sensitivity.rows, row_damping), _Metric(sensitivity.columns, column_damping)

        # Subspace iteration towards the top eigenvectors of R A R' G, which are the best left factors.
        probes = residual.shape[1], min(_MAX_RANK + _SPARE_DIRECTIONS, *residual.shape)
        basis = residual @ a(torch.randn(probes, generator=torch.Generator()))
        for _ in range(_ITERATIONS):
            basis = residual @ a(residual.T @ g(torch.linalg.qr(basis).Q))
        basis = torch.linalg.qr(basis).Q
        left_pulls = g(basis)
        lower = torch.linalg.cholesky(basis.T @ left_pulls)
        left_pulls = torch.linalg.solve_triangular(lower, left_pulls.T, upper=False).T
        rights = residual.T @ left_pulls
        right_pulls = a(rights)
        energies, mixes = torch.linalg.eigh((rights.T @ right_pulls).double())
        self._sizes = energies.flip(0).clamp(min=_TINY).sqrt().float()
        mixes = mixes.flip(1).float()
        # G R A is now rows.pulls @ diag(1 / sizes) @ columns.pulls'.
        self._rows = g.narrowed(left_pulls @ mixes * self._sizes)
        self._columns = a.narrowed(right_pulls @ mixes)

    def terms(self, coarseness: float, unit: float) -> Terms | None:
        """Steps are set so that a bit buys the same KL in every tensor. `unit` is that of the multipliers."""
        rows, columns = self._rows, self._columns
        # A term's multiplier comes to about step² / size. Too fine a step would round it, and the term, to 0.
        steps = (_LEAST_MULTIPLIER * unit * self._sizes).sqrt().clamp(min=coarseness / math.sqrt(self._power))
        whole = (rows.pulls / self._sizes) @ columns.pulls.T
        rest, found = whole.clone(), []
        for pull, step in zip(rows.pulls.T[:_MAX_RANK], steps.tolist(), strict=False):
            left = rows.pursue(pull / step)
            if not left.any():
                break
            # The right factor is fitted to the rounded left one, and so absorbs part of its error.
            felt_left = rows.gram @ left
            length = math.sqrt(float(left @ felt_left))
            right_pull = left @ rest / (length * step)
            right = columns.pursue(right_pull)
            felt_right = columns.gram @ right
            bits = _TERM_BITS + sum(bits_of(n) for side in (left, right) for n in side[side != 0].tolist())
            if float(right @ (2 * right_pull - felt_right)) <= _PRICE * bits:
                break
            rest.addr_(felt_left, felt_right, alpha=-step / length)
            found.append((left, right))
        if not found:
            return None
        left, right = map(torch.stack, zip(*found, strict=True))
        overlaps = (left @ rows.gram @ left.T).double() * (right @ columns.gram @ right.T)
        best = torch.linalg.lstsq(overlaps, ((left @ whole) * right).sum(1, keepdim=True).double()).solution
        return Terms(_short(best[:, 0].numpy() / unit), *_used(rows, left), *_used(columns, right))


def _short(multipliers: NDArray[np.float64]) -> Words:
    """Rounded to the few leading bits that matter."""
    grid = 2.0 ** max(0, int(np.frexp(np.abs(multipliers).min())[1]) - 5)
    return (np.rint(multipliers / grid) * grid).clip(-(2**30), 2**30).astype(np.int32)


def _used(side: _Side, factors: Tensor) -> tuple[NDArray[np.intp], Words]:
    used = factors.any(dim=0).numpy()
    return side.kept[used], factors.numpy()[:, used].astype(np.int32)
