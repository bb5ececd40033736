"""Resampling, scores and decision thresholds for imbalanced classes."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import linear_model
from sklearn.metrics import f1_score, recall_score
from sklearn.model_selection import GridSearchCV, StratifiedKFold

from dist_logreg import LogisticRegression, LogisticRegressionCV, load, metrics, train
from dist_logreg.model_selection import folds, held_out
from tests.support import LAYOUTS, assert_same_fit, fit_reference, make_binary_data, make_problem
from tests.table_support import assert_same_model, make_customers


@pytest.mark.parametrize("class_count", [2, 3])
def test_oversampling_equals_a_fit_to_repeated_rows(class_count):
    X, y = make_problem(2000, 4, class_count)
    class_counts = [240, 80, 40][:class_count]
    row_indices = np.concatenate(
        [np.flatnonzero(y == k)[:size] for k, size in enumerate(class_counts)]
    )
    copies = 240 // np.array(class_counts)
    model = LogisticRegression(resample="over", tol=1e-10).fit(X[row_indices], y[row_indices])
    repeated = row_indices.repeat(copies[y[row_indices]])
    expected, log_rates = fit_reference(X[repeated], y[repeated]), np.log(copies)
    expected.intercept_ -= log_rates[1] if class_count == 2 else log_rates - log_rates.mean()
    assert_same_fit(model, expected)


@pytest.mark.parametrize("resample", ["under", "over"])
@pytest.mark.parametrize("ratio", [1, 0.2])
def test_resampled_probabilities_stay_calibrated(resample, ratio):
    X, y = make_binary_data(100_000, intercept=-5)
    model = LogisticRegression(resample=resample, resample_ratio=ratio).fit(X, y)
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(y.mean(), rel=0.1)
    assert_allclose([*model.intercept_, *model.coef_[0]], [-5, 1.5, -1, 0.5, 0], atol=0.15)


def test_sample_depends_on_the_seed_and_not_on_the_layout(backend):
    X, y = make_binary_data(intercept=-3)
    X, y = X[np.argsort(y)], np.sort(y)

    def fit_undersampled(seed, partition="auto", **options):
        options |= {"resample": "under", "random_state": seed, "tol": 1e-9}
        return LogisticRegression(partition=partition, **options).fit(X, y)

    expected = fit_undersampled(1)
    for partition in LAYOUTS:
        assert_same_fit(fit_undersampled(1, partition), expected)
    assert_same_fit(fit_undersampled(1, solver="saga"), expected, atol=1e-5)
    assert np.abs(fit_undersampled(2).coef_ - expected.coef_).max() > 0.01


def test_folds_are_scored_without_resampling():
    X, y = make_binary_data(5000, intercept=-3)
    plain, over = (
        LogisticRegressionCV(Cs=[1.0], resample=resample).fit(X, y) for resample in (None, "over")
    )
    assert_allclose(over.scores_, plain.scores_, rtol=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resample": "smote"}, "`resample` must be"),
        ({"resample_ratio": 0.5}, "no effect"),
        ({"resample": "over", "class_weight": "balanced"}, "mutually exclusive"),
        ({"resample": "over", "fit_intercept": False}, "fit_intercept"),
        ({"resample": "over", "multi_class": "ovr"}, "ovr"),
    ],
)
def test_invalid_resampling_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        LogisticRegression(**options).fit(*make_problem(class_count=3))


@pytest.mark.parametrize(
    ("class_count", "partition", "scoring"),
    [(2, "row", name) for name in ("roc_auc", "average_precision", "f1", "neg_brier_score")]
    + [(2, (2, 2), "roc_auc"), (2, "column", "recall"), (3, "row", "roc_auc_ovr_weighted")]
    + [(3, "column", name) for name in ("f1_macro", "balanced_accuracy", "precision_weighted")],
)
def test_cross_validation_scores_match_grid_search(request, class_count, partition, scoring):
    if scoring in ("roc_auc", "f1_macro", "neg_brier_score"):  # one score of each kind of sum
        request.getfixturevalue("client")
    (X, y), Cs = make_problem(200, 4, class_count), [0.01, 1]
    options = {"cv": StratifiedKFold(2), "scoring": scoring}
    model = LogisticRegressionCV(Cs=Cs, tol=1e-9, partition=partition, **options).fit(X, y)
    sklearn_model = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12)
    results = (
        GridSearchCV(sklearn_model, {"alpha": np.reciprocal(Cs)}, **options).fit(X, y).cv_results_
    )
    assert_allclose(
        model.scores_[:, 0], [results[f"split{k}_test_score"] for k in range(2)], atol=1e-7
    )


def test_score_that_is_undefined_for_the_classes_raises():
    with pytest.raises(ValueError, match="use `scoring='f1_macro'`"):
        LogisticRegressionCV(scoring="f1").fit(*make_problem(class_count=3))
    with pytest.raises(ValueError, match="only one class"):
        LogisticRegressionCV(Cs=[1.0], scoring="roc_auc").fit(
            make_binary_data(50)[0], np.arange(50) < 3
        )


@pytest.mark.parametrize("cv", [None, 3])
@pytest.mark.parametrize("partition", ["row", "column"])
def test_threshold_is_selected_on_held_out_rows(monkeypatch, cv, partition):
    X, y = make_binary_data(intercept=-2)
    frame, recorded_folds = pd.DataFrame(X).assign(y=y), []

    def record_folds(problem, assigned_folds: folds.AssignedFolds, coefficients):
        recorded_folds.append(
            problem.coordinator.layout.join_rows(
                problem.coordinator.gather(assigned_folds.fold_indices)
            )
        )
        return held_out.compute_out_of_fold_curve(problem, assigned_folds, coefficients)

    monkeypatch.setattr("dist_logreg.fitting.search.compute_out_of_fold_curve", record_folds)
    options = {"C": 0.1, "scale": "none", "tol": 1e-9, "cv": cv, "partition": partition}
    model = train(frame, "y", threshold="f1", **options)
    [fold_indices], p = recorded_folds, np.full(len(y), np.nan)
    for fold in range(cv or 1):
        fitted = fit_reference(X[fold_indices != fold], y[fold_indices != fold], C=0.1)
        p[fold_indices == fold] = fitted.predict_proba(X[fold_indices == fold])[:, 1]
    y, p = y[np.isfinite(p)], p[np.isfinite(p)]
    assert len(y) == (1000 if cv else 200)
    assert model.threshold_ == pytest.approx(metrics.evaluate(y, p).best_threshold(), abs=1e-6)
    assert model.threshold_choice_["f1"] == pytest.approx(f1_score(y, p > model.threshold_))
    assert_same_model(model, train(frame, "y", **options), 1e-6)


def test_chosen_threshold_is_saved_and_used(backend, tmp_path):
    frame = make_customers(3000, town_count=40)
    options = {"threshold": "recall=0.9", "group": "town", "resample": "under"}
    train(frame, "left", **options).save(tmp_path / "model")
    model, new_frame = load(tmp_path / "model"), make_customers(3000, seed=1, town_count=40)
    predicted = model.predict(new_frame)
    assert ((predicted == "yes") == (model.predict_proba(new_frame)[:, 1] > model.threshold_)).all()
    assert recall_score(new_frame.left, predicted, pos_label="yes") == pytest.approx(0.9, abs=0.04)


def test_threshold_is_independent_of_the_test_rows():
    frame = make_customers().assign(row=np.arange(400.0))
    options = {"threshold": "f1", "test_size": 0.3, "resample": "over"}
    # Only training rows get a level, so the levels tell which they are.
    levels = train(frame, "left", categorical="row", test_size=0.3).terms_
    is_test = ~frame.row.map("row={:.0f}".format).isin(levels)
    changed = frame.assign(age=frame.age.where(~is_test, 99))
    assert is_test.sum() == 120
    assert (
        train(frame, "left", **options).threshold_ == train(changed, "left", **options).threshold_
    )


@pytest.mark.parametrize("threshold", ["best", "recall=2", "precision=", 1.0, "0", True])
def test_invalid_threshold_raises(threshold):
    with pytest.raises(ValueError, match="`threshold` must be"):
        train(make_customers(), "left", threshold=threshold)


def test_unattainable_precision_raises():
    with pytest.raises(ValueError, match=r"the maximum precision is 0\.5"):
        metrics.evaluate([0, 1], [0.9, 0.8]).best_threshold("precision=0.9")


@pytest.mark.parametrize("resample", ["under", "over"])
def test_frequency_weights_are_resampled_like_repeated_rows(resample):
    X, y = np.repeat(np.arange(5.0), 2)[:, None], np.tile([0, 1], 5)
    counts = np.array([980, 20, 970, 30, 950, 50, 920, 80, 880, 120])
    model = LogisticRegression(C=np.inf, resample=resample, standard_errors=True)
    weighted = model.fit(X, y, counts).summary()
    repeated = model.fit(X.repeat(counts, axis=0), y.repeat(counts)).summary()
    assert_allclose(weighted[["coef", "std_error"]], repeated[["coef", "std_error"]], rtol=0.03)


def test_folds_are_scored_at_a_fixed_threshold():
    options = {"cv": 3, "C": 1, "scoring": "recall"}
    model = train(frame := make_customers(2000), "left", threshold=0.2, **options)
    assert model.scores_.mean() == pytest.approx(model.evaluate(frame).recall, abs=0.02)
    assert model.scores_.mean() > train(frame, "left", **options).scores_.mean() + 0.1
