"""The subproblem of a proximal step: minimize cᵀp + pᵀAp / 2 plus the `ProximalTerms` of p.

Coordinate descent identifies the support, the coordinates that are neither at a bound nor zero
under L1. Newton's method on the support then converges where coordinate descent would be slow, as
on strongly correlated columns.
"""

import numpy as np

from dist_logreg._utils.jit import jit_kernel
from dist_logreg.linalg.coordinate_descent import compute_coordinate_step
from dist_logreg.optimize.penalties.proximal_terms import ProximalTerms
from dist_logreg.optimize.preconditioners.factors import ROUNDING, Cholesky

_MAX_EPOCHS = 12
# A small problem is solved exactly. For a large one, the next outer iteration continues the work.
_MAX_NEWTON_STEPS, _MIN_NEWTON_STEPS, _SMALL_SIZE = 60, 3, 150


class LassoSubproblem:
    def __init__(self, matrix: np.ndarray, extra_steps: int) -> None:
        """`matrix` is A, with both triangles filled and a positive diagonal."""
        self.matrix = matrix
        step_budget = _MAX_NEWTON_STEPS // (1 + len(matrix) // _SMALL_SIZE) ** 3
        self._max_newton_steps = max(_MIN_NEWTON_STEPS, step_budget) + extra_steps
        self._cached: tuple[np.ndarray, Cholesky] | None = None

    def factor_support(self, support: np.ndarray) -> Cholesky:
        """Factor A on a non-empty `support`. It is cached, as it is constant near the optimum."""
        if not (self._cached and np.array_equal(self._cached[0], support)):
            submatrix = self.matrix.take(support, axis=0).take(support, axis=1)
            scale = submatrix.diagonal() ** -0.5
            self._cached = (
                support,
                Cholesky.from_matrix(submatrix, scale, np.ones(len(support)), ROUNDING[8]),
            )
        return self._cached[1]

    @property
    def min_pivot(self) -> float:
        """The smallest pivot of the cached factor, which is small for nearly dependent columns."""
        return self._cached[1].lower.diagonal().min() ** 2 if self._cached else 1.0

    def update_step(self, linear: np.ndarray, terms: ProximalTerms, step: np.ndarray) -> None:
        """Update `step` in place, for c = `linear`. Off the support it is exactly −θ or a bound."""
        gradient, order = linear + self.matrix @ step, np.arange(len(step))
        has_dropped = False
        for _ in range(self._max_newton_steps):
            # An epoch would restore the coordinates that have just left the support.
            for _ in range(0 if has_dropped else _MAX_EPOCHS):
                if not run_gram_epoch(self.matrix, order, gradient, *terms, step)[0]:
                    break
            is_supported, direction = terms.find_support(step), np.zeros(len(step))
            if (support := np.flatnonzero(is_supported)).size:
                subgradient = gradient + terms.l1 * np.sign(terms.coef + step)
                direction[support] = -self.factor_support(support).solve(subgradient[support], 0)
            has_dropped = _search_projected_path(
                self.matrix, gradient, *terms, step, direction, self.matrix @ direction
            )
            if not has_dropped:
                is_violated = terms.compute_descent_rates(gradient, step) > 1e-9 * terms.l1
                if not (is_violated & ~is_supported).any():
                    return


@jit_kernel
def run_gram_epoch(
    matrix: np.ndarray,
    order: np.ndarray,
    gradient: np.ndarray,
    theta: np.ndarray,
    l1: np.ndarray,
    min_step: np.ndarray,
    max_step: np.ndarray,
    step: np.ndarray,
) -> tuple[int, float]:
    """Minimize along each coordinate in `order`, updating `step` and `gradient` in place.

    Return the number of changes of a sign or an active bound, and twice the model's decrease.
    """
    change_count, decrease = 0, 0.0
    for j in order:
        low, high = min_step[j], max_step[j]
        new_step = compute_coordinate_step(
            gradient[j], matrix[j, j], theta[j], step[j], l1[j], low, high
        )
        change = new_step - step[j]
        if change:
            if l1[j]:
                change_count += np.sign(theta[j] + new_step) != np.sign(theta[j] + step[j])
            change_count += min(new_step, step[j]) <= low or max(new_step, step[j]) >= high
            decrease += matrix[j, j] * change * change
            step[j] = new_step
            for i in range(len(step)):
                gradient[i] += change * matrix[j, i]
    return change_count, decrease


@jit_kernel
def _search_projected_path(
    matrix: np.ndarray,
    gradient: np.ndarray,
    theta: np.ndarray,
    l1: np.ndarray,
    min_step: np.ndarray,
    max_step: np.ndarray,
    step: np.ndarray,
    direction: np.ndarray,
    product: np.ndarray,
) -> bool:
    """Advance `step` along `direction` while it descends, fixing those that leave the support.

    Return whether any coordinate left it. `product` is `matrix` · `direction`, and is overwritten.
    """
    size, has_dropped = len(step), False
    while True:
        derivative, curvature, blocking_index, blocking_step = 0.0, 0.0, -1, 0.0
        max_length = np.inf
        for j in range(size):
            if not direction[j]:
                continue
            value = theta[j] + step[j]
            derivative += (gradient[j] + l1[j] * np.sign(value)) * direction[j]
            curvature += product[j] * direction[j]
            limit = max_step[j] if direction[j] > 0 else min_step[j]
            if l1[j] and value * direction[j] < 0:
                limit = -theta[j] if (limit > -theta[j]) == (direction[j] > 0) else limit
            if (limit - step[j]) / direction[j] < max_length:
                blocking_index, blocking_step = j, limit
                max_length = (limit - step[j]) / direction[j]
        length = min(max_length, -derivative / curvature) if curvature > 0 else max_length
        if not (derivative < 0 and length < np.inf):
            return has_dropped
        for j in range(size):
            step[j] += length * direction[j]
            gradient[j] += length * product[j]
        if length < max_length:
            return has_dropped
        component, has_dropped = direction[blocking_index], True
        step[blocking_index], direction[blocking_index] = blocking_step, 0.0
        for i in range(size):
            product[i] -= component * matrix[blocking_index, i]
