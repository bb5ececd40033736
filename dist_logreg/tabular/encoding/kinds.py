"""Infer whether a column holds numbers, dates or categories, and parse it as that kind.

Some date formats depend on the entire column: months, the order of the year, and the century.
"""

from dataclasses import dataclass, replace
from datetime import date
from enum import Enum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_logreg._utils.messages import format_value
from dist_logreg.io import parsers
from dist_logreg.io.parsers import date_formats
from dist_logreg.tabular.encoding.columns import (
    Column,
    DeclaredType,
    NumericColumn,
    ParsedBatch,
    TextColumn,
)

# Two-digit years parsed into this century are negative, which no four-digit year is.
# Its leap years are those of 2000 to 2099.
_PLACEHOLDER_CENTURY = -400
_MAX_YEARS_AHEAD = 50
_YEAR_TOLERANCE = 10
_MAX_INVALID_FRACTION = 0.05
_MIN_DISTINCT_MONTHS = 10


class ColumnKind(Enum):
    NUMBER = "number"
    DATE = "date"
    CATEGORY = "category"
    EMPTY = "empty"


class TypeCounts(NamedTuple):
    """The number of a column's rows that parse as each type. The counts add up across batches."""

    present: int = 0  # neither blank nor a missing-value marker
    missing_markers: int = 0
    numbers: int = 0
    booleans: int = 0
    day_first: int = 0
    month_first: int = 0
    abbreviated_dates: int = 0  # with a two-digit year, or with no day
    year_first: int = 0  # valid as yy/mm/dd
    decimal_points: int = 0  # numbers that are valid only with this decimal mark
    decimal_commas: int = 0
    digit_strings: int = 0  # integers that the source declares to be text
    categories: int = 0  # declared as categorical by the source
    converted_batches: int = 0  # batches, not rows, that no longer hold the original text

    @staticmethod
    def from_column(column: Column) -> "TypeCounts":
        if isinstance(column, NumericColumn):
            present = len(column.values) - int(np.isnan(column.values).sum())
            date_count = present if column.is_date else 0
            return TypeCounts(
                present,
                numbers=0 if column.is_boolean else present - date_count,
                booleans=present if column.is_boolean else 0,
                day_first=date_count,
                month_first=date_count,
                converted_batches=1,
            )
        is_declared = column.category_indices is not None
        type_counts = TypeCounts(len(column.codes), categories=is_declared * len(column.codes))
        if not (indices := parsers.find_parsable_strings(column.dictionary)).size:
            return type_counts
        text, counts = column.dictionary.take(indices), column.count_codes()[indices]
        is_missing = parsers.is_missing(text)
        type_counts = type_counts._replace(
            present=len(column.codes) - counts @ is_missing,
            missing_markers=counts @ (is_missing & parsers.to_numpy(pc.not_equal(text, ""))),
        )
        if is_declared or is_missing.all():
            return type_counts
        text = parsers.convert_fullwidth(text)
        day_first, month_first = ~np.isnan(parsers.parse_dates(text, allow_ambiguous=True))
        is_date = day_first | month_first
        with_point, with_comma = ~np.isnan(parsers.parse_numbers(text))
        return type_counts._replace(
            numbers=counts @ (with_point | with_comma),
            decimal_points=counts @ (with_point & ~with_comma),
            decimal_commas=counts @ (with_comma & ~with_point),
            year_first=counts @ parsers.is_year_first_date(text),
            booleans=counts @ ~np.isnan(parsers.parse_booleans(text)),
            day_first=counts @ day_first,
            month_first=counts @ month_first,
            abbreviated_dates=counts[is_date] @ parsers.is_abbreviated_date(text.filter(is_date)),
            digit_strings=counts @ parsers.matches_format(text, r"\d+")
            if column.declared_type is DeclaredType.TEXT
            else 0,
        )

    @property
    def kind(self) -> ColumnKind:
        """The kind of the majority. Parsing later rejects the values of another kind."""
        if not self.present:
            return ColumnKind.EMPTY
        if self.categories or (self.digit_strings == self.present and not self.missing_markers):
            return ColumnKind.CATEGORY
        if self.abbreviated_dates == self.present:  # 01.2013 is also a number
            return ColumnKind.DATE
        if 2 * self.numbers > self.present or self.numbers + self.booleans == self.present:
            return ColumnKind.NUMBER
        is_date = 2 * max(self.day_first, self.month_first) > self.present
        return ColumnKind.DATE if is_date else ColumnKind.CATEGORY

    def exclude_dates(self) -> "TypeCounts":
        return self._replace(day_first=0, month_first=0, abbreviated_dates=0)

    @property
    def decimal_mark(self) -> str | None:
        return parsers.choose_decimal_mark(self.decimal_points, self.decimal_commas)

    @property
    def date_order(self) -> str | None:
        difference = self.day_first - self.month_first
        return "dmy" if difference > 0 else "mdy" if difference < 0 else None


