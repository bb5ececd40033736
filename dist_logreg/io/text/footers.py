"""Distinguish notes below a table from rows that have the wrong number of fields."""

import re
from collections.abc import Iterable
from enum import Enum
from itertools import chain

import numpy as np
import pyarrow as pa

from dist_logreg.io import parsers
from dist_logreg.io.text.fields import split_fields
from dist_logreg.io.text.records import Records, TextRange

MAX_FOOTER_LINES = 30

# How a note starts if no blank line precedes it: "(60 rows)", "# end" or "Source: census".
_NOTE = re.compile(r"[(\[#*©].*[^\W\d_]{2}|[^\W\d][^:：]*(?:: |：)")
_WORD = re.compile(r"[^\W\d_]{2}")
_TOTAL = re.compile(r"(?i)(?:grand |sub)?totals?\b")
_SAMPLE_SIZE = 1000


class FirstColumn(Enum):
    """What the table's rows start with, and so what a truncated row would start with."""

    NUMBERS = "numbers"
    TEXT = "text"
    NOTES = "text that can resemble a note"

    @staticmethod
    def from_sample(column: pa.Array) -> "FirstColumn":
        values = parsers.trim_whitespace(column[:_SAMPLE_SIZE])
        if parsers.is_number_or_missing(values).all():
            return FirstColumn.NUMBERS
        has_notes = any(map(_NOTE.match, values.to_pylist()))
        return FirstColumn.NOTES if has_notes else FirstColumn.TEXT


def find_footer(
    records: Records,
    start: int,
    later_blocks: Iterable[Records],
    previous_blank_lines: np.ndarray,
    text_range: TextRange,
    first_column: FirstColumn,
) -> np.ndarray | None:
    """Return the line numbers of the records from index `start` on, or None if they are no footer.

    Parameters
    ----------
    records : Records
        The block in which record `start` is the first with the wrong number of fields.
    later_blocks : iterable of Records
        The rest of the file.
    previous_blank_lines : ndarray
        The numbers of the lines without values in the previous block.
    """
    field_count, line_numbers, lines = text_range.dialect.field_count, [], []
    for block in chain([records.slice_records(start, len(records.ends))], later_blocks):
        line_numbers += block.line_numbers[: MAX_FOOTER_LINES + 1].tolist()
        if len(line_numbers) > MAX_FOOTER_LINES or (block.field_counts == field_count).any():
            return None
        for index in range(len(block.ends)):
            fields = split_fields(block.slice_records(index, index + 1), text_range.separator_byte)
            lines.append(parsers.trim_whitespace(pa.concat_arrays(fields)))
    blank_lines = np.concatenate([previous_blank_lines, records.lines_without_values])
    # In a double-spaced file, a blank line precedes every row.
    is_detached = line_numbers[0] - 1 in blank_lines and not (
        start > 1 and records.line_numbers[start - 1] - 1 in blank_lines
    )
    # With spaces as the separator, each word of a note is a field.
    texts = [" ".join(line.to_pylist()) for line in lines]
    first_fields = texts if text_range.separator == " " else [line[0].as_py() for line in lines]
    is_note = first_column is not FirstColumn.NOTES and _NOTE.match(first_fields[0])
    if first_column is FirstColumn.NUMBERS:
        starts = [line[0].as_py().partition(" ")[0] for line in lines]
        are_rows = ~np.isnan(parsers.parse_numbers(pa.array(starts)).coalesced)
        are_rows &= [len(line) > 1 or not _WORD.search(line[0].as_py()) for line in lines]
        are_rows &= [not _NOTE.match(text) for text in first_fields]  # (60) is a number
        if are_rows.any():
            return None
        is_sentence = " " in first_fields[0] and _WORD.search(first_fields[0])
        return np.array(line_numbers) if is_detached or is_note or is_sentence else None
    are_notes = all(
        len(line) == 1 or _TOTAL.match(field) or _NOTE.match(field)
        for line, field in zip(lines, first_fields, strict=True)
    )
    is_separate = is_note or (is_detached and first_column is FirstColumn.TEXT)
    return np.array(line_numbers) if are_notes and is_separate else None


def is_sheet_note(text: str, is_detached: bool, first_column: FirstColumn) -> bool:
    """Return whether a footer starts at a workbook's row whose only cell, the first, is `text`.

    A row of the table can look the same, so this needs more evidence than `find_footer` does.
    """
    is_note = bool(_NOTE.match(text))
    if first_column is FirstColumn.NUMBERS:
        return is_note or is_detached
    return is_note and is_detached and first_column is FirstColumn.TEXT


def may_be_note(text: str) -> bool:
    """Return whether `text` has a word, and is neither a number nor a missing value."""
    return bool(_WORD.search(text)) and not parsers.is_number_or_missing(pa.array([text])).all()
