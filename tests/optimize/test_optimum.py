"""Every solver, in every layout, against independent references."""

import gzip

import numpy as np
import pytest
import scipy.sparse
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn.datasets import load_breast_cancer, load_svmlight_file
from sklearn.exceptions import ConvergenceWarning

from dist_logreg import LogisticRegression
from tests.support import (
    LAYOUTS,
    assert_same_fit,
    compute_objective,
    compute_optimality_gap,
    fit_reference,
    get_public_data_path,
    make_binary_data,
    make_problem,
    parametrize_backends,
    parametrize_layouts,
    parametrize_pairs,
    whiten_columns,
)

LOSSES = [(2, "multinomial"), (4, "multinomial"), (4, "ovr")]


@parametrize_backends(
    {
        "partition": LAYOUTS,
        "storage": [np.asarray, scipy.sparse.csr_matrix],
        "class_count,multi_class": LOSSES,
    }
)
def test_each_layout_reaches_the_optimum(backend, partition, storage, class_count, multi_class):
    X, y = make_problem(class_count=class_count, density=0.6)
    expected = fit_reference(X, y, multi_class=multi_class)
    model = LogisticRegression(partition=partition, multi_class=multi_class).fit(storage(X), y)
    assert model.converged_
    if backend == "cluster":  # the number of threads depends on the machine
        assert model.partition_ == {"row": (2, 1), "column": (1, 2)}.get(partition, partition)
    assert abs(compute_optimality_gap(model, expected, X, y, multi_class=multi_class)) <= 1e-6
    reported = model.history_["objective"].iloc[-1]
    assert reported == pytest.approx(
        compute_objective(model, X, y, multi_class=multi_class), rel=1e-12
    )
    assert_same_fit(model.set_params(tol=1e-10).fit(storage(X), y), expected)
    np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-6)


@parametrize_pairs(
    {
        "solver,partition": [
            (solver, layout)
            for solver in ("gd", "lbfgs", "newton-cg", "liblinear", "saga")
            for layout in [(2, 1), (1, 2), (2, 3)]
        ]
        + [("newton-cholesky", (2, 1))],
        "class_count,multi_class": LOSSES,
        "C": [0.1, np.inf],
    }
)
def test_each_solver_reaches_the_optimum(solver, partition, class_count, multi_class, C):
    X, y = make_problem(300, 5, class_count, density=0.6, seed=1)
    X = whiten_columns(X) if solver == "gd" else X
    expected = fit_reference(X, y, multi_class=multi_class, C=C)
    model = LogisticRegression(solver=solver, partition=partition, multi_class=multi_class, C=C)
    assert (
        abs(compute_optimality_gap(model.fit(X, y), expected, X, y, multi_class=multi_class, C=C))
        <= 1e-6
    )
    assert model.solver_ == solver
    assert_same_fit(model.set_params(tol=1e-10).fit(X, y), expected)


@pytest.mark.parametrize(("class_count", "partition"), [(2, (1, 2)), (4, (2, 1))])
def test_gd_reaches_the_optimum_on_correlated_columns(class_count, partition):
    X, y = make_problem(300, 5, class_count, density=0.6, seed=1)
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    model = LogisticRegression(solver="gd", partition=partition, C=np.inf).fit(X, y)
    expected = fit_reference(X, y, C=np.inf)
    assert abs(compute_optimality_gap(model, expected, X, y, C=np.inf)) <= 1e-6
    assert_same_fit(model.set_params(tol=1e-10).fit(X, y), expected)


