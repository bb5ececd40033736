"""Regular expressions for dates.

In a date, the groups `first` and `second` are the day and the month, in either order.
"""

import re
from collections.abc import Sequence


def join_formats(formats: Sequence[str]) -> str:
    """Return one pattern that matches any of `formats`, with no named groups."""
    return re.sub(r"\?P<\w+>", "?:", "|".join(formats))


# Not calendar.month_name, which depends on the locale.
_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
MONTH_NUMBERS = {
    text: number
    for number, name in enumerate(_MONTH_NAMES, 1)
    for text in (name, name[:3], str(number), f"{number:02}")
} | {"sept": 9}
_MONTH_PREFIX = f"(?i:{'|'.join(name[:3] for name in _MONTH_NAMES)})"

_DAY, _MONTH, _NAME = r"(?P<day>\d\d?)", r"(?P<month>\d\d?)", r"(?P<month>[A-Za-z]+)"
_YEAR, _SHORT_YEAR = r"(?P<year>\d{4})", r"(?P<year>\d\d)"
# With no day and no month name, only a plausible year distinguishes a date from a code.
_RECENT_YEAR = r"(?P<year>(?:1[89]|2[01])\d\d|9999)"
_EITHER_ORDER = r"(?P<first>\d\d?){}(?P<second>\d\d?)"

DASHED_SHORT_DATE = rf"(?P<first>\d\d)-(?P<second>\d\d)-{_SHORT_YEAR}"
# The groups are the year, the month, the day and any time of day.
YEAR_FIRST_DATE = r"^(\d\d)[-/.](\d\d?)[-/.](\d\d?)([T ,].*)?$"
FULL_DATES = (
    rf"{_YEAR}[-/.年]{_MONTH}[-/.月]{_DAY}日?",
    rf"{_EITHER_ORDER.format('[-/]')}[-/]{_YEAR}",
    rf"{_DAY}\. ?{_MONTH}\. ?{_YEAR}",
    rf"{_DAY}[-/. ]*{_NAME}[-/. ,]*{_YEAR}",
    rf"{_NAME}\.? {_DAY},? {_YEAR}",
)
SHORT_DATES = (
    rf"{_EITHER_ORDER.format('/')}/{_SHORT_YEAR}",
    DASHED_SHORT_DATE,
    rf"(?P<day>\d\d)\.(?P<month>\d\d)\.{_SHORT_YEAR}",
    rf"{_DAY}[-/ ]?{_NAME}[-/ ]?{_SHORT_YEAR}",
    rf"{_NAME}\.? {_DAY},? {_SHORT_YEAR}",
)
# These are also decimal numbers.
DOTTED_MONTHS = (rf"(?P<month>\d\d)\.{_RECENT_YEAR}", rf"{_RECENT_YEAR}\.(?P<month>\d\d)")
DOTTED_MONTH = re.compile(join_formats(DOTTED_MONTHS))
MONTHS = (
    rf"{_RECENT_YEAR}(?:[-/]|[- ]?[Mm]){_MONTH}",
    rf"{_YEAR}[年년] ?{_MONTH}[月월]",
    rf"{_MONTH}[-/]{_RECENT_YEAR}",
    rf"{_NAME}[-/., ]*{_YEAR}",
    rf"{_YEAR}[-/., ]*{_NAME}",
    rf"{_NAME}\.?(?:[-/]| ?['’])?{_SHORT_YEAR}",
    *DOTTED_MONTHS,
)
# These can also be a day and a month, a fraction or a range, so the whole column must be checked.
AMBIGUOUS_MONTHS = (
    rf"{_NAME}\.? {_SHORT_YEAR}",
    rf"(?P<year>\d\d?)-{_NAME}",
    rf"{_MONTH}[-/]{_SHORT_YEAR}",
)
# A fast filter that matches every format above.
DATE_PREFILTER = (
    r"^(?:\d{1,4}[-/. 年]+[[:alnum:]]{1,9}[-/. ,月]+\d"
    rf"|{_MONTH_PREFIX}[A-Za-z]*[-/., '’]*\d|\d{{1,4}}[-/., ]*{_MONTH_PREFIX}"
    r"|\d\d?[-/]\d\d$|\d\d?[-/.][129]\d{3}$"
    r"|[129]\d{3}(?:[-/ Mm年년]+\d\d?[月월]?|\.[01]\d)$)"
)
DATE_AND_TIME = (
    r"^(?P<date>.*?)(?:[T ,]+(?P<hour>[012]?\d):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-6]\d(?:\.\d+)?))? ?(?P<meridiem>[AaPp][Mm])?"
    r" ?(?:Z|UTC|(?P<sign>[+-])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?)?$"
)
