"""A solver and a penalty that are defined outside the package work after one registration."""

from dataclasses import dataclass

import numpy as np
import pytest

from dist_logreg import LogisticRegression, LogisticRegressionCV
from dist_logreg.optimize.penalties.base import Penalty, PenaltyTerm
from dist_logreg.optimize.penalties.registry import PENALTIES
from dist_logreg.optimize.preconditioners.config import DIAGONAL
from dist_logreg.optimize.preconditioners.smooth import build_preconditioner
from dist_logreg.optimize.solvers.interface import Iterate, Solver
from dist_logreg.optimize.solvers.line_search import search_line
from dist_logreg.optimize.solvers.registry import SOLVERS
from dist_logreg.optimize.vectors import compute_dot
from tests.support import (
    LAYOUTS,
    compute_optimality_gap,
    fit_reference,
    make_binary_data,
    make_problem,
    whiten_columns,
)

PRIOR_MEAN = 0.7


def iterate_scaled_descent(objective, theta, config, tol):
    """Steepest descent with a diagonal preconditioner and a line search."""
    coordinator, point = objective.coordinator, objective.evaluate_point(theta)
    while True:
        preconditioner = build_preconditioner(objective, point, DIAGONAL)
        scaled_gradient, sums = preconditioner.solve(point)
        yield Iterate(point, preconditioner.estimate_convergence(sums, point))
        direction = coordinator.apply(np.negative, scaled_gradient)
        derivative = coordinator.reduce_sum(compute_dot, point.gradient, direction).get()
        if not (accepted := search_line(objective, point, direction, derivative)):
            return
        point = accepted[0]


@dataclass(frozen=True)
class GaussianPrior(Penalty):
    """curvature / 2 · ‖w − PRIOR_MEAN‖² + l1 · ‖w‖₁. `l2` may understate the curvature."""

    curvature: float

    @property
    def terms(self):
        return PenaltyTerm.QUADRATIC | PenaltyTerm.L1 if self.l1 else PenaltyTerm.QUADRATIC

    def compute_value(self, theta):
        squares = np.sum((theta[:-1] - PRIOR_MEAN) ** 2)
        return self.curvature / 2 * squares + self.l1 * np.abs(theta[:-1]).sum()

    def add_gradient(self, gradient, theta):
        return self.add_hessian_product(gradient, theta - PRIOR_MEAN)

    def add_hessian_product(self, product, step):
        return np.vstack([product[:-1] + self.curvature * step[:-1], product[-1]])

    def center_outputs(self, theta):
        assert not self.l1
        centered = theta - theta.mean(axis=1, keepdims=True)
        centered[:-1] += PRIOR_MEAN
        return centered


@pytest.fixture(autouse=True)
def register_extensions(monkeypatch):
    monkeypatch.setitem(SOLVERS, "scaled", Solver(iterate_scaled_descent, PenaltyTerm.L2))
    monkeypatch.setitem(PENALTIES, "prior", lambda l1, l2: GaussianPrior(l1, l2, l2))
    monkeypatch.setitem(PENALTIES, "loose prior", lambda l1, l2: GaussianPrior(l1, l2 / 4, l2))


def assert_optimal_under_prior(model, X, y, C, l1_ratio=0.0):
    residuals = C * (model.predict_proba(X) - np.eye(len(model.classes_))[y])
    residuals = residuals[:, -len(model.coef_) :]
    gradient = residuals.T @ X + (1 - l1_ratio) * (model.coef_ - PRIOR_MEAN)
    subgradient = np.where(
        model.coef_, l1_ratio * np.sign(model.coef_), np.clip(-gradient, -l1_ratio, l1_ratio)
    )
    assert model.converged_
    np.testing.assert_allclose(residuals.sum(axis=0), 0, atol=1e-5)
    np.testing.assert_allclose(gradient + subgradient, 0, atol=1e-5)


@pytest.mark.parametrize("partition", LAYOUTS, ids=str)
def test_registered_solver_reaches_the_optimum(partition):
    X, y = make_binary_data()
    model = LogisticRegression(solver="scaled", partition=partition).fit(X, y)
    assert model.converged_
    assert model.solver_ == "scaled"
    assert abs(compute_optimality_gap(model, fit_reference(X, y), X, y)) <= 1e-6


@pytest.mark.parametrize("partition", ["row", (2, 2)], ids=str)
@pytest.mark.parametrize("solver", ["auto", "gd", "lbfgs", "newton-cg"])
@pytest.mark.parametrize(
    ("penalty", "class_count"), [("prior", 2), ("prior", 3), ("loose prior", 3)]
)
def test_registered_penalty_reaches_the_optimum(partition, solver, penalty, class_count):
    X, y = make_problem(100, 4, class_count)
    X = whiten_columns(X) if solver == "gd" else X
    model = LogisticRegression(penalty=penalty, C=0.02, solver=solver, partition=partition)
    assert_optimal_under_prior(model.set_params(tol=1e-8).fit(X, y), X, y, C=0.02)


@pytest.mark.parametrize("l1_ratio", [0.0, 0.5])
def test_quadratic_penalty_disables_the_shortcuts_for_wide_data(l1_ratio):
    X, y = make_problem(40, 600, density=0.3)
    model = LogisticRegression(penalty="prior", C=0.1, l1_ratio=l1_ratio, tol=1e-8).fit(X, y)
    assert_optimal_under_prior(model, X, y, C=0.1, l1_ratio=l1_ratio)


def test_cross_validation_uses_the_registered_penalty():
    X, y = make_binary_data(200)
    model = LogisticRegressionCV(penalty="prior", Cs=[0.02], cv=3, tol=1e-8).fit(X, y)
    assert_optimal_under_prior(model, X, y, C=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "scaled", "l1_ratio": 0.5}, "`solver='scaled'` does not support .* L1"),
        ({"solver": "scaled", "learning_rate": 0.1}, "does not use `learning_rate=0.1`"),
        ({"solver": "saga", "penalty": "prior"}, "QUADRATIC.*'auto', 'gd', 'lbfgs', 'newton-cg'$"),
    ],
)
def test_unsupported_options_are_rejected_before_the_data_is_read(options, message):
    with pytest.raises(ValueError, match=message):
        LogisticRegression(**options).fit(None, None)
