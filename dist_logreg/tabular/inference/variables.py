"""What a table's marginal effects vary: numbers by a small step, and levels one at a time.

A variable replaces one input of some features and encodes them again, so it needs no derivative
of any kind of term. A column's bins and date parts are variables of their own: each is varied while
the column's other terms keep the observed value.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dist_logreg.linalg.panels import build_slices
from dist_logreg.tabular.effects.groups import create_batch
from dist_logreg.tabular.encoding import combinations
from dist_logreg.tabular.encoding.columns import (
    TEXT_TYPE,
    Column,
    DeclaredType,
    NumericColumn,
    TextColumn,
)
from dist_logreg.tabular.encoding.factors.base import FactorEncoding, NumericFactor
from dist_logreg.tabular.encoding.factors.categorical import Bins, DatePart, DistinctValues
from dist_logreg.tabular.encoding.factors.cumulative import Steps
from dist_logreg.tabular.encoding.factors.numeric import Logarithm, MissingIndicator, Polynomials
from dist_logreg.tabular.encoding.features.base import MISSING_LEVEL, Feature
from dist_logreg.tabular.encoding.features.category import CategoryFeature
from dist_logreg.tabular.encoding.features.number import NumberFeature
from dist_logreg.tabular.encoding.features.product import ProductFeature

VARIED_COLUMN = "\0varied"  # what the features of a variable read instead of its column
_UNSEEN_LEVEL = "\0unseen"
_RELATIVE_STEP = 1e-5  # near the cube root of the rounding error, as central differences need
_HOURS_OF_ONE_YEAR = np.arange(365 * 24) / 24


@dataclass(frozen=True)
class Variable:
    column: str
    features: list[Feature]  # those that depend on it. They read it from `VARIED_COLUMN`
    term_indices: np.ndarray  # of `features`
    source: Any  # the `NumberFeature` or `CategoryFeature` that parses the column
    factors: list[FactorEncoding]  # those that depend on it
    # The value of each level by its name, with the reference first. Empty for a derivative.
    levels: dict[str, Any] = field(default_factory=dict)

    def list_effects(self) -> list[tuple[str, str, str]]:
        """Return the column, the term and the reference level of each effect."""
        if not self.levels:
            return [(self.column, self.column, "")]
        reference, *others = self.levels
        return [(self.column, name, reference) for name in others]

    def build_constant_column(self, value: Any, row_count: int) -> Column:
        if isinstance(value, str):
            codes = np.zeros(row_count, np.uint8)
            return TextColumn(codes, pa.array([value], TEXT_TYPE), DeclaredType.TEXT)
        return NumericColumn(np.full(row_count, value), self.source.parser.is_date)

    def bracket_values(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the ends of a short interval around each of `values`, for a difference quotient.

        A spline is constant beyond its outer knots, so at one of them the interval lies inside.
        """
        scales = np.maximum(np.abs(values), self.source.scale)
        is_lowest = is_highest = np.zeros(len(values), bool)
        for factor in self.factors:
            if isinstance(factor, Logarithm):
                scales = np.minimum(scales, values + factor.adds_one)
            elif isinstance(factor, Polynomials):
                scales = np.minimum(scales, factor.spread)
            elif (knots := getattr(factor, "knots", None)) is not None:
                scales = np.minimum(scales, np.diff(np.unique(knots)).min())
                is_lowest = is_lowest | (values == knots[0])
                is_highest = is_highest | (values == knots[-1])
        steps = np.maximum(_RELATIVE_STEP * scales, np.spacing(np.abs(values)))
        return values - steps * (is_highest | ~is_lowest), values + steps * ~is_highest


def map_column_terms(features: Sequence[Feature]) -> dict[str, list[tuple[Feature, range]]]:
    """Return, for each input column, the features that read it and the indices of their terms."""
    readers: dict[str, list[tuple[Feature, range]]] = {}
    for feature, span in zip(features, build_slices(f.term_count for f in features), strict=True):
        for column in feature.input_columns if feature.term_count else []:
            readers.setdefault(column, []).append((feature, range(span.start, span.stop)))
    return readers


