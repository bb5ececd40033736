"""Benchmark problems. Generated labels follow a logistic model with a logit deviation of 3."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import scipy.sparse
from scipy.special import expit, logsumexp
from sklearn.model_selection import StratifiedKFold

import dist_logreg

MAX_GAP, MAX_SCORE_ERROR = 1e-6, 1e-4


@dataclass(frozen=True)
class Workload:
    """Training data, and the objective that every trainer must minimise on it."""

    X: Any
    y: np.ndarray
    C: float
    l1_ratio: float = 0.0
    solver: str = "auto"  # any other is compared with scikit-learn's solver of the same name
    wrap: Callable[[Any], Any] = lambda X: X  # converts X to the container passed to `fit`

    def make_estimator(self, **parameters: Any) -> Any:
        defaults = {"C": self.C, "l1_ratio": self.l1_ratio, "solver": self.solver}
        return dist_logreg.LogisticRegression(**defaults | parameters)

    def check_accuracy(self, model: Any, reference: Any) -> tuple[bool, str]:
        """Return whether `model` is close enough to `reference`, and a description of the error."""
        error, accuracy = self.compute_error(model, reference)
        return error <= 1, accuracy

    def compute_error(self, model: Any, reference: Any) -> tuple[float, str]:
        """Return the error as a multiple of the allowed maximum, and its description."""
        gap = self._compute_objective(model) / self._compute_objective(reference) - 1
        return gap / MAX_GAP, f"gap {gap:.0e}"

    def _compute_objective(self, model: Any) -> float:
        """Compute the objective in float64, independently of every trainer."""
        coef, ratio = np.atleast_2d(model.coef_).astype(float), self.l1_ratio
        logits = self.X @ coef.T + model.intercept_
        if logits.shape[1] == 1:
            logits = np.hstack([np.zeros_like(logits), logits])
        losses = logsumexp(logits, axis=1) - logits[np.arange(len(self.y)), self.y]
        penalty = ratio * np.abs(coef).sum() + (1 - ratio) / 2 * np.square(coef).sum()
        return float(self.C * losses.sum() + penalty)


class SearchWorkload(Workload):
    """Cross-validation with scikit-learn's default folds and values of C."""

    PARAMETERS: ClassVar = {"Cs": np.logspace(-4, 4, 10), "cv": StratifiedKFold(5)}

    def make_estimator(self, **parameters: Any) -> Any:
        defaults = {"solver": self.solver, **self.PARAMETERS}
        return dist_logreg.LogisticRegressionCV(**defaults | parameters)

    def compute_error(self, model: Any, reference: Any) -> tuple[float, str]:
        error = np.abs(model.scores_ - reference.scores_).max()
        return error / MAX_SCORE_ERROR, f"scores within {error:.0e}"


def draw_labels(X: Any, coef: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample labels. `coef` has shape (d, classes), or (d,) for two classes."""
    logits = X @ coef
    logits = 3 * (logits - logits.mean(axis=0)) / logits.std()
    if logits.ndim == 2:
        return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return (rng.random(len(logits)) < expit(logits)).astype(np.int64)


def make_factor_data(
    row_count: int, column_count: int, factor_count: int, loading: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return (X, y), where X is noise plus shared latent factors, scaled to unit variance."""
    loadings = loading * rng.standard_normal((factor_count, column_count))
    X = rng.standard_normal((row_count, column_count))
    X += rng.standard_normal((row_count, factor_count)) @ loadings
    X /= np.sqrt(1 + np.square(loadings).sum(axis=0))
    return X, draw_labels(X, rng.standard_normal(column_count), rng)


def make_dense(
    row_count: int,
    column_count: int,
    rng: np.random.Generator,
    scale: float = 1,
    loading: float = 1.0,
) -> Workload:
    return Workload(*make_factor_data(int(row_count * scale), column_count, 8, loading, rng), C=1.0)


def make_tall(rng: np.random.Generator, scale: float = 1) -> Workload:
    return make_dense(1_000_000, 100, rng, scale)


def make_wide(rng: np.random.Generator, scale: float = 1) -> Workload:
    return Workload(*make_factor_data(int(2_000 * scale), 50_000, 20, 0.2, rng), C=0.01)


def make_sparse(rng: np.random.Generator, scale: float = 1) -> Workload:
    return Workload(
        *make_sparse_data(int(200_000 * scale), int(1_000_000 * scale), 80, rng), C=10.0
    )


def make_sparse_data(
    row_count: int, column_count: int, draws_per_row: int, rng: np.random.Generator
) -> tuple[Any, np.ndarray]:
    """Return (X, y), where X has unit-norm rows and Zipf-distributed column frequencies."""
    indices = (column_count ** rng.random(row_count * draws_per_row)).astype(np.int32)
    indptr = np.arange(0, row_count * draws_per_row + 1, draws_per_row, dtype=np.int32)
    X = scipy.sparse.csr_matrix(
        (rng.random(row_count * draws_per_row) + 0.5, indices, indptr), (row_count, column_count)
    )
    X.sum_duplicates()
    X.data /= np.repeat(np.sqrt(np.add.reduceat(X.data**2, X.indptr[:-1])), np.diff(X.indptr))
    coef = rng.standard_normal(column_count) * (rng.random(column_count) < 0.1)
    return X, draw_labels(X, coef, rng)
