"""Read tables in memory: pandas DataFrames, and whatever exports an Arrow stream.

The named levels of a pandas index can be selected as columns. No frame library is imported.
"""

import mmap
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from dist_logreg.io import nested
from dist_logreg.io.arrow_schema import ArrowColumns, ColumnSelection
from dist_logreg.io.batches import (
    InputBatch,
    RowLocations,
    build_typed_batch,
    compute_batch_row_count,
    estimate_text_bytes,
)
from dist_logreg.io.header import Header, normalize_name
from dist_logreg.io.nested import Leaf

MAX_BUFFERED_BYTES = 256 << 20  # of a stream, in memory. A longer one goes to a temporary file
_SAMPLED_ROWS = 100
_PROBE_ROWS = 1000  # the non-null values of a pandas column that determine its structure

type FrameLeaves = dict[int, list[Leaf]]  # for each nested column, by its position in the frame


@dataclass(frozen=True, repr=False)
class FrameSplit:
    """The selected columns of a DataFrame, or of one partition of a Dask DataFrame."""

    frame: Any
    location_prefix: str  # precedes a zero-based row number in error messages
    decimal: str
    selected_columns: list[str]
    leaves: FrameLeaves | None = None  # by default, those of `frame`

    def read_batches(self) -> Iterator[InputBatch]:
        frame = self.frame
        leaves = find_frame_leaves(frame) if self.leaves is None else self.leaves
        header, levels = build_frame_header(frame, leaves), _find_index_levels(frame)
        names = [*map(str, frame.columns), *levels]
        positioned = [
            (position, element)
            for position, name in enumerate(names)
            for element in nested.list_elements(leaves.get(position, [Leaf((name,))]))
        ]
        selected: dict[int, dict[str, nested.Element]] = {}
        for name, index in header.get_indices(self.selected_columns).items():
            selected.setdefault(positioned[index][0], {})[name] = positioned[index][1]
        text_bytes = estimate_text_bytes(
            len(frame) * len(header.column_names), _count_string_bytes(frame)
        )
        batch_size = compute_batch_row_count(len(frame), text_bytes)
        for start in range(0, len(frame), batch_size):
            chunk, arrays = frame.iloc[start : start + batch_size], dict[str, Any]()
            series = [column for _, column in chunk.items()]
            series += [chunk.index.get_level_values(i).to_series() for i in levels.values()]
            rows = RowLocations.from_range(self.location_prefix, range(start, start + len(chunk)))
            for position, elements in selected.items():
                get_leaf = partial(_convert_leaf, series[position])
                arrays |= nested.extract_elements(elements, get_leaf, rows)
            categorical = [name for name in arrays if pa.types.is_dictionary(arrays[name].type)]
            arrays = {name: arrays[name] for name in self.selected_columns}
            batch_bytes = text_bytes * len(chunk) // len(frame)
            yield build_typed_batch(arrays, categorical, rows, batch_bytes, self.decimal)


