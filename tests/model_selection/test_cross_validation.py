"""Folds, the grid of C and the path, against scikit-learn's `LogisticRegressionCV`."""

import warnings
from contextlib import nullcontext

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, ShuffleSplit, StratifiedKFold, cross_val_score
from sklearn.multiclass import OneVsRestClassifier

from dist_logreg import LogisticRegression, LogisticRegressionCV
from dist_logreg.distributed.scatter import scatter_inputs
from dist_logreg.distributed.threads import ThreadBackend
from dist_logreg.fitting.config import build_fit_config
from dist_logreg.fitting.data import Dataset, build_problem
from dist_logreg.model_selection.folds import AssignedFolds
from tests.support import (
    LAYOUTS,
    assert_same_fit,
    compute_optimality_gap,
    fit_reference,
    make_binary_data,
    make_problem,
    parametrize_backends,
)

CS = [0.001, 0.03, 1.0, 30.0]


def fit_sklearn_search(X, y, sample_weight=None, **parameters):
    defaults = {"solver": "newton-cholesky", "l1_ratios": (0,), "scoring": "neg_log_loss"}
    tolerances = {"tol": 1e-10, "max_iter": 20_000}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = linear_model.LogisticRegressionCV(**defaults | tolerances | parameters)
        return model.fit(X, y, sample_weight)


def assert_same_search(model, expected):
    np.testing.assert_allclose(model.scores_, expected.scores_, atol=1e-4)
    assert (model.alpha_, model.l1_ratio_) == pytest.approx((expected.alpha_, expected.l1_ratio_))
    assert model.n_iter_.shape == expected.n_iter_.shape
    assert model.coefs_paths_.shape == expected.coefs_paths_.shape
    assert_same_fit(model, expected, atol=2e-3)


@parametrize_backends(
    {"partition": LAYOUTS, "class_count,scoring": [(2, "accuracy"), (3, "neg_log_loss")]}
)
def test_search_matches_sklearn(backend, partition, class_count, scoring):
    X, y = make_problem(300, 6, class_count)
    cv = StratifiedKFold(2, shuffle=True, random_state=0)
    search = {"Cs": [0.001, 0.03, 30.0], "cv": cv, "scoring": scoring}
    model = LogisticRegressionCV(partition=partition, **search).fit(X, y)
    expected = fit_sklearn_search(X, y, **search)
    assert_same_search(model, expected)
    np.testing.assert_allclose(model.coefs_paths_, expected.coefs_paths_, atol=1e-2)


@pytest.mark.parametrize("partition", LAYOUTS)
@pytest.mark.parametrize("class_count", [2, 3])
def test_elastic_net_search_matches_sklearn_saga(partition, class_count):
    X, y = make_problem(150, 6, class_count)
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    search = {"Cs": [1.0, 0.1, 5.0], "l1_ratios": [0.0, 0.5, 1.0], "cv": StratifiedKFold(2)}
    model = LogisticRegressionCV(partition=partition, **search).fit(X, y)
    assert_same_search(model, fit_sklearn_search(X, y, solver="saga", **search))


@parametrize_backends({"class_count": [2, 3], "storage": [np.asarray, scipy.sparse.csr_array]})
def test_weights_and_folds_that_overlap_or_repeat_rows(backend, class_count, storage):
    X, y = make_problem(300, 8, class_count)
    rng = np.random.default_rng(0)
    split_count = 9 if class_count == 2 else 2  # binary folds are fitted in groups of up to 8
    cv = [*ShuffleSplit(split_count, train_size=0.5, test_size=0.2, random_state=0).split(X)]
    cv.append((rng.integers(200, size=400), rng.integers(200, 300, size=100)))
    search = {"Cs": CS[1:3], "cv": cv, "class_weight": "balanced", "fit_intercept": False}
    weights = rng.exponential(size=len(y))
    model = LogisticRegressionCV(**search).fit(storage(X), y, weights)
    assert_same_search(model, fit_sklearn_search(X, y, weights, **search))


@pytest.mark.parametrize(("row_count", "column_count"), [(200_000, 5), (120, 4000)])
def test_search_matches_sklearn_with_tall_and_wide_initializations(row_count, column_count):
    X, y = make_problem(row_count, column_count)
    search = {"Cs": [1e-4, 1e-3, 1e-2, 0.1], "cv": StratifiedKFold(3)}
    solver = "newton-cholesky" if row_count > column_count else "newton-cg"
    expected = fit_sklearn_search(X, y, solver=solver, **search)
    np.testing.assert_allclose(
        LogisticRegressionCV(**search).fit(X, y).scores_, expected.scores_, atol=1e-4
    )


@pytest.mark.parametrize(
    "solver", ["gd", "lbfgs", "newton-cg", "newton-cholesky", "liblinear", "sag"]
)
def test_search_supports_every_solver(solver):
    search = {"Cs": [0.01, 1.0, np.inf][: 2 + (solver == "lbfgs")], "cv": StratifiedKFold(3)}
    model = LogisticRegressionCV(solver=solver, **search).fit(*make_binary_data())
    np.testing.assert_allclose(
        model.scores_, fit_sklearn_search(*make_binary_data(), **search).scores_, atol=1e-4
    )


