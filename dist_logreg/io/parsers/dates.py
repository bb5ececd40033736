"""Parse dates and times as days since 1970-01-01.

Arrow's cast parses ISO 8601. Other formats use the regular expressions of `date_formats`, because
`pyarrow.compute.strptime` has no fractional seconds and a fixed century for two-digit years, and
dateutil, which pandas uses for mixed formats, is slow and accepts values such as "7" as dates.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import permutations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_logreg.io.parsers import date_formats
from dist_logreg.io.parsers.common import (
    PROBE_LENGTH,
    ParseCandidates,
    convert_fullwidth,
    is_missing,
    matches_regex,
    to_numpy,
    trim_whitespace,
)

DEFAULT_CENTURY_START = 1969  # POSIX strptime's window for two-digit years
_SECONDS_PER_DAY = 86_400


def convert_to_days(times: pa.Array) -> np.ndarray:
    """Convert Arrow dates and timestamps to days since 1970 (UTC); durations and times to days."""
    if pa.types.is_date(times.type):
        times = times.cast(pa.timestamp("ms"))
    ticks_per_second = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[times.type.unit]
    ticks = times.view(pa.int32() if times.type.bit_width == 32 else pa.int64())
    return to_numpy(ticks.cast(pa.float64(), safe=False)) / ticks_per_second / _SECONDS_PER_DAY


def parse_dates(
    text: pa.Array, century_start: int = DEFAULT_CENTURY_START, allow_ambiguous: bool = False
) -> ParseCandidates:
    """Parse days since 1970, with the day first (`first`) and with the month first (`second`).

    A two-digit year is one of the 100 years from `century_start`. A month without a day is parsed
    as its first day. `allow_ambiguous` also accepts `AMBIGUOUS_MONTHS`.
    """
    candidates = ParseCandidates(np.full(len(text), np.nan), np.full(len(text), np.nan))
    indices = np.flatnonzero(matches_regex(text, date_formats.DATE_PREFILTER))
    if not indices.size:
        return candidates
    text = text.take(indices)
    for zone in None, "UTC":  # the fast path for ISO 8601
        with suppress(pa.ArrowInvalid):
            text[:PROBE_LENGTH].cast(pa.timestamp("us", zone))
            candidates.first[indices] = candidates.second[indices] = convert_to_days(
                text.cast(pa.timestamp("us", zone))
            )
            return candidates
    fields = pc.extract_regex(text, date_formats.DATE_AND_TIME)
    date = pc.dictionary_encode(fields.field("date"))
    values = _parse_formats(
        date.dictionary, (*date_formats.FULL_DATES, *date_formats.SHORT_DATES), century_start
    )
    values = values[:, to_numpy(date.indices)] + _compute_time_of_day(fields)
    is_unparsed = np.isnan(values).all(axis=0)
    formats = date_formats.MONTHS + (date_formats.AMBIGUOUS_MONTHS if allow_ambiguous else ())
    values[:, is_unparsed] = _parse_formats(text.filter(is_unparsed), formats, century_start)
    candidates.first[indices], candidates.second[indices] = values
    return candidates


def move_year_last(text: pa.Array) -> pa.Array:
    """Rewrite 24/1/31 as 31.01.24, which is unambiguous. Other values are unchanged."""
    reordered = pc.replace_substring_regex(text, date_formats.YEAR_FIRST_DATE, r"0\3.0\2.\1\4")
    padded = pc.replace_substring_regex(reordered, r"^0?(\d\d)\.0?(\d\d)\.", r"\1.\2.")
    return pc.if_else(pc.equal(reordered, text), text, padded)


def is_year_first_date(text: pa.Array) -> np.ndarray:
    """Return which values are valid dates if they start with a two-digit year."""
    is_date = matches_regex(text, date_formats.YEAR_FIRST_DATE)
    if is_date.any():
        is_date[is_date] = ~np.isnan(parse_dates(move_year_last(text.filter(is_date))).first)
    return is_date


def strip_time(text: pa.Array) -> pa.Array:
    """Remove the time of day and the time zone that follow a date."""
    return pc.extract_regex(convert_fullwidth(text), date_formats.DATE_AND_TIME).field("date")


def parse_zone_offsets(text: pa.Array) -> np.ndarray:
    """Return the offset from UTC that each time states, in days; 0 if it states none."""
    offsets, has_zone = np.zeros(len(text)), matches_regex(text, r":.*[+-]\d\d(?::?\d\d)?$")
    if has_zone.any():
        fields = pc.extract_regex(text.filter(has_zone), date_formats.DATE_AND_TIME)
        offsets[has_zone] = 60 * _compute_zone_minutes(fields) / _SECONDS_PER_DAY
    return offsets


def matches_format(text: pa.Array, *formats: str) -> np.ndarray:
    return matches_regex(text, f"^(?:{date_formats.join_formats(formats)})$")


def are_dotted_months(text: pa.Array, index: int) -> bool:
    """Return whether all of the untrimmed `text` is months such as 01.2013, or missing.

    The value at `index` is not missing. It is tried first, which excludes most columns.
    """
    if not date_formats.DOTTED_MONTH.fullmatch(text[index].as_py().strip()):
        return False
    text = trim_whitespace(text)
    return bool((matches_format(text, *date_formats.DOTTED_MONTHS) | is_missing(text)).all())


def is_abbreviated_date(text: pa.Array) -> np.ndarray:
    """Return which values have the form of a date with a two-digit year or with no day."""
    if not len(text):  # most columns have no dates, and the pattern is slow to compile
        return np.zeros(0, bool)
    with_time = rf"(?:{date_formats.join_formats(date_formats.SHORT_DATES)})(?:[T ,].*)?"
    return matches_format(text, with_time, *date_formats.MONTHS, *date_formats.AMBIGUOUS_MONTHS)


def _parse_formats(text: pa.Array, formats: Sequence[str], century_start: int) -> np.ndarray:
    """Return days since 1970, of shape (2, len(text)): day first, then month first."""
    values, remaining = np.full((2, len(text)), np.nan), np.arange(len(text))
    for pattern in formats:
        if not remaining.size:
            break
        matches = pc.extract_regex(text.take(remaining), f"^{pattern}$")
        is_match = to_numpy(matches.is_valid())
        if not is_match.any():
            continue
        fields = dict(zip(matches.type.names, matches.filter(is_match).flatten(), strict=True))
        years = to_numpy(fields["year"].cast(pa.int64()))
        if len(fields["year"][0].as_py()) <= 2:
            years = century_start + (years - century_start) % 100
        for row, (day, month) in zip(values, permutations(("first", "second")), strict=True):
            row[remaining[is_match]] = _compute_days(
                years, fields.get("month", fields.get(month)), fields.get("day", fields.get(day))
            )
        remaining = remaining[~is_match]
    return values


def _compute_days(years: np.ndarray, month: pa.Array, day: pa.Array | None) -> np.ndarray:
    """Return days since 1970, or NaN for a date that is not in the calendar."""
    indices = pc.index_in(pc.ascii_lower(month), pa.array(date_formats.MONTH_NUMBERS, month.type))
    month_numbers = np.array([*date_formats.MONTH_NUMBERS.values(), 0])[
        to_numpy(indices.fill_null(-1))
    ]
    months = (12 * (years - 1970) + month_numbers - 1).astype("datetime64[M]")
    offsets = 0 if day is None else to_numpy(day.cast(pa.int64())) - 1
    dates = months.astype("datetime64[D]") + np.asarray(offsets, "timedelta64[D]")
    is_valid = (month_numbers > 0) & (dates.astype("datetime64[M]") == months)
    return np.where(is_valid, dates.astype(np.int64), np.nan)


def _compute_time_of_day(fields: pa.StructArray) -> np.ndarray:
    """Return the UTC time in days from the groups of `DATE_AND_TIME`; 0 where there is none."""
    meridiem, hour = pc.ascii_lower(fields.field("meridiem")), _parse_field(fields, "hour")
    is_pm = to_numpy(pc.equal(meridiem, "pm"))
    hour = np.where(to_numpy(pc.equal(meridiem, "")), hour, hour % 12 + 12 * is_pm)
    minutes = 60 * hour + _parse_field(fields, "minute") - _compute_zone_minutes(fields)
    return (60 * minutes + _parse_field(fields, "second")) / _SECONDS_PER_DAY


def _compute_zone_minutes(fields: pa.StructArray) -> np.ndarray:
    sign = np.where(to_numpy(pc.equal(fields.field("sign"), "-")), -1, 1)
    return sign * (60 * _parse_field(fields, "zone_hours") + _parse_field(fields, "zone_minutes"))


def _parse_field(fields: pa.StructArray, name: str) -> np.ndarray:
    return to_numpy(pc.utf8_lpad(fields.field(name), 1, "0").cast(pa.float64()))
