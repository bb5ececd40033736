"""Workbooks (.xlsx, .xlsm, .xlsb, .xls and .ods), which calamine reads.

The sheet is rewritten as CSV in memory, so that titles, headers, empty rows and columns of mixed
cells follow the same rules as in a CSV file.
"""

import csv
import io
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import time, timedelta
from itertools import islice
from typing import IO, Any

import numpy as np

from dist_logreg._utils.messages import format_list, format_value
from dist_logreg.io.archives import ArchiveBudget
from dist_logreg.io.batches import InputBatch, InputSplit, RowLocations
from dist_logreg.io.options import ReadOptions, SchemaHints
from dist_logreg.io.readers.base import SizedSplit, SplitRequest
from dist_logreg.io.readers.text import DelimitedReader
from dist_logreg.io.storage import InputFile
from dist_logreg.io.text import quoting
from dist_logreg.io.text.delimited import DelimitedMetadata, inspect_delimited
from dist_logreg.io.text.footers import MAX_FOOTER_LINES, FirstColumn, is_sheet_note, may_be_note
from dist_logreg.io.text.records import TextRange

ZIP_MAGIC, XLS_MAGIC = b"PK\x03\x04", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
MAX_WORKBOOK_BYTES = 4 << 30  # uncompressed
# calamine refuses a sheet that spans over 100 million cells. A smaller one can still be almost
# empty, with one cell far from the others, so its span must also be in proportion to its file.
_MIN_CELL_LIMIT, _MAX_CELLS_PER_BYTE = 10_000_000, 100
_DAY = timedelta(days=1)


@dataclass(frozen=True)
class WorkbookSplit:
    """Replaces the line numbers of the CSV text with the sheet's row numbers."""

    text_split: InputSplit
    location_prefix: str
    row_lines: np.ndarray = field(repr=False)

    def read_batches(self) -> Iterator[InputBatch]:
        for batch in self.text_split.read_batches():
            segments = [
                (self.location_prefix, self.row_lines.searchsorted(lines, side="right"))
                for _, lines in batch.locations.segments
            ]
            yield replace(batch, locations=RowLocations(segments))


@dataclass(frozen=True)
class WorkbookReader(DelimitedReader):
    row_lines: np.ndarray = field(repr=False)  # the line on which each row of the sheet starts

    is_in_memory = True

    @property
    def row_count(self) -> int:
        return len(self.row_lines)

    def create_splits(self, request: SplitRequest) -> list[SizedSplit]:
        prefix = f"{self.text_range.file.name}, row"
        return [
            (WorkbookSplit(split, prefix, self.row_lines), size)
            for split, size in super().create_splits(request)
        ]


def inspect_workbook(file: InputFile, options: ReadOptions, hints: SchemaHints) -> WorkbookReader:
    from python_calamine import CalamineError, PasswordError, load_workbook

    decimal = options.decimal or "."
    with file.open_seekable() as stream:
        file_bytes = _validate_size(stream, file.name)
        try:
            with load_workbook(stream) as workbook:
                sheet = _select_sheet(workbook, options.sheet, file.name, file_bytes)
        except PasswordError:
            raise OSError("the workbook is encrypted. Save it without a password") from None
        except CalamineError as error:
            raise OSError(
                f"it is not a valid workbook, or exceeds a size limit ({error}). The name of a "
                "ZIP archive must end in .zip"
            ) from None
    name = f"{file.name}, sheet {format_value(sheet.name)}"
    rows = [[]] * sheet.start[0] + sheet.to_python(preserve_errors=True)
    lines = _format_rows(rows, decimal)

    def create_file(lines: list[str]) -> InputFile:
        return replace(file, name=name, content="".join(lines).encode())

    def inspect_lines(lines: list[str]) -> DelimitedMetadata:
        dialect = quoting.Dialect(quoting.DOUBLED, requires_quoting=True)
        text_range = TextRange(create_file(lines), "utf-8", ",", dialect=dialect)
        return inspect_delimited(text_range, replace(options, decimal=decimal), hints)

    line_counts = [line.count("\n") + line.count("\r") - line.count("\r\n") for line in lines]
    row_lines = np.cumsum([1, *line_counts[:-1]])
    if candidates := _find_note_candidates(rows):
        metadata = inspect_lines(lines[: candidates[0]])
        if start := _find_footer_start(rows, candidates, metadata.first_column):
            # Without its empty cells, a note lacks the table's field count, as it does in CSV.
            lines[start:] = (line.rstrip(",\r\n") + "\r\n" for line in lines[start:])
            text_range = replace(metadata.text_range, file=create_file(lines))
            return WorkbookReader(replace(metadata, text_range=text_range), row_lines)
    return WorkbookReader(inspect_lines(lines), row_lines)


