"""Encode a distributed table as the chunks of X and y, on the workers that hold its batches."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from dist_logreg.distributed.backend import Backend, TaskInput
from dist_logreg.distributed.chunked_array import ChunkedArray, describe_chunks
from dist_logreg.tabular.encoding.features.base import DataWarningCounts
from dist_logreg.tabular.encoding.schema import Schema
from dist_logreg.tabular.roles import ColumnRoles
from dist_logreg.tabular.table import ColumnGroup, DistributedTable, LabeledBatch


def encode_table(
    backend: Backend,
    table: DistributedTable,
    schema: Schema,
    roles: ColumnRoles,
    has_folds: bool,
) -> dict[str, ChunkedArray]:
    """Return the chunks of X and y and, where they apply, of the other `SampleArrays`.

    This clears the batches of `table`, so that the workers can free them once they are encoded.
    """
    schemas, batches = backend.broadcast_value(schema), table.column_groups[0].batches
    is_present = {
        "y": True,
        "sample_weight": roles.weight,
        "offset": schema.offset_columns,
        "fold": has_folds,
        "trials": roles.trials,
        "proportions": roles.trials,
        "clusters": roles.cluster_by,
    }
    names = [name for name in is_present if is_present[name]]
    sample_arrays = backend.map_tasks(
        _get_sample_arrays,
        [batch.build_input(schemas[batch.worker], roles.weight) for batch in batches],
    )
    chunks = [chunk for name in names for chunk in backend.select_items(sample_arrays, name)]
    feature_slices = _split_features(table, schema)
    chunk_counts = {
        name: [len(feature_slices) if name == "X" else 1] * len(batches) for name in (*names, "X")
    }

    def generate_inputs() -> Iterator[TaskInput]:
        """Hand over each batch, so that it is freed as soon as it is encoded."""
        while batches:
            for group, feature_slice in feature_slices:
                yield group.batches[0].build_input(schemas[group.batches[0].worker], feature_slice)
            for group in table.column_groups:
                del group.batches[0]

    chunks += backend.map_tasks(_encode_features, generate_inputs())
    return describe_chunks(backend, chunks, chunk_counts)


def _split_features(table: DistributedTable, schema: Schema) -> list[tuple[ColumnGroup, slice]]:
    """Return the column group and the slice of the features for each chunk in a row of chunks."""
    groups = table.column_groups
    if schema.is_libsvm or len(groups) == 1:
        return [(groups[0], slice(None))]
    group_indices = {name: index for index, group in enumerate(groups) for name in group.features}
    feature_slices, start = [], 0
    for index, features in groupby(
        schema.features, lambda feature: group_indices[feature.input_columns[0]]
    ):
        feature_slices.append((groups[index], slice(start, start := start + len(list(features)))))
    return feature_slices


def _get_sample_arrays(
    batch: LabeledBatch, schema: Schema, weight: str | None
) -> dict[str, np.ndarray | None]:
    return {
        "y": batch.labels,
        "sample_weight": batch.parsed.get_values(weight) if weight else None,
        "offset": schema.parse_offsets(batch.parsed),
        "fold": batch.folds,
        "trials": batch.trials,
        "proportions": batch.proportions,
        "clusters": batch.clusters,
    }


def _encode_features(batch: LabeledBatch, schema: Schema, feature_slice: slice) -> object:
    return schema.encode_batch(batch.parsed, DataWarningCounts(), feature_slice)
