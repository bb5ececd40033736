"""L1 and elastic net, against saga, skglm and the optimality conditions."""

from functools import cache
from itertools import product
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.datasets import load_breast_cancer, load_svmlight_file
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import normalize

from dist_logreg import LogisticRegression
from dist_logreg.optimize.solvers import working_set
from tests.support import (
    LAYOUTS,
    assert_optimal,
    assert_same_fit,
    compute_objective,
    compute_optimality_gap,
    fit_reference,
    get_public_data_path,
    make_binary_data,
    make_problem,
    parametrize_backends,
    parametrize_pairs,
    whiten_columns,
)

LOSSES = [(2, "multinomial"), (3, "multinomial"), (3, "ovr")]


@cache
def make_small_case(class_count, multi_class, l1_ratio, is_whitened):
    X, y = make_problem(200, 15, class_count, density=0.6)
    X = whiten_columns(X) if is_whitened else (X - X.mean(axis=0)) / X.std(axis=0)
    options = {"C": 0.1, "l1_ratio": l1_ratio, "multi_class": multi_class}
    return X, y, options, fit_reference(X, y, solver="saga", max_iter=20_000, **options)


def fit_skglm_reference(X, y, C, l1_ratio):
    from skglm import SparseLogisticRegression

    # As |h − y| ≤ 1, the gradient of any other column cannot reach the L1 threshold.
    X = scipy.sparse.csc_matrix(X)
    columns = np.flatnonzero(C * abs(X).sum(axis=0) > l1_ratio)
    model = SparseLogisticRegression(1 / (C * len(y)), l1_ratio, tol=1e-11, max_iter=200)
    coef = np.zeros((1, X.shape[1]))
    coef[:, columns] = model.fit(X[:, columns], y).coef_
    return SimpleNamespace(coef_=coef, intercept_=model.intercept_, classes_=np.unique(y))


@cache
def make_leukemia_case(l1_ratio):
    frame = pd.read_csv(get_public_data_path("tables/golub_leukemia.csv.gz"))
    y, X = pd.factorize(frame.pop("label"))[0], frame.to_numpy(float)
    options = {"C": 1.0, "l1_ratio": l1_ratio}
    return X, y, options, fit_skglm_reference(X, y, **options)


def assert_reaches_optimum(model, expected, X, y, options):
    assert abs(compute_optimality_gap(model.fit(X, y), expected, X, y, **options)) <= 1e-6
    assert model.converged_
    assert model.history_["objective"].iloc[-1] == pytest.approx(
        compute_objective(model, X, y, **options)
    )
    model.set_params(tol=1e-10).fit(X, y)
    assert_optimal(model, X, y, **options)
    assert 0 < np.count_nonzero(model.coef_) < model.coef_.size
    np.testing.assert_array_equal(model.coef_ != 0, expected.coef_ != 0)


@parametrize_backends(
    {
        "partition": LAYOUTS,
        "storage,l1_ratio": [(np.asarray, 0.5), (scipy.sparse.csr_matrix, 1)],
        "class_count,multi_class": LOSSES,
    }
)
def test_each_layout_matches_scikit_learn_saga(
    backend, partition, storage, l1_ratio, class_count, multi_class
):
    X, y, options, expected = make_small_case(class_count, multi_class, l1_ratio, False)
    model = LogisticRegression(partition=partition, **options)
    assert_reaches_optimum(model, expected, storage(X), y, options)
    assert_same_fit(model, expected)


@parametrize_pairs(
    {
        "solver,partition": list(
            product(["gd", "lbfgs", "liblinear", "sag"], [(2, 1), (1, 2), (2, 3)])
        ),
        "class_count,multi_class": LOSSES,
        "l1_ratio": [1.0, 0.5],
    }
)
def test_each_solver_finds_the_same_support(partition, solver, l1_ratio, class_count, multi_class):
    X, y, options, expected = make_small_case(class_count, multi_class, l1_ratio, solver == "gd")
    model = LogisticRegression(partition=partition, solver=solver, **options)
    assert_reaches_optimum(model, expected, X, y, options)
    assert model.solver_ == solver


@pytest.mark.parametrize("partition", LAYOUTS)
@pytest.mark.parametrize(("solver", "l1_ratio"), [("auto", 0.5), ("liblinear", 1.0)])
def test_leukemia_genes_match_skglm(client, partition, solver, l1_ratio):
    X, y, options, expected = make_leukemia_case(l1_ratio)
    model = LogisticRegression(partition=partition, solver=solver, **options)
    assert_reaches_optimum(model, expected, X, y, options)


