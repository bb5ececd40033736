"""The average marginal effects of the columns of a matrix, in memory or in a Dask collection.

A column moves the logits of all rows in one direction, which is its coefficients. The sums over the
rows are linear in that direction, so they are needed only for a basis of the directions.
"""

from functools import reduce
from operator import add
from typing import Any

import numpy as np

from dist_logreg._utils.imports import is_dask_collection
from dist_logreg._utils.thread_pool import get_thread_slices, parallel_map
from dist_logreg.distributed.backend_selection import open_backend
from dist_logreg.distributed.retry import retry_on_worker_loss
from dist_logreg.distributed.scatter import scatter_inputs
from dist_logreg.evaluation import marginal_effects
from dist_logreg.evaluation.inference import Covariance, MarginalEffects
from dist_logreg.evaluation.marginal_effects import EffectSums
from dist_logreg.fitting.prediction import LinearPredictor
from dist_logreg.io.labels import SampleArrays, get_row_weights
from dist_logreg.linalg.block_matrix import BlockMatrix

_CHUNK_SIZE, _COLUMNS_PER_JACOBIAN = 1 << 20, 256


@retry_on_worker_loss
def sum_matrix_effects(
    predictor: LinearPredictor, inputs: dict[str, Any], scheduler: str | None, n_jobs: int | None
) -> EffectSums:
    """Sum over the rows of `inputs`. Those that are all in memory stay in this process."""
    is_lazy = any(map(is_dask_collection, inputs.values()))
    with open_backend(scheduler if is_lazy else None, n_jobs, is_lazy) as backend:
        coordinator = scatter_inputs(backend, inputs, "row")
        sums = coordinator.reduce_sum(sum_block_effects, *coordinator.get_inputs(), predictor)
        return marginal_effects.merge_effect_sums([sums.get()])


def build_placeholder_labels(X: Any) -> Any:
    """Return a column with as many rows as `X`. Scattering needs labels, but effects read none."""
    if not is_dask_collection(X):
        return _build_zeros(X)[:, 0]
    if hasattr(X, "iloc"):
        return X.iloc[:, 0]
    meta = np.empty((0, 1), np.int8)
    return X.blocks[:, 0].map_blocks(_build_zeros, chunks=(X.chunks[0], (1,)), meta=meta)


def _build_zeros(chunk: Any) -> np.ndarray:
    return np.zeros((chunk.shape[0], 1), np.int8)


def _factorize_directions(predictor: LinearPredictor) -> tuple[np.ndarray, np.ndarray]:
    """Return `mixing` and `basis`, whose product is the (d, classes − 1) coefficients."""
    coef = marginal_effects.subtract_first_class(predictor.coef).T
    is_tall = len(coef) > coef.shape[1]
    return (coef, np.eye(coef.shape[1])) if is_tall else (np.eye(len(coef)), coef)


def sum_block_effects(
    block: BlockMatrix, sample_arrays: SampleArrays, predictor: LinearPredictor
) -> EffectSums:
    """Sum the slopes ∂p/∂z as `values`, and the Jacobian of each direction of the basis."""
    weights, offset = get_row_weights(sample_arrays), sample_arrays.offset
    basis = _factorize_directions(predictor)[1]
    shape = len(basis), len(predictor.coef), basis.shape[1]
    length = max(1, _CHUNK_SIZE // max(np.prod(shape), block.nnz // block.row_count))

    def sum_chunk(indices: np.ndarray) -> EffectSums:
        rows, chunk_weights = block.take_rows(indices), weights[indices]
        logits = predictor.compute_logits(rows, None if offset is None else offset[indices])
        probabilities = predictor.compute_probabilities(logits)
        terms = [marginal_effects.differentiate_along(probabilities, row[None])[1] for row in basis]
        factors = np.stack(terms, axis=1).reshape(len(indices), -1) * chunk_weights[:, None]
        return EffectSums(
            chunk_weights.sum(),
            np.tensordot(chunk_weights, marginal_effects.compute_slopes(probabilities), 1),
            BlockMatrix([[rows]]).rmatvec(factors).T.reshape(*shape, -1),
        )

    def sum_rows(row_slice: slice) -> EffectSums:
        starts = range(row_slice.start, row_slice.stop, length)
        chunks = (np.arange(start, min(start + length, row_slice.stop)) for start in starts)
        return reduce(add, map(sum_chunk, chunks))

    return reduce(add, parallel_map(sum_rows, get_thread_slices(block.row_count, block.nnz)))


def average_matrix_effects(
    sums: EffectSums, predictor: LinearPredictor, covariance: Covariance, names: list[str]
) -> MarginalEffects:
    """Return the mean derivative of the probabilities by each column, from `sum_block_effects`."""
    mixing, basis = _factorize_directions(predictor)
    slopes, derivatives, errors = sums.values / sums.weight, sums.jacobian / sums.weight, []
    for indices in np.array_split(np.arange(len(names)), 1 + len(names) // _COLUMNS_PER_JACOBIAN):
        jacobian = np.tensordot(mixing[indices], derivatives, 1)
        jacobian[np.arange(len(indices)), :, :, indices] += slopes
        errors.append(covariance.compute_delta_errors(jacobian))
    standard_errors = np.vstack(errors)
    standard_errors[covariance.is_fixed[:, :-1].all(axis=0)] = np.nan
    values = mixing @ basis @ slopes.T
    return MarginalEffects(names, names, [""] * len(names), values, standard_errors)
