"""Resolve `Constraints` against the terms of a schema, which gives one value for each term."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_logreg._utils.messages import format_list, format_value
from dist_logreg.io.labels import get_output_count
from dist_logreg.linalg.panels import build_slices
from dist_logreg.optimize.coefficient_options import CoefficientOptions
from dist_logreg.tabular.constraints.monotone import find_increments
from dist_logreg.tabular.constraints.names import Constraints, Interval, format_suggestion
from dist_logreg.tabular.constraints.term_bounds import TermBounds
from dist_logreg.tabular.encoding.columns import TEXT_TYPE
from dist_logreg.tabular.encoding.features.base import Feature
from dist_logreg.tabular.encoding.features.category import CategoryFeature
from dist_logreg.tabular.encoding.schema import Schema, TableSchema

_MAX_SUGGESTED_TERMS = 100_000


class TermIndex:
    """Finds the terms of a schema by the name of a term, a feature or a column."""

    def __init__(self, schema: Schema, constraints: Constraints) -> None:
        self.schema, self._constraints = schema, constraints
        features = [] if schema.is_libsvm else schema.features
        self._excluded = {} if schema.is_libsvm else schema.excluded_columns
        slices = build_slices(feature.term_count for feature in features)
        self.feature_slices = {item.name: span for item, span in zip(features, slices, strict=True)}
        self._column_features: dict[str, list[Feature]] = defaultdict(list)
        for feature in features:
            for column in feature.input_columns:
                self._column_features[column].append(feature)

    @cached_property
    def term_names(self) -> pa.Array:
        return self.schema.get_term_names()

    @cached_property
    def _term_slices(self) -> dict[str, slice]:
        """Only the terms that the options name, since a schema can have millions."""
        names = [name for option in vars(self._constraints).values() for name in option]
        indices = pc.indices_nonzero(pc.is_in(self.term_names, pa.array(names, TEXT_TYPE)))
        pairs = zip(self.term_names.take(indices).to_pylist(), indices.to_pylist(), strict=True)
        return {name: slice(index, index + 1) for name, index in pairs}

    def find_bounded_terms(self, name: str, interval: Interval) -> slice:
        """A number's name is also that of its term, which leaves its indicator unbounded."""
        if span := self._term_slices.get(name) or self.feature_slices.get(name):
            return span
        if name in self._excluded and name not in self._column_features:
            if interval[0] <= 0 <= interval[1]:
                return slice(0)
            raise ValueError(
                f"`bounds` of {interval} cannot hold for {format_value(name)}, which is left out "
                f"because {self._excluded[name]}"
            )
        raise self._create_name_error("bounds", name)

    def find_penalized_terms(self, name: str) -> list[slice]:
        """A column stands for all the features that read no other column."""
        features = [item for item in self._column_features.get(name, ()) if _is_main_effect(item)]
        if features:
            return [self.feature_slices[feature.name] for feature in features]
        if span := self.feature_slices.get(name) or self._term_slices.get(name):
            return [span]
        if name in self._excluded:
            return []
        raise self._create_name_error("penalty_factor", name)

    def iterate_increments(self, column: str) -> Iterator[slice]:
        """Yield the terms that rise with `column`."""
        if self.schema.is_libsvm:
            if column not in self._term_slices:
                raise self._create_name_error("monotone", column)
            yield self._term_slices[column]
        for feature in self._column_features.get(column, ()):
            span = self.feature_slices[feature.name]
            terms = range(span.start, span.stop)[find_increments(feature, column)]
            yield slice(terms.start, terms.stop)

    def _create_name_error(self, option: str, name: str) -> ValueError:
        subject = f"`{option}` names {format_value(name)}"
        if features := self._column_features.get(name):
            return ValueError(
                f"{subject}, which has no term of its own. Name one that uses it: "
                f"{format_list([feature.name for feature in features])}"
            )
        for feature in (item for items in self._column_features.values() for item in items):
            reference = feature.reference if isinstance(feature, CategoryFeature) else None
            if reference is not None and name == f"{feature.name}={reference}":
                return ValueError(f"{subject}, which is the reference level. Change `reference`")
        candidates = [*self.feature_slices, *self.term_names[:_MAX_SUGGESTED_TERMS].to_pylist()]
        suggestion = format_suggestion(name, dict.fromkeys(candidates))
        return ValueError(f"{subject}, which is not among the model's terms. {suggestion}")


