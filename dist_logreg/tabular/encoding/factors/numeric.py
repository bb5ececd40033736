"""Numeric factors: a number, its logarithm, polynomials and splines of it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dist_logreg._utils.jit import as_read_only, jit_kernel
from dist_logreg.tabular.encoding import serialization as rules
from dist_logreg.tabular.encoding.columns import ParsedBatch
from dist_logreg.tabular.encoding.factors.base import NumericFactor
from dist_logreg.tabular.encoding.features.base import DataWarningCounts
from dist_logreg.tabular.encoding.onnx_graph import DOUBLE, OnnxGraph
from dist_logreg.tabular.encoding.ramp_basis import evaluate_ramps
from dist_logreg.tabular.encoding.sql import expressions as sql
from dist_logreg.tabular.encoding.sql.expressions import Expression
from dist_logreg.tabular.encoding.sql.inputs import MISSING_NUMBER, SqlInputs

SPLINE_DEGREE = 3
_MAX_LOG1P_SERIES_ARGUMENT = 1e-5

_COEFFICIENTS = rules.FieldRule(
    lambda value: rules.is_finite_array(value, 2) and value.shape[1] == len(value) + 1 > 1,
    "finite floats of shape (degree, degree + 1)",
)
_CENTERS = rules.FieldRule(lambda value: rules.is_finite_array(value, 1), "finite floats")
_KNOTS = rules.FieldRule(
    lambda value: rules.is_finite_array(value, 1) and value[0] < value[-1] >= value.max(),
    "finite floats that span a range",
)


class Identity(NumericFactor):
    kind = "number"

    @property
    def scale(self) -> float:
        return self.source.scale

    @property
    def typical_value(self) -> float:
        return self.source.center

    def transform_values(self, values: np.ndarray, batch: ParsedBatch) -> np.ndarray:
        return values[None]

    def transform_onnx(self, graph: OnnxGraph, values: str) -> str:
        return values

    def combine_sql(self, value: Expression, weights: np.ndarray) -> Expression:
        return sql.subtract_center(value, self.center, self.scale) * weights[0]


class MissingIndicator(Identity):
    """Whether the number is missing: the term that a `NumberFeature` would have had."""

    kind, scale, typical_value = "missing", 1.0, 0.0

    def compute_columns(
        self, batch: ParsedBatch, warning_counts: DataWarningCounts, allow_missing: bool
    ) -> np.ndarray:
        return np.isnan(self.parse_values(batch, allow_missing))[None].astype(float)

    def export_onnx(self, graph: OnnxGraph, allow_missing: bool) -> str:
        is_missing = graph.add_node("IsNaN", graph.add_input(self.source.name, DOUBLE))
        return graph.add_node("Cast", is_missing, to=DOUBLE)

    def read_sql(self, inputs: SqlInputs) -> Expression:
        return self.source.read_sql(inputs)

    def combine_sql(self, value: Expression, weights: np.ndarray) -> Expression:
        return sql.search_intervals(value, [MISSING_NUMBER], [weights[0], 0.0])


@dataclass(frozen=True)
class Logarithm(NumericFactor):
    """log(x), or log(1 + x) with `adds_one`."""

    adds_one: bool
    # The center and the scale of the logarithms, as the option `scale` defines them.
    location: float = 0.0
    spread: float = 1.0

    kind = "log"

    @property
    def scale(self) -> float:
        return self.spread

    @property
    def typical_value(self) -> float:
        return self.location

    def transform_values(self, values: np.ndarray, batch: ParsedBatch) -> np.ndarray:
        limit, advice = (-1, "") if self.adds_one else (0, ". log1p accepts 0")
        problem = f"is not above {limit}, as {self.name} requires{advice}"
        batch.reject_rows(self.source.name, values <= limit, problem)
        return (np.log1p if self.adds_one else np.log)(values)[None]

    def transform_onnx(self, graph: OnnxGraph, values: str) -> str:
        return graph.add_node("Log", graph.add_node("Add", values, float(self.adds_one)))

    def combine_sql(self, value: Expression, weights: np.ndarray) -> Expression:
        branches = [(value > 0.0, Expression("Ln", value))]
        if self.adds_one:  # SQL has no log1p, and 1 + x would round a small x
            small = sql.subtract_center(value, 0, self.spread)
            branches = [
                (
                    Expression("Abs", value) < _MAX_LOG1P_SERIES_ARGUMENT,
                    small - small * small / 2.0,
                ),
                (value > -1.0, Expression("Ln", value + 1.0)),
            ]
        return (sql.build_case(branches) - self.center) * weights[0]

    def serialize_fields(self) -> dict[str, Any]:
        return {"adds_one": self.adds_one, "centre": self.location, "scale": self.spread}

    @classmethod
    def deserialize_fields(cls, reader: rules.FieldReader) -> tuple[Any, ...]:
        return (
            reader.read_field("adds_one", rules.BOOLEAN),
            reader.read_field("centre", rules.NUMBER),
            reader.read_field("scale", rules.POSITIVE),
        )


@dataclass(frozen=True)
class Polynomials(NumericFactor):
    """Polynomials of degree 1 and up, which are orthonormal over the training rows."""

    spread: float
    coefficients: np.ndarray  # of the increasing powers of (x − mean) / spread

    kind = "poly"

    @property
    def column_names(self) -> list[str]:
        return _build_column_names(self.name, len(self.coefficients))

    def transform_values(self, values: np.ndarray, batch: ParsedBatch) -> np.ndarray:
        standardized = (values - self.source.mean) / self.spread
        columns = np.polynomial.polynomial.polyval(standardized, self.coefficients.T)
        is_infinite = ~np.isfinite(columns).all(axis=0)
        batch.reject_rows(self.source.name, is_infinite, f"is too large for {self.name}")
        return columns

    def transform_onnx(self, graph: OnnxGraph, values: str) -> str:
        centered = graph.add_node("Sub", values, float(self.source.mean))
        standardized = graph.add_node("Div", centered, float(self.spread))
        result: Any = self.coefficients[:, -1]
        for coefficient in self.coefficients.T[-2::-1]:  # Horner's rule
            result = graph.add_node("Add", graph.add_node("Mul", standardized, result), coefficient)
        return result

    def combine_sql(self, value: Expression, weights: np.ndarray) -> Expression:
        standardized = sql.subtract_center(value, self.source.mean, self.spread) / self.spread
        return sql.evaluate_polynomial(standardized, weights @ self.coefficients)

    def serialize_fields(self) -> dict[str, Any]:
        return {"scale": self.spread, "coefficients": self.coefficients}

    @classmethod
    def deserialize_fields(cls, reader: rules.FieldReader) -> tuple[Any, ...]:
        spread = reader.read_field("scale", rules.POSITIVE)
        return spread, reader.read_field("coefficients", _COEFFICIENTS)


@dataclass(frozen=True)
class Ramps(NumericFactor):
    """For each two consecutive knots, a column that rises linearly by 1 between them."""

    knots: np.ndarray
    centers: np.ndarray  # subtracted from the columns

    kind = "ramps"

    @property
    def column_names(self) -> list[str]:
        return _build_column_names(self.name, len(self.knots) - 1)

    def transform_values(self, values: np.ndarray, batch: ParsedBatch) -> np.ndarray:
        return evaluate_ramps(values, self.knots, self.centers)

    def transform_onnx(self, graph: OnnxGraph, values: str) -> str:
        offsets = graph.add_node("Sub", values, self.knots[:-1])
        ratios = graph.add_node("Div", offsets, np.diff(self.knots))
        return graph.add_node("Sub", graph.add_node("Clip", ratios, 0.0, 1.0), self.centers)

    def combine_sql(self, value: Expression, weights: np.ndarray) -> Expression:
        starts = weights.cumsum() - weights - weights @ self.centers
        return sql.evaluate_piecewise(value, self.knots, np.column_stack([starts, weights]))

    def serialize_fields(self) -> dict[str, Any]:
        return {"knots": self.knots, "centres": self.centers}

    @classmethod
    def deserialize_fields(cls, reader: rules.FieldReader) -> tuple[Any, ...]:
        knots = reader.read_field("knots", _KNOTS)
        reader.require_field((np.diff(knots) > 0).all(), "knots", "increasing")
        centers = reader.read_field("centres", _CENTERS)
        reader.require_field(len(centers) == len(knots) - 1, "centres", "one for each ramp")
        return knots, centers


@dataclass(frozen=True)
class BSplines(NumericFactor):
    """The cubic B-splines on `knots` except the first, which the intercept replaces."""

    knots: np.ndarray  # the bounds of the training values and, between them, the inner knots

    kind = "bs"

    @property
    def column_names(self) -> list[str]:
        return _build_column_names(self.name, len(self.knots) + SPLINE_DEGREE - 2)

    @property
    def _padded_knots(self) -> np.ndarray:
        return np.pad(self.knots, SPLINE_DEGREE, "edge")

    def transform_values(self, values: np.ndarray, batch: ParsedBatch) -> np.ndarray:
        knots = self._padded_knots
        columns = np.zeros((len(knots) - SPLINE_DEGREE - 1, len(values)))
        _evaluate_splines(as_read_only(np.ascontiguousarray(values)), knots, columns)
        return columns[1:]

    def transform_onnx(self, graph: OnnxGraph, values: str) -> str:
        """The Cox–de Boor recursion, on all splines at once."""
        add_node, knots = graph.add_node, self._padded_knots
        values = add_node("Clip", values, knots[0], knots[-1])
        bounds = np.where(knots == knots[-1], np.inf, knots)  # the last interval is closed
        is_inside = add_node(
            "And",
            add_node("GreaterOrEqual", values, bounds[:-1]),
            add_node("Less", values, bounds[1:]),
        )
        basis = add_node("Cast", is_inside, to=DOUBLE)
        for degree in range(1, SPLINE_DEGREE + 1):
            widths = knots[degree:] - knots[:-degree]
            offsets = add_node("Sub", values, knots[:-degree])
            rising = add_node("Mul", basis, add_node("Div", offsets, np.where(widths, widths, 1)))
            falling = add_node("Sub", basis, rising)
            basis = add_node(
                "Add",
                add_node("Slice", rising, [0], [-1], [1]),
                add_node("Slice", falling, [1], [len(widths)], [1]),
            )
        return add_node("Slice", basis, [1], [len(knots)], [1])

    def combine_sql(self, value: Expression, weights: np.ndarray) -> Expression:
        from scipy.interpolate import BSpline  # slow to import

        spline = BSpline(self._padded_knots, np.append(0, weights), SPLINE_DEGREE)
        knots = np.unique(self.knots)
        taylor_terms = [
            spline(knots[:-1], order) * np.diff(knots) ** order / math.factorial(order)
            for order in range(SPLINE_DEGREE + 1)
        ]
        return sql.evaluate_piecewise(value, knots, np.column_stack(taylor_terms))

    def serialize_fields(self) -> dict[str, Any]:
        return {"knots": self.knots}

    @classmethod
    def deserialize_fields(cls, reader: rules.FieldReader) -> tuple[Any, ...]:
        knots = reader.read_field("knots", _KNOTS)
        reader.require_field((np.diff(knots) >= 0).all(), "knots", "sorted")
        return (knots,)


def _build_column_names(name: str, count: int) -> list[str]:
    return [f"{name}[{index}]" for index in range(count)]


@jit_kernel
def _evaluate_splines(values: np.ndarray, knots: np.ndarray, columns: np.ndarray) -> None:
    """Fill in the splines that are nonzero at each of `values`, by de Boor's algorithm."""
    basis = np.empty(SPLINE_DEGREE + 1)
    for row in range(len(values)):
        x, interval = min(max(values[row], knots[0]), knots[-1]), 0
        for index in range(1, len(knots)):
            interval += (knots[index] <= x) & (knots[index] < knots[-1])
        basis[0] = 1.0
        for degree in range(1, SPLINE_DEGREE + 1):
            rising = 0.0
            for index in range(degree):
                left, right = knots[interval + index + 1 - degree], knots[interval + index + 1]
                share = basis[index] / (right - left)
                basis[index], rising = rising + (right - x) * share, (x - left) * share
            basis[degree] = rising
        for index in range(SPLINE_DEGREE + 1):
            columns[interval - SPLINE_DEGREE + index, row] = basis[index]
