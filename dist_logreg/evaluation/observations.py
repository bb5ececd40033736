"""What the rows of a fit stand for, which decides the kind of its standard errors.

An observation is one outcome. A row holds one for each of its trials, and a frequency weight
multiplies that number. Any other weight scales the row's observations without adding to them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.io.labels import SampleArrays, Targets
from dist_logreg.optimize.problem import Problem


@dataclass(frozen=True)
class Observations:
    weight_type: str | None  # "frequency" or "sampling"; None if the rows have no weights
    is_robust: bool  # whether the covariance is a sandwich estimate
    counts: DistributedValue  # see `count_observations`
    total: float  # of `counts`; computed only with `clusters`
    clusters: DistributedValue | None  # each row's key


class _PartitionSummary(NamedTuple):
    has_weights: bool
    has_fractions: bool
    extreme_keys: list[int] | None  # of the rows with a positive weight; None without clusters


def inspect_observations(
    problem: Problem, weight_type: str | None, is_robust: bool, cluster_column: object
) -> Observations:
    """Resolve the option `weight_type`, and raise `ValueError` if there is a single cluster."""
    coordinator, arguments = problem.coordinator, (problem.sample_arrays, problem.targets)
    summaries = coordinator.gather(coordinator.apply(_summarize_partition, *arguments))
    clusters = None
    if summaries[0].extreme_keys is not None:
        if len({key for summary in summaries for key in summary.extreme_keys}) < 2:
            column = "" if cluster_column is None else f" in column {cluster_column!r}"
            raise ValueError(
                "`cluster_by` needs at least 2 clusters, but the training rows with a weight "
                f"above zero form a single cluster{column}"
            )
        clusters = coordinator.apply(getattr, problem.sample_arrays, "clusters")
    if not weight_type and summaries[0].has_weights:
        has_fractions = any(summary.has_fractions for summary in summaries)
        weight_type = "sampling" if has_fractions else "frequency"
    is_sampling, is_resampled = weight_type == "sampling", np.ndim(problem.sampling_bias) > 0
    counts = coordinator.apply(count_observations, *arguments, is_sampling, is_resampled)
    total = coordinator.apply(np.sum, counts, into=PartitionAxis.REDUCED).get() if clusters else 0
    is_robust = is_robust or is_sampling or bool(clusters)
    return Observations(weight_type, is_robust, counts, float(total), clusters)


def _summarize_partition(sample_arrays: SampleArrays, targets: Targets) -> _PartitionSummary:
    weights, extreme_keys = sample_arrays.sample_weight, None
    if sample_arrays.clusters is not None:
        keys = sample_arrays.clusters[targets.weights > 0]
        extreme_keys = [int(keys.min()), int(keys.max())] if len(keys) else []
    has_fractions = weights is not None and bool((weights % 1).any())
    return _PartitionSummary(weights is not None, has_fractions, extreme_keys)


def count_observations(
    sample_arrays: SampleArrays, targets: Targets, is_sampling: bool, is_resampled: bool
) -> np.ndarray:
    """Return the observations in each row: (n, 1), or with trials (n, 2) failures and successes."""
    counts, weights = 1.0 * (targets.weights > 0), targets.weights
    if sample_arrays.sample_weight is not None and not is_sampling:
        counts *= sample_arrays.sample_weight
    if sample_arrays.trials is not None:
        counts *= sample_arrays.trials
    counts = split_weights_by_outcome(counts, sample_arrays.proportions)
    if is_resampled and not is_sampling:  # a duplicate is no new observation
        return np.minimum(counts, split_weights_by_outcome(weights, targets.proportions))
    return counts


def split_weights_by_outcome(amounts: np.ndarray, proportions: np.ndarray | None) -> np.ndarray:
    """Return `amounts` as one column, or with `proportions` as the failures' and the successes'."""
    if proportions is None:
        return amounts[:, None]
    return amounts[:, None] * np.column_stack([1 - proportions, proportions])
