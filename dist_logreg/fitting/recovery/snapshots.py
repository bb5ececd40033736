"""Copy θ out of a solve and back. A long θ stays on the workers, unless a checkpoint needs it."""

from __future__ import annotations

import math
from operator import itemgetter
from typing import TYPE_CHECKING

import numpy as np

from dist_logreg.distributed import layout
from dist_logreg.distributed.backend import Backend
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.optimize.objective import Objective

if TYPE_CHECKING:  # it imports `distributed`, which a fit on threads does not need
    from dist_logreg.distributed.dask.replication import ReplicatedArray

type StoredCoefficients = np.ndarray | ReplicatedArray  # (d, K)

_SECONDS_PER_COEFFICIENT, _SECONDS_PER_REPLICATED_SLICE = 2e-8, 8e-3


def get_coef_shape(objective: Objective) -> tuple[int, int]:
    return objective.layout.column_count, objective.config.loss.output_count


def estimate_snapshot_seconds(objective: Objective) -> float:
    """Estimate the duration of `replicate_theta`, before one has been timed."""
    slice_count = objective.config.slice_count if _should_replicate(objective) else 0
    size = math.prod(get_coef_shape(objective))
    return _SECONDS_PER_COEFFICIENT * size + _SECONDS_PER_REPLICATED_SLICE * slice_count


def _should_replicate(objective: Objective) -> bool:
    is_long = math.prod(get_coef_shape(objective)) >= layout.MIN_LONG_SIZE
    return is_long and not objective.layout.is_local(PartitionAxis.FEATURES)


def replicate_theta(
    objective: Objective, theta: DistributedValue, backend: Backend
) -> tuple[StoredCoefficients, np.ndarray]:
    """Return the coefficients and the intercept, in a form that survives a lost worker."""
    if not _should_replicate(objective):
        return objective.gather_theta(theta)
    from dist_logreg.distributed.dask.replication import ReplicatedArray

    coordinator = objective.coordinator
    coef = coordinator.apply(np.delete, theta, -1, 0)  # a copy, since a solver may reuse `theta`
    intercept = coordinator.reduce_sum(itemgetter(-1), theta)
    return ReplicatedArray.from_value(backend, coef), intercept.get()


def restore_theta(
    objective: Objective, coef: StoredCoefficients, intercept: np.ndarray
) -> DistributedValue:
    """Return θ in the layout of `objective`, which may differ from that of the snapshot."""
    if isinstance(coef, np.ndarray):
        return objective.scatter_theta(coef, intercept)
    if objective.layout.is_local(PartitionAxis.FEATURES):
        return objective.scatter_theta(coef.gather_array(), intercept)
    coef.write_slices(theta := objective.build_constant_theta(intercept))
    return objective.center_coefficients(theta)
