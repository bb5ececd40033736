"""The prefilter of type inference must keep every string that a parser accepts."""

import numpy as np
import pyarrow as pa

from dist_logreg.io import parsers
from dist_logreg.io.parsers.common import MISSING_MARKERS

TOKENS = [
    *"0 1 12 31 2024 01 000 1e5 E . , - / : + ( ) $ € £ ¥ % − ’ ' T Z UTC am PM M x".split(),  # noqa: SIM905
    *"Jan SEPT march 年 月 日 년 월 １ ２０２４ ． ， ￥ inf Infinity true 10:30".split(),  # noqa: SIM905
    *(" ", "\xa0", "\u202f", "2024-01-31", "1/31/24", "31 Dec 2024", " 10:30"),
]


def test_prefilter_keeps_every_parsable_string():
    generator = np.random.default_rng(0)
    rows = generator.choice(TOKENS, (60_000, 5)).tolist()
    strings = ["".join(row[: 1 + index % 5]) for index, row in enumerate(rows)]
    strings += ["", "FALSE", *MISSING_MARKERS, *map(str.upper, MISSING_MARKERS)]
    text = parsers.trim_whitespace(pa.array(["skipped", *strings]))[1:]
    dates = parsers.parse_dates(parsers.convert_fullwidth(text), allow_ambiguous=True)
    is_parsable = (
        parsers.is_number_or_missing(text)
        | ~np.isnan(dates.coalesced)
        | ~np.isnan(parsers.parse_booleans(text))
        | parsers.is_year_first_date(text)
    )
    assert is_parsable.sum() > 5000
    is_parsable[parsers.find_parsable_strings(text)] = False
    assert text.filter(is_parsable).to_pylist() == []


def test_prefilter_excludes_identifiers_and_words():
    text = pa.array(["a82d9d72", "e0126053", "12ab34", "user 17", "北京", "Mayor", "12"])
    assert parsers.find_parsable_strings(text).tolist() == [6]
    assert not parsers.find_parsable_strings(text[:0]).size


def test_fullwidth_numbers_are_parsed_but_superscripts_are_not():
    text = pa.array(["６０６．１６", "－１２", "１，２３４．５", "￥５", "５０％", "１０²", "7"])
    expected = [606.16, -12, 1234.5, 5, 0.5, np.nan, 7]
    np.testing.assert_array_equal(parsers.parse_numbers(text).first, expected)
