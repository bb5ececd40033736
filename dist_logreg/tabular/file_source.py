"""Files as a data source. `data_source` describes the interface.

Workers read the files themselves. The client reads a file only if some worker cannot access it,
or if it is too large for one task and cannot be split, such as a gzip file.
"""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import batched, chain, cycle
from typing import Any

from dist_logreg._utils.messages import format_bytes, log_warning
from dist_logreg.distributed.backend import Backend, TaskInput
from dist_logreg.distributed.lineage import IteratorReplay
from dist_logreg.io import batches, nested
from dist_logreg.io.formats import InspectedFile, inspect_file
from dist_logreg.io.options import ReadOptions, SchemaHints
from dist_logreg.io.storage import InputFile
from dist_logreg.io.text.records import TextRange

_MIN_SPLIT_BYTES = 2 << 20
# Parsing needs over 100 bytes per row, however short it is, so narrow tables get smaller splits.
_STREAMED_BYTES_PER_COLUMN = 2 << 20
_OVERSIZE_FACTOR = 4  # a task is oversized above this multiple of the maximum split size
_MAX_CONCURRENT_REQUESTS = 16
_MAX_GROUP_PARTS = 16  # each part decodes, and discards, the rows before it
_MAX_NOTICES = 3
_MAX_PROBED_FILES = 8  # inspected without a cluster, to find the width of a vector
_INSPECTION_TASKS_PER_THREAD = 4


