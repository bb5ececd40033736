"""The layout of X on the R × C grid: which rows, columns and slices each shard holds."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from dist_logreg._utils.thread_pool import split_evenly
from dist_logreg.distributed.network import Network
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.distributed.slicing import Position, Slicing, build_ranges
from dist_logreg.linalg.block import Storage
from dist_logreg.linalg.dense import DENSE

Shape = tuple[int, int]

# From this many entries, passing a vector through the coordinator costs more than the extra
# messages of a collective. It is a size and not a measured time, so that a fit is reproducible.
MIN_LONG_SIZE = 1 << 17
MAX_FACTOR_SIZE = 1 << 28  # entries in the preconditioner of one slice of θ: 2 GB


@dataclass(frozen=True)
class DataProfile:
    """The properties of X that the cost model needs, before X is scattered."""

    row_count: int
    column_count: int
    nnz: int
    storage: Storage
    output_count: int = 1  # K, estimated from the classes in a sample of the labels
    chunks: Shape | None = None  # the number of chunks along each axis, if the workers hold X
    # The fraction of X that stays on its worker if whole chunk rows, or whole chunk columns, go to
    # the worker that holds most of each.
    resident_fractions: tuple[float, float] = (1.0, 1.0)
    itemsize: float = 8  # the mean over the stored entries

    @property
    def nbytes(self) -> float:
        return self.nnz * (self.itemsize + self.storage.index_bytes)

    def clip_shape(self, shape: Shape) -> Shape:
        return min(shape[0], self.row_count), min(shape[1], self.column_count)

    def estimate_moved_fraction(self, shape: Shape) -> float:
        """Estimate the fraction of X that moves between workers to form a grid of `shape`.

        It is 0 for X in the caller's memory, which costs the same to send for every `shape`.
        """
        if self.chunks is None or self.chunks == shape:
            return 0.0
        for axis in 0, 1:
            if shape[1 - axis] == 1 and self.chunks[axis] >= shape[axis]:
                return 1 - self.resident_fractions[axis]
        return 1 - 1 / (shape[0] * shape[1])


# Returns a grid shape, and the reason for choosing it.
LayoutChooser = Callable[[DataProfile, Network | None], tuple[Shape, str]]
Partition = str | Shape | LayoutChooser  # the string is "row" or "column"


def get_grid_shape(partition: Partition, worker_count: int) -> Shape:
    """Return the shape that `partition` requests. A `LayoutChooser` counts as by row."""
    if isinstance(partition, tuple):
        return partition
    return (1, worker_count) if partition == "column" else (worker_count, 1)


@dataclass(frozen=True)
class Layout:
    """The blocks of X, and the slices of the vectors along its rows and its columns.

    The slices of one block are consecutive. A slice may have several ranges of indices, so that
    chunks can stay on the workers that hold them.
    """

    row_ranges: list[list[range]]  # by slice
    column_ranges: list[list[range]]
    nnz: int  # stored entries: all of a dense X, the non-zeros of a sparse one
    storage: Storage = DENSE
    reason: str | None = None  # why a `LayoutChooser` chose this shape
    is_on_disk: bool = False  # if so, no large part of X may be copied into memory
    # The number of slices in each grid row, and in each grid column. By default each has one.
    slice_counts: tuple[Sequence[int], Sequence[int]] | None = None
    has_long_vectors: bool = False  # if so, the coordinator holds no vector

    @staticmethod
    def build_even(profile: DataProfile, shape: Shape) -> "Layout":
        return Layout(
            build_even_ranges(profile.row_count, shape[0]),
            build_even_ranges(profile.column_count, shape[1]),
            profile.nnz,
            profile.storage,
        )

    @cached_property
    def block_ranges(self) -> tuple[list[list[range]], list[list[range]]]:
        """The ranges of X's rows in each grid row, and of X's columns in each grid column."""
        row_ranges, column_ranges = (
            [_merge_ranges(chain.from_iterable(slices)) for slices in self._group_slices(axis)]
            for axis in (0, 1)
        )
        return row_ranges, column_ranges

    @cached_property
    def shape(self) -> Shape:
        rows, columns = self.slice_counts or (self.row_ranges, self.column_ranges)
        return len(rows), len(columns)

    @cached_property
    def row_counts(self) -> list[int]:
        return list(map(_count_indices, self.row_ranges))

    @cached_property
    def column_counts(self) -> list[int]:
        return list(map(_count_indices, self.column_ranges))

    @cached_property
    def row_count(self) -> int:
        return sum(self.row_counts)

    @cached_property
    def column_count(self) -> int:
        return sum(self.column_counts)

    @property
    def has_full_rows(self) -> bool:
        return self.shape[1] == 1

    @property
    def has_full_columns(self) -> bool:
        return self.shape[0] == 1

    @property
    def has_whole_theta(self) -> bool:
        return len(self.column_ranges) == 1

    @property
    def has_sliced_theta_blocks(self) -> bool:
        """Whether θ has more slices than X has grid columns. No matrix then spans a block."""
        return len(self.column_ranges) > self.shape[1]

    @cached_property
    def local_axes(self) -> tuple[PartitionAxis, ...]:
        """The axes whose values live on the coordinator."""
        if self.has_long_vectors or min(self.shape) > 1:
            return (PartitionAxis.REDUCED,)
        short_axis = PartitionAxis.FEATURES if self.has_full_rows else PartitionAxis.SAMPLES
        return PartitionAxis.REDUCED, short_axis

    def is_local(self, axis: PartitionAxis) -> bool:
        return axis in self.local_axes

    def get_slicing(self, axis: PartitionAxis) -> Slicing | None:
        """Return how the shards divide the values along `axis`, or None if they do not."""
        return None if axis in self.local_axes else self._slicings.get(axis)

    def get_owned_rows(self, position: Position) -> list[range]:
        """Return the rows whose labels the shard at `position` holds, which may be none."""
        slices = self._group_slices(0)[position[0]]
        return slices[position[1]] if position[1] < len(slices) else []

    def slice_vectors(self, output_count: int, is_remote: bool) -> "Layout":
        """Move the vectors from the coordinator to the shards, if those of either axis are long."""
        is_row_length_long = self.row_count * output_count >= MIN_LONG_SIZE
        is_theta_long = self.column_count * output_count >= MIN_LONG_SIZE and (
            _exceeds_matrix_limit(self.column_count, output_count)
        )
        is_long = is_theta_long or (is_row_length_long and not self.has_full_rows)
        if not is_long or (self.shape == (1, 1) and not is_remote):
            return self
        row_slices = [self.shape[1]] * self.shape[0]
        layout = replace(self, has_long_vectors=True)._slice_blocks(0, row_slices)
        return layout.balance_columns(output_count)

    def balance_columns(self, output_count: int) -> "Layout":
        """Slice each block of θ evenly, unless it is short enough for a matrix preconditioner."""
        if not self.has_long_vectors:
            return self
        widths = map(_count_indices, self.block_ranges[1])
        return self._slice_blocks(
            1, [self.shape[0] if _exceeds_matrix_limit(w, output_count) else 1 for w in widths]
        )

    def merge_row_slices(self) -> "Layout":
        return self._slice_blocks(0, [1] * self.shape[0])

    def merge_column_slices(self) -> "Layout":
        return self._slice_blocks(1, [1] * self.shape[1])

    def with_column_counts(self, column_counts: Sequence[int], nnz: int) -> "Layout":
        """Return the layout of a submatrix with `column_counts` columns in the slices."""
        return replace(self, column_ranges=_build_ranges(column_counts), nnz=nnz)

    def with_row_counts(self, row_counts: Sequence[int]) -> "Layout":
        """Return the layout of a submatrix with `row_counts` rows in the slices."""
        return replace(
            self,
            row_ranges=_build_ranges(row_counts),
            nnz=self.nnz * sum(row_counts) // self.row_count,
        )

    @cached_property
    def _slicings(self) -> dict[PartitionAxis, Slicing]:
        return {
            name: Slicing(
                is_along_columns=bool(axis),
                group_size=self.shape[1 - axis],
                lengths=tuple(
                    tuple(map(_count_indices, slices)) for slices in self._group_slices(axis)
                ),
            )
            for axis, name in enumerate([PartitionAxis.SAMPLES, PartitionAxis.FEATURES])
        }

    def _group_slices(self, axis: int) -> list[list[list[range]]]:
        """Return the slices of each grid row (`axis=0`) or of each grid column (`axis=1`)."""
        slices = self.column_ranges if axis else self.row_ranges
        if not self.slice_counts:
            return [[ranges] for ranges in slices]
        return [slices[span.start : span.stop] for span in build_ranges(self.slice_counts[axis])]

    def _slice_blocks(self, axis: int, max_counts: list[int]) -> "Layout":
        """Divide each block along `axis` into even, non-empty slices."""
        groups = [self._group_slices(0), self._group_slices(1)]
        groups[axis] = []
        for ranges, max_count in zip(self.block_ranges[axis], max_counts, strict=True):
            length = _count_indices(ranges)
            spans = split_evenly(length, min(max_count, length))
            groups[axis].append([select_ranges(ranges, span) for span in spans])
        return replace(
            self,
            row_ranges=list(chain.from_iterable(groups[0])),
            column_ranges=list(chain.from_iterable(groups[1])),
            slice_counts=(list(map(len, groups[0])), list(map(len, groups[1]))),
        )

    def split_theta(self, coef: np.ndarray, intercept: np.ndarray) -> list[np.ndarray]:
        """Return the slices of θ, for `coef` of shape (d, K) and `intercept` of shape (K,)."""
        last_row = intercept[None] / len(self.column_ranges)
        return [
            np.ascontiguousarray(
                np.concatenate([*(coef[span.start : span.stop] for span in ranges), last_row])
            )
            for ranges in self.column_ranges
        ]

    def split_columns(self, array: np.ndarray) -> list[np.ndarray]:
        """Split `array`, with one entry per column of X, into its slices."""
        return _split_array(array, self.column_ranges)

    def join_columns(self, partitions: Sequence[np.ndarray]) -> np.ndarray:
        """Invert `split_columns`."""
        return _join_partitions(partitions, self.column_ranges)

    def join_with_intercept(self, partitions: Sequence[np.ndarray]) -> np.ndarray:
        """Join partitions of shape (columns + 1, K) as (d + 1, K), with the first one's last row.

        That row is the intercept's, which is the same in all partitions of a gradient.
        """
        return np.vstack(
            [self.join_columns([local[:-1] for local in partitions]), partitions[0][-1]]
        )

    def split_rows(self, array: np.ndarray) -> list[np.ndarray]:
        return _split_array(array, self.row_ranges)

    def join_rows(self, partitions: Sequence[np.ndarray]) -> np.ndarray:
        return _join_partitions(partitions, self.row_ranges)


def select_ranges(ranges: list[range], span: slice) -> list[range]:
    """Return the ranges that cover `span` of the concatenation of `ranges`."""
    selections = (
        indices[max(span.start - offsets.start, 0) : max(span.stop - offsets.start, 0)]
        for indices, offsets in zip(ranges, build_ranges(list(map(len, ranges))), strict=True)
    )
    return list(filter(None, selections))


def _merge_ranges(ranges: Iterable[range]) -> list[range]:
    """Join adjacent ranges, so that a chunk which several slices cover is not divided."""
    merged: list[range] = []
    for indices in ranges:
        is_adjacent = merged and merged[-1].stop == indices.start
        merged.append(range(merged.pop().start, indices.stop) if is_adjacent else indices)
    return merged


def _count_indices(ranges: list[range]) -> int:
    return sum(map(len, ranges))


def _exceeds_matrix_limit(column_count: int, output_count: int) -> bool:
    return output_count * column_count**2 > MAX_FACTOR_SIZE


def _build_ranges(lengths: Sequence[int]) -> list[list[range]]:
    return [[indices] for indices in build_ranges(lengths)]


def build_even_ranges(length: int, partition_count: int) -> list[list[range]]:
    return [[range(length)[indices]] for indices in split_evenly(length, partition_count)]


def _split_array(array: np.ndarray, partition_ranges: list[list[range]]) -> list[np.ndarray]:
    return [
        np.concatenate([array[indices.start : indices.stop] for indices in ranges])
        for ranges in partition_ranges
    ]


def _join_partitions(
    partitions: Sequence[np.ndarray], partition_ranges: list[list[range]]
) -> np.ndarray:
    array = np.empty((sum(map(len, partitions)), *partitions[0].shape[1:]), partitions[0].dtype)
    for ranges, values in zip(partition_ranges, partitions, strict=True):
        fill_ranges(array, ranges, values)
    return array


def fill_ranges(array: np.ndarray, ranges: list[range], values: np.ndarray) -> None:
    """Copy consecutive `values` to the `ranges` of `array`."""
    for indices in ranges:
        array[indices.start : indices.stop] = values[: len(indices)]
        values = values[len(indices) :]
