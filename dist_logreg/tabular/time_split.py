"""Divide a table by its `time` column. Equal times are never separated.

The boundaries are exact order statistics, so they depend on neither the layout nor the row order.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from dist_logreg._utils.messages import format_value
from dist_logreg.distributed.backend import Backend
from dist_logreg.tabular.encoding.columns import NumericColumn
from dist_logreg.tabular.encoding.kinds import NumericParser
from dist_logreg.tabular.encoding.quantiles import SortedColumns
from dist_logreg.tabular.table import DistributedTable, LabeledBatch


@dataclass(frozen=True)
class TimeSplitter:
    """Assigns each row by its value in `column`."""

    column: str
    test_start: float  # the earliest time of a test row
    fold_starts: np.ndarray  # the earliest time that each fold tests, in increasing order

    def __call__(self, batch: LabeledBatch) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the test mask, and the fold that tests each row: −1 for the earliest rows."""
        [times] = parse_times(self.column, batch)
        folds = self.fold_starts.searchsorted(times, side="right").astype(np.int16) - 1
        return times >= self.test_start, folds if len(self.fold_starts) else None


def build_time_splitter(
    backend: Backend,
    table: DistributedTable,
    column: str,
    test_size: float,
    fold_count: int = 0,
    period_count: int = 1,
) -> TimeSplitter:
    """Hold out the latest `test_size` of the rows, if it is not 0.

    The other rows form `period_count` periods of equal size, and the folds test the last
    `fold_count` of them. Each boundary moves to the nearest change of time.
    """
    if column in table.empty_columns:
        raise ValueError(f"the `time` column {format_value(column)} is empty")
    times = SortedColumns(backend, table.column_groups[0].batches, partial(parse_times, column))
    find_boundaries = partial(_find_boundaries, backend, table, column, times)
    test_start, fold_starts, row_count = np.inf, np.zeros(0), int(times.row_counts[0])
    if test_size:
        total_count, test_count = row_count, round(test_size * row_count)
        ranks = np.array([row_count - test_count]).clip(1, row_count - 1)
        [test_start], [row_count] = find_boundaries(ranks, total_count)
        if not test_count:
            raise ValueError(
                f"the test set is empty: there are too few rows for `test_size={test_size}`"
            )
        if not 0 < row_count < total_count:
            raise ValueError(
                f"every row has the same `time` in column {format_value(column)}, "
                "so `test_size` cannot hold out the latest"
            )
    if fold_count:  # the periods are those of scikit-learn's TimeSeriesSplit
        ranks = row_count - max(1, row_count // period_count) * np.arange(fold_count, 0, -1)
        fold_starts, counts = find_boundaries(ranks.clip(0), row_count)
        if not np.diff([0, *counts, row_count]).all():
            advice = ". Use fewer folds in `cv`" if fold_count > 2 else ""
            raise ValueError(
                f"the `time` column {format_value(column)} has too few distinct values in the "
                f"training rows to divide them into {fold_count + 1} periods{advice}"
            )
    return TimeSplitter(column, float(test_start), fold_starts)


def _find_boundaries(
    backend: Backend,
    table: DistributedTable,
    column: str,
    times: SortedColumns,
    ranks: np.ndarray,
    row_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the times that about `ranks` rows precede, and the exact counts of those rows.

    Where possible, some of the `row_count` earliest rows lie on each side of a boundary.
    """
    [(values, lower_counts)] = times.select_ranks([ranks])
    next_values = np.nextafter(values, np.inf)
    inputs = [batch.build_input(column, next_values) for batch in table.column_groups[0].batches]
    upper_counts = np.sum(backend.run_tasks(_count_earlier_rows, inputs), axis=0)
    is_upper_nearer = upper_counts - ranks < ranks - lower_counts
    uses_upper = (lower_counts == 0) | (is_upper_nearer & (upper_counts < row_count))
    return (
        np.where(uses_upper, next_values, values),
        np.where(uses_upper, upper_counts, lower_counts),
    )


def _count_earlier_rows(batch: LabeledBatch, column: str, limits: np.ndarray) -> np.ndarray:
    return np.sort(parse_times(column, batch)[0]).searchsorted(limits)


def parse_times(name: str, batch: LabeledBatch) -> list[np.ndarray]:
    """Return the times as the one column that `SortedColumns` expects."""
    column = batch.parsed.columns[name]
    times = (
        column.values
        if isinstance(column, NumericColumn)
        else NumericParser().parse_column(batch.parsed, name, ". `time` needs numbers or dates")
    )
    batch.parsed.reject_rows(
        name,
        np.isnan(times),
        "is missing, and `time` is not imputed. Correct it, or set `missing='drop'`",
    )
    return [times]
