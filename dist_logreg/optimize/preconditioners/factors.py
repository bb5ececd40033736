"""Factored approximations M of the Hessian, for one slice of θ.

All are Hessians for centered columns. Centering is applied through the intercept, so X is never
modified: a step p on the coefficients of centered columns changes the intercept by −meansᵀp.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations

import numpy as np

from dist_logreg._utils.jit import as_read_only, jit_kernel
from dist_logreg._utils.thread_pool import map_row_slices, parallel_map
from dist_logreg.linalg import blas
from dist_logreg.optimize.objective import ObjectiveConfig
from dist_logreg.optimize.preconditioners.diagonal_kernels import apply_diagonal

# M⁻¹g, with gᵀM⁻¹g and the squared norms of the coefficients' centered and uncentered gradient.
type _StepWithSums = tuple[np.ndarray, np.ndarray]

# The rounding error of a Gram matrix that is scaled to unit diagonal, by its item size in bytes.
ROUNDING = {4: 1e-6, 8: 1e-13}
# A pivot below this multiple of the jitter says little about the true curvature.
_MIN_PIVOT_RATIO = 30
_DEPENDENT_PIVOT = 1e-9
_MIN_BATCH_CLASSES, _MAX_BATCH_SIZE = 8, 128  # then a solve costs less than its Python calls
_TINY = np.finfo(float).tiny
_GRADIENT_NOISE = 1e-10  # relative to the sampling error of the gradient


def factor_with_jitter(
    fill_lower: Callable[[np.ndarray], None],
    diagonal: np.ndarray | float,
    jitter: float,
    out: np.ndarray,
) -> float:
    """Write a Cholesky factor to the lower triangle of `out`, and return the jitter that it needed.

    `fill_lower(out)` writes the matrix below its `diagonal`, which is multiplied by 1 + `jitter`.
    """
    while jitter <= 1:
        fill_lower(out)
        out.flat[:: len(out) + 1] = diagonal * (1 + jitter)
        # Each entry is at most the root of a finite number, unless it is NaN or infinite.
        if blas.factor_cholesky(out) and math.isfinite(np.add.reduce(out.diagonal(), dtype=float)):
            return jitter
        jitter *= 100
    out[:] = 0  # the matrix has overflowed, so use only its diagonal
    np.fill_diagonal(out, np.sqrt(diagonal * (1 + jitter)))
    return jitter


@dataclass(frozen=True)
class Cholesky:
    """The factor of a positive semi-definite matrix, scaled to unit diagonal for invariance."""

    lower: np.ndarray
    scale: np.ndarray  # zero for a coordinate that is held fixed
    dependent_indices: np.ndarray  # coordinates nearly dependent on earlier ones
    is_resolved: bool

    @staticmethod
    def from_matrix(
        matrix: np.ndarray, scale: np.ndarray, shrinkage: np.ndarray, rounding: float
    ) -> "Cholesky":
        """Factor the lower triangle of `matrix`, with a jitter that starts at `rounding`.

        `scale` is diagonal^−½. `shrinkage` multiplies each coordinate's off-diagonal entries.
        """
        lower = np.empty(matrix.shape)
        fill_lower = partial(_scale_off_diagonal, matrix, scale * shrinkage)
        jitter = factor_with_jitter(fill_lower, 1.0, rounding, lower)
        pivots = lower.diagonal() ** 2
        is_resolved = bool(pivots[pivots.argmin()] > _MIN_PIVOT_RATIO * jitter)
        return Cholesky(lower, scale, (pivots < _DEPENDENT_PIVOT).nonzero()[0], is_resolved)

    def solve(self, gradient: np.ndarray, curvature_sum: float) -> np.ndarray:
        scaled = gradient * self.scale
        blas.solve_lower(self.lower, scaled)
        if self.dependent_indices.size:
            # Along an exact dependency the gradient is rounding error, and the pivot would
            # magnify it into large coefficients that cancel.
            signal = (
                np.abs(scaled[self.dependent_indices])
                * self.lower.diagonal()[self.dependent_indices]
            )
            scaled[self.dependent_indices[signal < _GRADIENT_NOISE * curvature_sum**0.5]] = 0
        blas.solve_lower(self.lower, scaled, transposed=True)
        return scaled * self.scale

    def whiten_rows(self, vectors: np.ndarray) -> np.ndarray:
        """Return W such that WWᵀ = V·M⁻¹·Vᵀ, for V = `vectors`."""
        scaled = np.ascontiguousarray(vectors * self.scale)
        blas.solve_lower_rows(self.lower, scaled)
        return scaled


@dataclass(frozen=True)
class Factor:
    """M as a diagonal, optionally replaced by full matrices or extended by a low-rank term."""

    means: np.ndarray  # (columns, K)
    inverse_diagonal: np.ndarray  # (columns + 1, K)
    curvature_sum: np.ndarray  # (K,)
    per_class: Sequence[Cholesky] = ()  # of each class's coefficients
    core_indices: np.ndarray | None = None  # if set, `per_class` covers only these columns
    joint: Cholesky | None = None  # of all coefficients and intercepts, ordered by class
    directions: Sequence[np.ndarray] = ()  # each class's Wᵀ; see `smooth`
    row_sum_gains: np.ndarray | None = None  # (K,); see `row_sum_direction`

    def solve(self, gradient: np.ndarray, config: ObjectiveConfig) -> tuple[np.ndarray, np.ndarray]:
        """Return M⁻¹g, and this slice's terms of the sums for a `ConvergenceEstimate`."""
        factors = [self.joint] if self.joint else self.per_class
        uses_diagonal = not factors or self.core_indices is not None
        solve_columns = self._solve_diagonal if uses_diagonal else self._solve_matrices
        step, (decrement, centered_squares, squares) = solve_columns(gradient, config)
        intercept_term = gradient[-1] ** 2 @ self.inverse_diagonal[-1]
        # The penalty makes the objective `l2`-strongly convex, which bounds the optimality gap.
        gap_bound = (
            centered_squares / config.penalty.l2 + intercept_term if config.penalty.l2 else np.inf
        )
        squares += gradient[-1] @ gradient[-1] / config.slice_count
        unresolved_count = sum(not factor.is_resolved for factor in factors)
        return step, np.array([decrement, gap_bound, squares, unresolved_count])

    def _solve_diagonal(self, gradient: np.ndarray, config: ObjectiveConfig) -> _StepWithSums:
        step, loss = np.empty_like(gradient), config.loss
        arrays = gradient[:-1], self.means, self.inverse_diagonal[:-1], step[:-1]
        sums, mean_products = apply_diagonal(*arrays, gradient[-1], loss.couples_classes)
        if self.row_sum_gains is not None:  # `mean_products` is uᵀg
            offset = gradient[-1] - self.row_sum_gains * mean_products
            (sums[0], *_), mean_products = apply_diagonal(*arrays, offset, loss.couples_classes)
        if (indices := self.core_indices) is not None:
            centered = gradient[indices] - self.means[indices] * gradient[-1]
            change = self._solve_classes(centered) - centered * self.inverse_diagonal[indices]
            mean_products += dot_columns(self.means[indices], change)
            step[indices] += (change := loss.center_outputs(change))
            sums[0] += np.vdot(gradient[indices], change)
        step[-1] = loss.center_outputs(gradient[-1] * self.inverse_diagonal[-1] - mean_products)
        sums[0] += gradient[-1] @ step[-1]
        return step, sums

    def _solve_matrices(self, gradient: np.ndarray, config: ObjectiveConfig) -> _StepWithSums:
        step = gradient.copy()
        step[:-1] -= self.means * gradient[-1]
        squared_norms = np.vdot(step[:-1], step[:-1]), np.vdot(gradient[:-1], gradient[:-1])
        if self.joint:
            solved = self.joint.solve(step.T.ravel(), sum(self.curvature_sum) / step.shape[1])
            step[:] = solved.reshape(-1, len(step)).T
        else:
            step[:-1] = self._solve_classes(step[:-1])
            step[-1] *= self.inverse_diagonal[-1]
        step[-1] -= dot_columns(self.means, step[:-1])
        step = config.loss.center_outputs(step)
        return step, np.array([np.vdot(gradient, step), *squared_norms])

    @cached_property
    def _inverse_roots(self) -> np.ndarray | None:
        """Each class's W with WᵀW = M⁻¹, if the classes are too many and small to solve singly."""
        factors = self.per_class
        is_batched = len(factors) >= _MIN_BATCH_CLASSES and len(factors[0].lower) <= _MAX_BATCH_SIZE
        if not is_batched or any(factor.dependent_indices.size for factor in factors):
            return None
        roots = np.tril([factor.lower for factor in factors])
        for root in roots:
            blas.invert_lower(root)
        return roots * np.array([factor.scale for factor in factors])[:, None]

    def _solve_classes(self, centered: np.ndarray) -> np.ndarray:
        if (roots := self._inverse_roots) is not None:
            return np.vecmat(np.matvec(roots, centered.T.copy()), roots).T
        class_steps = parallel_map(
            lambda k: self.per_class[k].solve(centered[:, k], self.curvature_sum[k]),
            range(len(self.per_class)),
            len(centered) * centered.size,
        )
        return np.array(class_steps).T


