"""Predict with a table model, either into an array or into files."""

import os
from collections import Counter
from contextlib import ExitStack
from typing import Any

import numpy as np

from dist_logreg._utils.atomic import (
    create_atomic_directory,
    open_atomic,
    require_writable,
    resolve_path,
)
from dist_logreg._utils.imports import is_dask_collection
from dist_logreg._utils.options import accept_if, is_integer, validate_value
from dist_logreg._utils.progress import track_progress
from dist_logreg.distributed.retry import retry_on_worker_loss
from dist_logreg.io.batches import InputSplit
from dist_logreg.io.frames import find_frame_leaves
from dist_logreg.io.options import ReadOptions
from dist_logreg.linalg.conversion import as_matrix
from dist_logreg.tabular.data_source import create_frame_split, is_path_input
from dist_logreg.tabular.destinations import select_read_options, validate_not_input
from dist_logreg.tabular.explanation import Explainer, explain_splits
from dist_logreg.tabular.model_file import ModelState
from dist_logreg.tabular.model_input import ModelInput, find_used_vectors, log_data_warnings
from dist_logreg.tabular.output import (
    PredictionWriter,
    log_escape_counts,
    resolve_output_format,
    serialize_predictions,
)
from dist_logreg.tabular.predictor import TablePredictor
from dist_logreg.tabular.roles import Columns, to_column_list

_REASON_COUNT = accept_if(lambda value: is_integer(value, 0), "a non-negative integer")


@retry_on_worker_loss
def predict_table(
    predictor: TablePredictor, data: Any, method: str, scheduler: str | None, options: ReadOptions
) -> Any:
    """Return the result of the `Model` method named `method`, which is lazy for a Dask frame."""
    if predictor.schema.is_libsvm and not is_path_input(data):
        return predictor.linear.predict(as_matrix(data), method)
    model_input = ModelInput(predictor, data, options)
    if is_dask_collection(data):
        return _predict_lazily(model_input.predictor, data, method, options.decimal)
    with model_input.open_stream(scheduler, use_client=not model_input.source.is_in_memory):
        results = model_input.run_pass(TablePredictor.predict_splits, method)
        predictions = [values for _, values in results]
    return np.concatenate([predictor.linear.create_empty_result(method), *predictions])


def _predict_lazily(predictor: TablePredictor, frame: Any, method: str, decimal: str | None) -> Any:
    import dask.array as da  # slow to import, and only Dask input needs it
    from dask import delayed

    delayed_predictor = delayed(predictor, traverse=False)  # one graph node for all partitions
    chunks = [
        delayed(_predict_partition)(delayed_predictor, partition, index, method, decimal)
        for index, partition in enumerate(frame.to_delayed())
    ]
    meta = predictor.linear.create_empty_result(method)
    shape = (np.nan, *meta.shape[1:])
    return da.concatenate([da.from_delayed(chunk, shape, meta=meta) for chunk in chunks])


def _predict_partition(
    predictor: TablePredictor, partition: Any, index: int, method: str, decimal: str | None
) -> np.ndarray:
    split = _create_partition_split(predictor, partition, index, decimal)
    _, (predictions, _, warning_counts) = predictor.predict_splits([split], method)
    log_data_warnings(warning_counts)
    return predictions


def _create_partition_split(
    predictor: TablePredictor, partition: Any, index: int, decimal: str | None
) -> InputSplit:
    leaves = find_frame_leaves(partition, find_used_vectors(predictor.schema))
    return create_frame_split(partition, index, decimal, predictor.schema.input_columns, leaves)


@retry_on_worker_loss
def explain_table(
    predictor: TablePredictor,
    explainer: Explainer,
    data: Any,
    scheduler: str | None,
    options: ReadOptions,
) -> Any:
    """Return the result of `Model.explain`, which is lazy for a Dask frame."""
    import pandas as pd

    model_input = ModelInput(predictor, data, options)
    if is_dask_collection(data):
        return _explain_lazily(model_input.predictor, explainer, data, options.decimal)
    with model_input.open_stream(scheduler, use_client=not model_input.source.is_in_memory):
        parts = [values for _, values in model_input.run_pass(explain_splits, explainer)]
    index = data.index if isinstance(data, pd.DataFrame) else None
    return explainer.build_frame(parts, index, predictor.linear.classes)


