"""Undersampling and oversampling, implemented as row weights, so that no row is copied or moved.

Sampling class k at the rate rₖ adds log rₖ to its logit and leaves the coefficients unchanged.
Subtracting that `sampling_bias` from the intercept restores calibrated probabilities.
"""

from dataclasses import dataclass, replace

import numpy as np

from dist_logreg._utils.sampling import hash_integers, select_ranks
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.io.labels import SampleArrays, Targets
from dist_logreg.model_selection.folds import rank_within_classes
from dist_logreg.optimize.objective import Objective
from dist_logreg.optimize.problem import Problem, require_two_classes


@dataclass(frozen=True)
class Resampling:
    """The options `resample` and `resample_ratio`."""

    is_under: bool
    ratio: float  # the smallest class's weight divided by the largest's, after resampling

    def compute_sampling_rates(self, class_weight_sums: np.ndarray) -> np.ndarray:
        """Return the factor on each class's weight. It is 1 for a class with zero weight."""
        sums = np.where(class_weight_sums > 0, class_weight_sums, np.nan)
        if self.is_under:
            return np.fmin(np.nanmin(sums) / self.ratio / sums, 1)
        return np.fmax(np.nanmax(sums) * self.ratio / sums, 1)


def resample_problem(problem: Problem, resampling: Resampling, seed: int) -> Problem:
    """Return `problem` with resampled weights and the corresponding `sampling_bias`."""
    if problem.is_one_vs_rest:
        raise ValueError(
            "`resample` cannot correct the probabilities of `multi_class='ovr'`; "
            "use `multi_class='multinomial'` or `class_weight`"
        )
    coordinator, targets = problem.coordinator, problem.targets
    ranks, class_counts = rank_within_classes(problem)
    rates = resampling.compute_sampling_rates(problem.class_weight_sums)
    if coordinator.reduce_sum(_has_sample_weight, problem.sample_arrays).get():
        weights = coordinator.apply(_sample_frequencies, targets, ranks, rates, seed)
    else:
        draw_counts = np.maximum(np.rint(rates * class_counts), 1).astype(np.int64)
        weights = coordinator.apply(_sample_rows, targets, ranks, class_counts, draw_counts, seed)
        rates = draw_counts / class_counts
    axes = PartitionAxis.SAMPLES, PartitionAxis.REDUCED
    targets, sums = coordinator.apply(_replace_weights, targets, weights, len(rates), into=axes)
    require_two_classes(problem.classes, sums.get(), "the resampled rows hold")
    log_rates = np.log(rates)
    bias = np.diff(log_rates) if len(rates) == 2 else log_rates - log_rates.mean()
    return replace(problem, targets=targets, class_weight_sums=sums.get(), sampling_bias=bias)


def _has_sample_weight(sample_arrays: SampleArrays) -> bool:
    return sample_arrays.sample_weight is not None


def _sample_rows(
    targets: Targets,
    ranks: np.ndarray,
    class_counts: np.ndarray,
    draw_counts: np.ndarray,
    seed: int,
) -> np.ndarray:
    """Return each row's multiplicity: equal within a class, plus 1 for a seeded subset."""
    labels, (quotients, remainders) = targets.labels, np.divmod(draw_counts, class_counts)
    is_selected = select_ranks(ranks, class_counts[labels], remainders[labels], seed)
    return 1.0 * quotients[labels] + is_selected


def _sample_frequencies(
    targets: Targets, ranks: np.ndarray, rates: np.ndarray, seed: int
) -> np.ndarray:
    """Return the weights scaled by `rates`, with stochastic rounding.

    A row of weight 1,000 represents 1,000 observations, so it is scaled instead of being kept or
    dropped as a unit.
    """
    weights, labels = targets.weights, targets.labels
    uniform = hash_integers(ranks * len(rates) + labels, seed) / 2.0**64
    sampled = np.minimum(weights, 1) * np.floor(np.maximum(weights, 1) * rates[labels] + uniform)
    return np.where(rates[labels] == 1, weights, sampled)


def _replace_weights(
    targets: Targets, weights: np.ndarray, class_count: int
) -> tuple[Targets, np.ndarray]:
    return replace(targets, weights=weights), np.bincount(targets.labels, weights, class_count)


def drop_zero_weight_rows(objective: Objective) -> Objective:
    """Return `objective` on a copy of its nonzero-weight rows, if that at least halves a pass."""
    coordinator, layout = objective.coordinator, objective.layout
    row_indices, targets = coordinator.apply(
        _select_weighted_rows,
        objective.targets,
        into=(PartitionAxis.SAMPLES, PartitionAxis.SAMPLES),
    )
    row_counts = coordinator.gather(coordinator.apply(len, row_indices))
    if 2 * sum(row_counts) > layout.row_count or layout.is_on_disk:
        return objective
    X = objective.copy_rows(row_indices, row_counts)
    return replace(objective, X=X, targets=targets, layout=X.layout)


def _select_weighted_rows(targets: Targets) -> tuple[np.ndarray, Targets]:
    row_indices = np.flatnonzero(targets.weights)
    row_indices = row_indices if len(row_indices) else np.zeros(1, np.intp)  # no block is empty
    return row_indices, targets.take_rows(row_indices)
