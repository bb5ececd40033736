"""The bounds on the optimality gap that need only the penalty and a gradient (see docs/maths.md).

Both are sums over the coefficients, in terms of the smallest subgradient e. It is zero at a bound
that blocks the descent direction.
"""

import math
from typing import NamedTuple

import numpy as np

from dist_logreg._utils.jit import jit_inline, jit_kernel
from dist_logreg.optimize.penalties.base import Penalty
from dist_logreg.optimize.penalties.proximal_terms import get_broadcast_entry

_VIOLATION_NORM_ORDER = 16  # slightly above the maximum norm, but it can be summed over slices


class SubgradientSums(NamedTuple):
    """Sums over the coefficients. The first three cover those that have a penalty."""

    quadratic_gap: float  # Σ e² / curvature
    complementarity: float  # Σ e·w
    violation: float  # Σ max(|g| / l1 − 1, 0) ^ `_VIOLATION_NORM_ORDER`
    unpenalized_gap: float  # Σ |e| · (the distance to the bound in the direction of descent)
    squared_norm: float  # Σ e², for the uncentered gradient

    def bound_penalized_gap(self, objective_value: float) -> float:
        """Return the part of the gap that is due to the coefficients that have a penalty."""
        # By convexity the gap is at most gᵀw + l1·‖w‖₁ + (‖g‖∞ − l1)·‖w*‖₁, and l1·‖w*‖₁ is at
        # most the objective. This holds however the columns are correlated.
        infeasibility = self.violation ** (1 / _VIOLATION_NORM_ORDER) * objective_value
        return min(self.quadratic_gap, abs(self.complementarity) + infeasibility)


def sum_subgradients(
    penalty: Penalty, theta: np.ndarray, gradient: np.ndarray, centered: np.ndarray
) -> SubgradientSums:
    """Return one slice's sums. `centered` is `gradient` for centered columns."""
    terms, curvature = penalty.get_proximal_terms(theta), penalty.get_curvature()
    return SubgradientSums(*_sum_subgradients(gradient, centered, curvature, *terms))


@jit_inline
def _compute_min_subgradient(
    gradient: float, coef: float, l1: float, min_step: float, max_step: float
) -> float:
    """The comparisons are negated so that NaN propagates."""
    right = gradient + (l1 if coef >= 0 else -l1)
    left = gradient + (l1 if coef > 0 else -l1)
    if not right >= 0 and max_step > 0:
        return right
    return left if not left <= 0 and min_step < 0 else 0.0


@jit_kernel
def _sum_subgradients(
    gradient: np.ndarray,
    centered: np.ndarray,
    curvatures: np.ndarray,
    coef: np.ndarray,
    l1_weights: np.ndarray,
    min_steps: np.ndarray,
    max_steps: np.ndarray,
) -> tuple[float, float, float, float, float]:
    quadratic_gap = complementarity = violation = unpenalized_gap = squared_norm = 0.0
    for j in range(len(coef)):
        for k in range(coef.shape[1]):
            l1, curvature = (
                get_broadcast_entry(l1_weights, j, k),
                get_broadcast_entry(curvatures, j, k),
            )
            min_step = get_broadcast_entry(min_steps, j, k)
            max_step = get_broadcast_entry(max_steps, j, k)
            excess = _compute_min_subgradient(gradient[j, k], coef[j, k], l1, min_step, max_step)
            squared_norm += excess * excess
            excess = _compute_min_subgradient(centered[j, k], coef[j, k], l1, min_step, max_step)
            if excess == 0:
                continue
            if l1 == 0 and curvature == 0:
                unpenalized_gap -= excess * (min_step if excess > 0 else max_step)
                continue
            quadratic_gap += excess * excess / curvature
            complementarity += excess * coef[j, k]
            if l1 == 0:
                violation = math.inf
            elif abs(centered[j, k]) > l1:
                violation += (abs(centered[j, k]) / l1 - 1) ** _VIOLATION_NORM_ORDER
    return quadratic_gap, complementarity, violation, unpenalized_gap, squared_norm
