"""Categorical factors: the levels of text, and the bins, values and date parts of numbers."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dist_logreg._utils.jit import as_read_only, jit_kernel
from dist_logreg._utils.messages import format_value
from dist_logreg.tabular.encoding import serialization as rules
from dist_logreg.tabular.encoding.columns import TEXT_TYPE, ParsedBatch, prefix_strings
from dist_logreg.tabular.encoding.factors.base import CategoricalFactor
from dist_logreg.tabular.encoding.features.base import MISSING_LEVEL, DataWarningCounts, Feature
from dist_logreg.tabular.encoding.features.category import CategoryFeature, HashedFeature
from dist_logreg.tabular.encoding.onnx_graph import DOUBLE, INT64, OnnxGraph
from dist_logreg.tabular.encoding.sql import expressions as sql
from dist_logreg.tabular.encoding.sql.expressions import Expression
from dist_logreg.tabular.encoding.sql.inputs import MISSING_NUMBER, SqlInputs

_MILLISECONDS_PER_DAY, _MILLISECONDS_PER_HOUR = 86_400_000, 3_600_000
_WEEKDAY_OF_EPOCH = 3
_MAX_EXPORTED_VALUES = 10_000  # ONNX compares each row with every one of them
DATE_PART_LEVELS: dict[str, list[Any]] = {
    "hour": list(range(24)),
    "weekday": ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"],
    "month": list(range(1, 13)),
}
_INCREASING = rules.FieldRule(
    lambda value: rules.is_finite_array(value, 1) and (np.diff(value) > 0).all(),
    "finite, increasing floats",
)


class TextLevels(CategoricalFactor):
    """The terms of `source`: a category with no reference and no term for rare levels."""

    kind = "levels"

    @property
    def level_count(self) -> int:
        return self.source.term_count

    def get_level_names(self) -> pa.Array:
        return self.source.get_term_names()

    def compute_levels(self, batch: ParsedBatch, allow_missing: bool) -> np.ndarray:
        [group] = self.source.encode_batch(batch, DataWarningCounts(), allow_missing)
        levels = np.where(group.code_terms < 0, self.level_count, group.code_terms)
        return levels.astype(np.min_scalar_type(self.level_count)).take(group.codes)

    def export_onnx(self, graph: OnnxGraph, allow_missing: bool) -> str:
        return self.source.add_term_indices(graph, allow_missing)

    def read_sql(self, inputs: SqlInputs) -> Expression:
        return self.source.read_sql(inputs)

    @staticmethod
    def deserialize_source(reader: rules.FieldReader) -> Feature:
        reader.read_field("kind", rules.match_choice("category"))
        source_class = HashedFeature if reader.fields.get("buckets") else CategoryFeature
        return source_class.deserialize_fields(reader)


class _NumberLevels(CategoricalFactor):
    """Levels that are a function of a number. A missing number has the last level."""

    @abstractmethod
    def _list_labels(self) -> list[Any]:
        """Return the labels of the other levels."""

    @abstractmethod
    def _classify_values(self, values: np.ndarray, batch: ParsedBatch) -> np.ndarray:
        """Return the level of each of `values`. That of NaN is ignored."""

    @abstractmethod
    def _classify_onnx(self, graph: OnnxGraph, values: str) -> str:
        """Add the nodes that map finite (rows, 1) `values` to their levels, of that shape."""

    @abstractmethod
    def _classify_sql(self, inputs: SqlInputs, value: Expression) -> Expression:
        """Return the level of a `value` that is neither missing nor invalid."""

    def get_level_names(self) -> pa.Array:
        labels = [*map(str, self._list_labels()), MISSING_LEVEL]
        return prefix_strings(f"{self.name}=", pa.array(labels, TEXT_TYPE))

    def compute_levels(self, batch: ParsedBatch, allow_missing: bool) -> np.ndarray:
        values = self.parse_values(batch, allow_missing)
        levels = self._classify_values(values, batch).astype(np.min_scalar_type(self.level_count))
        levels[np.isnan(values)] = self.level_count - 1
        return levels

    def export_onnx(self, graph: OnnxGraph, allow_missing: bool) -> str:
        add_node, values = graph.add_node, graph.add_input(self.source.name, DOUBLE)
        is_invalid, invalid_level = (
            add_node("IsNaN", add_node("Sub", values, values)),
            self.level_count + 1,
        )
        levels = self._classify_onnx(graph, add_node("Where", is_invalid, 0.0, values))
        levels = add_node("Where", is_invalid, invalid_level, levels)
        if allow_missing:
            levels = add_node("Where", add_node("IsNaN", values), self.level_count - 1, levels)
        return add_node("Reshape", levels, [-1])

    def read_sql(self, inputs: SqlInputs) -> Expression:
        value = self.source.read_sql(inputs, self.discontinuities)
        levels = self.level_count - 1, self._classify_sql(inputs, value)
        return sql.search_intervals(value, [MISSING_NUMBER], levels)

    def _format_values(self, values: np.ndarray) -> list[str]:
        if self.source.parser.is_date:
            times = np.rint(values * _MILLISECONDS_PER_DAY).astype("datetime64[ms]")
            labels = np.datetime_as_string(times, "auto").tolist()
        else:
            labels = [f"{value:.12g}" for value in values]
        return labels if len(set(labels)) == len(labels) else list(map(repr, values.tolist()))


@dataclass(frozen=True)
class Bins(_NumberLevels):
    """The intervals between `edges`, each of which includes its upper edge."""

    edges: np.ndarray

    kind = "bin"

    @property
    def discontinuities(self) -> np.ndarray:
        return self.edges

    @property
    def level_count(self) -> int:
        return len(self.edges) + 2

    def _list_labels(self) -> list[Any]:
        edges = self._format_values(self.edges)
        upper_edges = [*(f"{edge}]" for edge in edges), "inf)"]
        return [f"({low}, {high}" for low, high in zip(["-inf", *edges], upper_edges, strict=True)]

    def _classify_values(self, values: np.ndarray, batch: ParsedBatch) -> np.ndarray:
        return _count_smaller(self.edges, values)

    def _classify_onnx(self, graph: OnnxGraph, values: str) -> str:
        return _add_smaller_count(graph, self.edges, values)

    def _classify_sql(self, inputs: SqlInputs, value: Expression) -> Expression:
        return sql.search_intervals(value, list(self.edges), range(len(self.edges) + 1))

    def serialize_fields(self) -> dict[str, Any]:
        return {"edges": self.edges}

    @classmethod
    def deserialize_fields(cls, reader: rules.FieldReader) -> tuple[Any, ...]:
        return (reader.read_field("edges", _INCREASING),)


@dataclass(frozen=True)
class DistinctValues(_NumberLevels):
    """A level for each value of a column that other terms read as numbers."""

    values: np.ndarray

    kind = "values"

    @property
    def discontinuities(self) -> np.ndarray:
        return self.values

    @property
    def level_count(self) -> int:
        return len(self.values) + 1

    def _list_labels(self) -> list[Any]:
        return self._format_values(self.values)

    def _classify_values(self, values: np.ndarray, batch: ParsedBatch) -> np.ndarray:
        indices = _count_smaller(self.values[:-1], values)
        return np.where(self.values[indices] == values, indices, self.level_count)

    def _classify_onnx(self, graph: OnnxGraph, values: str) -> str:
        if len(self.values) > _MAX_EXPORTED_VALUES:
            raise ValueError(
                f"{format_value(self.name)} has more than {_MAX_EXPORTED_VALUES:,} levels, the "
                "limit for ONNX. List its column in `categorical`"
            )
        indices = _add_smaller_count(graph, self.values[:-1], values)
        is_known = graph.add_node("Equal", graph.add_node("Gather", self.values, indices), values)
        return graph.add_node("Where", is_known, indices, self.level_count)

    def _classify_sql(self, inputs: SqlInputs, value: Expression) -> Expression:
        levels = [
            sql.build_case([(value.build_equality(known), index)], self.level_count)
            for index, known in enumerate(self.values)
        ]
        return sql.search_intervals(value, list(self.values[:-1]), levels)

    def serialize_fields(self) -> dict[str, Any]:
        return {"values": self.values}

    @classmethod
    def deserialize_fields(cls, reader: rules.FieldReader) -> tuple[Any, ...]:
        values = reader.read_field("values", _INCREASING)
        reader.require_field(len(values), "values", "non-empty")
        return (values,)


@dataclass(frozen=True)
class DatePart(_NumberLevels):
    """The hour, weekday or month of a time, in the zone that each value states, or else UTC."""

    part: str
    has_zones: bool  # whether some training value was not in UTC

    kind = "date part"

    @property
    def level_count(self) -> int:
        return len(DATE_PART_LEVELS[self.part]) + 1

    def _list_labels(self) -> list[Any]:
        return DATE_PART_LEVELS[self.part]

    def _classify_values(self, values: np.ndarray, batch: ParsedBatch) -> np.ndarray:
        if (offsets := batch.columns[self.source.name].zone_offsets) is not None:
            values = values + offsets
        return self._classify_days(values)

    def _classify_days(self, values: np.ndarray) -> np.ndarray:
        # Rounding restores the exact hour, which a fraction of a day cannot represent.
        milliseconds = np.rint(np.nan_to_num(values) * _MILLISECONDS_PER_DAY).astype(np.int64)
        if self.part == "hour":
            return milliseconds // _MILLISECONDS_PER_HOUR % 24
        days = milliseconds // _MILLISECONDS_PER_DAY
        if self.part == "weekday":
            return (days + _WEEKDAY_OF_EPOCH) % 7
        return days.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64) % 12

    def _classify_onnx(self, graph: OnnxGraph, values: str) -> str:
        if self.has_zones:
            raise ValueError(
                f"{format_value(self.name)} depends on time zones, which ONNX's input of days "
                "since 1970 cannot express. Train on local times with no zone"
            )
        add_node = graph.add_node
        milliseconds = add_node("Round", add_node("Mul", values, float(_MILLISECONDS_PER_DAY)))
        unit = _MILLISECONDS_PER_HOUR if self.part == "hour" else _MILLISECONDS_PER_DAY
        counts = add_node("Floor", add_node("Div", milliseconds, float(unit)))
        # The parts repeat after a day, after a week, and after 400 years.
        period = {"hour": 24, "weekday": 7, "month": 146_097}[self.part]
        positions = add_node("Mod", add_node("Cast", counts, to=INT64), period)
        times = np.arange(period) * unit / _MILLISECONDS_PER_DAY
        table = self._classify_days(times).astype(np.uint8)
        return add_node("Cast", add_node("Gather", table, positions), to=INT64)

    def _classify_sql(self, inputs: SqlInputs, value: Expression) -> Expression:
        time = inputs.read_time(self.source.name)
        days = time.local_day + _WEEKDAY_OF_EPOCH
        weekday = days - Expression("Floor", days / 7.0) * 7.0
        parts = {"hour": time.hour, "weekday": weekday, "month": time.month - 1.0}
        return parts[self.part].cast_to("BIGINT")

    def serialize_fields(self) -> dict[str, Any]:
        return {"part": self.part, "has_zones": self.has_zones}

    @classmethod
    def deserialize_fields(cls, reader: rules.FieldReader) -> tuple[Any, ...]:
        part = reader.read_field("part", rules.match_choice(*DATE_PART_LEVELS))
        return part, reader.read_field("has_zones", rules.BOOLEAN)


def _add_smaller_count(graph: OnnxGraph, edges: np.ndarray, values: str) -> str:
    is_smaller = graph.add_node("Less", np.append(edges, np.inf), values)  # never an empty array
    return graph.add_node("ReduceSum", graph.add_node("Cast", is_smaller, to=INT64), [1])


def _count_smaller(edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return `edges.searchsorted(values)`, several times faster."""
    counts = np.empty(len(values), np.uint32)
    padded = np.pad(edges, (0, (1 << len(edges).bit_length()) - len(edges)), constant_values=np.inf)
    _search_without_branches(padded, as_read_only(np.ascontiguousarray(values)), counts)
    return counts


@jit_kernel
def _search_without_branches(edges: np.ndarray, values: np.ndarray, counts: np.ndarray) -> None:
    """The length of `edges` is a power of two, and the last of them is infinite."""
    for row in range(len(values)):
        count, step = np.uint64(0), np.uint64(len(edges) // 2)
        while step:
            count += step * np.uint64(edges[count + step - np.uint64(1)] < values[row])
            step >>= np.uint64(1)
        counts[row] = count
