"""Detect how a text file is written: its encoding, its separator and its quoting style."""

import re

import numpy as np

from dist_logreg.io.header import normalize_name
from dist_logreg.io.options import SchemaHints
from dist_logreg.io.text import quoting

_ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "gb18030", "cp1252"
_SEPARATORS = ",;\t|"
_MIN_SPACED_FRACTION = 0.8  # of the lines; the others may be titles or notes
_MIN_QUOTED_FRACTION = 0.9  # of the valid records, for a file to count as always quoted


def detect_encoding(head: bytes) -> str | None:
    """Return the most probable of `_ENCODINGS`, or None for binary data."""
    if head.isascii():
        return "utf-8"
    import chardet

    # chardet's models are of natural language, and repeated values bias them.
    cells = dict.fromkeys(re.split(rb'[\r\n,;\t"]', head))
    sample = b" ".join(cell for cell in cells if not cell.isascii())
    return chardet.detect(sample, include_encodings=_ENCODINGS)["encoding"]


def detect_separator(lines: list[str], hints: SchemaHints) -> str:
    # CleverCSV takes much longer than reading a small file, so the plain cases come first.
    first_line = lines[0].replace('"', "") if lines else ""
    for names in (*hints.column_orders, hints.sibling_columns):
        if matches := [sep for sep in _SEPARATORS if first_line == sep.join(names) != ""]:
            # A single name matches every separator: prefer one that the values do not contain.
            unquoted_text = re.sub(r'"[^"]*"', "", "\n".join(lines[1:]))
            return min(matches, key=lambda separator: separator in unquoted_text)
    unquoted_lines = _mask_quoted_fields(lines[:-1] or lines)
    candidates = [sep for sep in _SEPARATORS if sep in "".join(unquoted_lines[:1])]
    if len(candidates) == 1 and len({line.count(candidates[0]) for line in unquoted_lines}) == 1:
        return candidates[0]
    if _is_space_separated(lines, hints):
        return " "
    from clevercsv import Detector

    sample = "\n".join(lines).replace("\0", "")  # CleverCSV rejects NUL
    dialect = Detector().detect(sample, delimiters=list(_SEPARATORS))
    return (dialect and dialect.delimiter) or ","


def _mask_quoted_fields(lines: list[str]) -> list[str]:
    """Return the records of `lines`, with a letter for each quoted field, even an open one."""
    return re.sub(r'"[^"]*"?', "x", "\n".join(lines)).split("\n")


def _is_space_separated(lines: list[str], hints: SchemaHints) -> bool:
    """Return whether white space separates the columns, rather than the words of one column."""
    lines = [line for line in lines if line.strip()]
    unquoted_lines = _mask_quoted_fields(lines)
    if sum(len(line.split()) > 1 for line in unquoted_lines) <= _MIN_SPACED_FRACTION * len(
        unquoted_lines
    ):
        return False
    names = set(map(normalize_name, (*hints.column_names, *hints.sibling_columns)))

    def has_name(line: str, pattern: str) -> bool:
        return not names.isdisjoint(map(normalize_name, re.split(pattern, line.replace('"', ""))))

    has_numeric_names = any(map(str.isdigit, names))  # which a data row can contain too
    if not has_numeric_names:
        if any(has_name(line, f"[{_SEPARATORS}]") for line in lines):
            return False
        if any(has_name(line, r"\s+") and not re.search("[,;|\t]", line) for line in lines[:1]):
            return True
    delimited_count = sum(bool(re.search(f"[{_SEPARATORS}]", line)) for line in unquoted_lines)
    return 2 * delimited_count < len(unquoted_lines) and 1 not in map(len, hints.column_orders)


def detect_dialect(head: bytes, separator: int, is_last: bool) -> quoting.Dialect:
    """Select the quoting style that fits `head` best. With `is_last`, `head` is the whole file."""
    if b'"' not in head:
        return quoting.Dialect()
    data = np.frombuffer(bytearray(head + b"\n" * is_last), np.uint8)
    has_escapes = b"\\" in head and b'\\"' in head  # a search for one byte is much faster
    styles = (quoting.DOUBLED, quoting.ESCAPED) if has_escapes else (quoting.DOUBLED,)
    return min(_fit_dialect(data, separator, style, is_last) for style in styles)[1]


def _fit_dialect(
    data: np.ndarray, separator: int, style: int, is_last: bool
) -> tuple[tuple[int, int, int], quoting.Dialect]:
    """Scan `data` in `style`. Return a sort key, lowest for the best fit, and the dialect."""
    scan = quoting.scan_records(
        data, separator, quoting.Dialect(style), is_last, tries_all_styles=False
    )
    is_row = (scan.field_counts > 1) | (np.diff(scan.ends, prepend=0) > len("\r\n"))
    flags, field_counts = scan.flags[is_row], scan.field_counts[is_row]
    has_stray_quote = flags & quoting.INVALID != 0
    modal_count = np.bincount(field_counts[~has_stray_quote], minlength=1).argmax()
    is_invalid = has_stray_quote | ((flags & quoting.QUOTED != 0) & (field_counts != modal_count))
    invalid_count, valid_flags = int(is_invalid.sum()), flags[~is_invalid]
    sort_key = invalid_count, int(np.count_nonzero(flags & quoting.INNER_QUOTE)), style
    quoted_count = np.count_nonzero(valid_flags & quoting.QUOTED)
    needs_quotes = np.count_nonzero(valid_flags & quoting.NEEDS_QUOTES) >= max(1, invalid_count)
    if needs_quotes or quoted_count > max(invalid_count, _MIN_QUOTED_FRACTION * len(valid_flags)):
        return sort_key, quoting.Dialect(style, requires_quoting=True)
    # Most writers of tab-separated text never quote, so one stray quote is sufficient there.
    is_literal = has_stray_quote.sum() > (0 if separator == ord("\t") else quoted_count)
    return sort_key, quoting.Dialect(quoting.LITERAL if is_literal else style)
