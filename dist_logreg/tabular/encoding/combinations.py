"""The combinations of the levels of several categorical factors, as int64 keys.

A key is a mixed-radix number with one digit for each factor. A factor with n levels has the base
n + 1, because the digit n stands for an unknown level.
"""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from dist_logreg.io.string_index import StringIndex

MAX_KEY_COUNT = 1 << 62
# Up to this many possible keys for each row, an array that is indexed by key beats a hash table.
_MAX_KEYS_PER_ROW = 4


def count_keys(level_counts: Sequence[int]) -> int:
    return math.prod(count + 1 for count in level_counts)


def combine_levels(levels: Sequence[np.ndarray], level_counts: Sequence[int]) -> np.ndarray:
    """Return each row's key, in the narrowest unsigned type that holds every key."""
    keys = levels[0].astype(np.min_scalar_type(count_keys(level_counts)))
    for digits, count in zip(levels[1:], level_counts[1:], strict=True):
        keys *= count + 1
        keys += digits
    return keys


def split_keys(keys: np.ndarray, level_counts: Sequence[int]) -> tuple[np.ndarray, ...]:
    """The inverse of `combine_levels`."""
    return np.unravel_index(keys, [count + 1 for count in level_counts])


def encode_keys(keys: np.ndarray, key_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return unsigned codes, and int64 values for which `values[codes]` equals `keys`."""
    if key_count <= _MAX_KEYS_PER_ROW * len(keys):
        return keys.astype(np.min_scalar_type(key_count), copy=False), np.arange(key_count)
    index = StringIndex(view_as_strings(keys))
    return index.codes.view(np.uint32), keys[index.first_indices].astype(np.int64)


def view_as_strings(keys: np.ndarray) -> pa.Array:
    """Return the 8 bytes of each key, which `StringIndex` holds in its table as they are."""
    buffers = np.arange(0, 8 * len(keys) + 1, 8), np.ascontiguousarray(keys, np.int64)
    return pa.LargeStringArray.from_buffers(len(keys), *map(pa.py_buffer, buffers))
