"""Compiled loops for the moments, magnitudes and Gram matrix of a dense matrix.

Lines and segments are as in `dense_kernels`.
"""

from collections.abc import Callable

import numpy as np

from dist_logreg._utils.jit import jit_kernel, prefetch_row, rough_log2
from dist_logreg.linalg.dense_kernels import SEGMENT_LENGTH

Array = np.ndarray

# The row-major moments are summed over this many rows at a time, which limits the rounding error.
_MOMENT_BATCH_LENGTH = 1024
# The start of a sampled row is prefetched, after which the hardware prefetcher takes over.
_MAX_PREFETCH_LENGTH = 128


@jit_kernel
def add_row_major_moments(
    flat: Array, stride: int, weights: Array, shift: Array, out: Array, scratch: Array
) -> None:
    """Add Σ weight·u and Σ weight·u² to `out` (d, 2, 1), for u = x − `shift` and K = 1.

    `scratch` is (2, segment length), and holds zeros.
    """
    first, second = scratch[0], scratch[1]
    factors = weights.reshape(-1)
    for start in range(0, len(shift), SEGMENT_LENGTH):
        lines, center = flat[start:], shift[start : start + SEGMENT_LENGTH]
        for first_row in range(0, len(factors), _MOMENT_BATCH_LENGTH):
            last = min(first_row + _MOMENT_BATCH_LENGTH, len(factors)) - 1
            half = (last - first_row) // 2 + 1
            for i in range(first_row, first_row + half):
                a, b = lines[i * stride :], lines[min(i + half, last) * stride :]
                fa, fb = factors[i], factors[i + half] if i + half <= last else 0.0
                for j in range(len(center)):
                    shifted_a, shifted_b = a[j] - center[j], b[j] - center[j]
                    first[j] += fa * shifted_a + fb * shifted_b
                    second[j] += fa * shifted_a * shifted_a + fb * shifted_b * shifted_b
            for j in range(len(center)):
                out[start + j, 0, 0] += first[j]
                out[start + j, 1, 0] += second[j]
                first[j] = second[j] = 0.0


@jit_kernel
def add_row_major_powers(
    add_rmatvec: Callable[..., None],
    flat: Array,
    stride: int,
    weights: Array,
    shift: Array,
    out: Array,
    powers: Array,
    scratch: Array,
) -> None:
    """As `add_row_major_moments` for any K, as products with the interleaved u and u².

    `powers` receives those of one batch of rows and columns.
    """
    height, width = powers.shape
    for first_row in range(0, len(weights), height):
        factors = weights[first_row : first_row + height]
        for start in range(0, len(shift), width // 2):
            center = shift[start : start + width // 2]
            for i in range(len(factors)):
                line, row = flat[(first_row + i) * stride + start :], powers[i]
                for j in range(len(center)):
                    shifted = line[j] - center[j]
                    row[2 * j], row[2 * j + 1] = shifted, shifted * shifted
            sums = out[2 * start : 2 * (start + len(center))]
            add_rmatvec(powers.reshape(-1), 1, width, factors, sums, scratch)


@jit_kernel
def add_column_major_moments(
    flat: Array, stride: int, weights: Array, shift: Array, out: Array, scratch: Array
) -> None:
    """As `add_row_major_moments` for any K, where the lines are columns."""
    for start in range(0, len(weights), SEGMENT_LENGTH):
        segment = weights[start : start + SEGMENT_LENGTH]
        for k in range(len(scratch)):
            for i in range(len(segment)):
                scratch[k, i] = segment[i, k]
        for j in range(len(shift)):
            line, center = flat[start + j * stride :], shift[j]
            for k in range(len(scratch)):
                factors, first, second = scratch[k], 0.0, 0.0
                for i in range(len(segment)):
                    shifted = line[i] - center
                    first += factors[i] * shifted
                    second += factors[i] * shifted * shifted
                out[j, 0, k] += first
                out[j, 1, k] += second


@jit_kernel
def add_row_major_magnitudes(
    flat: Array, stride: int, row_count: int, shift: Array, log_sums: Array, counts: Array
) -> None:
    for start in range(0, len(shift), SEGMENT_LENGTH):
        center = shift[start : start + SEGMENT_LENGTH]
        segment_sums, segment_counts = log_sums[start:], counts[start:]
        for i in range(row_count):
            offset = np.uint64(start + i * stride)
            for j in range(np.uint64(len(center))):
                magnitude = abs(flat[offset + j] - center[j])
                count = np.float64(magnitude > 0)  # a condition would compile to a masked store
                segment_sums[j] += count * rough_log2(magnitude)
                segment_counts[j] += count


@jit_kernel
def add_column_major_magnitudes(
    flat: Array, stride: int, row_count: int, shift: Array, log_sums: Array, counts: Array
) -> None:
    for j in range(len(shift)):
        line, log_sum, count = flat[j * stride :], 0.0, 0.0
        for i in range(row_count):
            magnitude = abs(line[i] - shift[j])
            log_sum += rough_log2(magnitude) if magnitude > 0 else 0.0
            count += 1.0 if magnitude > 0 else 0.0
        log_sums[j] += log_sum
        counts[j] += count


@jit_kernel
def add_gram_batches(
    syrk: Callable[..., None],
    syrk_scalars: tuple[Array, ...],
    flat: Array,
    row_offsets: Array,
    column_offsets: Array,
    is_contiguous: bool,
    weights: Array,
    shift: Array,
    batch: Array,
    gram: Array,
) -> None:
    """Add Σ weight·uuᵀ to `gram`, for u = (flat[row offset + `column_offsets`] − shift, 1).

    The offsets are unsigned, and `is_contiguous` means that `column_offsets` is 0, 1, 2, ...
    `batch` receives √weight · u for one call of `syrk`, which is from `blas.prepare_syrk`.
    """
    column_count = len(column_offsets)
    upper, untransposed, size, depth, one = syrk_scalars
    for start in range(0, len(weights), len(batch)):
        depth[0] = min(len(batch), len(weights) - start)
        for i in range(depth[0]):
            offset, factor = row_offsets[start + i], np.sqrt(weights[start + i])
            if is_contiguous:
                later_offset = row_offsets[min(start + i + 2, len(weights) - 1)]
                for j in range(0, min(column_count, _MAX_PREFETCH_LENGTH), 8):
                    prefetch_row(flat, later_offset + np.uint64(j))
                for j in range(column_count):
                    batch[i, j] = (flat[offset + np.uint64(j)] - shift[j]) * factor
            else:
                for j in range(column_count):
                    batch[i, j] = (flat[offset + column_offsets[j]] - shift[j]) * factor
            batch[i, column_count] = factor
        syrk(
            upper.ctypes, untransposed.ctypes, size.ctypes, depth.ctypes,
            one.ctypes, batch.ctypes, size.ctypes, one.ctypes, gram.ctypes, size.ctypes,
        )  # fmt: skip
