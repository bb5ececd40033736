"""Coded storage: a `CodedMatrix`, as which a table with categorical columns is encoded.

As for CSR, the `shift` arguments are zero and are ignored. Operations that are not repeated in
every iteration, such as checksums, convert the rows that they need to CSR.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, batched
from typing import Any, Self

import numpy as np
import scipy.sparse

from dist_logreg.linalg.block import Block
from dist_logreg.linalg.coded_gram import add_coded_gram
from dist_logreg.linalg.coded_matrix import (
    CodedMatrix,
    CodedTerms,
    Lines,
    TermGroup,
    assemble_sparse_parts,
)
from dist_logreg.linalg.coded_tile import CodedTile
from dist_logreg.linalg.sparse import CSR, CsrBlock

CODED = replace(CSR, name="coded", index_bytes=0, entry_cost=3.0, supports_scaling=False)

TILE_SIZE = 1 << 19  # entries in a panel, which is the unit of work for threads and for disk
_MIN_PANEL_HEIGHT = 1024
# The time of a product on one entry and on one row of CSR, relative to that on one code.
_CSR_ENTRY_COST, _CSR_ROW_COST = 2, 6
_GRAM_BATCH_FACTOR = 4  # a batch has more Python overhead than in other storage types
_DENSITY_SAMPLE_SIZE = 256  # rows


class CodedBlock(Block):
    storage = CODED
    has_unbounded_tiles = True
    has_indicator_tiles = True
    prefers_tall_panels = True  # a category's part of θ is then reused while it is in cache
    matrix: CodedMatrix

    @staticmethod
    def accepts_chunk(chunk: Any) -> bool:
        return isinstance(chunk, CodedMatrix)

    @classmethod
    def from_chunk(cls, chunk: Any) -> Self:
        if isinstance(chunk, CodedMatrix):
            return cls(chunk)
        return cls(CodedMatrix(chunk.shape, [], CsrBlock.from_chunk(chunk).matrix))

    @classmethod
    def from_arrays(cls, arrays: Sequence[np.ndarray], shape: tuple[int, int]) -> Self:
        has_remainder, *others = arrays
        remainder = CsrBlock.from_arrays(others[-3:], shape).matrix if has_remainder[0] else None
        lines = [
            Lines(array.reshape(len(starts), shape[0]), starts, *fields)
            for array, starts, *fields in batched(
                others[:-3] if has_remainder[0] else others, len(Lines._fields)
            )
        ]
        return cls(CodedMatrix(shape, lines, remainder))

    def get_arrays(self) -> Sequence[np.ndarray]:
        arrays = [array for lines in self.matrix.lines for array in lines]
        sparse_arrays = self._remainder.get_arrays() if self._remainder else []
        return [np.array([bool(sparse_arrays)]), *arrays, *sparse_arrays]

    @cached_property
    def _remainder(self) -> CsrBlock | None:
        return None if self.matrix.remainder is None else CsrBlock(self.matrix.remainder)

    @property
    def itemsize(self) -> float:
        return self.nbytes / max(self.nnz, 1)

    def _to_csr_block(self) -> CsrBlock:
        return CsrBlock(self.matrix.to_csr())

    def to_dense(self) -> np.ndarray:
        return self._to_csr_block().to_dense()

    def to_csc(self) -> Any:
        return self._to_csr_block().to_csc()

    @classmethod
    def concatenate_matrices(cls, matrices: Sequence[Any], axis: int) -> Self:
        return cls(_concatenate_columns(matrices) if axis else _concatenate_rows(matrices))

    def get_submatrix(self, row_range: range, column_range: range) -> Self:
        row_slice, remainder = slice(row_range.start, row_range.stop), self._remainder
        matrix = CodedMatrix(
            (len(row_range), self.shape[1]),
            [lines._replace(array=lines.array[:, row_slice]) for lines in self.matrix.lines],
            remainder.get_submatrix(row_range, range(self.shape[1])).matrix if remainder else None,
        )
        if len(column_range) == self.shape[1]:
            return type(self)(matrix)
        return type(self)(matrix).take_columns(np.arange(column_range.start, column_range.stop))

    def take_rows(self, row_indices: np.ndarray) -> Self:
        matrix = CodedMatrix(
            (len(row_indices), self.shape[1]),
            [
                lines._replace(array=_take_rows(lines.array, row_indices))
                for lines in self.matrix.lines
            ],
            self._remainder.take_rows(row_indices).matrix if self._remainder else None,
        )
        return type(self)(matrix)

    def take_columns(self, column_indices: np.ndarray) -> Self:
        """The copy is in CSR if the columns are reordered, or if few rows have entries in them."""
        if (np.diff(column_indices) < 0).any():
            return self.from_chunk(self._to_csr_block().take_columns(column_indices).matrix)
        matrix = CodedMatrix.from_groups(self.shape[0], self._select_groups(column_indices))
        if self._remainder:
            matrix = replace(matrix, remainder=self._remainder.take_columns(column_indices).matrix)
        block = type(self)(matrix)
        return self.from_chunk(matrix.to_csr().copy()) if block._is_csr_faster() else block

    def densify_columns(self, column_indices: np.ndarray) -> np.ndarray:
        columns = np.zeros((len(column_indices), self.shape[0]))
        for line, start, count, value in self.matrix.iterate_lines():
            first, last = column_indices.searchsorted([start, start + count]).tolist()
            codes = (column_indices[first:last, None] - start).astype(line.dtype)
            columns[first:last] = line if line.dtype.kind == "f" else (line == codes) * value
        if self._remainder:
            columns += self._remainder.densify_columns(column_indices).T
        return columns.T

    def _select_groups(self, column_indices: np.ndarray) -> list[TermGroup]:
        """Return the sorted `column_indices` of the lines, with zeros for all other columns."""
        groups, stop = list[TermGroup](), 0

        def build_zeros(count: int) -> list[TermGroup]:
            return [scipy.sparse.csr_array((self.shape[0], count))] if count else []

        for line, start, count, value in sorted(
            self.matrix.iterate_lines(), key=lambda item: item[1]
        ):
            first, last = column_indices.searchsorted([start, start + count]).tolist()
            if first == last:
                continue
            groups += build_zeros(first - stop)
            stop = last
            if line.dtype.kind == "f":
                groups.append(line)
                continue
            code_terms = np.full(count + 1, -1, np.int32 if count < 2**31 else np.int64)
            code_terms[column_indices[first:last] - start] = np.arange(last - first)
            groups.append(CodedTerms(last - first, line, code_terms, value))
        return groups + build_zeros(len(column_indices) - stop)

    def _is_csr_faster(self) -> bool:
        """Compare the cost of a product, as estimated from evenly spaced rows."""
        step = 1 + self.shape[0] // _DENSITY_SAMPLE_SIZE
        samples = [(lines.array[:, ::step], lines) for lines in self.matrix.lines]
        code_count = sum(array.size for array, _ in samples)
        entry_count = sum(
            array.size if lines.is_dense else np.count_nonzero(array < lines.counts[:, None])
            for array, lines in samples
        )
        return _CSR_ENTRY_COST * entry_count + _CSR_ROW_COST * self.shape[0] / step < code_count

    def mask_columns(self, mask: np.ndarray) -> None:
        for line, start, count, _ in self.matrix.iterate_lines():
            if line.dtype.kind == "f":
                line *= mask[start]
            else:
                line[~np.append(mask[start : start + count], True)[line]] = count
        gapped = [lines._replace(has_gaps=lines.counts > 0) for lines in self.matrix.lines]
        self.matrix = replace(self.matrix, lines=gapped)
        if self._remainder:
            self._remainder.mask_columns(mask)

    def get_panel_boundaries(self, panel_width: int) -> list[int]:
        height = max(TILE_SIZE * self.shape[0] // max(self.nnz, self.shape[0]), _MIN_PANEL_HEIGHT)
        panel_count = -(-self.shape[0] // height)
        return [self.shape[0] * index // panel_count for index in range(panel_count + 1)]

    def get_tiles(self, row_slice: slice) -> list[CodedTile]:
        sparse_tiles = self._remainder.get_tiles(row_slice) if self._remainder else []
        return [CodedTile(self.matrix, row_slice, sparse_tiles)]

    def add_gram(self, weights: np.ndarray, shift: np.ndarray, gram: np.ndarray) -> None:
        add_coded_gram(self.matrix, None, weights, gram)

    def add_selection_gram(
        self,
        row_indices: np.ndarray,
        column_indices: np.ndarray | None,
        weights: np.ndarray,
        shift: np.ndarray,
        gram: np.ndarray,
        batch_size: int,
    ) -> None:
        batch_size *= _GRAM_BATCH_FACTOR
        for start in range(0, len(row_indices), batch_size):
            batch = self.take_rows(row_indices[start : start + batch_size]).matrix
            add_coded_gram(batch, column_indices, weights[start : start + batch_size], gram)

    def __matmul__(self, coef: np.ndarray) -> np.ndarray:
        columns = np.ascontiguousarray(coef.reshape(len(coef), -1), float)
        product = np.zeros((self.shape[0], columns.shape[1]))
        if len(product):
            self.get_tiles(slice(0, len(product)))[0].add_matvec(columns, product)
        return product.reshape(len(product), *coef.shape[1:])

    def __abs__(self) -> Self:
        lines = [
            lines._replace(array=abs(lines.array), value=abs(lines.value))
            for lines in self.matrix.lines
        ]
        remainder = abs(self._remainder).matrix if self._remainder else None
        return type(self)(CodedMatrix(self.shape, lines, remainder))

    def hash_entries(self, first_row: int, first_column: int) -> int:
        return self._to_csr_block().hash_entries(first_row, first_column)

    def sample_coordinates(self, sample_count: int) -> np.ndarray:
        """A code for no entry is read like any other, and counts for its last column."""
        rng, samples = np.random.default_rng(0), [np.empty((2, 0), np.intp)]
        fraction = min(sample_count / max(self.nnz, 1), 1)
        for lines in self.matrix.lines:
            count = int(fraction * lines.array.size)
            strata = (np.arange(count) + rng.random(count)) * (lines.array.size / max(count, 1))
            entries = np.minimum(strata, lines.array.size - 1).astype(np.intp)
            indices, rows = np.divmod(entries, max(self.shape[0], 1))
            codes = 0 if lines.is_dense else lines.array[indices, rows]
            columns = lines.starts[indices] + np.minimum(codes, lines.counts[indices] - 1)
            samples.append(np.stack([rows, columns.astype(np.intp)]))
        if self._remainder:
            samples.append(self._remainder.sample_coordinates(int(fraction * self._remainder.nnz)))
        return np.hstack(samples)


def _take_rows(array: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
    # `take` is faster, but it first copies the whole of an array that is not C-contiguous.
    if array.flags.c_contiguous:
        return array.take(row_indices, axis=1)
    return np.ascontiguousarray(array[:, row_indices])


def _concatenate_columns(matrices: Sequence[CodedMatrix]) -> CodedMatrix:
    *starts, column_count = accumulate((matrix.shape[1] for matrix in matrices), initial=0)
    pairs, shape = list(zip(matrices, starts, strict=True)), (matrices[0].shape[0], column_count)
    return CodedMatrix(
        shape,
        [
            lines._replace(array=lines.array.copy(), starts=lines.starts + start)
            for matrix, start in pairs
            for lines in matrix.lines
        ],
        assemble_sparse_parts(
            [(matrix.remainder, start) for matrix, start in pairs if matrix.remainder is not None],
            shape,
        ),
    )


def _concatenate_rows(matrices: Sequence[CodedMatrix]) -> CodedMatrix:
    def describe_structure(matrix: CodedMatrix) -> tuple[Any, ...]:
        return matrix.remainder is None, *(
            (array.dtype, starts.tobytes(), counts.tobytes(), value.item())
            for array, starts, counts, _, value in matrix.lines
        )

    shape = sum(matrix.shape[0] for matrix in matrices), matrices[0].shape[1]
    if len(set(map(describe_structure, matrices))) > 1:
        return CodedMatrix(shape, [], scipy.sparse.vstack([m.to_csr() for m in matrices], "csr"))
    lines = [
        parts[0]._replace(
            array=np.hstack([part.array for part in parts]),
            has_gaps=np.any([part.has_gaps for part in parts], axis=0),
        )
        for parts in zip(*(matrix.lines for matrix in matrices), strict=True)
    ]
    if matrices[0].remainder is None:
        return CodedMatrix(shape, lines)
    return CodedMatrix(shape, lines, scipy.sparse.vstack([m.remainder for m in matrices], "csr"))