def dot_columns(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.vdot(first, second) if first.shape[1] == 1 else np.einsum("jk,jk->k", first, second)


def build_diagonal_factor(
    moments: np.ndarray, shift: np.ndarray, theta: np.ndarray, config: ObjectiveConfig
) -> Factor:
    """Build the diagonal from curvature-weighted `BlockMatrix.compute_moments`."""
    means, inverse = np.empty_like(theta[:-1]), np.empty_like(theta)
    curvature_sums = np.maximum(moments[-1, 0], _TINY)
    inverse_sums = config.fit_intercept / curvature_sums
    invert_slice = partial(_invert_variances, inverse_sums, config.penalty.l2)
    map_row_slices(invert_slice, means, moments, shift, theta, inverse)
    inverse[-1] = inverse_sums / config.slice_count
    return Factor(means, inverse, curvature_sums)


def build_per_class_factor(
    grams: np.ndarray,
    moments: np.ndarray | None,
    shift: np.ndarray,
    theta: np.ndarray,
    config: ObjectiveConfig,
) -> Factor:
    """Factor one Gram matrix per class. The exact `moments` correct its sampling errors."""
    diagonal = build_diagonal_factor(
        _extract_moments(grams) if moments is None else moments, shift, theta, config
    )

    def factor_class(k: int) -> Cholesky:
        corrected = correct_covariance(grams[k], diagonal.inverse_diagonal[:-1, k], config)
        return Cholesky.from_matrix(*corrected, ROUNDING[grams.itemsize])

    per_class = parallel_map(factor_class, range(len(grams)), work=4 * grams.size)
    return Factor(diagonal.means, diagonal.inverse_diagonal, diagonal.curvature_sum, per_class)


def correct_covariance(
    gram: np.ndarray, inverse_diagonal: np.ndarray, config: ObjectiveConfig
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return arguments of `Cholesky.from_matrix` from a sampled `gram` and the exact diagonal.

    The upper triangle of the returned covariance is uninitialized.
    """
    size, scale = len(gram) - 1, inverse_diagonal.astype(np.float64)
    covariance, shrinkage = np.empty((size, size)), np.empty(size)
    inverse_sum = config.fit_intercept / max(gram.item(-1), _TINY)
    l2 = float(config.penalty.l2)
    _fill_covariance(as_read_only(gram), inverse_sum, l2, covariance, scale, shrinkage)
    return covariance, scale, shrinkage


def build_joint_factor(
    pair_grams: np.ndarray, shift: np.ndarray, theta: np.ndarray, config: ObjectiveConfig
) -> Factor:
    """Factor the full softmax Hessian, from a Gram matrix weighted by hₖhₗ for each pair k < l."""
    size, class_count = theta.shape
    pooled = _extract_moments(pair_grams.sum(axis=0, keepdims=True))
    diagonal = build_diagonal_factor(np.repeat(pooled, class_count, axis=2), shift, theta, config)
    center = np.append(diagonal.means[:, 0] - shift, 0)
    hessian = np.zeros((class_count, size, class_count, size))
    is_lower = np.tri(size, dtype=bool)
    for (first, second), lower in zip(combinations(range(class_count), 2), pair_grams, strict=True):
        gram = np.where(is_lower, lower, lower.T)
        gram -= center[:, None] * gram[-1]
        gram -= gram[:, -1:] * center
        hessian[first, :, first] += gram
        hessian[second, :, second] += gram
        hessian[second, :, first] = -gram
    same_column = np.einsum("kjlj->klj", hessian)
    variances = np.einsum("kkj->kj", same_column)
    variances[:, :-1] += config.penalty.l2
    np.maximum(variances, ROUNDING[8] * pooled[:, 1, 0] / class_count, out=variances)
    # The loss is invariant to adding a constant to all classes. The gradient has no component in
    # that direction, so curvature can be added there to make the Hessian non-singular.
    same_column += np.add.reduce(variances) / class_count**2
    scale = np.where(diagonal.inverse_diagonal.T > 0, variances**-0.5, 0).ravel()
    joint = Cholesky.from_matrix(
        hessian.reshape(len(scale), -1), scale, np.ones_like(scale), ROUNDING[8]
    )
    return replace(diagonal, joint=joint)


def _extract_moments(grams: np.ndarray) -> np.ndarray:
    return np.array([grams[:, -1], grams.diagonal(0, 1, 2)]).transpose(2, 0, 1).copy()


@jit_kernel
def _fill_covariance(
    gram: np.ndarray,
    inverse_sum: float,
    l2: float,
    covariance: np.ndarray,
    scale: np.ndarray,
    shrinkage: np.ndarray,
) -> None:
    """Write the results of `correct_covariance`. On entry, `scale` is the inverse diagonal."""
    last = len(covariance)
    for i in range(last):
        center = gram[last, i] * inverse_sum
        for j in range(i + 1):
            covariance[i, j] = gram[i, j] - center * gram[last, j]
        # A sample can miss a rare column, or include an outlier with a large weight.
        sampled = covariance[i, i] + l2
        ratio = sampled * scale[i]
        scale[i] = math.sqrt(1 / sampled if 0.5 < ratio < 2 else scale[i])
        shrinkage[i] = 1 / math.sqrt(ratio) if ratio >= 2 else 1.0


@jit_kernel
def _scale_off_diagonal(matrix: np.ndarray, scale: np.ndarray, out: np.ndarray) -> None:
    """Write `matrix`, with rows and columns multiplied by `scale`, below the diagonal of `out`."""
    for i in range(len(out)):
        row, out_row, factor = matrix[i], out[i], scale[i]
        for j in range(i):
            out_row[j] = row[j] * scale[j] * factor


@jit_kernel
def _invert_variances(
    inverse_sums: np.ndarray,
    l2: float,
    means: np.ndarray,
    moments: np.ndarray,
    shift: np.ndarray,
    theta: np.ndarray,
    inverse: np.ndarray,
) -> None:
    for j in range(len(means)):
        for k in range(len(inverse_sums)):
            first, second = moments[j, 0, k], moments[j, 1, k]
            means[j, k] = shift[j] + first * inverse_sums[k]
            variance = second - first * (first * inverse_sums[k])
            # Significantly negative only if the storage has duplicate entries.
            variance = second if variance < -1e-9 * second else max(variance, 1e-13 * second)
            # A constant column duplicates the intercept, and would accumulate rounding error.
            is_frozen = second == 0 and (l2 == 0 or theta[j, k] == 0)
            inverse[j, k] = 0.0 if is_frozen else 1 / (variance + l2)