def iterate_variables(features: Sequence[Feature]) -> Iterator[Variable]:
    """Yield the variables by input column. Free text and hashed columns have none."""
    for column, readers in map_column_terms(features).items():
        column_features = [feature for feature, _ in readers]
        factors = {
            factor.name: factor
            for feature in column_features
            for factor in getattr(feature, "factors", [])
            if factor.source.name == column
        }.values()
        sources = [*column_features, *(factor.source for factor in factors)]
        source = next((s for s in sources if isinstance(s, NumberFeature | CategoryFeature)), None)
        selections: list[tuple[Callable[[Any], bool], dict[str, Any] | None]] = []
        if isinstance(source, CategoryFeature):
            selections = [(_select_all, _list_text_levels(source))]
        elif distinct := [factor for factor in factors if isinstance(factor, DistinctValues)]:
            selections = [(_select_all, _list_number_levels(distinct[0], column_features))]
        elif source:
            selections = [(_is_continuous, None)] + [
                (partial(_has_name, factor.name), _list_number_levels(factor, column_features))
                for factor in factors
                if isinstance(factor, Bins | Steps | DatePart)
            ]
        for is_selected, levels in selections:
            redirected = [
                (copy, indices)
                for feature, indices in readers
                if (copy := _redirect_feature(feature, column, is_selected))
            ]
            if redirected and (levels is None or len(levels) > 1):
                copies, ranges = zip(*redirected, strict=True)
                selected = list(filter(is_selected, factors))
                indices = np.concatenate(ranges)
                yield Variable(column, list(copies), indices, source, selected, levels or {})


def _select_all(encoding: Any) -> bool:
    return True


def _is_continuous(encoding: Any) -> bool:
    is_number = isinstance(encoding, NumberFeature | NumericFactor)
    return is_number and not isinstance(encoding, Steps | MissingIndicator)


def _has_name(name: str, encoding: Any) -> bool:
    return isinstance(encoding, FactorEncoding) and encoding.name == name


def _redirect_feature(
    feature: Feature, column: str, is_selected: Callable[[Any], bool]
) -> Feature | None:
    """Return a copy whose selected encodings of `column` read `VARIED_COLUMN`; None for none."""
    if not isinstance(feature, ProductFeature):
        is_plain = isinstance(feature, NumberFeature | CategoryFeature)
        return replace(feature, name=VARIED_COLUMN) if is_plain and is_selected(feature) else None
    factors = [
        replace(factor, source=replace(factor.source, name=VARIED_COLUMN))
        if factor.source.name == column and is_selected(factor)
        else factor
        for factor in feature.factors
    ]
    copy = replace(feature, factors=factors)
    return copy if VARIED_COLUMN in copy.input_columns else None


def _list_text_levels(source: CategoryFeature) -> dict[str, str]:
    names, values = source.get_term_names().to_pylist(), source.levels.to_pylist()
    levels = dict(zip(names, values + [_UNSEEN_LEVEL] * source.has_other, strict=True))
    if source.reference is None:
        return levels
    return {f"{source.name}={source.reference or MISSING_LEVEL}": source.reference} | levels


def _list_number_levels(factor: Any, features: list[Feature]) -> dict[str, float]:
    """Return a value in each level of `factor` that occurred in training."""
    if isinstance(factor, Steps):
        factor, seen = (
            Bins(factor.name, factor.source, factor.edges),
            np.arange(len(factor.edges) + 1),
        )
    else:
        seen = _find_seen_levels(factor, features)
    if isinstance(factor, Bins):
        values = np.append(factor.edges, np.nextafter(factor.edges[-1:], np.inf))
    else:
        values = _HOURS_OF_ONE_YEAR if isinstance(factor, DatePart) else factor.values
    column = NumericColumn(values := np.append(values, np.nan), factor.source.parser.is_date)
    batch = create_batch({factor.source.name: column}, len(values))
    levels, positions = np.unique(factor.compute_levels(batch, True), return_index=True)
    is_seen = np.isin(levels, seen)
    names = factor.get_level_names().take(levels[is_seen]).to_pylist()
    return dict(zip(names, values[positions[is_seen]].tolist(), strict=True))


def _find_seen_levels(factor: FactorEncoding, features: list[Feature]) -> np.ndarray:
    levels = [
        digits
        for feature in features
        if isinstance(feature, ProductFeature) and feature.categorical_factors
        for other, digits in zip(
            feature.categorical_factors,
            combinations.split_keys(feature.keys, feature.level_counts),
            strict=True,
        )
        if other.name == factor.name
    ]
    return np.concatenate(levels)
