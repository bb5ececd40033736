"""Find the record boundaries of delimited text, under three quoting styles.

A file has a preferred style, detected from its first bytes. A record that is invalid in that style
is parsed in the other two, so the result does not depend on where a file's first quote occurs.
Records are then converted to RFC 4180, the only style that `fields` splits.
"""

from typing import NamedTuple

import numpy as np

from dist_logreg._utils.jit import jit_inline, jit_kernel
from dist_logreg.io.text import bit_masks

MAX_RECORD_BYTES = 64 << 20

# Quoting styles. A quote inside a quoted field is written "" (DOUBLED, RFC 4180) or \" (ESCAPED,
# Spark). With LITERAL no field is quoted, and a quote is an ordinary character.
DOUBLED, ESCAPED, LITERAL = range(3)

# Bit flags of a record.
UNCLOSED = 1 << 0  # a quoted field has no valid closing quote
NEEDS_REWRITE = 1 << 1  # the record is not valid in RFC 4180
_INCOMPLETE = 1 << 2  # the record continues after the end of the buffer
_TEXT_AFTER_QUOTE = 1 << 3  # such as "a" b
_MERGES_ROWS = 1 << 4  # the record has several lines, and each is a complete row
QUOTED = 1 << 5  # the record has a quoted field
NEEDS_QUOTES = 1 << 6  # a quoted field contains a separator, a line end or a quote
INNER_QUOTE = 1 << 7  # an unquoted field contains a quote
INVALID = UNCLOSED | _TEXT_AFTER_QUOTE | _MERGES_ROWS

_QUOTE, _BACKSLASH, _LF, _CR, _SPACE, _TAB, _MINUS, _ZERO, _NINE = b'"\\\n\r \t-09'
_ONE = np.uint64(1)  # unsigned indices avoid numba's check for negative ones


class Dialect(NamedTuple):
    """A file's quoting convention."""

    style: int = DOUBLED  # tried first for each record
    requires_quoting: bool = False  # the file uses quoted fields, so LITERAL never applies
    field_count: int = 0  # of a valid record; 0 if unknown


class RecordScan(NamedTuple):
    """Arrays with one element for each complete record of a buffer."""

    ends: np.ndarray  # the offset after the record's line end
    line_offsets: np.ndarray  # the line count before the record; an extra element has the total
    field_counts: np.ndarray
    styles: np.ndarray
    flags: np.ndarray


def scan_records(
    data: np.ndarray,
    separator: int,
    dialect: Dialect,
    is_last: bool,
    tries_all_styles: bool = True,
) -> RecordScan:
    """Find the complete records in the bytes `data`, which must start at a record.

    With `is_last`, `data` ends the file and must end in a line feed. A negative `separator`
    disables quoting. Without `tries_all_styles`, only `dialect.style` is used, and `flags` is
    complete; otherwise it has only those that reading needs.
    """
    line_count, quote_count = bit_masks.count_lines_and_quotes(data)
    has_quotes = separator >= 0 and quote_count > 0
    has_bounded_records = len(data) <= MAX_RECORD_BYTES
    if not has_quotes or (
        tries_all_styles and has_bounded_records and _is_doubled_style(data, dialect)
    ):
        ends, field_counts = np.empty((2, line_count), np.int64)
        is_valid = bit_masks.scan_lines(data, separator, has_quotes, ends, field_counts)
        if is_valid and not (has_quotes and (field_counts != dialect.field_count).any()):
            count = line_count - int(len(data) > 0 and data[-1] == _CR)  # an LF may follow
            no_flags = np.zeros(count, np.uint8)
            return RecordScan(
                ends[:count], np.arange(count + 1), field_counts[:count], no_flags, no_flags
            )
    arguments = *dialect, is_last, tries_all_styles, line_count
    return RecordScan(*_scan_records(data, separator, *arguments))


def _is_doubled_style(data: np.ndarray, dialect: Dialect) -> bool:
    return dialect.style == DOUBLED or (dialect.style == ESCAPED and _BACKSLASH not in data)


@jit_inline
def _is_line_end(data: np.ndarray, index: np.uint64) -> bool:
    """Return whether `index` is at LF or a lone CR. A final CR may precede an LF, so it is not."""
    if data[index] != _CR:
        return bool(data[index] == _LF)
    return bool(index + _ONE < np.uint64(len(data)) and data[index + _ONE] != _LF)


