"""Stream new data through a fitted model, in row order and in bounded memory.

Prediction and evaluation both read their input through this module.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle
from typing import Any

from dist_logreg._utils.messages import format_value, log_warning
from dist_logreg.distributed.backend import Backend, TaskFunction, TaskInput, WorkerFuture
from dist_logreg.distributed.backend_selection import open_backend
from dist_logreg.io.batches import InputBatch, InputSplit
from dist_logreg.io.nested import find_vector_widths
from dist_logreg.io.options import ReadOptions
from dist_logreg.tabular.data_source import create_source
from dist_logreg.tabular.encoding.features.base import DataWarningCounts
from dist_logreg.tabular.encoding.schema import Schema
from dist_logreg.tabular.predictor import TablePredictor, read_slices
from dist_logreg.tabular.required_columns import (
    build_schema_hints,
    drop_features,
    find_unused_features,
)
from dist_logreg.tabular.row_progress import track_rows

_MAX_LISTED_WARNINGS = 10
# `stream_results` runs at most two tasks per thread. With more on one worker, others would idle.
_MAX_LOCAL_TASKS = 2


class ModelInput:
    """A data source, and the predictor to apply to it.

    The constructor needs no cluster. It raises `ValueError` if `data` has the wrong format or
    lacks a column, and it applies `options` to the predictor's parsers. A column whose
    coefficients are all zero is not read. `label_columns` are those that an evaluation expects.
    """

    def __init__(
        self,
        predictor: TablePredictor,
        data: Any,
        options: ReadOptions,
        label_columns: Collection[str] = (),
    ) -> None:
        schema = predictor.schema.with_read_options(options)
        if schema.is_libsvm and not options.format:
            options = replace(options, format="libsvm")
        predictor = replace(predictor, schema=schema)
        unused_features = find_unused_features(predictor)
        self.predictor = drop_features(predictor, unused_features)
        hints = build_schema_hints(predictor, self.predictor.schema.input_columns, label_columns)
        hints = replace(hints, vector_widths=find_used_vectors(self.predictor.schema))
        self.source = create_source(data, options, hints, is_model_input=True)
        if self.source.is_libsvm != schema.is_libsvm:
            formats = (
                ("LIBSVM files", "a table") if schema.is_libsvm else ("a table", "LIBSVM files")
            )
            raise ValueError("the model was trained on {}, so it cannot read {}".format(*formats))
        header = self.source.headers[0]
        if not schema.allows_missing:  # the option applies to every feature that the data has
            absent_features = (
                feature
                for feature in unused_features
                if not all(map(header.find_matches, feature.input_columns))
            )
            self.predictor = drop_features(predictor, absent_features)
        header.get_indices(self.predictor.schema.input_columns)  # raises if a column is absent

    @contextmanager
    def open_stream(
        self,
        scheduler: str | None,
        extra_columns: Iterable[str] = (),
        *,
        use_client: bool,
        action: str = "predicting",
        verbose: int = 0,
    ) -> Iterator[None]:
        """Prepare passes over the model's input columns and `extra_columns`.

        They run on the cluster at `scheduler`, else on the current Dask client if `use_client` is
        set, else on threads. On exit, raises `ValueError` if a file changed while it was read.
        """
        with (
            open_backend(scheduler, None, use_client) as backend,
            self.open_on_backend(backend, extra_columns, action, verbose),
        ):
            yield

    @contextmanager
    def open_on_backend(
        self, backend: Backend, extra_columns: Iterable[str], action: str, verbose: int
    ) -> Iterator[None]:
        """Like `open_stream`, within an attempt that the caller has opened on `backend`."""
        self._columns = list(dict.fromkeys([*self.predictor.schema.input_columns, *extra_columns]))
        self.backend = backend
        self.row_count: int | None = None  # set by the first pass
        with track_rows(action, self.source, verbose) as self._report_row_count:
            self.source.open_on_workers(backend, is_streaming=True)
            self._predictors = backend.broadcast_value(self.predictor)
            yield
            self.source.validate_unchanged()

    def _plan_tasks(self) -> Iterator[TaskInput]:
        return self.source.plan_tasks(self._columns, self.backend.workers, is_bounded=True)

    def iterate_row_groups(self, max_rows: int) -> Iterator[tuple[str, WorkerFuture]]:
        """Yield (worker, future of batches) in row order, with at most `max_rows` rows in each.

        This bounds the size of a task's result. The rows are parsed on the workers and stay there.
        """
        workers = cycle(self.backend.workers)
        inputs = ((worker, (*arguments, max_rows)) for worker, arguments in self._plan_tasks())
        for groups, group_count in self.backend.stream_results(_read_groups, inputs):
            for index in range(group_count):
                [group] = self.backend.select_items([groups], index)
                yield next(workers) if group_count > _MAX_LOCAL_TASKS else groups.worker, group
            del groups, group  # free the rows before the next ones are read

    def run_pass(
        self,
        function: TaskFunction,
        *arguments: Any,
        inputs: Iterable[TaskInput] | None = None,
    ) -> Iterator[tuple[WorkerFuture, Any]]:
        """Run `function(predictor, splits, *arguments)` over all rows. Yield results in row order.

        `function` returns a `PassResult`, and this yields (future of its data, its value). The
        first pass logs the warning counts, and later passes must have the same row count.
        `inputs` replaces the source's tasks, and their arguments replace `splits`.
        """
        inputs = (
            (worker, (self._predictors[worker], *task_arguments, *arguments))
            for worker, task_arguments in inputs or self._plan_tasks()
        )
        row_count, warning_counts = 0, DataWarningCounts()
        for data, (value, task_rows, task_warnings) in self.backend.stream_results(
            function, inputs
        ):
            yield data, value
            row_count += task_rows
            warning_counts += task_warnings
            self._report_row_count(row_count)
        if self.row_count is None:
            self.row_count = row_count
            log_data_warnings(warning_counts)
        elif row_count != self.row_count:
            raise ValueError(
                f"the data changed between passes, from {self.row_count:,} rows to {row_count:,}"
            )


def find_used_vectors(schema: Schema) -> dict[str, int]:
    """Return the width in training of each vector that has an element among the model's inputs."""
    used = find_vector_widths(schema.input_columns)
    widths = {} if schema.is_libsvm or not used else find_vector_widths(schema.columns)
    return {name: width for name, width in widths.items() if name in used}


def _read_groups(splits: Iterable[InputSplit], max_rows: int) -> tuple[list[list[InputBatch]], int]:
    """Return lists of batches with at most `max_rows` rows in each, and the number of lists."""
    groups: list[list[InputBatch]] = [[]]
    row_count = 0
    for batch in read_slices(splits, max_rows):
        if row_count + len(batch.locations) > max_rows:
            groups.append([])
            row_count = 0
        groups[-1].append(batch)
        row_count += len(batch.locations)
    return groups, len(groups)


def log_data_warnings(warning_counts: DataWarningCounts) -> None:
    """Log values unseen in training: the most frequent individually, and the rest in one line."""
    for (column, description), count in warning_counts.most_common(_MAX_LISTED_WARNINGS):
        prefix = f"column {format_value(column)}: " if column else ""
        log_warning(f"{prefix}{count:,} {description}")
    if counts := [count for _, count in warning_counts.most_common()[_MAX_LISTED_WARNINGS:]]:
        log_warning(f"{len(counts):,} more columns have {sum(counts):,} such values")
