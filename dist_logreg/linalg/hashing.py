"""Checksums of a matrix that depend on neither its storage type nor its partitioning.

Each non-zero entry is hashed with its row and column index, and the hashes are summed modulo 2⁶⁴.
Stored checkpoints depend on every detail of this.
"""

from typing import Any

import numpy as np

from dist_logreg._utils.jit import as_read_only, jit_inline, jit_kernel

_ROW_MULTIPLIER, _COLUMN_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD1B54A32D192ED03)
_FIRST_MIX_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_SECOND_MIX_MULTIPLIER = np.uint64(0x94D049BB133111EB)


def as_hash_input(values: np.ndarray) -> np.ndarray:
    """Return `values` in the one dtype and layout for which the kernels are compiled."""
    return as_read_only(np.require(values, float, ["C", "A"]))


@jit_inline
def hash_entry(value: float, row: int, column: int) -> Any:
    # Every NaN hashes alike, whatever its payload.
    bits = np.float64(value).view(np.uint64) if value == value else _ROW_MULTIPLIER
    position = np.uint64(row) * _ROW_MULTIPLIER + np.uint64(column) * _COLUMN_MULTIPLIER
    mixed = (bits ^ (bits >> np.uint64(32)) ^ position) * _FIRST_MIX_MULTIPLIER
    mixed = (mixed ^ (mixed >> np.uint64(29))) * _SECOND_MIX_MULTIPLIER
    return mixed ^ (mixed >> np.uint64(32)) if value != 0 else np.uint64(0)


@jit_kernel
def hash_dense(values: np.ndarray, first_row: int, first_column: int) -> Any:
    checksum = np.uint64(0)
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            checksum += hash_entry(values[i, j], first_row + i, first_column + j)
    return checksum


@jit_kernel
def hash_csr(
    values: np.ndarray, indices: np.ndarray, indptr: np.ndarray, first_row: int, first_column: int
) -> Any:
    checksum = np.uint64(0)
    for i in range(len(indptr) - 1):
        for entry in range(indptr[i], indptr[i + 1]):
            checksum += hash_entry(values[entry], first_row + i, first_column + indices[entry])
    return checksum
