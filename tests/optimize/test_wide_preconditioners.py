"""Acceleration for data too wide for a full Hessian: low rank, damping and one-hot sets."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from dist_logreg import LogisticRegression
from dist_logreg.optimize.one_hot import OneHotSets
from dist_logreg.optimize.preconditioners import schedule, smooth
from dist_logreg.optimize.preconditioners.config import configure_low_rank
from tests.support import LAYOUTS, assert_same_fit, fit_reference


def make_low_rank_problem(row_count, column_count, class_count=2, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, 6)) @ rng.standard_normal((6, column_count))
    X += rng.standard_normal((row_count, column_count))
    logits = X @ rng.standard_normal((column_count, class_count)) / column_count**0.5
    return X / 3, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def force_low_rank(patch):
    def list_candidates(self):
        return [replace(configure_low_rank(self._costs), passes=5)]

    patch.setattr(schedule.SmoothSchedule, "_list_candidates", list_candidates)
    patch.setattr(schedule.OperationCosts, "is_tiny", False)


@pytest.mark.parametrize("partition", LAYOUTS)
def test_low_rank_term_halves_the_iteration_count(partition):
    X, y = make_low_rank_problem(900, 1200)
    model = LogisticRegression(partition=partition).fit(X, y)
    baseline = LogisticRegression(partition=partition, solver="lbfgs").fit(X, y)
    assert model.n_iter_[0] < baseline.n_iter_[0] / 2
    assert model.history_["objective"].iloc[-1] == pytest.approx(
        baseline.history_["objective"].iloc[-1]
    )


@settings(max_examples=15)
@given(
    column_count=st.sampled_from([1, 5, 60]),
    class_count=st.integers(2, 3),
    partition=st.sampled_from(LAYOUTS),
    fit_intercept=st.booleans(),
    seed=st.integers(0, 99),
)
def test_low_rank_term_preserves_the_optimum(
    column_count, class_count, partition, fit_intercept, seed
):
    X, y = make_low_rank_problem(90, column_count, class_count, seed)
    X = np.column_stack([X * np.logspace(-1, 1, column_count), X[:, 0], np.ones(90), np.zeros(90)])
    with pytest.MonkeyPatch.context() as patch:
        force_low_rank(patch)
        model = LogisticRegression(tol=1e-9, partition=partition, fit_intercept=fit_intercept)
        assert_same_fit(model.fit(X, y), fit_reference(X, y, fit_intercept=fit_intercept))


def test_low_rank_term_on_workers(client, monkeypatch):
    X, y = make_low_rank_problem(90, 60, class_count=3)
    force_low_rank(monkeypatch)
    assert_same_fit(LogisticRegression(tol=1e-9, partition=(2, 2)).fit(X, y), fit_reference(X, y))


@pytest.mark.parametrize("partition", ["row", "column"])
def test_damping_reduces_iterations_if_columns_outnumber_rows(monkeypatch, partition):
    rng = np.random.default_rng(0)
    coordinates = np.repeat(np.arange(1000), 100), (20_000 ** rng.random(100_000)).astype(int)
    X, y = scipy.sparse.csr_array((rng.random(100_000), coordinates)), rng.integers(2, size=1000)
    model = LogisticRegression(C=1000, partition=partition).fit(X, y)
    monkeypatch.setattr(smooth, "_damp_diagonal", lambda objective, factor, weights: factor)
    baseline = LogisticRegression(C=1000, partition=partition).fit(X, y)
    assert model.n_iter_[0] < 0.9 * baseline.n_iter_[0]
    assert model.history_["objective"].iloc[-1] == pytest.approx(
        baseline.history_["objective"].iloc[-1]
    )


@pytest.mark.parametrize("partition", LAYOUTS)
def test_one_hot_sets_are_detected_and_reduce_iterations(monkeypatch, partition):
    rng, detected, from_ranges = np.random.default_rng(0), [], OneHotSets.from_ranges
    first, second, third = (np.eye(size)[rng.integers(size, size=6000)] for size in (3, 150, 200))
    incomplete_set = np.eye(4)[rng.integers(4, size=6000)]
    incomplete_set[17] = 0
    column_groups = (
        rng.standard_normal((6000, 2)),
        incomplete_set,
        first,
        second,
        rng.random((6000, 1)) < 0.5,
        third,
    )
    X = scipy.sparse.csr_array(np.hstack(column_groups))
    y = X @ rng.standard_normal(360) + rng.logistic(size=6000) > 0
    model = LogisticRegression(partition=partition, solver="lbfgs", tol=1e-9)
    monkeypatch.setattr(
        OneHotSets,
        "from_ranges",
        lambda coordinator, sets: detected.extend(sets) or from_ranges(coordinator, sets),
    )
    iteration_count = model.fit(X, y).n_iter_[0]
    assert detected == [range(6, 9), range(9, 159), range(160, 360)]
    assert_same_fit(model, fit_reference(X, y))
    monkeypatch.setattr(OneHotSets, "detect_in_matrix", lambda *_: None)
    assert iteration_count < 0.7 * model.fit(X, y).n_iter_[0]
