"""Bounds, penalty factors and priors in the optimizer, against glum and independent minimizers."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold

from dist_logreg import LogisticRegression, LogisticRegressionCV
from dist_logreg.fitting import data
from dist_logreg.optimize.convergence import certificate
from dist_logreg.optimize.solvers import coordinate_descent
from scripts.random_fits.comparison import compare_with_optimum
from tests.constrained_support import ReferenceProblem, draw_prior, draw_problem, get_theta
from tests.distributed.test_collectives import slice_all_vectors
from tests.fitting.test_checkpoints import interrupt_after_snapshots
from tests.support import LAYOUTS, make_binary_data, make_problem, whiten_columns

LOWER = np.array([0.1, -np.inf, 0.0, -0.3, 0.2, -np.inf])
UPPER = np.array([np.inf, 0.0, np.inf, 0.1, 0.2, np.inf])
FACTORS = np.array([1, 0, 5, 1, 1, 0.1])
OPTIONS = {"lower_bounds": LOWER, "upper_bounds": UPPER, "penalty_factor": FACTORS}


def build_problem(X, y, output_count=1, **options):
    lower, upper = (np.tile(bound[:, None], output_count) for bound in (LOWER, UPPER))
    return ReferenceProblem(X, y, lower, upper, FACTORS, is_softmax=output_count > 1, **options)


def fit_problem(problem, convert=lambda X: X, **options):
    """Fit an estimator. Only tables have an option for a prior, so it is injected."""
    build_options = data.build_coefficient_options
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            data,
            "build_coefficient_options",
            lambda *arguments: replace(build_options(*arguments), prior=problem.prior),
        )
        model = LogisticRegression(**problem.get_estimator_options() | options)
        return model.fit(convert(problem.X), problem.y)


def assert_constrained_optimum(model, problem):
    theta = get_theta(model)
    assert model.converged_
    assert problem.compute_gap(theta) <= 1e-6
    for distances in theta[:-1] - problem.lower, problem.upper - theta[:-1]:
        assert ((distances == 0) | (distances > 1e-10)).all()


@pytest.mark.parametrize(("partition", "l1_ratio"), list(zip(LAYOUTS, [0, 0.5, 0], strict=True)))
def test_default_fit_matches_glum(client, partition, l1_ratio):
    from glum import GeneralizedLinearRegressor

    X, y = make_problem(500, 6)
    reference = GeneralizedLinearRegressor(
        family="binomial",
        alpha=1 / (0.3 * len(y)),
        l1_ratio=l1_ratio,
        P1=FACTORS,
        P2=FACTORS,
        lower_bounds=LOWER,
        upper_bounds=UPPER,
        gradient_tol=1e-10,
    ).fit(X, y)
    model = LogisticRegression(C=0.3, l1_ratio=l1_ratio, partition=partition, **OPTIONS).fit(X, y)
    assert_allclose(model.coef_[0], reference.coef_, rtol=0, atol=1e-4)
    assert_allclose(model.intercept_, reference.intercept_, rtol=0, atol=1e-4)


@settings(max_examples=20)
@given(
    seed=st.integers(0, 10_000),
    partition=st.sampled_from(LAYOUTS),
    convert=st.sampled_from([np.asarray, sparse.csr_array]),
    has_prior=st.booleans(),
    is_sliced=st.booleans(),
)
def test_random_problems_reach_the_optimum(seed, partition, convert, has_prior, is_sliced):
    problem = draw_problem(seed)
    problem.prior = draw_prior(problem, seed) if has_prior else None
    with pytest.MonkeyPatch.context() as patch:
        if is_sliced:
            slice_all_vectors(patch)
        assert_constrained_optimum(fit_problem(problem, convert, partition=partition), problem)


@pytest.mark.parametrize("seed", [3])
def test_ill_conditioned_problems_match_the_barrier_method(seed):
    assert compare_with_optimum(seed, is_constrained=True).verdict == "optimal"


@pytest.mark.parametrize("solver", ["gd", "lbfgs", "newton-cholesky", "liblinear", "saga"])
@pytest.mark.parametrize(("class_count", "l1_ratio"), [(2, 0.5), (3, 0)])
def test_named_solvers_reach_the_optimum(solver, class_count, l1_ratio):
    X, y = make_problem(150, 6, class_count)
    is_newton = solver == "newton-cholesky"
    options = {"C": 0.05, "l1_ratio": l1_ratio * (not is_newton)}
    problem = build_problem(whiten_columns(X), y, 1 if class_count == 2 else 3, **options)
    model = fit_problem(problem, solver=solver, partition="row" if is_newton else "column")
    assert_constrained_optimum(model, problem)


def test_coordinate_descent_on_columns_joins_the_slices_of_the_penalty(monkeypatch):
    monkeypatch.setattr(coordinate_descent, "_MAX_GRAM_PASSES", 0)
    slice_all_vectors(monkeypatch)
    problem = build_problem(*make_problem(150, 6, 3), 3, l1_ratio=0.5)
    assert_constrained_optimum(fit_problem(problem, solver="liblinear", partition=(2, 1)), problem)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"lower_bounds": 0}, "bounds"), ({"penalty_factor": [0, 1, 1, 1]}, "`penalty_factor`")],
)
def test_unsupported_solver_is_refused(options, message):
    with pytest.raises(ValueError, match=f"`solver='newton-cg'` does not support {message}"):
        LogisticRegression(solver="newton-cg", **options).fit(*make_binary_data(50))


@pytest.mark.parametrize(("seed", "partition"), [(1, (2, 2)), (2, "row")], ids=str)
def test_working_sets_keep_each_column_with_its_bounds(monkeypatch, seed, partition):
    slice_all_vectors(monkeypatch)
    problem = replace(draw_problem(seed, 60, 400), C=0.1, l1_ratio=1.0)
    problem.lower, problem.upper = problem.lower.copy(), problem.upper.copy()
    problem.lower[20:], problem.upper[20:] = (
        problem.lower[20:].clip(max=0),
        problem.upper[20:].clip(0),
    )
    assert_constrained_optimum(fit_problem(problem, partition=partition), problem)


@pytest.mark.parametrize("partition", ["row", (2, 2)], ids=str)
@pytest.mark.parametrize("factor", [1, 0])
def test_cumulative_columns_beside_a_wide_category_converge_quickly(monkeypatch, partition, factor):
    """The full Hessian is unavailable, and a fit may not end without a proof."""
    monkeypatch.setattr(certificate, "_MAX_COEFFICIENTS", 100)
    monkeypatch.setattr(certificate, "_is_stationary", Mock(side_effect=AssertionError))
    rng, row_count, step_count = np.random.default_rng(0), 6000, 20
    x, levels = rng.random(row_count), np.arange(row_count) % 3000
    steps = x[:, None] > np.linspace(0.05, 0.95, step_count)
    X = sparse.hstack([steps, sparse.eye_array(3000, format="csr")[levels]], "csr", float)
    y = rng.binomial(1, expit(2 * np.sin(4 * x) - 1 + rng.standard_normal(3000)[levels]))
    is_step = np.arange(X.shape[1]) < step_count
    lower = np.where(is_step, 0, -np.inf)[:, None]
    problem = ReferenceProblem(
        X, y, lower, np.full_like(lower, np.inf), np.where(is_step, factor, 1)
    )
    model = fit_problem(problem, partition=partition)
    assert_constrained_optimum(model, problem)
    assert model.n_iter_[0] <= 20


def test_options_without_an_effect_leave_the_fit_unchanged():
    X, y = make_binary_data(200)
    model = LogisticRegression(lower_bounds=-np.inf, penalty_factor=1).fit(X, y)
    assert_array_equal(model.coef_, LogisticRegression().fit(X, y).coef_)


def make_separated_data(is_complete):
    """Column 0 is positive only in rows of class 1."""
    X, y = make_binary_data(200)
    X[:, 0] = y * (is_complete or X[:, 0] > 1)
    return X, y


@pytest.mark.parametrize("is_complete", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"C": np.inf, "lower_bounds": 0},
        {"penalty_factor": [0, 1, 1, 1]},
        {"penalty_factor": [0, 1, 1, 1], "l1_ratio": 1, "partition": "column"},
    ],
)
def test_separation_along_an_unlimited_direction_is_reported(options, is_complete):
    with pytest.warns(ConvergenceWarning, match="perfectly"):
        model = LogisticRegression(**options).fit(*make_separated_data(is_complete))
    assert not model.converged_


@pytest.mark.parametrize("is_complete", [False, True])
@pytest.mark.parametrize("bound", [0.0, 6.0])
def test_bound_on_the_separating_column_gives_a_finite_optimum(bound, is_complete):
    model = LogisticRegression(C=np.inf, upper_bounds=[bound, np.inf, np.inf, np.inf])
    model.fit(*make_separated_data(is_complete))
    assert model.converged_
    assert model.coef_[0, 0] == bound


@pytest.mark.parametrize("factors", [FACTORS, FACTORS + 1])  # the folds are separate, or joint
def test_every_fold_of_a_search_is_constrained(factors):
    X, y = make_problem(150, 6)
    options = OPTIONS | {"penalty_factor": factors, "partition": "column", "refit": False}
    model = LogisticRegressionCV(Cs=[0.01, 1], cv=KFold(3), **options).fit(X, y)
    for (train, _), path in zip(KFold(3).split(X), model.coefs_paths_, strict=True):
        for C, theta in zip(model.Cs_, path.reshape(2, -1, 1), strict=True):
            problem = replace(build_problem(X[train], y[train], C=C), factors=factors)
            assert problem.compute_gap(theta) <= 1e-6
    assert model.coef_[0, 4] == 0.2


def test_lasso_grid_starts_where_the_first_penalized_coefficient_can_move():
    X, y = make_binary_data(300)
    options = {"penalty_factor": [0, 1, 2, 2], "lower_bounds": [-np.inf, 0, -np.inf, -np.inf]}
    first_C = LogisticRegressionCV(Cs=2, cv=2, l1_ratios=[1], **options).fit(X, y).Cs_[0]
    nonzero_counts = [
        np.count_nonzero(LogisticRegression(C=C, l1_ratio=1, **options).fit(X, y).coef_)
        for C in (0.99 * first_C, 1.01 * first_C)
    ]
    assert nonzero_counts == [1, 2]


def test_warm_start_outside_the_bounds_is_projected():
    problem = build_problem(*make_problem(150, 6, 3), 3)
    model = LogisticRegression(warm_start=True).fit(problem.X, problem.y)
    assert_constrained_optimum(model.set_params(**OPTIONS).fit(problem.X, problem.y), problem)


def test_checkpoint_resumes_in_another_layout(working_directory):
    problem = build_problem(*make_problem(150, 6, 3), 3)
    with interrupt_after_snapshots(2):
        fit_problem(problem, checkpoint="progress", partition="row")
    assert_constrained_optimum(
        fit_problem(problem, checkpoint="progress", partition=(2, 2)), problem
    )
