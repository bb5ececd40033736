"""Small problems that the coordinator solves by itself."""

from dataclasses import replace

import numpy as np

from dist_logreg.distributed.coordinator import Coordinator
from dist_logreg.distributed.layout import Layout
from dist_logreg.distributed.local_shard import LocalShard
from dist_logreg.distributed.shard import Shard
from dist_logreg.io.labels import Targets
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.optimize.objective import Objective


def build_local_objective(template: Objective, X: np.ndarray, targets: Targets) -> Objective:
    """Return an objective like `template` on a single block, in the caller's process."""
    shard = Shard((0, 0), BlockMatrix([[X]]), targets)
    layout = Layout([[range(X.shape[0])]], [[range(X.shape[1])]], X.size)
    coordinator = Coordinator(layout, LocalShard(shard))
    config = replace(template.config, slice_count=1)
    return Objective(
        coordinator, layout, *coordinator.get_inputs(), config, template.class_weight_sums
    )
