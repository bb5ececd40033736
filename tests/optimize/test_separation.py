import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.exceptions import ConvergenceWarning

from dist_logreg import LogisticRegression
from tests.support import (
    LAYOUTS,
    compute_optimality_gap,
    fit_reference,
    make_binary_data,
    make_problem,
    parametrize_backends,
)


def assert_separated(X, y, column, **parameters):
    with pytest.warns(ConvergenceWarning, match=f"(?i)separation: columns? {column}"):
        model = LogisticRegression(C=np.inf, **parameters).fit(X, y)
    assert not model.converged_
    assert np.isfinite(model.coef_).all()


def append_indicator(X, row_indices):
    return pd.DataFrame(X).add_prefix("x").assign(flag=np.isin(np.arange(len(X)), row_indices))


@parametrize_backends({"partition": LAYOUTS, "flagged_count": [1, 30, 1000]})
def test_indicator_set_only_on_positive_rows_is_reported(backend, partition, flagged_count):
    X, y = make_binary_data()
    assert_separated(
        append_indicator(X, np.flatnonzero(y)[:flagged_count]), y, "'flag'", partition=partition
    )


@pytest.mark.parametrize(
    "solver", ["auto", "gd", "lbfgs", "newton-cg", "newton-cholesky", "liblinear", "saga"]
)
@pytest.mark.parametrize("multi_class", ["multinomial", "ovr"])
def test_indicator_absent_from_one_class_is_reported(solver, multi_class):
    X, y = make_problem(600, 3, class_count=3)
    frame = append_indicator(X, np.flatnonzero(y)[:60])
    assert_separated(frame, y, "'flag'", solver=solver, multi_class=multi_class)


@pytest.mark.parametrize("storage", [np.asarray, scipy.sparse.csr_array])
def test_rare_indicator_among_many_rows_is_reported(storage):
    X, y = make_binary_data(200_000)
    assert_separated(storage(append_indicator(X, np.flatnonzero(y)[:3]).to_numpy(float)), y, 4)


def test_jointly_separating_columns_are_reported():
    X, _ = make_binary_data()
    assert_separated(X, X[:, 1] > X[:, 3], "[13], [13] ")


def test_large_outlier_is_not_reported_as_separation():
    X, y = make_binary_data()
    X[np.flatnonzero(y)[0], 0] = 1e5
    model = LogisticRegression(C=np.inf).fit(X, y)
    assert compute_optimality_gap(model, fit_reference(X, y, C=np.inf), X, y, C=np.inf) <= 1e-6


def test_penalized_fit_of_separated_data_converges():
    X, _ = make_binary_data()
    y = X[:, 0] > 0
    assert (
        compute_optimality_gap(
            LogisticRegression(C=1e4).fit(X, y), fit_reference(X, y, C=1e4), X, y, C=1e4
        )
        <= 1e-6
    )
