"""The rows whose Hessian bounds the optimality gap. Any subset is valid, but some prove more."""

import numpy as np

from dist_logreg._utils.sampling import draw_rows
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.io.labels import Targets
from dist_logreg.optimize.losses import Loss
from dist_logreg.optimize.objective import Objective

# The curvature of every row can cost more than the proof, so the sample is drawn from evenly spaced
# candidates. There are at least this many in total, and this many for each draw.
_MIN_CANDIDATE_COUNT, _CANDIDATES_PER_DRAW = 50_000, 10


def draw_proof_sample(
    objective: Objective, logits: DistributedValue, fraction: float
) -> tuple[Objective, DistributedValue]:
    """Return the objective on a copy of about `fraction` of the rows, and their `logits`.

    The rows are drawn in proportion to their curvature, and are not reweighted.
    """
    coordinator, row_count = objective.coordinator, objective.layout.row_count
    candidate_count = max(_MIN_CANDIDATE_COUNT, _CANDIDATES_PER_DRAW * fraction * row_count)
    stride = max(1, int(row_count / candidate_count))
    arguments = logits, objective.targets, objective.config.loss, fraction, stride
    row_indices, targets, sample_logits = coordinator.apply(
        _draw_slice, *arguments, into=(PartitionAxis.SAMPLES,) * 3
    )
    X = objective.copy_rows(row_indices, coordinator.gather(coordinator.apply(len, row_indices)))
    return objective.with_data(X, targets), sample_logits


def _draw_slice(
    logits: np.ndarray, targets: Targets, loss: Loss, fraction: float, stride: int
) -> tuple[np.ndarray, Targets, np.ndarray]:
    if stride == 1:
        curvature = loss.compute_curvature(logits, targets)
    else:
        candidates = np.arange(0, len(logits), stride)
        curvature = loss.compute_curvature(
            logits.take(candidates, 0), targets.take_rows(candidates)
        )
    importance = curvature @ np.ones(curvature.shape[1]) if curvature.shape[1] > 1 else curvature
    row_indices = stride * draw_rows(importance.ravel(), fraction * stride, seed=0)[0]
    return row_indices, targets.take_rows(row_indices), logits[row_indices]
