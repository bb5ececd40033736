"""The two types that every reader shares: the input split and the batch of rows read from it."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import scipy.sparse

BATCH_BYTES = 32 << 20  # the target `text_bytes` of a batch
BYTES_PER_CELL = 6  # the assumed size as text of one value of a Parquet file or a DataFrame

# The value of a column in every row of a file: a string from a Hive directory name, or a typed
# scalar from a Delta Lake log.
type Constant = str | pa.Scalar


@dataclass(frozen=True)
class RowLocations:
    """The file and the line or row number of each row of a batch, for error messages."""

    # For consecutive rows from one source: a prefix such as "a.csv, line", and their numbers.
    segments: list[tuple[str, np.ndarray]]

    @staticmethod
    def from_range(prefix: str, numbers: range) -> "RowLocations":
        return RowLocations([(prefix, np.arange(numbers.start, numbers.stop))])

    def __len__(self) -> int:
        return sum(len(numbers) for _, numbers in self.segments)

    def format_location(self, row_index: int) -> str:
        """Return a string such as "a.csv, line 7"."""
        for prefix, numbers in self.segments:
            if row_index < len(numbers):
                return f"{prefix} {numbers[row_index]}"
            row_index -= len(numbers)
        raise IndexError(row_index)

    def filter_rows(self, row_mask: np.ndarray) -> "RowLocations":
        masks = np.split(row_mask, np.cumsum([len(numbers) for _, numbers in self.segments])[:-1])
        return RowLocations(
            [
                (prefix, numbers[mask])
                for (prefix, numbers), mask in zip(self.segments, masks, strict=True)
            ]
        )


@dataclass(frozen=True, repr=False)
class InputBatch:
    """Consecutive input rows as an Arrow table, before the column types are inferred."""

    table: pa.Table
    locations: RowLocations
    text_bytes: int  # the size of the rows as text, including the unselected columns
    untyped_columns: frozenset[str] = frozenset()  # strings only because the format has no types
    categorical_columns: frozenset[str] = frozenset()  # declared categorical by the source
    decimal: str | None = "."  # the decimal mark; None if it could not be detected
    matrix: Any = None  # LIBSVM features as a CSR array, with the file's own column indices
    # The skipped lines below the table.
    footer: RowLocations = field(default_factory=lambda: RowLocations([]))

    def read_batches(self) -> Iterator["InputBatch"]:
        """Implement `InputSplit`, so that the client can read a batch and send it to a worker."""
        yield self

    def with_constants(self, constants: dict[str, Constant]) -> "InputBatch":
        """Return a copy with one repeated-value column for each item of `constants`."""
        columns = [pa.repeat(value, len(self.locations)) for value in constants.values()]
        untyped_columns = {name for name, value in constants.items() if isinstance(value, str)}
        return replace(
            self,
            table=pa.table([*self.table.columns, *columns], [*self.table.column_names, *constants]),
            untyped_columns=self.untyped_columns | untyped_columns,
        )


class InputSplit(Protocol):
    """A picklable description of the rows and columns that one task reads."""

    def read_batches(self) -> Iterator[InputBatch]: ...


def read_splits(splits: Iterable[InputSplit]) -> Iterator[InputBatch]:
    """Yield the batches of `splits` in order, concatenating small ones that are compatible."""
    batches = (batch for split in splits for batch in split.read_batches())
    for _, compatible_batches in groupby(batches, _get_signature):
        pending, pending_bytes = [], 0
        for batch in compatible_batches:
            pending.append(batch)
            pending_bytes += batch.text_bytes
            if pending_bytes >= BATCH_BYTES / 2:
                yield _concatenate_batches(pending)
                pending, pending_bytes = [], 0
        if pending:
            yield _concatenate_batches(pending)


def _get_signature(batch: InputBatch) -> tuple[Any, ...]:
    return batch.table.schema, batch.untyped_columns, batch.categorical_columns, batch.decimal


def _concatenate_batches(batches: Sequence[InputBatch]) -> InputBatch:
    first, matrix = batches[0], None
    if len(batches) == 1:
        return first
    if first.matrix is not None:
        column_count = max(batch.matrix.shape[1] for batch in batches)
        for batch in batches:
            batch.matrix.resize(batch.matrix.shape[0], column_count)
        matrix = scipy.sparse.vstack([batch.matrix for batch in batches], format="csr")
    return replace(
        first,
        table=pa.concat_tables([batch.table for batch in batches]),
        locations=RowLocations([item for batch in batches for item in batch.locations.segments]),
        text_bytes=sum(batch.text_bytes for batch in batches),
        matrix=matrix,
        footer=RowLocations([item for batch in batches for item in batch.footer.segments]),
    )


def estimate_text_bytes(cell_count: int, stored_bytes: int) -> int:
    """Return the size of typed cells as text. Only long strings exceed `BYTES_PER_CELL`."""
    assumed_bytes = cell_count * BYTES_PER_CELL
    return max(assumed_bytes, stored_bytes - assumed_bytes)  # a number or an offset takes 8 bytes


def compute_batch_row_count(row_count: int, text_bytes: int) -> int:
    """Return the row count that divides a typed table evenly into batches of <= BATCH_BYTES."""
    return max(1, -(-row_count // (1 + text_bytes // BATCH_BYTES)))


def build_typed_batch(
    arrays: dict[str, Any],
    categorical_columns: Collection[str],
    locations: RowLocations,
    text_bytes: int,
    decimal: str,
) -> InputBatch:
    """Build a batch from the selected `arrays` of a typed table.

    `categorical_columns` are those that the source declares with a dictionary type. The type of an
    array does not show that, because Parquet strings are also read as dictionaries.
    """
    return InputBatch(
        pa.table({name: _normalize_type(array) for name, array in arrays.items()}),
        locations,
        text_bytes,
        categorical_columns=frozenset(categorical_columns),
        decimal=decimal,
    )


def _normalize_type(array: Any) -> Any:
    """Convert the types that Arrow's compute functions do not support."""
    data_type = array.type
    if pa.types.is_dictionary(data_type):  # narrow indices overflow when batches are concatenated
        value_type = data_type.value_type
        value_type = pa.large_string() if pa.types.is_string_view(value_type) else value_type
        normalized = pa.dictionary(pa.int32(), value_type)
        return array if data_type == normalized else array.cast(normalized)
    if isinstance(data_type, pa.UuidType):
        return pa.array([value and str(value) for value in array.to_pylist()], pa.string())
    if pa.types.is_string_view(data_type):
        return array.cast(pa.large_string())
    return array.cast(pa.string()) if pa.types.is_null(data_type) else array


def is_string_type(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string(), pa.string_view())
