"""Seeded random problems that are hard for a stopping rule."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

_PARTITIONS = ["row", "column", (3, 1), (1, 3), (2, 2)]


@dataclass(frozen=True)
class RandomProblem:
    X: Any  # as the estimator receives it
    y: np.ndarray
    sample_weight: np.ndarray | None
    parameters: dict[str, Any]
    traits: list[str]

    @property
    def dense_X(self) -> np.ndarray:
        return (self.X.toarray() if scipy.sparse.issparse(self.X) else self.X).astype(float)


def draw_problem(seed: int) -> RandomProblem:
    rng = np.random.default_rng(seed)
    traits: list[str] = []

    def draw_trait(name: str, probability: float) -> bool:
        if is_drawn := rng.random() < probability:
            traits.append(name)
        return is_drawn

    class_count = int(rng.choice([2, 2, 2, 2, 3, 3, 4, 5, 7, 10]))
    is_penalised = not draw_trait("no penalty", 0.2)
    row_count, column_count = int(rng.integers(100, 500)), int(rng.integers(3, 13))
    if not is_penalised:  # enough rows that the classes overlap
        row_count += 4 * class_count * column_count
    if class_count <= 3 and draw_trait("tall", 0.08):
        row_count *= 30
    elif class_count <= 3 and is_penalised and draw_trait("wide", 0.1):
        row_count, column_count = row_count // 5, column_count * 12

    X = rng.standard_normal((row_count, column_count))
    if is_sparse := draw_trait("sparse", 0.35):
        X *= rng.random(X.shape) < rng.choice([0.3, 0.6, 1])
    logits = X @ rng.standard_normal((column_count, class_count))
    logits *= rng.uniform(0.5, 3 if is_penalised else 1.5) / logits.std()
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    y = np.unique(y, return_inverse=True)[1]

    is_float32 = draw_trait("float32", 0.2)
    if draw_trait("near-collinear", 0.35):
        # Without a penalty, a difference within float32's rounding counts as exact collinearity.
        difference = 10 ** rng.uniform(-4 if is_float32 and not is_penalised else -7, -2)
        count = rng.integers(1, column_count)
        X[:, 1 : 1 + count] = X[:, :1] + difference * X[:, 1 : 1 + count]
    if not is_float32 and draw_trait("shifted", 0.2):
        X += 10 ** rng.uniform(0, 4, column_count) * (rng.random(column_count) < 0.5)
    if draw_trait("scaled", 0.5):
        X *= 10 ** rng.uniform(-6, 9, column_count if rng.random() < 0.7 else 1)
    is_degenerate = np.zeros(column_count, bool)
    if draw_trait("constant", 0.2):
        is_degenerate[-1] = True
        X[:, -1] = rng.choice([0, 1, 123.4, 1e9])
    if draw_trait("duplicate", 0.1):
        is_degenerate[[0, -2]] = True
        X[:, -2] = X[:, 0]
    if draw_trait("outliers", 0.35):
        cells = rng.integers(X.size, size=rng.integers(1, 8))
        if draw_trait("in adjacent cells", 0.2):
            cells = np.concatenate([cells, (cells + 1) % X.size])
        if not is_penalised:  # an outlier in such a column separates its row: there is no optimum
            cells = cells[~is_degenerate[cells % column_count]]
        if rng.random() < 0.5:
            X.flat[cells] = rng.choice([999_999_999, -99_999, 9999])
        else:
            X.flat[cells] *= 10 ** rng.uniform(2, 9, len(cells))
    X = X.astype(np.float32) if is_float32 else X

    weights = None
    if draw_trait("weights", 0.3):
        weights = 10 ** rng.uniform(-1.5, 1.5, row_count) * (rng.random(row_count) < 0.95)
    parameters = {
        "C": float(10 ** rng.uniform(-3, 4)) if is_penalised else np.inf,
        "l1_ratio": float(rng.choice([0, 0, 0.5, 1, 1])) * is_penalised,
        "fit_intercept": not draw_trait("no intercept", 0.1),
        "partition": _PARTITIONS[rng.integers(len(_PARTITIONS))],
    }
    X = scipy.sparse.csr_array(X) if is_sparse else X
    return RandomProblem(X, y, weights, parameters, traits)


def add_constraints(problem: RandomProblem, seed: int) -> RandomProblem:
    """Add bounds on the scale of each column, and penalty factors."""
    rng, X = np.random.default_rng([seed, 1]), problem.dense_X
    spreads = np.quantile(np.abs(X - np.median(X, axis=0)), 0.9, axis=0)
    intervals = [[-np.inf, np.inf], [0, np.inf], [-np.inf, 0], [-0.2, 0.5], [0.1, np.inf]]
    lower, upper = rng.choice(intervals, X.shape[1], p=[0.4, 0.2, 0.2, 0.15, 0.05]).T
    # A bound that excludes 0 on a column with outliers would give their rows huge losses.
    lower[(lower > 0) & (np.abs(X).max(axis=0) > 100 * spreads)] = 0
    scales = np.where(spreads > 0, spreads, 1)
    factors = rng.choice([1, 1, 0.01, 30], X.shape[1])
    factors[0] *= "duplicate" in problem.traits or problem.X.dtype == np.float32 or rng.integers(2)
    options = {"lower_bounds": lower / scales, "upper_bounds": upper / scales}
    return replace(problem, parameters=problem.parameters | options | {"penalty_factor": factors})
