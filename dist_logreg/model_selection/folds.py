"""Cross-validation folds, represented as each row's count in the training set and the test set.

Stratification depends only on each row's rank within its class, so it is independent of the layout.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from dist_logreg._utils.sampling import assign_buckets, compute_class_ranks
from dist_logreg.distributed.coordinator import Coordinator
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.io.labels import Targets
from dist_logreg.optimize.problem import Problem

MAX_FOLDS = 10_000


@dataclass(frozen=True)
class AssignedFolds:
    """Folds in which each row is tested at most once. The labels stay on the workers."""

    fold_count: int
    fold_indices: DistributedValue  # each row's test fold
    # Whether a fold trains only on the rows of lower indices. Rows of index −1 are never tested.
    is_chained: bool = False

    @staticmethod
    def assign_stratified(problem: Problem, fold_count: int, seed: int) -> "AssignedFolds":
        """Distribute each class evenly over the folds, independently of the partitioning."""
        if fold_count > (row_count := problem.coordinator.layout.row_count):
            raise ValueError(
                f"{fold_count} folds require at least {fold_count} rows, but X has {row_count}"
            )
        ranks, class_counts = rank_within_classes(problem)
        fold_indices = problem.coordinator.apply(
            _assign_fold_indices, problem.targets, ranks, class_counts, fold_count, seed
        )
        return AssignedFolds(fold_count, fold_indices)

    def get_row_counts(self, folds: range) -> tuple[DistributedValue, DistributedValue]:
        """Return the training counts and the test counts, each of shape (n, len(folds))."""
        axes = PartitionAxis.SAMPLES, PartitionAxis.SAMPLES
        return self.fold_indices.coordinator.apply(
            _expand_fold_indices, self.fold_indices, folds, self.is_chained, into=axes
        )

    def get_test_indices(self, fold: int) -> np.ndarray:
        return np.flatnonzero(gather_rows(self.fold_indices) == fold)


@dataclass(frozen=True)
class SplitterFolds:
    """The folds of a scikit-learn splitter, for which the labels are gathered on the client."""

    coordinator: Coordinator
    splits: list[tuple[np.ndarray, np.ndarray]]  # (training row indices, test row indices)

    @staticmethod
    def from_splitter(
        problem: Problem, cv: Any, X: Any, split_params: dict[str, Any]
    ) -> "SplitterFolds":
        """Evaluate `cv`, which is a splitter or an iterable of (train, test) pairs.

        `X` is None if the data is not in memory. The splitter then receives an X with no columns.
        """
        row_count, groups = problem.coordinator.layout.row_count, split_params.get("groups")
        if groups is not None and len(groups) != row_count:
            raise ValueError(f"X has {row_count} rows, but `groups` has {len(groups)}")
        if hasattr(cv, "split"):
            X = np.empty((row_count, 0)) if X is None else X
            cv = cv.split(X, problem.classes[gather_labels(problem)], **split_params)
        return SplitterFolds(problem.coordinator, _validate_splits(cv, row_count))

    @property
    def fold_count(self) -> int:
        return len(self.splits)

    def get_row_counts(self, folds: range) -> tuple[DistributedValue, DistributedValue]:
        """Return the training counts and the test counts, each of shape (n, len(folds))."""
        train_indices, test_indices = zip(*(self.splits[fold] for fold in folds), strict=True)
        return self._scatter_counts(train_indices), self._scatter_counts(test_indices)

    def get_test_indices(self, fold: int) -> np.ndarray:
        return self.splits[fold][1]

    def _scatter_counts(self, indices_by_fold: Iterable[np.ndarray]) -> DistributedValue:
        layout = self.coordinator.layout
        columns = [np.bincount(indices, minlength=layout.row_count) for indices in indices_by_fold]
        dtype = np.min_scalar_type(max(column.max() for column in columns))
        counts = np.stack(columns, axis=1, dtype=dtype, casting="unsafe")
        return self.coordinator.scatter(PartitionAxis.SAMPLES, layout.split_rows(counts))


Folds = AssignedFolds | SplitterFolds


def gather_rows(values: DistributedValue) -> np.ndarray:
    """Gather a distributed array with one value per row, in the row order of the input."""
    return values.coordinator.layout.join_rows(values.coordinator.gather(values))


def gather_labels(problem: Problem) -> np.ndarray:
    """Return each row's index into `problem.classes`."""
    return gather_rows(problem.coordinator.apply(attrgetter("labels"), problem.targets))


