"""Encode an estimator's `trials` and `cluster_by` on the workers that hold them."""

from collections.abc import Container

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.io.clusters import encode_clusters
from dist_logreg.io.trials import convert_successes, summarize_successes


def encode_sample_arrays(
    sample_arrays: DistributedValue, names: Container[str], has_proportions: bool | None = None
) -> tuple[DistributedValue, bool | None]:
    """Return the encoded arrays and, with trials, whether y held proportions.

    `names` are the fields of `SampleArrays` that the caller has set. A fitted model passes its own
    `has_proportions`, which decides if y holds only 0 and 1.
    """
    coordinator = sample_arrays.coordinator
    if "clusters" in names:
        sample_arrays = coordinator.apply(encode_clusters, sample_arrays)
    if "trials" in names:
        summary = coordinator.reduce_sum(summarize_successes, sample_arrays).get()
        has_proportions = summary.detect_proportions("y", has_proportions)
        sample_arrays = coordinator.apply(convert_successes, sample_arrays, has_proportions)
    return sample_arrays, has_proportions
