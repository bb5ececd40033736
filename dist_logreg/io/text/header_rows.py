"""Distinguish a header from a data row, at the top of a delimited file and repeated inside it."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_logreg._utils.jit import jit_kernel
from dist_logreg.io import parsers
from dist_logreg.io.text.records import Records, TextRange

_QUOTE, _SPACE, _DELETE = b'" \x7f'
_LOWERCASE_BIT = 0x20
_HASHED_BYTES, _HASH_COUNT = 6, 1 << 20
_MAX_DISTINCT_FRACTION = 0.75  # distinct values per row, in a column of class labels
_MIN_LEVEL_ROWS = 3  # if every level has this many rows, a level with one row is improbable


def classify_first_row(first_row: list[str], sample: list[pa.Array]) -> tuple[bool | None, bool]:
    """Compare `first_row` with the columns `sample` of the rows below it.

    The row is data if it has a number in every numeric column of `sample` or, without numeric
    columns, if it has a class label that recurs in `sample`.

    Return whether the row is a header (None if it could be either), and whether a later row that
    equals it could be data.
    """
    column_count, is_single_column = len(first_row), len(first_row) == 1
    first_is_number = parsers.is_number_or_missing(pa.array(first_row, pa.string()))
    is_all_numbers = bool(first_is_number.all())
    if first_row == list(map(str, range(column_count))) and column_count > 2:
        return True, True  # pandas writes this header for unnamed columns
    is_repeat = match_names(sample, first_row)[0] if sample else np.ones(0, bool)
    if is_repeat.all():
        is_data = is_all_numbers or (is_single_column and bool(sample))
        return False if is_data else None, is_all_numbers or is_single_column
    cells = parsers.trim_whitespace(pa.concat_arrays(sample))
    cells = cells.filter(np.tile(~is_repeat, column_count))
    is_number = parsers.is_number_or_missing(cells).reshape(column_count, -1)
    is_nonempty = np.asarray(pc.not_equal(cells, "")).reshape(column_count, -1)
    is_numeric = is_number.all(axis=1) & is_nonempty.any(axis=1)
    if is_numeric.any():
        return not first_is_number[is_numeric].all(), is_all_numbers
    columns = np.asarray(cells).reshape(column_count, -1)
    recurs = (columns == np.array(first_row, object)[:, None]).any(axis=1)
    is_data = recurs.all() or _is_labeled_text(first_row, columns, recurs)
    if is_repeat.any():
        is_data = is_data or is_single_column or _has_only_fixed_combinations(columns)
    return False if is_data else None, bool(recurs.all()) or is_all_numbers or is_single_column


def _is_labeled_text(first_row: list[str], columns: np.ndarray, recurs: np.ndarray) -> bool:
    """Return whether `first_row` has a class label in one column and no name in another."""
    has_class = any(
        first_row[index]
        and len(set(columns[index])) <= _MAX_DISTINCT_FRACTION * (len(columns[index]) + 1)
        for index in np.flatnonzero(recurs)
    )
    return has_class and not any(
        _is_column_name(first_row[index], columns[index]) for index in np.flatnonzero(~recurs)
    )


def _is_column_name(cell: str, column: np.ndarray) -> bool:
    """Return whether `cell` is an identifier above sentences, or is above levels that all recur."""
    has_spaces = [" " in value for value in column]
    is_categorical = min(Counter(column).values()) >= _MIN_LEVEL_ROWS
    if cell.isidentifier():
        return is_categorical or all(has_spaces)
    return bool(cell) and is_categorical and not any(has_spaces)


def _has_only_fixed_combinations(columns: np.ndarray) -> bool:
    """Return whether values recur only as whole rows, so that a recurring row can be data."""
    distinct_count = len(set(map(tuple, columns.T)))
    return distinct_count < columns.shape[1] and all(
        len(set(column)) == distinct_count for column in columns
    )


def find_candidates(records: Records, text_range: TextRange, names: list[str]) -> np.ndarray:
    """Return a mask of the records whose first field may be one of `names`, without parsing."""
    lines = [name.encode() + b"\n" for name in names]
    name_data = np.frombuffer(bytearray().join(lines), np.uint8)
    name_ends = np.cumsum([len(line) for line in lines])
    is_name = np.zeros(_HASH_COUNT, bool)
    is_name[_hash_first_fields(name_data, name_ends, text_range.separator_byte)] = True
    return is_name[_hash_first_fields(records.data, records.ends, text_range.separator_byte)]


def match_names(columns: list[pa.Array], names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the rows that equal `names`, and of those that are another permutation.

    Case, white space and quotes are ignored.
    """

    def normalize_cells(cells: pa.Array) -> pa.Array:
        # After a byte-order mark in the middle of a file, the quotes remain in the parsed value.
        return pc.utf8_lower(pc.replace_substring_regex(cells, r'[\s"\x{feff}]', ""))

    keys = normalize_cells(pa.array(names, pa.string()))
    expected = pc.index_in(keys, keys).to_numpy()[:, None]
    codes = pc.index_in(normalize_cells(pa.concat_arrays(columns).fill_null("")), keys)
    actual = codes.fill_null(-1).to_numpy().reshape(len(names), -1)
    is_repeat = (actual == expected).all(axis=0)
    has_same_names = (np.sort(actual, axis=0) == np.sort(expected, axis=0)).all(axis=0)
    return is_repeat, has_same_names & ~is_repeat


def _hash_first_fields(data: np.ndarray, ends: np.ndarray, separator: int) -> np.ndarray:
    """Hash each record's first printable ASCII characters, ignoring case and quotes."""
    _fill_hashes(data, ends, separator, hashes := np.empty(len(ends), np.int64))
    return hashes


@jit_kernel
def _fill_hashes(data: np.ndarray, ends: np.ndarray, separator: int, hashes: np.ndarray) -> None:
    start = 0
    for record in range(len(ends)):
        value = length = 0
        for index in range(start, ends[record]):
            byte = data[np.uint64(index)]
            if (byte == separator) | (length == _HASHED_BYTES):
                break
            if _SPACE < byte < _DELETE and byte != _QUOTE:
                value, length = 131 * value + (byte | _LOWERCASE_BIT), length + 1
        hashes[record], start = value & (_HASH_COUNT - 1), ends[record]
