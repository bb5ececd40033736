"""Without a penalty, a float32 column that is a sum of others fits as it does in float64."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.model_selection import KFold

from dist_logreg import LogisticRegression, LogisticRegressionCV, train
from tests.support import compute_optimality_gap, fit_reference, make_binary_data, make_problem


def append_sum(X, dtype):
    X = X.astype(dtype)
    return np.column_stack([X, X[:, 0] + X[:, 1] - X[:, 2]])


@pytest.mark.parametrize("storage", [np.asarray, scipy.sparse.csr_array, np.float64])
@pytest.mark.parametrize("partition", ["row", (1, 5), (2, 2)], ids=str)
@pytest.mark.parametrize(("class_count", "mean"), [(2, 0), (2, 1000), (3, 5)])
def test_rounded_sum_column_does_not_inflate_the_coefficients(
    storage, partition, class_count, mean
):
    X, y = make_problem(500, 4, class_count)
    summed = append_sum(X + mean, np.float32)
    model = LogisticRegression(C=np.inf, partition=partition).fit(storage(summed), y)
    expected = fit_reference(X, y, C=np.inf)
    assert np.abs(model.coef_).max() < 3 * np.abs(expected.coef_).max()
    np.testing.assert_allclose(model.predict_proba(summed), expected.predict_proba(X), atol=2e-3)


@pytest.mark.parametrize("mean", [0, 1000])
def test_a_table_has_the_standard_errors_of_float64(backend, mean):
    X, y = make_binary_data()
    summaries = []
    for dtype in np.float32, np.float64:
        frame = pd.DataFrame(append_sum(X + mean, dtype)).add_prefix("x").assign(y=y)
        with pytest.warns(UserWarning, match="Collinearity.*'x0', 'x1', 'x2', 'x4'"):
            summaries.append(train(frame, "y", C=np.inf, standard_errors=True).summary())
    single, double = summaries
    np.testing.assert_allclose(single["std_error"], double["std_error"], rtol=1e-3)
    assert single["coef"][1:].abs().max() < 5


def test_a_difference_above_the_rounding_is_fitted():
    Z, y = make_binary_data()
    X = np.column_stack([Z[:, 3], Z[:, 3] + 1e-5 * Z[:, 0], 1e9 + 100 * Z[:, 1]]).astype(np.float32)
    model, X = LogisticRegression(C=np.inf).fit(X, y), X.astype(float)
    decorrelated = np.column_stack([X[:, 0], 1e5 * (X[:, 1] - X[:, 0]), (X[:, 2] - 1e9) / 100])
    expected = fit_reference(decorrelated, y, C=np.inf).predict_proba(decorrelated)
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=2e-3)


def test_a_column_that_differs_in_rows_outside_the_sample_is_fitted():
    X, y = make_binary_data(50_000)
    X = append_sum(X, np.float32)
    X[[11, 222, 3333], -1] += 1
    y[[11, 222, 3333]] = 1, 1, 0
    model, X = LogisticRegression(C=np.inf).fit(X, y), X.astype(float)
    assert compute_optimality_gap(model, fit_reference(X, y, C=np.inf), X, y, C=np.inf) <= 1e-6


@pytest.mark.parametrize("row_count", [1, 25])
def test_a_shared_outlier_does_not_make_columns_equal(row_count):
    X, y = make_binary_data(500)
    X = X.astype(np.float32)
    X[:row_count, :2] = 999_999_999
    model, X = LogisticRegression(C=np.inf).fit(X, y), X.astype(float)
    assert (
        compute_optimality_gap(model, LogisticRegression(C=1e6).fit(X, y), X, y, C=np.inf) <= 1e-6
    )


def test_rounded_sum_of_heavy_tailed_columns_is_detected():
    X, y = make_binary_data(5000)
    model = LogisticRegression(C=np.inf).fit(append_sum(np.exp(2 * X), np.float32), y)
    assert np.abs(model.coef_).max() < 2


def test_rounded_columns_are_detected_separately_for_each_fold():
    X, y = make_binary_data(500)
    X = append_sum(X, np.float32)
    X[:100, -1] += y[:100] + np.random.default_rng(0).standard_normal(100)
    model = LogisticRegressionCV(Cs=[np.inf], cv=KFold(5)).fit(X, y)
    X = X.astype(float)
    assert compute_optimality_gap(model, fit_reference(X, y, C=np.inf), X, y, C=np.inf) <= 1e-6


def test_float64_columns_may_differ_by_less_than_float32_rounding():
    Z, y = make_binary_data()
    other_columns = Z[:, 1].astype(np.float32), np.full(len(y), 1e9)
    X = np.column_stack([Z[:, 3], Z[:, 3] + 1e-8 * Z[:, 0], *other_columns])
    expected = fit_reference(Z[:, [0, 1, 3]], y, C=np.inf).predict_proba(Z[:, [0, 1, 3]])
    probabilities = LogisticRegression(C=np.inf).fit(X, y).predict_proba(X)
    np.testing.assert_allclose(probabilities, expected, atol=2e-3)
