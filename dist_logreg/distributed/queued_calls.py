"""Lazy values, the queued calls that compute them, and each call's instructions for the shards."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dist_logreg.distributed.collectives import Combiner
from dist_logreg.distributed.layout import Layout
from dist_logreg.distributed.shard import (
    AllGather,
    Call,
    Instruction,
    PartitionAxis,
    ReduceScatter,
    Release,
    Return,
    ValueReference,
)
from dist_logreg.distributed.slicing import Position

if TYPE_CHECKING:  # it imports this module
    from dist_logreg.distributed.coordinator import Coordinator


class DistributedValue:
    """A lazy handle on a partitioned value. Dropping it frees the value, as with a Dask future.

    The value may be on the coordinator (`partitions` is set), on the shards under `key`
    (`on_shards` is true), on both, or not yet computed. `layout` is that of the matrix to which
    the value belongs: X, or a copy of some of its rows or columns.
    """

    __slots__ = ("axis", "coordinator", "is_local", "key", "layout", "on_shards", "partitions")

    def __init__(
        self, coordinator: "Coordinator", key: int, axis: PartitionAxis, layout: Layout
    ) -> None:
        self.coordinator, self.key, self.axis, self.layout = coordinator, key, axis, layout
        self.is_local, self.on_shards = axis in layout.local_axes, False
        self.partitions: list[Any] | None = None

    def get(self) -> Any:
        """Return this REDUCED value, after running as many rounds as it needs."""
        assert self.axis is PartitionAxis.REDUCED
        return (self.partitions or self.coordinator.resolve_partitions(self))[0]

    def __del__(self) -> None:
        if self.on_shards:
            self.coordinator.released_keys.append(self.key)


class Compression(NamedTuple):
    """What the collectives of one call may leave out, beyond zeros."""

    may_round: bool = False  # to float32
    # For each slice of θ, a mask from each shard of the rows that it reads. Others may arrive as 0.
    required_columns: DistributedValue | None = None


LOSSLESS = Compression()


@dataclass(slots=True)  # a frozen one takes five times as long to construct
class QueuedCall:
    """A call of `Coordinator.apply` that has not run yet. It keeps its `inputs` alive."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    inputs: list[DistributedValue]  # those of `arguments` that are not constants
    joined_inputs: Sequence[DistributedValue]  # those of `inputs` that are all-gathered first
    outputs: list[DistributedValue]
    domain: PartitionAxis  # `function` runs once for each partition along this axis of `layout`
    layout: Layout
    combiner: Combiner | None
    compression: Compression
    is_local: bool = field(init=False)  # whether it runs on the coordinator

    def __post_init__(self) -> None:
        self.is_local = self.domain in self.layout.local_axes

    def is_ready_for_shards(self) -> bool:
        """Whether it runs on the shards, and each input is there or on the coordinator."""
        if self.is_local:
            return False
        for value in self.inputs:  # noqa: SIM110  (`all` would take several times as long)
            if not (value.on_shards or value.partitions):
                return False
        return True

    def try_run_locally(self) -> bool:
        """Run the call on the coordinator if that has all the inputs. Return whether it has."""
        arguments = []
        for argument in self.arguments:
            if not isinstance(argument, DistributedValue):
                arguments.append(argument)
            elif argument.partitions:
                arguments.append(argument.partitions[0])
            else:
                return False
        results = self.function(*arguments)
        if len(self.outputs) == 1:
            self.outputs[0].partitions = [results]
        else:
            for output, result in zip(self.outputs, results, strict=True):
                output.partitions = [result]
        return True

    def build_instructions(self, positions: list[Position]) -> list[Instruction]:
        """Return the call and its collectives, with keys in place of handles."""
        # A joined copy is stored under the negative key, and only until the call has run.
        may_round, required_columns = self.compression
        required_key = required_columns.key if required_columns else None
        gathers = {
            value.key: AllGather(value.key, -value.key, slicing, may_round, required_key)
            for value in (self.joined_inputs if len(positions) > 1 else ())
            if (slicing := value.layout.get_slicing(value.axis)) and slicing.group_size > 1
        }
        arguments = [
            ValueReference(-argument.key if argument.key in gathers else argument.key)
            if isinstance(argument, DistributedValue)
            else argument
            for argument in self.arguments
        ]
        owners = self.layout.get_slicing(self.domain)
        instructions: list[Instruction] = [
            *gathers.values(),
            Call(self.function, arguments, [output.key for output in self.outputs], owners),
        ]
        if gathers:
            instructions.append(Release([-key for key in gathers]))
        for output in self.outputs:
            is_vector = output.axis is not PartitionAxis.REDUCED
            combiner = np.add if is_vector and self.combiner is operator.add else self.combiner
            if output.is_local:
                senders = owners.list_owners() if owners else positions
                instructions.append(Return(output.key, senders, combiner))
            elif output.axis is not self.domain:
                slicing = self.layout.get_slicing(output.axis)
                assert slicing
                instructions.append(ReduceScatter(output.key, slicing, combiner, may_round))
        return instructions


def insert_releases(instructions: list[Instruction], keys: list[int]) -> list[Instruction]:
    """Release each of `keys` after its last use, so that temporaries do not accumulate."""
    pending_keys, reversed_instructions = set(keys), list[Instruction]()
    for instruction in reversed(instructions):
        if last_uses := pending_keys and pending_keys.intersection(_list_used_keys(instruction)):
            pending_keys -= last_uses
            reversed_instructions.append(Release(list(map(int, last_uses))))
        reversed_instructions.append(instruction)
    return [Release(list(pending_keys)), *reversed(reversed_instructions)]


def _list_used_keys(instruction: Instruction) -> list[Any]:
    if isinstance(instruction, Call):
        references = [key for key in instruction.arguments if isinstance(key, ValueReference)]
        return references + instruction.output_keys
    if isinstance(instruction, AllGather):
        return [instruction.key, instruction.required_rows_key]
    return [] if isinstance(instruction, Release) else [instruction.key]
