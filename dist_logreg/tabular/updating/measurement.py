"""Compute the `Curvature` of a finished fit on its shards, in one pass over X and a sample.

The diagonal is exact. The block takes its correlations from a sample that depends only on the order
of the rows. The sampled rows are joined on a shard, so only sums reach the client.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from dist_logreg._utils.sampling import hash_integers
from dist_logreg.distributed.layout import fill_ranges, select_ranges
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.fitting.result import FitResult
from dist_logreg.io.labels import compute_class_totals
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.linalg.panels import build_slices
from dist_logreg.optimize.coefficient_options import CoefficientOptions
from dist_logreg.optimize.column_statistics import sum_about_shift
from dist_logreg.optimize.losses import Loss
from dist_logreg.optimize.objective import Objective
from dist_logreg.optimize.problem import Problem
from dist_logreg.tabular.updating.curvature import (
    Curvature,
    choose_block_terms,
    choose_centers,
    pool_moments,
    sum_curvatures,
)

MAX_CLASS_COUNT = 1000  # the block has at least a row and a column for each class
# The sample has at least this many rows, this many entries, and rows for each coefficient.
_MIN_SAMPLE_ROWS, _MIN_SAMPLE_ENTRIES, _ROWS_PER_COEFFICIENT = 2048, 1 << 17, 16
# A partial block grows with the rows. Fitted to fewer, it is overconfident, and inflates the file.
_MIN_ROWS_PER_COEFFICIENT = 8
# With fewer effective rows, a term's correlations are noise, and would disclose those rows.
_MIN_CORRELATED_ROWS = 5
_MAX_GATHERED_SIZE = 1 << 21  # values in one round, which the scheduler may have to hold
_MAX_SMALL_SIZE = 1 << 19  # entries of a dense X
_MAX_COPIED_ENTRIES = 1 << 21  # of the sampled rows, before their terms are selected


def measure_curvature(
    problem: Problem,
    result: FitResult,
    logits: DistributedValue | None,
    previous: Curvature | None,
    is_balanced: bool,
) -> Curvature | None:
    """Return the curvature of `problem` at its `result`, plus that of any `previous` rows.

    `logits` are those of `result`, if known. Return None if there are too many classes, or if
    the curvature is beyond the range of float32.
    """
    if len(problem.classes) > MAX_CLASS_COUNT:
        return None
    # The loss of the earlier rows is the prior, so this objective is the loss of all rows.
    options = problem.coefficient_options or CoefficientOptions()
    loss_options = CoefficientOptions(prior=options.prior) if options.prior else None
    objective = replace(problem, coefficient_options=loss_options).build_objective(math.inf, 0.0)
    gradient, arrays = None, (options.lower, options.upper, options.factors)
    needs_gradient = result.penalty.l1_ratio or any(array is not None for array in arrays)
    if needs_gradient or logits is None:
        linear = result.predictor
        theta = objective.layout.split_theta(
            linear.coef.T, linear.intercept + problem.sampling_bias
        )
        point = objective.evaluate_point(objective.scatter_slices(theta))
        logits = point.logits
    if needs_gradient:
        slices = problem.coordinator.apply(_drop_intercept, point.gradient)
        gradient = _gather_columns(objective, slices, problem.loss.output_count)
    row_curvature = objective.compute_curvature(logits)
    with np.errstate(over="ignore", invalid="ignore"):
        curvature = _accumulate_curvature(objective, row_curvature, previous)
    totals = None
    if is_balanced:
        axes = PartitionAxis.SAMPLES, PartitionAxis.REDUCED
        _, sums = problem.coordinator.apply(compute_class_totals, problem.sample_arrays, into=axes)
        totals = np.bincount(sums.get().classes, sums.get().totals, len(problem.classes))
        if previous and previous.class_totals is not None:
            totals += previous.class_totals
    members = curvature.centers, curvature.diagonal_root, curvature.block_root, gradient
    if not all(array is None or np.isfinite(array).all() for array in members):
        return None
    return replace(curvature, gradient=gradient, class_totals=totals)


def _accumulate_curvature(
    objective: Objective, row_curvature: DistributedValue, previous: Curvature | None
) -> Curvature:
    coordinator, loss = objective.coordinator, objective.config.loss
    weights = coordinator.apply(loss.get_hessian_diagonal, row_curvature)
    axes = PartitionAxis.FEATURES, PartitionAxis.FEATURES, PartitionAxis.REDUCED
    is_small = objective.layout.storage.has_blas_gram and objective.layout.nnz <= _MAX_SMALL_SIZE
    sum_moments = _sum_small_moments if is_small else BlockMatrix.compute_moments
    moments = sum_about_shift(sum_moments, objective.X, objective.shift, weights)
    center_slices, root_slices, slice_totals = coordinator.apply(
        _center_moments, moments, objective.shift, into=axes, combine=max
    )
    del weights, moments
    roots = _gather_columns(objective, root_slices, loss.output_count)
    centers, totals = objective.gather_columns(center_slices), np.array(slice_totals.get())
    max_count = objective.layout.row_count // (_MIN_ROWS_PER_COEFFICIENT * loss.output_count)
    if previous:
        batch = Curvature.from_block(centers, roots, np.arange(0), np.diag(totals))
        pooled_centers, variances = pool_moments([previous, batch])
        max_count += len(previous.block_terms)
    else:
        variances = np.einsum("jk,jk->j", roots, roots, dtype=float) / totals.sum()
    terms = choose_block_terms(variances, loss.output_count, max_count)
    block, is_correlated = _sample_block(objective, row_curvature, totals.sum(), centers, terms)
    exact_roots = np.append(roots[terms], np.sqrt(totals))
    block = _rescale_block(block, exact_roots, is_correlated.repeat(loss.output_count))
    batch = Curvature.from_block(centers, roots, terms, block)
    return sum_curvatures([previous, batch], pooled_centers, terms) if previous else batch


def _gather_columns(objective: Objective, value: DistributedValue, width: int) -> np.ndarray:
    """Return the (d, `width`) float32 array whose slices are `value`."""
    coordinator, layout = objective.coordinator, objective.layout
    array = np.empty((layout.column_count, width), np.float32)
    length = max(1, _MAX_GATHERED_SIZE // (width * len(layout.column_counts)))
    for start in range(0, max(layout.column_counts), length):
        span = slice(start, start + length)
        parts = coordinator.gather(coordinator.apply(_slice_rows, value, span))
        for ranges, rows in zip(layout.column_ranges, parts, strict=True):
            fill_ranges(array, select_ranges(ranges, span), rows)
    return array


def _slice_rows(array: np.ndarray, span: slice) -> np.ndarray:
    return array[span]


def _drop_intercept(gradient: np.ndarray) -> np.ndarray:
    return gradient[:-1].astype(np.float32)


def _sum_small_moments(block: BlockMatrix, weights: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """As `BlockMatrix.compute_moments`, whose kernel the fit of a small X has not compiled."""
    U = np.ones((block.row_count, block.column_count + 1))
    U[:, :-1] = block.take_rows(np.arange(block.row_count)).to_dense() - shift
    with np.errstate(over="ignore", invalid="ignore"):
        return np.stack([U.T @ weights, np.square(U).T @ weights], axis=1)


def _center_moments(
    moments: np.ndarray, shift: np.ndarray
) -> tuple[np.ndarray, np.ndarray, list[float]]:
    """Return the centers, the roots of the second moments about them, and the sums of weights."""
    first, second, totals = moments[:-1, 0], moments[:-1, 1], moments[-1, 0]
    total = max(totals.sum(), np.finfo(float).tiny)
    with np.errstate(over="ignore", invalid="ignore"):
        means = np.einsum("jk->j", first) / total
        centers = choose_centers(shift + means, np.einsum("jk->j", second) / total - means**2)
        roots, moved = second.astype(float), np.flatnonzero(centers != shift)
        offsets = (centers - shift)[moved, None]
        roots[moved] += offsets * (offsets * totals - 2 * first[moved])
        return centers, np.sqrt(roots.clip(0, out=roots), roots).astype(np.float32), totals.tolist()


def _rescale_block(block: np.ndarray, roots: np.ndarray, is_correlated: np.ndarray) -> np.ndarray:
    """Return the matrix with the diagonal `roots`², and the correlations of `block` in the mask."""
    diagonal = block.diagonal()
    factors = roots / np.sqrt(np.where(is_correlated & (diagonal > 0), diagonal, np.inf))
    rescaled = block * factors * factors[:, None]
    np.fill_diagonal(rescaled, roots**2)
    return rescaled


def _sample_block(
    objective: Objective,
    row_curvature: DistributedValue,
    total: float,
    centers: np.ndarray,
    terms: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return an estimate of the block, and a mask of its rows that enough sampled rows support."""
    coordinator, layout, loss = objective.coordinator, objective.layout, objective.config.loss
    size = (len(terms) + 1) * loss.output_count
    sample_size = max(
        _MIN_SAMPLE_ROWS,
        _MIN_SAMPLE_ENTRIES // size,
        _ROWS_PER_COEFFICIENT * size * bool(len(terms)),
    )
    threshold = total / sample_size if layout.row_count > sample_size else 0.0
    ranges = coordinator.scatter(PartitionAxis.SAMPLES, layout.row_ranges)
    rows, sampled_curvature = coordinator.apply(
        _draw_rows, row_curvature, ranges, threshold, loss, into=(PartitionAxis.SAMPLES,) * 2
    )
    # For each slice of θ: its columns that are in the block, and their indices in `terms`.
    positions = np.full(layout.column_count, -1, np.int16)
    positions[terms] = np.arange(len(terms))
    slices = layout.split_columns(positions)
    columns = objective.scatter_slices([np.flatnonzero(part >= 0) for part in slices])
    # In this layout the first shard of each grid row, and never the client, owns its vectors.
    shard_layout = replace(layout.merge_row_slices(), has_long_vectors=True)
    parts = coordinator.apply(
        _take_entries,
        objective.X,
        coordinator.convert_to_block_indices(rows),
        coordinator.convert_to_block_indices(columns),
        objective.scatter_slices([part[part >= 0] for part in slices]),
        sampled_curvature,
        into=PartitionAxis.SAMPLES,
        combine=None,
        layout=shard_layout,
    )
    sums = coordinator.reduce_sum(partial(_sum_sample, centers[terms], loss), parts).get()
    squares, fourth_powers = sums[-2:, :: loss.output_count]
    is_correlated = squares**2 >= _MIN_CORRELATED_ROWS * fourth_powers  # Kish's effective count
    is_correlated[-1] = True
    return sums[:-2], is_correlated


