"""The linear predictor: from features to logits, probabilities and labels.

Estimators and table models both predict through it. Arrays in memory are processed at once, and
Dask collections lazily; labeled rows are scored on the workers that hold them. Workers import
this module, so it must not import scikit-learn or pandas.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.special import logit

from dist_logreg._utils.imports import is_dask_collection
from dist_logreg._utils.thread_pool import (
    get_default_thread_count,
    parallel_map,
    split_evenly,
    use_threads,
)
from dist_logreg.distributed.backend_selection import open_backend
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.scatter import scatter_inputs
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.fitting.sample_arrays import encode_sample_arrays
from dist_logreg.io.labels import SampleArrays, factorize_labels, get_row_weights, validate_offset
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.linalg.conversion import as_block, as_column, concatenate_blocks, slice_matrix
from dist_logreg.optimize import link
from dist_logreg.optimize.link import predict_labels

_BATCH_COST = 1 << 21  # the work in one thread's batch of rows, in entries of X
_LOGIT_COST = 20  # the work of converting one logit to a probability, in entries of X


@dataclass(frozen=True, repr=False)
class LinearPredictor:
    """The parameters of a fitted model, which are small enough to send with each task.

    Attributes
    ----------
    classes : ndarray of shape (n_classes,)
    coef : ndarray of shape (n_outputs, n_features)
        `n_outputs` is 1 for two classes, and `n_classes` otherwise.
    intercept : ndarray of shape (n_outputs,)
    one_vs_rest : bool
        Whether each output is a separate binary model, as opposed to one input of a softmax.
    threshold : float or None
        With two classes, the probability above which the second is predicted. None means 0.5.
    """

    classes: np.ndarray
    coef: np.ndarray
    intercept: np.ndarray
    one_vs_rest: bool = False
    threshold: float | None = None

    def predict(self, X: Any, method: str, offset: Any = None) -> Any:
        """Return what scikit-learn's `method` returns; a lazy Dask array if `X` is a collection."""
        if is_dask_collection(X):
            return _predict_lazily(self, X, method, offset)
        offset = offset.compute() if is_dask_collection(offset) else offset
        return _predict_in_memory(self, X, method, offset)

    def compute_logits(self, X: Any, offset: Any = None) -> np.ndarray:
        """Return X @ coef.T + intercept + offset, of shape (n_samples, n_outputs)."""
        X = as_block(X)
        self.validate_feature_count(X.shape[1])
        with np.errstate(invalid="ignore", over="ignore"):
            logits = X @ self.coef.T + self.intercept
        _validate_logits(logits)
        if offset is not None:
            offset = validate_offset(as_column(offset, "offset"), len(self.coef))
            if len(offset) != len(logits):
                raise ValueError(f"X has {len(logits)} rows, but offset has {len(offset)}")
            logits += offset
        return logits

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return link.compute_probabilities(logits, self.one_vs_rest)

    def compute_class_indices(self, logits: np.ndarray) -> np.ndarray:
        """Return each row's predicted class, as an index into `classes`."""
        return link.predict_labels(logits - logit(self.threshold) if self.threshold else logits)

    def convert_logits(self, logits: np.ndarray, method: str) -> np.ndarray:
        """Return what the scikit-learn method named `method` returns for these logits."""
        if method == "predict":
            return self.classes[self.compute_class_indices(logits)]
        if method == "predict_proba":
            return self.compute_probabilities(logits)
        if method == "predict_log_proba":
            return link.compute_log_probabilities(logits, self.one_vs_rest)
        return logits[:, 0] if logits.shape[1] == 1 else logits

    def create_empty_result(self, method: str) -> np.ndarray:
        """Return the result of `method` for zero rows, which gives its dtype and shape."""
        return self.convert_logits(np.empty((0, len(self.coef))), method)

    def to_fortran_order(self) -> Self:
        """Return a copy for repeated use: each sparse product would copy `coef` to this order."""
        return replace(self, coef=np.asfortranarray(self.coef))

    def validate_feature_count(self, count: int) -> None:
        if count != self.coef.shape[1]:
            raise ValueError(f"X has {count} features, but the model has {self.coef.shape[1]}")


def _validate_logits(logits: np.ndarray) -> None:
    """Reject non-finite values in X, which is cheaper to detect in the logits."""
    if not np.isfinite(logits).all():
        raise ValueError("Input X contains NaN or infinity")


