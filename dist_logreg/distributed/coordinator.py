"""The coordinator, which runs a solver's calls on the grid of shards in as few rounds as possible.

The coordinator lives in the caller's process, and corresponds to the root rank in MPI.
`Coordinator.apply` is lazy, like `dask.delayed`: it queues a call and returns a
`DistributedValue`. Nothing is sent until `DistributedValue.get` needs a result. Then all queued
calls whose inputs are available travel in one round, which is one request to each shard and one
reply from each.

All communication follows from the axes of a call's inputs and outputs:

- A call on slices along one axis runs on their owners, and its outputs stay there.
- A call on X runs on every shard. Its sliced inputs are all-gathered first, and its outputs along
  an axis are reduce-scattered afterwards. Both happen between the shards, within the round.
- An input that is on the coordinator is sent with the request, once.
- A REDUCED output is sent to the coordinator, which combines the shards' results.

A `Layout` may keep the short vectors of one axis on the coordinator, where a collective would only
add a hop. That axis is local: its values are treated as REDUCED, and its calls run here.
"""

import operator
import time
from collections.abc import Callable, Sequence
from itertools import count, product
from typing import Any

import numpy as np

from dist_logreg.distributed.collectives import Combiner, Fragment, combine_values, join_fragments
from dist_logreg.distributed.execution import ShardResponse, count_traffic
from dist_logreg.distributed.layout import Layout
from dist_logreg.distributed.local_shard import LocalShard
from dist_logreg.distributed.queued_calls import (
    LOSSLESS,
    Compression,
    DistributedValue,
    QueuedCall,
    insert_releases,
)
from dist_logreg.distributed.shard import (
    BLOCK_KEY,
    SAMPLE_ARRAYS_KEY,
    Instruction,
    PartitionAxis,
    Return,
    ShardRequest,
    ensure_aligned,
)
from dist_logreg.distributed.slicing import Position, Slicing
from dist_logreg.distributed.traffic import Traffic

# The transport, which a backend provides. Both lists have one item per shard, in row-major order.
RoundRunner = Callable[[list[ShardRequest]], list[ShardResponse]] | LocalShard

_BLOCKS, _REDUCED = PartitionAxis.BLOCKS, PartitionAxis.REDUCED  # slow to look up in each call


