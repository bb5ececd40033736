"""Find the records and fields of well-formed text, from bit masks of 64 bytes at a time.

In such text a byte is inside a quoted field exactly if an odd number of quotes precedes it, so no
state machine is needed. `quoting` handles all other text.
"""

import numpy as np

from dist_logreg._utils.byte_intrinsics import (
    MASK_BYTES,
    ONE,
    ZERO,
    count_bits,
    count_trailing_zeros,
    match_bytes,
)
from dist_logreg._utils.jit import jit_inline, jit_kernel

_QUOTE, _LF, _CR = b'"\n\r'
_LAST_BIT = np.uint64(63)


@jit_inline
def _mask_quoted_bytes(quotes: np.uint64, previous_mask: np.uint64) -> np.uint64:
    """Return the bytes from each opening quote up to, but not including, its closing quote."""
    for shift in (1, 2, 4, 8, 16, 32):
        quotes ^= quotes << np.uint64(shift)
    return quotes ^ (ZERO - (previous_mask >> _LAST_BIT))


@jit_inline
def _mask_line_ends(data: np.ndarray, index: np.uint64) -> np.uint64:
    """Return each LF, and each CR that no LF follows."""
    lone_returns = match_bytes(data, index, _CR) & ~match_bytes(data, index + ONE, _LF)
    return match_bytes(data, index, _LF) | lone_returns


@jit_kernel
def count_lines_and_quotes(data: np.ndarray) -> tuple[int, int]:
    """Count the line ends, including a CR at the end of `data`, and the quotes."""
    line_count = quote_count = ZERO
    for index in range(ZERO, np.uint64(len(data)), MASK_BYTES):
        line_count += count_bits(_mask_line_ends(data, index))
        quote_count += count_bits(match_bytes(data, index, _QUOTE))
    return int(np.int64(line_count)), int(np.int64(quote_count))


@jit_kernel
def scan_lines(
    data: np.ndarray, separator: int, has_quotes: bool, ends: np.ndarray, field_counts: np.ndarray
) -> bool:
    """Fill in each line's end offset and field count. Return whether every line is one record.

    With `has_quotes`, that needs every quote to open a field, to close one, or to be doubled.
    """
    line, field_count = ZERO, ONE
    quoted, delimiters, closing = ZERO, ~ZERO, ZERO  # each of the previous 64 bytes
    for index in range(ZERO, np.uint64(len(data)), MASK_BYTES):
        line_ends = _mask_line_ends(data, index)
        separators = match_bytes(data, index, separator) if separator >= 0 else ZERO
        if has_quotes:
            quotes, was_delimiter = match_bytes(data, index, _QUOTE), delimiters >> _LAST_BIT
            quoted = _mask_quoted_bytes(quotes, quoted)
            delimiters = quotes | separators | line_ends | match_bytes(data, index, _CR)
            invalid = quotes & quoted & ~(delimiters << ONE | was_delimiter)
            was_closing, closing = closing >> _LAST_BIT, quotes & ~quoted
            if invalid | (line_ends & quoted) | ((closing << ONE | was_closing) & ~delimiters):
                return False
            separators &= ~quoted
        while line_ends:
            preceding = line_ends ^ (line_ends - ONE)
            ends[line] = index + count_trailing_zeros(line_ends) + ONE
            field_counts[line] = field_count + count_bits(separators & preceding)
            line, field_count = line + ONE, ONE
            line_ends, separators = line_ends & ~preceding, separators & ~preceding
        field_count += count_bits(separators)
    return True


@jit_kernel
def find_separators(data: np.ndarray, separator: int, offsets: np.ndarray) -> int:
    """Write the offset of each separator outside quotes to `offsets`, and return their number.

    `offsets` needs 64 spare elements. The scan stops early if they are not enough.
    """
    count, quoted = ZERO, ZERO
    for index in range(ZERO, np.uint64(len(data)), MASK_BYTES):
        if count + MASK_BYTES > np.uint64(len(offsets)):
            break
        quoted = _mask_quoted_bytes(match_bytes(data, index, _QUOTE), quoted)
        separators = match_bytes(data, index, separator) & ~quoted
        position, count = count, count + count_bits(separators)
        while position < count:  # in groups, so that the number of iterations is predictable
            for _ in range(8):
                offsets[position] = index + count_trailing_zeros(separators)
                position, separators = position + ONE, separators & (separators - ONE)
    return int(np.int64(count))
