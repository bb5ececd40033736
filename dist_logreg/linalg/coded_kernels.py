"""Compiled loops over lines of integer codes, none of which holds the GIL.

Line j starts at `flat[j * stride]`. Its code c in row i means a 1 in column `starts[j]` + c, or no
entry (a gap) if c equals `counts[j]`, which requires `has_gaps`. `starts` and `counts` are uint64,
so numba omits its check for negative indices. Operands with K columns are C-ordered.

A product reads a few lines at a time, so that only their part of θ has to be in cache. Unrolling
over three lines overlaps their cache misses, and the dependent additions to a frequent column.
"""

from typing import Any

import numpy as np

from dist_logreg._utils.jit import jit_inline, jit_kernel
from dist_logreg.linalg.simd import add_scaled_row

Array = np.ndarray

_SEGMENT_SIZE = 1 << 12  # entries of the per-row operand that stay in the L1 cache
_FACTORS = np.array([0.0, 1.0])


@jit_inline
def _locate_entry(start: Any, count: Any, code: Any, has_gaps: bool) -> tuple[Any, float]:
    """Return the entry's column and value. A gap is a zero in the line's last column.

    A selection would compile to a branch, which gaps make unpredictable. The compiler moves the
    test of `has_gaps` out of the loop.
    """
    if not has_gaps:
        return start + code, 1.0
    is_entry = np.uint64(code < count)
    return start + code + is_entry - np.uint64(1), _FACTORS[is_entry]


@jit_inline
def _gather_entry(coef: Array, start: Any, count: Any, code: Any, has_gaps: bool) -> float:
    column, value = _locate_entry(start, count, code, has_gaps)
    return value * coef[column]


@jit_inline
def _scatter_entry(
    out: Array, start: Any, count: Any, code: Any, has_gaps: bool, residual: float
) -> None:
    column, value = _locate_entry(start, count, code, has_gaps)
    out[column] += value * residual


@jit_kernel
def add_single_matvec(
    flat: Array, stride: int, starts: Array, counts: Array, has_gaps: bool, coef: Array, out: Array
) -> None:
    unrolled_count = len(starts) - len(starts) % 3
    for j in range(0, unrolled_count, 3):
        a, b, c = flat[j * stride :], flat[(j + 1) * stride :], flat[(j + 2) * stride :]
        start_a, start_b, start_c = starts[j], starts[j + 1], starts[j + 2]
        count_a, count_b, count_c = counts[j], counts[j + 1], counts[j + 2]
        for i in range(len(out)):
            out[i] += (
                _gather_entry(coef, start_a, count_a, a[i], has_gaps)
                + _gather_entry(coef, start_b, count_b, b[i], has_gaps)
                + _gather_entry(coef, start_c, count_c, c[i], has_gaps)
            )
    for j in range(unrolled_count, len(starts)):
        line, start, count = flat[j * stride :], starts[j], counts[j]
        for i in range(len(out)):
            out[i] += _gather_entry(coef, start, count, line[i], has_gaps)


@jit_kernel
def add_single_rmatvec(
    flat: Array,
    stride: int,
    starts: Array,
    counts: Array,
    has_gaps: bool,
    residuals: Array,
    out: Array,
) -> None:
    unrolled_count = len(starts) - len(starts) % 3
    for j in range(0, unrolled_count, 3):
        a, b, c = flat[j * stride :], flat[(j + 1) * stride :], flat[(j + 2) * stride :]
        start_a, start_b, start_c = starts[j], starts[j + 1], starts[j + 2]
        count_a, count_b, count_c = counts[j], counts[j + 1], counts[j + 2]
        for i in range(len(residuals)):
            residual = residuals[i]
            _scatter_entry(out, start_a, count_a, a[i], has_gaps, residual)
            _scatter_entry(out, start_b, count_b, b[i], has_gaps, residual)
            _scatter_entry(out, start_c, count_c, c[i], has_gaps, residual)
    for j in range(unrolled_count, len(starts)):
        line, start, count = flat[j * stride :], starts[j], counts[j]
        for i in range(len(residuals)):
            _scatter_entry(out, start, count, line[i], has_gaps, residuals[i])


