"""The shortcuts of L-BFGS on wide sparse data: merged columns, and Newton's step length."""

from unittest import mock

import numpy as np
import pytest
import scipy.sparse

from dist_logreg import LogisticRegression, LogisticRegressionCV
from dist_logreg.optimize.preconditioners import config, row_sum_direction
from dist_logreg.optimize.solvers import lbfgs, line_search, merged_columns
from tests.support import LAYOUTS, assert_optimal, compute_optimality_gap


def make_documents(class_count, row_count=150, column_count=3000, dtype=float):
    """Return signed word counts, in which most columns have one entry or none."""
    rng = np.random.default_rng(0)
    rows = np.repeat(np.arange(row_count), 30)
    columns = (column_count ** rng.random(len(rows))).astype(int)
    values = rng.choice([-1, 1, 1, 3], len(rows)).astype(dtype)
    X = scipy.sparse.csr_array((values, (rows, columns)), (row_count, column_count))
    logits = X @ rng.standard_normal((column_count, class_count))
    return X, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


@pytest.fixture
def expand_spy():
    problem = merged_columns._MergedProblem
    with (
        mock.patch.object(merged_columns, "_MIN_COEFFICIENTS", 0),
        mock.patch.object(problem, "expand_theta", autospec=True, side_effect=problem.expand_theta),
    ):
        yield problem.expand_theta


@pytest.mark.parametrize("partition", LAYOUTS)
@pytest.mark.parametrize(("class_count", "dtype"), [(4, np.float32), (3, float)])
def test_merged_columns_give_the_optimum(expand_spy, partition, class_count, dtype):
    X, y = make_documents(class_count, dtype=dtype)
    model = LogisticRegression(partition=partition, tol=1e-7, warm_start=True).fit(X, y)
    assert expand_spy.called
    assert_optimal(model, X, y, 1.0, 0.0, atol=1e-5)
    assert len(model.fit(X, y).history_) <= 2


def test_merged_columns_give_the_optimum_on_a_cluster(expand_spy, client):
    X, y = make_documents(3, column_count=60_000)
    model = LogisticRegression(partition="row", tol=1e-7).fit(X, y)
    assert expand_spy.called
    assert_optimal(model, X, y, 1.0, 0.0, atol=1e-5)


def test_merged_columns_do_not_change_cross_validation_scores():
    X, y = make_documents(2)
    search = LogisticRegressionCV(Cs=[0.1, 1], cv=2, tol=1e-6)
    expected = search.fit(X, y).scores_
    with mock.patch.object(merged_columns, "_MIN_COEFFICIENTS", 0):
        np.testing.assert_allclose(search.fit(X, y).scores_, expected, atol=1e-5)


@pytest.mark.parametrize("partition", LAYOUTS)
@pytest.mark.parametrize("outlier", [1, 1e12])
def test_newton_step_lengths_reach_the_optimum(partition, outlier):
    X, y = make_documents(3, column_count=1500)
    X.data[0] *= outlier
    offset = np.random.default_rng(0).standard_normal((len(y), 3))
    options = {"C": 100, "partition": partition}
    expected = LogisticRegression(**options, tol=1e-5).fit(X, y, offset=offset)
    function = line_search._compute_newton_length
    with (
        mock.patch.object(config, "_MAX_LINE_CURVATURE_PASSES", np.inf),
        mock.patch.object(line_search, function.__name__, side_effect=function) as spy,
    ):
        model = LogisticRegression(**options).fit(X, y, offset=offset)
    assert spy.called
    assert compute_optimality_gap(model, expected, X, y, C=100, offset=offset) <= 1e-6


def make_hashed_rows(class_count, row_count=3000, column_count=2000):
    """Return rows of 20 ones in frequent and rare columns, so that their sums are constant."""
    rng = np.random.default_rng(0)
    rows = np.repeat(np.arange(row_count), 20)
    columns = (column_count ** rng.random(len(rows))).astype(int)
    X = scipy.sparse.csr_array((np.full(len(rows), 0.3), (rows, columns)))
    logits = X @ rng.standard_normal((X.shape[1], class_count))
    return X, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


@pytest.mark.parametrize("class_count", [2, 5])
def test_row_sum_correction_saves_iterations(class_count):
    X, y = make_hashed_rows(class_count)
    uncorrected = LogisticRegression(tol=1e-5).fit(X, y)
    with mock.patch.object(row_sum_direction, "_MIN_NNZ", 0):
        model = LogisticRegression(tol=1e-5).fit(X, y)
    assert len(model.history_) < len(uncorrected.history_)
    assert_optimal(model, X, y, 1.0, 0.0, atol=1e-3)


def test_history_starts_short_and_grows_to_its_capacity():
    table, pair_counts = lbfgs._DotProductTable(capacity=4, min_pair_count=0), []
    for _ in range(100):
        slot, _ = table.reserve_slot()
        table.slots.append(slot)
        pair_counts.append(len(set(table.slots)))
    assert pair_counts == [1] + [2] * 8 + [3] * 20 + [4] * 71
