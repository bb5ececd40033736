"""A term's columns on the sample, factored as `cells @ basis`.

`cells` has one or two entries in each row however wide the term is, so a product with X costs
about one operation for each row and term.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from dist_logreg.tabular.auto.sample import (
    FactorCells,
    Factors,
    NumberSample,
    Sample,
    compact_codes,
)
from dist_logreg.tabular.encoding.ramp_basis import evaluate_ramps


@dataclass(frozen=True, repr=False)
class TermMatrix:
    cells: sparse.csr_array  # (rows, cells)
    basis: sparse.csr_array  # (cells, width)

    @property
    def width(self) -> int:
        return self.basis.shape[1]


def build_term_matrix(sample: Sample, factors: Factors, has_intercept: bool) -> TermMatrix:
    if len(factors) != 1 or factors[0] in sample.categories or factors[0].function == "bin":
        return _build_product(list(map(sample.build_cells, factors)), sample.row_count)
    [factor] = factors
    if factor.parameter:
        return _build_ramps(sample.numbers[factor.column], factor.parameter)
    if factor.column in sample.texts:
        cells = sample.texts[factor.column]
    else:
        number = sample.numbers[factor.column]
        columns = [number.values - number.values.mean() * has_intercept, number.is_missing]
        values = np.column_stack(columns[: 1 + int(number.is_missing.any())])
        cells = _build_csr(values, np.zeros(len(values), np.int32), values.shape[1])
    return TermMatrix(cells, sparse.eye_array(cells.shape[1], format="csr"))


def _build_ramps(number: NumberSample, count: int) -> TermMatrix:
    """Interpolate between the knots, which is exact. Correlated columns need that precision."""
    knots, centers = number.fit_ramps(count)
    lower = number.locate_values(knots[1:-1])
    fractions = ((number.values - knots[lower]) / np.diff(knots)[lower]).clip(0, 1)
    cells = _build_csr(np.column_stack([1 - fractions, fractions]), lower, len(knots))
    return TermMatrix(cells, sparse.csr_array(evaluate_ramps(knots, knots, centers).T))


def _build_product(factors: list[FactorCells], row_count: int) -> TermMatrix:
    """The categorical factors select a group of columns, and the others give its values."""
    codes, cell_count = np.zeros(row_count, np.int32), 1
    for cells in factors:
        codes, cell_count = compact_codes(codes * np.int64(cells.cell_count) + cells.codes)
    representatives = np.empty(cell_count, np.intp)  # one row of each cell
    representatives[codes] = np.arange(row_count)
    groups, group_count = np.zeros(cell_count, np.int32), 1
    values = np.ones((cell_count, 1))
    for cells in factors:
        factor_codes = cells.codes[representatives]
        if cells.basis is None:
            groups, group_count = compact_codes(groups * np.int64(cells.cell_count) + factor_codes)
        else:
            values = (values[:, :, None] * cells.basis[factor_codes, None]).reshape(cell_count, -1)
    size = values.shape[1]
    return TermMatrix(
        _build_csr(np.ones((row_count, 1)), codes, cell_count),
        _build_csr(values, groups * size, group_count * size),
    )


def _build_csr(values: np.ndarray, starts: np.ndarray, column_count: int) -> sparse.csr_array:
    """Return the matrix whose row i has `values[i]` in consecutive columns from `starts[i]`."""
    row_count, size = values.shape
    indices = starts[:, None] + np.arange(size, dtype=np.int32)
    pointers = np.arange(0, values.size + 1, size, dtype=np.int32)
    return sparse.csr_array((values.ravel(), indices.ravel(), pointers), (row_count, column_count))
