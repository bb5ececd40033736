"""ROC and precision-recall curves, from two passes over the scores and no global sort.

The first pass (`ScoreSketch`) collects thresholds: the scores of each class's positive rows. The
second (`ScoreHistogram`) sums the weights at each threshold and between consecutive thresholds,
which determines both curves. Above `MAX_EXACT_ROWS` rows the thresholds are reduced to quantiles.
Every point of a curve is then still exact; only the order of rows between thresholds is lost.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dist_logreg._utils.jit import as_read_only, jit_kernel
from dist_logreg.evaluation.outcomes import count_rows
from dist_logreg.evaluation.scored import Reducer, ScoredBatch, get_curve_classes, iterate_chunks

MAX_EXACT_ROWS = 1 << 20
# Each threshold takes 64 bytes in every task of the second pass, so the classes share a budget.
_MIN_QUANTILES, _MAX_QUANTILES, _QUANTILE_BUDGET = 1 << 9, 1 << 15, 1 << 19
_SEARCH_BATCH_SIZE = 64

# Distinct scores in ascending order, and the cumulative weight up to and including each.
_ClassSketch = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, repr=False)
class ScoreSketch:
    """A mergeable quantile sketch of the scores of each curve class's positive rows."""

    row_count: int
    by_class: list[_ClassSketch]

    @staticmethod
    def from_batches(batches: Sequence[ScoredBatch], class_count: int) -> "ScoreSketch":
        curve_classes = get_curve_classes(class_count)
        row_count, curve_count = count_rows(batches), len(curve_classes)
        by_class: list[list[_ClassSketch]] = [[] for _ in curve_classes]
        for batch in batches:
            assert batch.scores is not None
            for sketches, label in zip(by_class, curve_classes, strict=True):
                row_indices = np.flatnonzero(batch.labels == label)
                scores = batch.scores[row_indices, label - class_count]
                weights = None if batch.weights is None else batch.weights[row_indices]
                sketches.append(_build_sketch(scores, weights, row_count, curve_count))
        return ScoreSketch(
            row_count, [_merge_sketches(sketches, row_count, curve_count) for sketches in by_class]
        )

    def __add__(self, other: "ScoreSketch") -> "ScoreSketch":
        row_count = self.row_count + other.row_count
        pairs = zip(self.by_class, other.by_class, strict=True)
        return ScoreSketch(
            row_count, [_merge_sketches(pair, row_count, len(self.by_class)) for pair in pairs]
        )


def _merge_sketches(
    sketches: Sequence[_ClassSketch], row_count: int, curve_count: int
) -> _ClassSketch:
    if len(sketches) == 1:
        return sketches[0]
    scores = [np.empty(0), *(scores for scores, _ in sketches)]
    weights = [np.empty(0), *(np.diff(cumulative, prepend=0) for _, cumulative in sketches)]
    return _build_sketch(np.concatenate(scores), np.concatenate(weights), row_count, curve_count)


