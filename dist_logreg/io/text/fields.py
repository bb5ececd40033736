"""Split records into Arrow string columns.

The records' boundaries and field counts are already known. Arrow's CSV reader would find them
again, and takes several times as long.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from dist_logreg._utils.byte_intrinsics import (
    MASK_BYTES,
    ONE,
    WORD_BYTES,
    ZERO,
    count_trailing_zeros,
    load_word,
    match_bytes,
    store_word,
)
from dist_logreg._utils.jit import jit_inline, jit_kernel
from dist_logreg.io.text.bit_masks import find_separators
from dist_logreg.io.text.records import Records

_QUOTE, _LF, _CR = b'"\n\r'
# A tile of rows is copied one column at a time, while it is in cache.
_TILE_BYTES, _MIN_TILE_ROWS = 1 << 16, 32


def split_fields(
    records: Records, separator: int, field_indices: Iterable[int] | None = None
) -> list[pa.Array]:
    """Return the fields at `field_indices` (default: all) as strings, with nulls for empty ones.

    There must be at least one record, and all must have the same number of fields.
    """
    row_count, field_count = len(records.ends), int(records.field_counts[0])
    indices = np.fromiter(range(field_count) if field_indices is None else field_indices, np.uint64)
    separator_count = row_count * (field_count - 1)
    separators = np.empty(separator_count + 2 * int(MASK_BYTES), np.uint32)
    if find_separators(records.data, separator, separators) != separator_count:
        raise AssertionError("the records are not quoted as in RFC 4180")
    bounds = records.data, records.ends, separators[:separator_count].reshape(row_count, -1)

    capacities = _sum_field_lengths(*bounds[1:])
    starts = np.cumsum([0, *(capacities[indices] + int(WORD_BYTES))])  # whole words are copied
    text = np.empty(starts[-1], np.uint8)
    offsets = np.empty((len(indices), row_count + 1), np.int32)
    offsets[:, 0] = 0
    _copy_fields(*bounds, indices, starts, text, offsets)
    validity = np.packbits(offsets[:, 1:] != offsets[:, :-1], axis=1, bitorder="little")
    return [
        pa.Array.from_buffers(
            pa.string(),
            row_count,
            list(map(pa.py_buffer, (is_valid, ends, text[start : start + ends[-1]]))),
        )
        for is_valid, ends, start in zip(validity, offsets, starts, strict=False)
    ]


def _sum_field_lengths(ends: np.ndarray, separators: np.ndarray) -> np.ndarray:
    """Return an upper bound on the total length of each field, from the sums of its offsets."""
    # The sums wrap around, which leaves their differences exact: a batch is shorter than 4 GB.
    line_sums = np.array([ends[:-1].sum() - len(ends), ends.sum()]).astype(np.uint32)
    stops = np.append(np.einsum("ij->j", separators), line_sums[1:])
    return (np.diff(stops, prepend=line_sums[:1]) - np.uint32(len(ends))).astype(np.int64)


@jit_inline
def _get_field_bounds(
    data: np.ndarray, ends: np.ndarray, separators: np.ndarray, row: np.uint64, field: np.uint64
) -> tuple[np.uint64, np.uint64]:
    if field:
        start = np.uint64(separators[row, field - ONE]) + ONE
    else:
        start = np.uint64(ends[row - ONE]) if row else ZERO
    if field < np.uint64(separators.shape[1]):
        return start, np.uint64(separators[row, field])
    stop = np.uint64(ends[row]) - ONE
    return start, stop - np.uint64(stop > start and data[stop] == _LF and data[stop - ONE] == _CR)


@jit_inline
def _has_only_outer_quotes(data: np.ndarray, start: np.uint64, stop: np.uint64) -> bool:
    """Return whether the first quote after the one at `start` is the field's last byte."""
    for index in range(start + ONE, stop, MASK_BYTES):
        quotes = match_bytes(data, index, _QUOTE)
        if quotes:
            return index + count_trailing_zeros(quotes) + ONE == stop
    return False


@jit_inline
def _copy_unquoted(
    data: np.ndarray, start: np.uint64, stop: np.uint64, text: np.ndarray, position: np.uint64
) -> np.uint64:
    """Copy a quoted field without its outer quotes, halving the others. Return its length."""
    index, length = start + ONE, ZERO
    while index < stop:
        is_quote = data[index] == _QUOTE
        is_doubled = is_quote and index + ONE < stop and data[index + ONE] == _QUOTE
        text[position + length] = data[index]
        length += np.uint64(is_doubled or not is_quote)
        index += ONE + np.uint64(is_doubled)
    return length


@jit_inline
def _copy_field(
    data: np.ndarray, start: np.uint64, stop: np.uint64, text: np.ndarray, position: np.uint64
) -> np.uint64:
    """Copy the value of the field `data[start:stop]` to `text[position:]`. Return its length."""
    if data[start] == _QUOTE:
        if not _has_only_outer_quotes(data, start, stop):
            return _copy_unquoted(data, start, stop, text, position)
        start, stop = start + ONE, stop - ONE
    store_word(text, position, load_word(data, start))
    copied = WORD_BYTES
    while copied < stop - start:
        store_word(text, position + copied, load_word(data, start + copied))
        copied += WORD_BYTES
    return stop - start


@jit_kernel
def _copy_fields(
    data: np.ndarray,
    ends: np.ndarray,
    separators: np.ndarray,
    field_indices: np.ndarray,
    starts: np.ndarray,
    text: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Fill Arrow's offsets for each column, whose values begin at `text[starts[column]]`."""
    row_count = np.uint64(len(ends))
    tile_height = np.uint64(max(_MIN_TILE_ROWS, _TILE_BYTES * len(ends) // len(data)))
    for first_row in range(ZERO, row_count, tile_height):
        for column in range(len(field_indices)):
            field, column_start = field_indices[column], np.uint64(starts[column])
            length = np.uint64(offsets[column, first_row])
            for row in range(first_row, min(first_row + tile_height, row_count)):
                start, stop = _get_field_bounds(data, ends, separators, row, field)
                length += _copy_field(data, start, stop, text, column_start + length)
                offsets[column, row + ONE] = length
