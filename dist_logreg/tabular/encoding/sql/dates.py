"""Parse ISO 8601 text in SQL. The engines share no date function, but all print dates so."""

from itertools import accumulate
from typing import NamedTuple

from dist_logreg.tabular.encoding.sql.expressions import (
    Expression,
    Operand,
    apply_operator,
    build_case,
)
from dist_logreg.tabular.encoding.sql.query import SqlQuery

DIGITS = "0123456789"
_MONTH_LENGTHS = 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31
_DAYS_BEFORE_1970 = 719_528.0  # from the start of year 0, as `_count_days` counts them
_SECONDS_PER_DAY = 86_400.0


class IsoTime(NamedTuple):
    days: Expression  # since 1970 in UTC, with a fraction
    # The others are in the zone that the text states.
    local_day: Expression  # whole days since 1970
    month: Expression
    hour: Expression


def parse_iso_time(
    query: SqlQuery, text: Expression, is_missing: Expression, missing_days: Operand
) -> IsoTime:
    """Parse yyyy-mm-dd[ hh:mm[:ss[.f]][zone]]. Any other text has the `days` NULL."""
    valid_text = query.bind_value(build_case([(_build_format_condition(text), text)]))
    clock, zone = _split_time(valid_text)
    year, month, day, hour, minute, second = (
        query.bind_value(_parse_field(source, *position))
        for source, position in [
            *((valid_text, position) for position in [(1, 4), (6, 2), (9, 2)]),
            *((clock, position) for position in [(1, 2), (4, 2), (7, None)]),
        ]
    )
    zone_seconds = _parse_field(zone, 2, 2) * 3600.0 + _parse_field(zone, 4, 2) * 60.0
    zone_sign = build_case([(zone.build_like("-%"), -1.0)], 1.0)
    zone_seconds = query.bind_value(zone_sign * zone_seconds)
    local_day = _count_days(year, month, day)
    seconds = local_day * _SECONDS_PER_DAY + hour * 3600.0 + minute * 60.0 - zone_seconds + second
    month_lengths: list[Operand] = [*map(float, _MONTH_LENGTHS)]
    month_lengths[1] = _count_leap_years(year) - _count_leap_years(year - 1.0) + 28.0
    is_valid = (day >= 1) & (day <= build_case(enumerate(month_lengths, 1), subject=month))
    is_valid &= (hour < 24) & (minute < 60) & (second < 61)
    days = build_case([(is_valid, seconds / _SECONDS_PER_DAY), (is_missing, missing_days)])
    return IsoTime(query.bind_value(days), local_day, month, hour)


def _split_time(text: Expression) -> tuple[Expression, Expression]:
    """Return the time of day, and the zone with no colon."""
    time = text.take_substring(12, 64)
    zone = time.trim_characters(DIGITS + ":.", "LEADING")
    clock = time.take_substring(1, Expression("Length", time) - Expression("Length", zone))
    return clock, zone.trim_characters(" ").replace_substring(":", "")


def _build_format_condition(text: Expression) -> Expression:
    """Compare the text, with 0 for each digit, with the valid patterns."""
    for digit in DIGITS[1:]:
        text = text.replace_substring(digit, "0")
    clock, zone = _split_time(text)
    has_clock = clock.build_in_list(["", "00:00", "00:00:00"])
    has_clock |= clock.trim_characters("0", "TRAILING").build_equality("00:00:00.")
    return (
        text.take_substring(1, 11).build_in_list([f"0000-00-00{end}" for end in ("", " ", "T")])
        & has_clock
        & zone.replace_substring("-", "+").build_in_list(["", "Z", "UTC", "+00", "+0000"])
    )


def _parse_field(text: Expression, start: int, length: int | None) -> Expression:
    """An absent field is 0, as are the letters that follow the U of UTC."""
    digits = text.take_substring(start, length or 64).trim_characters("TC")
    return apply_operator("DPipe", "0", digits).cast_to("DOUBLE")


def _count_leap_years(year: Expression) -> Expression:
    """Count those from year 1 to `year`."""
    fourths, centuries, cycles = (Expression("Floor", year / n) for n in (4.0, 100.0, 400.0))
    return fourths - centuries + cycles


def _count_days(year: Expression, month: Expression, day: Expression) -> Expression:
    starts = map(float, accumulate(_MONTH_LENGTHS[:-1], initial=0))
    leap_days = _count_leap_years(build_case([(month <= 2, year - 1.0)], year))
    day_of_year = build_case(enumerate(starts, 1), subject=month) + day
    return year * 365.0 + leap_days + day_of_year - _DAYS_BEFORE_1970
