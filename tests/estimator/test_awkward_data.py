"""Degenerate, badly scaled and invalid inputs."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss

from dist_logreg import LogisticRegression
from dist_logreg.optimize.solvers.registry import SOLVERS
from tests.support import (
    LAYOUTS,
    assert_same_fit,
    compute_optimality_gap,
    fit_reference,
    make_binary_data,
    make_problem,
    parametrize_backends,
    parametrize_layouts,
    parametrize_pairs,
)


@pytest.fixture
def fit(backend, partition):
    def fit_model(X, y, sample_weight=None, offset=None, **parameters):
        model = LogisticRegression(partition=partition, **parameters)
        return model.fit(X, y, sample_weight, offset)

    return fit_model


def compute_log_loss(model, X, y):
    return log_loss(y, model.predict_proba(X))


@parametrize_layouts("row", "column")
def test_labels_of_any_kind(fit):
    models_on_codes = {count: fit(*make_problem(200, 4, class_count=count)) for count in (2, 3)}
    for labels in [1, 2], [-1, 1], [-1.0, 1e12], ["no", "yes"], [False, True], [3, 7, 20]:
        X, codes = make_problem(200, 4, class_count=len(labels))
        y = np.array(labels)[codes]
        model, coded = (
            fit(X, pd.Series(y) if labels[0] == "no" else y),
            models_on_codes[len(labels)],
        )
        assert_same_fit(model, coded, atol=0)
        assert model.classes_.tolist() == labels
        assert model.predict(X).tolist() == [labels[code] for code in coded.predict(X)]


@pytest.mark.parametrize("partition", LAYOUTS)
def test_errors_name_the_invalid_input(fit):
    X, y = make_binary_data()
    ones = np.ones(len(y))

    def replace_one_value(values, invalid_value):
        values = values.astype(object if invalid_value is None else float)
        values[(900, 2)[: values.ndim]] = invalid_value
        return values

    for arguments, message in [
        ((X, ones), "only one class: 1"),
        ((X, y, y), "above zero hold only one class"),
        ((X, X[:, 0]), "continuous"),
        ((replace_one_value(X, np.nan), y), "X contains NaN or infinity, in column 2$"),
        ((scipy.sparse.csr_array(replace_one_value(X, np.inf)), y), "infinity, in column 2$"),
        (
            (pd.DataFrame(replace_one_value(X, -np.inf), columns=[*"abcd"]), y),
            "infinity, in column 'c'",
        ),
        ((replace_one_value(X, np.nan), y, replace_one_value(ones, 0)), "in column 2"),
        ((replace_one_value(X, 1e300), y), "too large"),
        ((X, replace_one_value(y, np.nan)), "y contains NaN"),
        ((X, replace_one_value(y, np.inf)), "y contains infinity"),
        ((X, replace_one_value(y.astype(str), None)), "y contains NaN or another missing"),
        ((X, y, replace_one_value(ones, np.nan)), "sample_weight contains NaN"),
        ((X, y, replace_one_value(ones, np.inf)), "sample_weight contains infinity"),
        ((X, y, replace_one_value(ones, -1)), "sample_weight must not be negative"),
        ((X, y, None, replace_one_value(ones, np.nan)), "offset contains NaN"),
        ((X, y, None, X), r"offset must have shape \(n,\)"),
        ((X, y[1:]), "X has 1000 rows, and y has 999"),
        ((pd.DataFrame({"town": ["a", "b"]}), [0, 1]), "column 'town'"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(*arguments)


@pytest.mark.parametrize(
    ("solver", "l1_ratio"),
    [(name, 0) for name in SOLVERS] + [(name, 1) for name in SOLVERS if "newton" not in name],
)
@pytest.mark.parametrize(
    ("row_count", "column_count", "class_count"), [(50, 4, 3), (20, 900, 2), (170_000, 2, 2)]
)
def test_nan_is_found_on_every_path(solver, l1_ratio, row_count, column_count, class_count):
    X, y = make_problem(row_count, column_count, class_count)
    X[7, 1] = np.nan
    with pytest.raises(ValueError, match=r"in column 1$"):
        LogisticRegression(solver=solver, l1_ratio=l1_ratio).fit(X, y)


@parametrize_layouts("row")
def test_a_strong_penalty_keeps_the_base_rate(fit):
    X, y = make_binary_data(intercept=-4)
    assert y.mean() == pytest.approx(0.06, abs=0.015)
    assert fit(X, y, C=0.001).predict_proba(X)[:, 1].mean() == pytest.approx(y.mean(), abs=1e-5)


@parametrize_layouts("column")
def test_the_penalty_applies_to_the_columns_as_given(fit):
    X, y = make_binary_data()
    X *= [0.01, 100, 1, 1]
    assert abs(compute_optimality_gap(fit(X, y), fit_reference(X, y), X, y)) <= 1e-6
    assert_same_fit(fit(X, y, tol=1e-10), fit_reference(X, y))


@parametrize_backends({"partition": LAYOUTS, "tol": [1e-3, 1e-10]})
def test_timestamps_and_tiny_units_do_not_stall(fit, tol):
    X, y = make_binary_data()
    baseline_loss = compute_log_loss(fit_reference(X, y), X, y)
    for span in 3600, 3e7:
        X_with_timestamps = np.column_stack(
            [X, 1.7e9 + span * np.random.default_rng(1).random(len(y))]
        )
        assert (
            compute_log_loss(fit(X_with_timestamps, y, tol=tol), X_with_timestamps, y)
            <= baseline_loss + 1e-6
        )
    assert compute_log_loss(fit(X * 1e-6, y, C=np.inf, tol=tol), X * 1e-6, y) <= baseline_loss


@parametrize_backends(
    {
        "partition": LAYOUTS,
        "storage": [np.float64, np.float32, scipy.sparse.csr_array],
        "C": [1.0, np.inf],
    }
)
def test_zero_and_constant_columns(fit, storage, C):
    X, y = make_binary_data()
    padded = storage(np.column_stack([np.zeros(len(y)), X, np.full(len(y), 123.4)]))
    model = fit(padded, y, C=C)
    baseline_loss = compute_log_loss(fit_reference(X, y, C=C), X, y)
    assert compute_log_loss(model, padded, y) == pytest.approx(baseline_loss, abs=1e-5)
    np.testing.assert_allclose(model.coef_[0, [0, -1]], 0, atol=1e-8 if C == 1 else 1e-3)


@parametrize_layouts("column")
def test_a_duplicated_column(fit):
    X, y = make_binary_data()
    doubled = np.column_stack([X, X[:, 0]])
    baseline_loss = compute_log_loss(fit_reference(X, y, C=np.inf), X, y)
    assert compute_log_loss(fit(doubled, y, C=np.inf), doubled, y) == pytest.approx(
        baseline_loss, rel=1e-6
    )
    coef = fit(doubled, y, tol=1e-10).coef_[0]
    assert coef[0] == pytest.approx(coef[-1], abs=1e-8)
    coef = fit(doubled, y).coef_[0]
    assert coef[0] == pytest.approx(coef[-1], abs=1e-3)


@parametrize_layouts("row")
def test_every_level_one_hot_without_a_penalty_keeps_small_coefficients(fit):
    rng = np.random.default_rng(0)
    levels = rng.integers(3, size=(100_000, 2))
    y = np.sort(rng.random(len(levels)) < 0.5)
    levels[y, 0] = np.maximum(levels[y, 0], rng.integers(2, size=y.sum()))
    model = fit(scipy.sparse.csr_array(np.eye(3)[levels].reshape(-1, 6)), y, C=np.inf)
    assert np.abs(model.coef_).max() < 2


@parametrize_layouts((2, 2))
def test_reaching_max_iter_warns(fit):
    with pytest.warns(ConvergenceWarning, match="max_iter=1"):
        model = fit(*make_binary_data(), max_iter=1)
    assert not model.converged_
    assert model.n_iter_.tolist() == model.history_["iteration"].tolist() == [1]


@parametrize_layouts("row")
def test_blocks_that_hold_one_class(fit):
    X, y = make_problem(class_count=3)
    order = np.argsort(y)
    assert_same_fit(fit(X[order], y[order].astype(str), tol=1e-10), fit_reference(X, y))


@parametrize_layouts("row")
def test_a_class_with_no_weight(fit):
    X, y = make_problem(class_count=3)
    model = fit(X, y, y < 2, tol=1e-6)
    binary_model = fit_reference(
        X[y < 2], y[y < 2], C=2
    )  # softmax splits each coefficient between two classes
    np.testing.assert_allclose(
        model.predict_proba(X)[:, :2], binary_model.predict_proba(X), atol=1e-4
    )


def test_more_shards_than_rows_or_columns(backend):
    X, y = np.array([[0.5], [-1.0], [2.0]]), [0, 1, 1]
    for partition, shape in ((5, 4), (3, 1)), ("column", (1, 1)):
        model = LogisticRegression(partition=partition, tol=1e-10).fit(X, y)
        assert model.partition_ == shape
        assert_same_fit(model, fit_reference(X, y))


def test_one_vs_rest_probabilities_far_from_every_class():
    model = LogisticRegression(multi_class="ovr").fit(*make_problem(50, 1, class_count=3))
    model.intercept_ = np.array([-800.0, -801, -802])
    np.testing.assert_allclose(model.predict_proba([[0]]), [[0.665, 0.245, 0.090]], atol=5e-4)


@pytest.mark.parametrize("weight", [1, 0])
@parametrize_pairs(
    {
        "solver,l1_ratio": [(s, r) for s in ("auto", "lbfgs", "liblinear") for r in (0, 1)]
        + [("newton-cg", 0)],
        "outlier": [1e6, 999_999_999, 1e20],
        "partition": [(1, 1), (2, 2)],
    }
)
def test_one_outlier_does_not_suppress_its_coefficient(
    partition, solver, l1_ratio, outlier, weight
):
    X, y = make_binary_data()
    row, weights = np.flatnonzero(y)[0], np.ones(len(y))
    weights[row] = 0  # at the optimum, this row's logit is so large that its loss is zero
    expected = LogisticRegression(l1_ratio=l1_ratio, tol=1e-8).fit(X, y, weights)
    X[row, 0], weights[row] = outlier, weight
    model = LogisticRegression(l1_ratio=l1_ratio, solver=solver, partition=partition)
    assert_same_fit(model.fit(X, y, weights), expected, atol=3e-3)


@pytest.mark.parametrize("outlier", [1e45, 1e50, 1e60])
def test_an_outlier_beyond_float32_does_not_suppress_its_coefficient(outlier):
    X, y = make_binary_data()
    row = np.flatnonzero(y)[0]
    expected = fit_reference(np.delete(X, row, axis=0), np.delete(y, row))
    X[row, 0] = outlier
    assert_same_fit(LogisticRegression().fit(X, y), expected, atol=3e-3)


@pytest.mark.parametrize("solver", ["auto", "lbfgs", "liblinear", "saga"])
def test_a_fit_that_starts_at_its_optimum_has_a_history(solver):
    model = LogisticRegression(solver=solver, l1_ratio=1, C=0.1, tol=0, warm_start=True)
    for _ in range(4):
        assert model.fit(*make_binary_data(200)).n_iter_[0] == len(model.history_) >= 1
