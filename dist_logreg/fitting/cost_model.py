"""The cost model of `partition="auto"`: the estimated seconds of a fit on each grid shape.

The estimates only serve to compare shapes. Of the iteration counts, only the ratios are reliable.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from dist_logreg._utils.messages import format_bytes
from dist_logreg.distributed.layout import DataProfile, Layout, Shape
from dist_logreg.distributed.network import Network
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.optimize.preconditioners.config import (
    INITIAL_PASS_BUDGET,
    OperationCosts,
    configure_sampled,
)
from dist_logreg.optimize.solvers.initialization import is_row_space_cheaper

# Seconds on one thread: for one unit of `OperationCosts`, and for an iteration's vector arithmetic
# on one coefficient and on one logit.
_UNIT_SECONDS, _COEFFICIENT_SECONDS, _LOGIT_SECONDS = 0.5e-9, 25e-9, 10e-9
_LATENCIES_PER_ROUND = 2  # the latency is measured without commands, and a round carries them
# Mean rounds per iteration. Logits on the coordinator add a round between the two products.
_ROUND_COUNT, _LOCAL_LOGITS_ROUND_COUNT = 1.3, 2.1
_ROUNDED_SIZE = (
    0.6  # the mean size of a message that is mostly sent in float32, relative to float64
)
_UNFUSED_PASS_FACTOR = 1.2  # a shard without complete rows reads X separately for each product
_DEFAULT_ITERATIONS, _HESSIAN_ITERATIONS, _ROW_SPACE_ITERATIONS = 50, 10, 3
# Column blocks use only the diagonal blocks of the Hessian. That multiplies the iteration count,
# by less if the Hessian is built late in the fit.
_BLOCK_HESSIAN_FACTOR, _LATE_BLOCK_HESSIAN_FACTOR = 3, 1.6
_COEFFICIENT_COPIES, _LOGIT_COPIES, _MESSAGE_COPIES = 26, 8, 4  # vectors in memory at once
_USABLE_MEMORY_FRACTION = 0.8  # above this, Dask pauses a worker


@dataclass(frozen=True)
class AutoPartitioner:
    """The `LayoutChooser` for `partition="auto"`. Its fields describe the fits that will run."""

    is_auto_solver: bool = True  # other solvers take equally many iterations in every layout
    is_ridge: bool = True
    fit_count: int = 1

    def __call__(self, profile: DataProfile, network: Network | None) -> tuple[Shape, str]:
        if network is None:
            return (1, 1), "auto chose one block, which all the threads share"
        best, *others = self.rank_layouts(profile, network)
        reason = _explain_ranking(best, others[0]) if others else "no other grid is possible"
        return best.shape, f"auto chose {_format_shape(best.shape)}: {reason}"

    def rank_layouts(self, profile: DataProfile, network: Network) -> list["LayoutEstimate"]:
        """Sort the grids that have one block per worker: by fitting in memory, then by time."""
        count = network.worker_count
        divisors = (divisor for divisor in range(1, count + 1) if count % divisor == 0)
        shapes = dict.fromkeys(profile.clip_shape((count // size, size)) for size in divisors)
        return sorted(
            (LayoutEstimate(self, profile, network, shape) for shape in shapes),
            key=lambda estimate: (estimate.memory_fraction > 1, estimate.total_seconds),
        )


class _Vectors(NamedTuple):
    """The vectors along one axis of a layout."""

    is_local: bool  # they live on the coordinator
    block_size: float  # the entries that match one block of X
    group_size: int  # the shards that use those entries
    slice_count: int  # the shards that own them

    @staticmethod
    def from_layout(layout: Layout, axis: PartitionAxis, output_count: int) -> "_Vectors":
        index = int(axis is PartitionAxis.FEATURES)
        length, slicing = (layout.row_count, layout.column_count)[index], layout.get_slicing(axis)
        block_size, group_size = (
            length / layout.shape[index] * output_count,
            layout.shape[1 - index],
        )
        return _Vectors(
            not slicing, block_size, group_size, len(slicing.lengths[0]) if slicing else 1
        )

    @property
    def worker_size(self) -> float:
        return 0 if self.is_local else self.block_size / self.slice_count

    @property
    def coordinator_size(self) -> float:
        return self.block_size if self.is_local else 0

    def estimate_exchange_seconds(self, network: Network, byte_count: float) -> float:
        """Estimate sending `byte_count` to each shard of a group, or summing as much from each."""
        if self.is_local:
            return network.estimate_direct_seconds(byte_count, self.group_size)
        return network.estimate_collective_seconds(byte_count, self.group_size, self.slice_count)


class LayoutEstimate:
    """The estimated time and memory of the fits that `partitioner` describes, on one grid.

    Attributes
    ----------
    seconds : dict of str to float
        The time of all the fits, by component.
    message_bytes : float
        The bytes sent to one worker in one iteration.
    """

    def __init__(
        self, partitioner: AutoPartitioner, profile: DataProfile, network: Network, shape: Shape
    ) -> None:
        self._profile, self._network, self.shape = profile, network, shape
        layout = Layout.build_even(profile, shape)
        self._costs = OperationCosts.from_layout(layout, profile.output_count)
        self._splits_rows, self._splits_columns = shape[0] > 1, shape[1] > 1
        sliced_layout = layout.slice_vectors(profile.output_count, is_remote=True)
        self._theta, self._logits = (
            _Vectors.from_layout(sliced_layout, axis, profile.output_count)
            for axis in (PartitionAxis.FEATURES, PartitionAxis.SAMPLES)
        )
        # The size of one worker's block, and of the part of it that the worker receives.
        self._block_bytes = profile.nbytes / shape[0] / shape[1]
        self._moved_bytes = self._block_bytes * profile.estimate_moved_fraction(shape)
        is_rounded = sliced_layout.has_long_vectors and partitioner.is_ridge
        entry_bytes = 8 * (_ROUNDED_SIZE if is_rounded else 1)
        self._theta_bytes = entry_bytes * self._theta.block_size
        if self._theta.slice_count > 1:  # only the columns that a block's rows touch are sent
            self._theta_bytes *= -math.expm1(-profile.nnz / shape[0] / profile.column_count)
        self._logit_bytes = entry_bytes * self._logits.block_size
        self.message_bytes = (
            self._theta_bytes * self._splits_rows + self._logit_bytes * self._splits_columns
        )
        self.uses_row_space = (
            partitioner.is_auto_solver
            and partitioner.is_ridge
            and is_row_space_cheaper(layout, self._costs)
        )
        self.iteration_count = partitioner.fit_count * (
            self._estimate_iteration_count() if partitioner.is_auto_solver else _DEFAULT_ITERATIONS
        )
        self.seconds = {
            name: self.iteration_count * value for name, value in self._estimate_iteration().items()
        }
        self.seconds["moving X"] = self._moved_bytes / network.bandwidth
        if partitioner.is_auto_solver:
            setup = self._estimate_row_space() if self.uses_row_space else self._estimate_hessian()
            self.seconds |= {name: self.seconds[name] + value for name, value in setup.items()}
        self.total_seconds = sum(self.seconds.values())

    def _estimate_iteration_count(self) -> float:
        if self.uses_row_space:
            return _ROW_SPACE_ITERATIONS
        profile = self._profile
        costs = OperationCosts.from_layout(Layout.build_even(profile, (1, 1)), profile.output_count)
        is_tall = profile.row_count > profile.column_count
        if is_tall and configure_sampled(costs).passes <= INITIAL_PASS_BUDGET:
            return _HESSIAN_ITERATIONS * (_BLOCK_HESSIAN_FACTOR if self._splits_columns else 1)
        builds_late_hessian = (
            profile.storage.has_blas_gram and 2 * profile.column_count <= profile.row_count
        )
        return _DEFAULT_ITERATIONS * (
            _LATE_BLOCK_HESSIAN_FACTOR if builds_late_hessian and self._splits_columns else 1
        )

    @property
    def memory_fraction(self) -> float:
        """The maximum, over the processes, of required memory / usable memory."""
        theta, logits = self._theta, self._logits
        # Counts of float64 values.
        worker = _COEFFICIENT_COPIES * theta.worker_size + _LOGIT_COPIES * logits.worker_size
        worker += _MESSAGE_COPIES * (
            theta.block_size * self._splits_rows + logits.block_size * self._splits_columns
        )
        coordinator = _COEFFICIENT_COPIES * theta.coordinator_size
        coordinator += _LOGIT_COPIES * logits.coordinator_size
        coordinator += self._profile.column_count * self._profile.output_count  # the result
        fractions = (
            (8 * worker + self._block_bytes + self._moved_bytes) / self._network.worker_memory,
            8 * coordinator / self._network.coordinator_memory,
        )
        return max(fractions) / _USABLE_MEMORY_FRACTION

    def _estimate_iteration(self) -> dict[str, float]:
        theta, logits, network = self._theta, self._logits, self._network
        vector_seconds = (
            theta.worker_size * _COEFFICIENT_SECONDS + logits.worker_size * _LOGIT_SECONDS
        )
        pass_cost = self._costs.product_cost * (_UNFUSED_PASS_FACTOR if self._splits_columns else 1)
        exchange_seconds = theta.estimate_exchange_seconds(network, self._theta_bytes)
        exchange_seconds += logits.estimate_exchange_seconds(network, self._logit_bytes)
        round_count = _LOCAL_LOGITS_ROUND_COUNT if logits.is_local else _ROUND_COUNT
        return {
            "compute": self._to_seconds(pass_cost) + vector_seconds / network.threads_per_worker,
            "coordinator": theta.coordinator_size * _COEFFICIENT_SECONDS
            + logits.coordinator_size * _LOGIT_SECONDS,
            "messages": 2 * exchange_seconds,  # in each direction
            "latency": round_count * _LATENCIES_PER_ROUND * network.latency,
        }

    def _estimate_row_space(self) -> dict[str, float]:
        """Estimate summing XXᵀ over the column blocks and factoring it on the coordinator."""
        return {
            "compute": self._to_seconds(self._costs.row_gram_cost),
            "coordinator": self._costs.get_cholesky_cost(self._costs.row_count) * _UNIT_SECONDS / 2,
            "messages": self._estimate_matrix_sum(self._costs.row_count**2, self.shape[1]),
        }

    def _estimate_hessian(self) -> dict[str, float]:
        """Estimate summing each column block's Hessian over the rows and factoring it."""
        costs, config = self._costs, configure_sampled(self._costs)
        # The schedule builds a Hessian only after as many iterations as it costs passes, so the fit
        # ends before it builds an expensive one.
        max_passes = _DEFAULT_ITERATIONS if costs.storage.has_blas_gram else INITIAL_PASS_BUDGET
        if config.passes > max_passes:
            return {}
        cholesky_cost = costs.output_count * costs.get_cholesky_cost(costs.block_width)
        gram_cost = config.passes * costs.pass_cost - self.shape[1] * cholesky_cost
        cholesky_seconds = cholesky_cost * _UNIT_SECONDS
        return {
            "compute": self._to_seconds(gram_cost) + cholesky_seconds * self._splits_columns,
            "coordinator": 0 if self._splits_columns else cholesky_seconds,
            "messages": self._splits_rows * self._estimate_matrix_sum(config.size, self.shape[0]),
        }

    def _estimate_matrix_sum(self, size: float, group_size: int) -> float:
        """Estimate summing a float32 triangle in fragments, and sending those to one process."""
        network, byte_count = self._network, 4 * size / 2
        fragment_seconds = network.estimate_collective_seconds(byte_count, group_size, group_size)
        return min(
            fragment_seconds + network.estimate_direct_seconds(byte_count, 1),
            network.estimate_direct_seconds(byte_count, group_size),
        )

    def _to_seconds(self, cost: float) -> float:
        """Return the duration of work that all threads of all workers share."""
        return (
            cost * _UNIT_SECONDS / self.shape[0] / self.shape[1] / self._network.threads_per_worker
        )


def _format_shape(shape: Shape) -> str:
    name = "row" if shape[1] == 1 else "column" if shape[0] == 1 else "a grid"
    return "{} ({} × {})".format(name, *shape)


def _explain_ranking(best: LayoutEstimate, second: LayoutEstimate) -> str:
    second_name = _format_shape(second.shape)
    if second.memory_fraction > 1 >= best.memory_fraction:
        return f"{second_name} would not fit in memory"
    message_sizes = (format_bytes(int(estimate.message_bytes)) for estimate in (best, second))
    cause = {
        "compute": "the workers have less to compute",
        "coordinator": "the coordinator has less to compute",
        "messages": "a step sends a worker {}, not {}".format(*message_sizes),
        "latency": "a step takes fewer rounds",
        "moving X": "X is already partitioned that way",
    }[max(best.seconds, key=lambda name: second.seconds[name] - best.seconds[name])]
    if best.iteration_count < second.iteration_count:
        cause = (
            "whole columns allow a start from XXᵀ"
            if best.uses_row_space
            else "whole rows allow a Hessian, and so fewer steps"
        )
    speedup = second.total_seconds / best.total_seconds
    return f"an estimated {speedup:.1f}× the speed of {second_name}, as {cause}"
