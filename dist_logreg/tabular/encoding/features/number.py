"""A number or a date: one scaled term, and an indicator if training had missing values."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dist_logreg.io.parsers import DEFAULT_CENTURY_START
from dist_logreg.tabular.encoding import serialization as rules
from dist_logreg.tabular.encoding.columns import TEXT_TYPE, ParsedBatch
from dist_logreg.tabular.encoding.features.base import (
    MISSING_LEVEL,
    CodedTerms,
    DataWarningCounts,
    Feature,
    TermGroup,
    reject_missing_values,
)
from dist_logreg.tabular.encoding.kinds import NumericParser
from dist_logreg.tabular.encoding.onnx_graph import DOUBLE, OnnxGraph
from dist_logreg.tabular.encoding.sql.expressions import Expression, build_case, subtract_center
from dist_logreg.tabular.encoding.sql.inputs import MISSING_NUMBER, SqlInputs

_ORDER_DESCRIPTIONS = {None: "", "dmy": ", day first", "mdy": ", month first"}
_YEAR = rules.FieldRule(lambda value: type(value) is int and abs(value) < 10**6, "a year")


@dataclass(frozen=True)
class NumberFeature(Feature):
    """Encodes x as (x − center) / scale."""

    mean: float  # replaces a missing value
    center: float
    scale: float
    has_missing_indicator: bool
    parser: NumericParser

    @property
    def term_count(self) -> int:
        return 1 + self.has_missing_indicator

    @property
    def format_version(self) -> int:
        return 2 if self.parser.has_decimal_comma else 1

    def get_term_names(self) -> pa.Array:
        return pa.array([self.name, f"{self.name}={MISSING_LEVEL}"][: self.term_count], TEXT_TYPE)

    def get_scaling(self) -> tuple[np.ndarray, np.ndarray]:
        return (  # the indicator is not scaled
            np.array([self.center, 0.0][: self.term_count]),
            np.array([self.scale, 1.0][: self.term_count]),
        )

    def with_read_options(self, decimal: str | None, date_order: str | None) -> Self:
        parser = replace(self.parser, has_decimal_comma=decimal == ",") if decimal else self.parser
        return replace(self, parser=parser)

    def encode_batch(
        self, batch: ParsedBatch, warning_counts: DataWarningCounts, allow_missing: bool
    ) -> list[TermGroup]:
        values = self.parser.parse_column(batch, self.name, ", as it was in training")
        if missing_count := int(np.count_nonzero(is_missing := np.isnan(values))):
            if not allow_missing:
                reject_missing_values(batch, self.name, is_missing)
            if not self.has_missing_indicator:
                warning_counts[self.name, "missing values, imputed with the mean"] += missing_count
            values = np.where(is_missing, self.mean, values)
        scaled = values - self.center
        scaled /= self.scale
        if not self.has_missing_indicator:
            return [scaled]
        return [scaled, CodedTerms(1, is_missing.view(np.uint8), np.array([-1, 0]))]

    def describe_encoding(self) -> tuple[str, str]:
        imputation = ", with mean imputation and an indicator" * self.has_missing_indicator
        if (self.center, self.scale) == (0, 1):
            return "number", f"unscaled{imputation}"
        shift = f"{'-' if self.center >= 0 else '+'} {abs(self.center):.5g}"
        return "number", f"scaled{imputation}: (x {shift}) / {self.scale:.5g}"

    def serialize_fields(self) -> dict[str, Any]:
        return {
            "kind": "number",
            "name": self.name,
            "mean": self.mean,
            "centre": self.center,
            "scale": self.scale,
            "has_indicator": self.has_missing_indicator,
            "is_date": self.parser.is_date,
            "date_order": self.parser.date_order,
            # Readers of version 1 reject unknown keys, so this one is written only if true.
            **({"has_decimal_comma": True} if self.parser.has_decimal_comma else {}),
        }

    @classmethod
    def deserialize_fields(cls, reader: rules.FieldReader) -> Self:
        return cls(
            name=reader.read_field("name", rules.STRING),
            mean=reader.read_field("mean", rules.NUMBER),
            center=reader.read_field("centre", rules.NUMBER),
            scale=reader.read_field("scale", rules.POSITIVE),
            has_missing_indicator=reader.read_field("has_indicator", rules.BOOLEAN),
            parser=NumericParser(
                is_date=reader.read_field("is_date", rules.BOOLEAN),
                date_order=reader.read_field("date_order", rules.match_choice(None, "dmy", "mdy")),
                has_decimal_comma=reader.read_field("has_decimal_comma", rules.BOOLEAN, False),
            ),
        )

    @staticmethod
    def export_onnx(
        graph: OnnxGraph,
        features: list[tuple["NumberFeature", np.ndarray]],
        allow_missing: bool,
    ) -> list[str]:
        # The columns are concatenated, so that a wide table needs one product and not one each.
        inputs = [graph.add_input(feature.name, DOUBLE) for feature, _ in features]
        X, indicator_logits = graph.add_node("Concat", *inputs, axis=1), []
        means, centers, scales = np.array(
            [(feature.mean, feature.center, feature.scale) for feature, _ in features], float
        ).T
        if allow_missing:
            is_missing = graph.add_node("IsNaN", X)
            # The sum is zero for a feature with no indicator.
            indicator_coef = np.array([coef[1:].sum(axis=0) for _, coef in features])
            indicator_logits = [
                graph.add_node(
                    "MatMul", graph.add_node("Cast", is_missing, to=DOUBLE), indicator_coef
                )
            ]
            X = graph.add_node("Where", is_missing, means, X)
        value_coef = np.array([coef[0] for _, coef in features]) / scales[:, None]
        return [
            graph.add_node("MatMul", graph.add_node("Sub", X, centers), value_coef),
            *indicator_logits,
        ]

    def read_sql(self, inputs: SqlInputs, known_values: Iterable[float] = ()) -> Expression:
        """Return the column's number, which is `MISSING_NUMBER` if it is missing.

        `known_values` occurred in training, and can show that the column is not boolean.
        """
        is_unscaled = (self.center, self.scale) == (0, 1)  # as a column of 0 and 1 always is
        may_be_boolean = is_unscaled and 0 <= self.mean <= 1 and set(known_values) <= {0, 1}
        return inputs.read_number(self.name, may_be_boolean)

    def export_sql(self, inputs: SqlInputs, coef: np.ndarray) -> list[Expression]:
        value, slopes = self.read_sql(inputs), coef[0] / self.scale
        centered = subtract_center(value, self.center, self.scale)
        imputed_logits = (self.mean - self.center) * slopes + coef[1:].sum(axis=0)
        return [
            build_case([(value.build_equality(MISSING_NUMBER), imputed)], centered * slope)
            for slope, imputed in zip(slopes, imputed_logits, strict=True)
        ]


class DateFeature(NumberFeature):
    """A number whose `parser` reads dates. Its value and ONNX input are days since 1970-01-01."""

    format_version = 2

    def with_read_options(self, decimal: str | None, date_order: str | None) -> Self:
        if date_order == "ymd":
            return replace(self, parser=replace(self.parser, is_year_first=True))
        parser = replace(self.parser, date_order=date_order, is_year_first=False)
        return replace(self, parser=parser) if date_order else self

    def read_sql(self, inputs: SqlInputs, known_values: Iterable[float] = ()) -> Expression:
        return inputs.read_time(self.name).days

    def describe_encoding(self) -> tuple[str, str]:
        parser, first_year = self.parser, self.parser.century_start
        order = ", year first" if parser.is_year_first else _ORDER_DESCRIPTIONS[parser.date_order]
        century = f", years {first_year} to {first_year + 99}" * parser.has_two_digit_years
        return "date", f"days since 1970{order}{century}, {super().describe_encoding()[1]}"

    def serialize_fields(self) -> dict[str, Any]:
        return super().serialize_fields() | {
            "century_start": self.parser.century_start,
            "has_two_digit_years": self.parser.has_two_digit_years,
            "is_month": self.parser.is_month,
            **({"is_year_first": True} if self.parser.is_year_first else {}),
        }

    @classmethod
    def deserialize_fields(cls, reader: rules.FieldReader) -> Self:
        feature = super().deserialize_fields(reader)
        # Version 1 has none of these fields, and parsed dates as the defaults do.
        return replace(
            feature,
            parser=replace(
                feature.parser,
                century_start=reader.read_field("century_start", _YEAR, DEFAULT_CENTURY_START),
                has_two_digit_years=reader.read_field("has_two_digit_years", rules.BOOLEAN, False),
                is_month=reader.read_field("is_month", rules.BOOLEAN, False),
                is_year_first=reader.read_field("is_year_first", rules.BOOLEAN, False),
            ),
        )
