import json
import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, StratifiedKFold

from dist_logreg import LogisticRegression, LogisticRegressionCV, compare, load, train
from dist_logreg.cli.app import app
from tests.support import (
    assert_optimal,
    assert_same_fit,
    fit_reference,
    make_binary_data,
    make_problem,
)

ALPHAS = [1e4, 49.0, 0.0]  # 1 / (1 / 49) is not 49


def make_frame():
    X, y = make_binary_data(200)
    return pd.DataFrame(X).add_prefix("x").assign(y=y)


@pytest.mark.parametrize("alpha", [0, 0.25, 30])
def test_alpha_gives_scikit_learns_fit(alpha):
    X, y = make_binary_data(200)
    model = LogisticRegression(alpha=alpha, tol=1e-9).fit(X, y)
    assert_same_fit(model, fit_reference(X, y, alpha=alpha))


def test_spellings_that_agree_are_accepted():
    X, y = make_binary_data(200)
    expected = LogisticRegression(C=0.25).fit(X, y)
    for model in (
        LogisticRegression(C=0.25, alpha=4),
        LogisticRegression().set_params(alpha=4),
        pickle.loads(pickle.dumps(clone(LogisticRegression(alpha=4)))),
        LogisticRegression(**json.loads(json.dumps(expected.get_params()))),
    ):
        assert_same_fit(model.fit(X, y), expected, atol=0)


def test_scikit_learns_parameters_can_be_passed_on():
    X, y = make_binary_data(200)
    expected = fit_reference(X, y, alpha=4)
    assert_same_fit(LogisticRegression(**expected.get_params()).fit(X, y), expected)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (LogisticRegression(C=2, alpha=2), "`C=2` contradicts `alpha=2`"),
        (LogisticRegression(C=1.0, alpha=2), "`C=1.0` contradicts `alpha=2`"),
        (LogisticRegression(C=2, alpha=1.0), "`C=2` contradicts `alpha=1.0`"),
        (LogisticRegression(C=np.inf, alpha=1e-30), "contradicts"),
        (LogisticRegression(penalty=None, alpha=1), "contradicts `alpha=1`"),
        (LogisticRegression(alpha=-1), "`alpha` must be"),
        (LogisticRegression(alpha=np.inf), "`alpha` must be"),
        (LogisticRegressionCV(Cs=[1, 2], alphas=[1, 2]), "contradicts `alphas"),
        (LogisticRegressionCV(Cs=3, alphas=4), "contradicts `alphas"),
        (LogisticRegressionCV(Cs=[3], alphas=3), "contradicts `alphas"),
        (LogisticRegressionCV(alphas=[1, -1]), "`alphas` must be"),
    ],
)
def test_contradicting_or_invalid_strengths_are_rejected(model, message):
    with pytest.raises(ValueError, match=message):
        clone(model).fit(*make_binary_data(50))


def test_a_grid_search_takes_either_spelling():
    X, y = make_binary_data(200)
    by_alpha, by_C, expected = (
        GridSearchCV(model, grid, cv=2, scoring="neg_log_loss").fit(X, y).cv_results_
        for model, grid in [
            (LogisticRegression(tol=1e-8), {"alpha": [1.0, 50]}),
            (LogisticRegression(tol=1e-8), {"C": [1.0, 0.02]}),
            (linear_model.LogisticRegression(tol=1e-10), {"alpha": [1.0, 50]}),
        ]
    )
    assert_allclose(by_alpha["mean_test_score"], expected["mean_test_score"], atol=1e-6)
    assert_array_equal(by_C["mean_test_score"], by_alpha["mean_test_score"])


def test_alphas_give_scikit_learns_search():
    X, y = make_binary_data(200)
    options = {"alphas": ALPHAS[:2], "cv": StratifiedKFold(3), "scoring": "neg_log_loss"}
    model = LogisticRegressionCV(tol=1e-8, **options).fit(X, y)
    expected = linear_model.LogisticRegressionCV(tol=1e-10, **options).fit(X, y)
    assert_allclose(model.scores_, expected.scores_, atol=1e-6)
    assert_array_equal(model.alphas_, expected.alphas_)
    assert model.alpha_ == expected.alpha_
    assert_allclose(model.Cs_ * model.alphas_, 1)


def test_a_count_means_the_same_grid_in_either_spelling():
    by_alpha, by_C = (
        LogisticRegressionCV(**{name: 3}).fit(*make_binary_data(200)) for name in ("alphas", "Cs")
    )
    assert_array_equal(by_alpha.Cs_, by_C.Cs_)
    assert by_C.alpha_ == pytest.approx(1 / by_C.C_)


