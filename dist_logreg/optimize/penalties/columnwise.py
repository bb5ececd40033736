"""The elastic net with a factor and bounds for each column, and with a Gaussian prior."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dist_logreg.optimize.coefficient_options import CoefficientOptions
from dist_logreg.optimize.penalties.base import Penalty, PenaltyTerm
from dist_logreg.optimize.penalties.elastic_net import ElasticNet, shift_to_l1_minimum
from dist_logreg.optimize.penalties.prior_block import PriorBlock
from dist_logreg.optimize.penalties.proximal_terms import ProximalTerms, flatten_outputs
from dist_logreg.optimize.vectors import compute_dot

# θ + (bound − θ) is rounded. A coefficient within this relative distance is set to the bound.
_BOUND_TOLERANCE = 1e-12
_COLUMN_ARRAYS = "factors", "curvature", "center", "lower", "upper"


@dataclass(frozen=True, eq=False)
class ColumnwisePenalty(Penalty):
    """Σ `curvature` / 2 · (w − `center`)² + l1 · `factors` · |w|, for `lower` ≤ w ≤ `upper`.

    Each array has shape (columns, K) or (columns, 1). The methods apply to a θ with those columns,
    so a slice of θ needs `select_columns`. They exclude `block`, which `Objective` evaluates.
    `l2` is 0, because `curvature` replaces it.
    """

    base: Penalty
    added_terms: PenaltyTerm
    factors: np.ndarray
    curvature: np.ndarray
    center: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    block: PriorBlock | None

    @property
    def terms(self) -> PenaltyTerm:
        return self.base.terms | self.added_terms

    @property
    def strengths(self) -> tuple[float, float]:
        return self.base.strengths

    @cached_property
    def is_unpenalized(self) -> np.ndarray:
        """A mask of the columns in which some coefficient has no separable penalty."""
        return ((self.curvature == 0) & (self._l1_weights == 0)).any(axis=1)

    @cached_property
    def is_bounded(self) -> np.ndarray:
        """A mask of the columns in which some coefficient has a finite bound."""
        return np.isfinite(self.lower).any(axis=1) | np.isfinite(self.upper).any(axis=1)

    @cached_property
    def is_coercive(self) -> bool:
        is_unbounded = (np.isinf(self.lower) | np.isinf(self.upper)) & self._is_flat
        return not is_unbounded.any()

    @cached_property
    def _is_flat(self) -> np.ndarray:
        is_flat = (self.curvature == 0) & (self._l1_weights == 0)
        return is_flat & (self.block.moments[:-1, 1] == 0) if self.block else is_flat

    @cached_property
    def _l1_weights(self) -> np.ndarray:
        return self.l1 * self.factors if self.l1 else np.zeros((1, 1))

    def select_columns(self, indices: np.ndarray) -> "ColumnwisePenalty":
        arrays = {name: getattr(self, name)[indices] for name in _COLUMN_ARRAYS}
        return replace(self, **arrays, block=self.block and self.block.select_columns(indices))

    def is_uniform(self, columns: slice) -> bool:
        """Return whether `columns` have one positive curvature, and no bounds."""
        curvature = self.curvature[columns]
        return 0 < curvature.min() == curvature.max() and not self.is_bounded[columns].any()

    def get_curvature(self) -> np.ndarray:
        return self.curvature

    def get_proximal_terms(self, theta: np.ndarray) -> ProximalTerms:
        coef = theta[:-1]
        return ProximalTerms(coef, self._l1_weights, self.lower - coef, self.upper - coef)

    def compute_value(self, theta: np.ndarray) -> float:
        offsets = theta[:-1] - self.center
        value = compute_dot(offsets, self.curvature * offsets) / 2
        return value + float(np.sum(self._l1_weights * np.abs(theta[:-1]))) if self.l1 else value

    def add_gradient(self, gradient: np.ndarray, theta: np.ndarray) -> np.ndarray:
        result = gradient.copy()
        result[:-1] += self.curvature * (theta[:-1] - self.center)
        return result

    def add_hessian_product(self, product: np.ndarray, step: np.ndarray) -> np.ndarray:
        result = product.copy()
        result[:-1] += self.curvature * step[:-1]
        return result

    def compute_hessian(self, shift: np.ndarray, outputs: list[int]) -> np.ndarray:
        """Return the Hessian for (x − `shift`, 1), with `block`, ordered by `outputs`."""
        diagonal = np.diag(flatten_outputs(self.curvature, len(shift), outputs))
        return diagonal + self.block.compute_hessian(shift, outputs) if self.block else diagonal

    def compute_directional_derivative(
        self, gradient: np.ndarray, theta: np.ndarray, step: np.ndarray
    ) -> float:
        change = compute_dot(gradient, step)
        if self.l1:
            change += np.sum(self._l1_weights * (np.abs(theta + step) - np.abs(theta))[:-1])
        return change

    def scale_gradient(self, gradient: np.ndarray) -> np.ndarray:
        is_feasible = np.where(gradient[:-1] > 0, self.lower < 0, self.upper > 0)
        magnitudes = np.abs(gradient[:-1]) * is_feasible
        return np.divide(magnitudes, self.factors, out=magnitudes, where=magnitudes > 0)

    def project_theta(self, theta: np.ndarray) -> np.ndarray:
        """Clip `theta` to the bounds. A coefficient within rounding error of one is set to it."""
        rows, projected = np.flatnonzero(self.is_bounded), theta.copy()
        coef, lower, upper = theta[rows], self.lower[rows], self.upper[rows]
        margin = _BOUND_TOLERANCE * np.abs(coef)
        coef = np.where(coef - margin <= lower, lower, coef)
        projected[rows] = np.where(coef + margin >= upper, upper, coef)
        return projected

    def mask_direction(self, direction: np.ndarray) -> np.ndarray:
        is_unbounded = np.isinf(np.where(direction[:-1] > 0, self.upper, self.lower))
        intercept = direction[-1] * (self.block.moments[-1, 1] == 0 if self.block else 1)
        return np.vstack([direction[:-1] * (is_unbounded & self._is_flat), intercept])

    def center_outputs(self, theta: np.ndarray) -> np.ndarray:
        """The penalty is convex in a row's shift, so its minimum is clipped to the bounds."""
        coef = theta[:-1]
        curvature_sums = np.broadcast_to(self.curvature, coef.shape).sum(axis=1)
        derivatives = np.sum(self.curvature * (coef - self.center), axis=1)
        shifts = np.where(curvature_sums > 0, -derivatives / curvature_sums, -coef.mean(axis=1))
        centered = coef + shifts[:, None]
        if self.l1:
            rows = np.flatnonzero(self.factors)
            centered[rows] = shift_to_l1_minimum(
                coef[rows], derivatives[rows], curvature_sums[rows], self._l1_weights[rows, 0]
            )
            shifts = centered[:, 0] - coef[:, 0]
        min_shifts, max_shifts = (self.lower - coef).max(axis=1), (self.upper - coef).min(axis=1)
        clipped = np.clip(shifts, min_shifts, max_shifts)
        centered = np.where((clipped == shifts)[:, None], centered, coef + clipped[:, None])
        return self.project_theta(np.vstack([centered, theta[-1] - theta[-1].mean()]))