def build_coefficient_options(
    constraints: Constraints, schema: Schema, class_count: int
) -> tuple[CoefficientOptions | None, TermBounds | None]:
    """Return the options for the scaled terms, and the bounds in the units of `coef_`."""
    if constraints == Constraints():
        return None, None
    if constraints.monotone and class_count > 2:
        raise ValueError(
            f"`monotone` for {format_value(next(iter(constraints.monotone)))} needs two classes, "
            f"but the label has {class_count}"
        )
    index = TermIndex(schema, constraints)
    bounds, factors = _build_bounds(constraints, index), _build_factors(constraints, index)
    if not bounds.is_bounded.any():
        return None if factors is None else CoefficientOptions(factors=factors), None
    with np.errstate(over="ignore"):
        lower, upper = np.array([bounds.lower, bounds.upper]) * schema.get_scaling()[1]
    if len(overflows := np.flatnonzero(np.isposinf(lower) | np.isneginf(upper))):
        name = index.term_names[overflows[0]].as_py()
        raise ValueError(f"`bounds` for {format_value(name)} overflow when the column is scaled")
    output_count = get_output_count(class_count)
    lower, upper = (bound[:, None].repeat(output_count, axis=1) for bound in (lower, upper))
    return CoefficientOptions(lower, upper, factors), bounds


def find_bounded_features(
    constraints: Constraints, features: list[Feature], excluded: dict[str, str]
) -> set[str]:
    """Return the names of the features of which `bounds` restricts some term."""
    if not constraints.bounds:
        return set()
    schema = create_draft_schema(features, excluded)
    index, is_bounded = TermIndex(schema, constraints), np.zeros(schema.term_count, bool)
    for name, interval in constraints.bounds.items():
        is_bounded[index.find_bounded_terms(name, interval)] |= np.isfinite(interval).any()
    return {name for name, span in index.feature_slices.items() if is_bounded[span].any()}


def create_draft_schema(features: list[Feature], excluded: dict[str, str]) -> TableSchema:
    """Return a schema that serves only to resolve names."""
    return TableSchema(features, "", [], True, None, [], "impute", excluded)


def _build_bounds(constraints: Constraints, index: TermIndex) -> TermBounds:
    """Intersect the intervals of all the names that cover each term."""
    bounds = TermBounds.create_unbounded(index.schema.term_count)

    def restrict_terms(span: slice, interval: Interval, subject: str) -> None:
        lower, upper = bounds.lower[span], bounds.upper[span]
        if len(conflicts := np.flatnonzero((lower > interval[1]) | (upper < interval[0]))):
            conflict = conflicts[0]
            raise ValueError(
                f"{subject} contradicts the `bounds` of ({lower[conflict]}, {upper[conflict]}) "
                f"for {format_value(index.term_names[span.start + conflict].as_py())}"
            )
        lower.clip(min=interval[0], out=lower)
        upper.clip(max=interval[1], out=upper)

    for name, interval in constraints.bounds.items():
        subject = f"`bounds` of {interval} for {format_value(name)}"
        restrict_terms(index.find_bounded_terms(name, interval), interval, subject)
    for column, interval in constraints.monotone.items():
        for span in index.iterate_increments(column):
            restrict_terms(span, interval, f"`monotone` for {format_value(column)}")
    return bounds


def _build_factors(constraints: Constraints, index: TermIndex) -> np.ndarray | None:
    """Where names overlap, the one with fewer terms applies."""
    assignments = [
        (index.find_penalized_terms(name), factor)
        for name, factor in constraints.penalty_factors.items()
    ]
    assignments.sort(key=lambda item: -sum(span.stop - span.start for span in item[0]))
    factors = np.ones(index.schema.term_count)
    for spans, factor in assignments:
        for span in spans:
            factors[span] = factor
    return None if (factors == 1).all() else factors


def _is_main_effect(feature: Feature) -> bool:
    return len(feature.input_columns) == 1
