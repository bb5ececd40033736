"""The preconditioner for smooth objectives: a factored approximation of the Hessian.

Each column block is preconditioned independently, so no vector of length d is sent between them.

For data too wide for a full matrix, a diagonal has one of two corrections.

Low rank. Correlated columns give the Hessian H a few dominant eigenvalues. For a basis Ω of their
eigenvectors, UUᵀ = HΩ(ΩᵀHΩ)⁻¹ΩᵀH is the Nyström approximation, and M = UUᵀ + Ψ, where Ψ is the
diagonal of the remainder. Then M⁻¹ = Ψ⁻¹ − WWᵀ. Unlike a full matrix, M spans all column blocks.

Damping. For column variances v and a ridge λ, Σⱼ vⱼ / (vⱼ + λ) is the effective rank of the
diagonal. That of the true Hessian is less than the row count. If the diagonal's is larger, many
columns are redundant, and scaling them differently slows L-BFGS. So λ is increased until the rank
is feasible.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from dist_logreg._utils.sampling import draw_rows
from dist_logreg._utils.thread_pool import parallel_map
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.linalg.triangular import pack_lower_triangles, unpack_lower_triangles
from dist_logreg.optimize.cache import CurvatureSums, WarmStartCache
from dist_logreg.optimize.losses import Loss, SoftmaxLoss
from dist_logreg.optimize.objective import Objective, Point
from dist_logreg.optimize.preconditioners.config import RANK, PreconditionerConfig, Structure
from dist_logreg.optimize.preconditioners.core_matrix import add_core_matrix
from dist_logreg.optimize.preconditioners.factors import (
    Factor,
    build_diagonal_factor,
    build_joint_factor,
    build_per_class_factor,
)
from dist_logreg.optimize.preconditioners.preconditioner import ConvergenceEstimate, Preconditioner
from dist_logreg.optimize.preconditioners.row_sum_direction import correct_row_sum_direction

# The relative change of a row's curvature is about the absolute change of its logit.
_MAX_REUSE_LOGIT_CHANGE = 0.25
_FACTOR_BUILDERS: dict[Structure, Callable[..., Factor]] = {
    Structure.DIAGONAL: build_diagonal_factor,
    Structure.PER_CLASS: build_per_class_factor,
    Structure.JOINT: build_joint_factor,
}


@dataclass(frozen=True)
class SmoothPreconditioner(Preconditioner):
    factor: DistributedValue  # a `Factor` for each slice of θ

    def solve(self, point: Point) -> tuple[DistributedValue, DistributedValue]:
        """Return M⁻¹g for g = `point.gradient`, and the sums for `estimate_convergence`."""
        coordinator, config = self.objective.coordinator, self.objective.config
        axes = PartitionAxis.FEATURES, PartitionAxis.REDUCED
        step, sums = coordinator.apply(Factor.solve, self.factor, point.gradient, config, into=axes)
        if not self.config.is_low_rank:
            return step, sums
        projections = coordinator.reduce_sum(_project_gradient, self.factor, point.gradient)
        step = coordinator.apply(_correct_step, self.factor, step, projections, config.loss)
        return step, coordinator.apply(_correct_sums, sums, projections)

    def estimate_convergence(self, sums: DistributedValue, point: Point) -> ConvergenceEstimate:
        decrement, gap_bound, squared_norm, unresolved_count = sums.get().tolist()
        # Strong convexity gives half of `gap_bound`; the rest covers the inexact intercept term.
        return ConvergenceEstimate(
            abs(decrement),
            gap_bound,
            math.sqrt(squared_norm),
            is_resolved=not unresolved_count,
            safety_factor=self._get_safety_factor(is_resolved=not unresolved_count),
        )


def build_preconditioner(
    objective: Objective,
    point: Point,
    config: PreconditionerConfig,
    seed: int = 0,
    may_reuse: bool = False,
) -> SmoothPreconditioner:
    """Build the approximation that `config` describes, from the curvature at `point`.

    With `may_reuse`, a fit on a regularization path reuses the previous fit's sums over the rows
    if no logit has changed by more than `_MAX_REUSE_LOGIT_CHANGE`.
    """
    cache = objective.warm_start_cache or WarmStartCache()
    if not (
        may_reuse
        and cache.curvature
        and cache.curvature.config == config
        and objective.compute_max_logit_change(point.logits, cache.curvature.logits).get()
        <= _MAX_REUSE_LOGIT_CHANGE
    ):
        cache.curvature = _sum_curvature(objective, point, config, seed)
    sums, weights = cache.curvature.sums, cache.curvature.row_weights
    factor = objective.coordinator.apply(
        _FACTOR_BUILDERS[config.structure], *sums, objective.shift, point.theta, objective.config
    )
    if config.is_low_rank:
        factor = _add_low_rank_term(objective, factor, weights, seed)
    elif config.structure is Structure.DIAGONAL:
        if sets := objective.get_one_hot_sets():
            factor = objective.coordinator.apply(uncenter_sets, factor, sets.column_bounds)
        if config.has_core_matrix:
            factor = add_core_matrix(objective, factor, weights, config.row_fraction, seed)
        if config.is_damped:
            factor = _damp_diagonal(objective, factor, weights)
            factor = correct_row_sum_direction(objective, factor, weights)
    return SmoothPreconditioner(objective, config, factor)


def _sum_curvature(
    objective: Objective, point: Point, config: PreconditionerConfig, seed: int
) -> CurvatureSums:
    coordinator, shift, loss = objective.coordinator, objective.shift, objective.config.loss
    curvature = objective.compute_curvature(point.logits)
    if config.structure is Structure.JOINT:
        grams = _sum_grams(objective, _compute_pair_grams, curvature, shift, loss)
        return CurvatureSums(config, point.logits, (grams,), None)
    weights, moments = coordinator.apply(loss.get_hessian_diagonal, curvature), None
    is_sample_partial = config.row_fraction < 1 and not objective.is_sample_representative
    if config.structure is Structure.DIAGONAL or is_sample_partial or config.single_precision:
        moments = objective.compute_moments(weights)
    if config.structure is Structure.DIAGONAL:
        return CurvatureSums(config, point.logits, (moments,), weights)
    grams = _sum_grams(objective, _compute_class_grams, weights, shift, config, seed)
    return CurvatureSums(config, point.logits, (grams, moments), None)


def _sum_grams(
    objective: Objective, function: Callable[..., np.ndarray], *arguments: Any
) -> DistributedValue:
    """Sum the lower triangles that `function(block, *arguments)` returns, over each grid column."""
    coordinator, axis = objective.coordinator, PartitionAxis.FEATURES
    if objective.layout.has_full_columns:
        return coordinator.apply(function, objective.X, *arguments, into=axis)
    grams = coordinator.apply(function, objective.X, *arguments)
    packed = coordinator.apply(pack_lower_triangles, grams, into=axis)
    return coordinator.apply(unpack_lower_triangles, packed)


def _compute_class_grams(
    block: BlockMatrix,
    weights: np.ndarray,
    shift: np.ndarray,
    config: PreconditionerConfig,
    seed: int,
) -> np.ndarray:
    size, output_count = block.column_count + 1, weights.shape[1]
    grams = np.zeros((output_count, size, size), np.float32 if config.single_precision else float)

    def fill_gram(k: int) -> None:
        block.add_gram(*draw_rows(weights[:, k], config.row_fraction, seed + k), shift, grams[k])

    parallel_map(fill_gram, range(output_count), block.nnz * output_count)
    return grams


def _compute_pair_grams(
    block: BlockMatrix, curvature: np.ndarray, shift: np.ndarray, loss: SoftmaxLoss
) -> np.ndarray:
    """Return a Gram matrix weighted by hₖhₗ for each pair of classes k < l."""
    pairs = list(combinations(range(loss.output_count), 2))
    grams = np.zeros((len(pairs), block.column_count + 1, block.column_count + 1))
    probabilities, row_indices = loss.recover_probabilities(curvature), np.arange(block.row_count)
    for (first, second), gram in zip(pairs, grams, strict=True):
        block.add_gram(row_indices, curvature[:, first] * probabilities[:, second], shift, gram)
    return grams


_MIN_REMAINDER_FRACTION = 1e-3  # of a column's variance
_MIN_RELATIVE_EIGENVALUE = 1e-12
_MAX_RANK_PER_ROW = 0.5
_RIDGE_MULTIPLIERS = 2.0 ** np.arange(13)
_SAMPLED_COLUMN_COUNT = 1000


def _add_low_rank_term(
    objective: Objective, diagonal: DistributedValue, weights: DistributedValue, seed: int
) -> DistributedValue:
    """Return the `Factor` that extends `diagonal`, for the rows' curvatures `weights`.

    Each call advances the cached basis Ω by one power iteration, and the first call by two.
    """
    coordinator, bases, terms = objective.coordinator, objective.cache.low_rank_bases, []
    for k in range(objective.config.loss.output_count):
        factor, key = coordinator.apply(_select_class, diagonal, k), (objective.X.key, k)
        basis = bases.get(key) or coordinator.apply(_draw_basis, factor, seed)
        for _ in range(1 if key in bases else 2):
            weighted = coordinator.apply(_weight_rows, objective.matvec(basis), weights, k)
            product = coordinator.apply(_center_product, objective.rmatvec(weighted), factor)
            grams = coordinator.reduce_sum(_compute_basis_grams, basis, product, factor)
            roots = coordinator.apply(_compute_inverse_root, grams)
            basis = coordinator.apply(_orthonormalize_basis, product, factor, roots)
        bases[key] = basis
        axes = PartitionAxis.FEATURES, PartitionAxis.FEATURES, PartitionAxis.REDUCED
        inverse, scaled, gram = coordinator.apply(_split_hessian, product, factor, roots, into=axes)
        root = coordinator.apply(_compute_capacitance_root, gram)
        terms += [inverse, coordinator.apply(_compute_directions, scaled, factor, root)]
    return coordinator.apply(_assemble_factor, diagonal, *terms)


def _project_gradient(factor: Factor, gradient: np.ndarray) -> np.ndarray:
    """Return Wᵀg for each class."""
    return np.array([directions @ gradient[:, k] for k, directions in enumerate(factor.directions)])


def _correct_step(
    factor: Factor, step: np.ndarray, projections: np.ndarray, loss: Loss
) -> np.ndarray:
    """Subtract WWᵀg from `step`, given the `projections` Wᵀg."""
    change = np.array([projections[k] @ factor.directions[k] for k in range(len(projections))])
    return step - loss.center_outputs(np.ascontiguousarray(change.T))


def _correct_sums(sums: np.ndarray, projections: np.ndarray) -> np.ndarray:
    """Subtract gᵀWWᵀg from the decrement, which is the first of the convergence `sums`."""
    return np.append(sums[0] - np.vdot(projections, projections), sums[1:])


def _select_class(factor: Factor, k: int) -> Factor:
    """Return the means and inverse variances of class `k`, each of shape (columns, 1)."""
    return Factor(factor.means[:, [k]], factor.inverse_diagonal[:-1, [k]], factor.curvature_sum[k])


def _append_intercept(coef: np.ndarray, factor: Factor) -> np.ndarray:
    """Convert steps for centered columns to changes of θ."""
    return np.vstack([coef, -factor.means.T @ coef])


def _draw_basis(factor: Factor, seed: int) -> np.ndarray:
    noise = np.random.default_rng(seed).random((len(factor.means), RANK)) - 0.5
    return _append_intercept(noise * np.sqrt(factor.inverse_diagonal), factor)


def _weight_rows(logits: np.ndarray, weights: np.ndarray, k: int) -> np.ndarray:
    return logits * weights[:, [k]]


def _center_product(product: np.ndarray, factor: Factor) -> np.ndarray:
    return product[:-1] - factor.means * product[-1]


def _compute_basis_grams(basis: np.ndarray, product: np.ndarray, factor: Factor) -> np.ndarray:
    """Return ΩᵀHΩ and the Gram matrix of the next basis, for `product` = HΩ."""
    return np.array([basis[:-1].T @ product, product.T @ (factor.inverse_diagonal * product)])


def _compute_inverse_root(matrices: np.ndarray) -> np.ndarray:
    """For each symmetric matrix, return an R such that RRᵀ is its pseudo-inverse."""
    values, vectors = np.linalg.eigh(np.nan_to_num(matrices, posinf=0, neginf=0))
    is_significant = values > _MIN_RELATIVE_EIGENVALUE * np.abs(values).max(axis=-1, keepdims=True)
    return vectors * np.where(is_significant, values**-0.5, 0)[..., None, :]


def _compute_capacitance_root(gram: np.ndarray) -> np.ndarray:
    """Return the inverse root of I + UᵀΨ⁻¹U, the inner matrix of the Woodbury identity."""
    return _compute_inverse_root(gram + np.eye(len(gram)))


def _orthonormalize_basis(product: np.ndarray, factor: Factor, roots: np.ndarray) -> np.ndarray:
    return _append_intercept(factor.inverse_diagonal * product @ roots[1], factor)


def _split_hessian(
    product: np.ndarray, factor: Factor, roots: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return Ψ⁻¹, Ψ⁻¹U and UᵀΨ⁻¹U."""
    U, inverse_variances = product @ roots[0], factor.inverse_diagonal[:, 0]
    remainder_fraction = 1 - inverse_variances * np.einsum("jr,jr->j", U, U)
    inverse = inverse_variances / np.maximum(remainder_fraction, _MIN_REMAINDER_FRACTION)
    scaled = inverse[:, None] * U
    return inverse, scaled, U.T @ scaled


