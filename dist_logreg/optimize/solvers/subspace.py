"""A start for wide data under L2, from products with K = XXᵀ, which is never formed.

The optimum is θ = Xᵀα, where the residuals r satisfy ρ = r + λα = 0. The coordinator solves the
problem exactly for α in a subspace, and then adds one direction to that subspace.

The first directions are the dominant eigenvectors of K, from a randomized range finder. Beyond
those, the rows of wide data are nearly orthogonal, so K is close to a multiple ψ of the identity.
Each further direction is Newton's step under that model: ρ / (λ + ψ · curvature), row by row.
"""

import math

import numpy as np

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.distributed.slicing import join_slices
from dist_logreg.optimize.losses import compute_residuals
from dist_logreg.optimize.objective import Objective, Point
from dist_logreg.optimize.preconditioners.config import RANK
from dist_logreg.optimize.solvers.interface import SolverConfig
from dist_logreg.optimize.solvers.local_objective import build_local_objective
from dist_logreg.optimize.solvers.newton import iterate_newton_cholesky

# Relative to the largest eigenvalue of K. A smaller one is lost in float32 products.
_MIN_EIGENVALUE = 1e-6
_GAP_FRACTION = 0.25  # of tol², since the gap is only estimated
_MAX_NEWTON_STEPS, _NEWTON_DECREMENT_FRACTION = 30, 0.1  # of the estimated gap
_MAX_ITERATIONS = 100
# A gap above the second value after this many iterations shows that K is far from the model.
_TRIAL_ITERATION_COUNT, _MAX_TRIAL_GAP = 16, 10


def solve_in_subspace(
    objective: Objective, tol: float, seed: int
) -> tuple[DistributedValue | None, bool]:
    """Return θ for a binary `objective` (None after an overflow), and whether it meets `tol`."""
    subspace, loss, ridge = _Subspace(objective), objective.config.loss, objective.config.penalty.l2
    targets = join_slices(objective.coordinator.gather(objective.targets))
    directions = np.linalg.qr(subspace.sample_range(seed)).Q
    theta, gap = loss.compute_null_intercept(objective.class_weight_sums)[None], math.inf
    for iteration in range(_MAX_ITERATIONS):
        is_slow = iteration == _TRIAL_ITERATION_COUNT and gap > _MAX_TRIAL_GAP
        if is_slow or not subspace.add_directions(directions):
            break
        theta = np.insert(theta, [-1] * (subspace.size + 1 - len(theta)), 0, axis=0)
        subproblem = build_local_objective(objective, subspace.features, targets)
        point = _run_newton(subproblem, theta, _NEWTON_DECREMENT_FRACTION * min(gap, 1))
        theta, logits = (subproblem.coordinator.gather(v)[0] for v in (point.theta, point.logits))
        errors = compute_residuals(logits, targets, loss) + ridge * subspace.basis @ theta[:-1]
        # The penalty bounds the gap by |Xᵀρ|² / λ.
        gap = subspace.bulk_eigenvalue * np.vdot(errors, errors) / ridge / point.value
        if gap <= _GAP_FRACTION * tol**2:
            return subspace.expand_theta(theta), True
        curvature = loss.compute_curvature(logits, targets)
        directions = errors / (ridge + subspace.bulk_eigenvalue * curvature)
    return subspace.expand_theta(theta) if math.isfinite(gap) else None, False


def _run_newton(objective: Objective, theta: np.ndarray, max_decrement: float) -> Point:
    """Return the first point whose Newton decrement is at most `max_decrement` of its value."""
    start, config = objective.scatter_theta(theta[:-1], theta[-1]), SolverConfig("newton-cholesky")
    iterates = iterate_newton_cholesky(objective, start, config, 0.0)
    for step_count, (point, estimate, _) in enumerate(iterates):
        is_close = not estimate.decrement > max_decrement * point.value
        if (step_count and is_close) or step_count == _MAX_NEWTON_STEPS:
            break
    return point


