"""The form in which a slice of a float64 vector travels between shards.

Zeros are replaced with a bit mask where that is smaller. This shortens a gradient to the columns
that a shard's rows touch, and θ under L1 to its support, with no loss. A caller that needs only an
approximation can also halve the rest by rounding it to float32.
"""

from typing import NamedTuple

import numpy as np

from dist_logreg._utils.jit import as_read_only, jit_kernel

# With more non-zeros, applying a mask takes longer than sending the zeros.
_MAX_MASKED_DENSITY = 0.8
MIN_MASKED_SIZE = 1 << 12


class PackedSlice(NamedTuple):
    values: np.ndarray  # flattened; only those whose bit is set if there is a `bit_mask`
    bit_mask: np.ndarray | None
    shape: tuple[int, ...]  # without the intercept
    intercept: np.ndarray  # the rows for the intercept, one or none. They are never rounded.

    def accumulate_slice(self, rows: np.ndarray, intercept: np.ndarray) -> None:
        """Add the slice to the C-contiguous `rows`, and its last row to `intercept`."""
        flat = rows.reshape(-1)
        intercept += self.intercept
        if self.bit_mask is None:
            flat += self.values
        else:
            mask = np.unpackbits(self.bit_mask, count=len(flat)).view(bool)
            _add_masked(as_read_only(np.require(self.values, requirements="A")), mask, flat)


def pack_slice(
    rows: np.ndarray,
    intercept: np.ndarray,
    may_round: bool,
    required_rows: np.ndarray | None = None,
) -> PackedSlice:
    """Pack `rows`. Those for which the mask `required_rows` is false may arrive as zeros."""
    flat, dtype, bit_mask = rows.ravel(), np.float32 if may_round else np.float64, None
    if flat.size >= MIN_MASKED_SIZE:
        mask = flat != 0
        if required_rows is not None:
            mask &= required_rows if flat.size == len(rows) else required_rows.repeat(rows[0].size)
        if (count := np.count_nonzero(mask)) <= _MAX_MASKED_DENSITY * flat.size:
            # The last entry is padding, so that neither kernel needs a branch.
            values, bit_mask = np.empty(count + 1, dtype), np.packbits(mask)
            _take_masked(as_read_only(flat), mask, values)
    if bit_mask is None:
        values = flat.astype(dtype, copy=False)
    if may_round and np.isinf(values).any():
        return pack_slice(rows, intercept, False, required_rows)
    return PackedSlice(values, bit_mask, rows.shape, intercept.copy())


@jit_kernel
def _take_masked(flat: np.ndarray, mask: np.ndarray, values: np.ndarray) -> None:
    count = np.uint64(0)
    for index in range(len(flat)):
        values[count] = flat[index]
        count += np.uint64(mask[index])
    values[count] = 0


@jit_kernel
def _add_masked(values: np.ndarray, mask: np.ndarray, flat: np.ndarray) -> None:
    count, padding_index = np.uint64(0), np.uint64(len(values) - 1)
    for index in range(len(flat)):
        is_set = np.uint64(mask[index])
        flat[index] += values[padding_index + is_set * (count - padding_index)]
        count += is_set
