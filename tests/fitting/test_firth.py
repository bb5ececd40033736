"""Firth's likelihood, against a direct minimization and the closed form of a 2 × 2 table."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning

from dist_logreg import LogisticRegression, load, train
from tests.support import LAYOUTS, make_binary_data, make_problem

pytestmark = pytest.mark.filterwarnings("error")


def build_estimator(**parameters):
    return LogisticRegression(C=np.inf, firth=True, **parameters)


def compute_information(theta, design, weights, offset):
    h = expit(design @ theta + offset)
    return design.T * (weights * h * (1 - h)) @ design


def minimize_directly(design, y, weights=1.0, offset=0.0):
    def compute_objective(theta):
        logits = design @ theta + offset
        log_determinant = np.linalg.slogdet(compute_information(theta, design, weights, offset))[1]
        return np.sum(weights * (np.logaddexp(0, logits) - y * logits)) - log_determinant / 2

    return minimize(compute_objective, np.zeros(design.shape[1]), jac="3-point", tol=1e-8).x


def get_theta(model):
    return np.append(model.intercept_, model.coef_)


@pytest.mark.parametrize("partition", LAYOUTS)
def test_separated_fit_matches_direct_minimization(client, partition):
    (X, y), rng = make_binary_data(150), np.random.default_rng(0)
    X[:, 3] = y * (np.arange(len(y)) < 20)
    weights, offset = rng.integers(0, 3, len(y)), rng.standard_normal(len(y))
    model = build_estimator(partition=partition, standard_errors=True).fit(X, y, weights, offset)
    design = np.column_stack([np.ones(len(y)), X])
    expected = minimize_directly(design, y, weights, offset)
    assert_allclose(get_theta(model), expected, atol=1e-4)
    covariance = np.linalg.inv(compute_information(expected, design, weights, offset))
    assert_allclose(model.summary().std_error, np.sqrt(covariance.diagonal()), rtol=1e-4)


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(1, 4), st.booleans(), st.booleans())
def test_completely_separated_fits_match_direct_minimization(seed, width, is_sparse, has_intercept):
    X = np.random.default_rng(seed).standard_normal((30, width))
    y = (X.sum(axis=1) > 0) * 1
    model = build_estimator(fit_intercept=has_intercept)
    model.fit(scipy.sparse.csr_array(X) if is_sparse else X, y)
    design = np.column_stack([np.ones(len(y)), X])[:, not has_intercept :]
    assert_allclose(get_theta(model)[not has_intercept :], minimize_directly(design, y), atol=1e-3)


def test_trials_of_a_two_by_two_table_get_half_a_count_each():
    model = build_estimator().fit([[0.0], [1.0]], [3, 12], trials=[10, 12])
    logits = np.log([3.5 / 7.5, 12.5 / 0.5])
    assert_allclose(get_theta(model), [logits[0], logits[1] - logits[0]], atol=1e-5)


def test_fit_is_invariant_to_scales_and_collinear_columns():
    X, y = make_binary_data(60)
    expected = build_estimator().fit(X, y).decision_function(X)
    moved = np.column_stack([X * [1e-6, 1e5, 1e6, 1] + [0, 0, 1.7e9, 0], X[:, 0] - X[:, 3]])
    with pytest.warns(UserWarning, match="Collinearity.*columns 0, 3, 4"):
        model = build_estimator(standard_errors=True).fit(moved, y)
    assert_allclose(model.decision_function(moved), expected, atol=1e-4)


def test_table_resumes_from_a_checkpoint_and_is_saved(tmp_path, monkeypatch):
    X, y = make_binary_data(200)
    frame = pd.DataFrame({"x": 1 + 2 * X[:, 0], "g": np.where(y * (X[:, 1] > 0), "b", "a"), "y": y})
    with pytest.warns(ConvergenceWarning, match="Separation.*`firth=True`"):
        train(frame, "y", C=np.inf)
    options = {"C": np.inf, "firth": True, "threshold": "f1", "checkpoint": tmp_path / "checkpoint"}
    with monkeypatch.context() as patch:
        patch.setattr("dist_logreg.fitting.search._choose_threshold", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(frame, "y", **options)
    train(frame, "y", **options).save(tmp_path / "model")
    expected = minimize_directly(np.column_stack([np.ones(len(y)), frame.x, frame.g == "b"]), y)
    assert_allclose(get_theta(load(tmp_path / "model")), expected, atol=1e-3)


def test_max_iter_warns_and_a_warm_start_continues():
    X, y = make_binary_data(100)
    with pytest.warns(ConvergenceWarning, match="firth reached `max_iter=2`"):
        model = build_estimator(max_iter=2, warm_start=True).fit(X, y)
    expected = build_estimator().fit(X, y)
    assert model.set_params(max_iter=100).fit(X, y).n_iter_ < expected.n_iter_
    assert_allclose(model.coef_, expected.coef_, atol=1e-4)


def test_invalid_input_raises():
    with pytest.raises(ValueError, match="`firth=True` needs two classes, but there are 3"):
        build_estimator().fit(*make_problem(class_count=3))
    with pytest.raises(ValueError, match="limit is 8,000"):
        build_estimator().fit(np.ones((2, 8000)), [0, 1])
    with pytest.raises(ValueError, match="NaN or infinity, in column 1"):
        build_estimator().fit([[0, np.nan], [1, 2], [3, 1]], [0, 1, 0])
