"""Serialize predictions as CSV, TSV or Parquet.

Workers turn each batch into a chunk: encoded and possibly compressed bytes for text, or an Arrow
table for Parquet. Writing a text file then only concatenates chunks, which gzip also allows.
"""

import gzip
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from dist_logreg._utils.messages import format_count, format_value, log_warning
from dist_logreg._utils.options import validate_choice
from dist_logreg._utils.urls import (
    format_path,
)
from dist_logreg.io import parsers
from dist_logreg.io.batches import InputSplit, is_string_type
from dist_logreg.tabular.encoding.columns import ParsedBatch
from dist_logreg.tabular.encoding.features.base import DataWarningCounts
from dist_logreg.tabular.explanation import Explainer
from dist_logreg.tabular.predictor import MAX_BATCH_PROBABILITIES, PassResult, TablePredictor

_FORMULA_PREFIX = r"^[\t\r]|^\s*[-=+@＝＋－＠]"
# A number, or a sign and a word such as -Nx0 or @ann: without ( or | it cannot call anything.
_INERT_TEXT = rf"{parsers.PLAIN_NUMBER}|^[-+@＋－＠][\p{{L}}\p{{M}}\p{{Nd}}_-]*$"
OUTPUT_FORMATS = "csv", "csv.gz", "tsv", "tsv.gz", "parquet"
# The Parquet writer holds metadata for each column of each row group until it is closed.
_ROW_GROUP_BYTES = 1 << 27


def resolve_output_format(path: str, output_format: str | None, is_directory: bool) -> str:
    """Return `output_format`, or else the format that the extension of `path` implies."""
    extension = next((name for name in OUTPUT_FORMATS if path.lower().endswith(f".{name}")), None)
    if output_format and extension and output_format != extension:
        raise ValueError(
            f"`out_format={output_format!r}` contradicts the extension of {format_path(path)}"
        )
    if not (output_format or extension or is_directory):
        raise ValueError(
            f"{format_path(path)} must end in .csv, .csv.gz, .tsv or .parquet, "
            "or in / for a directory"
        )
    validate_choice("out_format", output_format or extension, (*OUTPUT_FORMATS, None))
    return output_format or extension or "csv"


