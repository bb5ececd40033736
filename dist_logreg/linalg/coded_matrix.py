"""A matrix of dense columns beside one-hot columns that are stored as narrow integer codes.

A line holds one number for each row: the values of one dense column, or the codes of a range of
columns of which a row sets at most one. Lines are contiguous, so a range of rows is a view.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from dist_logreg.linalg import coded_kernels

# Up to this many columns in a line, comparing its codes with each is faster than indexing by them.
MAX_MASKED_COUNT = 3


@dataclass(frozen=True)
class CodedTerms:
    """Consecutive terms, of which row i sets only `code_terms[codes[i]]`, or none if that is −1."""

    term_count: int
    codes: np.ndarray  # unsigned integers, of shape (rows,)
    code_terms: np.ndarray  # signed integers
    values: np.ndarray | float = 1.0  # each row's value of its term, or one value for all rows

    def write_codes(self, out: np.ndarray) -> None:
        """Write each row's term to `out`, and `term_count` for none."""
        table = np.where(self.code_terms < 0, self.term_count, self.code_terms).astype(out.dtype)
        table.take(self.codes, out=out, mode="wrap")  # the default mode would buffer `out`

    def to_csr(self) -> Any:
        terms = self.code_terms[self.codes]
        values = np.broadcast_to(self.values, len(terms))
        has_entry = (terms >= 0) & (values != 0)
        dtype = scipy.sparse.get_index_dtype(maxval=max(len(terms), self.term_count))
        np.cumsum(has_entry, out=(indptr := np.zeros(len(terms) + 1, dtype))[1:])
        rows = np.flatnonzero(has_entry)
        arrays = values[rows], terms[rows].astype(dtype), indptr
        return scipy.sparse.csr_array(arrays, (len(terms), self.term_count))


# Consecutive terms (columns of X). An array of shape (rows,) is one dense term.
type TermGroup = np.ndarray | CodedTerms | scipy.sparse.csr_array


def count_terms(group: TermGroup) -> int:
    if isinstance(group, CodedTerms):
        return group.term_count
    return 1 if isinstance(group, np.ndarray) else group.shape[1]


class Lines(NamedTuple):
    """Lines of one dtype. Line j covers `counts[j]` columns from `starts[j]`.

    In integer lines the code c means `value` in column `starts[j]` + c, and `counts[j]` means a
    gap: the row has no entry in those columns.
    """

    array: np.ndarray  # (lines, rows), with contiguous lines
    starts: np.ndarray  # uint64
    counts: np.ndarray  # uint64
    has_gaps: np.ndarray  # false for a line in which every row has an entry
    value: np.ndarray  # of shape (1,)

    @property
    def is_dense(self) -> bool:
        return self.array.dtype.kind == "f"


