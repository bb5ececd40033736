"""Learn the knots, bins, levels and scales of a formula's factors from the training rows."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dist_logreg._utils.messages import format_value
from dist_logreg.distributed.backend import Backend, WorkerFuture
from dist_logreg.tabular.encoding.columns import TEXT_TYPE
from dist_logreg.tabular.encoding.factors import categorical, numeric
from dist_logreg.tabular.encoding.factors.base import FactorEncoding
from dist_logreg.tabular.encoding.features.base import DataWarningCounts, Feature
from dist_logreg.tabular.encoding.features.category import CategoryFeature
from dist_logreg.tabular.encoding.features.number import DateFeature, NumberFeature
from dist_logreg.tabular.encoding.quantiles import SortedColumns
from dist_logreg.tabular.encoding.ramp_basis import QUANTILE_INTERVAL_COUNT, fit_ramps
from dist_logreg.tabular.encoding.statistics import build_number_feature, summarize_values
from dist_logreg.tabular.formula.terms import Factor
from dist_logreg.tabular.table import LabeledBatch

ONE_VALUE = "it has only one value"
MAX_DISTINCT_NUMBERS = 1_000_000

_QUANTILE_FUNCTIONS = "bs", "ramps", "bin"
_MIN_POLYNOMIAL_VARIANCE = 1e-11  # that lower degrees do not explain, relative to the power's

# An encoding, or the reason why the factor is left out.
type FittedFactor = FactorEncoding | str


@dataclass(frozen=True)
class FactorFitter:
    """Fits factors to `batches`. `scaling` is the option `scale`."""

    backend: Backend
    batches: list[WorkerFuture]
    scaling: str
    has_intercept: bool

    def fit_factors(self, sources: dict[Factor, Feature]) -> dict[Factor, FittedFactor]:
        """`sources` has, for each factor, the feature of its plain column."""
        fitted: dict[Factor, FittedFactor] = {}
        plans: dict[Factor, tuple[Callable[..., Any], Callable[..., FittedFactor]]] = {}
        for factor, source in sources.items():
            _validate_column_kind(factor, source)
            if not isinstance(source, NumberFeature):
                fitted[factor] = _build_text_levels(source)
            elif not factor.function:
                fitted[factor] = numeric.Identity(str(factor), source)
            elif factor.function not in _QUANTILE_FUNCTIONS:
                plans[factor] = self._plan_sums(factor, source)
        if plans:
            summarizers = np.array([summarize for summarize, _ in plans.values()], object)
            inputs = [batch.build_input(summarizers) for batch in self.batches]
            summaries = zip(*self.backend.run_tasks(_summarize_batch, inputs), strict=True)
            for (factor, (_, finish)), by_batch in zip(plans.items(), summaries, strict=True):
                fitted[factor] = finish(by_batch)
        remaining = {factor: sources[factor] for factor in sources if factor not in fitted}
        return fitted | (self._fit_quantiles(remaining) if remaining else {})

    def _plan_sums(
        self, factor: Factor, source: NumberFeature
    ) -> tuple[Callable[..., Any], Callable[..., FittedFactor]]:
        """Return the function that summarizes a batch, and the one that merges the summaries."""
        name, column = str(factor), factor.column
        match factor.function:
            case "log" | "log1p":
                logarithm = numeric.Logarithm(name, source, factor.function == "log1p")
                finish = partial(_scale_logarithm, logarithm, self.scaling, self.has_intercept)
                return partial(_summarize_logarithm, logarithm), finish
            case "poly":
                summarize = partial(_sum_powers, source, factor.parameter or 1)
                return summarize, partial(_build_polynomials, name, source)
            case "C":
                return partial(_find_distinct, column), partial(_merge_distinct, name, source)
        return partial(_has_zones, column), lambda has_zones: categorical.DatePart(
            name, source, str(factor.function), any(has_zones)
        )

    def _fit_quantiles(self, sources: dict[Factor, Feature]) -> dict[Factor, FittedFactor]:
        names = list(dict.fromkeys(factor.column for factor in sources))
        columns = SortedColumns(self.backend, self.batches, partial(_get_columns, tuple(names)))
        last_ranks = dict(zip(names, columns.row_counts - 1, strict=True))
        positions = {
            factor: _list_positions(factor, last_ranks[factor.column]) for factor in sources
        }
        rank_sets: dict[str, set[int]] = {name: set() for name in names}
        for factor, values in positions.items():
            rank_sets[factor.column] |= {*np.floor(values).tolist(), *np.ceil(values).tolist()}
        ranks = {name: np.array(sorted(rank_sets[name]), np.int64) for name in names}
        statistics = dict(zip(names, columns.select_ranks(list(ranks.values())), strict=True))
        # If the maximum is frequent, the value below it separates it from the others.
        below_ranks = [np.maximum(statistics[name].smaller_counts[-1:] - 1, 0) for name in names]
        below_maxima = dict(zip(names, columns.select_ranks(below_ranks), strict=True))
        fitted: dict[Factor, FittedFactor] = {}
        for factor, source in sources.items():
            name, values = factor.column, statistics[factor.column].values
            lower = values[ranks[name].searchsorted(np.floor(positions[factor]))]
            if values[0] == values[-1]:
                fitted[factor] = ONE_VALUE
            elif factor.function == "bs":  # interpolated, as patsy's knots are
                knots = np.interp(positions[factor], ranks[name], values)
                fitted[factor] = numeric.BSplines(str(factor), source, np.maximum.accumulate(knots))
            elif factor.function == "ramps":
                fitted[factor] = numeric.Ramps(
                    str(factor), source, *fit_ramps(lower, factor.parameter or 1)
                )
            else:
                edges = np.unique(np.minimum(lower[1:-1], below_maxima[name].values))
                fitted[factor] = categorical.Bins(str(factor), source, edges)
        return fitted


def _validate_column_kind(factor: Factor, source: Feature) -> None:
    if factor.function in categorical.DATE_PART_LEVELS and not isinstance(source, DateFeature):
        expected = "dates"
    elif factor.function not in (None, "C") and not isinstance(source, NumberFeature):
        expected = "numbers"
    else:
        return
    raise ValueError(
        f"`formula`: {format_value(str(factor))} needs {expected}, but column "
        f"{format_value(factor.column)} is read as a {source.describe_encoding()[0]}"
    )


def _build_text_levels(source: Feature) -> FactorEncoding:
    if isinstance(source, CategoryFeature):
        reference = pa.array([] if source.reference is None else [source.reference], TEXT_TYPE)
        source = CategoryFeature(source.name, pa.concat_arrays([reference, source.levels]))
    return categorical.TextLevels(source.name, source)


def _list_positions(factor: Factor, last_rank: int) -> np.ndarray:
    """Return the fractional ranks of evenly spaced quantiles, from the minimum to the maximum."""
    count = (factor.parameter or 1) - (numeric.SPLINE_DEGREE - 1) * (factor.function == "bs")
    count = QUANTILE_INTERVAL_COUNT if factor.function == "ramps" else count
    return np.arange(count + 1) * last_rank / count


def _get_columns(names: Sequence[str], batch: LabeledBatch) -> list[np.ndarray]:
    return [batch.parsed.get_values(name) for name in names]


def _summarize_batch(batch: LabeledBatch, summarizers: np.ndarray) -> list[Any]:
    return [summarize(batch) for summarize in summarizers]


def _has_zones(column: str, batch: LabeledBatch) -> bool:
    offsets = batch.parsed.columns[column].zone_offsets
    return offsets is not None and bool(offsets.any())


def _summarize_logarithm(logarithm: numeric.Logarithm, batch: LabeledBatch) -> list[float]:
    return summarize_values(logarithm.compute_columns(batch.parsed, DataWarningCounts(), True)[0])


def _scale_logarithm(
    logarithm: numeric.Logarithm, scaling: str, has_intercept: bool, summaries: Any
) -> FittedFactor:
    summaries = np.array(summaries)
    row_count, parser = summaries[:, 0].sum(), logarithm.source.parser
    scaled = build_number_feature(
        logarithm.name, summaries, row_count, parser, scaling, has_intercept
    )
    assert isinstance(scaled, NumberFeature)
    return replace(logarithm, location=scaled.center, spread=scaled.scale)


def _sum_powers(source: NumberFeature, degree: int, batch: LabeledBatch) -> np.ndarray:
    values = np.nan_to_num((batch.parsed.get_values(source.name) - source.mean) / source.scale)
    power, sums = np.ones(len(values)), []
    for _ in range(2 * degree + 1):
        sums.append(power.sum())
        power *= values
    return np.array(sums)


def _build_polynomials(name: str, source: NumberFeature, batch_sums: Any) -> FittedFactor:
    """Orthonormalize the powers, by the Cholesky factor of their matrix of moments."""
    moments = np.sum(batch_sums, axis=0)
    if not moments[2]:
        return ONE_VALUE
    deviation = np.sqrt(moments[2] / moments[0])
    moments /= moments[0] * deviation ** np.arange(len(moments))
    degrees = np.arange(len(moments) // 2 + 1)
    with suppress(np.linalg.LinAlgError):
        factor = np.linalg.cholesky(moments[degrees[:, None] + degrees])
        if (np.diag(factor) ** 2 > _MIN_POLYNOMIAL_VARIANCE * moments[::2]).all():
            spread = float(source.scale * deviation)
            return numeric.Polynomials(name, source, spread, np.linalg.inv(factor)[1:])
    raise ValueError(
        f"`formula`: column {format_value(source.name)} has too few distinct values, or too "
        f"extreme ones, for {format_value(name)}. Lower the degree, or use bs"
    )


def _find_distinct(column: str, batch: LabeledBatch) -> np.ndarray:
    values = batch.parsed.get_values(column)
    return np.unique(values[~np.isnan(values)] + 0.0)  # −0.0 becomes 0.0


def _merge_distinct(name: str, source: NumberFeature, batch_values: Any) -> FittedFactor:
    if len(values := np.unique(np.concatenate(batch_values))) > MAX_DISTINCT_NUMBERS:
        raise ValueError(
            f"`formula`: {format_value(name)} has more than {MAX_DISTINCT_NUMBERS:,} levels, the "
            "limit for a column that is also used as a number. Use bin"
        )
    return categorical.DistinctValues(name, source, values)