@jit_kernel
def add_masked_matvec(
    flat: Array, stride: int, starts: Array, counts: Array, has_gaps: bool, coef: Array, out: Array
) -> None:
    """As `add_single_matvec`, by one vectorized comparison of the uint8 line for each column."""
    for first_row in range(0, len(out), _SEGMENT_SIZE):
        segment = out[first_row : first_row + _SEGMENT_SIZE]
        for j in range(len(starts)):
            line = flat[j * stride + first_row :]
            for index in range(counts[j]):
                code, value = np.uint8(index), coef[starts[j] + index]
                for i in range(len(segment)):
                    segment[i] += value if line[i] == code else 0.0


@jit_kernel
def add_masked_rmatvec(
    flat: Array,
    stride: int,
    starts: Array,
    counts: Array,
    has_gaps: bool,
    residuals: Array,
    out: Array,
) -> None:
    """As `add_single_rmatvec`, by one vectorized comparison of the uint8 line for each column."""
    for first_row in range(0, len(residuals), _SEGMENT_SIZE):
        segment = residuals[first_row : first_row + _SEGMENT_SIZE]
        for j in range(len(starts)):
            line = flat[j * stride + first_row :]
            for index in range(counts[j]):
                code, total = np.uint8(index), 0.0
                for i in range(len(segment)):
                    residual = segment[i]
                    total += residual if line[i] == code else 0.0
                out[starts[j] + index] += total


@jit_kernel
def add_matvec(
    flat: Array, stride: int, starts: Array, counts: Array, has_gaps: bool, coef: Array, out: Array
) -> None:
    for j in range(len(starts)):
        line, start, count = flat[j * stride :], starts[j], counts[j]
        for i in range(len(out)):
            if line[i] < count:
                add_scaled_row(out, i, 1.0, coef, np.int64(start + line[i]))


@jit_kernel
def add_rmatvec(
    flat: Array,
    stride: int,
    starts: Array,
    counts: Array,
    has_gaps: bool,
    residuals: Array,
    out: Array,
) -> None:
    for j in range(len(starts)):
        line, start, count = flat[j * stride :], starts[j], counts[j]
        for i in range(len(residuals)):
            if line[i] < count:
                add_scaled_row(out, np.int64(start + line[i]), 1.0, residuals, i)


@jit_kernel
def add_to_columns(
    flat: Array,
    stride: int,
    starts: Array,
    counts: Array,
    has_gaps: bool,
    row_count: int,
    increment: float,
    out: Array,
) -> None:
    """For each entry, add `increment` to its column of `out`, which may be a boolean mask."""
    for j in range(len(starts)):
        line, start, count = flat[j * stride :], starts[j], counts[j]
        for i in range(row_count):
            column, value = _locate_entry(start, count, line[i], has_gaps)
            out[column] += value * increment


@jit_kernel
def compress_rows(
    columns: Array,
    values: Array,
    value_lines: Array,
    constants: Array,
    column_count: int,
    data: Array,
    indices: Array,
    indptr: Array,
) -> None:
    """Fill CSR's `data`, `indices` and `indptr[1:]` for `columns` of shape (lines, rows).

    Line j has the values `values[value_lines[j]]`, or `constants[j]` if that index is negative.
    Entries that are zero, or whose column is `column_count`, are omitted. They are written and then
    overwritten, which avoids a branch, so `data` and `indices` need one spare element.
    """
    position = 0
    for i in range(columns.shape[1]):
        for j in range(len(columns)):
            value = values[value_lines[j], i] if value_lines[j] >= 0 else constants[j]
            data[position], indices[position] = value, columns[j, i]
            position += (value != 0) & (columns[j, i] < column_count)
        indptr[i + 1] = position