@dataclass(frozen=True)
class PredictionWriter:
    """Writes the columns `id_columns`, "prediction", "p_<class>" for each class, and reasons."""

    format: str
    id_columns: list[str]
    classes: np.ndarray
    explainer: Explainer | None = None
    reason_count: int = 0

    def __post_init__(self) -> None:
        if conflicts := set(self.id_columns) & {*self._prediction_columns, *self._reason_columns}:
            raise ValueError(
                f"the `id` column {format_value(conflicts.pop())} has the same name as an "
                "output column"
            )

    @property
    def _prediction_columns(self) -> list[str]:
        return ["prediction", *(f"p_{value}" for value in self.classes.tolist())]

    @property
    def _reason_columns(self) -> list[str]:
        ranks = range(1, self.reason_count + 1)
        return [f"{prefix}_{rank}" for rank in ranks for prefix in ("reason", "contribution")]

    @property
    def max_rows(self) -> int:
        """The number of rows to serialize in one task."""
        return max(1, MAX_BATCH_PROBABILITIES // (len(self.classes) + len(self._reason_columns)))

    def predict_batch(
        self,
        predictor: TablePredictor,
        ids: list[Any],
        batch: ParsedBatch,
        warning_counts: DataWarningCounts,
    ) -> pa.Table:
        schema, linear = predictor.schema, predictor.linear
        if self.explainer is None or schema.is_libsvm:
            logits = predictor.compute_logits(batch, warning_counts)
            class_indices = linear.compute_class_indices(logits)
            return self._build_table(ids, class_indices, linear.compute_probabilities(logits))
        terms = schema.encode_features(batch, warning_counts)
        logits = predictor.multiply_encoded(schema.stack_terms(len(batch), terms), batch)
        class_indices = linear.compute_class_indices(logits)
        table = self._build_table(ids, class_indices, linear.compute_probabilities(logits))
        reasons = self.explainer.find_reasons(predictor, terms, class_indices, self.reason_count)
        return self._append_reasons(table, *reasons)

    def _append_reasons(self, table: pa.Table, indices: np.ndarray, values: np.ndarray) -> pa.Table:
        """Add the result of `Explainer.find_reasons`. Names stay encoded until they are written."""
        names = pa.array(self.explainer.names if self.explainer else [], pa.string())
        columns = table.columns
        for codes, contributions in zip(indices.T, values.T, strict=True):
            reasons = pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), names)
            columns.append(reasons.dictionary_decode() if self.format == "parquet" else reasons)
            columns.append(pa.array(contributions, mask=codes < 0))
        return pa.table(columns, names=[*table.column_names, *self._reason_columns])

    def _build_table(
        self, ids: list[Any], class_indices: np.ndarray, probabilities: np.ndarray
    ) -> pa.Table:
        """Join `ids`, which has an Arrow array for each of `id_columns`, to the predictions."""
        decoded_ids = [
            column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
            for column in ids
        ]
        labels = pa.array(self.classes.tolist()).take(class_indices)
        names = [*self.id_columns, *self._prediction_columns]
        return pa.table([*decoded_ids, labels, *probabilities.T], names=names)

    def serialize_table(
        self, table: pa.Table, include_header: bool = False
    ) -> tuple[Any, Counter[str]]:
        """Return a chunk, and the number of cells escaped as formulas in each column."""
        if self.format == "parquet":
            return table, Counter()
        columns, counts = zip(*map(_escape_formulas, table.columns), strict=True)
        names = _escape_formulas(pa.array(table.column_names))[0].to_pylist()
        sink, separator = pa.BufferOutputStream(), "\t" if self.format.startswith("tsv") else ","
        options = csv.WriteOptions(include_header=include_header, delimiter=separator)
        csv.write_csv(pa.table(list(columns), names=names), sink, options)
        text = sink.getvalue().to_pybytes()
        chunk = gzip.compress(text, compresslevel=1) if self.format.endswith(".gz") else text
        return chunk, Counter(dict(zip(table.column_names, counts, strict=True)))

    def open_file(self, file: IO[bytes]) -> AbstractContextManager[Callable[[Any], object]]:
        """Start `file`. The context manager gives a function that appends one chunk."""
        empty_ids = [pa.array([], pa.string())] * len(self.id_columns)
        empty_table = self._append_reasons(
            self._build_table(empty_ids, np.empty(0, int), np.empty((0, len(self.classes)))),
            np.empty((0, self.reason_count), np.int32),
            np.empty((0, self.reason_count)),
        )
        if self.format == "parquet":
            dictionary_columns = [*self.id_columns, "prediction", *self._reason_columns[::2]]
            return _open_parquet(file, empty_table, dictionary_columns)
        file.write(self.serialize_table(empty_table, include_header=True)[0])
        return nullcontext(file.write)

    def write_file(self, path: Path, chunks: list[Any]) -> None:
        """Write one complete file of an output directory, and flush it to disk."""
        with path.open("wb") as file:
            with self.open_file(file) as write_chunk:
                for chunk in chunks:
                    write_chunk(chunk)
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def _open_parquet(
    file: IO[bytes], empty_table: pa.Table, dictionary_columns: list[str]
) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that appends a table. The first table determines the file's schema.

    Probabilities rarely repeat, so only `dictionary_columns` are dictionary-encoded.
    """
    from pyarrow.parquet import ParquetWriter

    writer: Any = None
    buffered: list[pa.Table] = []

    def write_table(table: pa.Table) -> None:
        nonlocal writer
        writer = writer or stack.enter_context(
            ParquetWriter(file, table.schema, use_dictionary=dictionary_columns)
        )
        if sum(pending.nbytes for pending in buffered) >= _ROW_GROUP_BYTES:
            writer.write_table(pa.concat_tables(buffered))
            buffered.clear()
        try:
            buffered.append(table.cast(writer.schema))
        except pa.ArrowException as error:
            raise ValueError(f"an `id` column changes type between files: {error}") from None

    with ExitStack() as stack:
        yield write_table
        if not buffered:
            write_table(empty_table)
        writer.write_table(pa.concat_tables(buffered))


def serialize_predictions(
    predictor: TablePredictor,
    splits: Iterable[InputSplit],
    path: Path | None,
    writer: PredictionWriter,
) -> PassResult[None, tuple[list[Any], Path | None, Counter[str]]]:
    """Predict `splits` on a worker. The value is (chunks, `path`, escape counts).

    If the worker can access `path`, it writes the chunks itself, and returns neither.
    """
    chunks, row_count = [], 0
    warning_counts, escape_counts = DataWarningCounts(), Counter[str]()
    for batch, parsed in predictor.iterate_parsed(splits, warning_counts):
        ids = batch.table.select(writer.id_columns).columns
        table = writer.predict_batch(predictor, ids, parsed, warning_counts)
        chunk, batch_escapes = writer.serialize_table(table)
        chunks.append(chunk)
        escape_counts += batch_escapes
        row_count += len(table)
    # The directory's name is unique, so a worker that finds it shares the client's file system.
    if path and path.parent.is_dir():
        writer.write_file(path, chunks)
        chunks, path = [], None
    return None, ((chunks, path, escape_counts), row_count, warning_counts)


def _escape_formulas(column: Any) -> tuple[Any, int]:
    """Return the Arrow array `column` as it is written to CSV, and the number of escaped cells.

    A spreadsheet evaluates a cell that starts like a formula (CSV injection), unless the cell
    has a leading apostrophe.
    """
    if pa.types.is_dictionary(column.type):
        column = column.combine_chunks()
        names = column.dictionary.cast(pa.large_string())
        escaped, count = _escape_formulas(names)
        if count:
            count = pc.not_equal(escaped, names).take(column.indices).true_count
        return escaped.take(column.indices), count
    if pa.types.is_boolean(column.type):
        return pc.if_else(column, "True", "False"), 0
    if not (is_string_type(column.type) or "binary" in str(column.type)):
        return column, 0
    column = column.cast(pa.large_string())
    is_formula = pc.match_substring_regex(column, _FORMULA_PREFIX)
    if not pc.any(is_formula).as_py():
        return column, 0
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(column, _INERT_TEXT))
    escaped = pc.if_else(is_formula, pc.utf8_replace_slice(column, 0, 0, "'"), column)
    return escaped, pc.sum(is_formula).as_py()


def log_escape_counts(escape_counts: Counter[str], column_names: list[str]) -> None:
    """Log how many values of each column, and how many of `column_names`, were escaped."""
    descriptions = [
        f"{format_count(count, 'value')} in column {format_value(name)}"
        for name, count in escape_counts.items()
    ]
    if name_count := _escape_formulas(pa.array(column_names, pa.string()))[1]:
        descriptions.append(format_count(name_count, "column name"))
    if descriptions:
        log_warning(
            "escaped with a leading apostrophe, so that spreadsheets run no formula: "
            f"{', '.join(descriptions)}. Parquet output is never escaped"
        )
