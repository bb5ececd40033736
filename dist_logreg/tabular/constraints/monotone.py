"""Encode a monotone column so that each of its terms is a non-decreasing function of it.

A sign bound on every such coefficient then makes the logit monotone for all values of all columns.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from dist_logreg._utils.messages import format_value
from dist_logreg.tabular.constraints.names import create_monotone_error
from dist_logreg.tabular.encoding.factors import categorical, numeric
from dist_logreg.tabular.encoding.factors.base import FactorEncoding, NumericFactor
from dist_logreg.tabular.encoding.factors.cumulative import CumulativeSplines, Steps
from dist_logreg.tabular.encoding.features.base import Feature
from dist_logreg.tabular.encoding.features.number import NumberFeature
from dist_logreg.tabular.encoding.features.product import ProductFeature
from dist_logreg.tabular.formula.terms import Term, declare_categories

_NON_DECREASING_FACTORS = (
    numeric.Identity,
    numeric.Logarithm,
    numeric.Ramps,
    Steps,
    CumulativeSplines,
)


def convert_to_cumulative(factor: FactorEncoding) -> FactorEncoding:
    """Return bins or a spline in the cumulative basis, and any other factor as it is."""
    if isinstance(factor, categorical.Bins):
        return Steps(factor.name, factor.source, factor.edges, has_constant=False)
    if not isinstance(factor, numeric.BSplines):
        return factor
    # An inner knot at a boundary adds a column that is constant, or equal to another.
    first, *inner, last = factor.knots
    knots = np.array([first, *(knot for knot in inner if first < knot < last), last])
    return CumulativeSplines(factor.name, factor.source, knots)


def declare_interacting_booleans(
    terms: Sequence[Term], booleans: frozenset[str], columns: Collection[str]
) -> list[Term]:
    """Return `terms` with C(b) for a boolean b in a product with one of `columns`.

    Each value of b then has a slope of its own, which a sign bound can restrict.
    """
    names = booleans.difference(columns)
    return [
        declare_categories([term], names)[0]
        if any(factor.column in columns for factor in term.factors)
        else term
        for term in terms
    ]


def add_constant_columns(features: Sequence[Feature], has_intercept: bool) -> list[Feature]:
    """Give steps the column of their first bin, unless their margin already spans it."""
    margins = {frozenset(_list_factor_names(feature)) for feature in features}
    margins |= {frozenset()} if has_intercept else set()

    def add_constant(feature: ProductFeature) -> ProductFeature:
        names = frozenset(_list_factor_names(feature))
        factors = [
            replace(factor, has_constant=True)
            if isinstance(factor, Steps) and names - {factor.name} not in margins
            else factor
            for factor in feature.factors
        ]
        return replace(feature, factors=factors)

    return [add_constant(item) if isinstance(item, ProductFeature) else item for item in features]


def find_implied_features(
    features: Sequence[Feature], columns: Collection[str], has_intercept: bool
) -> set[str]:
    """Return the names of the monotone features that are positive combinations of other terms.

    Without a penalty, these are the ones to leave out: x goes, and not a column of bs(x), which
    would restrict the curve to be steeper everywhere than in that column's range.
    """
    implied = set()
    for column in columns:
        own = [item for item in features if column in item.input_columns]
        for product in (item for item in own if isinstance(item, ProductFeature)):
            names = set(_list_factor_names(product))
            if has_intercept and any(
                isinstance(item, numeric.BSplines) for item in product.factors
            ):
                implied.add(column)
            has_merged_cells = product.has_other or product.bucket_count
            for feature in own:
                subset = set(_list_factor_names(feature))
                if subset < names and (len(subset) == 1 or not has_merged_cells):
                    implied.add(feature.name)
    return implied


def restore_increments(features: Sequence[Feature], columns: Collection[str]) -> list[Feature]:
    """Keep the aliased terms that have a sign bound, since their substitutes may have one too."""

    def restore_terms(feature: ProductFeature) -> ProductFeature:
        is_free = feature.aliased < _count_constant_terms(feature)
        return replace(feature, aliased=feature.aliased[is_free])

    return [
        restore_terms(feature)
        if isinstance(feature, ProductFeature) and set(feature.input_columns) & set(columns)
        else feature
        for feature in features
    ]


def find_increments(feature: Feature, column: str) -> slice:
    """Return the terms of `feature` that rise with `column`; the others do not depend on it.

    Raise `ValueError` if no sign bounds make the feature monotone.
    """
    if isinstance(feature, NumberFeature):
        return slice(1)  # without the indicator of a missing value
    factors = feature.factors if isinstance(feature, ProductFeature) else []
    own = [factor for factor in factors if factor.source.name == column]
    if not (own and isinstance(own[0].source, NumberFeature)):
        raise ValueError(
            f"`monotone` needs numbers or dates, but column {format_value(column)} is read as a "
            f"{(own[0].source if own else feature).describe_encoding()[0]}"
        )
    assert isinstance(feature, ProductFeature)
    factor = own[0]
    if isinstance(factor, numeric.MissingIndicator):
        return slice(0)
    for other in (other for other in factors if other is not factor):
        if other.source.name == column:
            raise create_monotone_error(column, feature.name, "it has two factors of that column")
        if isinstance(other, NumericFactor):
            reason = (
                f"its slope depends on the number {format_value(other.source.name)}. Interact it "
                "with a category, or with the bins of a column that is not monotone"
            )
            raise create_monotone_error(column, feature.name, reason)
    if isinstance(factor, categorical.DistinctValues):
        reason = "a boolean is a category unless the formula also has that term without it"
        raise create_monotone_error(column, feature.name, reason)
    is_line = isinstance(factor, numeric.Polynomials) and len(factor.coefficients) == 1
    if not (is_line or isinstance(factor, _NON_DECREASING_FACTORS)):
        raise create_monotone_error(
            column,
            feature.name,
            "`prior` has that term in a basis that is not monotone. Train a new model",
        )
    constant_count = _count_constant_terms(feature)
    return slice(constant_count - np.count_nonzero(feature.aliased < constant_count), None)


def _list_factor_names(feature: Feature) -> list[str]:
    if isinstance(feature, ProductFeature):
        return [factor.name for factor in feature.factors]
    return [feature.name]


def _count_constant_terms(feature: ProductFeature) -> int:
    """Return the number of leading terms, aliased ones included, that come from a first bin."""
    has_constant = any(isinstance(item, Steps) and item.has_constant for item in feature.factors)
    return feature.cell_count * has_constant
