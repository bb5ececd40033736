import copy
import pickle

import dask
import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from dist_logreg import LogisticRegression, LogisticRegressionCV
from tests.support import assert_same_fit, fit_reference, make_binary_data, make_problem


@parametrize_with_checks(
    [
        LogisticRegression(),
        LogisticRegression(multi_class="ovr"),
        LogisticRegression(l1_ratio=0.5),
        LogisticRegressionCV(Cs=3, cv=3),
    ]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_a_grid_search_over_a_pipeline_agrees_with_scikit_learn(backend):
    X, y = make_problem(class_count=3)

    def run_grid_search(estimator):
        grid = {"logisticregression__alpha": [100, 1]}
        pipeline = make_pipeline(StandardScaler(), estimator)
        return GridSearchCV(pipeline, grid, cv=3, scoring="neg_log_loss").fit(X, y)

    actual = run_grid_search(LogisticRegression(partition="column", tol=1e-8))
    expected = run_grid_search(linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12))
    scores = (search.cv_results_["mean_test_score"] for search in (actual, expected))
    np.testing.assert_allclose(*scores, atol=1e-6)


def test_a_model_from_a_cluster_is_plain_data(scheduler_address):
    X, y = make_binary_data()
    model = LogisticRegression(scheduler=scheduler_address).fit(X, y)
    pickled = pickle.dumps(model)
    assert b"distributed" not in pickled
    np.testing.assert_array_equal(pickle.loads(pickled).predict_proba(X), model.predict_proba(X))
    assert_same_fit(clone(model).fit(X, y), model, atol=0)


@pytest.mark.parametrize(
    "model", [LogisticRegression("l1", C=0.5), LogisticRegressionCV(Cs=[0.5], l1_ratios=[1])]
)
def test_a_pickle_from_before_resampling_and_standard_errors_is_migrated(model):
    added_names = "resample resample_ratio checkpoint standard_errors partition_reason_ _penalty "
    added_names += "_inference deviance_ null_deviance_ aic_ robust_errors_"
    old_model = copy.copy(model.fit(*make_problem()))
    for name in vars(model).keys() & added_names.split():
        delattr(old_model, name)
    loaded = pickle.loads(pickle.dumps(old_model))
    assert vars(loaded).keys() == vars(model).keys()
    assert loaded.get_params() == model.get_params()
    assert loaded.summary().equals(model.summary())
    assert (loaded.to_sklearn().alpha, loaded.to_sklearn().l1_ratio) == (2, 1)


@pytest.mark.parametrize("classes", [2, 3])
def test_fitted_attributes_have_scikit_learns_shapes(classes):
    X, y = make_problem(class_count=classes)
    X = pd.DataFrame(X).add_prefix("x")
    model, expected = LogisticRegression(tol=1e-10).fit(X, y), fit_reference(X, y)
    for name in "coef_", "intercept_", "classes_", "n_iter_", "n_features_in_", "feature_names_in_":
        assert np.shape(getattr(model, name)) == np.shape(getattr(expected, name))
    for method in "predict", "predict_proba", "predict_log_proba", "decision_function":
        np.testing.assert_allclose(
            getattr(model, method)(X), getattr(expected, method)(X), atol=1e-7
        )
    assert model.score(X, y, sample_weight=y + 1) == expected.score(X, y, sample_weight=y + 1)
    columns = "iteration objective gradient_norm seconds rounds bytes coordinator_bytes"
    assert list(model.history_) == columns.split()
    assert len(model.history_) == model.n_iter_[0]


def test_summary_lists_every_coefficient():
    X, y = make_binary_data()
    model = LogisticRegression().fit(pd.DataFrame(X, columns=[*"abcd"]), np.where(y, "yes", "no"))
    summary = model.summary()
    assert summary["term"].tolist() == ["Intercept", *"abcd"]
    assert set(summary["class"]) == {"yes"}
    np.testing.assert_allclose(
        np.log(summary["odds_ratio"]), np.append(model.intercept_, model.coef_)
    )