def _count_string_bytes(frame: Any) -> int:
    """Estimate the length of all strings in `frame` from evenly spaced rows."""
    positions = [index for index, dtype in enumerate(frame.dtypes) if dtype.kind in "OU"]
    sample = frame.iloc[:: 1 + len(frame) // _SAMPLED_ROWS, positions].to_numpy(object)
    sample_bytes = sum(len(value) for value in sample.flat if isinstance(value, str))
    return sample_bytes * len(frame) // max(1, len(sample))


def list_nestable_positions(frame: Any) -> list[int]:
    """Return the positions of the columns whose dtype can hold lists. It does not compute."""
    return [
        position
        for position, dtype in enumerate(frame.dtypes)
        if dtype == object or pa.types.is_nested(getattr(dtype, "pyarrow_dtype", pa.null()))  # noqa: E721
    ]


def find_frame_leaves(frame: Any, widths: Mapping[str, int] | None = None) -> FrameLeaves:
    """Find the vectors of a pandas frame from their first values, or else from `widths`."""
    widths, leaves = widths or {}, {}
    for position, name in enumerate(map(str, frame.columns) if widths else ()):
        if name in widths:  # it may have no value that shows a vector
            leaves[position] = [Leaf((name,), nested.UNKNOWN_WIDTH)]
    for position in list_nestable_positions(frame):
        series = frame.iloc[:_PROBE_ROWS, position].dropna()
        series = series if len(series) else frame.iloc[:, position].dropna()[:_PROBE_ROWS]
        if len(series) and isinstance(series.iloc[0], list | tuple | dict | np.ndarray):
            array = _convert_series(series)
            chunks = partial(iter, [array])
            leaves[position] = nested.find_leaves(str(series.name), array.type, chunks)
    return {position: nested.match_widths(items, widths) for position, items in leaves.items()}


def build_frame_header(frame: Any, leaves: FrameLeaves) -> Header:
    all_leaves = [
        leaf
        for position, name in enumerate(frame.columns)
        for leaf in leaves.get(position, [Leaf((str(name),))])
    ]
    names = [element.name for element in nested.list_elements(all_leaves)]
    index_names = list(_find_index_levels(frame))
    return Header(names, "the frame", index_names, nested.group_elements(all_leaves))


def _find_index_levels(frame: Any) -> dict[str, int]:
    """Map the name of each index level to its position, except for names that a column has."""
    # A Dask index has its names in `_meta`.
    names = getattr(frame.index, "_meta", frame.index).names
    levels = {str(name): level for level, name in enumerate(names) if name is not None}
    columns = {normalize_name(str(name)) for name in frame.columns} if levels else set()
    return {name: level for name, level in levels.items() if normalize_name(name) not in columns}


def _convert_leaf(series: Any, path: nested.Path) -> Any:
    for key in path[1:]:
        series = series.astype(object).map(partial(_get_item, key=key))
    return _convert_series(series)


def _get_item(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def _convert_series(series: Any) -> Any:
    """Convert `series` to Arrow. Intervals, periods and objects of mixed types become strings."""
    series = series.sparse.to_dense() if hasattr(series, "sparse") else series
    is_categorical = series.dtype == "category"
    value_dtype = series.dtype.categories.dtype if is_categorical else series.dtype
    if value_dtype.name.startswith(("interval", "period")):
        # A categorical stays one, so that it keeps the declared order of its categories.
        series = series.cat.rename_categories(str) if is_categorical else series.astype("string")
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return pa.array(series.astype("string"), from_pandas=True)


@dataclass(frozen=True, repr=False)
class TableSplit:
    """The selected columns of an Arrow table."""

    table: pa.Table
    selection: ColumnSelection
    text_bytes: int
    decimal: str

    def read_batches(self) -> Iterator[InputBatch]:
        row_count, names = len(self.table), self.selection.stored_names
        batch_size = compute_batch_row_count(row_count, self.text_bytes)
        for start in range(0, row_count, batch_size):
            rows = range(start, min(start + batch_size, row_count))
            # A copy, because pickling a slice would serialize the whole column.
            data = {
                name: pa.concat_arrays(self.table[name][start : rows.stop].chunks) for name in names
            }
            locations = RowLocations.from_range("the table, row", rows)
            text_bytes = self.text_bytes * len(rows) // row_count
            yield self.selection.build_batch(data, start, locations, text_bytes, self.decimal)


def inspect_table(table: pa.Table) -> ArrowColumns:
    return ArrowColumns.from_schema(table.schema, len(table), lambda index: table[index].chunks)


def buffer_stream(data: Any) -> Any:
    """Return an Arrow stream as a table, and any other input unchanged.

    Training, retries and reports read their input several times. A stream may be readable only
    once, and a query need not repeat the order of its rows, so each is read exactly once, here.
    """
    data_type = type(data)  # a DuckDB relation looks up unknown attributes as columns
    if isinstance(data, pa.Table) or hasattr(data_type, "iloc"):
        return data
    if hasattr(data_type, "scanner"):  # an Arrow dataset
        data = data.scanner().to_reader()
    elif hasattr(data_type, "collect_batches"):  # a Polars LazyFrame
        data = data.collect_batches()
    elif hasattr(data_type, "to_reader"):  # an Arrow scanner
        data = data.to_reader()
    elif not hasattr(data_type, "__arrow_c_stream__"):
        return data
    try:
        return _read_stream(pa.RecordBatchReader.from_stream(data))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"cannot read the {data_type.__name__} as a table: {reason}") from None


def _read_stream(reader: pa.RecordBatchReader) -> pa.Table:
    buffered, buffered_bytes = [], 0
    for data in reader:
        buffered.append(data)
        if (buffered_bytes := buffered_bytes + data.nbytes) > MAX_BUFFERED_BYTES:
            break
    else:
        return pa.Table.from_batches(buffered, reader.schema)
    # The mapping outlives the unnamed file, and the operating system can evict its pages.
    with tempfile.TemporaryFile() as file:
        with pa.ipc.new_stream(file, reader.schema) as writer:
            for data in chain(buffered, reader):
                writer.write_batch(data)
        file.flush()
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return pa.ipc.open_stream(pa.py_buffer(mapping)).read_all()
