"""Compiled products with a dense matrix of any size, none of which holds the GIL.

A line is a contiguous row or column, and line i starts at `flat[i * stride]`. Long lines are
processed one segment at a time, so that the operand that all lines share stays in cache.

Unrolled loops read four lines, `a` to `d`, that are a quarter of the matrix apart. The hardware
prefetcher follows four such streams at full bandwidth, but not four adjacent short lines.

The three product kernels add A · `vectors` to `out`, for A[i, j] = flat[i * `out_stride` + j *
`sum_stride`], which is X or Xᵀ. `vectors` and `out` are C-ordered with K columns. These kernels
allocate nothing, as `jit.get_kernel_pointer` requires.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from dist_logreg._utils.jit import jit_inline, jit_kernel, prefetch_row
from dist_logreg.linalg.simd import (
    broadcast_scalar,
    gather_vector,
    get_lane,
    load_vector,
    store_vector,
    sum_lanes,
)

Array = np.ndarray

SEGMENT_LENGTH = 4096
# `add_product` copies this many rows and columns of `vectors` at a time to its `scratch`.
PACKED_HEIGHT, PACKED_WIDTH = 1024, 12
_OUT_BATCH_LENGTH = 1024  # rows of `out` that stay in cache while all their columns are computed
_PREFETCH_DISTANCE = 16  # elements


@jit_kernel
def run_fused_panels(
    add_matvec: Callable[..., None],
    compute_residuals: Callable[..., float],
    add_rmatvec: Callable[..., None],
    flat: Array,
    row_stride: int,
    column_stride: int,
    theta: Array,
    logits: Array,
    residuals: Array,
    product: Array,
    scratch: Array,
    first_row: int,
    arguments: tuple[Any, ...],
) -> float:
    """Compute z, the residuals r and Xᵀr on each panel of `len(residuals)` rows while in cache."""
    value, height = 0.0, len(residuals)
    for start in range(0, len(logits), height):
        panel, panel_logits = flat[start * row_stride :], logits[start : start + height]
        panel_residuals = residuals[: len(panel_logits)]
        add_matvec(panel, row_stride, column_stride, theta[:-1], panel_logits, scratch)
        value += compute_residuals(panel_logits, panel_residuals, first_row + start, *arguments)
        add_rmatvec(panel, column_stride, row_stride, panel_residuals, product[:-1], scratch)
        for k in range(product.shape[1]):
            residual_sum = 0.0
            for row in range(len(panel_residuals)):
                residual_sum += panel_residuals[row, k]
            product[-1, k] += residual_sum
    return value


@jit_kernel
def add_dot_products(
    flat: Array, out_stride: int, sum_stride: int, vectors: Array, out: Array, scratch: Array
) -> None:
    """For K = 1 and `sum_stride` = 1: out[i] += lineᵢ · vector."""
    quarter = len(out) // 4
    step = quarter * out_stride
    for start in range(0, len(vectors), SEGMENT_LENGTH):
        stop = min(start + SEGMENT_LENGTH, len(vectors))
        vector_stop = stop - stop % 4
        for i in range(quarter):
            a = b = c = d = broadcast_scalar(0.0)
            for j in range(start, vector_stop, 4):
                offset, factor = i * out_stride + j, load_vector(vectors, j)
                a += load_vector(flat, offset) * factor
                b += load_vector(flat, offset + step) * factor
                c += load_vector(flat, offset + 2 * step) * factor
                d += load_vector(flat, offset + 3 * step) * factor
            sums = sum_lanes(a, b, c, d)
            for j in range(vector_stop, stop):
                sums += gather_vector(flat, i * out_stride + j, step) * broadcast_scalar(
                    vectors[j, 0]
                )
            for lane in range(4):
                out[np.uint64(i + lane * quarter), 0] += get_lane(sums, lane)
    for i in range(4 * quarter, len(out)):
        line, accumulator = flat[i * out_stride :], 0.0
        for j in range(len(vectors)):
            accumulator += line[j] * vectors[j, 0]
        out[i, 0] += accumulator


@jit_kernel
def add_scaled_lines(
    flat: Array, out_stride: int, sum_stride: int, vectors: Array, out: Array, scratch: Array
) -> None:
    """For K = 1 and `out_stride` = 1: out += Σ vectors[j] · lineⱼ."""
    quarter = len(vectors) // 4
    step = quarter * sum_stride
    for start in range(0, len(out), SEGMENT_LENGTH):
        stop = min(start + SEGMENT_LENGTH, len(out))
        vector_stop = stop - stop % 4
        for j in range(quarter):
            factors = gather_vector(vectors, j, quarter)
            a, b = broadcast_scalar(get_lane(factors, 0)), broadcast_scalar(get_lane(factors, 1))
            c, d = broadcast_scalar(get_lane(factors, 2)), broadcast_scalar(get_lane(factors, 3))
            for i in range(start, vector_stop, 4):
                offset = j * sum_stride + i
                total = a * load_vector(flat, offset) + b * load_vector(flat, offset + step)
                total += c * load_vector(flat, offset + 2 * step)
                total += d * load_vector(flat, offset + 3 * step)
                store_vector(out, i, load_vector(out, i) + total)
            for i in range(vector_stop, stop):
                accumulator = 0.0
                for lane in range(4):
                    offset = j * sum_stride + lane * step + i
                    accumulator += get_lane(factors, lane) * flat[np.uint64(offset)]
                out[np.uint64(i), 0] += accumulator
    for j in range(4 * quarter, len(vectors)):
        line, factor = flat[j * sum_stride :], vectors[j, 0]
        for i in range(len(out)):
            out[i, 0] += factor * line[i]


@jit_kernel
def add_product(
    flat: Array, out_stride: int, sum_stride: int, vectors: Array, out: Array, scratch: Array
) -> None:
    """For any K and strides. Unlike BLAS, it does not first copy A, which costs more for small K.

    `scratch` is (`PACKED_HEIGHT` or all rows of `vectors`, `PACKED_WIDTH`), and is initialized.
    """
    for start in range(0, len(vectors), len(scratch)):
        packed = scratch[: len(vectors) - start]
        for top in range(0, len(out), _OUT_BATCH_LENGTH):
            matrix = flat[start * sum_stride + top * out_stride :]
            sums = out[top : top + _OUT_BATCH_LENGTH]
            for first in range(0, out.shape[1], PACKED_WIDTH):
                _pack_columns(vectors, start, first, packed)
                if out.shape[1] - first > 8:
                    _multiply_packed(matrix, out_stride, sum_stride, packed, sums, first, 3)
                elif out.shape[1] - first > 4:
                    _multiply_packed(matrix, out_stride, sum_stride, packed, sums, first, 2)
                else:
                    _multiply_packed(matrix, out_stride, sum_stride, packed, sums, first, 1)


@jit_inline
def _pack_columns(vectors: Array, start: int, first: int, packed: Array) -> None:
    """Fill `packed` from `vectors[start:, first:]`. Columns past the last get arbitrary values."""
    for j in range(len(packed)):
        offset = (start + j) * vectors.shape[1] + first
        if offset + PACKED_WIDTH <= vectors.size:
            for k in range(0, PACKED_WIDTH, 4):
                store_vector(packed, j * PACKED_WIDTH + k, load_vector(vectors, offset + k))
        else:
            for k in range(min(PACKED_WIDTH, vectors.shape[1] - first)):
                packed[j, k] = vectors[start + j, first + k]


@jit_inline
def _multiply_packed(
    flat: Array, out_stride: int, sum_stride: int, packed: Array, out: Array, first: int, count: int
) -> None:
    """Add A · `packed` to `count` vectors of columns of `out`, from column `first`.

    Four rows by three vectors fill the registers. Once inlined, unused vectors are eliminated.
    """
    last, quarter = len(out) - 1, (len(out) + 3) // 4
    step, spacing = (4, 1) if out_stride == 1 else (1, quarter)
    for i in range(0, quarter * step, step):
        a, b = i * out_stride, min(i + spacing, last) * out_stride
        c, d = min(i + 2 * spacing, last) * out_stride, min(i + 3 * spacing, last) * out_stride
        au = av = aw = bu = bv = bw = cu = cv = cw = du = dv = dw = broadcast_scalar(0.0)
        for j in range(len(packed)):
            offset, index = j * sum_stride, j * PACKED_WIDTH
            prefetch_row(flat, offset + a + _PREFETCH_DISTANCE)
            u, v = load_vector(packed, index), load_vector(packed, index + 4)
            w = load_vector(packed, index + 8)
            x = broadcast_scalar(flat[np.uint64(offset + a)])
            au, av, aw = au + x * u, av + x * v, aw + x * w
            x = broadcast_scalar(flat[np.uint64(offset + b)])
            bu, bv, bw = bu + x * u, bv + x * v, bw + x * w
            x = broadcast_scalar(flat[np.uint64(offset + c)])
            cu, cv, cw = cu + x * u, cv + x * v, cw + x * w
            x = broadcast_scalar(flat[np.uint64(offset + d)])
            du, dv, dw = du + x * u, dv + x * v, dw + x * w
        _add_to_row(out, i, first, count, au, av, aw)
        _add_to_row(out, i + spacing, first, count, bu, bv, bw)
        _add_to_row(out, i + 2 * spacing, first, count, cu, cv, cw)
        _add_to_row(out, i + 3 * spacing, first, count, du, dv, dw)


@jit_inline
def _add_to_row(out: Array, row: int, first: int, count: int, u: Any, v: Any, w: Any) -> None:
    """Add the first `count` vectors to `out[row, first:]`, as far as those entries exist."""
    if row >= len(out):
        return
    offset, last_vector = row * out.shape[1] + first, u
    if count > 1:
        store_vector(out, offset, load_vector(out, offset) + u)
        last_vector = v
    if count > 2:
        store_vector(out, offset + 4, load_vector(out, offset + 4) + v)
        last_vector = w
    column = first + 4 * (count - 1)
    for lane in range(4):
        if column + lane < out.shape[1]:
            out[np.uint64(row), np.uint64(column + lane)] += get_lane(last_vector, lane)