def test_scikit_learns_older_spellings():
    X, y = make_binary_data()
    assert_same_fit(
        LogisticRegression(penalty=None, tol=1e-10).fit(X, y), fit_reference(X, y, C=np.inf)
    )
    assert_same_fit(
        LogisticRegression("l2", C=0.1, tol=1e-10).fit(X, y), fit_reference(X, y, C=0.1)
    )
    for old, l1_ratio in ({"penalty": "l1"}, 1), ({"penalty": "elasticnet", "l1_ratio": 0.3}, 0.3):
        new = LogisticRegression(C=0.01, l1_ratio=l1_ratio).fit(X, y)
        assert_same_fit(LogisticRegression(C=0.01, **old).fit(X, y), new, atol=0)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"learning_rate": 0.1}, "does not use `learning_rate=0.1`.*'gd'"),
        ({"solver": "newton-cholesky", "partition": "column"}, "needs whole rows"),
        ({"solver": "newton-cholesky", "partition": (2, 2)}, "needs whole rows"),
        ({"solver": "gd", "learning_rate": 1e9, "C": 1e-3}, "diverged"),
        ({"solver": "adam"}, "`solver` must be one of"),
        ({"penalty": None, "C": 2}, "no effect"),
        ({"penalty": "l0"}, "`penalty` must be"),
        ({"l1_ratio": 1.5}, "`l1_ratio` must be"),
        ({"penalty": "l1", "l1_ratio": 0.5}, "contradicts"),
        ({"penalty": "l2", "l1_ratio": 1}, "contradicts"),
        ({"penalty": None, "l1_ratio": 1}, "contradicts"),
        ({"penalty": "elasticnet", "l1_ratio": None}, "needs an `l1_ratio`"),
        ({"solver": "newton-cg", "penalty": "l1"}, "does not support a penalty with L1.*'auto'"),
        (
            {"solver": "newton-cholesky", "l1_ratio": 0.1},
            "does not support a penalty with L1.*'newton-cd'",
        ),
        ({"dual": True}, "`dual` must be"),
        ({"intercept_scaling": 2}, "`intercept_scaling` must be"),
        ({"C": 0}, "`C` must be"),
        ({"C": np.nan}, "`C` must be"),
        ({"tol": -1}, "`tol` must be"),
        ({"max_iter": -1}, "`max_iter` must be"),
        ({"n_jobs": 0}, "`n_jobs` must be"),
        ({"partition": (2, 0)}, "`partition` must be"),
        ({"class_weight": {0: -1}}, "`class_weight` must be"),
        ({"class_weight": {"other": 2}}, "class_weight"),
    ],
)
def test_invalid_or_unsupported_options_are_rejected(parameters, message):
    with pytest.raises(ValueError, match=message):
        LogisticRegression(**parameters).fit(*make_binary_data())


def test_a_failed_fit_leaves_the_previous_fit_intact():
    X, y = make_binary_data()
    frame = pd.DataFrame(X, columns=[*"abcd"])
    model = LogisticRegression(warm_start=True).fit(frame, y)
    before = model.predict_proba(frame)
    with pytest.raises(ValueError, match="`warm_start` needs the classes and columns"):
        model.fit(X[:, :2], y)
    np.testing.assert_array_equal(model.predict_proba(frame), before)


def test_verbose_prints_each_iteration_to_standard_error(capsys):
    model = LogisticRegression(verbose=1).fit(*make_binary_data())
    printed = capsys.readouterr()
    assert not printed.out
    assert all(f"{value:.10g}" in printed.err for value in model.history_["objective"])


def test_dask_preserves_and_tokenizes_fitted_attributes():
    first, second = (LogisticRegression().fit(*make_binary_data(seed=seed)) for seed in (0, 1))
    assert dask.base.tokenize(first) != dask.base.tokenize(second)
    assert_same_fit(dask.delayed(copy.copy)(first).compute(scheduler="sync"), first, atol=0)


@pytest.mark.parametrize("state", [-1, 2**32, 0.5, "1", np.random.default_rng(0)])
def test_an_invalid_random_state_is_rejected(state):
    with pytest.raises(ValueError, match="`random_state` must be"):
        LogisticRegression(random_state=state).fit(*make_binary_data())


class Halved(LogisticRegression):
    def __init__(self, strength=1.0):
        super().__init__(C=strength / 2)
        self.strength = strength


class ThreeFolds(LogisticRegressionCV):
    def __init__(self, Cs=2):
        super().__init__(Cs=Cs, cv=3)


def test_a_subclass_can_declare_other_parameters():
    X, y = make_binary_data()
    model = pickle.loads(pickle.dumps(clone(Halved(0.02)).fit(X, y)))
    assert_same_fit(model, LogisticRegression(C=0.01).fit(X, y), atol=0)
    assert clone(ThreeFolds()).fit(X, y).scores_.shape == (3, 1, 2)
