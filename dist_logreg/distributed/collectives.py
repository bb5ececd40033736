"""All-gather and reduce-scatter among the shards of a group, independent of the transport.

A collective is a generator. It yields an `Exchange` when it must communicate, and the transport
resumes it with the messages that arrived. If every shard owns a slice, each sends and receives
less than one whole vector, however large its group is. Sums are taken in the order of the ranks,
so they are reproducible.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from dist_logreg.distributed.packing import PackedSlice, pack_slice
from dist_logreg.distributed.slicing import (
    Position,
    Slicing,
    build_ranges,
    join_slices,
    split_slices,
)

# An associative operation, like an MPI_Op. A ufunc promises arrays of one shape from all shards.
Combiner = Callable[[Any, Any], Any]

# From this many entries and shards, an array for one recipient is first summed in fragments. The
# recipient then receives it once, and not once from each shard.
MIN_FRAGMENTED_SIZE, _MIN_FRAGMENTED_SHARDS = 1 << 16, 3
# A slice of this many rows takes about as long to transfer as a message takes to handle.
MIN_DIRECT_LENGTH = 1 << 15


class Exchange(NamedTuple):
    """One shard's part in one step of a collective."""

    messages: dict[Position, Any]  # by recipient
    sources: list[Position]  # the shards from which a message is expected
    is_intermediate: bool = False  # if so, the shard only sums or joins before its next step


type Collective[Result] = Generator[Exchange, dict[Position, Any], Result]


@dataclass(frozen=True)
class Fragment:
    """Consecutive entries of a flattened array of `shape`."""

    shape: tuple[int, ...]
    entries: np.ndarray


class _Stage(NamedTuple):
    """Shards that exchange directly with each other. The first ones each own a slice."""

    shards: list[Position]
    lengths: Sequence[int]  # of the slices


def all_gather(
    value: Any,
    position: Position,
    slicing: Slicing,
    may_round: bool = False,
    required_rows: list[np.ndarray] | None = None,
) -> Collective[Any]:
    """Join the `value` of each shard that owns a slice, on all of them (MPI_Allgather).

    `required_rows` has for each shard a mask of the rows of `value` that it will read.
    """
    stages = _plan_stages(position, slicing)
    for stage in reversed(stages):
        shards, lengths = stage
        rank = shards.index(position)
        messages = dict.fromkeys(shards, value) if rank < len(lengths) else {}
        if messages and _is_float_vector(value):
            length = lengths[rank] if slicing.is_along_columns else len(value)
            pack = partial(pack_slice, value[:length], value[length:], may_round)
            masks = required_rows if len(stages) == 1 else None
            packed = map(pack, masks) if masks else [pack()] * len(shards)
            messages = dict(zip(shards, packed, strict=True))
        sources = shards[: len(lengths)]
        slices = yield from _exchange_messages(position, messages, sources, stage is not stages[0])
        value = _join_packed(slices) if isinstance(slices[0], PackedSlice) else join_slices(slices)
    return value


def reduce_scatter(
    value: Any,
    position: Position,
    slicing: Slicing,
    combiner: Combiner | None,
    may_round: bool = False,
) -> Collective[Any]:
    """Return this shard's slice of the group's combined `value` (MPI_Reduce_scatter), or None.

    Without a `combiner`, the result lists that slice of each shard's `value` (MPI_Alltoall).
    """
    group, lengths = slicing.list_group(position), slicing.get_lengths(position)
    if len(lengths) > 1 and combiner is np.add and _is_float_vector(value):
        stages = _plan_stages(position, slicing)
        for stage in stages:
            rows, intercept = value[: sum(stage.lengths)], value[sum(stage.lengths) :]
            parts = split_slices(rows, stage.lengths)
            packed = [pack_slice(part, intercept, may_round) for part in parts]
            del value, rows, intercept, parts  # frees the full vector while the shard waits
            is_intermediate = stage is not stages[-1]
            terms = yield from _reduce_slices(packed, position, stage.shards, None, is_intermediate)
            value = _sum_packed(terms) if terms else None
        return value
    slices = split_slices(value, lengths)
    if len(slices) > 1 or not should_fragment(slices[0], len(group), combiner):
        return (yield from _reduce_slices(slices, position, group, combiner))
    fragment = yield from reduce_fragments(slices[0], position, group, combiner)
    sources = group if position == group[0] else []
    fragments = yield from _exchange_messages(position, {group[0]: fragment}, sources)
    return join_fragments(fragments) if fragments else None


