"""A 16-bit copy of a dense block, for products that may be inexact.

Products with a large dense matrix are limited by memory bandwidth, and the copy is a quarter of the
size of float64. Entry (i, j) is centers[j] + steps[j] · codes[i, j], within 2⁻¹⁶ of the range of
its column. The arithmetic on the codes is in float32.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dist_logreg._utils.jit import jit_inline, jit_kernel
from dist_logreg._utils.thread_pool import get_thread_slices, parallel_map
from dist_logreg.linalg.block import Block
from dist_logreg.linalg.dense import (
    DenseBlock,
    DenseTile,
    flatten_matrix,
    is_row_major,
    require_unit_stride,
)
from dist_logreg.linalg.dense_kernels import SEGMENT_LENGTH
from dist_logreg.linalg.residual_kernel import ResidualKernel

Array = np.ndarray

_MAX_CODE = 32_000  # below the limit of int16 by more than any rounding error
# Among this many rows, chance hardly gives this many pairs of neighbors that are within one step.
_SAMPLED_ROW_COUNT, _MIN_COLLISION_COUNT = 32, 3
_BATCH_LENGTH = 512  # rows and columns of codes that are converted to float32 for BLAS at a time


@dataclass(frozen=True)
class Quantization:
    codes: Array  # int16, in the memory order of the original
    centers: Array  # (d,)
    steps: Array  # (d,)


class QuantizedBlock(DenseBlock):
    """A dense block whose products use `quantization`. Its other operations stay exact."""

    quantization: Quantization | None = None  # a copy or a view of the block has none

    def get_tiles(self, row_slice: slice) -> list[DenseTile]:
        if not (whole := self.quantization):
            return super().get_tiles(row_slice)
        part = replace(whole, codes=whole.codes[row_slice])
        return [QuantizedTile(self.matrix[row_slice], part)]


def quantize_block(block: Block) -> Block:
    """Return `block` with a 16-bit copy, if it is a dense block of float64 without gross outliers.

    For float32 the copy would take half as much memory again, and save little.
    """
    if type(block) is not DenseBlock or block.matrix.dtype != np.float64:
        return block
    quantized = QuantizedBlock(matrix := require_unit_stride(block.matrix))
    low, high = _find_ranges(matrix) / 2  # halves cannot overflow
    centers, steps = low + high, (high - low) / _MAX_CODE
    differences = np.abs(np.diff(matrix[:: 1 + len(matrix) // _SAMPLED_ROW_COUNT], axis=0))
    if ((differences > 0) & (differences < steps)).sum(axis=0).max() >= _MIN_COLLISION_COUNT:
        return block  # most values of some column would share one code
    quantized.quantization = Quantization(_compute_codes(matrix, centers, steps), centers, steps)
    return quantized


def _find_ranges(matrix: Array) -> Array:
    """Return the (2, d) lowest and highest entries of the columns."""

    def reduce_rows(span: slice) -> Array:
        rows = matrix[span]
        if not is_row_major(rows):
            return np.array([rows.min(axis=0), rows.max(axis=0)])
        ranges = np.array([rows[0], rows[0]])
        _extend_ranges(flatten_matrix(rows), rows.strides[0] // rows.itemsize, len(rows), *ranges)
        return ranges

    parts = np.array(parallel_map(reduce_rows, get_thread_slices(len(matrix), matrix.size)))
    return np.array([parts[:, 0].min(axis=0), parts[:, 1].max(axis=0)])


def _compute_codes(matrix: Array, centers: Array, steps: Array) -> Array:
    inverse_steps = np.divide(1, steps, np.zeros_like(steps), where=steps > 0)
    lines = matrix if (by_row := is_row_major(matrix)) else matrix.T
    stride, codes = lines.strides[0] // lines.itemsize, np.empty(lines.shape, np.int16)

    def round_lines(span: slice) -> None:
        columns = slice(None) if by_row else span
        scaling = centers[columns], inverse_steps[columns]
        _round_lines(flatten_matrix(lines[span]), stride, by_row, *scaling, codes[span])

    parallel_map(round_lines, get_thread_slices(len(lines), lines.size))
    return codes if by_row else codes.T


@jit_kernel
def _extend_ranges(flat: Array, stride: int, row_count: int, low: Array, high: Array) -> None:
    for i in range((row_count + 1) // 2):  # two streams reach the full memory bandwidth
        a, b = flat[i * stride :], flat[(row_count // 2 + i) * stride :]
        for j in range(len(low)):
            low[j], high[j] = min(low[j], a[j], b[j]), max(high[j], a[j], b[j])


@jit_kernel
def _round_lines(
    flat: Array, stride: int, by_row: bool, centers: Array, inverse_steps: Array, codes: Array
) -> None:
    for i in range(len(codes)):
        line, out = flat[i * stride :], codes[i]
        if by_row:
            for j in range(len(out)):
                out[j] = np.int32(np.rint((line[j] - centers[j]) * inverse_steps[j]))
        else:
            center, inverse_step = centers[i], inverse_steps[i]
            for j in range(len(out)):
                out[j] = np.int32(np.rint((line[j] - center) * inverse_step))


class QuantizedTile(DenseTile):
    """A tile of `matrix` whose products are those of `quantization`."""

    def __init__(self, matrix: Array, quantization: Quantization) -> None:
        super().__init__(matrix)
        self._codes = _CodeTile(quantization.codes)
        self._centers, self._steps = quantization.centers, quantization.steps[:, None]

    def add_matvec(self, coef: Array, logits: Array) -> None:
        logits += self._centers @ coef
        self._codes.add_matvec((coef * self._steps).astype(np.float32), logits)

    def add_rmatvec(self, residuals: Array, out: Array) -> None:
        self._codes.add_rmatvec(residuals, product := np.zeros(out.shape, np.float32))
        self._add_decoded(product, residuals.sum(axis=0), out)

    def run_fused_pass(
        self,
        theta: Array,
        logits: Array,
        compute_residuals: ResidualKernel,
        first_row: int,
        product: Array,
    ) -> float:
        if theta.shape[1] > 1:  # limited by arithmetic, and not by bandwidth
            return super().run_fused_pass(theta, logits, compute_residuals, first_row, product)
        logits += self._centers @ theta[:-1]
        scaled, sums = np.zeros((2, *theta.shape), np.float32)
        np.multiply(theta[:-1], self._steps, out=scaled[:-1])
        value = self._codes.run_fused_pass(scaled, logits, compute_residuals, first_row, sums)
        self._add_decoded(sums[:-1], sums[-1], product[:-1])
        product[-1] += sums[-1]
        return value

    def _add_decoded(self, product: Array, residual_sums: Array, out: Array) -> None:
        """Add Xᵀr to `out`, given the `product` of the codes with r."""
        out += product * self._steps
        out += self._centers[:, None] * residual_sums


class _CodeTile(DenseTile):
    """A tile of int16, with products in float32."""

    def _run_kernel(self, vectors: Array, out: Array, is_transposed: bool) -> None:
        if out.shape[1] == 1:
            return super()._run_kernel(vectors, out, is_transposed)
        codes, factors = (
            self._matrix.T if is_transposed else self._matrix,
            vectors.astype(np.float32, copy=False),
        )
        for top, start in itertools.product(*(range(0, n, _BATCH_LENGTH) for n in codes.shape)):
            rows, columns = slice(top, top + _BATCH_LENGTH), slice(start, start + _BATCH_LENGTH)
            out[rows] += codes[rows, columns].astype(np.float32) @ factors[columns]

    def _select_kernel(self, output_count: int, is_transposed: bool) -> Callable[..., None]:
        return _add_code_dots if self._is_row_major != is_transposed else _add_scaled_codes


@jit_kernel
def _add_code_dots(
    flat: Array, out_stride: int, sum_stride: int, vectors: Array, out: Array, scratch: Array
) -> None:
    """As `dense_kernels.add_dot_products`. Lines past the last one repeat it, and are ignored."""
    last, quarter = len(out) - 1, (len(out) + 3) // 4
    for start in range(0, len(vectors), SEGMENT_LENGTH):
        lines, factors = flat[start:], vectors[start : start + SEGMENT_LENGTH]
        for i in range(quarter):
            a, b = lines[i * out_stride :], lines[min(i + quarter, last) * out_stride :]
            c = lines[min(i + 2 * quarter, last) * out_stride :]
            d = lines[min(i + 3 * quarter, last) * out_stride :]
            sum_a = sum_b = sum_c = sum_d = np.float32(0)
            for j in range(len(factors)):
                factor = np.float32(factors[j, 0])
                sum_a += np.float32(a[j]) * factor
                sum_b += np.float32(b[j]) * factor
                sum_c += np.float32(c[j]) * factor
                sum_d += np.float32(d[j]) * factor
            sums = sum_a, sum_b, sum_c, sum_d
            for lane in range(4):
                if i + lane * quarter <= last:
                    out[i + lane * quarter, 0] += sums[lane]


@jit_kernel
def _add_scaled_codes(
    flat: Array, out_stride: int, sum_stride: int, vectors: Array, out: Array, scratch: Array
) -> None:
    """As `dense_kernels.add_scaled_lines`. Lines past the last one repeat it, times zero."""
    last, quarter = len(vectors) - 1, (len(vectors) + 3) // 4
    for start in range(0, len(out), SEGMENT_LENGTH):
        lines, sums = flat[start:], out[start : start + SEGMENT_LENGTH]
        for i in range(quarter):
            j, k, m = i + quarter, i + 2 * quarter, i + 3 * quarter
            a, factor_a = lines[i * sum_stride :], np.float32(vectors[i, 0])
            b, factor_b = lines[min(j, last) * sum_stride :], _get_factor(vectors, j)
            c, factor_c = lines[min(k, last) * sum_stride :], _get_factor(vectors, k)
            d, factor_d = lines[min(m, last) * sum_stride :], _get_factor(vectors, m)
            for index in range(len(sums)):
                sums[index, 0] += (
                    np.float32(a[index]) * factor_a
                    + np.float32(b[index]) * factor_b
                    + np.float32(c[index]) * factor_c
                    + np.float32(d[index]) * factor_d
                )


@jit_inline
def _get_factor(vectors: Array, index: int) -> np.float32:
    return np.float32(vectors[index, 0] if index < len(vectors) else 0.0)
