"""Batches of labeled rows with a model's scores: the input of every metric.

A metric is a function of a worker's batches whose results can be added. A `Reducer` applies such a
function on every worker and returns the sum, so that no row is sent to the client.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dist_logreg.distributed.queued_calls import DistributedValue

_CHUNK_SIZE = 1 << 16  # scores per chunk, so that temporaries fit in the CPU cache

# Maps (logits, one_vs_rest) to the `scores` and `predictions` of a `ScoredBatch`.
PredictFunction = Callable[[np.ndarray, bool], tuple[Any, Any]]
# Maps (function, *arguments) to the sum over the workers of `function(batches, *arguments)`.
Reducer = Callable[..., Any]


@dataclass(frozen=True, repr=False)
class ScoredBatch:
    labels: np.ndarray  # (n,) class indices
    weights: np.ndarray | None  # (n,); None means 1 for every row
    scores: np.ndarray | None = None  # (n, classes), or (n, 1) for the positive class of two
    predictions: np.ndarray | None = None  # (n,) class indices

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in vars(self).values() if array is not None)


def make_reducer(batches: DistributedValue) -> Reducer:
    """Return the reducer over `batches`, which holds a list of `ScoredBatch` per partition."""
    return lambda function, *arguments: batches.coordinator.reduce_sum(
        function, batches, *arguments
    ).get()


def iterate_chunks(batches: Sequence[ScoredBatch]) -> Iterator[tuple[Any, ...]]:
    """Yield (labels, weights, scores, predictions) in cache-sized chunks. Weights default to 1."""
    for batch in batches:
        chunk_rows = max(64, _CHUNK_SIZE // (1 if batch.scores is None else batch.scores.shape[1]))
        for start in range(0, len(batch.labels), chunk_rows):
            labels, weights, scores, predictions = (
                None if array is None else array[start : start + chunk_rows]
                for array in vars(batch).values()
            )
            assert labels is not None
            yield labels, np.ones(len(labels)) if weights is None else weights, scores, predictions


def get_curve_classes(class_count: int) -> range:
    """Return the class indices that have a one-vs-rest curve: all, or only 1 for two classes."""
    return range(int(class_count == 2), class_count)
