"""Detect from the first records of delimited text where its table starts, and its columns."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_logreg.io import parsers
from dist_logreg.io.header import MAX_COLUMNS, normalize_name
from dist_logreg.io.options import ReadOptions, SchemaHints
from dist_logreg.io.text import header_rows, quoting
from dist_logreg.io.text.alignment import detect_alignment
from dist_logreg.io.text.fields import split_fields
from dist_logreg.io.text.footers import FirstColumn
from dist_logreg.io.text.records import Records, TextRange

_HEAD_BYTES = 1 << 20  # read to locate the header
_MAX_TITLE_ROWS = 30  # the table must start within this many records
_SAMPLE_CELLS = 50_000  # parsed to detect the header and the decimal mark
_ALIGNED_SAMPLE_LINES = 2000
_MIN_ROW_NAMES = 3  # fewer unquoted values are too often distinct by chance
_ID_NAME = re.compile(r"(?i)id$|^id|name|key|index|^n[or]\b")
_UNDERLINE = re.compile(r"\s*[-=+]+\s*")


@dataclass(frozen=True)
class DelimitedMetadata:
    """The properties of a file that `inspect_delimited` detects from its first records.

    A row has `text_range.dialect.field_count` fields: a row name or an empty field at its end makes
    that one more than the number of columns.
    """

    text_range: TextRange
    column_names: list[str]
    decimal: str | None  # None if the sample does not determine the decimal mark
    fallback_decimal: str | None  # for when no other file determines it either
    has_header: bool
    notices: list[str]
    repeatable_header: list[str]  # its copies are skipped; empty if a data row could equal it
    keeps_empty_rows: bool
    has_row_names: bool
    first_column: FirstColumn


@dataclass(frozen=True)
class _Sample:
    """The first rows below the header, with one array for each of `names`."""

    names: list[str]
    columns: list[pa.Array]
    field_count: int
    row_names: pa.Array | None = None


def inspect_delimited(
    text_range: TextRange, options: ReadOptions, hints: SchemaHints
) -> DelimitedMetadata:
    """Detect the title lines, the header and the decimal mark from the first records."""
    if text_range.separator == " ":
        text_range = _detect_aligned_columns(text_range, options.separator == " ")
    file_name, head = text_range.file.name, _read_head(text_range)
    if head.field_counts.max() > MAX_COLUMNS:
        raise ValueError(f"{file_name} has more than {MAX_COLUMNS:,} columns, the limit")
    index, first_row, matches_hints = _find_first_row(head, text_range, options.header, hints)
    line, last_index = int(head.line_numbers[index]), index
    last_index += _is_underline(head.slice_records(index + 1, index + 2), text_range)
    body = head.slice_records(last_index + 1, last_index + 2 + _SAMPLE_CELLS // len(first_row))
    is_quoted = head.slice_records(index, index + 1).data[0] == ord('"')
    sample = _sample_rows(
        body, first_row, is_quoted, text_range.separator_byte, options.header is not False
    )
    has_names, may_equal_data_row = header_rows.classify_first_row(sample.names, sample.columns)
    has_header, notices = options.header, []
    if has_header is None:
        has_header = matches_hints or (hints.has_header if has_names is None else has_names)
    if index:
        notices.append(f"{file_name}: the table starts at line {line}; earlier lines are skipped")
    if not has_header and options.header is None and hints.has_header:
        notices.append(f"{file_name}: line {line} contains data, so no header is assumed")
    if not has_header and sample.field_count != len(first_row):
        sample = _Sample(first_row, [], len(first_row))  # the next row is an error
    if has_header and last_index > index:
        notices.append(f"{file_name}: the line of dashes below the header is skipped")
    if sample.row_names is not None:
        notices.append(f"{file_name}: each row starts with a row name, which is skipped")
    # With no title and no header, the empty rows above the first value are data rows too.
    body_line = int(head.line_numbers[last_index]) + 1 if has_header else line if index else 1
    dialect = text_range.dialect._replace(field_count=sample.field_count)
    decimal, fallback_decimal = _detect_decimal_marks(sample, text_range.separator)
    first_fields = sample.columns[:1] if sample.row_names is None else [sample.row_names]
    return DelimitedMetadata(
        replace(text_range, body_line=body_line, dialect=dialect),
        sample.names if has_header else _get_default_names(file_name, len(first_row), hints),
        decimal=options.decimal or decimal,
        fallback_decimal=fallback_decimal,
        has_header=has_header,
        notices=notices,
        repeatable_header=first_row if has_header and not may_equal_data_row else [],
        keeps_empty_rows=hints.keeps_empty_rows,
        has_row_names=sample.row_names is not None,
        first_column=FirstColumn.from_sample(first_fields[0])
        if first_fields
        else FirstColumn.NOTES,
    )


def _read_head(text_range: TextRange) -> Records:
    head = next((block for block in text_range.read_blocks(_HEAD_BYTES) if len(block.ends)), None)
    if head is None:
        raise ValueError(f"{text_range.file.name} is empty")
    return head


def _detect_aligned_columns(text_range: TextRange, allows_empty_fields: bool) -> TextRange:
    head = _read_head(replace(text_range, separator=None)).slice_records(0, _ALIGNED_SAMPLE_LINES)
    lines = [line.decode() for line in head.data.tobytes().splitlines()]
    if not (alignment := detect_alignment(lines, allows_empty_fields)):
        return text_range
    dialect = quoting.Dialect(quoting.LITERAL) if alignment.gaps else text_range.dialect
    return replace(text_range, separator=alignment.separator, dialect=dialect, alignment=alignment)


def _is_underline(record: Records, text_range: TextRange) -> bool:
    """Return whether `record` has dashes in every field, as SQL clients write below the header."""
    if not len(record.ends) or int(record.data[0]) not in b"-= ":
        return False
    if record.field_counts[0] == 1:  # psql marks each bar with a plus sign
        return text_range.separator == "|" and bool(
            re.fullmatch(rb"-+(\+-+)+\s*", record.data.data)
        )
    fields = [field[0].as_py() or "" for field in split_fields(record, text_range.separator_byte)]
    return all(map(_UNDERLINE.fullmatch, fields)) and max(map(len, fields)) > len("--")


def _sample_rows(
    body: Records, header: list[str], is_quoted: bool, separator: int, allows_header: bool
) -> _Sample:
    """Split the rows of `body`, most of which may have one field more or less than `header`.

    `is_quoted` says whether the header starts with a quote.
    """

    def split_rows(field_count: int) -> list[pa.Array]:
        rows = body.filter_records(body.field_counts == field_count)
        return split_fields(rows, separator) if len(rows.ends) else []

    name_count = len(header)
    field_count = int(np.bincount(body.field_counts, minlength=1).argmax())
    if allows_header and field_count == name_count - 1 > 0 and not header[-1]:
        return _Sample(header[:-1], split_rows(field_count), field_count)
    if allows_header and field_count == name_count + 1:
        first, *others = columns = split_rows(field_count)
        is_unfilled = not pc.any(pc.not_equal(parsers.trim_whitespace(columns[-1]), "")).as_py()
        # If the header also ends in a separator, the extra field is another one.
        may_be_trailing = is_unfilled and bool(header[-1])
        if _are_row_names(
            first, header[0], is_quoted and body.data[0] == ord('"'), may_be_trailing
        ):
            return _Sample(header, others, field_count, first)
        if may_be_trailing:
            return _Sample(header, columns[:-1], field_count)
    return _Sample(header, split_rows(name_count), name_count)


def _are_row_names(
    values: pa.Array, first_name: str, is_quoted: bool, may_be_trailing: bool
) -> bool:
    """Return whether `values` are R's row names, and not the column that `first_name` names."""
    if values.null_count or len(pc.unique(values)) < len(values):
        return False
    is_counted = values.equals(pa.array(np.arange(1, len(values) + 1)).cast(values.type))
    is_id_name = bool(_ID_NAME.search(first_name))
    if may_be_trailing:
        return is_quoted and is_counted and not is_id_name
    if is_quoted:
        return is_counted or len(values) > 1
    if is_id_name or len(values) < _MIN_ROW_NAMES:
        return False
    if (numbers := parsers.parse_plain_numbers(values, ".")) is None:
        return not parsers.is_number_or_missing(values).any()
    return bool((np.diff(numbers) > 0).all() and (numbers == np.abs(numbers.round())).all())


