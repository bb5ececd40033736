"""Starting points for `solver="auto"`, computed by solving a smaller problem.

A poor start costs extra passes over X, but does not change the result.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from dist_logreg._utils.jit import as_read_only
from dist_logreg._utils.sampling import draw_rows
from dist_logreg._utils.thread_pool import map_row_slices
from dist_logreg.distributed.layout import MAX_FACTOR_SIZE, Layout
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.distributed.slicing import join_slices
from dist_logreg.io.labels import Targets
from dist_logreg.linalg import blas
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.linalg.triangular import (
    get_unpacked_size,
    pack_lower_triangles,
    solve_transposed,
    unpack_triangle,
)
from dist_logreg.optimize.objective import Objective, ObjectiveConfig
from dist_logreg.optimize.penalties.base import PenaltyTerm
from dist_logreg.optimize.preconditioners.config import OperationCosts
from dist_logreg.optimize.preconditioners.factors import factor_with_jitter
from dist_logreg.optimize.quantization import is_quantization_worthwhile, quantize_objective
from dist_logreg.optimize.solvers.local_objective import build_local_objective
from dist_logreg.optimize.solvers.loop import StoppingCriteria
from dist_logreg.optimize.solvers.subspace import solve_in_subspace

# Minimizes an objective from the intercept-only model, and returns θ.
type SubproblemSolver = Callable[[Objective, StoppingCriteria], DistributedValue]

_MIN_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COLUMN, _MAX_SAMPLE_FRACTION = 20_000, 100, 1 / 8
_MAX_SAMPLE_NNZ = 1 << 23  # for data on disk, because the sample is kept in memory
_MIN_ROW_SPACE_COLUMNS = 200  # with fewer, the d × d Hessian has a negligible cost
# The maximum cost of XXᵀ in passes over X, and the maximum at which it is computed in float64.
_MAX_GRAM_PASSES, _MAX_FLOAT64_GRAM_PASSES = 80, 8
_MIN_SUBSPACE_GRAM_PASSES = 20  # below this, XXᵀ costs no more than the products with it
_MIN_QUANTIZED_TOL = 1e-4  # about the relative error of a fit on the 16-bit copy
_INITIAL_JITTER = {4: 1e-9, 8: 2e-14}  # relative to the diagonal of XXᵀ, by its item size
# Relative too. With a smaller pivot, a float32 factor would cost extra iterations on X.
_MIN_FLOAT32_PIVOT = 1e-3


def build_null_theta(objective: Objective) -> DistributedValue:
    """Return θ of the intercept-only model, ignoring offsets."""
    intercept = objective.config.loss.compute_null_intercept(objective.class_weight_sums)
    return objective.build_constant_theta(intercept)


def choose_initial_theta(
    objective: Objective, solve: SubproblemSolver, tol: float, seed: int
) -> DistributedValue:
    """Start tall data from a sample of rows, and wide data from its row space, if that is cheap."""
    layout = objective.layout
    sample_size = max(_MIN_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COLUMN * layout.column_count)
    fits_in_memory = (
        not layout.is_on_disk or sample_size * layout.nnz / layout.row_count <= _MAX_SAMPLE_NNZ
    )
    if fits_in_memory and sample_size <= _MAX_SAMPLE_FRACTION * layout.row_count:
        # A tighter tolerance would be below the sampling error.
        stopping = StoppingCriteria(tol=0.1, max_iter=20, is_final=False)
        return solve(_sample_objective(objective, sample_size / layout.row_count, seed), stopping)
    theta, is_close = None, False
    if _should_use_subspace(objective):
        may_quantize = tol >= _MIN_QUANTIZED_TOL and is_quantization_worthwhile(objective)
        quantized = quantize_objective(objective) if may_quantize else None
        theta, is_close = solve_in_subspace(quantized or objective, tol, seed)
    if not is_close and should_use_row_space(objective):
        return _solve_in_row_space(objective, solve, tol)
    return theta or build_null_theta(objective)


def _should_use_subspace(objective: Objective) -> bool:
    """Return whether products with XXᵀ are expected to cost less than forming it."""
    layout, costs = objective.layout, OperationCosts.from_objective(objective)
    return (
        objective.config.penalty.terms is PenaltyTerm.L2
        and costs.output_count == 1
        and layout.storage.has_blas_gram
        and layout.column_count >= 2 * layout.row_count
        and costs.row_gram_passes > _MIN_SUBSPACE_GRAM_PASSES
        and not layout.is_on_disk  # where so many passes would need checkpoints
        and not (objective.warm_start_cache and should_use_row_space(objective))  # a path reuses it
    )


def should_use_row_space(objective: Objective) -> bool:
    """Return whether the start from XXᵀ is valid for the penalty, and saves time."""
    return objective.config.penalty.terms is PenaltyTerm.L2 and is_row_space_cheaper(
        objective.layout, OperationCosts.from_objective(objective)
    )


def is_row_space_cheaper(layout: Layout, costs: OperationCosts) -> bool:
    return (
        layout.column_count >= max(2 * layout.row_count, _MIN_ROW_SPACE_COLUMNS)
        and layout.has_full_columns
        and layout.storage.has_blas_gram
        and layout.row_count**2 <= MAX_FACTOR_SIZE / 4
        and costs.row_gram_passes <= _MAX_GRAM_PASSES
    )


def _sample_objective(objective: Objective, fraction: float, seed: int) -> Objective:
    """Return the objective on a reweighted sample of rows, which stays on the workers."""
    coordinator, axes = objective.coordinator, (PartitionAxis.SAMPLES, PartitionAxis.SAMPLES)
    row_indices, targets = coordinator.apply(
        _draw_targets, objective.targets, objective.class_weight_sums, fraction, seed, into=axes
    )
    if objective.layout.has_full_rows:  # no collective needs the exact counts, which take a round
        row_counts = [math.ceil(fraction * count) for count in objective.layout.row_counts]
    else:
        row_counts = coordinator.gather(coordinator.apply(len, row_indices))
    return objective.with_data(objective.copy_rows(row_indices, row_counts), targets)


def _draw_targets(
    targets: Targets, class_weight_sums: np.ndarray, fraction: float, seed: int
) -> tuple[np.ndarray, Targets]:
    # All classes get the same number of draws, however rare they are.
    sums = np.where(class_weight_sums > 0, class_weight_sums, 1)

    def fill_rows(importance: np.ndarray, weights: np.ndarray, labels: np.ndarray) -> None:
        np.divide(weights, sums.take(labels, out=importance, mode="clip"), importance)

    importance = np.empty(len(targets.labels))
    map_row_slices(fill_rows, importance, targets.weights, targets.labels)
    row_indices, weights = draw_rows(importance, fraction, seed)
    sample = targets.take_rows(row_indices)
    return row_indices, replace(sample, weights=weights * sums[sample.labels])


def _solve_in_row_space(
    objective: Objective, solve: SubproblemSolver, tol: float
) -> DistributedValue:
    """Under L2 the optimum has the form θ = Xᵀα, and the problem depends only on XXᵀ.

    Any L with LLᵀ = XXᵀ therefore has the same optimal logits, and L is only n × n.
    """
    coordinator, config = objective.coordinator, objective.config
    factor, means = objective.get_or_compute(_factor_row_gram)
    if factor.get() is None:
        return build_null_theta(objective)
    subproblem = build_local_objective(
        objective, factor.get(), join_slices(coordinator.gather(objective.targets))
    )
    stopping = StoppingCriteria(max(tol / 4, 1e-8), max_iter=500, is_final=False)
    coef, intercept = subproblem.gather_theta(solve(subproblem, stopping))
    solve_transposed(factor.get(), class_vectors := coef.T.copy())
    alpha = class_vectors.T
    if config.fit_intercept:
        alpha -= alpha.mean(axis=0)  # then X and its centered form give the same Xᵀα
    theta = objective.rmatvec(
        coordinator.scatter(
            PartitionAxis.SAMPLES, objective.layout.split_rows(np.ascontiguousarray(alpha))
        )
    )
    return coordinator.apply(_replace_intercept, theta, means, intercept, config)


def _factor_row_gram(objective: Objective) -> tuple[DistributedValue, DistributedValue]:
    """Return L, and the column means that were subtracted from X."""
    coordinator, is_centered = objective.coordinator, objective.config.fit_intercept
    passes = OperationCosts.from_objective(objective).row_gram_passes
    dtype = np.float64 if passes <= _MAX_FLOAT64_GRAM_PASSES else np.float32
    axes = PartitionAxis.REDUCED, PartitionAxis.FEATURES
    gram, means = coordinator.apply(
        _compute_packed_row_gram, objective.X, is_centered, dtype, into=axes, combine=np.add
    )
    return coordinator.apply(_compute_cholesky, gram, is_centered), means


def _compute_packed_row_gram(
    block: BlockMatrix, is_centered: bool, dtype: type
) -> tuple[np.ndarray, np.ndarray]:
    gram, means = block.compute_row_gram(is_centered, dtype)
    return pack_lower_triangles(gram), means


def _compute_cholesky(packed_gram: np.ndarray, is_centered: bool) -> np.ndarray | None:
    """Return L, in float32 if XXᵀ is float32 and well conditioned, or None if XXᵀ overflowed."""
    size = get_unpacked_size(packed_gram)
    diagonal = packed_gram[np.arange(1, size + 1).cumsum() - 1].astype(np.float64)
    diagonal = np.maximum(diagonal, np.finfo(np.float32).tiny)
    # Centering makes XXᵀ singular. A constant column restores the rank, and its optimal
    # coefficient is zero.
    constant = diagonal.mean() / size if is_centered else 0.0
    diagonal += constant
    if not diagonal.max() < np.finfo(packed_gram.dtype).max:
        return None
    fill_lower = partial(unpack_triangle, as_read_only(packed_gram), constant)
    if packed_gram.dtype == np.float32:
        lower: np.ndarray = np.zeros((size, size), np.float32)
        fill_lower(lower)
        is_factored = blas.factor_cholesky(lower)
        if is_factored and (lower.diagonal() ** 2 / diagonal).min() > _MIN_FLOAT32_PIVOT:
            return lower
    lower = np.zeros((size, size))
    factor_with_jitter(fill_lower, diagonal, _INITIAL_JITTER[packed_gram.itemsize], lower)
    return lower


def _replace_intercept(
    theta: np.ndarray, means: np.ndarray, intercept: np.ndarray, config: ObjectiveConfig
) -> np.ndarray:
    return np.vstack([theta[:-1], intercept / config.slice_count - means @ theta[:-1]])