class FileSource:
    """One or more files with the same columns. The constructor inspects only the first."""

    is_in_memory = False

    def __init__(self, files: list[InputFile], options: ReadOptions, hints: SchemaHints) -> None:
        self.files, self._options, self._was_opened = files, options, False
        self._inspected = [inspect_file(files[0], options, hints)]
        reader = self._inspected[0].reader
        self.is_libsvm, self.has_header = reader.is_libsvm, reader.has_header
        self._hints = replace(
            hints, sibling_columns=tuple(reader.column_names), has_header=self.has_header
        )
        self._merge_columns()
        # Spark writes its first part file even if that has no rows.
        for file in files[1:_MAX_PROBED_FILES] if reader.is_columnar else ():
            if all(leaf.width != nested.UNKNOWN_WIDTH for leaf in self._inspected[0].reader.leaves):
                break
            self._inspected.append(inspect_file(file, options, self._hints))
            self._merge_columns()

    def _merge_columns(self) -> None:
        """Let each reader complete its columns from the other files."""
        distinct = dict.fromkeys(leaf for file in self._inspected for leaf in file.reader.leaves)
        leaves = nested.merge_leaves(nested.match_widths(distinct, self._hints.vector_widths))
        self._inspected = [
            file
            if (reader := file.reader.with_table_leaves(leaves)) is file.reader
            else replace(file, reader=reader)
            for file in self._inspected
        ]
        self.headers = [inspected.header for inspected in self._inspected]
        # Unlike `headers`, this excludes Hive partition columns.
        self.columns = [] if self.is_libsvm else self._inspected[0].reader.column_names

    @property
    def description(self) -> str:
        name = self.files[0].name if len(self.files) == 1 else f"{len(self.files):,} files"
        return f"{name}, {format_bytes(sum(file.size or 0 for file in self.files))}"

    @property
    def is_columnar(self) -> bool:
        """Whether a worker can read a subset of the columns without reading the others."""
        return not self._client_only_paths and all(
            inspected.reader.is_columnar for inspected in self._inspected
        )

    def open_on_workers(self, backend: Backend, is_streaming: bool = False) -> None:
        """Inspect the remaining files, and find the byte offsets at which to split them.

        With `is_streaming`, rows are discarded after use, so the split size determines the peak
        memory.
        """
        if self._was_opened:  # this is a retry after losing a worker
            self.validate_unchanged()
        self._was_opened = True
        self._backend, self._workers = backend, cycle(backend.workers)
        self._client_only_paths = _find_client_only_paths(backend, self.files)
        self._inspect_remaining_files()
        self._choose_split_size(is_streaming)
        self._scan_text_files()
        self._log_notices()

    def inspect_file(self, index: int) -> InspectedFile:
        """Return the metadata of `files[index]`. This needs no cluster."""
        if index < len(self._inspected):
            return self._inspected[index]
        return inspect_file(self.files[index], self._options, self._hints)

    def validate_unchanged(self) -> None:
        """Call this after reading: each split reopens its file, which may have been replaced."""
        for file in self.files:
            if file.is_local:  # a thread would cost more than the system call
                file.validate_unchanged()
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
            remote_files = (file for file in self.files if not file.is_local)
            list(pool.map(InputFile.validate_unchanged, remote_files))

    def has_same_access(self, backend: Backend) -> bool:
        """Whether the current workers can read every file that the workers read when opened."""
        return _find_client_only_paths(backend, self.files) <= self._client_only_paths

    def plan_tasks(
        self, selected_columns: list[str], workers: list[str], is_bounded: bool = False
    ) -> Iterator[TaskInput]:
        """Yield tasks in row order, each on the least loaded of `workers`.

        A task's one argument is a list of splits. With `is_bounded`, or on threads, the client
        reads an oversized split itself and yields a task for each batch.
        """
        assigned_bytes = dict.fromkeys(workers, 0)

        def assign_worker(size: int) -> str:
            assigned_bytes[worker := min(assigned_bytes, key=assigned_bytes.__getitem__)] += size
            return worker

        # Each worker reads its own part of a large row group, unless the client streams it.
        is_streamed = is_bounded or not self._backend.is_remote
        thread_count = self._backend.thread_count * len(workers) // len(self._backend.workers)
        part_count = 1 if is_streamed else min(thread_count, _MAX_GROUP_PARTS)
        groups = self._group_splits(selected_columns, part_count)
        for splits, size, is_client_only in list(groups):
            is_oversized = size > _OVERSIZE_FACTOR * self._max_split_bytes
            if is_client_only or (is_oversized and is_streamed):
                replay = IteratorReplay(partial(batches.read_splits, splits))
                for index, batch in enumerate(batches.read_splits(splits)):
                    worker = assign_worker(batch.text_bytes)
                    read_batch = partial(replay.read_item, index)
                    yield worker, ([self._backend.scatter_reloadable(worker, batch, read_batch)],)
            else:
                yield assign_worker(size), (splits,)

    def _inspect_remaining_files(self) -> None:
        """Read each file's format and header, and choose a default decimal mark for all."""
        remaining = self.files[len(self._inspected) :]
        first = self._inspected[0]
        arguments = self._options, self._hints, first if first.first_line else None
        shared = [file for file in remaining if file.path not in self._client_only_paths]
        # A task costs more than the inspection of a small file.
        files_per_task = 1 + len(shared) // (
            _INSPECTION_TASKS_PER_THREAD * self._backend.thread_count
        )
        inputs = [
            (next(self._workers), (files, *arguments)) for files in batched(shared, files_per_task)
        ]
        worker_results = chain.from_iterable(self._backend.run_tasks(_inspect_files, inputs))
        self._inspected += [
            inspect_file(file, *arguments)
            if file.path in self._client_only_paths
            else next(worker_results)
            for file in remaining
        ]
        for inspected in self._inspected:
            if inspected.reader.is_libsvm != self.is_libsvm:
                raise ValueError(
                    f"{self.files[0].name} and {inspected.file.name} cannot be read together: "
                    "one is in LIBSVM format and one is a table"
                )
        decimals = {inspected.reader.detected_decimal for inspected in self._inspected} - {None}
        decimals = decimals or {self._hints.decimal}
        self.decimal = decimals.pop() if len(decimals) == 1 else None
        self._inspected = [
            replace(file, reader=file.reader.with_default_decimal(self.decimal))
            for file in self._inspected
        ]
        self._merge_columns()

    def _choose_split_size(self, is_streaming: bool) -> None:
        """Give each thread the same number of splits, none much larger than a batch."""
        self._max_split_bytes = batches.BATCH_BYTES
        if is_streaming:
            self._max_split_bytes = min(
                batches.BATCH_BYTES, max(1, len(self.columns)) * _STREAMED_BYTES_PER_COLUMN
            )
        total_bytes = sum(inspected.text_bytes for inspected in self._inspected)
        bytes_per_thread = total_bytes / self._backend.thread_count
        splits_per_thread = max(1, math.ceil(bytes_per_thread / self._max_split_bytes))
        min_bytes = min(_MIN_SPLIT_BYTES, batches.BATCH_BYTES)
        self._split_bytes = max(math.ceil(bytes_per_thread / splits_per_thread), min_bytes)

    def _scan_text_files(self) -> None:
        """Scan byte ranges in parallel, so that splits can start at record boundaries."""
        file_ranges = [
            (inspected, [])
            if inspected.file.path in self._client_only_paths
            else (inspected, inspected.compute_scan_ranges(self._split_bytes))
            for inspected in self._inspected
        ]
        inputs = [
            (next(self._workers), (inspected.text_range, *byte_range))
            for inspected, byte_ranges in file_ranges
            for byte_range in byte_ranges
        ]
        scans = iter(self._backend.run_tasks(TextRange.scan_range, inputs))
        self._inspected = [
            replace(inspected, range_scans=[next(scans) for _ in byte_ranges])
            if byte_ranges or inspected.range_scans
            else inspected
            for inspected, byte_ranges in file_ranges
        ]

    def _log_notices(self) -> None:
        notices = [notice for file in self._inspected for notice in file.reader.notices]
        if count := len(self._client_only_paths):
            notices.append(
                f"the workers cannot access {count:,} of the files; the client sends their rows"
            )
        if (omitted_count := len(notices) - _MAX_NOTICES) > 0:
            notices[_MAX_NOTICES - 1 :] = notices[-1], f"and {omitted_count:,} more such notices"
        for notice in notices:
            log_warning(notice)

    def _group_splits(
        self, selected_columns: list[str], max_group_parts: int
    ) -> Iterator[tuple[list[batches.InputSplit], int, bool]]:
        """Yield (splits, bytes, is_client_only) for each task, merging consecutive small splits."""
        splits: list[batches.InputSplit] = []
        task_bytes, was_client_only = 0, False
        for inspected in self._inspected:
            is_client_only = (
                inspected.reader.is_in_memory or inspected.file.path in self._client_only_paths
            )
            part_count = 1 if is_client_only else max_group_parts
            for split, size in inspected.create_splits(
                selected_columns, self._split_bytes, part_count
            ):
                if splits and (
                    task_bytes + size > self._split_bytes or is_client_only != was_client_only
                ):
                    yield splits, task_bytes, was_client_only
                    splits, task_bytes = [], 0
                splits.append(split)
                task_bytes, was_client_only = task_bytes + size, is_client_only
        yield splits, task_bytes, was_client_only


def _inspect_files(files: Iterable[InputFile], *arguments: Any) -> list[InspectedFile]:
    return [inspect_file(file, *arguments) for file in files]


def _find_client_only_paths(backend: Backend, files: list[InputFile]) -> set[str]:
    """Return the local paths at which some worker finds no file, or a different file."""
    # The members of an archive share its path.
    local_files = list({file.path: file for file in files if file.is_local}.values())
    if not (backend.is_remote and local_files):
        return set()
    inputs = [(worker, (local_files,)) for worker in backend.workers]
    futures = backend.map_tasks(_compute_fingerprints, inputs)
    fingerprints = _compute_fingerprints(local_files), *backend.gather_results(futures)
    return {
        file.path
        for file, on_client, *on_workers in zip(local_files, *fingerprints, strict=True)
        if not on_client or set(on_workers) != {on_client}
    }


def _compute_fingerprints(files: list[InputFile]) -> list[str | None]:
    return [file.compute_fingerprint() for file in files]
