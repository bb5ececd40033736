"""CSR storage: a SciPy matrix, which may have unsorted or duplicate entries.

Shifting a column would fill in its zeros, so the `shift` arguments are zero and are ignored.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse

from dist_logreg._utils.jit import as_read_only
from dist_logreg.linalg import sparse_kernels
from dist_logreg.linalg.block import Block, Storage, as_floating
from dist_logreg.linalg.hashing import as_hash_input, hash_csr
from dist_logreg.linalg.simd import LANE_COUNT

CSR = Storage(
    "csr",
    index_bytes=4,
    entry_cost=5.0,
    has_blas_gram=False,
    supports_shift=False,
    has_rare_columns=True,
    max_working_set_fraction=0.5,
    supports_scaling=True,
)

TILE_SIZE = 1 << 17  # stored entries

# Prefetching pays only if consecutive entries touch more cache lines of θ than an L2 cache holds,
# and rows are long: on short rows, mispredicted branches cost more than cache misses.
_LOCALITY_SAMPLE_SIZE, _MAX_CACHED_LINE_COUNT, _COLUMNS_PER_CACHE_LINE = 1 << 16, 1 << 13, 8
_MIN_PREFETCH_ROW_LENGTH = 16


class CsrBlock(Block):
    storage = CSR
    # Access to θ and to the gradient is random, so the cache is better used for one at a time.
    interleaves_products = False
    has_unbounded_tiles = True

    @staticmethod
    def accepts_chunk(chunk: Any) -> bool:
        """Accept the sparse types of SciPy and of PyData's `sparse` package."""
        return scipy.sparse.issparse(chunk) or hasattr(chunk, "to_scipy_sparse")

    @classmethod
    def from_chunk(cls, chunk: Any) -> Self:
        chunk = chunk.to_scipy_sparse() if hasattr(chunk, "to_scipy_sparse") else chunk
        matrix = chunk.tocsr() if scipy.sparse.issparse(chunk) else scipy.sparse.csr_array(chunk)
        return cls(as_floating(matrix))

    @classmethod
    def from_arrays(cls, arrays: Sequence[np.ndarray], shape: tuple[int, int]) -> Self:
        # SciPy's constructor would validate the arrays, and copy those that are views.
        matrix = scipy.sparse.csr_array(shape, dtype=arrays[0].dtype)
        matrix.data, matrix.indices, matrix.indptr = arrays
        return cls(matrix)

    def get_arrays(self) -> Sequence[np.ndarray]:
        return self.matrix.data, self.matrix.indices, self.matrix.indptr

    def to_dense(self) -> np.ndarray:
        return self.matrix.toarray()

    def to_csc(self) -> Any:
        return self.matrix.tocsc()

    @classmethod
    def concatenate_matrices(cls, matrices: Sequence[Any], axis: int) -> Self:
        return cls((scipy.sparse.hstack if axis else scipy.sparse.vstack)(matrices, format="csr"))

    def get_submatrix(self, row_range: range, column_range: range) -> Self:
        if len(column_range) < self.shape[1]:
            return super().get_submatrix(row_range, column_range)
        indptr = self.matrix.indptr[row_range.start : row_range.stop + 1]
        entries = slice(indptr[0], indptr[-1])
        arrays = self.matrix.data[entries], self.matrix.indices[entries], indptr - indptr[0]
        return self.from_arrays(arrays, (len(row_range), len(column_range)))

    def split_columns(self, column_ranges: Sequence[range]) -> list[Self]:
        """SciPy would scan all the entries twice for each range."""
        count, index_type = len(column_ranges), self.matrix.indices.dtype
        parts = np.full(self.shape[1], count, np.uint32)  # the extra part collects other columns
        for part, columns in enumerate(column_ranges):
            parts[columns.start : columns.stop] = part
        starts = np.array([*(columns.start for columns in column_ranges), 0])
        values, indices = np.empty(self.nnz, self.matrix.dtype), np.empty(self.nnz, index_type)
        indptr = np.empty((count + 1, self.shape[0] + 1), self.matrix.indptr.dtype)
        sparse_kernels.split_columns(
            *_get_kernel_arrays(self.matrix), parts, starts, values, indices, indptr
        )
        return [
            self.from_arrays(  # copies, so that a part that stays does not keep the others alive
                (values[row[0] : row[-1]].copy(), indices[row[0] : row[-1]].copy(), row - row[0]),
                (self.shape[0], len(columns)),
            )
            for row, columns in zip(indptr, column_ranges, strict=False)
        ]

    def take_columns(self, column_indices: np.ndarray) -> Self:
        column_map = np.full(self.shape[1], -1, self.matrix.indices.dtype)
        column_map[column_indices] = np.arange(len(column_indices))
        # The output has capacity for every entry; pages that are never written cost no memory.
        values = np.empty(self.nnz + 1, self.matrix.dtype)
        indices = np.empty(self.nnz + 1, column_map.dtype)
        indptr = np.zeros(self.shape[0] + 1, column_map.dtype)
        sparse_kernels.take_columns(
            *_get_kernel_arrays(self.matrix), self._prefetches, column_map, values, indices, indptr
        )
        return self.from_arrays(
            (values[: indptr[-1]], indices[: indptr[-1]], indptr),
            (self.shape[0], len(column_indices)),
        )

    def densify_columns(self, column_indices: np.ndarray) -> np.ndarray:
        return self.matrix[:, column_indices].toarray()

    def mask_columns(self, mask: np.ndarray) -> None:
        self.matrix.data *= mask[self.matrix.indices]

    def get_panel_boundaries(self, panel_width: int) -> list[int]:
        indptr = self.matrix.indptr
        first_entries = np.arange(TILE_SIZE, self.nnz, TILE_SIZE).astype(indptr.dtype)
        return sorted({0, *np.searchsorted(indptr, first_entries).tolist(), self.shape[0]})

    def get_tiles(self, row_slice: slice) -> list["CsrTile"]:
        return [CsrTile(self.matrix, row_slice, self._prefetches)]

    def add_gram(self, weights: np.ndarray, shift: np.ndarray, gram: np.ndarray) -> None:
        sparse_kernels.add_gram(*_get_kernel_arrays(self.matrix), weights, gram)

    def hash_entries(self, first_row: int, first_column: int) -> int:
        indices = (array.astype(np.int64) for array in (self.matrix.indices, self.matrix.indptr))
        return int(hash_csr(as_hash_input(self.matrix.data), *indices, first_row, first_column))

    def sample_coordinates(self, sample_count: int) -> np.ndarray:
        count, indptr = min(sample_count, self.nnz), self.matrix.indptr
        # A stratified sample: a fixed stride could select the same column in every row.
        strata = np.arange(count) + np.random.default_rng(0).random(count)
        entries = np.minimum(strata * (self.nnz / max(count, 1)), self.nnz - 1).astype(indptr.dtype)
        row_indices = np.searchsorted(indptr, entries, side="right") - 1
        return np.stack([row_indices, self.matrix.indices[entries]])

    @cached_property
    def _prefetches(self) -> bool:
        """Whether the kernels should prefetch their operand, judged from a range of the entries."""
        if self.nnz < max(2 * _LOCALITY_SAMPLE_SIZE, _MIN_PREFETCH_ROW_LENGTH * self.shape[0]):
            return False
        sample = self.matrix.indices[self.nnz // 2 :][:_LOCALITY_SAMPLE_SIZE]
        is_touched = np.zeros(self.shape[1] // _COLUMNS_PER_CACHE_LINE + 1, bool)
        is_touched[sample // _COLUMNS_PER_CACHE_LINE] = True
        return bool(np.count_nonzero(is_touched) > _MAX_CACHED_LINE_COUNT)


class CsrTile:
    """A `Tile` of consecutive rows of a CSR matrix."""

    def __init__(self, matrix: Any, row_slice: slice, prefetches: bool) -> None:
        self._arrays = _get_kernel_arrays(matrix, row_slice)
        self._arguments = *self._arrays, prefetches
        self.column_count = matrix.shape[1]

    def add_matvec(self, coef: np.ndarray, logits: np.ndarray) -> None:
        if coef.shape[1] >= LANE_COUNT:
            sparse_kernels.add_wide_matvec(*self._arrays, np.ascontiguousarray(coef), logits)
        elif coef.shape[1] > 1:
            sparse_kernels.add_narrow_matvec(*self._arrays, np.ascontiguousarray(coef), logits)
        else:
            sparse_kernels.add_single_matvec(*self._arguments, coef.ravel(), logits.ravel())

    def add_rmatvec(self, residuals: np.ndarray, out: np.ndarray) -> None:
        if residuals.shape[1] > 1:
            sparse_kernels.add_rmatvec(*self._arrays, np.ascontiguousarray(residuals), out)
        else:
            sparse_kernels.add_single_rmatvec(*self._arguments, residuals.ravel(), out.ravel())

    def add_moments(self, weights: np.ndarray, shift: np.ndarray, out: np.ndarray) -> None:
        if weights.shape[1] > 1:
            sums = out.reshape(-1, weights.shape[1], copy=False)
            sparse_kernels.add_moments(*self._arrays, np.ascontiguousarray(weights), sums)
        else:
            sparse_kernels.add_single_moments(*self._arguments, weights, out)

    def add_magnitudes(self, shift: np.ndarray, log_sums: np.ndarray, counts: np.ndarray) -> None:
        sparse_kernels.add_magnitudes(*self._arguments, log_sums, counts)

    def mark_nonempty_columns(self, mask: np.ndarray) -> None:
        sparse_kernels.mark_columns(*self._arrays[1:], mask)


def _get_kernel_arrays(matrix: Any, row_slice: slice | None = None) -> list[np.ndarray]:
    """Return read-only `data` and `indices`, and the part of `indptr` for `row_slice`."""
    indptr = matrix.indptr[row_slice.start : row_slice.stop + 1] if row_slice else matrix.indptr
    # With unsigned indices numba omits its check for negative ones.
    unsigned = (array.view(f"u{array.itemsize}") for array in (matrix.indices, indptr))
    return [as_read_only(np.ascontiguousarray(array)) for array in (matrix.data, *unsigned)]