@jit_inline
def _parse_record(
    data: np.ndarray, start: int, separator: int, style: int, is_last: bool
) -> tuple[int, int, int, int]:
    """Return the end, field count, line count and flags of the record at `start`."""
    record_start, index, size = np.uint64(start), np.uint64(start), np.uint64(len(data))
    field_count, line_count, flags = 1, 1, 0
    while index < size:
        byte = data[index]
        field_count += byte == separator
        if (byte > _CR) & (byte != _QUOTE):
            index += _ONE
            continue
        if byte != _QUOTE:
            if _is_line_end(data, index):
                return int(np.int64(index + _ONE)), field_count, line_count, flags
            index += _ONE
            continue
        field_start = index
        while field_start > record_start and data[field_start - _ONE] == _SPACE != separator:
            field_start -= _ONE
        if style == LITERAL:
            flags |= NEEDS_REWRITE
        elif field_start > record_start and data[field_start - _ONE] != separator:
            is_escaped = style == ESCAPED and data[index - _ONE] == _BACKSLASH
            flags |= NEEDS_REWRITE | (0 if is_escaped else INNER_QUOTE)
        else:
            flags |= QUOTED | (NEEDS_REWRITE if field_start < index else 0)
            opening_line = line_count
            while True:
                index += _ONE
                if index + _ONE >= size:
                    is_final = is_last or len(data) - start > MAX_RECORD_BYTES
                    return 0, 0, 0, UNCLOSED if is_final else _INCOMPLETE
                byte, next_byte = data[index], data[index + _ONE]
                if byte == _QUOTE:
                    if next_byte != _QUOTE:
                        break
                    index, flags = index + _ONE, flags | NEEDS_QUOTES
                elif byte == _BACKSLASH and style == ESCAPED:
                    if (next_byte == _QUOTE) | (next_byte == _BACKSLASH):
                        index, flags = index + _ONE, flags | NEEDS_QUOTES | NEEDS_REWRITE
                elif byte == separator:
                    flags |= NEEDS_QUOTES
                elif byte <= _CR and _is_line_end(data, index):
                    line_count, flags = line_count + 1, flags | NEEDS_QUOTES
            while index + _ONE < size and data[index + _ONE] == _SPACE != separator:
                index += _ONE
            next_byte = data[index + _ONE] if index + _ONE < size else np.uint8(_LF)
            if (next_byte != separator) & (next_byte != _LF) & (next_byte != _CR):
                if line_count > opening_line:
                    return 0, 0, 0, UNCLOSED
                flags |= _TEXT_AFTER_QUOTE
        index += _ONE
    return 0, 0, 0, _INCOMPLETE


@jit_kernel
def _has_row_on_each_line(record: np.ndarray, separator: int, field_count: int) -> bool:
    """Return whether a multi-line field is actually several rows between two unrelated quotes.

    Free text can have `field_count` fields on each line by chance, so the lines must also have a
    numeric column in common, or number more than three.
    """
    first_mask = common_mask = -1  # one bit for each column that starts like a number
    mask = column = row_count = field_start = 0
    for index in range(len(record)):
        byte = record[index]
        if index == field_start and (_ZERO <= byte <= _NINE or byte == _MINUS):
            mask |= 1 << (column % 63)
        elif byte == separator:
            column, field_start = column + 1, index + 1
        elif (byte == _LF) | (byte == _CR):
            if column or index > field_start:
                if column + 1 != field_count:
                    return False
                first_mask = first_mask if row_count else mask
                common_mask, row_count = common_mask & mask, row_count + 1
            mask, column, field_start = 0, 0, index + 1
    if separator == _TAB:
        return common_mask != 0 or first_mask == 0 or row_count > 3
    return common_mask != 0 or (row_count > 3 and field_count > 2)