def _draw_rows(
    curvature: np.ndarray, ranges: list[range], threshold: float, loss: Loss
) -> tuple[np.ndarray, np.ndarray]:
    """Draw each row with the probability of its curvature over `threshold`, and reweight it."""
    importance = np.einsum("ik->i", loss.get_hessian_diagonal(curvature))
    ranks = np.concatenate([np.arange(span.start, span.stop) for span in ranges])
    rows = np.flatnonzero(hash_integers(ranks, 1) * (threshold / 2**64) < importance)
    return rows, curvature[rows] * np.maximum(threshold / importance[rows, None], 1)


# A shard's entries in batches of rows, the positions of its terms, and the rows' curvature.
type _SamplePart = tuple[list[np.ndarray], np.ndarray, np.ndarray]


def _take_entries(
    block: BlockMatrix,
    rows: np.ndarray,
    columns: np.ndarray,
    positions: np.ndarray,
    curvature: np.ndarray,
) -> _SamplePart:
    length = max(1, _MAX_COPIED_ENTRIES * block.row_count // max(block.nnz, 1))
    batches = [
        block.take_rows(rows[start : start + length]).densify_columns(columns)
        for start in range(0, len(rows) if len(columns) else 0, length)
    ]
    return batches, positions, curvature


def _sum_sample(centers: np.ndarray, loss: Loss, parts: list[_SamplePart]) -> np.ndarray:
    """Return the sample's block, above two rows: each term's Σe and Σe², for e = curvature · u²."""
    curvature, output_count = parts[0][2], loss.output_count
    U = np.ones((len(centers) + 1, len(curvature)))
    for batches, positions, _ in parts:
        for batch, span in zip(batches, build_slices(map(len, batches)), strict=True):
            U[positions, span] = batch.T
    U[:-1] -= centers[:, None]
    size, weights = len(U) * output_count, loss.get_hessian_diagonal(curvature)
    sums = np.zeros((size + 2, size))
    with np.errstate(over="ignore", invalid="ignore"):
        if loss.couples_classes:  # a row's Hessian is diag(a) − aaᵀ / Σa
            factors = curvature / np.sqrt(curvature.sum(axis=1, keepdims=True))
            products = (U[:, None] * factors.T).reshape(size, len(curvature))
            sums[:size] = -(products @ products.T)
        for output in range(output_count):
            scaled = np.multiply(U, np.sqrt(weights[:, output]), U if output_count == 1 else None)
            sums[output:size:output_count, output::output_count] = scaled @ scaled.T
        squares = np.square(U, out=U)
        if output_count > 1:  # else U was scaled in place
            squares *= weights.sum(axis=1)
        sums[-2:, ::output_count] = squares.sum(axis=1), np.vecdot(squares, squares)
    return sums
