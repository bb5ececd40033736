"""A training table in the workers' memory, after type inference and before encoding.

The table is a grid: the rows are divided into batches, and the features into column groups.
There is more than one column group only when workers read separate columns of Parquet files.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from dist_logreg.distributed.backend import WorkerFuture
from dist_logreg.tabular.encoding.classes import LabelEncoding
from dist_logreg.tabular.encoding.columns import ParsedBatch
from dist_logreg.tabular.encoding.kinds import NumericParser


@dataclass(frozen=True, repr=False)
class LabeledBatch:
    """Consecutive rows of one column group, with each column cast to its final type."""

    parsed: ParsedBatch
    labels: np.ndarray  # class indices
    folds: np.ndarray | None = None  # fold indices, if folds are assigned by group or time
    trials: np.ndarray | None = None
    proportions: np.ndarray | None = None  # successes / trials; `labels` is 1 where it is above 0
    clusters: np.ndarray | None = None  # int64 keys of `cluster_by`

    def __sizeof__(self) -> int:
        return self.parsed.__sizeof__() + self.labels.nbytes

    def filter_rows(self, mask: np.ndarray) -> Self:
        arrays = self.folds, self.trials, self.proportions, self.clusters
        selected = (None if array is None else array[mask] for array in arrays)
        return type(self)(self.parsed.filter_rows(mask), self.labels[mask], *selected)

    def multiply_trials(self, weights: np.ndarray | None) -> np.ndarray | None:
        """Return the rows' `weights` times their trials. None stands for ones."""
        if self.trials is None:
            return weights
        return self.trials if weights is None else weights * self.trials


@dataclass(frozen=True)
class ColumnGroup:
    """A subset of the features. Each group also has the labels, weights, offsets and group ids."""

    features: list[str]
    batches: list[WorkerFuture]  # in row order


@dataclass(frozen=True)
class DistributedTable:
    """Futures of the table's `LabeledBatch`es, and the metadata that the client needs."""

    column_groups: list[ColumnGroup]
    classes: LabelEncoding
    class_counts: np.ndarray  # row counts, of shape (batches, classes)
    numeric_parsers: dict[str, NumericParser]  # by column; the other features are categorical
    empty_columns: list[str]
    unlabeled_count: int  # rows dropped for a missing label
    incomplete_count: int  # rows dropped by `missing="drop"`
    boolean_columns: frozenset[str] = frozenset()  # among `numeric_parsers`
    # Copies of the assignment of groups. Recomputing a batch without it would read every batch.
    splitter_copies: list[WorkerFuture] = field(default_factory=list)
