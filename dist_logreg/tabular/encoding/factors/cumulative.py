"""Bins and splines in a cumulative basis, which spans the same functions.

Each column rises from 0 to 1, so the function is monotone if all coefficients have one sign.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dist_logreg.tabular.encoding import serialization as rules
from dist_logreg.tabular.encoding.columns import ParsedBatch
from dist_logreg.tabular.encoding.factors.base import NumericFactor
from dist_logreg.tabular.encoding.factors.categorical import Bins
from dist_logreg.tabular.encoding.factors.numeric import BSplines
from dist_logreg.tabular.encoding.onnx_graph import DOUBLE, OnnxGraph
from dist_logreg.tabular.encoding.sql.expressions import Expression, search_intervals


@dataclass(frozen=True)
class Steps(NumericFactor):
    """For each bin after the first, whether the number is in that bin or a higher one."""

    edges: np.ndarray
    has_constant: bool  # whether the first bin has a column too, which is 1 in every row

    kind, format_version = "steps", 3

    @property
    def discontinuities(self) -> np.ndarray:
        return self.edges

    @cached_property
    def column_names(self) -> list[str]:
        labels = Bins("", self.source, self.edges).get_level_names().to_pylist()[:-1]
        return [f"{self.name}>{label}" for label in labels[not self.has_constant :]]

    @property
    def _thresholds(self) -> np.ndarray:
        return np.concatenate([[-np.inf] * self.has_constant, self.edges])

    def transform_values(self, values: np.ndarray, batch: ParsedBatch) -> np.ndarray:
        return (values > self._thresholds[:, None]).astype(float)

    def transform_onnx(self, graph: OnnxGraph, values: str) -> str:
        is_above = graph.add_node("Greater", values, self._thresholds)
        return graph.add_node("Cast", is_above, to=DOUBLE)

    def combine_sql(self, value: Expression, weights: np.ndarray) -> Expression:
        totals = np.append(0, weights.cumsum())[int(self.has_constant) :]
        return search_intervals(value, list(self.edges), list(totals))

    def serialize_fields(self) -> dict[str, Any]:
        return {"edges": self.edges, "has_constant": self.has_constant}

    @classmethod
    def deserialize_fields(cls, reader: rules.FieldReader) -> tuple[Any, ...]:
        return *Bins.deserialize_fields(reader), reader.read_field("has_constant", rules.BOOLEAN)


class CumulativeSplines(BSplines):
    """The I-splines: column j is the sum of the B-splines from j on."""

    kind, format_version = "cumulative bs", 3

    @property
    def column_names(self) -> list[str]:
        return [f"{name[:-1]}:]" for name in super().column_names]

    def transform_values(self, values: np.ndarray, batch: ParsedBatch) -> np.ndarray:
        columns = super().transform_values(values, batch)
        for index in reversed(range(len(columns) - 1)):
            columns[index] += columns[index + 1]
        return columns

    def transform_onnx(self, graph: OnnxGraph, values: str) -> str:
        summation = np.tri(len(self.column_names))
        return graph.add_node("MatMul", super().transform_onnx(graph, values), summation)

    def combine_sql(self, value: Expression, weights: np.ndarray) -> Expression:
        return super().combine_sql(value, weights.cumsum())
