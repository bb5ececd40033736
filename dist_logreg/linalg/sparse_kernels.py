"""Compiled loops over the arrays of a CSR matrix, none of which holds the GIL.

`indices` and `indptr` are unsigned, and `indptr` may cover only some of the rows. With
`prefetches`, a loop requests the operand of later entries, so that its cache misses overlap.
"""

import numpy as np

from dist_logreg._utils.jit import jit_inline, jit_kernel, prefetch_row, rough_log2
from dist_logreg.linalg.simd import (
    LANE_COUNT,
    add_scaled_row,
    broadcast_scalar,
    load_vector,
    store_vector,
)

Array = np.ndarray

_PREFETCH_DISTANCE = np.uint64(160)  # entries
_ROW_PREFETCH_DISTANCE = np.uint64(24)  # for several outputs, where each entry takes longer
_MAX_CACHED_SIZE = 1 << 17  # an operand with several outputs is prefetched if it has more elements
_MAX_GROUP_LENGTH = 6 * LANE_COUNT


@jit_inline
def _has_lookahead(indices: Array, stop: int) -> np.bool:
    """Return whether an entry exists `_PREFETCH_DISTANCE` after each entry before `stop`."""
    return stop + _PREFETCH_DISTANCE <= np.uint64(len(indices))


@jit_inline
def _prefetch_range(flat: Array, start: int, length: int) -> None:
    """Prefetch up to four cache lines of a range. A loop would cost more than the arithmetic."""
    prefetch_row(flat, start)
    prefetch_row(flat, start + length - 1)
    if length > 8:
        prefetch_row(flat, start + 8)
    if length > 16:
        prefetch_row(flat, start + 16)


@jit_kernel
def add_single_matvec(
    values: Array, indices: Array, indptr: Array, prefetches: bool, coef: Array, out: Array
) -> None:
    for row in range(len(out)):
        looks_ahead = prefetches and _has_lookahead(indices, indptr[row + 1])
        accumulator = 0.0
        for entry in range(indptr[row], indptr[row + 1]):
            if looks_ahead:
                prefetch_row(coef, indices[entry + _PREFETCH_DISTANCE])
            accumulator += values[entry] * coef[indices[entry]]
        out[row] += accumulator


@jit_kernel
def add_single_rmatvec(
    values: Array, indices: Array, indptr: Array, prefetches: bool, residuals: Array, out: Array
) -> None:
    for row in range(len(residuals)):
        looks_ahead = prefetches and _has_lookahead(indices, indptr[row + 1])
        residual = residuals[row]
        for entry in range(indptr[row], indptr[row + 1]):
            if looks_ahead:
                prefetch_row(out, indices[entry + _PREFETCH_DISTANCE])
            out[indices[entry]] += values[entry] * residual


@jit_kernel
def add_narrow_matvec(
    values: Array, indices: Array, indptr: Array, coef: Array, out: Array
) -> None:
    """For two or three outputs. With two, the middle sum duplicates the last."""
    flat, last = coef.reshape(-1), np.uint64(out.shape[1] - 1)
    for row in range(len(out)):
        looks_ahead = len(flat) > _MAX_CACHED_SIZE and _has_lookahead(indices, indptr[row + 1])
        first_sum, middle_sum, last_sum = out[row, 0], out[row, 1], out[row, last]
        for entry in range(indptr[row], indptr[row + 1]):
            if looks_ahead:
                prefetch_row(coef, indices[entry + _PREFETCH_DISTANCE])
            value, column = values[entry], indices[entry]
            first_sum += value * coef[column, 0]
            middle_sum += value * coef[column, 1]
            last_sum += value * coef[column, last]
        out[row, 0], out[row, 1], out[row, last] = first_sum, middle_sum, last_sum


@jit_kernel
def add_wide_matvec(values: Array, indices: Array, indptr: Array, coef: Array, out: Array) -> None:
    """For at least `LANE_COUNT` outputs, whose sums stay in registers in groups of six vectors.

    A group's last vector overlaps the previous one, so there is no scalar remainder. The branches
    on its position are predictable, and let one compilation serve every number of outputs.
    """
    flat, width = coef.reshape(-1), out.shape[1]
    for row in range(len(out)):
        looks_ahead = len(flat) > _MAX_CACHED_SIZE and _has_lookahead(indices, indptr[row + 1])
        start = 0
        while start < width:
            length, target = width - start, row * width + start
            if length > _MAX_GROUP_LENGTH:  # leave at least one vector for the next group
                length = min(_MAX_GROUP_LENGTH, length - LANE_COUNT)
            last = length - LANE_COUNT
            sum0 = sum1 = sum2 = sum3 = sum4 = last_sum = broadcast_scalar(0.0)
            for entry in range(indptr[row], indptr[row + 1]):
                if looks_ahead:
                    later_column = np.int64(indices[entry + _ROW_PREFETCH_DISTANCE])
                    _prefetch_range(flat, later_column * width + start, length)
                value = broadcast_scalar(values[entry])
                source = np.int64(indices[entry]) * width + start
                last_sum += value * load_vector(flat, source + last)
                if last > 0:
                    sum0 += value * load_vector(flat, source)
                if last > 4:
                    sum1 += value * load_vector(flat, source + 4)
                if last > 8:
                    sum2 += value * load_vector(flat, source + 8)
                if last > 12:
                    sum3 += value * load_vector(flat, source + 12)
                if last > 16:
                    sum4 += value * load_vector(flat, source + 16)
            last_sum += load_vector(out, target + last)
            for offset in range(target, target + last, LANE_COUNT):
                store_vector(out, offset, load_vector(out, offset) + sum0)
                sum0, sum1, sum2, sum3 = sum1, sum2, sum3, sum4
            store_vector(out, target + last, last_sum)
            start += length


