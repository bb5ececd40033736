"""Fits that iterate on the 16-bit copy of X, or start from a subspace of its row space."""

import numpy as np
import pytest

from dist_logreg import LogisticRegression
from dist_logreg.optimize import quantization
from dist_logreg.optimize.solvers import initialization, rounded_search
from tests.support import (
    compute_objective,
    compute_optimality_gap,
    fit_reference,
    make_problem,
    parametrize_layouts,
)


@pytest.fixture(autouse=True)
def shortcut_calls(monkeypatch):
    """Enable both shortcuts on small data, and record the names of those that run."""
    monkeypatch.setattr(quantization, "_MIN_SHARD_NNZ", 0)
    monkeypatch.setattr(quantization, "_MIN_COLUMN_COUNT", 0)
    monkeypatch.setattr(initialization, "_MIN_SUBSPACE_GRAM_PASSES", 0)
    calls = []

    def record_calls(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: calls.append(name) or function(*args))

    record_calls(rounded_search, "quantize_objective")
    record_calls(initialization, "solve_in_subspace")
    record_calls(initialization, "_solve_in_row_space")
    return calls


def _set_entry(X, value):
    X[3, 5] = value
    return X


TRANSFORMS = {
    "column-major": np.asfortranarray,
    "float32": lambda X: X.astype(np.float32),
    "unscaled": lambda X: X * np.geomspace(0.01, 100, X.shape[1]),
    "low-rank": lambda X: X[:, :40] @ X[:40] / 20,
    "repeated-rows": lambda X: X[np.arange(len(X)) % (len(X) // 2)],
    "constant-columns": lambda X: X * (np.arange(X.shape[1]) % 3 > 0) + 0.1,
    "outlier": lambda X: _set_entry(X, 20_000),
}


@parametrize_layouts("row", "column")
def test_subspace_start_is_already_optimal(backend, partition, shortcut_calls):
    X, y = make_problem(90, 500)
    weights = np.random.default_rng(0).integers(4, size=len(y))
    model = LogisticRegression(C=0.1, partition=partition).fit(X, y, weights)
    optimum = fit_reference(X, y, weights, C=0.1)
    assert compute_optimality_gap(model, optimum, X, y, C=0.1, sample_weight=weights) < 1e-6
    assert shortcut_calls == ["solve_in_subspace"]
    assert model.n_iter_[0] <= 3


@parametrize_layouts("row", "column")
def test_fit_on_the_copy_ends_with_exact_passes(backend, partition, shortcut_calls):
    X, y = make_problem(500, 400)
    model = LogisticRegression(C=0.1, partition=partition).fit(X, y)
    assert compute_optimality_gap(model, fit_reference(X, y, C=0.1), X, y, C=0.1) < 1e-6
    assert shortcut_calls == ["quantize_objective"]
    expected_objective = compute_objective(model, X, y, C=0.1)
    assert model.history_.objective.iloc[-1] == pytest.approx(expected_objective, rel=1e-11)


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("shape", [(90, 300), (400, 300)])
def test_irregular_data_reaches_the_optimum(shape, name):
    X, y = make_problem(*shape)
    X = TRANSFORMS[name](X)
    model, exact_X = LogisticRegression().fit(X, y), X.astype(np.float64)
    assert compute_optimality_gap(model, fit_reference(exact_X, y), exact_X, y) < 1e-6


@pytest.mark.parametrize("shape", [(90, 300), (400, 300)])
def test_tight_tolerance_without_an_intercept(shape):
    X, y = make_problem(*shape)
    model = LogisticRegression(tol=1e-8, fit_intercept=False).fit(X, y)
    expected = fit_reference(X, y, fit_intercept=False)
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_wide_data_that_is_not_finite_is_refused(value):
    X, y = make_problem(90, 300)
    with pytest.raises(ValueError, match=r"NaN|infinity"):
        LogisticRegression().fit(_set_entry(X, value), y)


def test_wide_fit_converges_if_float32_products_overflow():
    X, y = make_problem(40, 400)
    expected = LogisticRegression(C=0.01, tol=1e-6).fit(X, y)
    model = LogisticRegression(C=0.01 / 1e40).fit(X * 1e20, y)
    np.testing.assert_allclose(model.coef_ * 1e20, expected.coef_, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_copy_does_not_delay_the_proof_under_a_weak_penalty(dtype, monkeypatch):
    X, y = make_problem(6000, 130)
    model, X = LogisticRegression(C=1e6), X.astype(dtype)
    iteration_count = model.fit(X, y).n_iter_[0]
    monkeypatch.setattr(quantization, "_MIN_SHARD_NNZ", np.inf)
    assert iteration_count <= model.fit(X, y).n_iter_[0] + 1
