"""Distribute the arguments of `dist_logreg.metrics`, and determine their classes.

This module runs on the client. `arrays.py` holds the functions that it calls on the workers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np

from dist_logreg._utils.imports import is_dask_collection
from dist_logreg.distributed.backend_selection import open_backend
from dist_logreg.distributed.retry import retry_on_worker_loss
from dist_logreg.distributed.scatter import scatter_columns
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.evaluation import arrays, results, scored, sums
from dist_logreg.linalg.conversion import as_column


@retry_on_worker_loss
def count_predictions(
    y_true: Any,
    y_pred: Any,
    sample_weight: Any,
    labels: Any = None,
    summarize: Callable[..., np.ndarray] = sums.sum_class_outcomes,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sum of `summarize`, all the classes, and the indices of `labels` among them."""
    inputs = {"y_true": y_true, "y_pred": y_pred, "sample_weight": sample_weight}
    with _scatter_metric_inputs(inputs) as (build_reducer, metadata):
        selected = [] if labels is None else [np.asarray(labels)]
        observed = [partition[name] for partition in metadata for name in ("y_true", "y_pred")]
        classes = _merge_labels(observed + selected)
        counts = build_reducer(classes)(summarize, len(classes))
    results.require_positive_weight(counts.sum())
    return counts, classes, classes.searchsorted(selected[0] if selected else classes)


@contextmanager
def scatter_scores(
    y_true: Any,
    y_score: Any,
    sample_weight: Any,
    *,
    labels: Any = None,
    pos_label: Any = None,
    are_probabilities: bool = True,
    threshold: float | None = None,
    is_binary_curve: bool = False,
) -> Iterator[tuple[scored.Reducer, np.ndarray]]:
    """Yield a reducer over the scored rows, and the classes in the order of the score columns."""
    inputs = {"y_true": y_true, "y_score": y_score, "sample_weight": sample_weight}
    with _scatter_metric_inputs(inputs) as (build_reducer, metadata):
        observed = [partition["y_true"] for partition in metadata]
        classes = _merge_labels(observed) if labels is None else np.asarray(labels)
        # scikit-learn would sort `labels`, and so assign other classes to the columns. Only
        # `evaluate`, which passes a threshold and has no scikit-learn equivalent, takes any order.
        if threshold is None and (np.sort(classes) != classes).any():
            raise ValueError(
                f"`labels` must be sorted, as must the score columns; got {classes[:12].tolist()}"
            )
        classes = _resolve_classes(classes, pos_label, metadata[0]["score_count"])
        if is_binary_curve and len(classes) > 2:
            raise ValueError(
                f"a curve requires two classes, but there are {len(classes)}; "
                "evaluate() returns one curve per class"
            )
        yield build_reducer(classes, are_probabilities, threshold), classes


def _resolve_classes(classes: np.ndarray, pos_label: Any, score_count: int) -> np.ndarray:
    """Return `classes` with `pos_label` last, and with the absent class of a binary task added."""
    if pos_label is not None:
        if score_count > 1:
            raise ValueError(
                f"`pos_label={pos_label!r}` requires one column of scores; "
                f"use `labels` for {score_count} columns"
            )
        if len(classes) > 1 and pos_label not in classes.tolist():
            raise ValueError(f"`pos_label={pos_label!r}` is not among {classes[:12].tolist()}")
        negatives = [label for label in classes.tolist() if label != pos_label]
        classes = np.array([*(negatives or [None]), pos_label], object)
    elif len(classes) == 1 and classes[0] in (0, 1):
        classes = np.array([0, 1], classes.dtype)
    if not len(set(classes.tolist())) == len(classes) == max(score_count, 2):
        raise ValueError(
            f"the scores are for {max(score_count, 2)} classes, but the labels are "
            f"{classes[:12].tolist()}; list the class of each column in `labels`"
        )
    return classes


@contextmanager
def _scatter_metric_inputs(
    inputs: dict[str, Any],
) -> Iterator[tuple[Callable[..., scored.Reducer], list[dict[str, Any]]]]:
    """Yield a reducer factory, and each partition's metadata from `factorize_label_columns`.

    The factory takes the arguments of `build_batches_from_columns`, from `classes` onward.
    """
    inputs = {
        name: _validate_input(value, name) for name, value in inputs.items() if value is not None
    }
    with open_backend(None, None, any(map(is_dask_collection, inputs.values()))) as backend:
        coordinator, columns = scatter_columns(backend, inputs)
        factorizations, metadata = coordinator.apply(
            arrays.factorize_label_columns,
            columns,
            into=(PartitionAxis.BLOCKS, PartitionAxis.REDUCED),
        )

        def build_reducer(*arguments: Any) -> scored.Reducer:
            return scored.make_reducer(
                coordinator.apply(
                    arrays.build_batches_from_columns, columns, factorizations, *arguments
                )
            )

        yield build_reducer, metadata.get()


def _validate_input(value: Any, name: str) -> Any:
    """Return `value` as one column; a 2-D `y_score` is instead chunked into whole rows."""
    value = value if is_dask_collection(value) else as_column(value, name)
    if name == "y_score" and value.ndim == 2:
        return value.rechunk({1: -1}) if hasattr(value, "rechunk") else value
    if value.ndim == 2 and value.shape[1] == 1:
        value = value.iloc[:, 0] if hasattr(value, "iloc") else value[:, 0]
    if value.ndim != 1:
        raise ValueError(f"{name} must have one value for each row; got {value.ndim} dimensions")
    return value


def _merge_labels(label_arrays: list[np.ndarray]) -> np.ndarray:
    """Return the sorted union of `label_arrays`."""
    if len({labels.dtype.kind in "biuf" for labels in label_arrays}) > 1:
        examples = list(dict.fromkeys(labels.tolist()[0] for labels in label_arrays if len(labels)))
        raise ValueError(
            f"the labels mix numbers and text: {examples}; with text labels, set `pos_label`"
        )
    return reduce(np.union1d, label_arrays)