def _validate_splits(splits: Iterable[Any], row_count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return `splits`, which may hold indices or masks, as arrays of non-negative row indices."""
    row_indices = np.arange(row_count, dtype=np.int32 if row_count < 2**31 else np.int64)
    validated: list[tuple[np.ndarray, np.ndarray]] = []
    for split in splits:
        if len(validated) == MAX_FOLDS:
            raise ValueError(f"`cv` yields more than the limit of {MAX_FOLDS:,} folds")
        try:
            train, test = (row_indices[selector if len(selector) else []] for selector in split)
        except (IndexError, TypeError, ValueError) as error:
            raise ValueError(f"`cv` must yield (train, test) pairs of rows of X: {error}") from None
        validated.append((train, test))
    if not validated:
        raise ValueError("`cv` yielded no folds; a generator of folds can be used only once")
    return validated


def _assign_fold_indices(
    targets: Targets, ranks: np.ndarray, class_counts: np.ndarray, fold_count: int, seed: int
) -> np.ndarray:
    labels, remainders = targets.labels, class_counts % fold_count
    multiples = class_counts - remainders
    indices = assign_buckets(ranks + (multiples.cumsum() - multiples)[labels], fold_count, seed)
    # The remainder rows are assigned round-robin, so the fold sizes differ by at most one.
    is_remainder = ranks >= multiples[labels]
    offsets = (remainders.cumsum() - remainders)[labels[is_remainder]]
    indices[is_remainder] = (ranks[is_remainder] + offsets + seed) % fold_count
    return indices.astype(np.int16)


def _expand_fold_indices(
    fold_indices: np.ndarray, folds: range, is_chained: bool
) -> tuple[np.ndarray, np.ndarray]:
    is_test = fold_indices[:, None] == np.array(folds)
    is_training = fold_indices[:, None] < np.array(folds) if is_chained else ~is_test
    return is_training.view(np.uint8), is_test.view(np.uint8)


def rank_within_classes(problem: Problem) -> tuple[DistributedValue, np.ndarray]:
    """Return the number of earlier rows in each row's class, and the row count of each class."""
    coordinator, row_ranges = problem.coordinator, problem.coordinator.layout.row_ranges
    ranges = coordinator.scatter(PartitionAxis.SAMPLES, row_ranges)
    local_counts = coordinator.apply(_count_classes, problem.targets, ranges, len(problem.classes))
    counts = np.concatenate(coordinator.gather(local_counts))
    # A partition's ranges are not contiguous, so the exclusive prefix sum runs in input order.
    order = np.argsort([span.start for spans in row_ranges for span in spans])
    offsets = np.empty_like(counts)
    offsets[order] = np.cumsum(counts[order], axis=0) - counts[order]
    partitions = np.split(offsets, np.cumsum([len(spans) for spans in row_ranges])[:-1])
    ranks = coordinator.apply(
        _compute_ranks,
        problem.targets,
        ranges,
        coordinator.scatter(PartitionAxis.SAMPLES, partitions),
    )
    return ranks, counts.sum(axis=0)


def _split_labels(targets: Targets, ranges: list[range]) -> list[np.ndarray]:
    return np.split(targets.labels, np.cumsum([len(span) for span in ranges])[:-1])


def _count_classes(targets: Targets, ranges: list[range], class_count: int) -> np.ndarray:
    return np.stack(
        [np.bincount(labels, minlength=class_count) for labels in _split_labels(targets, ranges)]
    )


def _compute_ranks(targets: Targets, ranges: list[range], offsets: np.ndarray) -> np.ndarray:
    return np.concatenate(list(map(compute_class_ranks, _split_labels(targets, ranges), offsets)))
