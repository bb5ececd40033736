"""The data source for a `data` argument: a frame, an Arrow stream, or files (`file_source`).

Every source has the same interface. The constructor reads the first header and needs no
cluster. `open_on_workers` completes the inspection, `plan_tasks` assigns the rows to tasks, and
`validate_unchanged` checks afterwards that the input was not modified.
"""

import os
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from dist_logreg._utils.imports import is_dask_collection
from dist_logreg.distributed.backend import Backend, TaskInput
from dist_logreg.distributed.lineage import IteratorReplay
from dist_logreg.io import frames
from dist_logreg.io.batches import InputSplit, estimate_text_bytes
from dist_logreg.io.files import find_files
from dist_logreg.io.frames import FrameLeaves, FrameSplit, buffer_stream
from dist_logreg.io.header import Header
from dist_logreg.io.nested import group_elements, match_widths
from dist_logreg.io.options import TEXT_OPTIONS, ReadOptions, SchemaHints
from dist_logreg.io.storage import InputFile
from dist_logreg.tabular.file_source import FileSource

type DataSource = FileSource | FrameSource | TableSource


def create_source(
    data: Any, options: ReadOptions, hints: SchemaHints, is_model_input: bool = False
) -> DataSource:
    """Return the source that reads `data`.

    With `is_model_input`, empty rows are kept so that predictions line up with the input, and
    Hive partition columns are taken from every directory in a file's path.
    """
    if isinstance(data := buffer_stream(data), pa.Table):
        return TableSource(data, options, hints.vector_widths)
    if hasattr(data, "iloc") and getattr(data, "ndim", None) == 2:
        return FrameSource(
            data, options, hints.column_names if is_model_input else (), hints.vector_widths
        )
    if not is_path_input(data):
        raise ValueError(
            "`data` must be a path, a list of paths, a pandas, Dask or Polars frame, an Arrow "
            f"table or dataset, or a DuckDB relation, not {type(data).__name__}. Pass a single row "
            "as a DataFrame, and arrays to LogisticRegression"
        )
    paths = data if isinstance(data, list | tuple) else [data]
    files = find_files(paths, options.storage_options, is_model_input)
    return FileSource(files, options, replace(hints, keeps_empty_rows=is_model_input))


def is_path_input(data: Any) -> bool:
    paths = data if isinstance(data, list | tuple) else [data]
    return all(isinstance(path, str | os.PathLike) for path in paths)


class _MemorySource:
    """What the sources that are not files have in common."""

    is_libsvm = is_columnar = False
    has_header = is_in_memory = True

    def __init__(self, options: ReadOptions, description: str) -> None:
        options.validate_unset(("format", "sheet", "storage_options", *TEXT_OPTIONS), description)
        self.description, self.decimal = description, options.decimal
        self.files: list[InputFile] = []
        self.headers: list[Header] = []

    @property
    def columns(self) -> list[str]:
        return self.headers[0].column_names

    def open_on_workers(self, backend: Backend, is_streaming: bool = False) -> None:
        self._backend = backend

    def validate_unchanged(self) -> None:
        """Do nothing: unlike a file, a frame is not reopened by each task."""

    def has_same_access(self, backend: Backend) -> bool:
        return True

    def _send_batches(self, split: InputSplit, workers: list[str]) -> Iterator[TaskInput]:
        """Yield a task for each batch of `split`, which the client reads."""
        replay = IteratorReplay(split.read_batches)
        for index, batch in enumerate(split.read_batches()):
            worker, read_batch = workers[index % len(workers)], partial(replay.read_item, index)
            yield worker, ([self._backend.scatter_reloadable(worker, batch, read_batch)],)


class TableSource(_MemorySource):
    """An Arrow table, which `buffer_stream` may have read from a stream."""

    def __init__(self, table: pa.Table, options: ReadOptions, widths: Mapping[str, int]) -> None:
        super().__init__(options, "a table")
        columns = frames.inspect_table(table)
        columns = columns.with_table_leaves(match_widths(columns.leaves, widths))
        self._table, self._columns = table, columns
        groups = group_elements(columns.leaves)
        self.headers = [Header(columns.names, "the table", columns.index_names, groups)]

    def plan_tasks(
        self, selected_columns: list[str], workers: list[str], is_bounded: bool = False
    ) -> Iterator[TaskInput]:
        selection = self._columns.select_columns(self.headers[0].get_indices(selected_columns))
        text_bytes = estimate_text_bytes(len(self._table) * len(self.columns), self._table.nbytes)
        split = frames.TableSplit(self._table, selection, text_bytes, self.decimal or ".")
        return self._send_batches(split, workers)


class FrameSource(_MemorySource):
    """A Dask frame is computed once, when the source is opened, however often it is read."""

    def __init__(
        self,
        frame: Any,
        options: ReadOptions,
        model_columns: Iterable[str],
        widths: Mapping[str, int],
    ) -> None:
        super().__init__(options, "a frame")
        self.frame, self.is_in_memory = frame, not is_dask_collection(frame)
        self._widths = widths
        self._set_leaves(frames.find_frame_leaves(frame, widths) if self.is_in_memory else {})
        # The metadata of a Dask frame does not have the widths of its vectors.
        self._has_unknown_leaves = not self.is_in_memory and frames.list_nestable_positions(frame)
        if self._has_unknown_leaves and not all(map(self.headers[0].find_matches, model_columns)):
            self._set_leaves(frames.find_frame_leaves(frame.partitions[0].compute(), widths))

    def _set_leaves(self, leaves: FrameLeaves) -> None:
        self._leaves, self.headers = leaves, [frames.build_frame_header(self.frame, leaves)]

    def open_on_workers(self, backend: Backend, is_streaming: bool = False) -> None:
        self._backend, self._partitions = backend, []
        if not self.is_in_memory:
            self._partitions = backend.compute_delayed(self.frame.to_delayed())
        if self._has_unknown_leaves:
            found = backend.summarize_values(
                frames.find_frame_leaves, self._partitions, self._widths
            )
            self._set_leaves(dict(ChainMap(*found)))

    def plan_tasks(
        self, selected_columns: list[str], workers: list[str], is_bounded: bool = False
    ) -> Iterator[TaskInput]:
        """Yield a task for each Dask partition, on its worker, or for each pandas batch."""
        self.headers[0].get_indices(selected_columns)  # raises if a column is absent
        arguments = self.decimal, selected_columns, self._leaves
        for index, partition in enumerate(self._partitions):
            split = self._backend.submit_task(
                partition.worker, create_frame_split, partition, index, *arguments
            )
            yield partition.worker, ([split],)
        if self.is_in_memory:
            yield from self._send_batches(create_frame_split(self.frame, None, *arguments), workers)


def create_frame_split(
    frame: Any,
    partition_index: int | None,
    decimal: str | None,
    selected_columns: list[str],
    leaves: FrameLeaves | None = None,
) -> FrameSplit:
    """Wrap a pandas frame. Error messages name `partition_index`, if it is a Dask partition."""
    prefix = "" if partition_index is None else f"partition {partition_index} of "
    return FrameSplit(frame, f"{prefix}the frame, row", decimal or ".", selected_columns, leaves)
