"""Parse booleans, and numbers with thousands separators, currency signs or percent signs."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_logreg.io.parsers.common import (
    PROBE_LENGTH,
    ParseCandidates,
    convert_fullwidth,
    is_missing,
    matches_regex,
    to_numpy,
    trim_whitespace,
)

PLAIN_NUMBER = r"^[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?$"
# Templates: {mark} is the decimal mark, and {group} the thousands separator.
_GROUPED_DIGITS = r"[1-9]\d{{0,2}}(?:[{group}' ]\d{{3}})+"
_NUMBER = rf"^[+-]?(?:(?:\d+|{_GROUPED_DIGITS})(?:[{{mark}}]\d*)?|[{{mark}}]\d+)(?:[eE][+-]?\d+)?$"
# Excludes most other text before the slower `_REPLACEMENTS` are applied.
_NUMBER_PREFILTER = (
    r"^[-+−($€£¥ ]*[.,]?\d[\d.,'’ \x{a0}\x{202f}]*(?:[eE][+-]?\d+)?[ \x{a0}]?[$€£¥%)]*$"
)
_ACCOUNTING_ZERO = r"^[$€£¥] *-$|^- *[$€£¥]$"
# These remove currency and percent signs, and normalize spaces and negative signs.
_REPLACEMENTS = (
    (_ACCOUNTING_ZERO, "0"),
    (r"[ \x{a0}]?[$€£¥%] ?", ""),
    (r"[’\x{a0}\x{202f}]", " "),
    (r"^\((.*)\)$", r"-\1"),
    ("−", "-"),
)
_OCTET = r"(?:25[0-5]|2[0-4]\d|[01]?\d?\d)"
_IPV4_ADDRESS = rf"^(?:{_OCTET}\.){{3}}{_OCTET}$"


def is_number_or_missing(text: pa.Array) -> np.ndarray:
    return ~np.isnan(parse_numbers(text).coalesced) | is_missing(text)


def parse_plain_numbers(text: pa.Array, decimal: str | None) -> np.ndarray | None:
    """Parse untrimmed `text` with a single cast: the fast path for numeric columns.

    Return None unless every value is missing or is a number without grouping or symbols.
    """

    def convert_decimal_mark(text: pa.Array) -> pa.Array:
        if decimal == ".":
            return text
        if pc.any(pc.match_substring(text, ".")).as_py():  # it may be a thousands separator
            raise pa.ArrowInvalid
        return pc.replace_substring(text, ",", ".") if decimal else text

    def clean_text(text: pa.Array) -> pa.Array:
        text = trim_whitespace(text)
        return convert_decimal_mark(pc.if_else(is_missing(text), None, text))

    for preprocess in convert_decimal_mark, clean_text:
        with suppress(pa.ArrowInvalid):
            preprocess(text[:PROBE_LENGTH]).cast(pa.float64())
            return to_numpy(preprocess(text).cast(pa.float64()))
    return None


def is_ipv4_address(text: pa.Array) -> np.ndarray:
    """Return the mask of IPv4 addresses. A value such as 1.000.000.000 is a number instead."""
    is_round = to_numpy(pc.ends_with(text, ".000"))
    return matches_regex(text, _IPV4_ADDRESS) & ~is_round


def parse_numbers(text: pa.Array, allow_addresses: bool = False) -> ParseCandidates:
    """Parse `text` with a decimal point (`first`) and with a decimal comma (`second`).

    192.168.100.200 is a number with thousands separators only if `allow_addresses` is set.
    """
    text = convert_fullwidth(text)
    candidates = ParseCandidates(np.full(len(text), np.nan), np.full(len(text), np.nan))
    indices = np.flatnonzero(
        matches_regex(text, f"{_NUMBER_PREFILTER}|{_ACCOUNTING_ZERO}|(?i)^[+-]?inf")
    )
    if not indices.size:
        return candidates
    text = text.take(indices)
    divisor = np.where(to_numpy(pc.ends_with(text, "%")), 100, 1)
    for pattern, replacement in _REPLACEMENTS:
        text = pc.replace_substring_regex(text, pattern, replacement)
    for values, mark, group in zip(candidates, ".,", ",.", strict=True):
        pattern = _NUMBER.format(mark=mark, group=group) + r"|(?i)^[+-]?inf(?:inity)?$"
        matching = pc.if_else(pc.match_substring_regex(text, pattern), text, None)
        plain = pc.replace_substring(
            pc.replace_substring_regex(matching, f"[{group}' ]", ""), mark, "."
        )
        values[indices] = to_numpy(plain.cast(pa.float64())) / divisor
    if not allow_addresses and (is_large := candidates.second[indices] >= 1e9).any():
        candidates.second[indices[is_large][is_ipv4_address(text.filter(is_large))]] = np.nan
    return candidates


def parse_booleans(text: pa.Array) -> np.ndarray:
    """Return 0 for "false" and 1 for "true", in any case, and NaN for other values."""
    indices = pc.index_in(pc.ascii_lower(text), pa.array(["false", "true"], text.type))
    return to_numpy(indices.cast(pa.float64()))


def detect_decimal_mark(candidates: ParseCandidates) -> str | None:
    """Return the decimal mark with which more of the numbers are valid; None for a tie."""
    return choose_decimal_mark(*np.count_nonzero(~np.isnan(candidates), axis=1))


def choose_decimal_mark(point_count: int, comma_count: int) -> str | None:
    return "." if point_count > comma_count else "," if comma_count > point_count else None