def _predict_in_memory(predictor: LinearPredictor, X: Any, method: str, offset: Any) -> np.ndarray:
    """Split large input into batches of rows, each of which one thread processes end to end."""
    row_count, output_count = X.shape[0], len(predictor.coef)
    cost = X.size + _LOGIT_COST * row_count * output_count
    if cost < _BATCH_COST or (offset is not None and len(offset) != row_count):
        return predictor.convert_logits(predictor.compute_logits(X, offset), method)
    predictor = predictor.to_fortran_order()
    template = predictor.create_empty_result(method)
    predictions = np.empty((row_count, *template.shape[1:]), template.dtype)

    def predict_batch(row_slice: slice) -> None:
        batch = slice_matrix(X, range(row_slice.start, row_slice.stop), range(X.shape[1]))
        logits = predictor.compute_logits(batch, None if offset is None else offset[row_slice])
        predictions[row_slice] = predictor.convert_logits(logits, method)

    with use_threads(thread_count := get_default_thread_count()):
        batch_count = min(row_count, thread_count * (1 + cost // _BATCH_COST // thread_count))
        parallel_map(predict_batch, split_evenly(row_count, batch_count))
    return predictions


def _predict_lazily(predictor: LinearPredictor, X: Any, method: str, offset: Any) -> Any:
    import dask.array as da  # slow to import, and only Dask input needs it

    X = X.to_dask_array() if hasattr(X, "to_dask_array") else X
    operands: tuple[Any, ...] = (X, "ij")
    if offset is not None:
        offset = offset.to_dask_array() if hasattr(offset, "to_dask_array") else da.asarray(offset)
        X, offset = _resolve_chunk_sizes(X), _resolve_chunk_sizes(offset)
        if len(X) != len(offset):
            raise ValueError(f"X has {len(X)} rows, but offset has {len(offset)}")
        chunks = (X.chunks[0], *offset.shape[1:])
        operands = X, "ij", offset.rechunk(chunks), "io"[: offset.ndim]
    meta = predictor.create_empty_result(method)
    return da.blockwise(
        partial(_predict_chunk_row, predictor, method),
        "ik"[: meta.ndim],
        *operands,
        new_axes=dict(zip("k", meta.shape[1:], strict=False)),
        align_arrays=False,
        meta=meta,
        dtype=meta.dtype,
    )


def _predict_chunk_row(
    predictor: LinearPredictor, method: str, chunks: list[Any], offset: Any = None
) -> np.ndarray:
    """Predict from `chunks`, which hold consecutive columns of the same rows."""
    X = concatenate_blocks([as_block(chunk) for chunk in chunks], axis=1)
    offset = offset[0] if isinstance(offset, list) else offset
    return predictor.convert_logits(predictor.compute_logits(X, offset), method)


def _resolve_chunk_sizes(array: Any) -> Any:
    return array.copy().compute_chunk_sizes() if np.isnan(array.shape[0]) else array


@contextmanager
def open_logits(
    predictor: LinearPredictor,
    inputs: dict[str, Any],
    scheduler: str | None,
    n_jobs: int | None,
    has_proportions: bool | None,
) -> Iterator[tuple[DistributedValue, DistributedValue]]:
    """Partition `inputs` by row, and yield their logits and their `SampleArrays`.

    Inputs that are all in memory stay in this process, whatever `scheduler` is.
    """
    is_lazy = any(map(is_dask_collection, inputs.values()))
    with open_backend(scheduler if is_lazy else None, n_jobs, is_lazy) as backend:
        coordinator = scatter_inputs(backend, inputs, "row")
        predictor.validate_feature_count(coordinator.layout.column_count)
        X, sample_arrays = coordinator.get_inputs()
        sample_arrays, _ = encode_sample_arrays(sample_arrays, inputs, has_proportions)
        slices = coordinator.layout.split_theta(predictor.coef.T, predictor.intercept)
        theta = coordinator.scatter(PartitionAxis.FEATURES, slices)
        products = coordinator.apply(BlockMatrix.matvec, X, theta, into=PartitionAxis.SAMPLES)
        yield coordinator.apply(_add_offset, products, sample_arrays), sample_arrays


def _add_offset(products: np.ndarray, sample_arrays: SampleArrays) -> np.ndarray:
    _validate_logits(products)
    offset = validate_offset(sample_arrays.offset, products.shape[1])
    return products if offset is None else products + offset


def count_correct(
    logits: np.ndarray, sample_arrays: SampleArrays, classes: np.ndarray
) -> np.ndarray:
    """Return the weight of the correctly classified rows, and the weight of all rows."""
    labels, codes = factorize_labels(sample_arrays.y)
    if (labels.dtype.kind in "biuf") != (classes.dtype.kind in "biuf"):
        raise ValueError(
            f"y has labels such as {labels[0]!r}, but the model has labels such as {classes[0]!r}"
        )
    predictions, weights = classes[predict_labels(logits)], get_row_weights(sample_arrays)
    if (proportions := sample_arrays.proportions) is not None:
        return np.array([weights @ np.abs(proportions - (predictions == 0)), weights.sum()])
    is_correct = predictions == labels[codes]
    return np.array([weights[is_correct].sum(), weights.sum()])