class Coordinator:
    """Queues calls on distributed values, and runs them in rounds through `round_runner`."""

    def __init__(self, layout: Layout, round_runner: RoundRunner) -> None:
        self.layout = layout
        self.traffic = Traffic()
        self.released_keys: list[int] = []  # sent to the shards with the next round
        self._round_runner = round_runner
        self._queue: list[QueuedCall] = []
        self._keys = count(max(BLOCK_KEY, SAMPLE_ARRAYS_KEY) + 1)
        self._positions = list(product(range(layout.shape[0]), range(layout.shape[1])))

    def get_inputs(self) -> tuple[DistributedValue, DistributedValue]:
        """Return the blocks of X, and the sample arrays (labels, weights, offsets).

        Call this only once: dropping either handle frees its data on the shards.
        """
        axis, layout = PartitionAxis.SAMPLES, self.layout
        block = DistributedValue(self, BLOCK_KEY, PartitionAxis.BLOCKS, layout)
        sample_arrays = DistributedValue(self, SAMPLE_ARRAYS_KEY, axis, layout)
        block.on_shards = sample_arrays.on_shards = True
        if not sample_arrays.is_local:
            return block, sample_arrays
        sample_arrays.axis = PartitionAxis.BLOCKS  # only the first shard has them
        return block, self.apply(get_identity, sample_arrays, into=axis, combine=_pick_first)

    def close(self) -> None:
        """Free the shards now. Queued calls form cycles, which would wait for the collector."""
        self._queue.clear()
        del self._round_runner

    def scatter(
        self, axis: PartitionAxis, partitions: Sequence[Any], layout: Layout | None = None
    ) -> DistributedValue:
        """Wrap `partitions`, one for each slice. They are sent with the first round to use them."""
        value = DistributedValue(self, next(self._keys), axis, layout or self.layout)
        value.partitions = list(partitions)
        return value

    def gather(self, value: DistributedValue) -> list[Any]:
        """Return all partitions of `value` (MPI_Gather), running rounds as needed."""
        if value.is_local:
            return [self.resolve_partitions(value)[0]]
        return self.apply(get_identity, value, into=PartitionAxis.REDUCED, combine=None).get()

    def apply(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        into: PartitionAxis | tuple[PartitionAxis, ...] | None = None,
        combine: Combiner | None = operator.add,
        layout: Layout | None = None,
        compression: Compression = LOSSLESS,
        joined: Sequence[DistributedValue] = (),
    ) -> Any:
        """Queue a call of `function` on each partition of its `DistributedValue` arguments.

        If those arguments share an axis, the call runs on each slice; if their axes differ, it
        runs on every shard, with the joined slices that match its block. REDUCED arguments and
        constants are broadcast.

        The result has the axis of the call, unless `into` names another. Then `combine` reduces
        the shards' results: Xθ is summed into SAMPLES, Xᵀr into FEATURES, and a loss into REDUCED.
        With None they are gathered into a list. With a tuple as `into`, `function` returns one
        result per axis, and this method returns one `DistributedValue` per axis.

        The results have the layout of the first argument along the call's axis, or `layout`.
        The arguments in `joined` are all-gathered even if the call runs on each slice.
        """
        inputs, domain, input_layout = _inspect_arguments(arguments)
        layout = layout or input_layout or self.layout
        joined = inputs if domain is _BLOCKS else joined
        if isinstance(into, tuple):
            outputs = [DistributedValue(self, next(self._keys), axis, layout) for axis in into]
        else:
            outputs = [DistributedValue(self, next(self._keys), into or domain, layout)]
        if compression.required_columns:
            inputs = [*inputs, compression.required_columns]
        self._queue.append(
            QueuedCall(
                function, arguments, inputs, joined, outputs, domain, layout, combine, compression
            )
        )
        return outputs if isinstance(into, tuple) else outputs[0]

    def reduce_sum(self, function: Callable[..., Any], *arguments: Any) -> DistributedValue:
        """Queue the sum of `function` over the partitions (MPI_Reduce with MPI_SUM)."""
        return self.apply(function, *arguments, into=_REDUCED)

    def redistribute_value(self, value: DistributedValue, layout: Layout) -> DistributedValue:
        """Return `value` in the slices of `layout`, whose blocks must be those of its own."""
        slicing = layout.get_slicing(value.axis)
        if not slicing or slicing == value.layout.get_slicing(value.axis):
            return value
        ranges = self.scatter(value.axis, _list_slice_ranges(slicing), layout)
        return self.apply(_take_slice, ranges, value, joined=[value])

    def convert_to_block_indices(self, indices: DistributedValue) -> DistributedValue:
        """Convert indices within each slice to indices within its block of X."""
        if not (slicing := indices.layout.get_slicing(indices.axis)) or slicing.group_size == 1:
            return indices
        starts = [span.start for span in slicing.list_ranges()]
        return self.apply(np.add, indices, self.scatter(indices.axis, starts, indices.layout))

    def resolve_partitions(self, value: DistributedValue) -> list[Any]:
        """Alternate between local calls and rounds until `value` is on the coordinator."""
        while value.partitions is None:
            self._run_local_calls()
            if value.partitions is None:
                self._run_round()
        return value.partitions

    def _run_local_calls(self) -> None:
        """Run, in order, the queued calls on local axes whose inputs are on the coordinator."""
        stack, self._queue = self._queue[::-1], []
        while stack:  # popping a call frees each temporary as soon as its last use has run
            call = stack.pop()
            if not (call.is_local and call.try_run_locally()):
                self._queue.append(call)

    def _run_round(self) -> None:
        """Send the calls that are ready to the shards, and store the reduced results."""
        if isinstance(self._round_runner, LocalShard):
            traffic = self._round_runner.run_round(self._queue, self.released_keys)
            self.traffic = self.traffic.add_counts(traffic)
            return
        instructions, values, outputs = self._take_ready_calls()
        assert instructions, "no queued call computes the requested value"
        # The dequeued calls are gone by now, so the keys include this round's temporaries.
        released_keys, self.released_keys = self.released_keys, []
        instructions = insert_releases(instructions, released_keys)
        requests = [
            ShardRequest(self.traffic.rounds, values[position], instructions, self.layout.shape)
            for position in self._positions
        ]
        start_time = time.perf_counter()
        responses = self._round_runner(requests)
        seconds = time.perf_counter() - start_time
        self.traffic = self.traffic.add_counts(count_traffic(requests, responses, seconds))
        replies = dict(zip(self._positions, responses, strict=True))
        for instruction in instructions:
            if isinstance(instruction, Return):
                key, senders, combiner = instruction
                results = [replies[sender].reply.pop(key) for sender in senders]
                outputs[key].partitions = [_combine_results(results, combiner)]

    def _take_ready_calls(
        self,
    ) -> tuple[list[Instruction], dict[Position, dict[int, Any]], dict[int, DistributedValue]]:
        """Dequeue the calls that the shards can run now.

        A call is ready if each input is on the coordinator, on the shards, or left on the shards
        by an earlier call of the same round. Return the instructions, the values to send to each
        shard, and by key the outputs that will come back.
        """
        instructions, waiting_calls, outputs = [], [], dict[int, DistributedValue]()
        values: dict[Position, dict[int, Any]] = {position: {} for position in self._positions}
        for call in self._queue:
            if not call.is_ready_for_shards():
                waiting_calls.append(call)
                continue
            instructions += call.build_instructions(self._positions)
            for value in call.inputs:
                if not value.on_shards:
                    value.on_shards = True
                    for position, partition in self._assign_partitions(value):
                        values[position][value.key] = partition
            for output in call.outputs:
                if output.is_local:
                    outputs[output.key] = output
                else:
                    output.on_shards = True
        self._queue = waiting_calls
        return instructions, values, outputs

    def _assign_partitions(self, value: DistributedValue) -> list[tuple[Position, Any]]:
        """Pair each slice with its owner, or a local value with every shard."""
        assert value.partitions
        if slicing := value.layout.get_slicing(value.axis):
            return list(zip(slicing.list_owners(), value.partitions, strict=True))
        return [(position, value.partitions[0]) for position in self._positions]


