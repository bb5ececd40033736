"""One-hot sets: ranges of columns with the same sum in every row, like a category's indicators.

The loss is invariant to moving a constant from all coefficients of a set to the intercept. Only
the L2 penalty has curvature in that direction, and so little that L-BFGS converges slowly along
it. The optimal coefficients of each set sum to zero, so every step is projected to satisfy that.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import getitem

import numpy as np

from dist_logreg.distributed.coordinator import Coordinator
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.io.labels import Targets
from dist_logreg.linalg.block_matrix import BlockMatrix

_MIN_COLUMNS = 300  # with fewer, the full Hessian is cheap and resolves these directions
_MAX_EXACT_SUM = 1 << 52  # up to this, sums of integers in float64 are exact in any order


@dataclass(frozen=True)
class OneHotSets:
    """The position of each set within each slice of θ."""

    column_bounds: DistributedValue  # (sets, 2) in each slice: the local start and stop of each set
    sizes: np.ndarray  # (sets, 1)
    values: np.ndarray  # (sets,): the sum of the columns of each set, in every row
    ranges: list[range]

    @staticmethod
    def from_ranges(coordinator: Coordinator, sets: Mapping[range, float]) -> "OneHotSets":
        bounds = np.array([(columns.start, columns.stop) for columns in sets])
        local_bounds = [  # each is the number of the slice's columns that precede the bound
            sum(np.clip(bounds - span.start, 0, len(span)) for span in ranges)
            for ranges in coordinator.layout.column_ranges
        ]
        return OneHotSets(
            coordinator.scatter(PartitionAxis.FEATURES, local_bounds),
            np.diff(bounds),
            np.array(list(sets.values())),
            list(sets),
        )

    def select_sets(self, predicate: Callable[[slice], bool]) -> "OneHotSets | None":
        """Return the sets whose columns satisfy `predicate`, or None if there are none."""
        sets = {
            columns: value
            for columns, value in zip(self.ranges, self.values, strict=True)
            if predicate(slice(columns.start, columns.stop))
        }
        return OneHotSets.from_ranges(self.column_bounds.coordinator, sets) if sets else None

    @staticmethod
    def detect_in_matrix(X: DistributedValue, targets: DistributedValue) -> "OneHotSets | None":
        """Find the sets of adjacent columns in a matrix that the user encoded.

        With random integer row weights, only a set's column sums add up to exactly the sum of the
        weights.
        """
        coordinator, layout = X.coordinator, X.coordinator.layout
        has_likely_shape = _MIN_COLUMNS < layout.column_count <= 2 * layout.row_count
        is_likely = layout.storage.has_rare_columns and has_likely_shape
        if not (is_likely and coordinator.reduce_sum(_count_ones_in_first_row, X).get()):
            return None
        weights = coordinator.apply(_draw_weights, targets, _MAX_EXACT_SUM // layout.row_count)
        products = coordinator.apply(BlockMatrix.rmatvec, X, weights, into=PartitionAxis.FEATURES)
        if layout.has_long_vectors:
            sets = _find_sets_on_shards(X, products, weights)
        else:
            sums = layout.join_with_intercept(coordinator.gather(products))
            sets = _find_ranges_with_sum(sums[:-1], sums[-1])
        return OneHotSets.from_ranges(coordinator, dict.fromkeys(sets, 1.0)) if sets else None

    def center_coefficients(self, theta: DistributedValue) -> DistributedValue:
        """Move each set's mean coefficient to the intercept, which leaves the logits unchanged."""
        coordinator, bounds = theta.coordinator, self.column_bounds
        sums = coordinator.reduce_sum(_sum_sets, theta, bounds)
        return coordinator.apply(
            _center_sets,
            theta,
            bounds,
            sums,
            self.sizes,
            self.values,
            len(theta.layout.column_ranges),
        )


def _count_ones_in_first_row(block: BlockMatrix) -> int:
    return int(np.count_nonzero(block.take_rows(np.zeros(1, np.intp)).to_dense() == 1))


def _draw_weights(targets: Targets, limit: int) -> np.ndarray:
    return np.random.default_rng(0).integers(limit, size=(len(targets.labels), 2)).astype(float)


def _find_sets_on_shards(
    X: DistributedValue, products: DistributedValue, weights: DistributedValue
) -> list[range]:
    """A set may span slices, so the first shard of each grid row collects all the column sums."""
    coordinator, layout = X.coordinator, X.layout.merge_row_slices().merge_column_slices()
    sums = coordinator.apply(getitem, products, slice(-1))
    blocks = coordinator.apply(
        _select_sums, X, sums, into=PartitionAxis.SAMPLES, combine=None, layout=layout
    )
    weight_sum = coordinator.reduce_sum(np.sum, weights, 0)
    joined = coordinator.apply(layout.join_columns, blocks)
    return coordinator.gather(coordinator.apply(_find_ranges_with_sum, joined, weight_sum))[0]


def _select_sums(block: BlockMatrix, sums: np.ndarray) -> np.ndarray:
    return sums


def _find_ranges_with_sum(sums: np.ndarray, weight_sum: np.ndarray) -> list[range]:
    """Return disjoint ranges of columns whose `sums`, of shape (d, 2), add up to `weight_sum`."""
    is_count = ((sums >= 0) & (sums <= weight_sum) & (sums == np.rint(sums))).all(axis=1)
    # Any other column gets a value too large for a range. Differences of the prefix sums remain
    # correct if the sums overflow.
    counts = np.where(is_count[:, None], sums, weight_sum + 1).astype(np.uint64)
    prefix_sums = np.vstack([np.zeros(2, np.uint64), counts.cumsum(axis=0)])
    starts, order = np.flatnonzero(counts[:, 0]), np.argsort(prefix_sums[:, 0], kind="stable")
    expected = prefix_sums[starts] + weight_sum.astype(np.uint64)
    stops = order[np.minimum(prefix_sums[order, 0].searchsorted(expected[:, 0]), len(order) - 1)]
    is_match, ranges = (prefix_sums[stops] == expected).all(axis=1), [range(0)]
    for start, stop in zip(starts[is_match].tolist(), stops[is_match].tolist(), strict=True):
        if ranges[-1].stop <= start < stop:
            ranges.append(range(start, stop))
    return ranges[1:]


def _sum_sets(theta: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    return np.array([theta[start:stop].sum(axis=0) for start, stop in bounds])


def _center_sets(
    theta: np.ndarray,
    bounds: np.ndarray,
    sums: np.ndarray,
    sizes: np.ndarray,
    values: np.ndarray,
    slice_count: int,
) -> np.ndarray:
    centered, means = theta.copy(), sums / sizes
    for (start, stop), mean in zip(bounds, means, strict=True):
        centered[start:stop] -= mean
    centered[-1] += (values[:, None] * means).sum(axis=0) / slice_count
    return centered
