"""The shortcuts that a sample of rows allows in a tall fit, and Newton's shortcuts."""

import numpy as np
import pytest

from dist_logreg import LogisticRegression
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.optimize.column_statistics import _has_regular_columns
from dist_logreg.optimize.solvers import newton
from tests.support import compute_optimality_gap, fit_reference


def make_data(row_count, column_count):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, column_count))
    logits = 2 * X.sum(axis=1) / column_count**0.5
    return X, logits + rng.logistic(size=row_count) > 0


def assert_gap_is_small(model, X, y):
    assert model.converged_
    assert compute_optimality_gap(model, fit_reference(X, y, tol=1e-8), X, y) <= 1e-6


@pytest.mark.parametrize(
    ("transform", "is_regular"),
    [
        (lambda x: 1e6 + x, True),
        (lambda x: x > 1, True),
        (lambda x: x > 2.5, False),
        (lambda x: np.exp(2 * x), False),
        (np.ones_like, False),
        (lambda x: np.where(np.arange(len(x)) == 1, 1e3, x), False),
    ],
)
def test_rare_and_heavy_tailed_columns_are_not_regular(transform, is_regular):
    X, _ = make_data(3000, 3)
    X[:, 1] = transform(X[:, 1])
    assert _has_regular_columns(BlockMatrix([[X]])) is is_regular


def test_tall_fit_is_optimal_with_an_outlier_outside_the_samples():
    X, y = make_data(160_000, 24)
    X[12_345, 3], y[12_345] = 1e4, False
    assert_gap_is_small(LogisticRegression().fit(X, y), X, y)


def test_newton_fit_sums_no_hessian_at_its_last_point(monkeypatch):
    points, build_preconditioner = [], newton.build_preconditioner

    def record_build(objective, point, config):
        points.append(point)
        return build_preconditioner(objective, point, config)

    monkeypatch.setattr(newton, "build_preconditioner", record_build)
    X, y = make_data(1000, 15)
    model = LogisticRegression().fit(X, y)
    assert len(points) <= model.n_iter_[0] <= 4
    assert_gap_is_small(model, X, y)
