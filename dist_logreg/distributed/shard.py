"""The worker's side of a round: a shard, and the instructions that it runs.

A shard corresponds to an MPI rank at position (row, column) of the R × C grid. It is a key-value
store that starts with one block of X and its labels. In each round it receives a `ShardRequest`,
runs the request's instructions on the stored values, and returns a `Reply`. Every shard receives
the same instructions (SPMD), so all the shards of a group reach each collective.
"""

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from dist_logreg.distributed import collectives
from dist_logreg.distributed.collectives import Collective, Combiner
from dist_logreg.distributed.slicing import Position, Slices, Slicing
from dist_logreg.distributed.traffic import count_payload_bytes


class PartitionAxis(Enum):
    """How a value is partitioned over the grid."""

    FEATURES = "sliced like the columns of X"  # θ, the gradient
    SAMPLES = "sliced like the rows of X"  # labels, logits
    BLOCKS = "one partition per shard"  # X
    REDUCED = "one partition, on the coordinator"  # the loss, a dot product

    __hash__ = object.__hash__  # that of `Enum` runs in Python, several times for each call


class ValueReference(int):
    """An argument of a `Call`, which the shard replaces with the value stored under this key."""

    __slots__ = ()


class Call(NamedTuple):
    """Store the results of `function`. It runs on the owners of `slicing`, or on every shard."""

    function: Callable[..., Any]
    arguments: list[Any]  # constants and `ValueReference`s
    output_keys: list[int]
    slicing: Slicing | None


class AllGather(NamedTuple):
    """Store the joined slices of `key` under `output_key`, on every shard."""

    key: int
    output_key: int
    slicing: Slicing
    may_round: bool
    required_rows_key: int | None  # see `collectives.all_gather`


class ReduceScatter(NamedTuple):
    """Replace each shard's term under `key` with its slice of the group's combined terms."""

    key: int
    slicing: Slicing
    combiner: Combiner | None
    may_round: bool


class Return(NamedTuple):
    """Move the value under `key` to the reply, on those of the `senders` that computed it."""

    key: int
    senders: list[Position]  # in the order in which the coordinator combines their values
    combiner: Combiner | None  # None gathers the values into a list


class Release(NamedTuple):
    keys: list[int]


Instruction = Call | AllGather | ReduceScatter | Return | Release
Reply = dict[int, Any]  # by key


class ShardRequest(NamedTuple):
    """The message to one shard in one round."""

    sequence_number: int  # the number of earlier rounds
    values: dict[int, Any]  # to store before the instructions run: this shard's partitions, by key
    instructions: list[Instruction]
    grid_shape: tuple[int, int] = (1, 1)

    def count_constant_bytes(self) -> int:
        constants = [
            argument
            for instruction in self.instructions
            if isinstance(instruction, Call)
            for argument in instruction.arguments
            if not isinstance(argument, ValueReference)
        ]
        return count_payload_bytes(constants)


class StaleShardError(RuntimeError):
    """Dask recomputed or moved a shard, which therefore lacks the state of earlier rounds."""


BLOCK_KEY, SAMPLE_ARRAYS_KEY = 0, 1  # of the values that a shard starts with


class Shard:
    """One block of X, with the slices of the fit's other values that this shard owns."""

    def __init__(self, position: Position, block: Any, sample_arrays: Any, nbytes: int = 0) -> None:
        self.position = position
        self.nbytes = nbytes
        self.inputs: Any = None  # the `ShardInputs` from which a later attempt builds its shards
        self._values: dict[int, Any] = {BLOCK_KEY: block, SAMPLE_ARRAYS_KEY: sample_arrays}
        self._request_count = 0

    def __sizeof__(self) -> int:
        """Dask's memory accounting calls this, to decide when to spill."""
        return int(self.nbytes)

    def get_value(self, key: int) -> Any:
        """Return the value under `key`, or None. Call it only between requests."""
        return self._values.get(key)

    def run_request(self, request: ShardRequest) -> Collective[Reply]:
        """Run `request`, and yield to the transport at each step of a collective."""
        if request.sequence_number != self._request_count:
            raise StaleShardError(
                f"shard {self.position} expected request {self._request_count}, "
                f"but received request {request.sequence_number}"
            )
        # Until the request has ended, the state is valid for none, even in a copy that Dask makes.
        self._request_count, values, position = -1, self._values, self.position
        values.update(
            zip(request.values, map(ensure_aligned, request.values.values()), strict=True)
        )
        reply: Reply = {}
        for instruction in request.instructions:  # `match` would take several times as long
            if isinstance(instruction, Call):
                if not instruction.slicing or instruction.slicing.is_owner(position):
                    self._run_call(instruction)
            elif isinstance(instruction, Release):
                for key in instruction.keys:
                    values.pop(key, None)
            elif isinstance(instruction, Return):
                if position in instruction.senders:
                    reply[instruction.key] = yield from self._prepare_reply(instruction)
            elif isinstance(instruction, AllGather):
                key, output_key, slicing, may_round, required_rows_key = instruction
                required_rows = values.get(required_rows_key) if required_rows_key else None
                values[output_key] = yield from collectives.all_gather(
                    values.get(key), position, slicing, may_round, required_rows
                )
            else:
                key, slicing, combiner, may_round = instruction
                values[key] = yield from collectives.reduce_scatter(
                    values.pop(key), position, slicing, combiner, may_round
                )
        self._request_count = request.sequence_number + 1
        return reply

    def _run_call(self, call: Call) -> None:
        values = self._values
        arguments = [
            values[argument] if isinstance(argument, ValueReference) else argument
            for argument in call.arguments
        ]
        results = call.function(*arguments)
        if len(call.output_keys) == 1:
            values[call.output_keys[0]] = results
        else:
            values.update(zip(call.output_keys, results, strict=True))

    def _prepare_reply(self, instruction: Return) -> Collective[Any]:
        key, senders, combiner = instruction
        value = self._values.pop(key)
        value = value.items[0] if isinstance(value, Slices) else value
        if combiner and collectives.should_fragment(value, len(senders), combiner):
            return (
                yield from collectives.reduce_fragments(value, self.position, senders, combiner)
            )
        return value


def ensure_aligned(value: Any) -> Any:
    """Copy `value` if it is an unaligned or read-only array, as arrays that Dask delivers can be.

    Otherwise each use would cost NumPy a copy, or numba a compilation for another signature.
    """
    if isinstance(value, np.ndarray) and not (value.flags.aligned and value.flags.writeable):
        return value.copy()
    return value