@cache
def load_newsgroups():
    X, y = load_svmlight_file(get_public_data_path("libsvm/newsgroups.train.gz"))
    X = scipy.sparse.csr_matrix(normalize(X.sqrt()).tocoo())
    return X, np.unique(y, return_inverse=True)[1]


def test_binary_newsgroups_match_skglm(client):
    X, topic = load_newsgroups()
    y, options = (topic < 10).astype(int), {"C": 1.0, "l1_ratio": 1.0}
    model = LogisticRegression(partition="row", **options)
    assert_reaches_optimum(model, fit_skglm_reference(X, y, **options), X, y, options)


def test_multiclass_newsgroups_satisfy_the_optimality_conditions(client):
    X, topic = load_newsgroups()
    row_mask = topic < 5
    model = LogisticRegression(partition="column", C=3.0, l1_ratio=0.8, tol=1e-8)
    assert_optimal(model.fit(X[row_mask], topic[row_mask]), X[row_mask], topic[row_mask], 3.0, 0.8)


@given(
    size=st.sampled_from([(60, 3), (200, 20), (25, 70), (30, 600)]),
    class_count=st.integers(2, 4),
    partition=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    storage=st.sampled_from([np.asarray, np.asfortranarray, scipy.sparse.csc_array]),
    C=st.sampled_from([0.001, 0.3, 30.0]),
    l1_ratio=st.sampled_from([0.1, 0.9, 1.0]),
    seed=st.integers(0, 2**32),
)
def test_random_problem_converges_within_the_optimality_gap(
    size, class_count, partition, storage, C, l1_ratio, seed
):
    X, y = make_problem(*size, class_count, density=0.7, seed=seed)
    X *= 10 ** np.random.default_rng(seed).uniform(-1.5, 1.5, size[1])
    options = {"C": C, "l1_ratio": l1_ratio}
    expected = LogisticRegression(tol=1e-10, **options).fit(X, y)
    assert_optimal(expected, X, y, **options, atol=1e-5)
    model = LogisticRegression(partition=partition, **options).fit(storage(X), y)
    assert compute_optimality_gap(model, expected, X, y, **options) <= 1e-6


@pytest.mark.parametrize("partition", LAYOUTS)
@pytest.mark.parametrize("solver", ["auto", "lbfgs", "liblinear"])
def test_unscaled_and_timestamp_columns(partition, solver):
    model = LogisticRegression(l1_ratio=1, partition=partition, solver=solver)
    X, y = load_breast_cancer(return_X_y=True)
    expected = LogisticRegression(l1_ratio=1, tol=1e-10).fit(X, y)
    assert_optimal(expected, X, y, 1.0, 1.0)
    assert compute_optimality_gap(model.fit(X, y), expected, X, y, l1_ratio=1) <= 1e-6
    X, y = make_binary_data()
    baseline_objective = compute_objective(model.fit(X, y), X, y, l1_ratio=1)
    X_with_timestamps = np.column_stack([X[:, 1:], 1.7e9 + 3600 * X[:, 0], np.full(len(y), 5.0)])
    assert (
        compute_objective(model.fit(X_with_timestamps, y), X_with_timestamps, y, l1_ratio=1)
        < baseline_objective
    )
    assert model.coef_[0, -1] == 0


@pytest.mark.parametrize("partition", LAYOUTS)
@pytest.mark.parametrize("solver", ["auto", "gd", "liblinear", "saga"])
def test_strong_penalty_gives_the_intercept_only_model(partition, solver):
    X, y = make_problem(100, 500)
    model = LogisticRegression(C=1e-4, l1_ratio=1, partition=partition, solver=solver)
    model.fit(X / 20, y)
    assert not model.coef_.any()
    assert model.n_iter_[0] == len(model.history_) >= 1
    assert expit(model.intercept_[0]) == pytest.approx(y.mean(), abs=1e-3)


def test_suppressor_column_joins_the_working_set():
    rng = np.random.default_rng(0)
    signal, noise = rng.standard_normal((2, 400))
    y = (signal + 0.2 * rng.standard_normal(400) > 0).astype(int)
    noise -= np.where(y, noise[y == 1].mean(), noise[y == 0].mean())  # no gradient at the start
    X = np.column_stack([signal + noise, noise, rng.standard_normal((400, 2000))])
    model = LogisticRegression(C=0.1, l1_ratio=1, tol=1e-8).fit(X, y)
    assert model.coef_[0, 1] < -1
    assert_optimal(model, X, y, 0.1, 1.0)


