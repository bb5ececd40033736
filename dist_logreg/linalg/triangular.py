"""Lower triangles of square matrices. A packed triangle stores its rows consecutively."""

import math

import numpy as np

from dist_logreg._utils.jit import as_read_only, jit_kernel


def pack_lower_triangles(matrices: np.ndarray) -> np.ndarray:
    """Convert shape (..., n, n) to (..., n(n + 1)/2), which halves the bytes of a reduction."""
    *stack_shape, size, _ = matrices.shape
    packed = np.empty((*stack_shape, size * (size + 1) // 2), matrices.dtype)
    for index in np.ndindex(*stack_shape):
        _pack_triangle(as_read_only(matrices[index]), packed[index])
    return packed


def unpack_lower_triangles(packed: np.ndarray) -> np.ndarray:
    """The inverse of `pack_lower_triangles`. The upper triangles are zero."""
    stack_shape, size = packed.shape[:-1], get_unpacked_size(packed)
    matrices = np.zeros((*stack_shape, size, size), packed.dtype)
    for index in np.ndindex(*stack_shape):
        unpack_triangle(as_read_only(packed[index]), 0.0, matrices[index])
    return matrices


def get_unpacked_size(packed: np.ndarray) -> int:
    return math.isqrt(2 * packed.shape[-1])


@jit_kernel
def _pack_triangle(matrix: np.ndarray, packed: np.ndarray) -> None:
    for i in range(len(matrix)):
        row, packed_row = matrix[i], packed[i * (i + 1) // 2 :]
        for j in range(i + 1):
            packed_row[j] = row[j]


@jit_kernel
def unpack_triangle(packed: np.ndarray, constant: float, matrix: np.ndarray) -> None:
    """Write `packed` + `constant` to the lower triangle of `matrix`."""
    for i in range(len(matrix)):
        row, packed_row = matrix[i], packed[i * (i + 1) // 2 :]
        for j in range(i + 1):
            row[j] = packed_row[j] + constant


@jit_kernel
def solve_transposed(lower: np.ndarray, vectors: np.ndarray) -> None:
    """Overwrite each row of `vectors` with L⁻ᵀ · row. Unlike BLAS, it allows mixed precisions."""
    for i in range(len(lower) - 1, -1, -1):
        row = lower[i]
        for k in range(len(vectors)):
            vector = vectors[k]
            vector[i] = solved = vector[i] / row[i]
            for j in range(i):
                vector[j] -= solved * row[j]