def _build_sketch(
    scores: np.ndarray, weights: np.ndarray | None, row_count: int, curve_count: int
) -> _ClassSketch:
    if weights is None:
        scores, cumulative = np.sort(scores), np.arange(1.0, len(scores) + 1)
    else:
        order = np.argsort(scores)
        scores, cumulative = scores[order], weights[order].cumsum()
    indices = np.flatnonzero(np.diff(scores, append=np.inf))  # the last of each group of ties
    quantile_count = min(_MAX_QUANTILES, max(_MIN_QUANTILES, _QUANTILE_BUDGET // curve_count))
    if row_count > MAX_EXACT_ROWS and len(indices) > quantile_count:
        # The minimum and the maximum are included, so only negatives lie outside the thresholds.
        quantiles = np.linspace(0, cumulative[-1], quantile_count)
        indices = indices[np.unique(cumulative[indices].searchsorted(quantiles))]
    return scores[indices].astype(float), cumulative[indices]


@dataclass(frozen=True, repr=False)
class ScoreHistogram:
    """Bin 2j + 1 holds the scores equal to threshold j, and bin 2j the interval below it."""

    # Per curve class, (bins, 4): negative weight, positive weight, minimum and maximum score.
    by_class: list[np.ndarray]

    @staticmethod
    def from_batches(
        batches: Sequence[ScoredBatch], class_count: int, thresholds: list[np.ndarray]
    ) -> "ScoreHistogram":
        edges_by_class = [np.append(values, np.inf) for values in thresholds]
        empty_bin = [0, 0, np.inf, -np.inf]
        by_class = [np.tile(empty_bin, (2 * len(values) + 1, 1)) for values in thresholds]
        for labels, weights, scores, _ in iterate_chunks(batches):
            weights = as_read_only(np.ascontiguousarray(weights))
            for label, edges, bins in zip(
                get_curve_classes(class_count), edges_by_class, by_class, strict=True
            ):
                column = as_read_only(np.ascontiguousarray(scores[:, label - class_count], float))
                _accumulate_bins(column, labels == label, weights, edges, bins)
        return ScoreHistogram(by_class)

    def __add__(self, other: "ScoreHistogram") -> "ScoreHistogram":
        def merge_bins(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            extremes = np.minimum(a[:, 2], b[:, 2]), np.maximum(a[:, 3], b[:, 3])
            return np.column_stack([a[:, :2] + b[:, :2], *extremes])

        return ScoreHistogram(list(map(merge_bins, self.by_class, other.by_class)))


@jit_kernel
def _accumulate_bins(
    scores: np.ndarray,
    is_positive: np.ndarray,
    weights: np.ndarray,
    edges: np.ndarray,
    bins: np.ndarray,
) -> None:
    # The binary searches of a batch are interleaved, which hides the memory latency.
    indices = np.empty(_SEARCH_BATCH_SIZE, np.uint64)
    for start in range(0, len(scores), _SEARCH_BATCH_SIZE):
        batch, span = scores[start : start + _SEARCH_BATCH_SIZE], len(edges)
        indices[:] = 0
        while span > 1:
            half = np.uint64(span // 2)
            for i in range(len(batch)):
                indices[i] += half * np.uint64(edges[indices[i] + half - np.uint64(1)] < batch[i])
            span -= span // 2
        for i in range(len(batch)):
            score, weight = batch[i], weights[start + i]
            if weight:
                j = 2 * np.int64(indices[i]) + (edges[indices[i]] == score)
                bins[j, 1 if is_positive[start + i] else 0] += weight
                bins[j, 2], bins[j, 3] = min(bins[j, 2], score), max(bins[j, 3], score)


@dataclass(frozen=True, repr=False)
class Curve:
    """One class against the rest: the non-empty histogram bins, in descending order of score.

    Each field has one value per bin. An undefined rate or area is NaN.
    """

    negatives: np.ndarray
    positives: np.ndarray
    min_scores: np.ndarray
    max_scores: np.ndarray

    @cached_property
    def true_positives(self) -> np.ndarray:
        """The weight of the positives with a score of at least `min_scores`."""
        return self.positives.cumsum()

    @cached_property
    def false_positives(self) -> np.ndarray:
        return self.negatives.cumsum()

    @property
    def recall(self) -> np.ndarray:
        return self.true_positives / (self.true_positives[-1] or np.nan)

    @property
    def roc_auc(self) -> float:
        pair_weight = self.true_positives[-1] * self.false_positives[-1]
        concordant_weight = self.negatives @ (self.true_positives - self.positives / 2)
        return float(concordant_weight / (pair_weight or np.nan))

    @property
    def average_precision(self) -> float:
        # Tied scores share one precision. In a bin of distinct scores, whose order is unknown,
        # a positive is assumed to rank above half of the bin.
        fraction_below = (self.min_scores < self.max_scores) / 2
        true_positives = self.true_positives - fraction_below * self.positives
        predicted = true_positives + self.false_positives - fraction_below * self.negatives
        precision = true_positives / predicted
        return float(self.positives @ precision / (self.true_positives[-1] or np.nan))

    def get_roc_points(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return false-positive rates, true-positive rates and thresholds, as scikit-learn does."""
        rates = self.false_positives / (self.false_positives[-1] or np.nan)
        return np.append(0, rates), np.append(0, self.recall), np.append(np.inf, self.min_scores)

    def get_precision_recall_points(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return precisions, recalls and thresholds, as scikit-learn does."""
        precision = self.true_positives / (self.true_positives + self.false_positives)
        return np.append(precision[::-1], 1), np.append(self.recall[::-1], 0), self.min_scores[::-1]

    def count_above(self, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the true and false positives above `thresholds`, which must be bin edges."""
        ends = np.searchsorted(-self.min_scores, -thresholds)
        return np.append(0, self.true_positives)[ends], np.append(0, self.false_positives)[ends]


def compute_curves(
    reduce_sum: Reducer,
    class_count: int,
    sketch: ScoreSketch | None = None,
    extra_thresholds: Sequence[float] = (),
) -> list[Curve]:
    """Return the curve of each curve class. The first pass is skipped if `sketch` is supplied."""
    sketch = sketch or reduce_sum(ScoreSketch.from_batches, class_count)
    thresholds = [np.union1d(scores, extra_thresholds) for scores, _ in sketch.by_class]
    histogram = reduce_sum(ScoreHistogram.from_batches, class_count, thresholds)
    return [Curve(*bins[bins[:, 2] < np.inf][::-1].T.copy()) for bins in histogram.by_class]


def average_areas(curves: Sequence[Curve], area_name: str, is_weighted: bool = False) -> float:
    """Return the mean of the property `area_name` over the `curves` on which it is defined."""
    areas = np.array([getattr(curve, area_name) for curve in curves])
    weights = np.array([curve.true_positives[-1] if is_weighted else 1 for curve in curves])
    weights = weights * np.isfinite(areas)
    return float(np.nan_to_num(areas) @ weights / (weights.sum() or np.nan))
