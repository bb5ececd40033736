"""The terms of a table model that belong together, for joint tests and for the order of tables."""

import numpy as np

from dist_logreg.linalg.panels import build_slices
from dist_logreg.tabular.effects.groups import group_by_columns
from dist_logreg.tabular.encoding.schema import Schema, TableSchema


def order_summary_terms(schema: Schema) -> np.ndarray:
    """Return the indices of the terms in the order of `Model.summary`."""
    if schema.is_libsvm:
        return np.arange(schema.term_count)
    return np.concatenate([indices for _, indices in _list_column_groups(schema)])


def group_tested_terms(schema: Schema) -> tuple[list[str], list[np.ndarray]]:
    """Return each input column and interaction, and the indices of all terms that depend on it.

    Without its interactions, the test of a column would depend on how the others are coded.
    """
    if schema.is_libsvm:
        return schema.get_term_names().to_pylist(), list(np.arange(schema.term_count)[:, None])
    groups = _list_column_groups(schema)
    by_column: dict[str, list[int]] = {}
    for index, (columns, _) in enumerate(groups):
        for column in columns:
            by_column.setdefault(column, []).append(index)
    tested = [[column] for column in by_column] + [keys for keys, _ in groups if len(keys) > 1]
    members = (set.intersection(*(set(by_column[key]) for key in keys)) for keys in tested)
    indices = [np.concatenate([groups[index][1] for index in sorted(item)]) for item in members]
    return list(map(":".join, tested)), indices


def _list_column_groups(schema: TableSchema) -> list[tuple[list[str], np.ndarray]]:
    spans = build_slices(feature.term_count for feature in schema.features)
    return [
        (group.keys, np.r_[*(spans[index] for index in group.feature_indices)])
        for group in group_by_columns(schema.features)
    ]