def _compute_directions(scaled: np.ndarray, factor: Factor, root: np.ndarray) -> np.ndarray:
    """Return Wᵀ, for `scaled` = Ψ⁻¹U."""
    return np.ascontiguousarray(_append_intercept(scaled @ root, factor).T)


def _assemble_factor(diagonal: Factor, *terms: np.ndarray) -> Factor:
    """`terms` holds Ψ⁻¹ and then Wᵀ for each class."""
    inverse = np.vstack([np.transpose(terms[::2]), diagonal.inverse_diagonal[-1]])
    return replace(diagonal, inverse_diagonal=np.ascontiguousarray(inverse), directions=terms[1::2])


def uncenter_sets(factor: Factor, column_bounds: np.ndarray) -> Factor:
    """Replace each variance in a one-hot set by the level's sum of curvatures h.

    A set's block of the centered Hessian is diag(h) − hhᵀ / Σh, and its centered gradient g sums to
    zero. So g / h solves the block exactly, where g / variance overshoots on frequent levels.
    """
    inverse = factor.inverse_diagonal.copy()
    for start, stop in column_bounds:
        means, set_inverse = factor.means[start:stop], inverse[start:stop]
        set_inverse /= 1 + set_inverse * means * means * factor.curvature_sum
    return replace(factor, inverse_diagonal=inverse)