@dataclass(frozen=True)
class NumericParser:
    """Parses a column as numbers, or as dates in days since 1970-01-01."""

    is_date: bool = False
    date_order: str | None = None
    century_start: int = parsers.DEFAULT_CENTURY_START  # the earliest two-digit year
    has_two_digit_years: bool = False  # in the training rows
    is_month: bool = False  # the column holds months, so 01/13 is January 2013
    is_year_first: bool = False  # 24/01/31 is in 2024
    has_decimal_comma: bool = False  # decides typed text such as 1.250 in an ambiguous batch

    def parse_column(self, batch: ParsedBatch, name: str, advice: str = "") -> np.ndarray:
        """Return float64 values, NaN where missing. `advice` ends the error for invalid text."""
        column, order = batch.columns[name], f" in {self.date_order} order" * bool(self.date_order)
        expected = f"a date{order}" if self.is_date else "a number"
        problem = f"is not {expected}{advice}"
        if isinstance(column, TextColumn):
            parse_dictionary = self._parse_dates if self.is_date else self._parse_numbers
            values = parse_dictionary(batch, name, column)
            if (is_invalid := np.isnan(values) & ~parsers.is_missing(column.dictionary)).any():
                batch.reject_rows(name, is_invalid[column.codes], problem)
            values = values[column.codes]
        else:
            values = column.values
            if column.is_date != self.is_date:
                batch.reject_rows(name, ~np.isnan(values), problem)
        batch.reject_rows(name, np.isinf(values), "is not a finite number")
        return values

    def _parse_dates(self, batch: ParsedBatch, name: str, column: TextColumn) -> np.ndarray:
        column = replace(column, dictionary=parsers.convert_fullwidth(column.dictionary))
        if self.is_year_first:
            column = replace(column, dictionary=parsers.move_year_last(column.dictionary))
        candidates = parsers.parse_dates(column.dictionary, self.century_start, self.is_month)
        if order := self.date_order or TypeCounts.from_column(column).date_order:
            return candidates[order == "mdy"]
        batch.reject_rows(
            name,
            candidates.is_ambiguous[column.codes],
            "may have the day or the month first; set `date_order='dmy'` or `date_order='mdy'`",
        )
        return candidates.first

    def _parse_numbers(self, batch: ParsedBatch, name: str, column: TextColumn) -> np.ndarray:
        has_comma = self.has_decimal_comma and column.declared_type is DeclaredType.TEXT
        default_mark = "," if has_comma else batch.decimal
        candidates = parsers.parse_numbers(column.dictionary)
        decimal_mark = parsers.detect_decimal_mark(candidates)
        is_unparsed = np.isnan(candidates.coalesced)
        if parsers.is_ipv4_address(column.dictionary.filter(is_unparsed)).any():
            # In a numeric column 1.200.100.150 can be a number, but is weak evidence of the mark.
            candidates = parsers.parse_numbers(column.dictionary, allow_addresses=True)
            if is_unparsed.all() or not default_mark:
                decimal_mark = decimal_mark or parsers.detect_decimal_mark(candidates)
        if not (decimal_mark := decimal_mark or default_mark):
            batch.reject_rows(
                name,
                candidates.is_ambiguous[column.codes],
                "may have a decimal or a thousands separator; set `decimal=','` or `decimal='.'`",
            )
        return np.fmin(candidates[decimal_mark == ","], parsers.parse_booleans(column.dictionary))