def _inspect_arguments(
    arguments: tuple[Any, ...],
) -> tuple[list[DistributedValue], PartitionAxis, Layout | None]:
    """Return the distributed `arguments`, their domain, and the layout of the first one along it.

    The domain is the axis that all partitioned arguments share, or BLOCKS if their axes differ.
    """
    inputs, domain = [], _REDUCED
    for value in arguments:
        if isinstance(value, DistributedValue):
            inputs.append(value)
            if value.axis is not domain and value.axis is not _REDUCED:
                domain = value.axis if domain is _REDUCED else _BLOCKS
    for value in inputs:
        if value.axis is domain:
            return inputs, domain, value.layout
    return inputs, domain, None


def _combine_results(results: list[Any], combiner: Combiner | None) -> Any:
    if not combiner:
        return list(map(ensure_aligned, results))
    if isinstance(results[0], Fragment):
        return join_fragments(results)
    return ensure_aligned(combine_values(results, combiner))


def _list_slice_ranges(slicing: Slicing) -> list[tuple[range, tuple[int, ...]]]:
    """Return each slice's indices within its group, with the lengths of that group's slices."""
    groups = (lengths for lengths in slicing.lengths for _ in lengths)
    return list(zip(slicing.list_ranges(), groups, strict=True))


def _take_slice(bounds: tuple[range, tuple[int, ...]], joined: Any) -> Any:
    """Return one slice of a `joined` value, with an equal part of any intercept."""
    span, lengths = bounds
    if len(lengths) == 1:
        return joined
    return np.concatenate([joined[span.start : span.stop], joined[sum(lengths) :] / len(lengths)])


def get_identity(value: Any) -> Any:
    return value


def _pick_first(first: Any, second: Any) -> Any:
    return first
