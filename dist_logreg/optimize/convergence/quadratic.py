"""The exact minimum of gᵀp + pᵀHp / 2 + Σ l1 · |θ + p| within bounds, where H may be singular.

This is an active-set method. H is not damped, because damping would hide the decrease that is
available along a nearly flat direction.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack, qr, solve_triangular

from dist_logreg.optimize.penalties.proximal_terms import ProximalTerms

# Floating-point operations that changes of the active set may take, beyond the first few.
_FLOP_BUDGET, _MIN_CHANGE_COUNT = 4e9, 20
# Relative to `scale`, the smallest singular value that each form of H resolves.
_GRAM_RESOLUTION, _ROOT_RESOLUTION = 1e-5, 1e-13


@dataclass(frozen=True)
class Hessian:
    """H itself, or a root R with RᵀR = H, which has twice as many significant digits."""

    matrix: np.ndarray
    is_root: bool
    scale: np.ndarray  # the positive magnitude of each coordinate's column in R

    @property
    def resolution(self) -> float:
        return _ROOT_RESOLUTION if self.is_root else _GRAM_RESOLUTION

    def matvec(self, vector: np.ndarray) -> np.ndarray:
        product = self.matrix @ vector
        return product @ self.matrix if self.is_root else product

    def compute_factor(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pivoted, scaled (rank, len(indices)) root on `indices`, and their order."""
        scale = self.scale[indices]
        if self.is_root:
            scaled = self.matrix[:, indices] / scale
            upper, order = qr(scaled, mode="r", pivoting=True, check_finite=False)
        else:
            scaled = self.matrix[np.ix_(indices, indices)] / np.outer(scale, scale)
            upper, order, rank, _ = lapack.dpstrf(scaled, tol=self.resolution**2)
            upper, order = np.triu(upper[:rank]), order - 1
        return upper[: np.count_nonzero(np.abs(upper.diagonal()) > self.resolution)], indices[order]


def minimize_quadratic(
    hessian: Hessian,
    gradient: np.ndarray,
    theta: np.ndarray,
    l1: np.ndarray,
    noise: np.ndarray,
    step_limits: tuple[np.ndarray, np.ndarray] = (np.array(-np.inf), np.array(np.inf)),
) -> tuple[np.ndarray, bool]:
    """Return a step p that lowers the model, and whether it is the minimum.

    `noise` is the rounding error of each entry of `gradient`. Along a direction where H has no
    curvature, a gradient within it counts as zero. `step_limits` are the bounds on p.
    """
    step, signs = np.zeros_like(theta), np.sign(theta) * (l1 > 0)
    terms, flop_count = ProximalTerms(theta, l1, *step_limits), 0
    is_active = terms.find_support(step)
    for change_count in range(_MIN_CHANGE_COUNT + 5 * len(theta)):
        # Only active coordinates are factorized, so a sparse θ can afford many more changes.
        if change_count >= _MIN_CHANGE_COUNT:
            flop_count += len(theta) * int(is_active.sum()) ** 2
        if flop_count > _FLOP_BUDGET:
            break
        residual = gradient + hessian.matvec(step) + l1 * signs
        newton, ray = _find_directions(hessian, np.flatnonzero(is_active), residual, noise)
        direction, max_length = newton, 1.0
        if ray.any():  # the model is known to decrease only up to this length
            direction = ray
            max_length = -(residual @ ray) / np.sum((hessian.resolution * hessian.scale * ray) ** 2)
        lengths, limits = _find_breakpoints(terms, signs, step, direction)
        if lengths[index := lengths.argmin()] < max_length:
            step += lengths[index] * direction
            step[index], is_active[index] = limits[index], False
            continue
        if ray.any():
            is_feasible = _find_breakpoints(terms, signs, step, newton)[0].min() >= 1
            return step + newton * is_feasible, False
        step += newton
        residual = gradient + hessian.matvec(step)
        rates = terms.compute_descent_rates(residual, step)
        violations = np.where(is_active, 0, (rates - noise) / hessian.scale)
        if not violations[index := violations.argmax()] > 0:
            return step, True
        sign = np.sign(theta[index] + step[index] or -residual[index])
        signs[index], is_active[index] = sign * (l1[index] > 0), True
    return step, False


def _find_breakpoints(
    terms: ProximalTerms, signs: np.ndarray, step: np.ndarray, direction: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the length at which each coordinate reaches a bound or zero, and its step there."""
    low = np.where(signs > 0, np.maximum(terms.min_step, -terms.coef), terms.min_step)
    high = np.where(signs < 0, np.minimum(terms.max_step, -terms.coef), terms.max_step)
    limits, lengths = np.where(direction > 0, high, low), np.full_like(step, np.inf)
    return np.divide(limits - step, direction, out=lengths, where=direction != 0), limits


def _find_directions(
    hessian: Hessian, indices: np.ndarray, residual: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return Newton's step on `indices`, and a descent direction with no curvature or zeros."""
    newton, ray = np.zeros((2, len(residual)))
    if not len(indices):
        return newton, ray
    upper, order = hessian.compute_factor(indices)
    (basic, dependent), (root, coupling) = (
        np.split(order, [len(upper)]),
        np.hsplit(upper, [len(upper)]),
    )
    residual, noise = residual / hessian.scale, noise / hessian.scale
    whitened = solve_triangular(root, residual[basic], trans="T", check_finite=False)
    newton[basic] = -solve_triangular(root, whitened, check_finite=False)
    if len(dependent):
        combinations = solve_triangular(root, coupling, check_finite=False)
        derivatives = residual[dependent] - residual[basic] @ combinations
        derivatives *= np.abs(derivatives) > noise[dependent] + noise[basic] @ np.abs(combinations)
        ray[dependent], ray[basic] = -derivatives, combinations @ derivatives
    return newton / hessian.scale, ray / hessian.scale