def _explain_lazily(
    predictor: TablePredictor, explainer: Explainer, frame: Any, decimal: str | None
) -> Any:
    import dask.dataframe as dd  # slow to import, and only Dask input needs it
    from dask import delayed

    shared = [delayed(value, traverse=False) for value in (predictor, explainer)]
    partitions = [
        delayed(_explain_partition)(*shared, partition, index, decimal)
        for index, partition in enumerate(frame.to_delayed())
    ]
    meta = explainer.build_frame([], frame._meta.index, predictor.linear.classes)
    return dd.from_delayed(partitions, meta, verify_meta=False)


def _explain_partition(
    predictor: TablePredictor, explainer: Explainer, partition: Any, index: int, decimal: str | None
) -> Any:
    split = _create_partition_split(predictor, partition, index, decimal)
    _, (values, _, warning_counts) = explain_splits(predictor, [split], explainer)
    log_data_warnings(warning_counts)
    return explainer.build_frame([values], partition.index, predictor.linear.classes)


class PredictionJob:
    """One call of `Model.write_predictions`. The constructor validates it without a cluster."""

    def __init__(
        self,
        state: ModelState,
        data: Any,
        output_path: str | os.PathLike[str],
        id_columns: Columns,
        output_format: str | None,
        options: ReadOptions,
        reasons: int | None = None,
    ) -> None:
        predictor, explainer, reason_count = state.predictor, None, 0
        if reasons is not None:
            validate_value("reasons", reasons, _REASON_COUNT)
        if reasons:
            explainer = Explainer.from_state(state, requires_means=True)
            reason_count = min(int(reasons), len(explainer.means))
        self._input = ModelInput(predictor, data, select_read_options(options, data, output_path))
        self._storage_options = options.storage_options
        self._output_path, name = output_path, os.fspath(output_path)
        self._is_directory = (
            name.endswith(("/", os.sep))
            or resolve_path(output_path, options.storage_options).is_dir()
        )
        output_format = resolve_output_format(name, output_format, self._is_directory)
        validate_not_input(self._input.source, output_path, options.storage_options)
        id_names, classes = self._resolve_id_columns(id_columns), predictor.linear.classes
        self._writer = PredictionWriter(output_format, id_names, classes, explainer, reason_count)

    @retry_on_worker_loss
    def run(self, scheduler: str | None, verbose: int) -> int:
        """Write the predictions atomically, and return the row count."""
        writer, directory, escape_counts = self._writer, None, Counter[str]()
        with track_progress("writing", verbose), ExitStack() as stack:
            if self._is_directory:
                directory = stack.enter_context(
                    create_atomic_directory(self._output_path, self._storage_options)
                )
            else:
                require_writable(self._output_path, self._storage_options)
                file = stack.enter_context(open_atomic(self._output_path, self._storage_options))
                write_chunk = stack.enter_context(writer.open_file(file))
            stack.enter_context(
                self._input.open_stream(
                    scheduler, writer.id_columns, use_client=True, verbose=verbose
                )
            )
            max_rows = min(self._input.predictor.max_rows, writer.max_rows)
            inputs = (
                (worker, (batches, directory and directory / f"part-{index:06}.{writer.format}"))
                for index, (worker, batches) in enumerate(self._input.iterate_row_groups(max_rows))
            )
            results = self._input.run_pass(serialize_predictions, writer, inputs=inputs)
            for _, (chunks, unwritten_path, task_escapes) in results:
                if unwritten_path:
                    writer.write_file(unwritten_path, chunks)
                else:
                    for chunk in chunks:
                        write_chunk(chunk)
                escape_counts += task_escapes
        if writer.format != "parquet":
            log_escape_counts(escape_counts, writer.id_columns)
        return self._input.row_count or 0

    def _resolve_id_columns(self, id_columns: Columns) -> list[str]:
        """Return the header's names, except that a feature keeps the model's spelling."""
        header = self._input.source.headers[0]
        names = dict.fromkeys(map(header.resolve_column, to_column_list(id_columns)))
        indices = header.get_indices(self._input.predictor.schema.input_columns)
        model_names = {header.names[index]: name for name, index in indices.items()}
        return [model_names.get(name, name) for name in names]
