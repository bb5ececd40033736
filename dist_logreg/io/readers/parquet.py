"""Parquet files."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from dist_logreg.io.arrow_schema import ArrowColumns
from dist_logreg.io.options import ReadOptions, SchemaHints
from dist_logreg.io.readers.columnar import ColumnarReader, open_columnar
from dist_logreg.io.storage import InputFile

# By default Arrow buffers a whole row group, which is faster only on high-latency file systems.
_UNBUFFERED_OPTIONS = {"pre_buffer": False, "buffer_size": 1 << 16}
_PROBE_ROWS = 256  # read at a time to find the width of a vector
_MAX_CODE_BYTES = 4  # for each value. A plain string takes more, because it starts with its length
_MIN_DICTIONARY_ROWS = 1000
_MIN_MEASURED_VALUES = 10_000  # in smaller column chunks, the page headers distort that size


@dataclass(frozen=True)
class ParquetFormat:
    is_local: bool
    # Kept only in this process, because sending it with each split costs more than reading it.
    footer: Any = field(default=None, repr=False)

    description = "Parquet"

    def __reduce__(self) -> tuple[Any, ...]:
        return ParquetFormat, (self.is_local,)

    def read_groups(
        self, stream: IO[bytes], batch_sizes: dict[int, int], names: list[str], use_threads: bool
    ) -> Iterator[Iterator[Any]]:
        footer, selected = self.footer or _open_file(stream).metadata, set(names)
        # Dictionaries do not repay their cost in a small file, whose batches are merged anyway.
        column_count = footer.num_columns if footer.num_rows >= _MIN_DICTIONARY_ROWS else 0
        columns = map(footer.schema.column, range(column_count))
        string_indices = [
            index
            for index, column in enumerate(columns)
            if column.physical_type == "BYTE_ARRAY"
            and column.path in selected
            and column.logical_type.type == "STRING"
        ]
        reader, reader_options = None, None
        for position, batch_size in batch_sizes.items():
            group = footer.row_group(position)
            is_buffered = not self.is_local and batch_size >= group.num_rows
            options = ({} if is_buffered else _UNBUFFERED_OPTIONS) | {
                "read_dictionary": [i for i in string_indices if _has_only_codes(group.column(i))]
            }
            if reader is None or options != reader_options:
                reader, reader_options = _open_file(stream, metadata=footer, **options), options
            yield reader.iter_batches(batch_size, [position], names, use_threads=use_threads)


def _has_only_codes(chunk: Any) -> bool:
    """Return whether the data pages of a column chunk hold dictionary codes rather than strings.

    A writer falls back to plain strings when the dictionary grows too large. Arrow would add those
    to a dictionary that grows without bound, and that it copies into every batch.
    """
    if not chunk.has_dictionary_page or chunk.num_values < _MIN_MEASURED_VALUES:
        return bool(chunk.has_dictionary_page)
    dictionary_bytes = chunk.data_page_offset - chunk.dictionary_page_offset
    data_bytes = chunk.total_uncompressed_size * (
        1 - dictionary_bytes / chunk.total_compressed_size
    )
    return bool(data_bytes <= _MAX_CODE_BYTES * chunk.num_values)


def inspect_parquet(file: InputFile, options: ReadOptions, hints: SchemaHints) -> ColumnarReader:
    with open_columnar(file, ParquetFormat.description) as stream:
        reader = _open_file(stream, **_UNBUFFERED_OPTIONS)
        schema, footer = reader.schema_arrow, reader.metadata

        def read_chunks(index: int) -> Iterator[Any]:
            for data in reader.iter_batches(_PROBE_ROWS, None, [schema.names[index]], False):
                yield data[0]

        columns = ArrowColumns.from_schema(schema, footer.num_rows, read_chunks, file.partitions)
    groups = map(footer.row_group, range(footer.num_row_groups))
    return ColumnarReader(
        file,
        # The footers of thousands of small files would fill the memory, and each is read only once.
        ParquetFormat(file.is_local, footer if footer.num_row_groups > 1 else None),
        columns,
        [(group.num_rows, group.total_byte_size) for group in groups],
        options.decimal or ".",
        file.is_seekable,
    )


def _open_file(stream: IO[bytes], **options: Any) -> Any:
    from pyarrow.parquet import ParquetFile

    # Spark's INT96 timestamps overflow Arrow's default, nanoseconds, outside the years 1677-2262.
    return ParquetFile(stream, coerce_int96_timestamp_unit="us", **options)
