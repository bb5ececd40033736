"""List the candidate terms of a stage, and admit the best by a score test on the residuals."""

import math
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from dist_logreg._utils.jit import jit_kernel
from dist_logreg.tabular.auto.sample import MAX_BIN_COUNT, FactorCells, Factors, Sample
from dist_logreg.tabular.auto.surrogate import MAX_DENSE_TERM_WIDTH
from dist_logreg.tabular.formula.terms import Factor

_MIN_RAMP_COUNT, _TRIAL_RAMP_COUNT, _MAX_RAMP_COUNT = 4, 8, 16
_SHAPE_SHARE = 0.4  # of the budget, for the shapes of single columns
_PAIR_RAMP_COUNT, _MULTICLASS_PAIR_RAMP_COUNT, _PAIR_BIN_COUNT = 5, 3, 6
_MIN_RAMP_PAIRS = 6  # pairs use bins, which are one entry, if the budget holds fewer than these
_FINE_BIN_COUNTS = 100, MAX_BIN_COUNT
_TERMS_PER_ROUND = 20
_MIN_SCORE = 3.0  # a log Bayes factor
# A round tests at most this many pairs, and reads at most this many residuals.
_MAX_PAIR_COUNT, _MAX_PAIR_WORK = 2000, 6e7
_MAX_PAIR_CELLS = 100_000  # times the outputs
# The prior variances that are tried, relative to the sampling variance of the most precise column.
_RELATIVE_VARIANCES = 4.0 ** np.arange(-2, 6)


class Budget(NamedTuple):
    """An amount of the two resources that bound the time and the memory of a model."""

    dense_width: float  # columns in the search's Hessian
    entry_count: float  # values in each row of the final X

    def subtract_cost(self, factors: list[FactorCells]) -> "Budget":
        width = math.prod(cells.width for cells in factors)
        entry_count = math.prod(cells.width for cells in factors if cells.basis is not None)
        dense_width = width if width <= MAX_DENSE_TERM_WIDTH else 0
        return Budget(self.dense_width - dense_width, self.entry_count - entry_count)


