"""Hold out test rows, and assign groups or periods of rows to cross-validation folds.

The assignment depends only on the seed and the row order, not on the batches or the workers.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_logreg._utils.messages import log_warning
from dist_logreg._utils.sampling import compute_class_ranks, hash_integers, select_ranks
from dist_logreg.distributed.backend import Backend, WorkerFuture
from dist_logreg.fitting.config import FitConfig, SearchConfig
from dist_logreg.tabular.encoding.columns import hash_strings
from dist_logreg.tabular.encoding.statistics import LevelSums, merge_level_sums, sum_by_level
from dist_logreg.tabular.options import TableOptions
from dist_logreg.tabular.roles import ColumnRoles
from dist_logreg.tabular.table import ColumnGroup, DistributedTable, LabeledBatch
from dist_logreg.tabular.time_split import TimeSplitter, build_time_splitter

_SPLITTER_COPY_COUNT = 3  # on different workers, so that one survives two faults


@dataclass(frozen=True)
class SplitConfig:
    test_size: float  # a fraction of the rows; 0 for no test set
    fold_count: int  # 0 unless folds are assigned by `group` or `time`
    group: str | None  # the column whose equal values are never separated
    seed: int
    time: str | None  # the column that orders the rows
    uses_all_folds: bool  # else only the first is fitted, to choose a threshold

    @classmethod
    def from_options(cls, options: TableOptions, roles: ColumnRoles, config: FitConfig) -> Self:
        # Other folds are assigned later, from the labels alone.
        fold_count = config.fold_count if roles.group or roles.time else 0
        is_search = isinstance(config.penalty, SearchConfig)
        seed = config.solver.seed
        return cls(options.test_size or 0, fold_count, roles.group, seed, roles.time, is_search)


def validate_split_options(options: TableOptions, config: FitConfig, has_test: bool) -> None:
    """Raise `ValueError` for a combination that has no meaning. `has_test` stands for `test`."""
    if has_test and options.test_size:
        raise ValueError("`test` and `test_size` are mutually exclusive")
    if options.time is not None and options.group is not None:
        raise ValueError("`time` and `group` are mutually exclusive: a group can span any boundary")
    if config.fold_count or options.test_size or options.features:
        return
    if options.group is not None:
        raise ValueError(
            "`group` has no effect without `test_size`, `cv` or a rule for `threshold`"
        )
    if options.time is not None:
        log_warning("`time` holds out no rows without `test_size`, `cv` or a rule for `threshold`")


@dataclass(frozen=True, repr=False)
class _GroupSplitter:
    """Assigns each row by its value in `column`. The arrays have one entry per group."""

    column: str
    group_names: pa.Array
    is_test: np.ndarray
    folds: np.ndarray | None

    def __call__(self, batch: LabeledBatch) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the test mask and the fold indices of the rows in `batch`."""
        column = batch.parsed.get_text_column(self.column)
        indices = pc.index_in(column.levels, self.group_names).fill_null(0).to_numpy()[column.codes]
        return self.is_test[indices], None if self.folds is None else self.folds[indices]


def _assign_by_class(
    config: SplitConfig, class_sizes: np.ndarray, preceding_counts: np.ndarray, batch: LabeledBatch
) -> tuple[np.ndarray, None]:
    """Hold out the same fraction of each class, keeping at least one training row of each.

    `preceding_counts` has each class's row count in the batches before `batch`.
    """
    test_counts = np.minimum(np.rint(config.test_size * class_sizes), class_sizes - 1).astype(int)
    ranks, labels = compute_class_ranks(batch.labels, preceding_counts), batch.labels
    return select_ranks(ranks, class_sizes[labels], test_counts[labels], config.seed), None


def _assign_by_time(
    backend: Backend, table: DistributedTable, column: str, config: SplitConfig
) -> TimeSplitter:
    """The earliest period is never tested. A single fold tests as many rows as without `time`."""
    count = config.fold_count
    fold_count, period_count = (
        (count, count + 1) if config.uses_all_folds else (min(count, 1), count)
    )
    return build_time_splitter(backend, table, column, config.test_size, fold_count, period_count)


