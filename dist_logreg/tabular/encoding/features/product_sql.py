"""A product of factors in SQL: a search for the row's cell, whose branch has the arithmetic."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from dist_logreg._utils.messages import format_value
from dist_logreg.tabular.encoding.sql.expressions import (
    Expression,
    Operand,
    look_up_code,
    sum_expressions,
)
from dist_logreg.tabular.encoding.sql.inputs import SqlInputs

if TYPE_CHECKING:
    from dist_logreg.tabular.encoding.features.product import ProductFeature


def export_product(
    feature: ProductFeature, inputs: SqlInputs, table: np.ndarray
) -> list[Expression]:
    """`table` has the coefficients by column, cell and output, with a last cell of zeros."""
    if feature.bucket_count:
        raise ValueError(
            f"{format_value(feature.name)} is hashed, which SQL cannot express. "
            "Train with `min_count` instead of `hash_buckets`"
        )
    factors = feature.numeric_factors
    values = [factor.read_sql(inputs) for factor in factors]
    outer_columns = _multiply_outer_columns(feature, inputs, values)

    def combine_columns(weights: np.ndarray) -> Expression:
        if not outer_columns:
            return factors[-1].combine_sql(values[-1], weights)
        pairs = zip(outer_columns, weights.reshape(len(outer_columns), -1), strict=True)
        return sum_expressions(
            [column * factors[-1].combine_sql(values[-1], row) for column, row in pairs]
        )

    if not feature.categorical_factors:
        return [combine_columns(weights) for weights in table[:, 0].T]
    key, logits = _combine_levels(feature, inputs), []
    # The cell after those of the keys is that of rare combinations, or else the one of zeros.
    for cells in table[:, : len(feature.keys) + 1].T:
        results: list[Operand] = [*map(combine_columns, cells)] if factors else [*cells[:, 0]]
        keyed_results = dict(zip(feature.keys.tolist(), results, strict=False))
        logits.append(look_up_code(key, keyed_results, results[-1]))
    return logits


def _multiply_outer_columns(
    feature: ProductFeature, inputs: SqlInputs, values: list[Expression]
) -> list[Expression]:
    """Return the products of the columns of all numeric factors but the last."""
    products: list[Expression] = []
    for factor, value in zip(feature.numeric_factors[:-1], values, strict=False):
        columns = [
            inputs.query.bind_value(factor.combine_sql(value, weights), is_optional=True)
            for weights in np.eye(len(factor.column_names))
        ]
        products = [left * right for left in products for right in columns] or columns
    return products


def _combine_levels(feature: ProductFeature, inputs: SqlInputs) -> Expression:
    """Return the row's key, as `combinations.combine_levels` does."""
    first, *others = feature.categorical_factors
    key = first.read_sql(inputs).cast_to("BIGINT")
    for factor in others:
        key = key * (factor.level_count + 1) + factor.read_sql(inputs)
    return inputs.query.bind_value(key, is_optional=True)
