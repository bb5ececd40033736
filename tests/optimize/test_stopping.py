"""A fit that reports convergence is at the optimum, even if the solver's estimate is wrong."""

import numpy as np
import pytest
import scipy.sparse
from scipy.special import expit
from threadpoolctl import threadpool_limits

from dist_logreg import LogisticRegression
from dist_logreg.optimize.convergence import certificate
from scripts.random_fits.comparison import compare_with_optimum
from scripts.random_fits.problems import RandomProblem
from scripts.random_fits.reference import compute_objective, find_optimum
from tests.support import LAYOUTS, fit_reference, make_binary_data, make_problem


@pytest.fixture(autouse=True, scope="module")
def single_blas_thread():
    """The reference's small QR factorizations are slower on several threads."""
    with threadpool_limits(1, "blas"):
        yield


def draw_labels(X, class_count, rng):
    logits = X @ rng.normal(size=(X.shape[1], class_count))
    return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def make_outliers(class_count, seed=16):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(300, 5))
    y = draw_labels(X, class_count, rng)
    X[rng.random(X.shape) < 0.002] = 999_999_999
    return X, y


def make_near_collinear():
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(300, 12))
    return Z[:, :1] + 1e-4 * Z, draw_labels(Z, 3, rng)


def make_timestamps():
    """Only the difference of two timestamps matters, and each entry is stored in two halves."""
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(2000, 5))
    y = (rng.random(2000) < expit(2 * Z[:, 1] + Z[:, 2])).astype(int)
    Z[:, 0] = 1.7e9 + 1e5 * Z[:, 0]
    Z[:, 1] = Z[:, 0] + 3600 + 600 * Z[:, 1]
    X = scipy.sparse.csr_array(Z)
    arrays = np.repeat(X.data / 2, 2), np.repeat(X.indices, 2), 2 * X.indptr
    return scipy.sparse.csr_array(arrays), y


HARD_PROBLEMS = {
    "outliers, softmax": (make_outliers(3), {}),
    "outliers, L1": (make_outliers(2), {"l1_ratio": 1.0}),
    "outliers, no penalty": (make_outliers(3), {"C": np.inf}),
    "near-collinear": (make_near_collinear(), {"C": 1e4, "l1_ratio": 1.0}),
    "duplicate entries": (make_timestamps(), {"l1_ratio": 1.0}),
}


def compute_gap(model, X, y, C=None):
    penalty = {"C": C or float(model.C), "l1_ratio": model.l1_ratio, "fit_intercept": True}
    problem = RandomProblem(X.copy(), y, None, penalty, [])
    with np.errstate(all="ignore"):
        optimum = compute_objective(problem, *find_optimum(problem))
    return compute_objective(problem, model.coef_, model.intercept_) / optimum - 1


@pytest.mark.parametrize(("C", "l1_ratio"), [(1.0, 0.0), (0.3, 1.0), (0.3, 0.5), (np.inf, 0.0)])
def test_the_reference_agrees_with_scikit_learn(C, l1_ratio):
    X, y = make_problem(200, 4, class_count=3)
    options = {"solver": "saga", "max_iter": 100_000, "tol": 1e-9} if l1_ratio else {}
    assert abs(compute_gap(fit_reference(X, y, C=C, l1_ratio=l1_ratio, **options), X, y, C)) < 1e-9


@pytest.mark.parametrize("seed", range(40))
def test_random_fits_reach_the_optimum(seed):
    assert compare_with_optimum(seed).verdict == "optimal"


@pytest.mark.parametrize("partition", LAYOUTS, ids=str)
@pytest.mark.parametrize("name", HARD_PROBLEMS)
def test_hard_problems_reach_the_optimum(name, partition, request):
    if partition == LAYOUTS[list(HARD_PROBLEMS).index(name) % len(LAYOUTS)]:
        request.getfixturevalue("client")
    (X, y), options = HARD_PROBLEMS[name]
    model = LogisticRegression(partition=partition, **options).fit(X, y)
    assert model.converged_
    assert abs(compute_gap(model, X, y)) <= 1e-6


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "solver", ["gd", "lbfgs", "newton-cg", "newton-cholesky", "liblinear", "saga"]
)
def test_no_solver_converges_falsely(solver):
    for (X, y), options in HARD_PROBLEMS.values():
        options = options | ({"l1_ratio": 0.0} if solver.startswith("newton") else {})
        model = LogisticRegression(solver=solver, max_iter=100, **options).fit(X, y)
        assert not model.converged_ or compute_gap(model, X, y) <= 1e-6


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", HARD_PROBLEMS)
def test_no_false_convergence_where_the_hessian_is_too_large(name, monkeypatch):
    monkeypatch.setattr(certificate, "_MAX_COEFFICIENTS", 0)
    (X, y), options = HARD_PROBLEMS[name]
    model = LogisticRegression(max_iter=300, **options).fit(X, y)
    assert not model.converged_ or compute_gap(model, X, y) <= 1e-6


@pytest.mark.parametrize("tol", [1e-3, 1e-9])
def test_coefficients_that_drift_along_a_constant_column_are_not_accepted(tol):
    comparison = compare_with_optimum(5007, solver="newton-cg", tol=tol, max_iter=150, n_jobs=1)
    assert "constant" in comparison.traits
    assert comparison.verdict in (("optimal",) if tol == 1e-3 else ("optimal", "warned"))


@pytest.mark.parametrize("C", [1.0, np.inf])
def test_a_sample_of_rows_does_not_hide_an_outlier(C):
    X, y = make_binary_data(100_000)
    X[np.flatnonzero(y)[0], 0] = 1e12
    assert abs(compute_gap(LogisticRegression(C=C).fit(X, y), X, y)) <= 1e-6


@pytest.mark.parametrize("solver", ["auto", "liblinear", "saga"])
@pytest.mark.parametrize("partition", LAYOUTS, ids=str)
def test_duplicate_entries_are_summed_and_left_unchanged(solver, partition):
    dense, y = make_binary_data(300)
    X = scipy.sparse.csr_array(dense)
    data = np.column_stack([3 * X.data, -2 * X.data]).ravel()
    X = scipy.sparse.csr_array((data, np.repeat(X.indices, 2), 2 * X.indptr))
    originals = X.data.copy(), X.indices.copy(), X.indptr.copy()
    model = LogisticRegression(l1_ratio=0.5, solver=solver, partition=partition).fit(X, y)
    assert abs(compute_gap(model, dense, y)) <= 1e-6
    for array, original in zip((X.data, X.indices, X.indptr), originals, strict=True):
        np.testing.assert_array_equal(array, original)
