"""Read the rows of delimited text (CSV, TSV), with every value as a string."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_logreg.io import parsers
from dist_logreg.io.batches import Constant, InputBatch, RowLocations
from dist_logreg.io.text import header_rows
from dist_logreg.io.text.fields import split_fields
from dist_logreg.io.text.footers import find_footer
from dist_logreg.io.text.inspection import DelimitedMetadata, inspect_delimited
from dist_logreg.io.text.records import Records, TextRange

__all__ = ["DelimitedMetadata", "DelimitedSplit", "inspect_delimited"]

_NO_LINES = np.empty(0, np.int64)


@dataclass(frozen=True)
class DelimitedSplit:
    """The selected columns of the records in `text_range`."""

    metadata: DelimitedMetadata
    text_range: TextRange
    column_indices: dict[str, int]
    constants: dict[str, Constant]
    block_bytes: int | None = None  # of a batch; by default BATCH_BYTES

    def read_batches(self) -> Iterator[InputBatch]:
        keeps_empty_rows, trailing_lines = self.metadata.keeps_empty_rows, _NO_LINES
        for records, footer_lines in self._read_rows():
            empty_lines = records.empty_row_lines if keeps_empty_rows else _NO_LINES
            if keeps_empty_rows and len(self.metadata.column_names) == 1:
                # A blank line is a row with a missing value, unless only blank lines follow it.
                last_line = max(records.line_numbers.max(initial=0), empty_lines.max(initial=0))
                blank_lines = np.append(trailing_lines, records.blank_lines)
                empty_lines = np.append(empty_lines, blank_lines[blank_lines < last_line])
                trailing_lines = blank_lines[blank_lines > last_line]
            if len(footer_lines):
                empty_lines = empty_lines[empty_lines < footer_lines[0]]
                batch = self._build_batch(records, empty_lines)
                yield replace(batch, footer=self._locate_lines(footer_lines))
            elif len(records.ends) or len(empty_lines):
                yield self._build_batch(records, empty_lines)
        if len(trailing_lines) and self.text_range.is_followed_by_text():
            yield self._build_batch(records.slice_records(0, 0), trailing_lines)

    def _read_rows(self) -> Iterator[tuple[Records, np.ndarray]]:
        """Yield blocks of the table's rows, each with the line numbers of a footer below it."""
        text_range, blank_lines = self.text_range, _NO_LINES
        field_count = text_range.dialect.field_count
        blocks = text_range.read_blocks(self.block_bytes)
        for records in map(self._drop_repeated_headers, blocks):
            is_valid, footer_lines = records.field_counts == field_count, _NO_LINES
            if not is_valid.all():
                index, first_column = int(is_valid.argmin()), self.metadata.first_column
                lines = find_footer(records, index, blocks, blank_lines, text_range, first_column)
                if lines is None or text_range.is_followed_by_text():
                    raise self._build_count_error(records, index)
                records, footer_lines = records.filter_records(is_valid), lines
            yield records, footer_lines
            blank_lines = records.lines_without_values

    def _build_count_error(self, records: Records, index: int) -> ValueError:
        column_count = len(self.metadata.column_names)
        expected = f"the table has {column_count} columns"
        if self.metadata.has_row_names:
            expected += " and a row name"
        elif self.text_range.dialect.field_count > column_count:
            expected += ", and its other rows end in a separator"
        return ValueError(
            f"{self.text_range.file.name}, line {records.line_numbers[index]}: the row has "
            f"{records.field_counts[index]} fields, but {expected}"
        )

    def _drop_repeated_headers(self, records: Records) -> Records:
        """Remove the copies of the header that result from concatenating files."""
        if not (names := self.metadata.repeatable_header):
            return records
        is_header = header_rows.find_candidates(records, self.text_range, names)
        is_header &= records.field_counts == len(names)
        if not is_header.any():
            return records
        candidates = records.filter_records(is_header)
        is_repeat, is_reordered = header_rows.match_names(
            split_fields(candidates, self.text_range.separator_byte), names
        )
        if is_reordered.any():
            raise ValueError(
                f"{self.text_range.file.name}, line "
                f"{candidates.line_numbers[is_reordered.argmax()]}: the header is repeated with "
                "its columns in another order. Pass the concatenated files separately"
            )
        is_header[is_header] = is_repeat
        return records.filter_records(~is_header)

    def _split_columns(self, records: Records) -> list[pa.Array]:
        if not len(records.ends):
            return [pa.array([], pa.string())] * len(self.column_indices)
        indices = [index + self.metadata.has_row_names for index in self.column_indices.values()]
        surplus = range(
            len(self.metadata.column_names) + self.metadata.has_row_names,
            self.text_range.dialect.field_count,
        )
        columns = split_fields(records, self.text_range.separator_byte, [*indices, *surplus])
        for column in columns[len(indices) :]:  # after a trailing separator
            if column.null_count < len(column):
                has_text = parsers.to_numpy(pc.not_equal(parsers.trim_whitespace(column), ""))
                if has_text.any():
                    raise self._build_count_error(records, int(has_text.argmax()))
        if self.text_range.alignment:  # the padding is not part of an id
            trimmed = map(pc.ascii_trim_whitespace, columns)
            columns = [pc.if_else(pc.equal(column, ""), None, column) for column in trimmed]
        return columns[: len(indices)]

    def _locate_lines(self, line_numbers: np.ndarray) -> RowLocations:
        return RowLocations([(f"{self.text_range.file.name}, line", line_numbers)])

    def _build_batch(self, records: Records, empty_lines: np.ndarray) -> InputBatch:
        """Parse `records`, and insert a row of nulls for each line number in `empty_lines`."""
        names, line_numbers = list(self.column_indices), records.line_numbers
        table = pa.table(self._split_columns(records), names)
        if len(empty_lines):
            line_numbers = np.append(line_numbers, empty_lines)
            order = line_numbers.argsort()
            row_indices = pa.array(order, mask=order >= len(records.line_numbers))
            table, line_numbers = table.take(row_indices) if names else table, line_numbers[order]
        return InputBatch(
            table,
            self._locate_lines(line_numbers),
            text_bytes=len(records.data) + len(empty_lines) * len(self.metadata.column_names),
            untyped_columns=frozenset(names),
            decimal=self.metadata.decimal,
        ).with_constants(self.constants)
