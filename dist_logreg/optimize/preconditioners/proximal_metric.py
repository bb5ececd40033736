"""The approximate Hessian in which a proximal step is taken, and that step, on one slice of θ.

Each class has a full matrix on its active set, and a diagonal on the other columns. Gradients and
steps are for centered columns, as in `factors`, unless stated otherwise.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dist_logreg._utils.jit import jit_kernel
from dist_logreg._utils.thread_pool import parallel_map
from dist_logreg.linalg.coordinate_descent import compute_coordinate_step
from dist_logreg.optimize.convergence.penalty_bound import sum_subgradients
from dist_logreg.optimize.objective_config import ObjectiveConfig
from dist_logreg.optimize.penalties.proximal_terms import get_broadcast_entry
from dist_logreg.optimize.preconditioners.factors import Factor
from dist_logreg.optimize.preconditioners.lasso import LassoSubproblem

# A pivot below this multiple of the damping says little about the true curvature, and neither does
# a diagonal entry that was increased by more than this factor.
RESOLUTION_FACTOR = 5


@dataclass(frozen=True)
class ProximalMetric:
    """The approximate Hessian M in which a proximal step is taken, for one slice of θ."""

    diagonal: Factor
    config: ObjectiveConfig
    # For each class: its index, its active set, and the matrix on that set.
    per_class: Sequence[tuple[int, np.ndarray, LassoSubproblem]] = ()
    damping: float = 0.0
    # Flat indices into θ at which the curvature floor greatly increased the diagonal.
    overstated_indices: np.ndarray | Sequence[int] = ()

    def center_gradient(self, gradient: np.ndarray) -> np.ndarray:
        centered = gradient.copy()
        centered[:-1] -= self.diagonal.means * gradient[-1]
        return centered

    def center_step(self, step: np.ndarray, sign: int = 1) -> np.ndarray:
        """Convert a change of θ to a step for centered columns, or back if `sign` is −1."""
        centered = step.copy()
        centered[-1] += sign * np.einsum("jk,jk->k", self.diagonal.means, step[:-1])
        return centered

    def get_direction(self, step: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """Convert a step for centered columns to a search direction at `theta`."""
        return self.config.center_step(theta, self.center_step(step, sign=-1))

    def matvec(self, step: np.ndarray) -> np.ndarray:
        inverse = self.diagonal.inverse_diagonal
        product = np.divide(step, inverse, out=np.zeros_like(step), where=inverse > 0)
        for k, active_set, subproblem in self.per_class:
            product[active_set, k] = subproblem.matrix @ step[active_set, k]
        return product

    def compute_proximal_step(
        self,
        gradient: np.ndarray,
        theta: np.ndarray,
        scale: float,
        initial_step: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return the step p that minimizes gᵀp + pᵀMp / (2 · scale) plus the `ProximalTerms`."""
        terms = self.config.penalty.get_proximal_terms(theta)
        inverse, step = self.diagonal.inverse_diagonal, np.empty(gradient.shape)
        _fill_diagonal_step(gradient, inverse, scale, *terms, step)
        step[-1] = -scale * inverse[-1] * gradient[-1]

        def solve_class(k: int, active_set: np.ndarray, subproblem: LassoSubproblem) -> None:
            active_step = (
                np.zeros(len(active_set)) if initial_step is None else initial_step[active_set, k]
            )
            active_terms = terms.select_entries((active_set, k))
            active_terms = active_terms._replace(l1=scale * active_terms.l1)
            subproblem.update_step(scale * gradient[active_set, k], active_terms, active_step)
            step[active_set, k] = active_step

        self._map_classes(solve_class)
        return step

    def mask_inverse_diagonal(self, is_supported: np.ndarray) -> np.ndarray:
        """Return the flattened inverse diagonal, with 0 off the support and on the active sets."""
        inverse = self.diagonal.inverse_diagonal.copy()
        inverse[:-1] *= is_supported
        for k, active_set, _ in self.per_class:
            inverse[active_set, k] = 0
        return inverse.ravel()

    def compute_matrix_products(
        self, vectors: np.ndarray, is_supported: np.ndarray
    ) -> np.ndarray | float:
        """Return V·M⁻¹·Vᵀ on the support within the active sets. V's rows are flattened vectors."""

        def multiply_class(
            k: int, active_set: np.ndarray, subproblem: LassoSubproblem
        ) -> np.ndarray | float:
            if not (support := np.flatnonzero(is_supported[active_set, k])).size:
                return 0.0
            whitened = subproblem.factor_support(support).whiten_rows(
                vectors.take(active_set[support] * is_supported.shape[1] + k, axis=1)
            )
            return whitened @ whitened.T

        return sum(self._map_classes(multiply_class), 0.0)

    def solve(
        self, gradient: np.ndarray, theta: np.ndarray, scale: float = 1.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the proximal step for an uncentered `gradient`, and its convergence sums."""
        centered, penalty = self.center_gradient(gradient), self.config.penalty
        step = self.compute_proximal_step(centered, theta, scale)
        intercept_term = gradient[-1] ** 2 @ self.diagonal.inverse_diagonal[-1]
        *gap_sums, squared_norm = sum_subgradients(penalty, theta, gradient, centered)
        squared_norm += gradient[-1] @ gradient[-1] / self.config.slice_count
        is_moving = step != 0
        is_moving[:-1] |= penalty.get_proximal_terms(theta).find_support()
        moving_count = np.count_nonzero(is_moving[:-1])
        covered_count = sum(
            np.count_nonzero(is_moving[active_set, k]) for k, active_set, _ in self.per_class
        )
        flat_count = sum(
            subproblem.min_pivot < RESOLUTION_FACTOR * self.damping
            for *_, subproblem in self.per_class
        )
        flat_count += int(is_moving.take(self.overstated_indices).sum())
        decrement = -penalty.compute_directional_derivative(centered, theta, step) / scale
        counts = moving_count, covered_count, flat_count
        return step, np.array([decrement, intercept_term, *gap_sums, squared_norm, *counts])

    def _map_classes[T](self, function: Callable[[int, np.ndarray, LassoSubproblem], T]) -> list[T]:
        size = sum(subproblem.matrix.size for *_, subproblem in self.per_class)
        return parallel_map(lambda entry: function(*entry), self.per_class, 4 * size)


@jit_kernel
def _fill_diagonal_step(
    gradient: np.ndarray,
    inverse: np.ndarray,
    scale: float,
    coef: np.ndarray,
    l1_weights: np.ndarray,
    min_steps: np.ndarray,
    max_steps: np.ndarray,
    step: np.ndarray,
) -> None:
    for j in range(len(coef)):
        for k in range(coef.shape[1]):
            l1 = get_broadcast_entry(l1_weights, j, k)
            low, high = get_broadcast_entry(min_steps, j, k), get_broadcast_entry(max_steps, j, k)
            if inverse[j, k]:
                curvature = 1 / (scale * inverse[j, k])
                step[j, k] = compute_coordinate_step(
                    gradient[j, k], curvature, coef[j, k], 0.0, l1, low, high
                )
            else:  # a constant column
                step[j, k] = min(max(-coef[j, k] if l1 else 0.0, low), high)
