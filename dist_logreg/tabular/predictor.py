"""Predict from raw columns: a schema encodes them, and a `LinearPredictor` does the rest.

A `TablePredictor` is all that a worker needs, so this module must not import pandas.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from dist_logreg._utils.thread_pool import split_evenly
from dist_logreg.fitting.prediction import LinearPredictor
from dist_logreg.io.batches import InputBatch, InputSplit, RowLocations, read_splits
from dist_logreg.io.missing_values import mask_na_values
from dist_logreg.linalg.panels import build_slices
from dist_logreg.tabular.encoding.columns import ParsedBatch
from dist_logreg.tabular.encoding.features.base import DataWarningCounts
from dist_logreg.tabular.encoding.schema import Schema

# The readers bound a batch by its input size, but each row produces a probability per class, so
# batches are sliced to this many probabilities: 8 MB as float64, and about 20 MB as CSV.
MAX_BATCH_PROBABILITIES = 1 << 20
_MAX_DERIVED_VALUES = 1 << 24  # that splines and interactions add to a batch

# What a task of `ModelInput.run_pass` returns: (data that stays on the worker, (value, row count,
# warning counts)).
type PassResult[Data, Value] = tuple[Data, tuple[Value, int, DataWarningCounts]]


@dataclass(frozen=True, repr=False)
class TablePredictor:
    """The methods add the unseen levels and imputed values that they meet to `warning_counts`."""

    schema: Schema
    linear: LinearPredictor  # its coefficients apply to the centered and scaled terms

    @cached_property
    def max_rows(self) -> int:
        """The number of rows to predict at a time."""
        features = [] if self.schema.is_libsvm else self.schema.features
        entry_count = sum(feature.entries_per_row for feature in features)
        derived_count = max(1, entry_count - len(self.schema.input_columns))
        row_count = MAX_BATCH_PROBABILITIES // len(self.linear.classes)
        return max(1, min(row_count, _MAX_DERIVED_VALUES // derived_count))

    @cached_property
    def _fortran_linear(self) -> LinearPredictor:
        return self.linear.to_fortran_order()

    @cached_property
    def centered_coef(self) -> np.ndarray:
        """The coefficients minus their mean over the classes, if a softmax ignores that mean."""
        coef = self.linear.coef
        return coef - coef.mean(axis=0) if len(coef) > 1 and not self.linear.one_vs_rest else coef

    def get_unscaled_coefficients(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `coef` and `intercept` in the units of the input columns."""
        coef, (centers, scales) = self.linear.coef, self.schema.get_scaling()
        unscaled, intercept = coef / scales, self.linear.intercept - coef @ (centers / scales)
        features = [] if self.schema.is_libsvm else self.schema.features
        spans = build_slices(feature.term_count for feature in features)
        starts = {feature.name: span.start for feature, span in zip(features, spans, strict=True)}
        for feature, span in zip(features, spans, strict=True):
            for name, factor in feature.list_margins():
                change = factor * coef[:, span] / scales[span]
                if name:
                    unscaled[:, starts[name] : starts[name] + feature.term_count] += change
                else:
                    intercept += change[:, 0]
        return unscaled, intercept

    def compute_logits(self, batch: ParsedBatch, warning_counts: DataWarningCounts) -> np.ndarray:
        return self.multiply_encoded(self.schema.encode_batch(batch, warning_counts), batch)

    def multiply_encoded(self, X: Any, batch: ParsedBatch) -> np.ndarray:
        """Return the logits of `batch`, whose encoding is `X`."""
        return self._fortran_linear.compute_logits(X, self.schema.parse_offsets(batch))

    def iterate_parsed(
        self, splits: Iterable[InputSplit], warning_counts: DataWarningCounts
    ) -> Iterator[tuple[InputBatch, ParsedBatch]]:
        """Read `splits` in batches of at most `max_rows`, and yield each with its parsed inputs."""
        for batch in read_slices(splits, self.max_rows):
            count_footer_lines(batch, warning_counts)
            inputs = replace(batch, table=batch.table.select(self.schema.input_columns))
            inputs = mask_na_values(inputs, self.schema.na_values)
            yield batch, ParsedBatch.from_batch(inputs, self.schema.text_columns)

    def predict_splits(
        self, splits: Iterable[InputSplit], method: str
    ) -> PassResult[None, np.ndarray]:
        """Compute the result of the `Model` method named `method`."""
        predictions, warning_counts = [self.linear.create_empty_result(method)], DataWarningCounts()
        for _, batch in self.iterate_parsed(splits, warning_counts):
            logits = self.compute_logits(batch, warning_counts)
            predictions.append(self.linear.convert_logits(logits, method))
        return None, (np.concatenate(predictions), sum(map(len, predictions)), warning_counts)


def count_footer_lines(batch: InputBatch, warning_counts: DataWarningCounts) -> None:
    if line_count := len(batch.footer):
        warning_counts["", "footer lines were skipped"] += line_count


def read_slices(splits: Iterable[InputSplit], max_rows: int) -> Iterator[InputBatch]:
    """Yield the rows of `splits` in order, in batches of at most `max_rows`."""
    for batch in read_splits(splits):
        if (row_count := len(batch.locations)) <= max_rows:
            yield batch
        else:
            for row_slice in split_evenly(row_count, math.ceil(row_count / max_rows)):
                yield _slice_batch(batch, row_slice)


def _slice_batch(batch: InputBatch, row_slice: slice) -> InputBatch:
    mask = np.zeros(len(batch.locations), bool)
    mask[row_slice] = True
    # Copy the columns: pickling an Arrow view would serialize the whole underlying buffer.
    columns = [column[row_slice].combine_chunks() for column in batch.table.columns]
    return replace(
        batch,
        table=pa.table(columns, names=batch.table.column_names),
        locations=batch.locations.filter_rows(mask),
        footer=batch.footer if mask[-1] else RowLocations([]),
        text_bytes=batch.text_bytes * (row_slice.stop - row_slice.start) // len(mask),
        matrix=None if batch.matrix is None else batch.matrix[row_slice],
    )