class _Subspace:
    """Vectors α that are orthonormal under K. With an intercept, each of them sums to zero.

    Attributes
    ----------
    basis : ndarray of shape (n, size)
    features : ndarray of shape (n, size)
        K · `basis`. An L2 fit on these columns is the fit of θ = Xᵀ · `basis` · coefficients.
    bulk_eigenvalue : float
        ψ, which is estimated by the smallest Rayleigh quotient of the latest directions.
    """

    def __init__(self, objective: Objective) -> None:
        self._objective, self._top_eigenvalue, self.bulk_eigenvalue = objective, 0.0, 0.0
        self.basis = self.features = np.empty((objective.layout.row_count, 0))

    @property
    def size(self) -> int:
        return self.basis.shape[1]

    def sample_range(self, seed: int) -> np.ndarray:
        """Return X times `RANK` random vectors."""
        objective = self._objective
        column_counts = objective.layout.column_counts
        seeds = objective.scatter_slices([[seed, index] for index in range(len(column_counts))])
        vectors = objective.coordinator.apply(
            _draw_vectors, objective.scatter_slices(column_counts), seeds
        )
        return np.nan_to_num(self._center_columns(self._compute_logits(vectors)))

    def add_directions(self, directions: np.ndarray) -> bool:
        """Extend the subspace by the columns of `directions`. Return whether it has grown."""
        directions = self._center_columns(directions)
        for _ in range(2):  # once is not enough after cancellation
            directions = directions - self.basis @ (self.features.T @ directions)
        directions /= np.linalg.norm(directions, axis=0)
        products = self._center_columns(self._compute_logits(self._compute_theta(directions)))
        if not np.isfinite(gram := directions.T @ products).all():
            return False
        values, vectors = np.linalg.eigh(gram)
        self._top_eigenvalue = max(self._top_eigenvalue, values[-1])
        if not (is_kept := values > _MIN_EIGENVALUE * self._top_eigenvalue).any():
            return False
        root, self.bulk_eigenvalue = (
            vectors[:, is_kept] / values[is_kept] ** 0.5,
            values[is_kept][0],
        )
        self.basis = np.hstack([self.basis, directions @ root])
        self.features = np.hstack([self.features, products @ root])
        return True

    def expand_theta(self, theta: np.ndarray) -> DistributedValue:
        """Return the θ for X whose logits are those of `theta` for `features`."""
        objective = self._objective
        expanded = self._compute_theta(self.basis @ theta[:-1])
        if not objective.config.fit_intercept:
            return expanded
        intercept = theta[-1] - self._compute_logits(expanded).mean()
        return objective.coordinator.apply(
            np.add, expanded, objective.build_constant_theta(intercept)
        )

    def _center_columns(self, vectors: np.ndarray) -> np.ndarray:
        return vectors - vectors.mean(axis=0) * self._objective.config.fit_intercept

    def _compute_theta(self, alpha: np.ndarray) -> DistributedValue:
        """Queue Xᵀα, with an intercept of zero."""
        objective, coordinator = self._objective, self._objective.coordinator
        slices = np.split(np.ascontiguousarray(alpha), np.cumsum(objective.layout.row_counts)[:-1])
        product = objective.rmatvec(
            coordinator.scatter(PartitionAxis.SAMPLES, slices, objective.layout)
        )
        return coordinator.apply(_clear_intercept, product)

    def _compute_logits(self, theta: DistributedValue) -> np.ndarray:
        return join_slices(self._objective.coordinator.gather(self._objective.matvec(theta)))


def _draw_vectors(column_count: int, seed: list[int]) -> np.ndarray:
    return _clear_intercept(np.random.default_rng(seed).random((column_count + 1, RANK)) - 0.5)


def _clear_intercept(theta: np.ndarray) -> np.ndarray:
    return np.vstack([theta[:-1], np.zeros(theta.shape[1])])
