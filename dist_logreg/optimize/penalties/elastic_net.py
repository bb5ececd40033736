"""The elastic net, which includes pure L1, pure L2 and no penalty."""

from functools import cached_property

import numpy as np

from dist_logreg._utils.jit import jit_kernel
from dist_logreg._utils.thread_pool import map_row_slices
from dist_logreg.optimize.penalties.base import Penalty, PenaltyTerm
from dist_logreg.optimize.vectors import add_scaled, compute_dot, compute_l1_norm


class ElasticNet(Penalty):
    """l1 · ‖w‖₁ + l2 / 2 · ‖w‖²."""

    @cached_property
    def terms(self) -> PenaltyTerm:
        l1_term = PenaltyTerm.L1 if self.l1 else PenaltyTerm.NONE
        return l1_term | PenaltyTerm.L2 if self.l2 else l1_term

    def compute_value(self, theta: np.ndarray) -> float:
        return self._compute_l2_term(theta) + self._compute_l1_term(theta)

    def add_gradient(self, gradient: np.ndarray, theta: np.ndarray) -> np.ndarray:
        def add_rows(result: np.ndarray, gradient: np.ndarray, theta: np.ndarray) -> None:
            np.add(np.multiply(theta, self.l2, result), gradient, result)

        map_row_slices(add_rows, result := np.empty_like(theta), gradient, theta)
        result[-1] = gradient[-1]
        return result

    def add_hessian_product(self, product: np.ndarray, step: np.ndarray) -> np.ndarray:
        return self.add_gradient(product, step)

    def center_outputs(self, theta: np.ndarray) -> np.ndarray:
        centered = theta - (theta @ np.full(theta.shape[1], 1 / theta.shape[1]))[:, None]
        if self.l1:
            coef, ones = theta[:-1], np.ones(len(theta) - 1)
            quadratic = coef @ np.full(theta.shape[1], self.l2), self.l2 * theta.shape[1] * ones
            centered[:-1] = shift_to_l1_minimum(coef, *quadratic, self.l1 * ones)
        return centered

    def evaluate_between(
        self, start: np.ndarray, end: np.ndarray, fractions: np.ndarray
    ) -> np.ndarray:
        """The L2 term needs only three dot products, for any number of `fractions`."""
        complements, cross_term = 1 - fractions, self.l2 * compute_dot(start[:-1], end[:-1])
        values = complements**2 * self._compute_l2_term(start)
        values += complements * fractions * cross_term
        values += fractions**2 * self._compute_l2_term(end)
        if self.l1:
            step = add_scaled(end, -1, start)
            values += [self._compute_l1_term(add_scaled(start, f, step)) for f in fractions]
        return values

    def _compute_l2_term(self, theta: np.ndarray) -> float:
        return 0.5 * self.l2 * compute_dot(theta[:-1], theta[:-1]) if self.l2 else 0.0

    def _compute_l1_term(self, theta: np.ndarray) -> float:
        return self.l1 * compute_l1_norm(theta[:-1]) if self.l1 else 0.0


@jit_kernel
def shift_to_l1_minimum(
    coef: np.ndarray, derivatives: np.ndarray, curvatures: np.ndarray, l1: np.ndarray
) -> np.ndarray:
    """Add to each row the minimizer s of derivative · s + curvature · s² / 2 + l1 · ‖row + s‖₁."""
    out, class_count = np.empty(coef.shape), coef.shape[1]
    for j in range(len(coef)):
        for k in range(class_count):
            out[j, k] = coef[j, k]
        # The penalty is piecewise quadratic in the shift, with a breakpoint where a coefficient is
        # zero. Descend from one breakpoint to the next until the subdifferential contains zero.
        smooth_derivative = derivatives[j]
        for _ in range(class_count + 1):
            derivative, zero_count = smooth_derivative, 0
            for k in range(class_count):
                derivative += l1[j] * np.sign(out[j, k])
                zero_count += out[j, k] == 0
            excess, sign = abs(derivative) - l1[j] * zero_count, np.sign(derivative)
            if not excess > 1e-14 * l1[j]:
                break
            distance = excess / curvatures[j]
            for k in range(class_count):
                if sign * out[j, k] > 0:
                    distance = min(distance, sign * out[j, k])
            for k in range(class_count):
                out[j, k] -= sign * distance
            smooth_derivative -= sign * distance * curvatures[j]
    return out
