"""Matrices on some of the columns of each slice of θ, where one on all would be too large.

Without L1, the core of sparse data is its most frequent columns, such as a table's splines beside
its identifiers. They are few and strongly correlated, which is where a diagonal is worst.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from dist_logreg._utils.sampling import draw_rows
from dist_logreg._utils.thread_pool import parallel_map
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.distributed.slicing import Slices, build_ranges
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.optimize.objective import Objective, ObjectiveConfig
from dist_logreg.optimize.preconditioners.config import MAX_CORE_SIZE
from dist_logreg.optimize.preconditioners.factors import (
    ROUNDING,
    Cholesky,
    Factor,
    correct_covariance,
)

_MIN_CORE_DENSITY = 0.02  # the fraction of the rows in which a core column has an entry


def add_core_matrix(
    objective: Objective,
    diagonal: DistributedValue,
    weights: DistributedValue,
    row_fraction: float,
    seed: int,
) -> DistributedValue:
    """Return the `Factor` that extends `diagonal`, for the rows' curvatures `weights`."""
    coordinator, config, sets = (
        objective.coordinator,
        objective.config,
        objective.get_one_hot_sets(),
    )
    mask = coordinator.apply(
        _select_frequent_columns,
        objective.magnitudes.counts,
        _MIN_CORE_DENSITY * objective.layout.row_count,
        sets.column_bounds if sets else np.empty((0, 2), int),
        config.loss.output_count,
    )
    grams = sum_masked_grams(objective, weights, mask, row_fraction, seed)
    return coordinator.apply(_attach_core_matrix, diagonal, mask, grams, config)


def _select_frequent_columns(
    counts: np.ndarray, min_count: float, set_bounds: np.ndarray, output_count: int
) -> np.ndarray:
    """Return a (columns, K) mask. It leaves out one-hot sets, which their diagonal solves."""
    is_frequent = counts >= min_count
    for start, stop in set_bounds:
        is_frequent[start:stop] = False
    candidates, mask = np.flatnonzero(is_frequent), np.zeros((len(counts), output_count), bool)
    mask[candidates[np.argsort(-counts[candidates], kind="stable")[:MAX_CORE_SIZE]]] = True
    return mask


def _attach_core_matrix(
    diagonal: Factor, mask: np.ndarray, flat_grams: np.ndarray, config: ObjectiveConfig
) -> Factor:
    if not len(indices := np.flatnonzero(mask[:, 0])):
        return diagonal
    grams = flat_grams.reshape(mask.shape[1], len(indices) + 1, -1)
    per_class = [
        Cholesky.from_matrix(*correct_covariance(gram, inverse, config), ROUNDING[8])
        for gram, inverse in zip(grams, diagonal.inverse_diagonal[indices].T.copy(), strict=True)
    ]
    return replace(diagonal, per_class=per_class, core_indices=indices)


def sum_masked_grams(
    objective: Objective,
    weights: DistributedValue,
    mask: DistributedValue,
    row_fraction: float,
    seed: int,
) -> DistributedValue:
    """Queue each class's sampled Gram matrix on the columns in the (columns, K) `mask`."""
    masks = objective.coordinator.apply(_wrap_in_list, mask)  # a shard joins these into one list
    arguments = objective.X, weights, objective.shift, masks, row_fraction, seed
    return objective.coordinator.apply(
        _compute_active_grams, *arguments, into=PartitionAxis.FEATURES
    )


def _compute_active_grams(
    block: BlockMatrix,
    weights: np.ndarray,
    shift: np.ndarray,
    active_masks: list[np.ndarray],
    row_fraction: float,
    seed: int,
) -> Slices:
    """Return for each slice of θ the Gram matrices of its classes, flattened into one array."""

    def compute_gram(mask: np.ndarray, first_column: int, k: int) -> np.ndarray:
        active_set = first_column + np.flatnonzero(mask[:, k])
        gram = np.zeros((len(active_set) + 1, len(active_set) + 1))
        if active_set.size:
            sample = draw_rows(weights[:, k], row_fraction, seed + k)
            block.add_gram(*sample, shift[active_set], gram, active_set)
        return gram.ravel()

    outputs, grams = range(weights.shape[1]), []
    for mask, span in zip(active_masks, build_ranges(list(map(len, active_masks))), strict=True):
        compute_class = partial(compute_gram, mask, span.start)
        grams.append(np.concatenate(parallel_map(compute_class, outputs, block.nnz * len(outputs))))
    return Slices(grams)


def _wrap_in_list(mask: np.ndarray) -> list[np.ndarray]:
    return [mask]
