"""The reader of files that store typed columns in groups of rows: Parquet and Arrow IPC."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import IO, Any, NamedTuple, Protocol, Self

import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from dist_logreg.io import batches
from dist_logreg.io.arrow_schema import ArrowColumns, ColumnSelection
from dist_logreg.io.batches import Constant, InputBatch, RowLocations
from dist_logreg.io.nested import Leaf
from dist_logreg.io.readers.base import SizedSplit, SplitRequest, TableReader
from dist_logreg.io.storage import InputFile

_MAX_WHOLE_GROUP_BATCHES = 2  # a row group up to this size is one batch, with one dictionary


class RowGroup(NamedTuple):
    position: int
    first_row: int  # zero-based, in the file
    row_count: int
    text_bytes: int


class ColumnarFormat(Protocol):
    """The operations on an open file that differ between the formats."""

    @property
    def description(self) -> str: ...

    def read_groups(
        self, stream: IO[bytes], batch_sizes: dict[int, int], names: list[str], use_threads: bool
    ) -> Iterator[Iterator[Any]]:
        """For each {row group: rows in a batch}, yield an iterator over its record batches."""


@dataclass(frozen=True)
class ColumnarSplit:
    """The selected columns of consecutive row groups, or of a part of one."""

    file: InputFile
    format: ColumnarFormat
    row_groups: list[RowGroup]
    selection: ColumnSelection
    constants: dict[str, Constant]
    decimal: str
    batch_indices: range | None = None  # of the only row group; None for all

    def read_batches(self) -> Iterator[InputBatch]:
        batch_sizes = {group.position: _get_batch_size(group) for group in self.row_groups}
        # No other task shares a large row group that is read whole, so Arrow's threads decode it.
        use_threads = self.batch_indices is None and any(
            batch_sizes[group.position] < group.row_count for group in self.row_groups
        )
        with open_columnar(self.file, self.format.description) as stream:
            names = self.selection.stored_names
            group_batches = self.format.read_groups(stream, batch_sizes, names, use_threads)
            for group, record_batches in zip(self.row_groups, group_batches, strict=True):
                yield from self._convert_group(group, record_batches)

    def limit_rows(self, row_count: int) -> Self:
        """Return a split of the first `row_count` rows of the first non-empty row group."""
        groups = [group for group in self.row_groups if group.row_count][:1]
        groups = [
            group._replace(row_count=min(row_count, group.row_count), text_bytes=0)
            for group in groups
        ]
        return replace(self, row_groups=groups, batch_indices=None)

    def _convert_group(
        self, group: RowGroup, record_batches: Iterator[Any]
    ) -> Iterator[InputBatch]:
        rows, start = range(group.first_row, group.first_row + group.row_count), group.first_row
        if self.batch_indices is not None:
            batch_size = _get_batch_size(group)
            rows = rows[
                self.batch_indices.start * batch_size : self.batch_indices.stop * batch_size
            ]
        # Arrow cannot seek to a row, and may end a batch early, so the rows are counted.
        while start < rows.stop:
            if (data := next(record_batches, None)) is None:
                raise OSError("it has fewer rows than its metadata states")
            selected = range(max(start, rows.start), min(start + len(data), rows.stop))
            if selected:
                row_numbers = range(selected.start + 1, selected.stop + 1)
                yield self.selection.build_batch(
                    data.slice(selected.start - start, len(selected)),
                    selected.start,
                    RowLocations.from_range(f"{self.file.name}, row", row_numbers),
                    group.text_bytes * len(selected) // group.row_count,
                    self.decimal,
                ).with_constants(self.constants)
            start += len(data)


def _get_batch_size(group: RowGroup) -> int:
    if group.text_bytes <= _MAX_WHOLE_GROUP_BATCHES * batches.BATCH_BYTES:
        return max(1, group.row_count)
    return batches.compute_batch_row_count(group.row_count, group.text_bytes)


@dataclass(frozen=True)
class ColumnarReader(TableReader):
    file: InputFile
    format: ColumnarFormat
    columns: ArrowColumns
    group_sizes: list[tuple[int, int]]  # each row group's row count and uncompressed bytes
    decimal: str  # for numbers in string columns
    has_random_access: bool = True  # otherwise the whole file is one split
    problem: str | None = None  # why rows may be missing

    @property
    def notices(self) -> list[str]:
        return [f"{self.file.name}: {self.problem}"] if self.problem else []

    @property
    def is_columnar(self) -> bool:  # type: ignore[override]
        return self.has_random_access

    @property
    def column_names(self) -> list[str]:
        return self.columns.names

    @property
    def index_names(self) -> list[str]:
        return self.columns.index_names

    @property
    def leaves(self) -> list[Leaf]:
        return self.columns.leaves

    @property
    def row_count(self) -> int:
        return sum(row_count for row_count, _ in self.group_sizes)

    @property
    def text_bytes(self) -> int:
        return sum(group.text_bytes for group in self._iterate_groups())

    def with_table_leaves(self, leaves: list[Leaf]) -> Self:
        return replace(self, columns=self.columns.with_table_leaves(leaves))

    def create_splits(self, request: SplitRequest) -> Iterator[SizedSplit]:
        """Merge small row groups up to `split_bytes`, and divide those of several batches."""
        selection = self.columns.select_columns(request.indices)
        split = ColumnarSplit(
            self.file, self.format, [], selection, request.constants, self.decimal
        )
        if not self.has_random_access:
            yield replace(split, row_groups=list(self._iterate_groups())), self.text_bytes
            return
        pending, pending_bytes = list[RowGroup](), 0
        for group in self._iterate_groups():
            batch_count = -(-group.row_count // _get_batch_size(group))
            part_count = min(batch_count, request.max_group_parts)
            if pending and (part_count > 1 or pending_bytes >= request.split_bytes):
                yield replace(split, row_groups=pending), pending_bytes
                pending, pending_bytes = [], 0
            if part_count <= 1:
                pending.append(group)
                pending_bytes += group.text_bytes
                continue
            bounds = (batch_count * part // part_count for part in range(part_count + 1))
            for start, stop in pairwise(bounds):
                part = replace(split, row_groups=[group], batch_indices=range(start, stop))
                yield part, group.text_bytes * (stop - start) // batch_count
        if pending:
            yield replace(split, row_groups=pending), pending_bytes

    def _iterate_groups(self) -> Iterator[RowGroup]:
        first_row, column_count = 0, len(self.column_names)
        for position, (row_count, stored_bytes) in enumerate(self.group_sizes):
            text_bytes = batches.estimate_text_bytes(row_count * column_count, stored_bytes)
            yield RowGroup(position, first_row, row_count, text_bytes)
            first_row += row_count


@contextmanager
def open_columnar(file: InputFile, description: str) -> Iterator[IO[bytes]]:
    """Open `file`, and convert Arrow's errors to an OSError, to which `file` adds its name."""
    with file.open_seekable() as stream:
        try:
            if file.is_seekable and isinstance(file.filesystem, LocalFileSystem):
                with pa.OSFile(file.path) as native_file:  # a Python file needs the GIL to read
                    yield native_file
            else:
                yield stream
        except pa.ArrowMemoryError:
            raise
        except pa.ArrowException as error:
            raise OSError(f"it is not a valid {description} file ({error})") from None
