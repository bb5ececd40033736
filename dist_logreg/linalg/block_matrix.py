"""One shard's part of X: a grid of blocks that are neither copied nor joined.

Every product treats the intercept as a last column of ones. For n rows, d columns and K outputs,
θ is therefore (d + 1, K).
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import chain
from operator import attrgetter, iadd
from typing import Any, cast

import numpy as np

from dist_logreg._utils.memory import get_available_memory
from dist_logreg._utils.thread_pool import get_thread_slices, map_row_slices, parallel_map
from dist_logreg.linalg import blas
from dist_logreg.linalg.block import Block, FusedTile, IndicatorTile
from dist_logreg.linalg.conversion import as_block, concatenate_blocks
from dist_logreg.linalg.panels import (
    PanelPlanner,
    PositionedTile,
    RowPanel,
    build_slices,
    release_pages,
    stream_mapped_panels,
)
from dist_logreg.linalg.quantized import quantize_block
from dist_logreg.linalg.residual_kernel import ResidualFunction, ResidualKernel

# A Gram matrix is summed over batches of at least this many vectors and this many entries.
_GRAM_BATCH_LENGTH, _GRAM_BATCH_NNZ = 512, 1 << 16
_QUANTIZATION_BYTES_PER_ENTRY = 6  # of free memory, which is three times what the copy takes
_PARTIAL_SUM_COUNT = 1024
_PROBED_ROW_COUNT = 1024  # of θ, before all of it is searched for a nonzero


class BlockMatrix:
    """A matrix composed of blocks of one storage type, whose products run on the thread pool.

    `chunks[i][j]` is a non-empty block or chunk of X, arranged as for `numpy.block`.
    """

    def __init__(self, chunks: Sequence[Sequence[Any]]) -> None:
        self._blocks = [[as_block(chunk) for chunk in chunk_row] for chunk_row in chunks]
        self._row_slices = build_slices(block_row[0].shape[0] for block_row in self._blocks)
        self.storage = self._blocks[0][0].storage
        self.row_count = self._row_slices[-1].stop
        self.column_count = sum(block.shape[1] for block in self._blocks[0])
        self.nnz = sum(block.nnz for block_row in self._blocks for block in block_row)
        self._planner = PanelPlanner(self._blocks, self._row_slices)
        release_pages(chain.from_iterable(self._blocks))
        # Panels in memory are iterated directly, which saves a Python frame for each.
        self._is_in_memory = all(block.nbytes for block in chain.from_iterable(self._blocks))
        self._stream_panels: Callable[..., Iterator[RowPanel]] = (
            iter if self._is_in_memory else stream_mapped_panels
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # Tiles are views, which pickle would serialize as copies.
        return BlockMatrix, (self._blocks,)

    def _stream_tiles(self, panels: list[RowPanel]) -> Iterator[PositionedTile]:
        return chain.from_iterable(map(attrgetter("tiles"), self._stream_panels(panels)))

    def _map_panels[T](
        self, function: Callable[[list[RowPanel]], T], output_count: int, is_merged: bool = True
    ) -> list[T]:
        """Call `function` once for each thread, with that thread's consecutive panels."""
        thread_panels = self._planner.get_thread_panels(self.nnz * output_count, is_merged)
        return parallel_map(function, thread_panels)

    def _sum_tiles(
        self,
        add_tiles: Callable[[Iterable[PositionedTile], np.ndarray], None],
        shape: tuple[int, ...],
        dtype: type = float,
        weights: np.ndarray | None = None,
    ) -> np.ndarray:
        """Call `add_tiles(tiles, out)` once for each thread, and return the sum of the `out`.

        With (n, K) `weights`, `out[-1]` is their sum, which is the term of the intercept's column.
        """

        def sum_panels(panels: list[RowPanel]) -> np.ndarray:
            out: np.ndarray = np.zeros(shape, dtype)
            if weights is not None:
                out[-1] = _sum_rows(weights[panels[0].row_slice.start : panels[-1].row_slice.stop])
            add_tiles(self._stream_tiles(panels), out)
            return out

        return _sum_in_place(self._map_panels(sum_panels, 1 if weights is None else shape[-1]))

    def matvec(self, theta: np.ndarray) -> np.ndarray:
        """Return the (n, K) logits z = Xθ."""
        logits = np.empty((self.row_count, theta.shape[1]))

        def fill_logits(panels: list[RowPanel]) -> None:
            logits[panels[0].row_slice.start : panels[-1].row_slice.stop] = theta[-1]
            for tile, row_slice, column_slice in self._stream_tiles(panels):
                tile.add_matvec(theta[column_slice], logits[row_slice])

        self._map_panels(fill_logits, theta.shape[1])
        return logits

    def rmatvec(self, residuals: np.ndarray) -> np.ndarray:
        """Return the (d + 1, K) product Xᵀr = Σ (h − y)x."""

        def add_rmatvec(tiles: Iterable[PositionedTile], out: np.ndarray) -> None:
            for tile, row_slice, column_slice in tiles:
                tile.add_rmatvec(residuals[row_slice], out[column_slice])

        return self._sum_tiles(
            add_rmatvec, (self.column_count + 1, residuals.shape[1]), weights=residuals
        )

    def run_fused_pass(
        self, theta: np.ndarray, offset: np.ndarray | None, compute_residuals: ResidualFunction
    ) -> tuple[np.ndarray, float, np.ndarray]:
        """Return z = Xθ + offset, the sum of `compute_residuals`, and Xᵀr, from one read of X."""
        logits = np.empty((self.row_count, theta.shape[1]))
        theta, first_block = np.ascontiguousarray(theta), self._blocks[0][0]
        is_compiled = (
            isinstance(compute_residuals, ResidualKernel)
            and self._planner.can_merge
            and len(self._blocks[0]) == 1
            and first_block.has_fused_tiles(theta.shape[1])
        )
        run_panels: Any = _run_fused_tiles if is_compiled else self._run_fused_panels

        def sum_panels(panels: list[RowPanel]) -> tuple[float, np.ndarray]:
            thread_slice = slice(panels[0].row_slice.start, panels[-1].row_slice.stop)
            logits[thread_slice] = theta[-1] if offset is None else theta[-1] + offset[thread_slice]
            product = np.zeros(theta.shape)
            return run_panels(panels, theta, logits, compute_residuals, product), product

        is_merged = (
            is_compiled or first_block.prefers_tall_panels or not first_block.interleaves_products
        )
        values, products = zip(
            *self._map_panels(sum_panels, theta.shape[1], is_merged), strict=True
        )
        return logits, sum(values), _sum_in_place(products)

    def _run_fused_panels(
        self,
        panels: list[RowPanel],
        theta: np.ndarray,
        logits: np.ndarray,
        compute_residuals: ResidualFunction,
        product: np.ndarray,
    ) -> float:
        """As `FusedTile.run_fused_pass`, for any tiles and any `compute_residuals`."""
        if not self._blocks[0][0].interleaves_products:
            thread_slice = slice(panels[0].row_slice.start, panels[-1].row_slice.stop)
            panels = [RowPanel(thread_slice, list(self._stream_tiles(panels)), blocks=[])]
        height = max(panel.row_slice.stop - panel.row_slice.start for panel in panels)
        value, buffer = 0.0, np.empty((height, theta.shape[1]))
        # At a cold start only the intercept is nonzero. The second product still reveals any NaN.
        is_zero = not (np.count_nonzero(theta[:-1][:_PROBED_ROW_COUNT]) or theta[:-1].any())
        for panel in self._stream_panels(panels):
            for tile, row_slice, column_slice in [] if is_zero else panel.tiles:
                tile.add_matvec(theta[column_slice], logits[row_slice])
            top, bottom = panel.row_slice.start, panel.row_slice.stop
            residuals = buffer[: bottom - top]
            value += compute_residuals(logits[top:bottom], residuals, panel.row_slice)
            for tile, row_slice, column_slice in panel.tiles:
                tile_residuals = residuals[row_slice.start - top : row_slice.stop - top]
                tile.add_rmatvec(tile_residuals, product[column_slice])
            product[-1] += _sum_rows(residuals)
        return value

    def compute_moments(self, weights: np.ndarray, shift: np.ndarray) -> np.ndarray:
        """Return the (d + 1, 2, K) sums Σ weight·u and Σ weight·u², for u = (x − shift, 1)."""

        def add_moments(tiles: Iterable[PositionedTile], out: np.ndarray) -> None:
            for tile, row_slice, column_slice in tiles:
                tile.add_moments(weights[row_slice], shift[column_slice], out[column_slice])

        def add_split_moments(tiles: Iterable[PositionedTile], out: np.ndarray) -> None:
            sums = np.zeros((self.column_count, weights.shape[1]))
            for tile, rows, columns in tiles:
                cast(IndicatorTile, tile).add_split_moments(
                    weights[rows], shift[columns], out[columns], sums[columns]
                )
            out[:-1, 0] += sums
            out[:-1, 1] += sums

        add_tiles = add_split_moments if self._blocks[0][0].has_indicator_tiles else add_moments
        shape = self.column_count + 1, 2, weights.shape[1]
        return self._sum_tiles(add_tiles, shape, weights=weights)

    def compute_magnitudes(self, shift: np.ndarray) -> np.ndarray:
        """Return (2, d): the sum of about log₂ |x − shift| where x ≠ shift, and the term count."""

        def add_magnitudes(tiles: Iterable[PositionedTile], out: np.ndarray) -> None:
            for tile, _, column_slice in tiles:
                tile.add_magnitudes(shift[column_slice], *out[column_slice].T)

        # A column's two sums share a cache line.
        return self._sum_tiles(add_magnitudes, (self.column_count, 2)).T

    def find_nonempty_columns(self) -> np.ndarray:
        """Return a (d,) mask of the columns that store an entry."""

        def mark_columns(tiles: Iterable[PositionedTile], mask: np.ndarray) -> None:
            for tile, _, column_slice in tiles:
                tile.mark_nonempty_columns(mask[column_slice])

        return self._sum_tiles(mark_columns, (self.column_count,), dtype=bool)

    def find_non_finite_columns(self) -> np.ndarray:
        """Return a (d,) mask of the columns that contain NaN or infinity."""
        # 0 · x is NaN exactly if x is not finite, and a sum of zeros cannot overflow.
        return np.isnan(self.rmatvec(np.zeros((self.row_count, 1)))[:-1, 0])

    def add_gram(
        self,
        row_indices: np.ndarray,
        weights: np.ndarray,
        shift: np.ndarray,
        gram: np.ndarray,
        column_indices: np.ndarray | None = None,
    ) -> None:
        """Add Σ weight·uuᵀ to the lower triangle of `gram`, for u = (x[column_indices] − shift, 1).

        The sum is over the sorted `row_indices`, each of which has one of the positive `weights`.
        """
        row_count_for_nnz = _GRAM_BATCH_NNZ * self.row_count // max(self.nnz, self.row_count)
        batch_size = max(_GRAM_BATCH_LENGTH, row_count_for_nnz)

        if column_indices is not None and len(column_indices) == self.column_count:
            column_indices = None
        # Otherwise each batch is first copied into one block.
        is_read_in_place = (
            self._is_in_memory
            and len(self._blocks[0]) == 1
            and len(row_indices) >= _GRAM_BATCH_LENGTH * (len(self._blocks) - 1)
        )

        def stream_selections(indices: np.ndarray) -> Iterator[tuple[Block, np.ndarray]]:
            if is_read_in_place:
                blocks = [block for [block] in self._blocks]
                yield from _split_indices(indices, blocks, self._row_slices)
                return
            for start in range(0, len(indices), batch_size):
                block = self.take_rows(indices[start : start + batch_size])
                yield block, np.arange(block.shape[0])

        def sum_batches(thread_slice: slice) -> np.ndarray:
            start = thread_slice.start
            accumulator = np.zeros_like(gram) if start else gram
            for block, indices in stream_selections(row_indices[thread_slice]):
                block_weights, start = weights[start : start + len(indices)], start + len(indices)
                block.add_selection_gram(
                    indices, column_indices, block_weights, shift, accumulator, batch_size
                )
            return accumulator

        work_size = len(row_indices) * (self.nnz / self.row_count) ** 2 / 8
        _sum_in_place(parallel_map(sum_batches, get_thread_slices(len(row_indices), work_size)))

    def compute_row_gram(self, is_centered: bool, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower triangle of XXᵀ, and the column means subtracted if `is_centered`."""
        batches = [
            (blocks, range(blocks[0].shape[1])[start : start + _GRAM_BATCH_LENGTH])
            for blocks in zip(*self._blocks, strict=True)
            for start in range(0, blocks[0].shape[1], _GRAM_BATCH_LENGTH)
        ]

        def sum_batches(thread_slice: slice) -> tuple[np.ndarray, list[np.ndarray]]:
            gram, means = np.zeros((self.row_count, self.row_count), dtype), []
            for blocks, columns in batches[thread_slice]:
                views = [block.get_submatrix(range(block.shape[0]), columns) for block in blocks]
                batch = concatenate_blocks(views, axis=0).to_dense()
                mean = batch.mean(axis=0, dtype=float) if is_centered else np.zeros(len(columns))
                means.append(mean)
                shifted = np.subtract(batch, mean, out=np.empty(batch.shape, dtype))
                blas.add_gram(gram, shifted, of_rows=True)
                release_pages(blocks)
            return gram, means

        grams, means = zip(
            *parallel_map(sum_batches, get_thread_slices(len(batches), self.nnz)), strict=True
        )
        return _sum_in_place(grams), np.concatenate(reduce(iadd, means))

    def compute_column_shift(self) -> np.ndarray:
        """Return a typical value of each column, which is subtracted before squaring."""
        sample = self.take_rows(np.array([(self.row_count - 1) * k // 4 for k in range(5)]))
        return np.sort(sample.to_dense(), axis=0)[2].astype(np.float64)

    def take_rows(self, row_indices: np.ndarray) -> Block:
        """Return a copy of the rows at the sorted `row_indices`, as a single block."""
        selections = []
        for blocks, indices in _split_indices(row_indices, self._blocks, self._row_slices):
            selections.append(concatenate_blocks([b.take_rows(indices) for b in blocks], axis=1))
            release_pages(blocks)
        return concatenate_blocks(selections, axis=0)

    def select_rows(self, row_indices: np.ndarray) -> "BlockMatrix":
        """Return a copy of the rows at the sorted `row_indices`."""
        thread_slices = get_thread_slices(
            len(row_indices), len(row_indices) * self.nnz / self.row_count
        )
        return BlockMatrix(
            parallel_map(lambda rows: [self.take_rows(row_indices[rows])], thread_slices)
        )

    def select_columns(self, column_indices: np.ndarray) -> "BlockMatrix":
        """Return a copy of the columns at the sorted, non-empty `column_indices`."""

        def copy_block_row(task: tuple[list[Block], range]) -> list[Block]:
            blocks, row_range = task
            column_slices = build_slices(block.shape[1] for block in blocks)
            selections = [
                block.get_submatrix(row_range, range(block.shape[1])).take_columns(indices)
                for block, indices in _split_indices(column_indices, blocks, column_slices)
            ]
            return [concatenate_blocks(selections, axis=1)]

        tasks = [
            (blocks, range(row_slice.start, row_slice.stop))
            for blocks in self._blocks
            for row_slice in get_thread_slices(blocks[0].shape[0], sum(b.nnz for b in blocks))
        ]
        return BlockMatrix(parallel_map(copy_block_row, tasks, self.nnz))

    def quantize_blocks(self) -> "BlockMatrix":
        """Return this matrix with faster, inexact products, or `self` if it gets no 16-bit copy."""
        if get_available_memory() < _QUANTIZATION_BYTES_PER_ENTRY * self.nnz:
            return self
        blocks = parallel_map(partial(parallel_map, quantize_block), self._blocks)
        return self if blocks == self._blocks else BlockMatrix(blocks)

    def mask_columns(self, mask: np.ndarray) -> "BlockMatrix":
        """Return a copy in which the columns for which `mask` is false are zero."""
        block = self.take_rows(np.arange(self.row_count))
        block.mask_columns(mask)
        return BlockMatrix([[block]])


def _run_fused_tiles(
    panels: list[RowPanel],
    theta: np.ndarray,
    logits: np.ndarray,
    compute_residuals: ResidualKernel,
    product: np.ndarray,
) -> float:
    return sum(
        cast(FusedTile, tile).run_fused_pass(
            theta, logits[row_slice], compute_residuals, row_slice.start, product
        )
        for panel in panels
        for tile, row_slice, _ in panel.tiles
    )


def _split_indices[T](
    indices: np.ndarray, items: Sequence[T], slices: Sequence[slice]
) -> Iterator[tuple[T, np.ndarray]]:
    """Yield each item whose slice contains any of the sorted `indices`, with those as offsets."""
    if len(items) == 1 and len(indices):
        yield items[0], indices
        return
    for item, item_slice in zip(items, slices, strict=True):
        start, stop = indices.searchsorted((item_slice.start, item_slice.stop)).tolist()
        if start < stop:
            yield item, indices[start:stop] - item_slice.start


def _sum_in_place(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Accumulate `arrays` into the first, and return it."""
    if len(arrays) > 1:
        map_row_slices(lambda *slices: reduce(iadd, slices), *arrays)
    return arrays[0]


def _sum_rows(matrix: np.ndarray) -> np.ndarray:
    # Over sorted labels a sequential sum loses many digits, and NumPy sums pairwise only along a
    # contiguous axis. Several columns are first reduced to partial sums, in one read of `matrix`.
    if matrix.shape[1] > 1:
        stop = len(matrix) - len(matrix) % _PARTIAL_SUM_COUNT
        partial_sums = matrix[:stop].reshape(-1, _PARTIAL_SUM_COUNT, matrix.shape[1]).sum(axis=0)
        matrix = np.vstack([partial_sums, matrix[stop:]]) if stop else matrix
    return np.add.reduce(np.ascontiguousarray(matrix.T), axis=1)
