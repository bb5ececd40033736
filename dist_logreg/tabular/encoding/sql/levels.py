"""Look up text among a category's levels in SQL. A join would not keep the order of the rows."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from dist_logreg.tabular.encoding.sql.dates import DIGITS
from dist_logreg.tabular.encoding.sql.expressions import (
    Expression,
    build_case,
    cast_value,
    fill_null,
)
from dist_logreg.tabular.encoding.sql.inputs import SqlInputs

_MAX_LINEAR_LEVELS = 32
_MAX_TRIE_DEPTH = 8  # before version 3.46, SQLite's parser had a stack of 100 entries
_MAX_TRIE_POSITION = 256


type Codes = Mapping[str, float]  # the result for each level: an index, or a coefficient


def read_level(inputs: SqlInputs, column: str, codes: Codes, default: float) -> Expression:
    """Return the code of the level in `column`, `default` if it has none, or NULL if it is invalid.

    SQL cannot tell text from a typed value that prints alike, so both match as the typed value.
    """
    key = column, tuple(codes.items()), repr(default)  # interactions share a lookup
    if key not in inputs.level_codes:
        inputs.level_codes[key] = _bind_level(inputs, column, codes, default)
    return inputs.level_codes[key]


def _bind_level(inputs: SqlInputs, column: str, codes: Codes, default: float) -> Expression:
    text = inputs.read_text(column)
    typed_codes = {
        spelling: code for level, code in codes.items() for spelling in _list_spellings(level)
    }
    if any(re.fullmatch(r"-?\d+", level) for level in codes):
        is_single_zero = any(re.fullmatch(r"-?\d+\.0*", level) for level in codes)
        text = inputs.query.bind_value(_strip_zero_fraction(text, is_single_zero), is_optional=True)
    code = _look_up_level(text, {**typed_codes, **codes}, default)
    if not inputs.allow_missing:
        code = build_case([(text.build_equality(""), None)], code)
    return inputs.query.bind_value(code, is_optional=True)


def _look_up_level(text: Expression, codes: Codes, default: float) -> Expression:
    # Engines disagree on the position of a character that follows a non-ASCII one.
    groups = [
        {level: code for level, code in codes.items() if level.isascii() == is_ascii}
        for is_ascii in (True, False)
    ]
    if len(groups[0]) <= _MAX_LINEAR_LEVELS:
        return build_case(codes.items(), default, text) if codes else cast_value(default, "BIGINT")
    others = build_case(groups[1].items(), default, text) if groups[1] else default
    return fill_null(_build_trie(text, groups[0], _MAX_TRIE_DEPTH), others)


def _strip_zero_fraction(text: Expression, is_single_zero: bool) -> Expression:
    """Rewrite 3.0 as 3, like `normalize_levels`, and a DECIMAL's 3.00 unless `is_single_zero`."""
    fraction = text.trim_characters("-", "LEADING").trim_characters(DIGITS, "LEADING")
    is_zero = fraction.build_equality(".0")
    if not is_single_zero:
        is_zero = fraction.trim_characters("0", "TRAILING").build_equality(".")
    integer = text.trim_characters("0", "TRAILING").trim_characters(".", "TRAILING")
    is_zero &= text.take_substring(1, 2).build_in_list(["--", "-."]).negate_condition()
    return build_case([(text.build_like("_%.%0") & is_zero, integer)], text)


def _list_spellings(value: str) -> list[str]:
    """Return how the engines print the boolean, float or timestamp that Arrow prints as `value`."""
    if value in ("True", "False"):
        return [value.lower(), str(int(value == "True"))]
    if re.fullmatch(r"\d{4}-\d\d-\d\d", value):
        return [f"{value} 00:00:00", f"{value} 00:00:00.000000"]
    if re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", value):
        return [f"{value}.000000"]
    if re.fullmatch(r"-?(0\.0000\d+|\d(\.\d+)?e-\d+)", value):
        mantissa, _, exponent = repr(float(value)).partition("e")
        return [f"{mantissa}{suffix}e{exponent}" for suffix in ("", ".0")]
    return []


def _build_trie(text: Expression, codes: Codes, max_depth: int) -> Expression:
    """Branch on single characters, because the order of strings depends on the collation."""
    if len(codes) <= _MAX_LINEAR_LEVELS or not max_depth:
        return build_case(codes.items(), subject=text)

    def count_collisions(index: int) -> int:
        counts = Counter(level[index : index + 1] for level in codes)
        return sum(count**2 for count in counts.values())

    index = min(range(min(max(map(len, codes)), _MAX_TRIE_POSITION)), key=count_collisions)
    children = defaultdict[str, dict[str, float]](dict)
    for level, code in codes.items():
        children[level[index : index + 1]][level] = code
    branches = [(key, _build_trie(text, child, max_depth - 1)) for key, child in children.items()]
    return build_case(branches, subject=text.take_substring(index + 1, 1))