def test_one_vs_rest_with_groups():
    X, y = make_problem(class_count=3)
    groups = np.arange(len(y)) // 7
    model = LogisticRegressionCV(Cs=[0.1], cv=GroupKFold(3), multi_class="ovr")
    expected = OneVsRestClassifier(
        linear_model.LogisticRegression(alpha=10, tol=1e-10, max_iter=999)
    )
    scores = cross_val_score(
        expected, X, y, groups=groups, cv=GroupKFold(3), scoring="neg_log_loss"
    )
    np.testing.assert_allclose(model.fit(X, y, groups=groups).scores_.ravel(), scores, atol=1e-4)


def test_offsets_apply_to_fits_and_scores():
    X, y = make_binary_data()
    train, test, offset = np.arange(700), np.arange(700, 1000), 1.5 * X[:, 0]
    model = LogisticRegressionCV(Cs=[1.0], cv=[(train, test), (test, train)])
    fold_model = LogisticRegression(tol=1e-8).fit(X[train, 1:], y[train], offset=offset[train])
    expected = -log_loss(y[test], fold_model.predict_proba(X[test, 1:], offset[test]))
    assert model.fit(X[:, 1:], y, offset=offset).scores_[0] == pytest.approx(expected, abs=1e-5)


@given(
    class_counts=st.lists(st.integers(1, 40), min_size=2, max_size=5),
    fold_count=st.integers(2, 6),
    chunk=st.integers(1, 30),
    partition=st.tuples(st.integers(1, 4), st.integers(1, 2)),
    seed=st.integers(0, 2**31),
)
def test_folds_are_stratified_for_any_partitioning(
    class_counts, fold_count, chunk, partition, seed
):
    y = np.random.default_rng(seed).permutation(
        np.repeat(range(len(class_counts) + 1), [*class_counts, 6])
    )
    config = build_fit_config(LogisticRegression().get_params())

    def assign_folds(X, partition):
        coordinator = scatter_inputs(ThreadBackend(2), {"X": X, "y": y}, partition)
        folds = AssignedFolds.assign_stratified(
            build_problem(coordinator, Dataset({}, None, None), config), fold_count, seed
        )
        return coordinator.layout.join_rows(coordinator.gather(folds.fold_indices))

    fold_indices = assign_folds(np.ones((len(y), 2)), (1, 1))
    np.testing.assert_array_equal(
        assign_folds(da.ones((len(y), 2), chunks=chunk), partition), fold_indices
    )
    table = np.zeros((y.max() + 1, fold_count))
    np.add.at(table, (y, fold_indices), 1)
    assert np.ptp(table, axis=1).max() <= 1
    assert np.ptp(table.sum(axis=0)) <= 1


def test_folds_depend_on_the_seed_and_data_is_loaded_once(client, tmp_path):
    X, y = make_problem(class_count=3)

    def load_rows(row_indices):
        with (tmp_path / "loads").open("a") as file:
            file.write(".")
        return X[row_indices]

    partitions = np.array_split(np.arange(len(y)), 5)
    lazy = da.concatenate(
        [da.from_delayed(dask.delayed(load_rows)(p), X[p].shape, float) for p in partitions]
    )
    first, same_seed, other_seed = (
        LogisticRegressionCV(Cs=[0.03], cv=2, random_state=seed, partition=partition)
        .fit(data, y)
        .scores_
        for data, seed, partition in [(X, 1, "column"), (lazy, 1, (2, 2)), (X, 2, "row")]
    )
    assert (tmp_path / "loads").read_text() == "....."
    np.testing.assert_allclose(first, same_seed, atol=1e-4)
    assert np.abs(first - other_seed).max() > 1e-3


@pytest.mark.parametrize("rare_count", [1, 2])
def test_class_with_fewer_rows_than_folds_is_scored_against_every_class(backend, rare_count):
    X, y = make_binary_data(200)
    y[:rare_count] = 2
    with pytest.warns(match="no training rows of class 2") if rare_count == 1 else nullcontext():
        model = LogisticRegressionCV(Cs=CS[1:3], cv=5).fit(X, y)
    assert model.predict_proba(X).shape == (200, 3)
    assert np.isfinite(model.scores_).all()
    assert compute_optimality_gap(model, fit_reference(X, y, C=model.C_), X, y, C=model.C_) <= 1e-6
    if rare_count == 2:
        splits = [*StratifiedKFold(2).split(X, y), (np.arange(150), np.arange(150, 200))]
        splitter_model = LogisticRegressionCV(Cs=CS[1:3], cv=splits).fit(X, y)
        assert_same_search(splitter_model, fit_sklearn_search(X, y, Cs=CS[1:3], cv=splits))