@dataclass(frozen=True, repr=False, eq=False)
class CodedMatrix:
    """The sum of `lines` and `remainder`, which have no column in common."""

    shape: tuple[int, int]
    lines: list[Lines]
    remainder: Any = None  # a CSR matrix of the same shape, for entries that do not suit a line

    dtype = np.dtype(np.float64)

    @staticmethod
    def from_groups(row_count: int, groups: Sequence[TermGroup]) -> "CodedMatrix":
        """Concatenate the columns of `groups`. Each line of codes gets the narrowest dtype."""
        members: dict[tuple[Any, float, bool], list[tuple[Any, int, int]]] = defaultdict(list)
        sparse_parts, start = [], 0
        for group in groups:
            count = count_terms(group)
            if isinstance(group, np.ndarray):
                members[float, 1.0, False].append((group, start, count))
            elif not isinstance(group, CodedTerms):
                sparse_parts.append((group, start))
            elif isinstance(group.values, np.ndarray) or not group.values:
                sparse_parts.append((group.to_csr(), start))
            elif count:
                key = np.min_scalar_type(count), float(group.values), count <= MAX_MASKED_COUNT
                members[key].append((group, start, count))
            start += count
        lines = [_build_lines(row_count, *key[:2], items) for key, items in members.items()]
        shape = row_count, start
        return CodedMatrix(shape, lines, assemble_sparse_parts(sparse_parts, shape))

    @property
    def size(self) -> int:
        """The number of stored entries, which includes the codes for no entry."""
        sparse_size = 0 if self.remainder is None else self.remainder.nnz
        return sum(lines.array.size for lines in self.lines) + sparse_size

    def __sizeof__(self) -> int:
        """Dask decides by this size when to spill."""
        sparse_size = 0 if self.remainder is None else 12 * self.remainder.nnz
        return sum(lines.array.nbytes for lines in self.lines) + sparse_size

    def iterate_lines(self) -> Iterator[tuple[np.ndarray, int, int, float]]:
        """Yield each line with its first column, its column count and its `Lines.value`."""
        for array, starts, counts, _, value in self.lines:
            yield from zip(array, starts.tolist(), counts.tolist(), repeat(value.item()))

    def to_csr(self) -> Any:
        """Return a CSR matrix with sorted indices, and with no explicit zeros from the lines."""
        if not self.lines:
            return scipy.sparse.csr_array(self.shape) if self.remainder is None else self.remainder
        starts = np.concatenate([lines.starts for lines in self.lines])
        ranks, first_line = starts.argsort().argsort(), 0
        dtype = scipy.sparse.get_index_dtype(maxval=max(self.size + 1, self.shape[1]))
        columns = np.empty((len(starts), self.shape[0]), dtype)
        values, value_lines = [np.empty((0, self.shape[0]))], np.full(len(starts), -1)
        constants = np.empty(len(starts))
        for lines in self.lines:
            indices = ranks[first_line : (first_line := first_line + len(lines.array))]
            first_columns = lines.starts.astype(dtype)[:, None]
            constants[indices] = lines.value
            if lines.is_dense:
                value_lines[indices] = sum(map(len, values)) + np.arange(len(indices))
                columns[indices] = first_columns
                values.append(lines.array)
            else:
                has_entry = lines.array < lines.counts.astype(lines.array.dtype)[:, None]
                shifted = np.add(lines.array, first_columns, dtype=dtype, casting="unsafe")
                columns[indices] = np.where(has_entry, shifted, self.shape[1])
        data, indices = np.empty(columns.size + 1), np.empty(columns.size + 1, dtype)
        indptr, stacked = (
            np.zeros(self.shape[0] + 1, dtype),
            np.ascontiguousarray(np.vstack(values)),
        )
        coded_kernels.compress_rows(
            columns, stacked, value_lines, constants, self.shape[1], data, indices, indptr
        )
        matrix = scipy.sparse.csr_array(
            (data[: indptr[-1]], indices[: indptr[-1]], indptr), self.shape
        )
        return matrix if self.remainder is None else matrix + self.remainder


def _build_lines(
    row_count: int, dtype: Any, value: float, members: list[tuple[Any, int, int]]
) -> Lines:
    groups, starts, counts = zip(*members, strict=True)
    array = np.empty((len(groups), row_count), dtype)
    for group, line in zip(groups, array, strict=True):
        if isinstance(group, CodedTerms):
            group.write_codes(line)
        else:
            line[:] = group
    has_gaps = np.zeros(len(array), bool) if dtype is float else array.max(1, initial=0) == counts
    return Lines(
        array, np.array(starts, np.uint64), np.array(counts, np.uint64), has_gaps, np.array([value])
    )


def assemble_sparse_parts(parts: Sequence[tuple[Any, int]], shape: tuple[int, int]) -> Any:
    """Return a CSR matrix of `shape` that has each part at its first column, or None for none."""
    if not parts:
        return None
    # Each part is widened up to the next, since stacking empty matrices would read every row.
    bounds, matrices = [0, *(start for _, start in parts[1:]), shape[1]], []
    for (part, start), (left, right) in zip(parts, pairwise(bounds), strict=True):
        dtype = scipy.sparse.get_index_dtype(part.indices, maxval=shape[1])
        arrays = part.data, np.add(part.indices, start - left, dtype=dtype), part.indptr
        matrices.append(scipy.sparse.csr_array(arrays, (shape[0], right - left), float))
    return scipy.sparse.hstack(matrices, format="csr") if len(parts) > 1 else matrices[0].copy()


def stack_dense_terms(row_count: int, groups: Sequence[TermGroup]) -> np.ndarray:
    """Concatenate the columns of `groups` as a row-major float64 array."""
    # The buffer is transposed, so that a group writes contiguous memory.
    terms, start = np.empty((sum(map(count_terms, groups)), row_count)), 0
    for group in groups:
        out = terms[start : (start := start + count_terms(group))]
        if isinstance(group, CodedTerms):
            group.write_codes(codes := np.empty(row_count, np.min_scalar_type(len(out))))
            np.equal(codes, np.arange(len(out), dtype=codes.dtype)[:, None], out=out)
            out *= group.values
        else:
            out[:] = group if isinstance(group, np.ndarray) else group.T.toarray()
    return np.ascontiguousarray(terms.T)