def _plan_stages(position: Position, slicing: Slicing) -> list[_Stage]:
    """Return the stages of a reduce-scatter, which an all-gather runs in reverse.

    Long slices take one stage. For short ones the number of messages matters most, so each stage
    divides the group by one prime factor (recursive halving), which sends the same bytes.
    """
    group, lengths = slicing.list_group(position), slicing.get_lengths(position)
    if len(lengths) < len(group) or max(lengths) >= MIN_DIRECT_LENGTH or len(group) == 1:
        return [_Stage(group, lengths)]
    stages, rank = [], group.index(position)
    while len(group) > 1:
        factor = next(size for size in count(2) if len(group) % size == 0)
        step = len(group) // factor
        starts = range(0, len(group), step)
        stage_lengths = [sum(lengths[start : start + step]) for start in starts]
        stages.append(_Stage(group[rank % step :: step], stage_lengths))
        part = slice(rank - rank % step, rank - rank % step + step)
        group, lengths, rank = group[part], lengths[part], rank % step
    return stages


def should_fragment(value: Any, shard_count: int, combiner: Combiner | None) -> bool:
    return (
        isinstance(combiner, np.ufunc)
        and shard_count >= _MIN_FRAGMENTED_SHARDS
        and np.size(value) >= MIN_FRAGMENTED_SIZE
    )


def reduce_fragments(
    array: np.ndarray, position: Position, group: list[Position], combiner: Combiner | None
) -> Collective[Fragment]:
    """Return this shard's fragment of the group's combined `array`."""
    slices = np.array_split(array.reshape(-1), len(group))
    return Fragment(array.shape, (yield from _reduce_slices(slices, position, group, combiner)))


def join_fragments(fragments: Sequence[Fragment]) -> np.ndarray:
    return np.concatenate([fragment.entries for fragment in fragments]).reshape(fragments[0].shape)


def combine_values(values: list[Any], combiner: Combiner | None) -> Any:
    """Reduce `values` in order, without modifying them. Without a `combiner`, return them all."""
    if not combiner:
        return values
    if len(values) < 3 or not (isinstance(combiner, np.ufunc) and np.ndim(values[0])):
        return reduce(combiner, values)
    accumulator = combiner(values[0], values[1])
    for value in values[2:]:
        combiner(accumulator, value, out=accumulator)
    return accumulator


def _is_float_vector(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.float64


def _join_packed(slices: list[PackedSlice]) -> np.ndarray:
    """Concatenate the rows of `slices`, and sum their rows for the intercept."""
    spans, first = build_ranges([packed.shape[0] for packed in slices]), slices[0]
    row_count = spans[-1].stop
    joined = np.zeros((row_count + len(first.intercept), *first.shape[1:]))
    for span, packed in zip(spans, slices, strict=True):
        packed.accumulate_slice(joined[span.start : span.stop], joined[row_count:])
    return joined


def _sum_packed(terms: list[PackedSlice]) -> np.ndarray:
    row_count, *row_shape = terms[0].shape
    accumulator = np.zeros((row_count + len(terms[0].intercept), *row_shape))
    for packed in terms:
        packed.accumulate_slice(accumulator[:row_count], accumulator[row_count:])
    return accumulator


def _reduce_slices(
    slices: list[Any],
    position: Position,
    group: list[Position],
    combiner: Combiner | None,
    is_intermediate: bool = False,
) -> Collective[Any]:
    messages = dict(zip(group, slices, strict=False))
    sources = group if position in messages else []
    terms = yield from _exchange_messages(position, messages, sources, is_intermediate)
    return combine_values(terms, combiner) if terms else None


def _exchange_messages(
    position: Position,
    messages: dict[Position, Any],
    sources: list[Position],
    is_intermediate: bool = False,
) -> Collective[list[Any]]:
    """Return the message from each of `sources`. A shard's message to itself is not sent."""
    exchange = Exchange(
        {recipient: message for recipient, message in messages.items() if recipient != position},
        [source for source in sources if source != position],
        is_intermediate,
    )
    received = (yield exchange) if exchange.messages or exchange.sources else {}
    return [messages[source] if source == position else received[source] for source in sources]