def _detect_decimal_marks(sample: _Sample, separator: str | None) -> tuple[str | None, str | None]:
    """Return the decimal mark that `sample` shows, and the one to use if no file shows any."""
    cells = pa.concat_arrays([pa.array(sample.names, pa.string()), *sample.columns])
    has_commas = pc.any(pc.match_substring(cells, ",")).as_py()
    fallback = None if separator == ";" or has_commas else "."
    numbers = parsers.parse_numbers(parsers.trim_whitespace(pc.unique(cells)))
    return parsers.detect_decimal_mark(numbers) or ("." if separator == "," else None), fallback


def _find_first_row(
    head: Records, text_range: TextRange, header: bool | None, hints: SchemaHints
) -> tuple[int, list[str], bool]:
    """Find the first record of the table, below any title lines.

    Return its index in `head`, its cells, and whether they match `hints.column_names`. A matching
    record is preferred to the first record that is not a title.
    """
    frequencies = np.bincount(head.field_counts)
    column_count = len(frequencies) - 1 - int(frequencies[::-1].argmax())  # the largest mode
    known_names = {normalize_name(name) for name in hints.column_names}
    # A data row can contain some numeric column names by chance, but rarely all of them.
    has_numeric_names = any(map(str.isdigit, known_names))
    min_match_count = len(known_names) if has_numeric_names else max(1, len(known_names) / 2)
    first_match = fallback = None
    for index in range(min(len(head.ends), _MAX_TITLE_ROWS)):
        row = split_fields(head.slice_records(index, index + 1), text_range.separator_byte)
        cells = parsers.trim_whitespace(pa.concat_arrays(row)).to_pylist()
        values = [cell for cell in cells if cell]
        is_single_text = len(values) <= 1 < column_count and not any(
            value[0].isdigit() for value in values
        )
        match_count = len(known_names.intersection(map(normalize_name, values)))
        if header is not False and match_count >= min_match_count:
            if len(cells) == column_count and (not is_single_text or column_count == 2):
                return index, cells, True
            first_match = first_match or (None if is_single_text else (index, cells, True))
        # A spreadsheet pads a title in the first cell with empty cells.
        is_padded = column_count > 2 and bool(cells[0])
        is_title = is_single_text and (len(cells) != column_count or is_padded)
        is_title |= header is not False and 2 * len(cells) <= column_count
        if not (fallback or is_title):
            fallback = index, cells, False
            if not known_names or header is False:
                break
    if not (first_row := first_match or fallback):
        raise ValueError(
            f"{text_range.file.name}: no table starts in its first {_MAX_TITLE_ROWS} rows"
        )
    return first_row


def _get_default_names(file_name: str, column_count: int, hints: SchemaHints) -> list[str]:
    """Name the columns of a file with no header: as in training, or else "0", "1", ..."""
    for names in hints.column_orders:
        if len(names) == column_count:
            return list(names)
    if hints.column_orders:
        raise ValueError(
            f"{file_name} has no header and {column_count} columns, but the training data had "
            f"{len(hints.column_orders[0])}, including the label"
        )
    return list(map(str, range(column_count)))
