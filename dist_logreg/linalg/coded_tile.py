"""The products with a range of rows of a `CodedMatrix`."""

import math
from collections.abc import Sequence

import numpy as np

from dist_logreg._utils.jit import as_read_only
from dist_logreg.linalg import coded_kernels
from dist_logreg.linalg.block import Tile
from dist_logreg.linalg.coded_matrix import MAX_MASKED_COUNT, CodedMatrix, Lines
from dist_logreg.linalg.dense import DenseTile, flatten_matrix


class CodedTile:
    """An `IndicatorTile` that is the sum of several parts, each of which spans all columns."""

    def __init__(self, matrix: CodedMatrix, row_slice: slice, sparse_tiles: Sequence[Tile]) -> None:
        self.column_count = matrix.shape[1]
        self._value_parts: list[Tile | _DenseLinesTile] = [
            *(_DenseLinesTile(lines, row_slice) for lines in matrix.lines if lines.is_dense),
            *sparse_tiles,
        ]
        self._code_parts = [
            _CodeLinesTile(lines, row_slice) for lines in matrix.lines if not lines.is_dense
        ]
        self._parts: list[Tile | _DenseLinesTile | _CodeLinesTile] = [
            *self._value_parts,
            *self._code_parts,
        ]

    def add_matvec(self, coef: np.ndarray, logits: np.ndarray) -> None:
        for part in self._parts:
            part.add_matvec(coef, logits)

    def add_rmatvec(self, residuals: np.ndarray, out: np.ndarray) -> None:
        for part in self._parts:
            part.add_rmatvec(residuals, out)

    def add_moments(self, weights: np.ndarray, shift: np.ndarray, out: np.ndarray) -> None:
        self.add_split_moments(weights, shift, out, sums := np.zeros(out[:, 0].shape))
        out += sums[:, None]

    def add_split_moments(
        self, weights: np.ndarray, shift: np.ndarray, out: np.ndarray, indicator_sums: np.ndarray
    ) -> None:
        for part in self._value_parts:
            part.add_moments(weights, shift, out)
        for code_part in self._code_parts:
            code_part.add_split_moments(weights, out, indicator_sums)

    def add_magnitudes(self, shift: np.ndarray, log_sums: np.ndarray, counts: np.ndarray) -> None:
        for part in self._value_parts:
            part.add_magnitudes(shift, log_sums, counts)
        for code_part in self._code_parts:
            code_part.add_magnitudes(log_sums, counts)

    def mark_nonempty_columns(self, mask: np.ndarray) -> None:
        for part in self._value_parts:
            part.mark_nonempty_columns(mask)
        for code_part in self._code_parts:
            code_part.add_to_columns(1.0, mask)


class _DenseLinesTile:
    """Maps the columns of a `DenseTile` to those of its lines."""

    def __init__(self, lines: Lines, row_slice: slice) -> None:
        self._tile = DenseTile(lines.array[:, row_slice].T)
        self._columns = lines.starts.astype(np.intp)

    def add_matvec(self, coef: np.ndarray, logits: np.ndarray) -> None:
        self._tile.add_matvec(coef[self._columns], logits)

    def add_rmatvec(self, residuals: np.ndarray, out: np.ndarray) -> None:
        self._tile.add_rmatvec(residuals, sums := out[self._columns])
        out[self._columns] = sums

    def add_moments(self, weights: np.ndarray, shift: np.ndarray, out: np.ndarray) -> None:
        self._tile.add_moments(weights, shift[self._columns], sums := out[self._columns])
        out[self._columns] = sums

    def add_magnitudes(self, shift: np.ndarray, log_sums: np.ndarray, counts: np.ndarray) -> None:
        sums = log_sums[self._columns], counts[self._columns]
        self._tile.add_magnitudes(shift[self._columns], *sums)
        log_sums[self._columns], counts[self._columns] = sums

    def mark_nonempty_columns(self, mask: np.ndarray) -> None:
        mask[self._columns] = True


class _CodeLinesTile:
    """The products with lines of codes of one dtype."""

    def __init__(self, lines: Lines, row_slice: slice) -> None:
        array = lines.array[:, row_slice]
        stride, self._row_count = array.strides[0] // array.itemsize, array.shape[1]
        columns = as_read_only(lines.starts), as_read_only(lines.counts)
        self._arguments = flatten_matrix(array), stride, *columns, bool(lines.has_gaps.any())
        self._value = lines.value.item()
        self._is_masked = lines.counts.max() <= MAX_MASKED_COUNT

    def add_matvec(self, coef: np.ndarray, logits: np.ndarray) -> None:
        if self._value == 1:
            self._add_indicator_matvec(coef, logits)
        else:
            self._add_indicator_matvec(coef, sums := np.zeros(logits.shape))
            logits += self._value * sums

    def add_rmatvec(self, residuals: np.ndarray, out: np.ndarray) -> None:
        self._add_indicator_rmatvec(residuals if self._value == 1 else self._value * residuals, out)

    def add_split_moments(
        self, weights: np.ndarray, out: np.ndarray, indicator_sums: np.ndarray
    ) -> None:
        if self._value == 1:
            self._add_indicator_rmatvec(weights, indicator_sums)
        else:
            terms = np.hstack([self._value * weights, self._value**2 * weights])
            self._add_indicator_rmatvec(terms, out.reshape(len(out), -1))

    def add_magnitudes(self, log_sums: np.ndarray, counts: np.ndarray) -> None:
        self.add_to_columns(1.0, counts)
        if log_value := math.log2(abs(self._value)):
            self.add_to_columns(log_value, log_sums)

    def add_to_columns(self, increment: float, out: np.ndarray) -> None:
        coded_kernels.add_to_columns(*self._arguments, self._row_count, increment, out)

    def _add_indicator_matvec(self, coef: np.ndarray, logits: np.ndarray) -> None:
        coef = as_read_only(np.ascontiguousarray(coef))
        if coef.shape[1] > 1:
            coded_kernels.add_matvec(*self._arguments, coef, logits)
        elif self._is_masked:
            coded_kernels.add_masked_matvec(*self._arguments, coef.ravel(), logits.ravel())
        else:
            coded_kernels.add_single_matvec(*self._arguments, coef.ravel(), logits.ravel())

    def _add_indicator_rmatvec(self, residuals: np.ndarray, out: np.ndarray) -> None:
        residuals = as_read_only(np.ascontiguousarray(residuals))
        if out.shape[1] > 1:
            coded_kernels.add_rmatvec(*self._arguments, residuals, out)
        elif self._is_masked:
            coded_kernels.add_masked_rmatvec(*self._arguments, residuals.ravel(), out.ravel())
        else:
            coded_kernels.add_single_rmatvec(*self._arguments, residuals.ravel(), out.ravel())
