"""The marginal distribution of one variable, small enough for the model file.

It names only levels that the schema already holds, and its quantiles are rounded.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dist_logreg.tabular.effects.sampling import RowSample
from dist_logreg.tabular.encoding import serialization as rules
from dist_logreg.tabular.encoding.columns import NumericColumn
from dist_logreg.tabular.encoding.factors.categorical import DatePart, DistinctValues
from dist_logreg.tabular.encoding.features.base import Feature
from dist_logreg.tabular.encoding.features.category import CategoryFeature
from dist_logreg.tabular.formula.terms import Factor

_MAX_LEVEL_COUNT, _MAX_BIN_COUNT = 24, 40
# Outliers would compress the rest of a plot.
_QUANTILE_LEVELS = np.linspace(0.01, 0.99, 21)
_FRACTION_DIGITS = 6
_FRACTIONS = rules.match_list(rules.FRACTION)
_INCREASING = rules.FieldRule(
    lambda values: (
        rules.match_list(rules.NUMBER).predicate(values)
        and len(values) >= 2
        and values == sorted(values)
        and math.isfinite(values[-1] - values[0])
    ),
    "two or more sorted numbers",
)


@dataclass(frozen=True)
class NumberDistribution:
    quantiles: list[float]  # equally spaced in probability
    bounds: list[float]  # of the histogram, whose bins have equal widths
    fractions: list[float]  # of the rows, in each bin
    missing_fraction: float
    is_date: bool
    is_discrete: bool  # whether all values differ by integers

    def serialize_fields(self) -> dict[str, Any]:
        return {
            "quantiles": self.quantiles,
            "bounds": self.bounds,
            "fractions": self.fractions,
            "missing": self.missing_fraction,
            "is_date": self.is_date,
            "is_discrete": self.is_discrete,
        }

    @classmethod
    def deserialize_fields(cls, reader: rules.FieldReader, encoding: Any) -> Self:
        distribution = cls(
            reader.read_field("quantiles", _INCREASING),
            reader.read_field("bounds", _INCREASING),
            reader.read_field("fractions", _FRACTIONS),
            reader.read_field("missing", rules.FRACTION),
            reader.read_field("is_date", rules.BOOLEAN),
            reader.read_field("is_discrete", rules.BOOLEAN),
        )
        reader.require_field(len(distribution.bounds) == 2, "bounds", "two numbers")
        reader.require_field(distribution.fractions, "fractions", "non-empty")
        if parser := getattr(encoding, "parser", None):
            reader.require_field(parser.is_date == distribution.is_date, "is_date", "the column's")
        return distribution


@dataclass(frozen=True)
class LevelDistribution:
    """The most frequent levels, in the model's order.

    A level is a string, a number, or the index of a date part. None stands for the strings that
    have no term of their own, or for a missing number or date.
    """

    levels: list[Any]
    fractions: list[float]

    def serialize_fields(self) -> dict[str, Any]:
        return {"levels": self.levels, "fractions": self.fractions}

    @classmethod
    def deserialize_fields(cls, reader: rules.FieldReader, encoding: Any) -> Self:
        rule = rules.NUMBER if isinstance(encoding, DistinctValues) else rules.STRING
        if isinstance(encoding, DatePart):
            count = encoding.level_count - 1
            rule = rules.FieldRule(
                lambda level: type(level) is int and 0 <= level < count, f"an index below {count}"
            )
        levels = reader.read_field("levels", rules.match_list(rules.allow_null(rule)))
        fractions = reader.read_field("fractions", _FRACTIONS)
        reader.require_field(0 < len(levels) == len(fractions), "fractions", "one for each level")
        return cls(levels, fractions)


type Distribution = NumberDistribution | LevelDistribution


def get_distribution_class(encoding: Any) -> type[Distribution]:
    """`encoding` is a value of `get_variables`."""
    is_number = isinstance(encoding, Feature) and not encoding.text_columns
    return NumberDistribution if is_number else LevelDistribution


def compute_distribution(variable: Factor, encoding: Any, sample: RowSample) -> Distribution | None:
    """Return None if the values cannot be named, as those of hashed columns and free text."""
    batch, weights = sample.batch, sample.weights
    if isinstance(encoding, DatePart | DistinctValues):
        count = encoding.level_count
        fractions = np.bincount(encoding.compute_levels(batch, True), weights, count)[:count]
        values = encoding.values.tolist() if isinstance(encoding, DistinctValues) else range(count)
        return _select_levels(fractions, lambda indices: [values[index] for index in indices])
    if isinstance(encoding, CategoryFeature):
        return _count_levels(encoding, sample)
    column = batch.columns[variable.column]
    return _describe_numbers(column, weights) if isinstance(column, NumericColumn) else None


def _count_levels(feature: CategoryFeature, sample: RowSample) -> LevelDistribution | None:
    levels, index = feature.known_levels
    column = sample.batch.get_text_column(feature.name)
    codes = index.find_codes(column.levels)
    codes = np.where(codes < 0, len(levels), codes)
    fractions = np.bincount(codes, column.count_codes(sample.weights), len(levels) + 1)
    return _select_levels(fractions, lambda indices: levels.take(indices).to_pylist())


def _select_levels(fractions: np.ndarray, get_levels: Any) -> LevelDistribution | None:
    """The last of `fractions` is that of the level None."""
    indices = np.flatnonzero(fractions[:-1] > 0)
    rounded = fractions[indices].round(_FRACTION_DIGITS)
    selection = np.sort(np.argsort(-rounded, kind="stable")[:_MAX_LEVEL_COUNT])
    levels, selected_fractions = get_levels(indices[selection]), rounded[selection].tolist()
    if fractions[-1]:
        levels.append(None)
        selected_fractions.append(float(fractions[-1].round(_FRACTION_DIGITS)))
    return LevelDistribution(levels, selected_fractions) if levels else None


def _describe_numbers(column: NumericColumn, weights: np.ndarray) -> NumberDistribution | None:
    is_missing = np.isnan(column.values)
    missing_fraction = round(float(weights[is_missing].sum()), _FRACTION_DIGITS)
    values, weights = column.values[~is_missing], weights[~is_missing]
    if not len(values):
        return None
    order = values.argsort()
    cumulative = weights[order].cumsum()
    quantiles = values[order[cumulative.searchsorted(_QUANTILE_LEVELS * cumulative[-1])]]
    if quantiles[0] == quantiles[-1]:  # such as a rare flag
        quantiles[[0, -1]] = values[order[[0, -1]]]
    is_discrete = bool(quantiles[0] == quantiles[-1] or (values == np.rint(values)).all())
    quantiles = _round_quantiles(quantiles, is_discrete)
    start, span = float(quantiles[0]), float(quantiles[-1] - quantiles[0])
    bin_count, width = _MAX_BIN_COUNT, span / _MAX_BIN_COUNT
    if is_discrete:  # each bin must hold equally many integers
        start, width = start - 0.5, math.ceil((span + 1) / _MAX_BIN_COUNT)
        bin_count = math.ceil((span + 1) / width)
    stop = start + bin_count * width
    is_inside = (values >= start) & (values <= stop)
    bins = ((values[is_inside] - start) / float(width or 1)).astype(int).clip(max=bin_count - 1)
    fractions = np.bincount(bins, weights[is_inside], bin_count).round(_FRACTION_DIGITS).tolist()
    return NumberDistribution(
        quantiles.tolist(), [start, stop], fractions, missing_fraction, column.is_date, is_discrete
    )


def _round_quantiles(quantiles: np.ndarray, is_discrete: bool) -> np.ndarray:
    """Round to about a thousandth of their range, so that they do not disclose rows' values.

    The ends move inward: outside the range of the data, a function such as log can be undefined.
    """
    low, high = quantiles[0], quantiles[-1]
    if high - low < np.finfo(float).tiny:
        return quantiles
    unit = max(10.0 ** (math.floor(math.log10(high - low)) - 3), is_discrete)
    multiples = np.rint(quantiles / unit).clip(np.ceil(low / unit), np.floor(high / unit))
    return (multiples * unit).clip(low, high)
