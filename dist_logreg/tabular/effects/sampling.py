"""Draw a bounded sample of the training rows, which depends only on the order of the rows.

Each part stays on the worker that read it until the fit has ended, so losing a worker requires
reading only that worker's rows again. The sample is never saved or sent to the client.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dist_logreg.distributed.backend import Backend, WorkerFuture
from dist_logreg.io.labels import get_output_count
from dist_logreg.tabular.effects.groups import create_batch
from dist_logreg.tabular.encoding.columns import Column, NumericColumn, ParsedBatch, TextColumn
from dist_logreg.tabular.encoding.schema import TableSchema
from dist_logreg.tabular.table import DistributedTable, LabeledBatch

_MIN_ROW_LIMIT, _MAX_ROW_LIMIT, _MAX_DOCUMENT_COUNT = 250, 20_000, 5000
_MAX_ENTRY_COUNT = 4_000_000  # nonzero terms of all sampled rows
_OUTPUTS_PER_ENTRY = 10  # multiplying an entry by this many coefficients costs as much as encoding


@dataclass(frozen=True, repr=False)
class RowSample:
    batch: ParsedBatch
    weights: np.ndarray  # positive, with a sum of 1


@dataclass(frozen=True, repr=False)
class SampleLayout:
    """Describes the parts of a sample: for each column group, one part for each sampled batch."""

    group_columns: list[np.ndarray]  # Dask would search a list for references, which is slow
    row_count: int

    def assemble_sample(self, group_parts: list[list[Any]]) -> RowSample:
        columns = dict[str, Column]()
        for names, parts in zip(self.group_columns, group_parts, strict=True):
            column_parts = (part_columns for part_columns, _ in parts)
            columns |= dict(zip(names, map(_concatenate_parts, *column_parts), strict=True))
        weights = np.concatenate([weights for _, weights in group_parts[0]])
        batch = create_batch(columns, self.row_count)
        weights = weights / weights.max() if weights.any() else np.ones(self.row_count)
        return RowSample(batch.filter_rows(weights > 0), weights[weights > 0] / weights.sum())


def draw_row_sample(
    backend: Backend, table: DistributedTable, schema: TableSchema, weight: str | None
) -> tuple[SampleLayout, list[list[WorkerFuture]]]:
    """Select the input columns of the sampled rows, and return the futures of the parts."""
    starts = np.cumsum([0, *table.class_counts.sum(axis=1)])
    row_count = min(starts[-1], _choose_row_limit(schema, table.class_counts.shape[1]))
    ranks = np.sort(np.random.default_rng(0).choice(starts[-1], row_count, replace=False))
    batch_ranks = np.split(ranks, ranks.searchsorted(starts[1:-1]))
    input_columns, group_columns, group_parts = set(schema.input_columns), [], []
    for group in table.column_groups:
        names = np.array(
            [*filter(input_columns.__contains__, group.features), *schema.offset_columns], object
        )
        inputs = [
            batch.build_input(names, indices - start, weight)
            for batch, indices, start in zip(group.batches, batch_ranks, starts, strict=False)
            if len(indices)
        ]
        group_columns.append(names)
        group_parts.append(backend.map_tasks(_take_rows, inputs))
    return SampleLayout(group_columns, row_count), group_parts


def _choose_row_limit(schema: TableSchema, class_count: int) -> int:
    entry_count = sum(feature.entries_per_row for feature in schema.features)
    row_cost = entry_count * math.ceil(get_output_count(class_count) / _OUTPUTS_PER_ENTRY)
    has_text = any(feature.reads_text and not feature.is_indicator for feature in schema.features)
    max_limit = _MAX_DOCUMENT_COUNT if has_text else _MAX_ROW_LIMIT
    return max(_MIN_ROW_LIMIT, min(_MAX_ENTRY_COUNT // row_cost, max_limit))


def _take_rows(
    batch: LabeledBatch, names: np.ndarray, indices: np.ndarray, weight: str | None
) -> tuple[list[Any], np.ndarray]:
    """Return each column's rows at `indices`, and their weights. Text leaves its dictionary."""
    weights = batch.multiply_trials(batch.parsed.get_values(weight) if weight else None)
    columns = [
        (column.dictionary.take(column.codes[indices]), column.declared_type)
        if isinstance(column, TextColumn)
        else column.filter_rows(indices)
        for column in map(batch.parsed.columns.__getitem__, names)
    ]
    return columns, np.ones(len(indices)) if weights is None else weights[indices]


def _concatenate_parts(*parts: Any) -> Column:
    if not isinstance(parts[0], NumericColumn):
        strings, declared_types = zip(*parts, strict=True)
        return TextColumn.from_array(pa.concat_arrays(strings), declared_types[0])
    offsets = None
    if any(part.zone_offsets is not None for part in parts):
        offsets = np.concatenate(
            [
                np.zeros(len(part.values)) if part.zone_offsets is None else part.zone_offsets
                for part in parts
            ]
        )
    return NumericColumn(np.concatenate([part.values for part in parts]), parts[0].is_date, offsets)
