"""Read LIBSVM text, `label index:value ...`, as a label column and a CSR matrix.

A numba kernel tokenizes the lines, and pyarrow converts the values to floats.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse

from dist_logreg._utils.jit import jit_kernel
from dist_logreg._utils.messages import format_value
from dist_logreg.io import parsers
from dist_logreg.io.batches import InputBatch, RowLocations
from dist_logreg.io.text.records import Records, TextRange

LABEL_COLUMN = "label"
MAX_INDEX = 2**31 - 2

_SPACE, _HASH, _COLON, _COMMA, _ZERO, _Q, _I, _D = b" #:,0qid"
_LINE = re.compile(
    r"^[ \t]*[^\s:;\"]+(?:[ \t]+qid:\d+)?(?:[ \t]+\d+:[^\s:,;]+)+[ \t]*(?:#|$)", re.MULTILINE
)


def is_libsvm(lines: list[str]) -> bool:
    """Return whether the first line with several tokens has the LIBSVM syntax."""
    data_lines = [line for line in lines if len(line.partition("#")[0].split(None, 1)) > 1]
    return (
        bool(data_lines)
        and bool(_LINE.match(data_lines[0]))
        and not re.match(r"\S*,\S*[^\d\s,]", data_lines[0])
    )


@dataclass(frozen=True)
class LibsvmSplit:
    text_range: TextRange

    def read_batches(self) -> Iterator[InputBatch]:
        for records in self.text_range.read_blocks():
            if len((batch := _parse_records(records, self.text_range.file.name)).locations):
                yield batch


def _parse_records(records: Records, file_name: str) -> InputBatch:
    # These are upper bounds, since comments can contain colons and fill whole lines.
    data, max_row_count = records.data, len(records.ends)
    max_nnz = int(np.count_nonzero(data == _COLON))
    label_ends, label_bytes = np.zeros(max_row_count + 1, np.int32), np.empty_like(data)
    value_ends, value_bytes = np.zeros(max_nnz + 1, np.int32), np.empty_like(data)
    indices, indptr = np.empty(max_nnz, np.int32), np.zeros(max_row_count + 1, np.int32)
    record_indices = np.empty(max_row_count, np.int64)
    row_count, error_offset = _tokenize_records(
        data,
        records.ends,
        label_ends,
        label_bytes,
        value_ends,
        value_bytes,
        indices,
        indptr,
        record_indices,
    )
    if error_offset >= 0:
        raise _build_token_error(records, error_offset, file_name)
    indices, indptr = indices[: indptr[row_count]], indptr[: row_count + 1]
    locations = RowLocations(
        [(f"{file_name}, line", records.line_numbers[record_indices[:row_count]])]
    )
    values = _parse_values(_build_strings(value_ends, value_bytes, len(indices)), indptr, locations)
    matrix = scipy.sparse.csr_array(
        (values, indices, indptr), shape=(row_count, indices.max(initial=0) + 1)
    )
    if not matrix.has_canonical_format:
        row_nnz = np.diff(indptr)
        matrix.sum_duplicates()
        if (duplicate_rows := np.flatnonzero(np.diff(matrix.indptr) < row_nnz)).size:
            raise ValueError(
                f"{locations.format_location(duplicate_rows[0])}: an index appears twice in the row"
            )
    # The copy releases the unused part of `label_bytes`.
    labels = _build_strings(label_ends, label_bytes[: label_ends[row_count]].copy(), row_count)
    return InputBatch(
        pa.table({LABEL_COLUMN: labels}),
        locations,
        len(data),
        frozenset([LABEL_COLUMN]),
        matrix=matrix,
    )


def _build_strings(ends: np.ndarray, data: np.ndarray, count: int) -> pa.Array:
    return pa.StringArray.from_buffers(count, pa.py_buffer(ends), pa.py_buffer(data))


def _parse_values(text: pa.Array, indptr: np.ndarray, locations: RowLocations) -> np.ndarray:
    try:
        numbers = text.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
        is_invalid = ~np.isfinite(numbers)
    except pa.ArrowInvalid:
        is_invalid = ~parsers.matches_format(text, parsers.PLAIN_NUMBER)
    if is_invalid.any():
        index = int(is_invalid.argmax())
        location = locations.format_location(int(indptr.searchsorted(index, side="right")) - 1)
        raise ValueError(
            f"{location}: the value {format_value(text[index].as_py())} is not a finite number"
        )
    return numbers


def _build_token_error(records: Records, offset: int, file_name: str) -> ValueError:
    line = records.line_numbers[records.ends.searchsorted(offset, side="right")]
    token = records.data[offset : offset + 100].tobytes().split()[0].decode(errors="replace")
    problem = "does not match the LIBSVM format, 'label index:value ...'"
    if (digits := re.match(r"(\d+):", token)) and int(digits[1]) > MAX_INDEX:
        problem = f"has an index above {MAX_INDEX:,}, the limit"
    return ValueError(f"{file_name}, line {line}: {format_value(token)} {problem}")


@jit_kernel
def _tokenize_records(
    data: np.ndarray,
    ends: np.ndarray,
    label_ends: np.ndarray,
    label_bytes: np.ndarray,
    value_ends: np.ndarray,
    value_bytes: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    record_indices: np.ndarray,
) -> tuple[int, Any]:
    """Write labels and values as Arrow string buffers, and `indices` and `indptr` as in CSR.

    Return the row count, and the offset of the first invalid token or -1. Every record must end in
    white space, which bounds the inner loops.
    """
    one = np.uint64(1)  # unsigned indices avoid numba's check for negative ones
    offset = label_size = value_size = np.uint64(0)
    row_count = nnz = 0
    for record in range(len(ends)):
        end, has_label = np.uint64(ends[record]), False
        while offset < end and data[offset] != _HASH:
            token_start = offset
            if data[offset] <= _SPACE:
                offset += one
            elif not has_label:
                while data[offset] > _SPACE and data[offset] != _HASH:
                    if data[offset] == _COLON or data[offset] == _COMMA:
                        return row_count, np.int64(token_start)
                    label_bytes[label_size] = data[offset]
                    offset, label_size = offset + one, label_size + one
                has_label = True
            elif data[offset] == _Q and data[offset + one] == _I and data[offset + one + one] == _D:
                while data[offset] > _SPACE:
                    offset += one
            else:
                index = np.int64(0)
                while _ZERO <= data[offset] < _COLON and index <= MAX_INDEX:
                    index, offset = 10 * index + (np.int64(data[offset]) - _ZERO), offset + one
                if data[offset] != _COLON or offset == token_start or index > MAX_INDEX:
                    return row_count, np.int64(token_start)
                offset += one
                while data[offset] > _SPACE and data[offset] != _HASH:
                    value_bytes[value_size] = data[offset]
                    offset, value_size = offset + one, value_size + one
                indices[nnz], value_ends[nnz + 1] = index, value_size
                nnz += 1
        offset = end
        if has_label:
            record_indices[row_count] = record
            label_ends[row_count + 1], indptr[row_count + 1] = label_size, nnz
            row_count += 1
    return row_count, -1