def parse_required_column(batch: ParsedBatch, name: str) -> np.ndarray:
    """Parse a weight or offset column, whose missing values cannot be imputed."""
    values = NumericParser().parse_column(batch, name)
    batch.reject_rows(name, np.isnan(values), "is missing, and weights and offsets are not imputed")
    return values


def parse_row_weights(batch: ParsedBatch, name: str | None) -> np.ndarray | None:
    if not name:
        return None
    weights = parse_required_column(batch, name)
    batch.reject_rows(name, weights < 0, "is a negative weight")
    return weights


def resolve_dates(
    text: pa.Array, counts: np.ndarray, parser: NumericParser
) -> NumericParser | None:
    """Complete `parser` for a column of abbreviated dates. Return None if they are not dates.

    `text` holds the column's distinct values with no time of day, and `counts` their row counts.
    """
    is_present = ~parsers.is_missing(text)
    text, counts = text.filter(is_present), counts[is_present]
    if parser.is_year_first:
        text = parsers.move_year_last(text)
    days = parsers.parse_dates(text, _PLACEHOLDER_CENTURY, allow_ambiguous=True).coalesced
    is_date = ~np.isnan(days)
    years, months = _split_days(days[is_date])

    def is_majority(*formats: str) -> bool:
        return bool(2 * counts @ (is_date & parsers.matches_format(text, *formats)) > counts.sum())

    is_month = is_majority(*date_formats.MONTHS, *date_formats.AMBIGUOUS_MONTHS)
    short_years = np.unique(years[years < 0] % 100)
    is_code_format = is_month or is_majority(date_formats.DASHED_SHORT_DATE)
    is_ambiguous = is_majority(*date_formats.AMBIGUOUS_MONTHS)
    dates = text.filter(is_date)
    if (
        (is_code_format and (_are_codes(text, counts, is_date) or _are_days(short_years)))
        or (is_month and (_are_year_ranges(dates, years, months) or _are_decimals(text)))
        or (is_ambiguous and not _are_consecutive_months(dates, short_years, months))
    ):
        return None
    if not short_years.size:
        return replace(parser, is_month=is_month)
    year_range = _choose_year_range(short_years, np.unique(years[years >= 0]))
    return replace(
        parser,
        is_month=is_month,
        century_start=_center_century(*year_range),
        has_two_digit_years=True,
    )


def detect_year_first(text: pa.Array, counts: np.ndarray, name: str) -> bool:
    """Return whether the dates in column `name` are yy/mm/dd. Raise `ValueError` if ambiguous.

    `text` and `counts` are as in `resolve_dates`.
    """
    is_valid = parsers.is_year_first_date(text)
    if not is_valid.any() or _are_codes(text, counts, is_valid):
        return False
    text = text.filter(is_valid)
    fields = pc.split_pattern_regex(text, "[-/.]").flatten().cast(pa.int64())
    first, months, last = map(np.unique, parsers.to_numpy(fields).reshape(-1, 3).T)
    has_most_months = len(months) >= _MIN_DISTINCT_MONTHS
    if _are_days(first) and np.ptp(first) >= np.ptp(last):
        return False
    if pc.all(pc.match_substring(text, "-")).as_py() and not has_most_months:
        return False  # codes often have dashes, so these need more evidence
    are_month_starts = last.tolist() == [1] and has_most_months
    if not (_are_days(last) or are_month_starts):
        return False
    # The years 2005 to 2029 also resemble days, and a first field up to 12 can be a month.
    has_all_days = last[0] <= 2 and last[-1] >= 30
    if first[-1] > 31 or (first[-1] > 12 and has_all_days and not _are_days(first)):
        return True
    raise ValueError(
        f"column {format_value(name)}: {format_value(text[0].as_py())} may have the year first or "
        "last; set `date_order='dmy'`, `date_order='mdy'` or `date_order='ymd'`"
    )


