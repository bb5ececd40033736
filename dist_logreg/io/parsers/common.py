"""What all parsers share: their result type, the missing-value markers and Arrow helpers."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# A failing cast is slow, so it is tried on this many values before the whole array.
PROBE_LENGTH = 32
# As Excel and Google Sheets export them, in English, German, French and Spanish.
_SPREADSHEET_ERRORS = (
    *("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#error!", "#spill!"),
    *("#calc!", "#field!", "#blocked!", "#connect!", "#busy!", "#unknown!", "#getting_data"),
    *("#nv", "#wert!", "#bezug!", "#zahl!", "#valeur!", "#nom?", "#nombre!", "#nul!", "#n/d"),
    *("#¡div/0!", "#¡valor!", "#¡ref!", "#¿nombre?", "#¡num!", "#¡nulo!"),
)
MISSING_MARKERS = (
    *("na", "n/a", "<na>", "nan", "nat", "null", "none", r"\n", "?", "-", "--", "."),
    *_SPREADSHEET_ERRORS,
)
# NFKC normalization would also turn 10² into 102, so other numerals and letters are excluded.
_FULLWIDTH_VALUE = r"^[[:ascii:]\p{Z}\p{Sc}\p{P}−＋年月日년월０-９]*$"


class ParseCandidates(NamedTuple):
    """The values of a string array under two conventions; NaN where a string is invalid.

    The conventions are decimal point and decimal comma, or day first and month first.
    """

    first: np.ndarray
    second: np.ndarray

    @property
    def is_ambiguous(self) -> np.ndarray:
        """The mask of strings that have two different valid values."""
        return (self.first != self.second) & ~np.isnan(self.first) & ~np.isnan(self.second)

    @property
    def coalesced(self) -> np.ndarray:
        """`first` where it is valid, and `second` elsewhere."""
        return np.where(np.isnan(self.first), self.second, self.first)


def to_numpy(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)


def matches_regex(text: pa.Array, pattern: str) -> np.ndarray:
    return to_numpy(pc.match_substring_regex(text, pattern))


def trim_whitespace(text: pa.Array) -> pa.Array:
    """Strip leading and trailing white space, and replace nulls with empty strings."""
    return pc.utf8_trim_whitespace(text.fill_null(""))


def convert_fullwidth(text: pa.Array) -> pa.Array:
    """Rewrite numbers and dates such as ６０６．１６ in ASCII. Other values are unchanged."""
    if pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        return text
    is_fullwidth = pc.and_(
        pc.match_substring_regex(text, "[０-９]"), pc.match_substring_regex(text, _FULLWIDTH_VALUE)
    )
    converted = pc.utf8_normalize(text.filter(is_fullwidth), "NFKC")
    return pc.replace_with_mask(text, is_fullwidth, converted) if len(converted) else text


def is_missing(text: pa.Array) -> np.ndarray:
    """Return the mask of values that are empty or, ignoring case, in `MISSING_MARKERS`."""
    return to_numpy(pc.is_in(pc.ascii_lower(text), pa.array(["", *MISSING_MARKERS], text.type)))
