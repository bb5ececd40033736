"""The worker tasks of evaluation: score labeled rows, and apply a reduction to the scores.

A `reduction` maps an iterable of `ScoredBatch` to a value that can be added across tasks. The
tasks return (data, summary) pairs, as `Backend.stream_results` requires.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dist_logreg.evaluation.outcomes import split_batch_by_outcome
from dist_logreg.evaluation.scored import ScoredBatch
from dist_logreg.io.batches import InputSplit
from dist_logreg.io.missing_values import mask_na_values
from dist_logreg.tabular.encoding.classes import NO_LABEL, encode_known_labels
from dist_logreg.tabular.encoding.columns import ParsedBatch
from dist_logreg.tabular.encoding.features.base import DataWarningCounts
from dist_logreg.tabular.encoding.kinds import parse_row_weights
from dist_logreg.tabular.predictor import (
    PassResult,
    TablePredictor,
    count_footer_lines,
    read_slices,
)
from dist_logreg.tabular.successes import label_trials, parse_successes
from dist_logreg.tabular.table import LabeledBatch

# Scores are reduced in groups of this size, since each reduction has a large fixed cost.
_GROUP_BYTES = 1 << 26


@dataclass(frozen=True)
class TargetColumns:
    """The columns of the evaluation data that hold the true labels and the sample weights."""

    label: str
    weight: str | None
    exact_labels: bool  # the option of `train`
    trials: str | None = None
    has_proportions: bool = False  # with `trials`, the label holds proportions and not counts

    @property
    def names(self) -> list[str]:
        return [name for name in (self.label, self.weight, self.trials) if name]


@dataclass(repr=False)
class _LazyScores:
    """Iterating over this reads and scores the labeled rows of `splits`, and resets the counts."""

    predictor: TablePredictor
    splits: Iterable[InputSplit]
    targets: TargetColumns
    row_count: int = 0
    warning_counts: DataWarningCounts = field(default_factory=DataWarningCounts)

    def __iter__(self) -> Iterator[ScoredBatch]:
        self.row_count, self.warning_counts = 0, DataWarningCounts()
        for batch in _read_labeled(self.predictor, self.splits, self.targets, self.warning_counts):
            self.row_count += len(batch.labels)
            yield from _score_batch(self.predictor, batch, self.targets.weight, self.warning_counts)


def _read_labeled(
    predictor: TablePredictor,
    splits: Iterable[InputSplit],
    targets: TargetColumns,
    warning_counts: DataWarningCounts,
) -> Iterator[LabeledBatch]:
    classes = predictor.linear.classes.tolist()
    for input_batch in read_slices(splits, predictor.max_rows):
        count_footer_lines(input_batch, warning_counts)
        parsed = ParsedBatch.from_batch(
            mask_na_values(input_batch, predictor.schema.na_values),
            {*predictor.schema.text_columns, "" if targets.trials else targets.label},
        )
        if targets.trials:
            labeled = parse_successes(parsed, targets.label)
            batch = label_trials(labeled, targets.label, targets.trials, targets.has_proportions)
        else:
            labels = encode_known_labels(parsed, targets.label, classes, targets.exact_labels)
            batch = LabeledBatch(parsed, labels).filter_rows(labels != NO_LABEL)
        if unlabeled_count := len(parsed) - len(batch.labels):
            warning_counts["", "rows with no label were excluded"] += unlabeled_count
        yield batch


def load_labeled_batches(
    predictor: TablePredictor, splits: Iterable[InputSplit], targets: TargetColumns
) -> PassResult[list[LabeledBatch], int]:
    """Keep the rows on the worker, after checking that they can be scored. Count the batches."""
    warning_counts = DataWarningCounts()
    batches = list(_read_labeled(predictor, splits, targets, warning_counts))
    for batch in batches:
        predictor.schema.encode_batch(batch.parsed, warning_counts)
        predictor.schema.parse_offsets(batch.parsed)
        parse_row_weights(batch.parsed, targets.weight)
    return batches, (len(batches), sum(len(batch.labels) for batch in batches), warning_counts)


def score_and_cache(
    predictor: TablePredictor,
    splits: Iterable[InputSplit],
    targets: TargetColumns,
    reduction: Callable[..., Any],
    arguments: tuple[Any, ...],
) -> PassResult[list[ScoredBatch], tuple[Any, float]]:
    """Keep the scores on the worker. The value is (reduced scores, cache size in bytes).

    Scores that exceed `_GROUP_BYTES` are not cached, and the cache size is then infinite.
    """
    scores = _LazyScores(predictor, splits, targets)
    group, group_bytes, accumulator = list[ScoredBatch](), 0, None
    for batch in scores:
        if group_bytes >= _GROUP_BYTES:
            value = reduction(group, *arguments)
            accumulator = value if accumulator is None else accumulator + value
            group, group_bytes = [], 0
        group.append(batch)
        group_bytes += batch.nbytes
    value = reduction(group, *arguments)
    if accumulator is None:
        return group, ((value, group_bytes), scores.row_count, scores.warning_counts)
    return [], ((accumulator + value, math.inf), scores.row_count, scores.warning_counts)


def score_without_caching(
    predictor: TablePredictor,
    splits: Iterable[InputSplit],
    targets: TargetColumns,
    reduction: Callable[..., Any],
    arguments: tuple[Any, ...],
) -> PassResult[None, Any]:
    """Reduce the scores as they are computed. `reduction` should iterate over them only once."""
    scores = _LazyScores(predictor, splits, targets)
    return None, (reduction(scores, *arguments), scores.row_count, scores.warning_counts)


def reduce_cached_scores(
    cached: list[list[ScoredBatch]], reduction: Callable[..., Any], *arguments: Any
) -> tuple[None, Any]:
    return None, reduction([batch for batches in cached for batch in batches], *arguments)


def score_column_groups(
    predictor: TablePredictor, batches: list[LabeledBatch], weight: str | None
) -> list[ScoredBatch]:
    """Score rows that are already loaded. `batches` has the same rows of each column group."""
    columns = {name: column for batch in batches for name, column in batch.parsed.columns.items()}
    joined = replace(batches[0], parsed=replace(batches[0].parsed, columns=columns))
    return _score_batch(predictor, joined, weight, DataWarningCounts())


def _score_batch(
    predictor: TablePredictor,
    batch: LabeledBatch,
    weight: str | None,
    warning_counts: DataWarningCounts,
) -> list[ScoredBatch]:
    logits = predictor.compute_logits(batch.parsed, warning_counts)
    scored = ScoredBatch(
        batch.labels,
        batch.multiply_trials(parse_row_weights(batch.parsed, weight)),
        predictor.linear.compute_probabilities(logits),
        predictor.linear.compute_class_indices(logits).astype(np.int16),
    )
    return split_batch_by_outcome(scored, batch.proportions)