def infer_century_start(first_day: float, last_day: float) -> int:
    """Return the century for two-digit years at prediction, from the training dates' range."""
    first, last = _split_days(np.array([first_day, last_day]))[0].tolist()
    if last - first < 100:
        return _center_century(first, last)
    return date.today().year + _YEAR_TOLERANCE - 99  # the range may end in a sentinel, 9999-12-31


def _split_days(days: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the years, and the months from 1 to 12."""
    months = np.floor(days).astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)
    return 1970 + months // 12, 1 + months % 12


def _are_codes(text: pa.Array, counts: np.ndarray, is_date: np.ndarray) -> bool:
    """Return whether values such as 2013-47 are too frequent to be mistyped dates."""
    is_code = ~is_date & ~parsers.is_missing(text) & parsers.matches_format(text, r"[\d/.-]+")
    return bool(counts @ is_code > _MAX_INVALID_FRACTION * counts.sum())


def _are_days(numbers: np.ndarray) -> bool:
    """Return whether sorted two-digit `numbers` span the days of a month, and no more."""
    return bool(numbers.size and 1 <= numbers[0] <= 7 and 28 <= numbers[-1] <= 31)


def _are_year_ranges(text: pa.Array, years: np.ndarray, months: np.ndarray) -> bool:
    """Return whether all values are seasons or fiscal years, such as 2010-11."""
    has_format = parsers.matches_format(text, r"\d{4}[-/]\d\d")
    return bool((has_format & (months == (years + 1) % 100)).all())


def _are_decimals(text: pa.Array) -> bool:
    """Return whether values such as 11.2013 lack the zero-padded month that dates would have."""
    is_padded = pc.match_substring_regex(text, r"^0|\.0")
    is_dotted = parsers.matches_format(text, *date_formats.DOTTED_MONTHS)
    return bool(is_dotted.any() and not parsers.to_numpy(is_padded).any() and is_dotted.all())


def _are_consecutive_months(text: pa.Array, short_years: np.ndarray, months: np.ndarray) -> bool:
    """Return whether values such as 01/13 cover the calendar, as fractions and ranges do not."""
    has_names = pc.all(pc.match_substring_regex(text, "[A-Za-z]")).as_py()
    if has_names and (short_years[0] == 0 or short_years[-1] > 31):
        return True  # no month has such a day
    span = 101 - _compute_year_intervals(short_years).max()
    return bool(len(set(months)) >= _MIN_DISTINCT_MONTHS and 2 <= len(short_years) > span / 2)


def _compute_year_intervals(short_years: np.ndarray) -> np.ndarray:
    """Return each sorted two-digit year's distance from the previous one, modulo 100."""
    return np.diff(short_years, prepend=short_years[-1] - 100)


def _choose_year_range(short_years: np.ndarray, full_years: np.ndarray) -> tuple[int, int]:
    """Return the first and last year of the shortest range that holds all of `short_years`.

    It is the latest such range that does not start in the future, unless the column's
    four-digit `full_years` lie in another.
    """
    current_year, intervals = date.today().year, _compute_year_intervals(short_years)
    past_years = current_year - (current_year - short_years) % 100
    # In a near tie, prefer the range that has no year in the future.
    oldest = past_years.argmin()
    index = oldest if intervals[oldest] + _YEAR_TOLERANCE >= intervals.max() else intervals.argmax()
    first, span = int(past_years[index]), 100 - int(intervals[index])
    if first + span > current_year + _MAX_YEARS_AHEAD:  # births from 1920 to 2005
        first -= 100
    for start in first, first - 100, first + 100:
        is_near = np.abs(full_years - start - span / 2) <= span / 2 + _YEAR_TOLERANCE
        if is_near.sum() > max(1, len(full_years) / 2):  # one year alone may be a sentinel
            return start, start + span
    return first, first + span


def _center_century(first_year: int, last_year: int) -> int:
    """Return the start of the 100 years that extend equally before and after this range."""
    return first_year - (99 - (last_year - first_year)) // 2
