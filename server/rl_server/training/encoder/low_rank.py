"""Approximates one matrix's residual by a few sparse integer rank-one terms that lower the KL most.

For a residual R [rows, columns], the KL between the two policies is about scale * tr(G R A R') / 2, where G
and A are the K-FAC factors of the Fisher information, and ' is the transpose. Both factors are far from
isotropic, so a handful of directions carry nearly all the KL, however large R is in the Frobenius norm.

Those directions come from a truncated SVD of R in the metrics G and A. They are then quantised, strongest
first, by rate-distortion optimisation: an integer or a term is kept only if the distortion that it removes
exceeds a Lagrange multiplier times its bits.

G and A are formed only for the thousand rows and columns that matter most, so a wide layer costs little.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rl_server.training.encoder.matching_pursuit import estimated_bits, matching_pursuit
from rl_shared.weights.replica import Words

_MAX_RANK = 48
_MAX_GRAM_SIZE = 1024
"""The most rows, and the most columns, that one edit may change."""
_OVERSAMPLING, _SUBSPACE_ITERATIONS = 4, 2
_LAGRANGE_MULTIPLIER = 0.07
"""The distortion that one bit must remove, in squared quantisation steps."""
_TERM_OVERHEAD_BITS = 16
_MIN_MULTIPLIER = 32
"""Steps are kept large enough for a term's integer multiplier to be about this or more."""
_MIN_VARIANCE_SHARE = 0.03
_EPSILON = 1e-30


class FisherFactors(NamedTuple):
    """The Fisher information of one matrix, as samples of its K-FAC factors. Any thread may read it.

    The factors G and A are the second moments of `rows` and `columns`, each scaled to a mean diagonal of 1.
    """

    rows: Tensor
    """[n, rows]: the samples of G. For a dense layer, they are the gradients at its outputs.

    If G is diagonal, this is that diagonal, [rows].
    """
    columns: Tensor
    """[n, columns]: the samples of A. For a dense layer, they are its inputs."""
    scale: float
    """The mean Fisher information of one element of the matrix."""


class Terms(NamedTuple):
    """Rank-one terms, as the fields of a `LowRank` edit, which gives their shapes. Any thread may read it."""

    multipliers: Words
    rows: NDArray[np.intp]
    left: Words
    columns: NDArray[np.intp]
    right: Words


def marginal_kl_per_byte(step_size: float) -> float:
    """Returns the slope of the rate-distortion curve: the KL that the last byte of a delta removes."""
    return 8 * _LAGRANGE_MULTIPLIER * step_size**2 / 2


class _DampedFactor:
    """One K-FAC factor, G or A, with Tikhonov damping. Calling it multiplies vectors [size, k] by it."""

    def __init__(self, samples: Tensor, damping: float) -> None:
        # Dividing by the largest value first keeps a nearly deterministic policy from underflowing float32.
        samples = samples / (samples.abs().max() + _EPSILON)
        self._samples = samples.mul_(math.sqrt(samples.shape[1]) / (float(samples.norm()) + _EPSILON))
        # Any sample estimates the mean well. What a sample misses is in proportion to the variance around the
        # mean, so the damping is scaled by the variance's share of the second moment.
        variance_share = 1 - len(samples) * float(self._samples.mean(dim=0).square().mean())
        self._damping = damping * max(variance_share, _MIN_VARIANCE_SHARE)
        self._full_gram = self._gram(self._samples) if samples.shape[1] <= _MAX_GRAM_SIZE else None

    def __call__(self, vectors: Tensor) -> Tensor:
        if self._full_gram is not None:
            return self._full_gram @ vectors
        return self._samples.T @ (self._samples @ vectors) + self._damping * vectors

    def restricted(self, correlations: Tensor) -> "_Side":
        """Keeps the indices that can each remove the most distortion, given `correlations` [size, rank]."""
        if self._full_gram is not None:
            return _Side(np.arange(len(correlations)), self._full_gram.cpu(), correlations.cpu())
        gains = correlations.square().sum(dim=1) / (self._samples.square().sum(dim=0) + self._damping)
        kept = gains.topk(_MAX_GRAM_SIZE).indices.sort().values
        gram = self._gram(self._samples.index_select(1, kept))
        return _Side(kept.cpu().numpy(), gram.cpu(), correlations[kept].cpu())

    def _gram(self, samples: Tensor) -> Tensor:
        gram = samples.T @ samples
        gram.diagonal().add_(self._damping)
        return gram


class _DampedDiagonal:
    """A diagonal K-FAC factor, with the methods of `_DampedFactor`."""

    def __init__(self, diagonal: Tensor, damping: float) -> None:
        self._diagonal = (diagonal / (diagonal.mean() + _EPSILON**2) + damping).float()

    def __call__(self, vectors: Tensor) -> Tensor:
        return self._diagonal[:, None] * vectors

    def restricted(self, correlations: Tensor) -> "_Side":
        gains = correlations.square().sum(dim=1) / self._diagonal
        kept = gains.topk(min(_MAX_GRAM_SIZE, len(gains))).indices.sort().values
        return _Side(kept.cpu().numpy(), self._diagonal[kept].diag().cpu(), correlations[kept].cpu())