@given(
    size=st.sampled_from([(60, 3), (300, 20), (25, 70)]),
    class_count=st.integers(2, 4),
    partition=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    solver=st.sampled_from(["auto", "lbfgs", "newton-cg"]),
    storage=st.sampled_from([np.asarray, np.asfortranarray, scipy.sparse.csc_array]),
    dtype=st.sampled_from([np.float64, np.float32]),
    C=st.sampled_from([0.001, 1.0, 100.0]),
    fit_intercept=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_random_weighted_problem_converges_within_the_optimality_gap(
    size, class_count, partition, solver, storage, dtype, C, fit_intercept, seed
):
    rng = np.random.default_rng(seed)
    X, y = make_problem(*size, class_count, density=0.7, seed=seed)
    X = (X * 10 ** rng.uniform(-2, 2, size[1])).astype(dtype)
    weights = rng.exponential(size=len(y))
    model = LogisticRegression(C=C, fit_intercept=fit_intercept, solver=solver, partition=partition)
    model.fit(storage(X), y, weights)
    expected = fit_reference(X.astype(float), y, weights, C=C, fit_intercept=fit_intercept)
    assert compute_optimality_gap(model, expected, X, y, C=C, sample_weight=weights) <= 1e-6
    assert fit_intercept or not model.intercept_.any()


@parametrize_layouts((2, 2))
def test_gd_matches_the_textbook_update(backend, partition):
    X, y = make_binary_data()
    design, theta = np.column_stack([X, np.ones(len(y))]), np.zeros(5)
    for _ in range(20):
        penalty = np.append(theta[:-1], 0) / 0.5
        theta -= 0.3 * (design.T @ (expit(design @ theta) - y) + penalty) / len(y)
    model = LogisticRegression(
        C=0.5, solver="gd", learning_rate=0.3, max_iter=20, partition=partition
    )
    with pytest.warns(ConvergenceWarning):
        model.fit(X, y)
    np.testing.assert_allclose(np.append(model.coef_, model.intercept_), theta, atol=1e-13)
    gradient = 0.5 * design.T @ (expit(design @ theta) - y) + np.append(theta[:-1], 0)
    assert model.history_["gradient_norm"].iloc[-1] == pytest.approx(np.linalg.norm(gradient))


@pytest.mark.parametrize("solver", ["gd", "lbfgs", "newton-cg", "sag"])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_layout_does_not_change_the_iterates(client, solver):
    X, y = make_problem(class_count=3)
    models = [LogisticRegression(solver=solver, partition=layout, max_iter=6) for layout in LAYOUTS]
    by_row, *others = (model.fit(X, y).history_["objective"] for model in models)
    np.testing.assert_allclose(others, [by_row, by_row], rtol=1e-9)


@parametrize_backends({"partition": LAYOUTS, "class_weight": ["balanced", {0: 3.0, 2: 0.5}]})
def test_class_and_sample_weights(backend, partition, class_weight):
    X, y = make_problem(class_count=3)
    weights = np.random.default_rng(0).integers(0, 4, len(y))
    model = LogisticRegression(class_weight=class_weight, partition=partition, tol=1e-10)
    assert_same_fit(
        model.fit(X, y, weights), fit_reference(X, y, weights, class_weight=class_weight)
    )


def test_one_vs_rest_balances_each_class_against_the_rest():
    X, y = make_problem(class_count=4)
    parameters = {"multi_class": "ovr", "class_weight": "balanced"}
    model = LogisticRegression(tol=1e-10, **parameters).fit(X, y)
    assert_same_fit(model, fit_reference(X, y, **parameters))


@parametrize_layouts("column")
def test_offsets_match_statsmodels(backend, partition):
    X, y = make_binary_data()
    offset = np.random.default_rng(1).standard_normal(len(y))
    expected = sm.GLM(y, sm.add_constant(X), sm.families.Binomial(), offset=offset).fit(tol=1e-12)
    model = LogisticRegression(C=np.inf, tol=1e-10, partition=partition).fit(X, y, offset=offset)
    np.testing.assert_allclose(np.append(model.intercept_, model.coef_), expected.params, atol=1e-8)
    np.testing.assert_allclose(model.predict_proba(X, offset=offset)[:, 1], expected.mu, atol=1e-8)


@pytest.mark.parametrize("partition", LAYOUTS)
def test_softmax_offset_is_equivalent_to_fixed_coefficients(partition):
    X, y = make_problem(class_count=3)
    expected = fit_reference(X, y, C=np.inf)
    model = LogisticRegression(C=np.inf, tol=1e-10, partition=partition)
    model.fit(X[:, 2:], y, offset=X[:, :2] @ expected.coef_[:, :2].T)
    np.testing.assert_allclose(model.coef_, expected.coef_[:, 2:], atol=1e-6)
    np.testing.assert_allclose(model.coef_.sum(axis=0), 0, atol=1e-12)


@parametrize_layouts("column")
def test_warm_start_converges_from_good_and_bad_coefficients(backend, partition):
    X, y = make_problem(class_count=3)
    model = LogisticRegression(warm_start=True, solver="lbfgs", partition=partition).fit(X, y)
    assert model.n_iter_[0] > 10
    assert model.fit(X, y).n_iter_[0] <= 3
    model.coef_ = -200 * model.coef_
    assert (
        compute_optimality_gap(model.set_params(solver="auto").fit(X, y), fit_reference(X, y), X, y)
        <= 1e-6
    )


@pytest.mark.parametrize("partition", LAYOUTS)
@pytest.mark.parametrize("solver", ["auto", "lbfgs", "newton-cg"])
# Rounding error in the logits can prevent the stopping rule from certifying the optimum.
@pytest.mark.filterwarnings("ignore:.*stopped making progress")
def test_difference_of_two_timestamps_is_fitted(partition, solver):
    X, y = make_binary_data()
    start = 1.7e9 + 1e5 * np.random.default_rng(1).standard_normal(len(y))
    X_with_timestamps = np.column_stack([start, X[:, 1:], start + 10 * X[:, 0]])
    model = LogisticRegression(partition=partition, solver=solver).fit(X_with_timestamps, y)
    # A rotation and a shift leave the objective unchanged, and make the reference reliable.
    X_rotated = X_with_timestamps.copy()
    X_rotated[:, 0] = (X_with_timestamps[:, 0] + X_with_timestamps[:, -1] - 3.4e9) / np.sqrt(2)
    X_rotated[:, -1] = (X_with_timestamps[:, 0] - X_with_timestamps[:, -1]) / np.sqrt(2)
    assert (
        compute_objective(model, X_with_timestamps, y)
        / compute_objective(fit_reference(X_rotated, y), X_rotated, y)
        - 1
        <= 1e-6
    )


@pytest.mark.parametrize("partition", LAYOUTS)
def test_unscaled_real_columns(partition):
    X, y = load_breast_cancer(return_X_y=True)
    model = LogisticRegression(C=100, partition=partition).fit(X, y)
    assert abs(compute_optimality_gap(model, fit_reference(X, y, C=100), X, y, C=100)) <= 1e-6


@parametrize_layouts("row", "column")
def test_initial_sample_that_misses_rare_values_does_not_change_the_result(backend, partition):
    X, y = make_binary_data(170_000, intercept=-7)
    rare = np.zeros(len(y))
    rare[[*np.flatnonzero(y)[:2], *np.flatnonzero(y == 0)[:3]]] = 1e5
    order = np.argsort(y)
    X, y = np.column_stack([X, rare])[order], y[order]
    model = LogisticRegression(partition=partition).fit(X, y)
    assert abs(compute_optimality_gap(model, fit_reference(X, y), X, y)) <= 1e-6


@pytest.mark.parametrize(("row_count", "class_count"), [(60, 3), (900, 2)])
def test_wide_data_starts_at_its_optimum(client, row_count, class_count):
    X, y = make_problem(row_count, 4000, class_count)
    model = LogisticRegression(C=0.01).fit(X, y)
    expected = fit_reference(X, y, C=0.01, solver="newton-cg", tol=1e-10)
    assert model.partition_ == (1, 2)
    assert model.n_iter_[0] <= 5
    assert abs(compute_optimality_gap(model, expected, X, y, C=0.01)) <= 1e-6


@pytest.mark.parametrize("partition", LAYOUTS)
def test_a9a_reaches_the_known_optimum(client, partition):
    X, y = load_svmlight_file(get_public_data_path("libsvm/a9a.gz"))
    model = LogisticRegression(partition=partition).fit(X, y)
    assert compute_objective(model, X, y) == pytest.approx(10528.57243, rel=1e-6)
    model.set_params(tol=1e-10).fit(X, y)
    assert compute_objective(model, X, y) == pytest.approx(10528.57243, abs=1e-5)
    test = load_svmlight_file(get_public_data_path("libsvm/a9a.t.gz"), n_features=123)
    assert model.score(*test) == pytest.approx(0.84976, abs=1e-5)


@pytest.mark.parametrize("partition", ["row", "column"])
def test_mnist_reaches_the_known_optimum(client, partition):
    def read_split(split):
        images, labels = (
            gzip.decompress(get_public_data_path(f"mnist/{split}-{name}-ubyte.gz").read_bytes())
            for name in ("images-idx3", "labels-idx1")
        )
        pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784)
        return pixels / 255, np.frombuffer(labels, np.uint8, offset=8)

    X, y = read_split("train")
    model = LogisticRegression(partition=partition).fit(X, y)
    assert compute_objective(model, X, y) == pytest.approx(13927.0617, rel=1e-6)
    assert model.score(*read_split("t10k")) == pytest.approx(0.9256, abs=1.1e-4)
    assert partition != "row" or model.history_["rounds"].iloc[-1] <= 50
    np.testing.assert_allclose(
        model.predict_proba(X[:9]), softmax(model.decision_function(X[:9]), 1)
    )
