"""The interfaces of a factor: numeric columns, or one level in each row."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from dist_logreg.tabular.encoding import serialization as rules
from dist_logreg.tabular.encoding.columns import ParsedBatch
from dist_logreg.tabular.encoding.features.base import (
    DataWarningCounts,
    Feature,
    reject_missing_values,
)
from dist_logreg.tabular.encoding.features.number import DateFeature, NumberFeature
from dist_logreg.tabular.encoding.onnx_graph import DOUBLE, OnnxGraph
from dist_logreg.tabular.encoding.sql.expressions import Expression, build_case
from dist_logreg.tabular.encoding.sql.inputs import MISSING_NUMBER, SqlInputs


@dataclass(frozen=True)
class FactorEncoding(ABC):
    """What training has learned about one factor."""

    name: str  # such as "bin(age, 10)"
    source: Any  # the `Feature` of the plain column, which knows how to parse it

    kind: ClassVar[str]  # in the model file
    format_version: ClassVar[int] = 2  # the earliest version of that file with this kind

    @property
    def discontinuities(self) -> Iterable[float]:
        """The training values at which the factor jumps, so that an export must not round them."""
        return ()

    def serialize_fields(self) -> dict[str, Any]:
        """Return the fields that a subclass adds, for the model file."""
        return {}

    @classmethod
    def deserialize_fields(cls, reader: rules.FieldReader) -> tuple[Any, ...]:
        """Return the values of the fields that a subclass adds, after validating them."""
        return ()

    @staticmethod
    def deserialize_source(reader: rules.FieldReader) -> Feature:
        reader.read_field("kind", rules.match_choice("number"))
        source_class = DateFeature if reader.fields.get("is_date") else NumberFeature
        return source_class.deserialize_fields(reader)

    def with_read_options(self, decimal: str | None, date_order: str | None) -> Self:
        return replace(self, source=self.source.with_read_options(decimal, date_order))

    def parse_values(self, batch: ParsedBatch, allow_missing: bool) -> np.ndarray:
        """Return the numbers or dates of the column, with NaN where they are missing."""
        column = self.source.name
        values = self.source.parser.parse_column(batch, column, ", as it was in training")
        if not allow_missing:
            reject_missing_values(batch, column, np.isnan(values))
        return values


@dataclass(frozen=True)
class NumericFactor(FactorEncoding):
    """A function of a number, with one or more columns. The mean replaces a missing number."""

    is_centered: bool = field(default=False, kw_only=True)

    @property
    def column_names(self) -> list[str]:
        return [self.name]

    @property
    def scale(self) -> float:
        """The divisor of the columns in X."""
        return 1.0

    @property
    def typical_value(self) -> float:
        """What centering subtracts. Only a factor of one column may have one."""
        return 0.0

    @property
    def center(self) -> float:
        return float(self.typical_value) * self.is_centered

    @abstractmethod
    def transform_values(self, values: np.ndarray, batch: ParsedBatch) -> np.ndarray:
        """Return the (columns, rows) array for `values`. Errors name a row of `batch`."""

    @abstractmethod
    def transform_onnx(self, graph: OnnxGraph, values: str) -> str:
        """Add the nodes that map (rows, 1) `values` to (rows, columns)."""

    @abstractmethod
    def combine_sql(self, value: Expression, weights: np.ndarray) -> Expression:
        """Return the centered columns for `value` times `weights`, or NULL if it is invalid."""

    def compute_columns(
        self, batch: ParsedBatch, warning_counts: DataWarningCounts, allow_missing: bool
    ) -> np.ndarray:
        values = self.parse_values(batch, allow_missing)
        if missing_count := int(np.count_nonzero(is_missing := np.isnan(values))):
            if not self.source.has_missing_indicator:
                warning_counts[self.name, "missing values, imputed with the mean"] += missing_count
            values = np.where(is_missing, self.source.mean, values)
        columns = self.transform_values(values, batch)
        return columns - self.center if self.center else columns

    def export_onnx(self, graph: OnnxGraph, allow_missing: bool) -> str:
        values = graph.add_input(self.source.name, DOUBLE)
        if allow_missing:
            is_missing = graph.add_node("IsNaN", values)
            values = graph.add_node("Where", is_missing, float(self.source.mean), values)
        # Clipping would hide an infinite or missing value, for which x − x is NaN.
        shift_or_nan = graph.add_node("Sub", graph.add_node("Sub", values, values), self.center)
        return graph.add_node("Add", self.transform_onnx(graph, values), shift_or_nan)

    def read_sql(self, inputs: SqlInputs) -> Expression:
        """Return the argument of `combine_sql`."""
        value = self.source.read_sql(inputs, self.discontinuities)
        imputed = build_case(
            [(value.build_equality(MISSING_NUMBER), float(self.source.mean))], value
        )
        return inputs.query.bind_value(imputed, is_optional=True)


class CategoricalFactor(FactorEncoding):
    """A level in each row. The first level is the reference, where a fit needs one."""

    @property
    @abstractmethod
    def level_count(self) -> int: ...

    @abstractmethod
    def get_level_names(self) -> pa.Array:
        """Return a name such as "plan=basic" for each level, of type `TEXT_TYPE`."""

    @abstractmethod
    def compute_levels(self, batch: ParsedBatch, allow_missing: bool) -> np.ndarray:
        """Return each row's level, or `level_count` if it is unknown, as unsigned integers."""

    @abstractmethod
    def export_onnx(self, graph: OnnxGraph, allow_missing: bool) -> str:
        """Add nodes for (rows,) `compute_levels`, with `level_count` + 1 for an invalid value."""

    @abstractmethod
    def read_sql(self, inputs: SqlInputs) -> Expression:
        """Return `compute_levels` as an integer, or NULL for an invalid value."""
