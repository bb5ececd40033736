"""The columns that new data must have: only those that can affect the model's predictions."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from dist_logreg.io.options import SchemaHints
from dist_logreg.tabular.encoding.features.base import Feature
from dist_logreg.tabular.predictor import TablePredictor


def find_unused_features(predictor: TablePredictor) -> list[Feature]:
    """Return the features whose coefficients are all zero, as an L1 penalty leaves them."""
    if predictor.schema.is_libsvm:
        return []
    features = predictor.schema.features
    ends = np.cumsum([feature.term_count for feature in features])
    is_nonzero = np.split(predictor.linear.coef.any(axis=0), ends[:-1])
    return [feature for feature, mask in zip(features, is_nonzero, strict=True) if not mask.any()]


def drop_features(predictor: TablePredictor, features: Iterable[Feature]) -> TablePredictor:
    """Return `predictor` without the terms of `features`."""
    schema, names = predictor.schema, {feature.name for feature in features}
    if schema.is_libsvm or not names:
        return predictor
    is_kept = [feature.name not in names for feature in schema.features]
    term_mask = np.repeat(is_kept, [feature.term_count for feature in schema.features])
    kept_features = [feature for feature in schema.features if feature.name not in names]
    return TablePredictor(
        replace(schema, features=kept_features),
        replace(predictor.linear, coef=predictor.linear.coef[:, term_mask]),
    )


def build_schema_hints(
    predictor: TablePredictor, used_columns: Collection[str], label_columns: Collection[str]
) -> SchemaHints:
    """Return hints by which a file with no header may omit whole groups of unused columns.

    Such a file is identified by its column count, so a count that two selections share is left
    out. `label_columns` are the label and the weight if the file must have the label, else empty.
    """
    schema, hints = predictor.schema, predictor.schema.get_schema_hints()
    if schema.is_libsvm:
        return hints
    # The columns that were not dropped by the user, those that have terms, and those in use.
    groups = [*schema.input_columns, *schema.excluded_columns], schema.input_columns, used_columns
    extras: list[Collection[str]] = [[schema.label], label_columns]
    selections = dict.fromkeys(
        tuple(filter({*group, *extra}.__contains__, schema.columns))
        for group in groups
        for extra in extras
    )
    # The whole table comes first, and the whole table without its label second.
    orders = hints.column_orders[:1] if label_columns else hints.column_orders
    counts = Counter(map(len, selections))
    unambiguous = (names for names in selections if counts[len(names)] == 1)
    return replace(
        hints,
        column_orders=(*orders, *unambiguous),
        column_names=tuple(filter(set(used_columns).__contains__, hints.column_names))
        or hints.column_names,
    )
