"""Arrow IPC files, which are also Feather version 2, and Arrow IPC streams."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa

from dist_logreg.io.arrow_schema import ArrowColumns
from dist_logreg.io.options import ReadOptions, SchemaHints
from dist_logreg.io.readers.columnar import ColumnarReader, open_columnar
from dist_logreg.io.storage import InputFile

FILE_MAGIC, STREAM_MAGIC, FEATHER_1_MAGIC = b"ARROW1\0\0", b"\xff\xff\xff\xff", b"FEA1"
_END_MARKER = STREAM_MAGIC + bytes(4)


@dataclass(frozen=True)
class IpcFormat:
    """A row group is a record batch."""

    is_stream: bool

    description = "Arrow IPC"

    def read_groups(
        self, stream: IO[bytes], batch_sizes: dict[int, int], names: list[str], use_threads: bool
    ) -> Iterator[Iterator[Any]]:
        selected, schema = set(names), self.open_reader(stream).schema
        indices = [index for index, name in enumerate(schema.names) if name in selected]
        record_batches = self.iterate_batches(stream, indices, batch_sizes)
        for batch_size, data in zip(batch_sizes.values(), record_batches, strict=True):
            if batch_size >= len(data):
                yield iter([data])
            else:  # a copy, because pickling a slice would serialize the whole record batch
                starts = range(0, len(data), batch_size)
                yield (pa.concat_batches([data[i : i + batch_size]]) for i in starts)

    def open_reader(self, stream: IO[bytes], indices: Iterable[int] = ()) -> Any:
        """Open the columns at `indices`, or all of them if there are none."""
        stream.seek(0)
        options = pa.ipc.IpcReadOptions(included_fields=list(indices), use_threads=False)
        return (pa.ipc.open_stream if self.is_stream else pa.ipc.open_file)(stream, options=options)

    def iterate_batches(
        self, stream: IO[bytes], indices: list[int], positions: Iterable[int] | None = None
    ) -> Iterator[Any]:
        """Yield the columns at `indices` of the batches at `positions`; a stream yields all."""
        reader = self.open_reader(stream, indices or [0])
        if not self.is_stream:
            positions = range(reader.num_record_batches) if positions is None else positions
            reader = map(reader.get_batch, positions)
        for data in reader:
            data.validate(full=True)  # Arrow trusts the offsets, so a damaged file could crash it
            yield data


def inspect_ipc(file: InputFile, options: ReadOptions, hints: SchemaHints) -> ColumnarReader:
    with open_columnar(file, IpcFormat.description) as stream:
        if (magic := stream.read(len(FILE_MAGIC))).startswith(FEATHER_1_MAGIC):
            raise OSError("Feather version 1 is not supported. Save it as version 2, or as Parquet")
        ipc, file_bytes = IpcFormat(magic != FILE_MAGIC), stream.seek(0, io.SEEK_END)
        schema = ipc.open_reader(stream).schema
        row_counts, batches_end = [], stream.tell()
        for data in ipc.iterate_batches(stream, []):
            row_counts.append(len(data))
            batches_end = stream.tell()
        problem = _check_stream_end(stream, batches_end, file_bytes) if ipc.is_stream else None
        columns = ArrowColumns.from_schema(
            schema,
            sum(row_counts),
            lambda index: (data[0] for data in ipc.iterate_batches(stream, [index])),
            file.partitions,
        )
    row_bytes = file_bytes // max(1, sum(row_counts))
    group_sizes = [(count, count * row_bytes) for count in row_counts]
    has_random_access = file.is_seekable and not ipc.is_stream
    return ColumnarReader(
        file, ipc, columns, group_sizes, options.decimal or ".", has_random_access, problem
    )


def _check_stream_end(stream: IO[bytes], batches_end: int, file_bytes: int) -> str | None:
    """Return why rows may be missing, given that Arrow has read `stream` as far as it will.

    The marker is optional, and DuckDB's `to_arrow_ipc` omits it, so its absence is not an error.
    """
    if unread_bytes := file_bytes - stream.tell():
        return f"the {unread_bytes:,} bytes after the end-of-stream marker are skipped"
    stream.seek(max(batches_end, file_bytes - len(_END_MARKER)))  # data can equal the marker
    if stream.read() in (_END_MARKER, bytes(4)):  # the latter before Arrow 0.15
        return None
    return "the stream has no end-of-stream marker, so it may be truncated"
