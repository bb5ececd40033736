"""Exact order statistics of distributed columns, by a radix selection on the bits of float64.

Each round fixes one more byte of every result, from counts that the workers send. No result
therefore depends on the batches, and no row leaves its worker.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dist_logreg.distributed.backend import Backend, WorkerFuture

_SIGN_BIT = np.uint64(1 << 63)
_DIGITS = np.arange(256, dtype=np.uint64)


class OrderStatistics(NamedTuple):
    values: np.ndarray
    smaller_counts: np.ndarray  # the number of rows below each of `values`


class SortedColumns:
    """The sorted columns `get_columns(batch)` of all `batches`, without NaN, on the workers.

    Attributes
    ----------
    row_counts : ndarray
        The number of values in each column.
    """

    def __init__(
        self,
        backend: Backend,
        batches: Sequence[WorkerFuture],
        get_columns: Callable[[Any], Sequence[np.ndarray]],
    ) -> None:
        inputs = [(worker, (items, get_columns)) for worker, items in group_by_worker(batches)]
        self._backend = backend
        self._keys, counts = backend.map_pairs(_sort_keys, inputs)
        self.row_counts = np.sum(counts, axis=0)

    def select_ranks(self, ranks: Sequence[np.ndarray]) -> list[OrderStatistics]:
        """Return for each column its values at the zero-based `ranks`, which may be empty."""
        prefixes = [np.zeros(len(column_ranks), np.uint64) for column_ranks in ranks]
        smaller_counts = [np.zeros(0, np.int64)] * len(ranks)
        for shift in np.arange(56, -1, -8).astype(np.uint64):
            distinct, inverses = zip(*map(np.unique_inverse, prefixes), strict=True)
            inputs = [keys.build_input(distinct, shift) for keys in self._keys]
            by_column = zip(*self._backend.run_tasks(_count_smaller_keys, inputs), strict=True)
            for index, worker_counts in enumerate(by_column):
                counts = np.sum(worker_counts, axis=0)[inverses[index]]
                digits = (counts <= np.asarray(ranks[index])[:, None]).sum(axis=1) - 1
                smaller_counts[index] = counts[np.arange(len(digits)), digits]
                prefixes[index] |= digits.astype(np.uint64) << shift
        return [
            OrderStatistics(
                np.where(keys >= _SIGN_BIT, keys ^ _SIGN_BIT, ~keys).view(float), counts
            )
            for keys, counts in zip(prefixes, smaller_counts, strict=True)
        ]


def group_by_worker(futures: Sequence[WorkerFuture]) -> list[tuple[str, list[WorkerFuture]]]:
    groups = defaultdict(list)
    for future in futures:
        groups[future.worker].append(future)
    return list(groups.items())


def _sort_keys(
    batches: list[Any], get_columns: Callable[[Any], Sequence[np.ndarray]]
) -> tuple[list[np.ndarray], list[int]]:
    """Return each column as sorted integers that have the order of its values, and its length."""
    columns = []
    for parts in zip(*map(get_columns, batches), strict=True):
        values = np.concatenate(parts, dtype=float)
        values += 0.0  # −0.0 becomes 0.0
        values.sort()
        negative_count, count = values.searchsorted([0.0, np.nan])
        keys = values[:count].view(np.uint64)
        np.invert(keys[:negative_count], out=keys[:negative_count])
        keys[negative_count:] |= _SIGN_BIT
        columns.append(keys)
    return columns, list(map(len, columns))


def _count_smaller_keys(
    columns: list[np.ndarray], prefixes: Sequence[np.ndarray], shift: np.uint64
) -> list[np.ndarray]:
    """Return for each column the (prefixes, 256) counts of keys below each prefix and digit."""
    return [
        keys.searchsorted(column_prefixes[:, None] | _DIGITS << shift)
        for keys, column_prefixes in zip(columns, prefixes, strict=True)
    ]