def _damp_diagonal(
    objective: Objective, factor: DistributedValue, weights: DistributedValue
) -> DistributedValue:
    """Return the diagonal `factor` with extra ridge, for the rows' curvatures `weights`."""
    coordinator, ridge = objective.coordinator, objective.config.penalty.l2
    ranks = coordinator.reduce_sum(_compute_effective_ranks, factor, ridge)
    weight_sums = coordinator.reduce_sum(_sum_weight_powers, weights)
    return coordinator.apply(
        _add_ridge, factor, coordinator.apply(_choose_extra_ridge, ranks, weight_sums, ridge)
    )


def _compute_effective_ranks(factor: Factor, ridge: float) -> np.ndarray:
    """Return the effective rank for each of `_RIDGE_MULTIPLIERS` (rows) and class (columns)."""
    inverse = factor.inverse_diagonal[:-1]
    sample = inverse[:: 1 + len(inverse) // _SAMPLED_COLUMN_COUNT]
    ratios = np.where(sample > 0, 1 - ridge * sample, 0)  # v / (v + λ)
    damped_ratios = ratios / (ratios + _RIDGE_MULTIPLIERS[:, None, None] * (1 - ratios))
    return damped_ratios.mean(axis=1) * len(inverse)


def _sum_weight_powers(weights: np.ndarray) -> np.ndarray:
    return np.array([np.einsum("ik->k", weights), np.einsum("ik,ik->k", weights, weights)])


def _choose_extra_ridge(ranks: np.ndarray, weight_sums: np.ndarray, ridge: float) -> np.ndarray:
    effective_row_count = weight_sums[0] ** 2 / weight_sums[1]
    indices = (ranks > _MAX_RANK_PER_ROW * effective_row_count).sum(axis=0)
    return ridge * (_RIDGE_MULTIPLIERS.take(indices, mode="clip") - 1)


def _add_ridge(factor: Factor, extra_ridge: np.ndarray) -> Factor:
    if not extra_ridge.any():
        return factor
    inverse = factor.inverse_diagonal.copy()
    inverse[:-1] /= 1 + extra_ridge * inverse[:-1]
    return replace(factor, inverse_diagonal=inverse)
