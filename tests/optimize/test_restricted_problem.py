"""Empty columns are excluded from the iterations, without changing the result."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from dist_logreg import LogisticRegression, LogisticRegressionCV
from tests.support import LAYOUTS, assert_optimal, fit_reference, make_problem

COLUMN_COUNT = 1 << 16


def insert_empty_columns(X, column_indices):
    compact = scipy.sparse.csr_array(X)
    return scipy.sparse.csr_array(
        (compact.data, column_indices[compact.indices], compact.indptr), (len(X), COLUMN_COUNT)
    )


def draw_column_indices(count, seed=0, index_limit=COLUMN_COUNT):
    return np.sort(np.random.default_rng(seed).choice(index_limit, count, replace=False))


@settings(max_examples=20)
@given(
    class_count=st.integers(2, 3),
    partition=st.sampled_from(LAYOUTS),
    solver=st.sampled_from(["auto", "lbfgs", "liblinear"]),
    fit_intercept=st.booleans(),
    index_limit=st.sampled_from([40, COLUMN_COUNT]),
    seed=st.integers(0, 99),
)
def test_empty_columns_do_not_change_the_fit(
    class_count, partition, solver, fit_intercept, index_limit, seed
):
    X, y = make_problem(120, 15, class_count, density=0.4, seed=seed)
    column_indices, options = (
        draw_column_indices(15, seed, index_limit),
        {"fit_intercept": fit_intercept},
    )
    model = LogisticRegression(partition=partition, solver=solver, tol=1e-7, **options)
    model.fit(insert_empty_columns(X, column_indices), y)
    expected = fit_reference(X, y, **options)
    np.testing.assert_allclose(model.coef_[:, column_indices], expected.coef_, atol=1e-5)
    np.testing.assert_allclose(model.intercept_, expected.intercept_, atol=1e-5)
    assert not np.delete(model.coef_, column_indices, axis=1).any()


def test_empty_columns_are_not_sent_to_workers(client):
    X, y = make_problem(200, 15, density=0.4)
    wide = insert_empty_columns(X, draw_column_indices(15))
    model = LogisticRegression(partition="row", tol=1e-8).fit(wide, y)
    assert_optimal(model, wide, y, 1.0, 0.0, atol=1e-5)
    assert model.history_["bytes"].diff().max() < COLUMN_COUNT / 8


def test_warm_start_zeroes_columns_that_became_empty():
    X, y = make_problem(200, 15, density=0.4)
    model = LogisticRegression(warm_start=True, tol=1e-8).fit(
        insert_empty_columns(X, draw_column_indices(15)), y
    )
    moved = insert_empty_columns(X, draw_column_indices(15, seed=1))
    assert_optimal(model.fit(moved, y), moved, y, 1.0, 0.0, atol=1e-5)


def test_empty_columns_do_not_change_cross_validation_scores():
    X, y = make_problem(200, 15, density=0.4)
    search = LogisticRegressionCV(Cs=[0.01, 1, 100], cv=3, tol=1e-7)
    expected_scores = search.fit(X, y).scores_
    np.testing.assert_allclose(
        search.fit(insert_empty_columns(X, draw_column_indices(15)), y).scores_,
        expected_scores,
        atol=1e-5,
    )


def test_nan_is_reported_with_its_original_column_index():
    X, y = make_problem(200, 15, density=0.4)
    X[7, 9], column_indices = np.nan, draw_column_indices(15)
    with pytest.raises(ValueError, match=rf"\b{column_indices[9]}\b"):
        LogisticRegression().fit(insert_empty_columns(X, column_indices), y)


@pytest.mark.parametrize("partition", LAYOUTS)
def test_all_zero_matrix_gives_the_intercept_only_model(partition):
    y = np.arange(40) < 10
    model = LogisticRegression(partition=partition).fit(
        scipy.sparse.csr_array((40, COLUMN_COUNT)), y
    )
    assert model.intercept_ == pytest.approx(np.log(1 / 3))
    assert not model.coef_.any()