def test_max_iter_on_a_working_set_returns_all_columns():
    X, y = make_problem(100, 2000)
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        model = LogisticRegression(l1_ratio=1, max_iter=2).fit(X, y)
    assert model.history_["objective"].iloc[-1] == pytest.approx(
        compute_objective(model, X, y, l1_ratio=1)
    )


@pytest.mark.parametrize("partition", LAYOUTS)
def test_weights_offsets_and_a_warm_start(partition):
    X, y = make_problem(120, 500, class_count=3)
    counts = np.random.default_rng(0).integers(0, 3, len(y))
    model = LogisticRegression(C=0.1, l1_ratio=1, tol=1e-10, partition=partition, warm_start=True)
    model.fit(X[::-1], y)
    # An offset that is the same for every row moves only the intercepts.
    model.fit(X, y, counts, offset=np.tile([1.0, -1, 0], (len(y), 1)))
    model.intercept_ += [1, -1, 0]
    assert_optimal(model, X.repeat(counts, axis=0), y.repeat(counts), 0.1, 1.0)


def test_gd_takes_the_textbook_proximal_step():
    X, y = make_binary_data()
    design, theta = np.column_stack([X, np.ones(len(y))]), np.zeros(5)
    for _ in range(10):
        theta -= 0.5 * design.T @ (expit(design @ theta) - y) / len(y)
        theta[:-1] = np.sign(theta[:-1]) * np.maximum(np.abs(theta[:-1]) - 0.5 * 50 / len(y), 0)
    model = LogisticRegression(C=1 / 50, l1_ratio=1, solver="gd", learning_rate=0.5, max_iter=10)
    with pytest.warns(ConvergenceWarning):
        model.fit(X, y)
    np.testing.assert_allclose(np.append(model.coef_, model.intercept_), theta, atol=1e-13)
    assert model.coef_[0, -1] == 0


@pytest.mark.parametrize("partition", [(1, 1), (3, 1), (1, 2), (2, 2)])
@pytest.mark.parametrize("storage", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize(("class_count", "l1_ratio"), [(2, 0.0), (3, 0.05)])
def test_liblinear_on_data_too_wide_for_a_hessian(partition, storage, class_count, l1_ratio):
    X, y = make_problem(60, 3000, class_count, density=0.1)
    model = LogisticRegression(C=0.3, l1_ratio=l1_ratio, solver="liblinear", partition=partition)
    assert_optimal(model.set_params(tol=1e-8).fit(storage(X), y), X, y, 0.3, l1_ratio)


def test_saga_is_determined_by_random_state():
    X, y = make_binary_data()
    first, repeated, other = (
        LogisticRegression(solver="saga", random_state=seed).fit(X, y) for seed in (1, 1, 2)
    )
    assert_same_fit(first, repeated, atol=0)
    assert first.history_["objective"][0] != other.history_["objective"][0]


@pytest.mark.parametrize("partition", [(1, 1), (2, 2)])
def test_liblinear_recovers_from_a_sample_that_misses_rare_correlated_columns(partition):
    X, y = make_problem(20_000, 5)
    X[8:, :2] = 0
    X[:8, 1] = X[:8, 0] + 0.02 * X[:8, 1]
    model = LogisticRegression(C=100, solver="liblinear", tol=1e-8, partition=partition).fit(X, y)
    assert_optimal(model, X, y, 100, 0.0, atol=1e-2)
    assert model.n_iter_[0] < 40


def test_nearly_final_working_set_is_checked_once(monkeypatch):
    rng = np.random.default_rng(0)
    entries = np.repeat(np.arange(10_000), 20), (50_000 ** rng.random(200_000)).astype(int)
    X = normalize(scipy.sparse.csr_array((rng.random(200_000), entries), (10_000, 50_000)))
    y = rng.random(10_000) < expit(X @ (3 * rng.standard_normal(50_000)))
    count_violations = Mock(wraps=working_set.count_violations)
    monkeypatch.setattr(working_set, "count_violations", count_violations)
    model = LogisticRegression(C=1, l1_ratio=1, partition=(1, 1), tol=1e-5).fit(X, y)
    assert_optimal(model, X, y, 1, 1.0, atol=1e-3)
    assert count_violations.call_count <= 3