@jit_kernel
def add_rmatvec(values: Array, indices: Array, indptr: Array, residuals: Array, out: Array) -> None:
    flat = out.reshape(-1)
    for row in range(len(residuals)):
        looks_ahead = len(flat) > _MAX_CACHED_SIZE and _has_lookahead(indices, indptr[row + 1])
        for entry in range(indptr[row], indptr[row + 1]):
            if looks_ahead:
                later_column = np.int64(indices[entry + _ROW_PREFETCH_DISTANCE])
                _prefetch_range(flat, later_column * out.shape[1], out.shape[1])
            add_scaled_row(out, np.int64(indices[entry]), values[entry], residuals, row)


@jit_kernel
def add_single_moments(
    values: Array, indices: Array, indptr: Array, prefetches: bool, weights: Array, out: Array
) -> None:
    for row in range(len(weights)):
        looks_ahead = prefetches and _has_lookahead(indices, indptr[row + 1])
        weight = weights[row, 0]
        for entry in range(indptr[row], indptr[row + 1]):
            if looks_ahead:
                prefetch_row(out, indices[entry + _PREFETCH_DISTANCE])
            value, column = np.float64(values[entry]), indices[entry]
            out[column, 0, 0] += weight * value
            out[column, 1, 0] += weight * value * value


@jit_kernel
def add_moments(values: Array, indices: Array, indptr: Array, weights: Array, out: Array) -> None:
    """`out` is (2d, K), with the two moments of each column in consecutive rows."""
    flat = out.reshape(-1)
    for row in range(len(weights)):
        looks_ahead = len(flat) > _MAX_CACHED_SIZE and _has_lookahead(indices, indptr[row + 1])
        for entry in range(indptr[row], indptr[row + 1]):
            if looks_ahead:
                later_column = np.int64(indices[entry + _ROW_PREFETCH_DISTANCE])
                _prefetch_range(flat, 2 * later_column * out.shape[1], out.shape[1])
                _prefetch_range(flat, (2 * later_column + 1) * out.shape[1], out.shape[1])
            value, column = np.float64(values[entry]), np.int64(indices[entry])
            add_scaled_row(out, 2 * column, value, weights, row)
            add_scaled_row(out, 2 * column + 1, value * value, weights, row)


@jit_kernel
def add_magnitudes(
    values: Array, indices: Array, indptr: Array, prefetches: bool, log_sums: Array, counts: Array
) -> None:
    for entry in range(indptr[0], indptr[-1]):
        if prefetches and _has_lookahead(indices, entry + np.uint64(1)):
            prefetch_row(log_sums, indices[entry + _PREFETCH_DISTANCE])
        value, column = values[entry], indices[entry]
        log_sums[column] += rough_log2(abs(value)) if value else 0.0
        counts[column] += value != 0


@jit_kernel
def mark_columns(indices: Array, indptr: Array, mask: Array) -> None:
    for entry in range(indptr[0], indptr[-1]):
        mask[indices[entry]] = True


@jit_kernel
def take_columns(
    values: Array,
    indices: Array,
    indptr: Array,
    prefetches: bool,
    column_map: Array,
    new_values: Array,
    new_indices: Array,
    new_indptr: Array,
) -> None:
    nnz = np.uint64(0)
    for row in range(len(indptr) - 1):
        looks_ahead = prefetches and _has_lookahead(indices, indptr[row + 1])
        for entry in range(indptr[row], indptr[row + 1]):
            if looks_ahead:
                prefetch_row(column_map, indices[entry + _PREFETCH_DISTANCE])
            # Written even if the column is dropped: a branch here would often be mispredicted.
            new_column = column_map[indices[entry]]
            new_values[nnz], new_indices[nnz] = values[entry], new_column
            nnz += np.uint64(new_column >= 0)
        new_indptr[row + 1] = nnz


@jit_kernel
def add_gram(values: Array, indices: Array, indptr: Array, weights: Array, gram: Array) -> None:
    last = len(gram) - 1
    for row in range(len(weights)):
        gram[last, last] += weights[row]
        for entry in range(indptr[row], indptr[row + 1]):
            column, weighted = indices[entry], weights[row] * values[entry]
            gram[last, column] += weighted
            gram[column, column] += weighted * values[entry]
            for previous_entry in range(indptr[row], entry):
                other = indices[previous_entry]
                # Duplicate entries of one column contribute their product in both orders.
                product = weighted * values[previous_entry] * (2.0 if other == column else 1.0)
                gram[max(column, other), min(column, other)] += product


@jit_kernel
def split_columns(
    values: Array,
    indices: Array,
    indptr: Array,
    parts: Array,
    first_columns: Array,
    new_values: Array,
    new_indices: Array,
    new_indptr: Array,
) -> None:
    """Sort the entries stably by `parts[column]`. `new_indptr` has one row for each part."""
    counts = np.zeros(len(first_columns) + 1, np.uint64)
    for entry in range(indptr[0], indptr[-1]):
        counts[parts[indices[entry]] + 1] += np.uint64(1)
    cursors = np.cumsum(counts)
    for row in range(len(indptr)):
        for part in range(len(first_columns)):
            new_indptr[part, row] = cursors[part]
        for entry in range(indptr[row], indptr[min(row + 1, len(indptr) - 1)]):
            index = parts[indices[entry]]
            cursor = cursors[index]
            new_values[cursor] = values[entry]
            new_indices[cursor] = np.int64(indices[entry]) - first_columns[index]
            cursors[index] = cursor + np.uint64(1)
