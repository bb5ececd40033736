"""The tasks of the search. Each advances the model of one fold, or of all rows, by one stage.

An L2 penalty is a Gaussian prior whose variance is C · multiplier². MacKay's empirical Bayes update
sets a term's variance to its sum of squared coefficients over its effective degrees of freedom.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple

import numpy as np

from dist_logreg._utils.thread_pool import split_evenly
from dist_logreg.optimize.losses import compute_residuals
from dist_logreg.tabular.auto.sample import Factors, Sample
from dist_logreg.tabular.auto.screening import Budget, Screener
from dist_logreg.tabular.auto.surrogate import InverseHessian, Surrogate
from dist_logreg.tabular.auto.term_matrix import build_term_matrix
from dist_logreg.tabular.formula.terms import Factor

_INTERCEPT_VARIANCE = 1e6
_MIN_VARIANCE, _MAX_VARIANCE = 1e-4, 1e4
_MIN_PENALTY_FACTOR = 1e-4
_UPDATE_COUNT = 3  # of the variances, in each stage
_MIN_DEGREES_OF_FREEDOM = 1.0  # a term that is not plain is removed if it has fewer
_BLOCK_COUNT = 20  # of a fold's held-out rows, for the standard error of a difference in loss
_MAX_SCALE_OF_HESSIAN = 2  # beyond this factor on the variances, the curvature has changed
_MAX_RISE_COUNT = 2  # a path ends after this many losses above its minimum


class Stage(Enum):
    LINEAR = "the linear model"
    PENALTIES = "a penalty for each category"
    SHAPES = "shapes and date parts"
    PAIRS = "pairs and fine bins"


@dataclass(frozen=True)
class SearchSettings:
    columns: list[str]  # the plain terms, which every model has
    tied_columns: frozenset[str]  # those whose multiplier stays 1
    has_intercept: bool
    budget: Budget
    bucket_count: int | None
    fixed_columns: dict[
        str, float
    ]  # those that keep only their plain term, with its penalty factor
    monotone_columns: frozenset[str]
    max_variance: float = _MAX_VARIANCE


class StageResult(NamedTuple):
    """The part of a `SearchState` that reaches the client."""

    variances: dict[Factors, float]
    losses: np.ndarray  # of the held-out rows, of shape (scales, blocks); no blocks without a fold


@dataclass(frozen=True, repr=False)
class SearchState:
    """A fitted model. It stays on its worker."""

    variances: dict[Factors, float]
    coefficients: dict[Factors, np.ndarray] = field(default_factory=dict)
    logits: np.ndarray | None = None
    losses: np.ndarray | None = None

    @property
    def result(self) -> StageResult:
        assert self.losses is not None
        return StageResult(self.variances, self.losses)


def create_state(settings: SearchSettings, variance: float) -> SearchState:
    """Return the linear model, before any fit."""
    intercept: dict[Factors, float] = {(): _INTERCEPT_VARIANCE} if settings.has_intercept else {}
    factors = {name: settings.fixed_columns.get(name, 1) for name in settings.columns}
    return SearchState(
        intercept
        | {(Factor(name),): variance / max(factors[name], _MIN_PENALTY_FACTOR) for name in factors}
    )


def run_stage(
    sample: Sample,
    state: SearchState,
    settings: SearchSettings,
    fold: int | None,
    stage: Stage,
    scales: Sequence[float],
) -> tuple[SearchState, StageResult]:
    """Add the terms of `stage`, and score the model with its variances times each of `scales`."""
    weights = sample.targets.weights * (1 if fold is None else sample.folds[fold][0])
    fit = _StageFit(sample, settings, weights)
    if stage in (Stage.SHAPES, Stage.PAIRS):
        if not (admitted := fit.screen_candidates(state, stage)):
            return state, state.result
        admitted = {term: min(value, settings.max_variance) for term, value in admitted.items()}
        state = replace(state, variances=state.variances | admitted)
    fit.load_state(state)
    if state.logits is None:
        fit.fit_coefficients(fit.variances)
        fit.update_hessian()
    if stage is not Stage.LINEAR:
        fit.estimate_variances()
    state = fit.get_state()
    losses = np.empty((len(scales), 0)) if fold is None else fit.score_path(fold, scales)
    state = replace(state, losses=losses)
    return state, state.result


class _StageFit:
    """One set of terms with its current θ. Rows of zero weight are not fitted."""

    def __init__(self, sample: Sample, settings: SearchSettings, weights: np.ndarray) -> None:
        self.sample, self.settings = sample, settings
        self.targets = replace(sample.targets, weights=weights)

    def screen_candidates(self, state: SearchState, stage: Stage) -> dict[Factors, float]:
        assert state.logits is not None
        settings, loss = self.settings, self.sample.loss
        curvature = loss.get_hessian_diagonal(loss.compute_curvature(state.logits, self.targets))
        derivatives = np.hstack([compute_residuals(state.logits, self.targets, loss), curvature])
        screener = Screener(
            self.sample,
            derivatives,
            state.variances,
            settings.budget,
            settings.bucket_count,
            settings.fixed_columns,
            settings.monotone_columns,
        )
        if stage is Stage.SHAPES:
            return screener.select_shapes()
        importances = defaultdict[str, float](float)
        for term, coefficients in state.coefficients.items():
            for factor in term:
                importances[factor.column] += float(np.square(coefficients).mean())
        return screener.select_pairs(importances)

    def load_state(self, state: SearchState) -> None:
        # Plain terms come last, because a wide table's would otherwise fill the dense Hessian.
        self.terms = sorted(state.variances, key=_is_plain)
        matrices = [
            build_term_matrix(self.sample, term, self.settings.has_intercept) for term in self.terms
        ]
        self.surrogate = surrogate = Surrogate(matrices, self.targets, self.sample.loss)
        self.variances = np.array([state.variances[term] for term in self.terms])
        self.is_retained = np.ones(len(self.terms), bool)
        self.theta = np.zeros((len(surrogate.term_indices), self.sample.loss.output_count))
        for term, term_slice in zip(self.terms, surrogate.slices, strict=True):
            self.theta[term_slice] = state.coefficients.get(term, 0)
        self.logits = surrogate.compute_logits(self.theta)
        self.update_hessian()

    def get_state(self) -> SearchState:
        indices = {self.terms[index]: index for index in np.flatnonzero(self.is_retained)}
        return SearchState(
            {term: float(self.variances[index]) for term, index in indices.items()},
            {term: self.theta[self.surrogate.slices[index]] for term, index in indices.items()},
            self.logits,
        )

    def update_hessian(self) -> None:
        self.hessian = self.surrogate.estimate_hessian(self.logits)

    def fit_coefficients(self, variances: np.ndarray) -> InverseHessian:
        inverse = self.surrogate.invert_hessian(self.hessian, variances)
        self.theta, self.logits = self.surrogate.minimize_objective(
            self.theta, self.logits, variances, inverse
        )
        return inverse

    def estimate_variances(self) -> None:
        surrogate, tied_columns = self.surrogate, self.settings.tied_columns
        is_plain = np.array([_is_plain(term) for term in self.terms])
        is_tied = [
            not term or (_is_plain(term) and term[0].column in tied_columns) for term in self.terms
        ]
        for index in range(_UPDATE_COUNT):
            if index == 1:  # only the first fit moves the logits far
                self.update_hessian()
            inverse, previous = self.fit_coefficients(self.variances), self.variances
            degrees = surrogate.count_degrees_of_freedom(inverse, previous).clip(min=1e-9)
            estimates = surrogate.sum_by_term(self.theta**2) / degrees
            self.variances = np.where(
                is_tied, previous, estimates.clip(_MIN_VARIANCE, self.settings.max_variance)
            )
        # A variance that is still falling will take the degrees of freedom with it.
        degrees *= np.sqrt(np.minimum(1, estimates / previous))
        self.is_retained = is_plain | is_tied | (degrees >= _MIN_DEGREES_OF_FREEDOM)
        self.fit_coefficients(self.variances)

    def score_path(self, fold: int, scales: Sequence[float]) -> np.ndarray:
        """Return the held-out losses. After the path has ended, its last losses are repeated."""
        row_indices = np.flatnonzero(self.sample.folds[fold][1])
        targets, loss = self.sample.targets.take_rows(row_indices), self.sample.loss
        blocks = split_evenly(len(row_indices), min(_BLOCK_COUNT, len(row_indices)))
        losses = np.empty((len(scales), len(blocks)))
        is_intercept = [not term for term in self.terms]
        for index, scale in enumerate(scales):
            self.fit_coefficients(self.variances * np.where(is_intercept, 1, scale))
            if scale > _MAX_SCALE_OF_HESSIAN:
                self.update_hessian()
            logits = self.logits[row_indices]
            residuals = np.empty(logits.shape)
            losses[index:] = [
                loss.evaluate_rows(logits[rows], targets, residuals[rows], rows) for rows in blocks
            ]
            if index - losses.sum(axis=1).argmin() >= _MAX_RISE_COUNT:
                break
        return losses


def _is_plain(term: Factors) -> bool:
    return len(term) == 1 and not term[0].function