def apply_coefficient_options(
    base: Penalty, options: CoefficientOptions | None, column_count: int
) -> Penalty:
    """Return `base` with `options`, or `base` itself if they have no effect."""
    if options is None:
        return base

    def fill_array(array: np.ndarray | None, default: float) -> np.ndarray:
        if array is None:
            return np.full((column_count, 1), default)
        return np.array(array, float, order="C").reshape(column_count, -1)

    lower, upper = fill_array(options.lower, -np.inf), fill_array(options.upper, np.inf)
    factors, prior = fill_array(options.factors, 1.0), options.prior
    terms = PenaltyTerm.PRIOR if prior else PenaltyTerm.NONE
    if np.isfinite(lower).any() or np.isfinite(upper).any():
        terms |= PenaltyTerm.BOUNDS
    if base and (factors != 1).any():
        terms |= PenaltyTerm.FACTORS
    if not terms:
        return base
    if not isinstance(base, ElasticNet):
        raise ValueError("bounds, `penalty_factor` and `prior` need the elastic-net `penalty`")
    curvature, center, block = base.l2 * factors, np.zeros((column_count, 1)), None
    if prior:  # the sum of two quadratics is one quadratic, apart from a constant
        curvature = np.ascontiguousarray(curvature + prior.diagonal)
        center = prior.diagonal * prior.mean[:-1] / np.where(curvature > 0, curvature, 1)
        block = PriorBlock.from_prior(prior)
    return ColumnwisePenalty(
        base.l1, 0.0, base, terms, factors, curvature, center, lower, upper, block
    )