def _is_blank(cells: list[Any]) -> bool:
    return all(cell == "" for cell in cells)


def _find_note_candidates(rows: list[list[Any]]) -> list[int]:
    """Return the indices of the last rows, if each has text in its first cell and nothing else."""
    indices: list[int] = []
    for index in reversed(range(len(rows))):
        if _is_blank(rows[index]):
            continue
        first, *others = rows[index]
        is_text = bool(others) and _is_blank(others) and isinstance(first, str)
        if not (is_text and may_be_note(first.strip())):
            return indices[::-1]
        indices.append(index)
        if len(indices) == MAX_FOOTER_LINES:
            return indices[::-1]
    return []


def _find_footer_start(
    rows: list[list[Any]], candidates: list[int], first_column: FirstColumn
) -> int | None:
    """Return the index after the table's last row, or None if no candidate starts a footer."""
    for index in candidates:
        previous = next((i for i in reversed(range(index)) if not _is_blank(rows[i])), 0)
        # In a double-spaced sheet, a blank row precedes every row.
        is_detached = previous < index - 1 and not (previous and _is_blank(rows[previous - 1]))
        if is_sheet_note(rows[index][0].strip(), is_detached, first_column):
            return previous + 1
    return None


def _validate_size(stream: IO[bytes], name: str) -> int:
    """Return the size of the file. Raise an error if its parts exceed the limits."""
    magic = stream.read(len(ZIP_MAGIC))
    file_bytes = total_bytes = stream.seek(0, io.SEEK_END)
    if magic == ZIP_MAGIC:
        budget = ArchiveBudget(name, file_bytes)
        with zipfile.ZipFile(stream) as zip_file:
            for entry in zip_file.infolist():
                budget.add_member(entry.file_size)
        total_bytes = budget.total_bytes
    if total_bytes > MAX_WORKBOOK_BYTES:
        raise ValueError(
            f"{name} has {total_bytes:,} bytes uncompressed, but the limit for a workbook is "
            f"{MAX_WORKBOOK_BYTES >> 30} GiB. Save the sheet as CSV"
        )
    stream.seek(0)
    return file_bytes


def _select_sheet(workbook: Any, selected: str | int | None, name: str, file_bytes: int) -> Any:
    """Return the sheet `selected` or, if that is None, the only one that holds data."""
    from python_calamine import SheetTypeEnum

    names = [item.name for item in workbook.sheets_metadata if item.typ == SheetTypeEnum.WorkSheet]
    candidates = names
    if selected is not None:
        candidates = [selected] if selected in names else []
        if not candidates and str(selected).isdecimal():
            candidates = names[int(selected) :][:1]
        if not candidates:
            raise ValueError(
                f"{name} has no sheet {format_value(selected)}. Its sheets are {format_list(names)}"
            )
    loaded = (workbook.get_sheet_by_name(item, load_merged_cells=False) for item in candidates)
    sheets = list(islice((sheet for sheet in loaded if sheet.height), 2))
    if not sheets:
        raise ValueError(f"{name} is empty" + f" in sheet {format_list(candidates)}" * bool(names))
    if len(sheets) > 1:
        raise ValueError(
            f"{name} has data in several sheets. Select one of {format_list(names)} with `sheet`"
        )
    [sheet], cell_limit = sheets, max(_MIN_CELL_LIMIT, _MAX_CELLS_PER_BYTE * file_bytes)
    if sheet.height * sheet.width > cell_limit:
        raise ValueError(
            f"{name}, sheet {format_value(sheet.name)} spans {sheet.height:,} rows and "
            f"{sheet.width:,} columns, but the limit for a file of its size is {cell_limit:,} "
            "cells. Delete the cells outside the table"
        )
    return sheet


def _format_rows(rows: list[list[Any]], decimal: str) -> list[str]:
    """Return each row as a CSV record."""
    from python_calamine import CellError

    def format_number(value: float) -> str:
        is_integer = value.is_integer() and abs(value) < 2**63
        return str(int(value)) if is_integer else repr(value).replace(".", decimal)

    # Durations and times of day are in days, as they are from Parquet.
    converters: dict[type, Callable[[Any], Any]] = {
        float: format_number,
        timedelta: lambda value: format_number(value / _DAY),
        time: lambda value: format_number(
            timedelta(0, value.second, value.microsecond, 0, value.minute, value.hour) / _DAY
        ),
        CellError: lambda _: "",
    }
    format_row = csv.writer(_RowEcho()).writerow
    return [
        format_row(
            [convert(cell) if (convert := converters.get(type(cell))) else cell for cell in row]
        )
        for row in rows
    ]


class _RowEcho:
    """A file for `csv.writer`, whose `writerow` then returns the text of the row."""

    def write(self, line: str) -> str:
        return line
