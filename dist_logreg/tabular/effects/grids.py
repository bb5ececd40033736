"""The values at which a variable's effect is evaluated, as a plot's axis and as input columns."""

import numpy as np
import pyarrow as pa

from dist_logreg.report.effect import Axis, LevelAxis, NumberAxis, convert_days
from dist_logreg.tabular.effects.distributions import (
    Distribution,
    LevelDistribution,
    NumberDistribution,
)
from dist_logreg.tabular.encoding.columns import (
    TEXT_TYPE,
    Column,
    DeclaredType,
    NumericColumn,
    TextColumn,
)
from dist_logreg.tabular.encoding.factors.categorical import DATE_PART_LEVELS
from dist_logreg.tabular.encoding.features.base import MISSING_LEVEL
from dist_logreg.tabular.encoding.features.category import OTHER_LEVEL
from dist_logreg.tabular.formula.terms import Factor

_CURVE_POINT_COUNT, _POINTS_PER_QUANTILE = 200, 4
_UNSEEN_LEVEL = "\0unseen"
# The first Monday of each month of 2001, in days since 1970. The next six days share its month.
_FIRST_MONDAYS = np.busday_offset(
    np.arange("2001-01", "2002-01", dtype="datetime64[M]"), 0, "forward", "Mon"
).astype(float)


def build_axis(variable: Factor, distribution: Distribution, is_pair: bool, is_date: bool) -> Axis:
    if isinstance(distribution, NumberDistribution):
        return _build_number_axis(str(variable), distribution, is_pair)
    labels = [_format_level(variable, level, is_date) for level in distribution.levels]
    is_date_part = variable.function in DATE_PART_LEVELS
    return LevelAxis(str(variable), labels, np.array(distribution.fractions), is_date_part)


def _format_level(variable: Factor, level: float | str | None, is_date: bool) -> str:
    if level is None:
        return MISSING_LEVEL if variable.function else OTHER_LEVEL
    if isinstance(level, str):
        return level or MISSING_LEVEL
    if isinstance(level, int) and variable.function in DATE_PART_LEVELS:
        return str(DATE_PART_LEVELS[variable.function][level])
    return (
        str(np.datetime_as_string(convert_days(np.array(level)), "auto"))
        if is_date
        else f"{level:.12g}"
    )


def _build_number_axis(name: str, distribution: NumberDistribution, is_pair: bool) -> NumberAxis:
    """The points follow the quantiles. A curve also gets equally spaced points, and NaN."""
    quantiles = np.unique(np.array(distribution.quantiles, float))
    low, high = quantiles[0], quantiles[-1]
    positions = np.arange((len(quantiles) - 1) * _POINTS_PER_QUANTILE + 1) / _POINTS_PER_QUANTILE
    values = np.interp(positions, np.arange(len(quantiles)), quantiles)
    if not is_pair:
        values = np.append(values, np.linspace(low, high, _CURVE_POINT_COUNT))
    values = np.unique((np.rint(values) if distribution.is_discrete else values).clip(low, high))
    missing_fraction = 0 if is_pair else distribution.missing_fraction
    start, stop = distribution.bounds
    return NumberAxis(
        name,
        np.append(values, np.nan) if missing_fraction else values,
        np.linspace(start, stop, len(distribution.fractions) + 1),
        np.array(distribution.fractions),
        missing_fraction,
        distribution.is_date,
    )


def build_grid_columns(
    distributions: dict[Factor, Distribution], axes: list[Axis], date_columns: set[str]
) -> dict[str, Column]:
    """Return the input columns for every combination of the points of `axes`, in C order."""
    columns: dict[str, Column] = {}
    date_parts: dict[str, dict[str, np.ndarray]] = {}
    grid = np.indices([len(axis) for axis in axes]).reshape(len(axes), -1)
    for (variable, distribution), axis, indices in zip(
        distributions.items(), axes, grid, strict=True
    ):
        name = variable.column
        if isinstance(axis, NumberAxis):
            columns[name] = NumericColumn(axis.values[indices], axis.is_date)
            continue
        assert isinstance(distribution, LevelDistribution)
        if variable.function is None:
            levels = [_UNSEEN_LEVEL if level is None else level for level in distribution.levels]
            strings = pa.array(levels, TEXT_TYPE).take(indices)
            columns[name] = TextColumn.from_array(strings, DeclaredType.TEXT)
            continue
        values = np.array(distribution.levels, float)[indices]  # None becomes NaN
        if variable.function in DATE_PART_LEVELS:
            date_parts.setdefault(name, {})[variable.function] = values
        else:
            columns[name] = NumericColumn(values, name in date_columns)
    return columns | {name: _compose_dates(**parts) for name, parts in date_parts.items()}


def _compose_dates(
    month: np.ndarray | float = 0, weekday: np.ndarray | float = 0, hour: np.ndarray | float = 0
) -> NumericColumn:
    """Return times that have these parts, each of which is an index or NaN."""
    mondays = np.interp(month, np.arange(12), _FIRST_MONDAYS)
    return NumericColumn(mondays + weekday + hour / 24, is_date=True)