def test_train_and_its_model_file_take_alpha(tmp_path):
    frame = make_frame()
    train(frame, "y", alpha=49).save(tmp_path / "model")
    model, expected = load(tmp_path / "model"), train(frame, "y", C=1 / 49)
    assert_same_fit(model, expected, atol=0)
    assert (model.alpha_, model.C_, model.settings_["C"]) == (49, 1 / 49, 1 / 49)
    assert model.alphas_ is None
    assert expected.alpha_ == pytest.approx(49)
    with pytest.raises(ValueError, match="contradicts"):
        train(frame, "y", C=1, alpha=49)


def test_the_command_line_takes_a_list_of_alphas(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_frame().to_csv("table.csv", index=False)
    command = "train table.csv --label y --model model --workers 0 --cv 2 --alpha 1e4,49,0"
    app(command.split(), standalone_mode=False)
    model, expected = load("model"), train("table.csv", "y", cv=2, C=[1e-4, 1 / 49, np.inf])
    assert_allclose(model.scores_, expected.scores_)
    assert model.alphas_.tolist() == ALPHAS
    assert model.alpha_ == ALPHAS[model.scores_.mean(axis=0).argmax()]


def test_compare_takes_alpha():
    X, y = make_binary_data(200)
    expected = LogisticRegression(C=0.02, tol=1e-8).fit(X, y).history_["objective"].iloc[-1]
    history = compare(X, y, alpha=50).history
    assert history["objective"].min() == pytest.approx(expected)


@pytest.mark.parametrize("name", ["fit", "errors", "search"])
def test_released_pickles_load_with_all_attributes(name):
    X, y = make_binary_data(100)
    model = pickle.loads((Path(__file__).parent / f"version-0.1.0-{name}.pickle").read_bytes())
    refitted = clone(model).fit(X, y)
    assert vars(model).keys() == vars(refitted).keys()
    pd.testing.assert_frame_equal(model.summary(), refitted.summary(), atol=1e-2)
    assert_allclose(model.predict_proba(X), refitted.predict_proba(X), atol=1e-2)
    assert model.to_sklearn().alpha == refitted.to_sklearn().alpha
    if name == "search":
        assert_allclose(model.alphas_ * model.Cs_, 1)
    if name == "fit":
        assert_same_fit(model.set_params(alpha=4, tol=1e-9).fit(X, y), fit_reference(X, y, alpha=4))


@pytest.mark.parametrize("solver", ["newton-cd", "newton-cd-gram"])
@pytest.mark.parametrize(("class_count", "l1_ratio"), [(2, 1.0), (3, 0.5), (2, 0.0)])
def test_newton_cd_solvers_reach_the_optimum(solver, class_count, l1_ratio):
    X, y = make_problem(150, 6, class_count)
    model = LogisticRegression(alpha=4, l1_ratio=l1_ratio, solver=solver, tol=1e-10).fit(X, y)
    assert model.solver_ == solver
    assert_optimal(model, X, y, 0.25, l1_ratio)


@pytest.mark.parametrize(
    "model",
    [
        LogisticRegression(C=0.1),
        LogisticRegression(alpha=0),
        LogisticRegression(alpha=3, l1_ratio=0.5, class_weight="balanced"),
        LogisticRegression(multi_class="ovr", class_weight={"a": 1, "b": 1, "c": 1}),
        LogisticRegressionCV(Cs=[0.01, 0.1], cv=2),
    ],
)
def test_to_sklearn_refits_to_the_same_model_with_no_warning(model):
    X, codes = make_problem(200, 4, class_count=3)
    y = np.array([*"abc"])[codes]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        converted = model.fit(X, y).to_sklearn()
        for estimator in converted, clone(converted).fit(X, y):
            assert_allclose(estimator.predict_proba(X), model.predict_proba(X), atol=1e-2)


def test_a_sparsified_model_gives_the_same_results():
    X, y = make_problem(150, 6, class_count=3)
    dense, model = (LogisticRegression(alpha=20, l1_ratio=1).fit(X, y) for _ in range(2))
    assert scipy.sparse.issparse(model.sparsify().coef_)
    assert_array_equal(model.predict_proba(X), dense.predict_proba(X))
    assert_allclose(model.to_sklearn().predict_proba(X), dense.predict_proba(X))
    assert model.evaluate(X, y).log_loss == dense.evaluate(X, y).log_loss
    assert model.summary().equals(dense.summary())
    assert model.largest_coefficients().equals(dense.largest_coefficients())
    assert_array_equal(model.densify().coef_, dense.coef_)


def test_zero_iterations_return_the_starting_point():
    X, y = make_binary_data(100)
    model = LogisticRegression(max_iter=0, warm_start=True)
    with pytest.warns(ConvergenceWarning, match="max_iter=0"):
        model.fit(X, y)
    assert_array_equal(model.predict_proba(X), 0.5)
    assert (model.n_iter_[0], model.converged_) == (0, False)
    expected = model.set_params(max_iter=100).fit(X, y).coef_
    with pytest.warns(ConvergenceWarning, match="max_iter=0"):
        assert_array_equal(model.set_params(max_iter=0).fit(X, y).coef_, expected)