@pytest.mark.parametrize("partition", LAYOUTS)
@pytest.mark.parametrize(("class_count", "l1_ratio"), [(2, 1.0), (3, 0.5)])
def test_l1_grid_starts_at_the_first_nonzero_coefficient(partition, class_count, l1_ratio):
    X, y = make_problem(class_count=class_count)
    offset = np.random.default_rng(0).standard_normal(
        (len(y), 1 if class_count == 2 else class_count)
    )
    model = LogisticRegressionCV(Cs=4, l1_ratios=[l1_ratio], cv=2, partition=partition)
    first = model.fit(X, y, offset=offset).Cs_[0]
    below, above = (
        LogisticRegression(C=first * factor, l1_ratio=l1_ratio, tol=1e-8).fit(X, y, offset=offset)
        for factor in (0.999, 1.001)
    )
    assert (np.count_nonzero(below.coef_), np.count_nonzero(above.coef_)) == (0, 1)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_C_grid_is_invariant_to_column_units(l1_ratio):
    X, y = make_problem(200, 30)
    unscaled, scaled = (
        LogisticRegressionCV(l1_ratios=[l1_ratio]).fit(X * unit, y) for unit in (1, 1e-5)
    )
    np.testing.assert_allclose(scaled.scores_, unscaled.scores_, atol=1e-3)
    assert unscaled.Cs_[0] < unscaled.C_ < unscaled.Cs_[-1]


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_C_grid_covers_a_column_in_small_units(l1_ratio):
    X, y = make_binary_data(500)
    X = np.column_stack([X[:, 0], 1e4 * np.random.default_rng(1).standard_normal((500, 9))])
    reference_score = LogisticRegressionCV(Cs=[1.0], l1_ratios=[l1_ratio]).fit(X, y).scores_.mean()
    scores = LogisticRegressionCV(l1_ratios=[l1_ratio]).fit(X, y).scores_
    assert scores.mean(axis=0).max() > reference_score - 0.005


def test_fit_on_the_path_that_does_not_converge_is_reported():
    with pytest.warns(ConvergenceWarning, match="max_iter=1"):
        assert not LogisticRegressionCV(Cs=CS, max_iter=1).fit(*make_binary_data()).converged_


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"Cs": 0}, "`Cs` must be"),
        ({"Cs": 0.5}, "`Cs` must be"),
        ({"Cs": [1, -1]}, "`Cs` must be"),
        ({"l1_ratios": []}, "`l1_ratios` must be"),
        ({"l1_ratios": [2]}, "`l1_ratios` must be"),
        ({"l1_ratios": [0, 1], "solver": "newton-cg"}, "does not support a penalty with L1"),
        ({"l1_ratios": [0, 1], "penalty": "l1"}, "contradicts"),
        ({"cv": 1}, "`cv` must be"),
        ({"cv": "five"}, "`cv` must be"),
        ({"cv": 2000}, "at least 2000 rows"),
        ({"cv": []}, "no folds"),
        ({"cv": [([0, 1], [1000])]}, "pairs of rows"),
        ({"cv": [([0], [1])]}, "training rows of fold 1 hold only one class"),
        ({"cv": [(range(100), range(0))]}, "fold 1 has no test row"),
        ({"scoring": "auc"}, "`scoring` must be"),
        ({"refit": "no"}, "`refit` must be"),
        ({"penalty": None}, "no penalty to choose"),
    ],
)
def test_invalid_option_raises(parameters, message):
    with pytest.raises(ValueError, match=message):
        LogisticRegressionCV(**parameters).fit(*make_binary_data())


def test_unused_groups_and_non_finite_values_raise():
    X, y = make_binary_data()
    with pytest.raises(ValueError, match="`groups` needs a splitter"):
        LogisticRegressionCV().fit(X, y, groups=y)
    X[3, 2] = np.nan
    for Cs in 3, CS:
        with pytest.raises(ValueError, match=r"in column 2$"):
            LogisticRegressionCV(Cs=Cs).fit(X, y)


@pytest.mark.parametrize(("partition", "class_count"), [("column", 3), ((2, 2), 2)])
def test_extrapolated_starts_save_iterations_and_match_sklearn(partition, class_count, monkeypatch):
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((120, 150), density=0.1, format="csr", rng=rng)
    y = np.arange(120) % class_count
    parameters = {"Cs": np.logspace(1, 4, 5), "cv": StratifiedKFold(2), "scoring": "neg_log_loss"}
    model = LogisticRegressionCV(solver="lbfgs", tol=1e-6, partition=partition, **parameters)
    assert_same_search(model.fit(X, y), fit_sklearn_search(X, y, solver="newton-cg", **parameters))
    iteration_count = model.n_iter_.sum()
    monkeypatch.setattr("dist_logreg.model_selection.path_starts._MIN_ITERATION_COUNT", np.inf)
    assert iteration_count < model.fit(X, y).n_iter_.sum()