def split_table(
    backend: Backend, table: DistributedTable, config: SplitConfig
) -> tuple[DistributedTable, list[list[WorkerFuture]]]:
    """Return the training table, and the test batches indexed by [batch][column group].

    The batches of `table` are released, unless it is returned unchanged.
    """
    if not (config.test_size or config.fold_count):
        return table, []
    # A splitter maps a batch to its test mask and its fold indices.
    batches, counts = table.column_groups[0].batches, table.class_counts
    splitters: list[Any]
    if config.time:
        splitters = [_assign_by_time(backend, table, config.time, config)] * len(batches)
    elif config.group:
        sums = backend.map_tasks(
            _sum_by_group, [batch.build_input(config.group) for batch in batches]
        )
        [splitter] = backend.map_tasks(_assign_groups, [(batches[0].worker, (sums, config))])
        splitters = [splitter] * len(batches)
        copies = backend.map_tasks(
            copy, [(worker, (splitter,)) for worker in backend.workers[:_SPLITTER_COPY_COUNT]]
        )
        copies = [replace(future, lineage=splitter.lineage) for future in copies]
        table = replace(table, splitter_copies=copies)
    else:
        splitters = [
            partial(_assign_by_class, config, counts.sum(axis=0), preceding_counts)
            for preceding_counts in counts.cumsum(axis=0) - counts
        ]
    training_groups, test_groups = [], []
    for group in table.column_groups:
        inputs = [
            batch.build_input(splitter, counts.shape[1])
            for batch, splitter in zip(group.batches, splitters, strict=True)
        ]
        pairs, class_counts = backend.map_pairs(_split_batch, inputs)
        group.batches.clear()
        training_groups.append(ColumnGroup(group.features, backend.select_items(pairs, 0)))
        test_groups.append(backend.select_items(pairs, 1))
    training = replace(table, column_groups=training_groups, class_counts=np.array(class_counts))
    if config.test_size and training.class_counts.sum() == counts.sum():
        unit = "groups" if config.group else "rows"
        raise ValueError(
            f"the test set is empty: there are too few {unit} for `test_size={config.test_size}`"
        )
    return training, [list(row) for row in zip(*test_groups, strict=True) if config.test_size]


def _split_batch(
    batch: LabeledBatch, splitter: Callable[..., Any], class_count: int
) -> tuple[tuple[LabeledBatch, LabeledBatch], np.ndarray]:
    """Return (training rows, test rows), and the number of training rows in each class."""
    is_test, folds = splitter(batch)
    training = replace(batch, folds=folds).filter_rows(~is_test)
    class_counts = np.bincount(training.labels, minlength=class_count)
    return (training, batch.filter_rows(is_test)), class_counts


def _sum_by_group(batch: LabeledBatch, column: str) -> LevelSums:
    """Return the row count and the sum of the labels for each group in `batch`."""
    return sum_by_level(batch.parsed.get_text_column(column), batch.labels)


def _assign_groups(batch_sums: list[LevelSums], config: SplitConfig) -> _GroupSplitter:
    """Stratify the groups by rounded mean label, and shuffle each stratum by a seeded hash.

    A group is held out if its middle row is within the first `test_size` of its stratum's rows.
    The remaining groups are assigned to the folds in round-robin order.
    """
    names, sums = merge_level_sums(batch_sums)
    sizes, strata = sums[:, 0], np.rint(sums[:, 1] / sums[:, 0]).astype(np.intp)
    order = np.lexsort((hash_integers(hash_strings(names), config.seed), strata))
    stratum_sizes = np.bincount(strata, sizes)
    sizes, strata = sizes[order], strata[order]
    midpoints = sizes.cumsum() - sizes / 2 - (stratum_sizes.cumsum() - stratum_sizes)[strata]
    is_last = np.diff(strata, append=-1) != 0  # every stratum keeps a training group
    is_test, folds = np.zeros(len(names), bool), np.zeros(len(names), np.int16)
    is_test[order] = (midpoints < config.test_size * stratum_sizes[strata]) & ~is_last
    training_indices = order[~is_test[order]]
    if len(training_indices) < config.fold_count:
        raise ValueError(
            f"{config.fold_count} folds require at least as many values of `group`, "
            f"but the training rows have {len(training_indices)}"
        )
    folds[training_indices] = np.arange(len(training_indices)) % max(config.fold_count, 1)
    return _GroupSplitter(config.group or "", names, is_test, folds if config.fold_count else None)
