"""The objective on a 16-bit copy of dense X, for iterations that cannot end a fit."""

import operator
from dataclasses import replace

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.optimize.objective import Objective

# A smaller block stays in cache, and on shorter rows the loss costs more than reading them.
_MIN_SHARD_NNZ, _MIN_COLUMN_COUNT = 1 << 22, 256


def is_quantization_worthwhile(objective: Objective) -> bool:
    """Return whether passes over the copy are so much faster that about ten of them repay it."""
    layout = objective.layout
    return (
        layout.storage.has_blas_gram
        and not layout.is_on_disk
        and objective.config.loss.output_count == 1  # more outputs are limited by arithmetic
        and layout.column_count >= _MIN_COLUMN_COUNT * layout.shape[1]
        and layout.nnz >= _MIN_SHARD_NNZ * layout.shape[0] * layout.shape[1]
    )


def quantize_objective(objective: Objective) -> Objective | None:
    """Return `objective` with inexact products, or None if no block of X can be copied.

    All fits on the same X share one copy.
    """
    if not (X := objective.get_or_compute(_quantize_data)):
        return None
    return replace(objective, X=X, known_shift=objective.shift, may_round=True)


def _quantize_data(objective: Objective) -> DistributedValue | None:
    X = objective.coordinator.apply(BlockMatrix.quantize_blocks, objective.X)
    return X if objective.coordinator.reduce_sum(operator.is_not, X, objective.X).get() else None