@jit_kernel
def _scan_records(
    data: np.ndarray,
    separator: int,
    preferred_style: int,
    requires_quoting: bool,
    expected_field_count: int,
    is_last: bool,
    tries_all_styles: bool,
    line_count: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    capacity = line_count + 1  # an UNCLOSED last record may have no line end
    ends, field_counts = np.empty(capacity, np.int64), np.empty(capacity, np.int64)
    styles, record_flags = np.empty(capacity, np.uint8), np.empty(capacity, np.uint8)
    line_offsets = np.zeros(capacity + 1, np.int64)
    style_count = 1 if not tries_all_styles else 2 if requires_quoting else 3
    count = start = 0
    while start < len(data):
        # Try the preferred style, then the others in order. Keep the first valid result or, if
        # there is none, that of the preferred style.
        for attempt in range(style_count):
            style = attempt - (attempt <= preferred_style) if attempt else preferred_style
            if attempt and style == LITERAL and separator != _TAB:
                is_one_line = line_offsets[count + 1] == line_offsets[count] + 1
                if is_one_line and not record_flags[count] & INVALID:
                    break  # 1,"a,b" is a short row, not three fields
            end, field_count, line_count, flags = _parse_record(
                data, start, separator, style, is_last
            )
            if flags & _INCOMPLETE:
                break
            is_ambiguous = line_count > 1 and field_count > 1 and not requires_quoting
            if is_ambiguous and _has_row_on_each_line(data[start:end], separator, field_count):
                flags |= _MERGES_ROWS
            is_valid = not flags & INVALID and (
                field_count == expected_field_count or not expected_field_count
            )
            if flags & UNCLOSED:  # the next record starts on the next line
                end, line_count = start + 1, 1
                while end < len(data) and not _is_line_end(data, np.uint64(end - 1)):
                    end += 1
            if is_valid or not attempt:
                ends[count], field_counts[count] = end, field_count
                styles[count], record_flags[count] = style, flags
                line_offsets[count + 1] = line_offsets[count] + line_count
            if is_valid:
                break
        if flags & _INCOMPLETE:
            break
        start, count = ends[count], count + 1
    return (
        ends[:count],
        line_offsets[: count + 1],
        field_counts[:count],
        styles[:count],
        record_flags[:count],
    )


@jit_kernel
def rewrite_records(
    data: np.ndarray, separator: int, ends: np.ndarray, styles: np.ndarray, flags: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Convert the records flagged NEEDS_REWRITE to RFC 4180. Return the new data and ends."""
    # Quoting at most triples the size: an empty field, `,`, becomes `"",`.
    output, output_ends = np.empty(3 * len(data), np.uint8), np.empty_like(ends)
    index = size = 0
    for record in range(len(ends)):
        style, end = styles[record], ends[record]
        while index < end and not flags[record] & NEEDS_REWRITE:
            output[size] = data[index]
            index, size = index + 1, size + 1
        while index < end:  # one field in each iteration
            quote_index = index
            while data[quote_index] == _SPACE != separator:
                quote_index += 1
            in_quotes = style != LITERAL and data[quote_index] == _QUOTE
            index = quote_index + 1 if in_quotes else index
            output[size], size = _QUOTE, size + 1
            while index + 1 < end:
                byte, next_byte = data[index], data[index + 1]
                if not in_quotes and (byte == separator) | (byte == _LF) | (byte == _CR):
                    break
                index += 1
                if style == ESCAPED and byte == _BACKSLASH:
                    if next_byte == _QUOTE or (in_quotes and next_byte == _BACKSLASH):
                        byte, index = next_byte, index + 1
                elif in_quotes and byte == _QUOTE:
                    if next_byte != _QUOTE:
                        in_quotes = False
                        continue
                    index += 1
                output[size], size = byte, size + 1
                if byte == _QUOTE:
                    output[size], size = byte, size + 1
            has_next_field = data[index] == separator
            output[size], output[size + 1] = _QUOTE, separator if has_next_field else _LF
            index, size = index + 1 if has_next_field else end, size + 2
        output_ends[record] = size
    return output[:size], output_ends


def find_nonempty_records(data: np.ndarray, ends: np.ndarray, separator: int) -> np.ndarray:
    """Return the mask of RFC 4180 records that have a value other than white space."""
    _mark_nonempty_records(data, ends, separator, is_nonempty := np.zeros(len(ends), bool))
    return is_nonempty


@jit_kernel
def _mark_nonempty_records(
    data: np.ndarray, ends: np.ndarray, separator: int, is_nonempty: np.ndarray
) -> None:
    start = 0
    for record in range(len(ends)):
        in_quotes = False
        for index in range(start, ends[record]):
            byte = data[index]
            if byte == _QUOTE and not (in_quotes and data[index + 1] == _QUOTE):
                in_quotes = not in_quotes
            elif byte > _SPACE and (in_quotes or byte != separator):
                is_nonempty[record] = True
                break
        start = ends[record]
