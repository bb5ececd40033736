"""The sample of training rows on which the search runs, and its discretized factors."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from dist_logreg.io.labels import Targets
from dist_logreg.optimize.losses import Loss
from dist_logreg.tabular.encoding.ramp_basis import (
    QUANTILE_INTERVAL_COUNT,
    evaluate_ramps,
    fit_ramps,
)
from dist_logreg.tabular.formula.terms import Factor

type Factors = tuple[Factor, ...]  # a term without its multiplier; () is the intercept

MAX_BIN_COUNT = 1000
_CELLS_PER_RAMP = 4


class FactorCells(NamedTuple):
    """A discretized factor: row i has the values `basis[codes[i]]`."""

    codes: np.ndarray
    cell_count: int
    basis: np.ndarray | None = None  # (cells, columns); None for an indicator of each cell

    @property
    def width(self) -> int:
        return self.cell_count if self.basis is None else self.basis.shape[1]


@dataclass(frozen=True, repr=False)
class NumberSample:
    """A column of numbers or dates, divided by the scale of its plain term."""

    values: np.ndarray  # with the mean in place of a missing value
    is_missing: np.ndarray
    quantiles: np.ndarray  # the bounds of `MAX_BIN_COUNT` intervals
    ranks: np.ndarray  # the number of `quantiles` below each value

    @classmethod
    def from_values(cls, values: np.ndarray) -> Self:
        is_missing = np.isnan(values)
        present = np.zeros(1) if is_missing.all() else np.sort(values[~is_missing])
        quantiles = present[np.arange(MAX_BIN_COUNT + 1) * (len(present) - 1) // MAX_BIN_COUNT]
        values = np.where(is_missing, present.mean().clip(present[0], present[-1]), values)
        return cls(values, is_missing, quantiles, quantiles.searchsorted(values).astype(np.int16))

    @property
    def distinct_count(self) -> int:
        return 1 + int(np.count_nonzero(np.diff(self.quantiles)))

    def fit_ramps(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        return fit_ramps(self.quantiles[:: MAX_BIN_COUNT // QUANTILE_INTERVAL_COUNT], count)

    def locate_values(self, edges: np.ndarray) -> np.ndarray:
        """Return `edges.searchsorted(values)`, where `edges` is a subset of `quantiles`."""
        return edges.searchsorted(self.quantiles).astype(np.int32)[self.ranks]

    def build_bin_cells(self, count: int) -> FactorCells:
        edges = self.quantiles[np.arange(1, count) * MAX_BIN_COUNT // count]
        # As in `bin`, a frequent maximum has a bin of its own.
        edges = np.minimum(edges, np.unique(self.quantiles)[-2])
        codes = np.where(self.is_missing, count, self.locate_values(edges))
        return FactorCells(*compact_codes(codes))

    def build_ramp_cells(self, count: int) -> FactorCells:
        knots, centers = self.fit_ramps(count)
        edges = np.union1d(knots, self.fit_ramps(_CELLS_PER_RAMP * count)[0])
        codes, cell_count = compact_codes(self.locate_values(edges))
        counts = np.bincount(codes)
        ramps = evaluate_ramps(np.bincount(codes, self.values) / counts, knots, centers)
        # A rotation leaves the L2 penalty unchanged, and this one makes the Gram matrix diagonal.
        rotation = np.linalg.eigh(ramps * counts @ ramps.T).eigenvectors
        return FactorCells(codes, cell_count, ramps.T @ rotation)


@dataclass(frozen=True, repr=False)
class Sample:
    numbers: dict[str, NumberSample]
    categories: dict[Factor, FactorCells]  # categorical columns, and the parts of dates
    texts: dict[str, sparse.csr_array]
    targets: Targets
    loss: Loss
    # For each fold, the mask of the rows that it fits and the mask of those that it holds out.
    folds: list[tuple[np.ndarray, np.ndarray]]

    def __sizeof__(self) -> int:
        """Dask decides by this size when to spill."""
        row_size = 12 * (1 + len(self.numbers)) + 4 * len(self.categories)
        return self.row_count * row_size + sum(12 * text.nnz for text in self.texts.values())

    @property
    def row_count(self) -> int:
        return len(self.targets.labels)

    def build_cells(self, factor: Factor) -> FactorCells:
        """`factor` is one of `categories`, or the bins or ramps of a number that varies."""
        if factor in self.categories:
            return self.categories[factor]
        number = self.numbers[factor.column]
        build = number.build_bin_cells if factor.function == "bin" else number.build_ramp_cells
        return build(factor.parameter or 1)


def compact_codes(codes: np.ndarray) -> tuple[np.ndarray, int]:
    """Renumber the non-negative `codes` that occur as 0, 1, ..., and return their count too."""
    if codes.max() > 16 * len(codes):
        distinct, indices = np.unique(codes, return_inverse=True)
        return indices.astype(np.int32), len(distinct)
    ranks = np.cumsum(np.bincount(codes) > 0, dtype=np.int32)
    return ranks[codes] - 1, int(ranks[-1])