class _Side(NamedTuple):
    """The rows, or the columns, of a matrix that an edit may change. Its tensors are on the CPU."""

    indices: NDArray[np.intp]
    gram: Tensor
    """[indices, indices]: the damped factor, G or A, at those indices."""
    correlations: Tensor
    """[indices, rank]: the factor times each singular vector of the residual, times its singular value."""

    def quantise(self, correlation: Tensor) -> Tensor:
        """Returns the sparse integer vector [indices] that matching pursuit finds for one correlation."""
        vector = matching_pursuit(self.gram.numpy(), correlation.numpy(), _LAGRANGE_MULTIPLIER)
        return torch.from_numpy(vector)


class Factoriser:
    """Turns one residual into rank-one terms. The thread that makes it owns it.

    The SVD is computed once, on construction and on the residual's device, so that trying several step sizes
    is cheap.
    """

    def __init__(
        self, residual: Tensor, fisher: FisherFactors, row_damping: float, column_damping: float
    ) -> None:
        """`residual` is [rows, columns]. Damping gives weight to the directions that the samples lack."""
        self._fisher_scale = fisher.scale + _EPSILON
        g = (_DampedDiagonal if fisher.rows.dim() == 1 else _DampedFactor)(fisher.rows, row_damping)
        a = _DampedFactor(fisher.columns, column_damping)

        # Subspace iteration converges on the top eigenvectors of R A R' G, which are the best left factors.
        probe_shape = residual.shape[1], min(_MAX_RANK + _OVERSAMPLING, *residual.shape)
        basis = residual @ a(torch.randn(probe_shape, generator=torch.Generator()).to(residual.device))
        for _ in range(_SUBSPACE_ITERATIONS):
            basis = residual @ a(residual.T @ g(torch.linalg.qr(basis).Q))
        basis = torch.linalg.qr(basis).Q
        # After the triangular solve, `g_left` is G U, for a basis U that is orthonormal in the metric G.
        g_left = g(basis)
        lower = torch.linalg.cholesky(basis.T @ g_left)
        g_left = torch.linalg.solve_triangular(lower, g_left.T, upper=False).T
        # The Rayleigh-Ritz step rotates that basis onto the singular vectors, which are put largest first.
        right = residual.T @ g_left
        a_right = a(right)
        eigenvalues, rotation = torch.linalg.eigh((right.T @ a_right).double())
        singular_values = eigenvalues.flip(0).clamp(min=_EPSILON).sqrt().float()
        self._singular_values, rotation = singular_values.cpu(), rotation.flip(1).float()
        # Within the subspace, G R A = rows.correlations @ diag(1 / singular_values) @ columns.correlations'.
        self._rows = g.restricted(g_left @ rotation * singular_values)
        self._columns = a.restricted(a_right @ rotation)

    def terms(self, step_size: float, unit: float) -> Terms | None:
        """Returns the terms that are worth their bits, or None if there are none.

        `step_size` is divided by the root of this matrix's Fisher scale, so that a bit removes the same KL in
        every matrix. `unit` is the value of 1 in the tensor's fixed-point words, and so in the multipliers.
        """
        rows, columns, singular_values = self._rows, self._columns, self._singular_values
        # A term's multiplier is about step² / singular value. Too fine a step would round the term to 0.
        min_steps = (_MIN_MULTIPLIER * unit * singular_values).sqrt()
        steps = min_steps.clamp(min=step_size / math.sqrt(self._fisher_scale))
        weighted_residual = (rows.correlations / singular_values) @ columns.correlations.T  # G R A
        remaining, accepted = weighted_residual.clone(), []
        for left_correlation, step in zip(rows.correlations.T[:_MAX_RANK], steps.tolist(), strict=False):
            left = rows.quantise(left_correlation / step)
            if not left.any():
                break
            # The right factor is fitted to the quantised left one, and so absorbs part of its error.
            g_left = rows.gram @ left
            left_norm = math.sqrt(float(left @ g_left))
            right_correlation = left @ remaining / (left_norm * step)
            right = columns.quantise(right_correlation)
            a_right = columns.gram @ right
            bits = _TERM_OVERHEAD_BITS + sum(
                estimated_bits(n) for factor in (left, right) for n in factor[factor != 0].tolist()
            )
            distortion_removed = float(right @ (2 * right_correlation - a_right))
            if distortion_removed <= _LAGRANGE_MULTIPLIER * bits:
                break
            remaining.addr_(g_left, a_right, alpha=-step / left_norm)
            accepted.append((left, right))
        if not accepted:
            return None
        # Quantised terms are not orthogonal, so all their multipliers are refitted jointly by least squares.
        left, right = map(torch.stack, zip(*accepted, strict=True))
        term_gram = (left @ rows.gram @ left.T).double() * (right @ columns.gram @ right.T)
        term_correlations = ((left @ weighted_residual) * right).sum(1, keepdim=True).double()
        solution = torch.linalg.lstsq(term_gram, term_correlations).solution
        multipliers = _round_multipliers(solution[:, 0].numpy() / unit)
        return Terms(multipliers, *_drop_unused(rows, left), *_drop_unused(columns, right))


def _round_multipliers(multipliers: NDArray[np.float64]) -> Words:
    """Rounds all multipliers to a power-of-two grid on which the smallest keeps its five leading bits."""
    grid = 2.0 ** max(0, int(np.frexp(np.abs(multipliers).min())[1]) - 5)
    return (np.rint(multipliers / grid) * grid).clip(-(2**30), 2**30).astype(np.int32)


def _drop_unused(side: _Side, factors: Tensor) -> tuple[NDArray[np.intp], Words]:
    """Returns the indices at which any of `factors` [rank, indices] is not zero, and the factors there."""
    used = factors.any(dim=0).numpy()
    return side.indices[used], factors.numpy()[:, used].astype(np.int32)
