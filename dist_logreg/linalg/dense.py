"""Dense storage: a float32 or float64 array in row-major or column-major order, used in place."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dist_logreg._utils.jit import as_read_only, get_kernel_pointer
from dist_logreg.linalg import blas, dense_kernels, dense_sum_kernels
from dist_logreg.linalg.block import Block, Storage, as_floating
from dist_logreg.linalg.residual_kernel import ResidualKernel

DENSE = Storage(
    "dense",
    index_bytes=0,
    entry_cost=1.0,
    has_blas_gram=True,
    supports_shift=True,
    has_rare_columns=False,
    max_working_set_fraction=0.25,
)

# Entries in a panel: few enough to stay in cache between the two products of a pass.
TILE_SIZE = 1 << 18
_FUSED_TILE_SIZE = 1 << 15  # with no Python overhead for each panel, one can fit in the L2 cache
# Rows and columns of X whose powers are in cache at a time.
_POWER_BATCH_HEIGHT, _POWER_BATCH_WIDTH = 64, 260
# A product that reads across lines takes this many at a time, which fit in the cache and the TLB.
_CROSSED_LINE_COUNT = 64
_MIN_FUSED_HEIGHT = 8  # rows in a panel for one output, which stays in cache however wide X is
_COLUMN_MAJOR_HEIGHT = 2048  # of a panel, whose columns must be long enough to stream
_CONVERSION_BATCH_SIZE = 1 << 18


class DenseBlock(Block):
    storage = DENSE
    has_unbounded_tiles = True

    @staticmethod
    def accepts_chunk(chunk: Any) -> bool:
        return True

    @classmethod
    def from_chunk(cls, chunk: Any) -> Self:
        filled = np.ma.filled(chunk.astype(float), np.nan) if np.ma.is_masked(chunk) else chunk
        return cls(as_floating(np.asarray(filled)))

    @classmethod
    def from_arrays(cls, arrays: Sequence[np.ndarray], shape: tuple[int, int]) -> Self:
        return cls(arrays[0].reshape(shape))

    def get_arrays(self) -> Sequence[np.ndarray]:
        return [self.matrix]

    def to_dense(self) -> np.ndarray:
        return self.matrix

    @classmethod
    def concatenate_matrices(cls, matrices: Sequence[Any], axis: int) -> Self:
        return cls(np.concatenate(matrices, axis))

    def take_rows(self, row_indices: np.ndarray) -> Self:
        return type(self)(_take_lines(self.matrix, row_indices, axis=0))

    def take_columns(self, column_indices: np.ndarray) -> Self:
        return type(self)(_take_lines(self.matrix, column_indices, axis=1))

    def mask_columns(self, mask: np.ndarray) -> None:
        self.matrix *= mask

    def get_panel_boundaries(self, panel_width: int) -> list[int]:
        self.matrix = require_unit_stride(self.matrix)
        height = _get_panel_height(self.matrix, panel_width)
        return [*range(0, self.shape[0], height), self.shape[0]]

    def get_tiles(self, row_slice: slice) -> list["DenseTile"]:
        self.matrix = require_unit_stride(self.matrix)
        return [DenseTile(self.matrix[row_slice])]

    def has_fused_tiles(self, output_count: int) -> bool:
        return True

    def add_gram(self, weights: np.ndarray, shift: np.ndarray, gram: np.ndarray) -> None:
        self.add_selection_gram(np.arange(len(weights)), None, weights, shift, gram, len(weights))

    def add_selection_gram(
        self,
        row_indices: np.ndarray,
        column_indices: np.ndarray | None,
        weights: np.ndarray,
        shift: np.ndarray,
        gram: np.ndarray,
        batch_size: int,
    ) -> None:
        matrix = require_unit_stride(self.matrix)
        row_stride, column_stride = (stride // matrix.itemsize for stride in matrix.strides)
        is_contiguous = column_indices is None and column_stride == 1
        if column_indices is None:
            column_indices = np.arange(self.shape[1])
        assert len(gram) == len(column_indices) + 1
        dense_sum_kernels.add_gram_batches(
            *blas.prepare_syrk(gram),
            flatten_matrix(matrix),
            row_indices.astype(np.uint64) * row_stride,
            column_indices.astype(np.uint64) * column_stride,
            is_contiguous,
            np.ascontiguousarray(weights),
            shift,
            np.empty((min(batch_size, len(weights)), len(gram)), gram.dtype),
            gram,
        )

    def __matmul__(self, coef: np.ndarray) -> np.ndarray:
        if self.matrix.dtype == np.float64:
            return self.matrix @ coef
        # NumPy would first convert the whole matrix to float64.
        batches = np.array_split(self.matrix, 1 + self.nnz // _CONVERSION_BATCH_SIZE)
        return np.concatenate([batch @ coef for batch in batches])


def _take_lines(matrix: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray:
    # `take` is faster, but it would first copy the whole of any other matrix. Dask's messages
    # deliver unaligned ones.
    if matrix.flags.c_contiguous and matrix.flags.aligned:
        return matrix.take(indices, axis)
    return matrix[:, indices] if axis else matrix[indices]


def require_unit_stride(matrix: np.ndarray) -> np.ndarray:
    """Return `matrix` if its rows or its columns are contiguous, and otherwise a copy."""
    is_irregular = any(stride % matrix.itemsize for stride in matrix.strides)
    return matrix.copy() if is_irregular or min(matrix.strides) != matrix.itemsize else matrix


def is_row_major(matrix: np.ndarray) -> bool:
    row_stride, column_stride = matrix.strides
    is_contiguous_column = matrix.shape[1] == 1 and row_stride == matrix.itemsize
    return column_stride == matrix.itemsize and not is_contiguous_column


def _get_panel_height(matrix: np.ndarray, panel_width: int) -> int:
    return max(TILE_SIZE // panel_width, 32 if is_row_major(matrix) else _COLUMN_MAJOR_HEIGHT)


def flatten_matrix(matrix: np.ndarray) -> np.ndarray:
    """Return a read-only view of the memory from the first entry of `matrix` to its last."""
    if matrix.flags.forc:
        return as_read_only(matrix.ravel("K"))
    last_offset = (matrix.shape[0] - 1) * matrix.strides[0] + (
        matrix.shape[1] - 1
    ) * matrix.strides[1]
    length = last_offset // matrix.itemsize + 1
    return as_strided(matrix, (length,), (matrix.itemsize,), writeable=False)


class DenseTile:
    """A `FusedTile` that is read as contiguous lines: its rows or, if column-major, its columns."""

    def __init__(self, matrix: np.ndarray) -> None:
        self._matrix, self.column_count = matrix, matrix.shape[1]
        self._is_row_major = is_row_major(matrix)
        lines = matrix if self._is_row_major else matrix.T
        self._lines = flatten_matrix(matrix), lines.strides[0] // matrix.itemsize
        self._strides = (self._lines[1], 1) if self._is_row_major else (1, self._lines[1])

    def add_matvec(self, coef: np.ndarray, logits: np.ndarray) -> None:
        self._run_kernel(coef, logits, is_transposed=False)

    def add_rmatvec(self, residuals: np.ndarray, out: np.ndarray) -> None:
        self._run_kernel(residuals, out, is_transposed=True)

    def run_fused_pass(
        self,
        theta: np.ndarray,
        logits: np.ndarray,
        compute_residuals: ResidualKernel,
        first_row: int,
        product: np.ndarray,
    ) -> float:
        output_count, arguments = theta.shape[1], compute_residuals.arguments
        min_height = _CROSSED_LINE_COUNT if output_count > 1 else _MIN_FUSED_HEIGHT
        height = max(_FUSED_TILE_SIZE // (len(theta) + 2 * output_count), min_height)
        height = height // 4 * 4 if self._is_row_major else _COLUMN_MAJOR_HEIGHT
        residuals = np.empty((min(height, len(logits)), output_count))
        scratch = _allocate_packed(max(len(theta), len(residuals)), output_count)
        matvec, rmatvec = (self._select_kernel(output_count, flag) for flag in (False, True))
        matrix = self._lines[0], *self._strides
        return dense_kernels.run_fused_panels(
            get_kernel_pointer(matvec, *matrix, theta, logits, scratch),
            get_kernel_pointer(
                compute_residuals.function, logits, residuals, first_row, *arguments
            ),
            get_kernel_pointer(rmatvec, *matrix, residuals, product, scratch),
            *matrix,
            theta,
            logits,
            residuals,
            product,
            scratch,
            first_row,
            arguments,
        )

    def add_moments(self, weights: np.ndarray, shift: np.ndarray, out: np.ndarray) -> None:
        weights, output_count = np.ascontiguousarray(weights), weights.shape[1]
        if not self._is_row_major:
            scratch = np.empty((output_count, min(len(weights), dense_kernels.SEGMENT_LENGTH)))
            dense_sum_kernels.add_column_major_moments(*self._lines, weights, shift, out, scratch)
        elif output_count == 1:
            scratch = np.zeros((2, min(self.column_count, dense_kernels.SEGMENT_LENGTH)))
            dense_sum_kernels.add_row_major_moments(*self._lines, weights, shift, out, scratch)
        else:
            powers = np.empty((_POWER_BATCH_HEIGHT, 2 * min(self.column_count, _POWER_BATCH_WIDTH)))
            sums, scratch = (
                out.reshape(-1, output_count, copy=False),
                _allocate_packed(len(powers), output_count),
            )
            rmatvec = get_kernel_pointer(
                dense_kernels.add_product,
                as_read_only(powers.ravel()),
                1,
                1,
                weights,
                sums,
                scratch,
            )
            dense_sum_kernels.add_row_major_powers(
                rmatvec, *self._lines, weights, shift, sums, powers, scratch
            )

    def add_magnitudes(self, shift: np.ndarray, log_sums: np.ndarray, counts: np.ndarray) -> None:
        kernel = (
            dense_sum_kernels.add_row_major_magnitudes
            if self._is_row_major
            else dense_sum_kernels.add_column_major_magnitudes
        )
        sums = np.zeros((2, self.column_count))  # contiguous, so that the kernel vectorizes
        kernel(*self._lines, len(self._matrix), shift, *sums)
        log_sums += sums[0]
        counts += sums[1]

    def mark_nonempty_columns(self, mask: np.ndarray) -> None:
        mask[:] = True

    def _run_kernel(self, vectors: np.ndarray, out: np.ndarray, is_transposed: bool) -> None:
        kernel = self._select_kernel(out.shape[1], is_transposed)
        out_stride, sum_stride = self._strides[::-1] if is_transposed else self._strides
        height = len(vectors) if sum_stride == 1 else min(len(vectors), _CROSSED_LINE_COUNT)
        scratch, vectors = _allocate_packed(height, out.shape[1]), np.ascontiguousarray(vectors)
        kernel(self._lines[0], out_stride, sum_stride, vectors, out, scratch)

    def _select_kernel(self, output_count: int, is_transposed: bool) -> Callable[..., None]:
        if output_count > 1:
            return dense_kernels.add_product
        # Each row of the result is a dot product with one line, or else it is a sum of all lines.
        is_dot = self._is_row_major != is_transposed
        return dense_kernels.add_dot_products if is_dot else dense_kernels.add_scaled_lines


def _allocate_packed(row_count: int, output_count: int) -> np.ndarray:
    """Return the `scratch` of a product kernel, for `vectors` of up to `row_count` rows."""
    height = min(row_count, dense_kernels.PACKED_HEIGHT) if output_count > 1 else 0
    return np.zeros((max(height, 1), dense_kernels.PACKED_WIDTH))
