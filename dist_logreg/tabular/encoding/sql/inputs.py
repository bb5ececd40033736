"""Read a table's columns in SQL, whatever their types, as `predict` parses them.

The types are unknown when the query is written, and only a cast to text accepts them all. A value
for which `predict` raises an error becomes NULL, which then propagates to the row's outputs.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from dist_logreg.io.missing_values import list_na_spellings, parse_na_numbers
from dist_logreg.io.parsers.common import MISSING_MARKERS
from dist_logreg.tabular.encoding.sql.dates import DIGITS, IsoTime, parse_iso_time
from dist_logreg.tabular.encoding.sql.expressions import (
    Expression,
    Operand,
    apply_operator,
    build_case,
    fill_null,
)
from dist_logreg.tabular.encoding.sql.query import SqlQuery

MISSING_NUMBER = -1.75e308  # NULL stands for an invalid value, and SQLite has no NaN
_WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))  # what Arrow trims


@dataclass(repr=False)
class SqlInputs:
    """Each method adds a column's value to `query` once, and returns a reference to it."""

    query: SqlQuery
    allow_missing: bool
    na_values: tuple[str, ...]
    level_codes: dict[Hashable, Expression] = field(default_factory=dict)  # of `read_level`
    _values: dict[Hashable, Expression] = field(default_factory=dict)
    _times: dict[str, IsoTime] = field(default_factory=dict)

    def read_text(self, column: str) -> Expression:
        """Return trimmed text, which is "" if it is missing."""
        if (column, "text") not in self._values:
            text = _trim_text(Expression("Input", column))
            if spellings := self._list_na_spellings():
                text = build_case([(text.build_in_list(spellings), "")], text)
            self._values[column, "text"] = self.query.bind_value(text)
        return self._values[column, "text"]

    def read_number(
        self, column: str, may_be_boolean: bool, is_required: bool = False
    ) -> Expression:
        """Return a DOUBLE, which is `MISSING_NUMBER` if it is missing and that is allowed."""
        key = column, may_be_boolean, is_required
        if key not in self._values:
            missing = MISSING_NUMBER if self.allow_missing and not is_required else None
            value = self._parse_number(Expression("Input", column), may_be_boolean, missing)
            value = self.query.bind_value(value)
            if markers := self._list_na_numbers():
                value = build_case([(value.build_in_list(markers), missing)], value)
            self._values[key] = self.query.bind_value(value)
        return self._values[key]

    def read_time(self, column: str) -> IsoTime:
        """Return a date or a time. Its `days` are missing as the result of `read_number` is."""
        if column not in self._times:
            text = self.read_text(column)
            missing = MISSING_NUMBER if self.allow_missing else None
            self._times[column] = parse_iso_time(
                self.query, text, _build_missing_condition(text), missing
            )
        return self._times[column]

    def _parse_number(self, raw: Expression, may_be_boolean: bool, missing: Operand) -> Expression:
        trimmed = _trim_text(raw)
        if self.query.remaining_column_count > 0:
            raw, trimmed = (
                self.query.bind_value(raw),
                self.query.bind_value(trimmed, is_optional=True),
            )
        # PostgreSQL cannot cast a boolean to a number, but text would round a float32's value.
        number = trimmed.cast_to("DOUBLE")
        if not may_be_boolean:
            number = build_case(
                [(trimmed.build_equality(raw.cast_to("TEXT")), raw.cast_to("DOUBLE"))], number
            )
        branches = [
            (_build_number_condition(trimmed), number),
            (_build_missing_condition(trimmed), missing),
        ]
        if self.na_values:
            branches.insert(0, (trimmed.build_in_list(self._list_na_spellings()), missing))
        booleans = [("true", 1.0), ("false", 0.0)]
        return build_case(branches, build_case(booleans, subject=Expression("Lower", trimmed)))

    def _list_na_spellings(self) -> list[str]:
        """Include how the engines print an infinity, and midnight of a date."""
        spellings = list_na_spellings(self.na_values, ".")
        for text in self.na_values:
            if len(text) == len("yyyy-mm-dd") and text[4] == text[7] == "-":
                spellings |= {f"{text} 00:00:00", f"{text} 00:00:00+00"}
        for number in parse_na_numbers(self.na_values):
            if number.is_infinite():
                spellings |= {"-" * (number < 0) + text for text in ("inf", "Inf", "Infinity")}
        return sorted(spellings)

    def _list_na_numbers(self) -> list[float]:
        numbers = np.array(parse_na_numbers(self.na_values), float)
        return sorted(set(numbers[np.isfinite(numbers)].tolist()))


def _trim_text(raw: Expression) -> Expression:
    return fill_null(raw.cast_to("TEXT"), "").trim_characters(_WHITESPACE)


def _build_missing_condition(text: Expression) -> Expression:
    """Search one string of all markers, which evaluates `text` once in every engine."""
    lowercase = Expression("Lower", text)
    delimited = apply_operator("DPipe", apply_operator("DPipe", "|", lowercase), "|")
    markers = f"||{'|'.join(MISSING_MARKERS)}|"
    return Expression("Replace", markers, expression=delimited, replacement="@").build_like("%@%")


def _build_number_condition(text: Expression) -> Expression:
    """SQLite has no regular expressions, and casts other text to its numeric prefix or to 0."""
    first = text.trim_characters("+-.", "LEADING").take_substring(1, 1)
    start = text.take_substring(1, 2)
    suffix = text.trim_characters("+-", "LEADING").trim_characters(DIGITS + ".", "LEADING")
    exponent_mark = Expression("Lower", suffix.trim_characters(DIGITS, "TRAILING"))
    return (
        Expression("Between", first, low="0", high="9")
        & exponent_mark.build_in_list(["", "e", "e+", "e-"])
        & text.build_like("%.%.%").negate_condition()
        & start.build_in_list(["++", "+-", "-+", "--"]).negate_condition()
        & text.trim_characters("eE+-", "TRAILING").build_equality(text)
    )
