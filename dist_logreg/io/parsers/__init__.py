"""Parsers of numbers, dates and missing values. They take trimmed Arrow string arrays."""

from dist_logreg.io.parsers.common import (
    ParseCandidates,
    convert_fullwidth,
    is_missing,
    to_numpy,
    trim_whitespace,
)
from dist_logreg.io.parsers.dates import (
    DEFAULT_CENTURY_START,
    are_dotted_months,
    convert_to_days,
    is_abbreviated_date,
    is_year_first_date,
    matches_format,
    move_year_last,
    parse_dates,
    parse_zone_offsets,
    strip_time,
)
from dist_logreg.io.parsers.numbers import (
    PLAIN_NUMBER,
    choose_decimal_mark,
    detect_decimal_mark,
    is_ipv4_address,
    is_number_or_missing,
    parse_booleans,
    parse_numbers,
    parse_plain_numbers,
)
from dist_logreg.io.parsers.prefilter import find_parsable_strings

__all__ = [
    "DEFAULT_CENTURY_START",
    "PLAIN_NUMBER",
    "ParseCandidates",
    "are_dotted_months",
    "choose_decimal_mark",
    "convert_fullwidth",
    "convert_to_days",
    "detect_decimal_mark",
    "find_parsable_strings",
    "is_abbreviated_date",
    "is_ipv4_address",
    "is_missing",
    "is_number_or_missing",
    "is_year_first_date",
    "matches_format",
    "move_year_last",
    "parse_booleans",
    "parse_dates",
    "parse_numbers",
    "parse_plain_numbers",
    "parse_zone_offsets",
    "strip_time",
    "to_numpy",
    "trim_whitespace",
]