@dataclass(repr=False)
class Screener:
    """Its methods return the admitted terms, each with its estimated prior variance."""

    sample: Sample
    derivatives: np.ndarray  # (rows, 2K): the residuals, then the curvatures
    terms: Collection[Factors]  # those of the current model
    budget: Budget  # for all terms that are not plain
    bucket_count: int | None  # the option `hash_buckets`
    fixed_columns: Container[str] = ()  # those that get no term but their plain one
    monotone_columns: Container[str] = ()

    def __post_init__(self) -> None:
        self._get_cells = cache(self.sample.build_cells)
        for term in self.terms:
            if len(term) > 1 or (term and term[0].function):
                self.budget = self.budget.subtract_cost(list(map(self._get_cells, term)))

    def select_shapes(self) -> dict[Factors, float]:
        """Test the ramps of each number, and the parts of each date."""
        numbers = self.sample.numbers
        names = [name for name in numbers if numbers[name].distinct_count > 2]
        names = [name for name in names if name not in self.fixed_columns]
        budget = Budget(*(_SHAPE_SHARE * amount for amount in self.budget))
        # The columns that pass a first test divide the budget.
        trials = [(Factor(name, "ramps", _TRIAL_RAMP_COUNT),) for name in names]
        names = [term[0].column for term in trials if self._score_term(term)[0] > _MIN_SCORE]
        count = np.clip(min(budget) // max(len(names), 1), _MIN_RAMP_COUNT, _MAX_RAMP_COUNT)
        factors = [*(Factor(name, "ramps", int(count)) for name in names), *self.sample.categories]
        candidates = [(factor,) for factor in filter(self._is_usable, factors)]
        return self._admit_candidates(candidates, budget, len(candidates))

    def select_pairs(self, importances: dict[str, float]) -> dict[Factors, float]:
        """Test the pairs of the most important columns, and the fine bins of each."""
        sample, output_count = self.sample, self.sample.loss.output_count
        function, count = (
            "ramps",
            _PAIR_RAMP_COUNT if output_count == 1 else _MULTICLASS_PAIR_RAMP_COUNT,
        )
        if self.budget.entry_count < _MIN_RAMP_PAIRS * count**2:
            function, count = "bin", _PAIR_BIN_COUNT
        numbers = sample.numbers
        factors = [
            Factor(name, function, count) for name in numbers if numbers[name].distinct_count > 1
        ]
        factors += [
            factor
            for factor, cells in sample.categories.items()
            if 1 < cells.cell_count <= MAX_BIN_COUNT
        ]
        factors = list(filter(self._is_usable, factors))
        pair_count = min(_MAX_PAIR_COUNT, _MAX_PAIR_WORK / sample.row_count / output_count)
        ranked = sorted(factors, key=lambda factor: -importances[factor.column])
        retained = set(ranked[: max(2, math.isqrt(int(2 * pair_count)))])
        factors = [factor for factor in factors if factor in retained]
        candidates: list[Factors] = [
            (Factor(factor.column, "bin", bin_count),)
            for factor in factors
            if factor.function == function
            and numbers[factor.column].distinct_count > _MAX_RAMP_COUNT
            for bin_count in _FINE_BIN_COUNTS
        ]
        candidates = [term for term in candidates if self._is_usable(term[0])]
        candidates += filter(self._is_allowed, map(self._adapt_pair, combinations(factors, 2)))
        return self._admit_candidates(candidates, self.budget, _TERMS_PER_ROUND)

    def _score_term(self, term: Factors) -> tuple[float, float]:
        return score_candidate(list(map(self._get_cells, term)), self.derivatives)

    def _is_usable(self, factor: Factor) -> bool:
        """A monotone column's date parts have no direction, and its bins would be dense."""
        if factor.column in self.monotone_columns:
            return factor.function == "ramps"
        return factor.column not in self.fixed_columns

    def _adapt_pair(self, pair: Factors) -> Factors:
        """Replace the ramps beside a monotone column with bins, which are never negative."""
        if not any(factor.column in self.monotone_columns for factor in pair):
            return pair
        return tuple(
            Factor(factor.column, "bin", _PAIR_BIN_COUNT)
            if factor.function == "ramps" and factor.column not in self.monotone_columns
            else factor
            for factor in pair
        )

    def _is_allowed(self, pair: Factors) -> bool:
        if all(factor.column in self.monotone_columns for factor in pair):
            return False
        # A date nearly determines its month, so the score would count the same evidence repeatedly.
        if pair[0].column == pair[1].column and pair[0].parameter and pair[1].function == "month":
            return False
        first, second = map(self._get_cells, pair)
        cell_count = first.cell_count * second.cell_count
        # The search does not model the hashing of combinations.
        is_hashed = first.basis is second.basis is None and cell_count > (
            self.bucket_count or np.inf
        )
        return not is_hashed and cell_count * self.sample.loss.output_count <= _MAX_PAIR_CELLS

    def _admit_candidates(
        self, candidates: Iterable[Factors], budget: Budget, max_count: int
    ) -> dict[Factors, float]:
        signatures = set(map(_get_signature, self.terms))
        scores = {
            term: self._score_term(term)
            for term in candidates
            if _get_signature(term) not in signatures
        }
        admitted: dict[Factors, float] = {}
        for term in sorted(scores, key=lambda term: -scores[term][0]):
            score, variance = scores[term]
            if score <= _MIN_SCORE or len(admitted) == max_count:
                break
            remainder = budget.subtract_cost(list(map(self._get_cells, term)))
            if min(remainder) >= 0 and _get_signature(term) not in signatures:
                admitted[term], budget = variance, remainder
                signatures.add(_get_signature(term))
        return admitted


def _get_signature(term: Factors) -> tuple[tuple[str, str | None], ...]:
    """Return a key that is equal for terms that differ only in resolution."""
    return tuple((factor.column, factor.function) for factor in term)


def score_candidate(factors: list[FactorCells], derivatives: np.ndarray) -> tuple[float, float]:
    """Return the largest log Bayes factor of the product of `factors`, and its prior variance.

    The likelihood is taken to be quadratic with a diagonal Hessian, and the other terms are fixed.
    """
    shape = [cells.cell_count for cells in factors]
    codes = factors[0].codes
    for cells in factors[1:]:
        codes = codes * cells.cell_count + cells.codes
    sums = _sum_by_cell(codes, derivatives, math.prod(shape)).reshape(*shape, 2, -1)
    gradient, curvature = sums[..., 0, :], sums[..., 1, :]
    for axis, cells in enumerate(factors):
        if cells.basis is not None:
            gradient = (gradient.swapaxes(axis, -1) @ cells.basis).swapaxes(axis, -1)
            curvature = (curvature.swapaxes(axis, -1) @ cells.basis**2).swapaxes(axis, -1)
    is_used = curvature > 0
    gradient, curvature = gradient[is_used], curvature[is_used]
    variances = _RELATIVE_VARIANCES / curvature.max(initial=1)
    ratios = variances[:, None] * curvature
    scores = (variances[:, None] * gradient**2 / (1 + ratios) - np.log1p(ratios)).sum(axis=1) / 2
    return float(scores.max()), float(variances[scores.argmax()])


@jit_kernel
def _sum_by_cell(codes: np.ndarray, values: np.ndarray, cell_count: int) -> np.ndarray:
    sums = np.zeros((cell_count, values.shape[1]))
    for row in range(len(codes)):
        for column in range(values.shape[1]):
            sums[np.uint32(codes[row]), column] += values[row, column]
    return sums
