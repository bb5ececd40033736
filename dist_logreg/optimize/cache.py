"""Intermediate results that several fits on the same data share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dist_logreg.distributed.queued_calls import DistributedValue


@dataclass
class DataCache:
    """Results that do not depend on the penalty, shared by all fits of one `Problem`."""

    # The latest power-iteration basis of the low-rank preconditioner, by (X.key, output index).
    low_rank_bases: dict[tuple[int, int], DistributedValue] = field(default_factory=dict)
    _results: dict[Hashable, Any] = field(default_factory=dict)

    def get_or_compute[Source, Result](
        self, compute: Callable[[Source], Result], source: Source, *dependencies: DistributedValue
    ) -> Result:
        """Return `compute(source)`, evaluated once for each distinct set of `dependencies`."""
        key = compute, *(value.key for value in dependencies)
        if key not in self._results:
            self._results[key] = compute(source)
        return self._results[key]


class LossEvaluation(NamedTuple):
    """The summed loss at `theta`, without the penalty."""

    theta: DistributedValue
    logits: DistributedValue
    value: DistributedValue
    gradient: DistributedValue


class CurvatureSums(NamedTuple):
    """The sums over the rows from which a preconditioner was built."""

    config: Hashable  # the `PreconditionerConfig` that determined which sums were taken
    logits: DistributedValue
    sums: tuple[DistributedValue | None, ...]
    row_weights: Any  # a `DistributedValue` for a diagonal preconditioner, otherwise None


@dataclass
class WarmStartCache:
    """The latest passes over the data, which the next fit on a path of penalties can reuse."""

    loss: LossEvaluation | None = None
    curvature: CurvatureSums | None = None
