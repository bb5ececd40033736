"""`LogisticRegressionCV`'s scores and metadata routing, against scikit-learn's."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import config_context, linear_model
from sklearn.metrics import f1_score, fbeta_score, get_scorer, log_loss, make_scorer
from sklearn.model_selection import GroupKFold, StratifiedKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight

from dist_logreg import LogisticRegression, LogisticRegressionCV
from dist_logreg.evaluation.scores import SCORES
from tests.support import assert_same_fit, make_binary_data, make_problem

pytestmark = pytest.mark.filterwarnings("ignore:.*was deprecated:FutureWarning")

ALPHAS = [300.0, 10.0, 0.3]


def make_searches(**options):
    """Return our search and scikit-learn's, both at a tight tolerance."""
    options = {"cv": StratifiedKFold(3), "scoring": "neg_log_loss", "tol": 1e-10} | options
    options |= {} if "Cs" in options else {"alphas": ALPHAS}
    expected = linear_model.LogisticRegressionCV(solver="newton-cholesky", **options)
    return LogisticRegressionCV(**options), expected


def assert_same_search(model, expected):
    assert_allclose(model.scores_, expected.scores_, atol=1e-6)
    assert model.alpha_ == pytest.approx(expected.alpha_)
    assert_same_fit(model, expected, atol=1e-5)


def score_first_probability(estimator, X, y, sample_weight=None):
    return np.average(estimator.predict_proba(X)[:, 0] * (y == 0), weights=sample_weight)


@pytest.mark.parametrize(
    ("scoring", "class_count"),
    [
        *((name, 2 if score.multiclass_alternative else 3) for name, score in SCORES.items()),
        ("average_precision", 2),
        ("neg_brier_score", 2),
        ("matthews_corrcoef", 2),
        ("jaccard_macro", 3),
        (None, 3),
        (make_scorer(fbeta_score, beta=2), 2),
        (score_first_probability, 3),
    ],
)
def test_weighted_scores_match_sklearn(scoring, class_count):
    X, y = make_problem(120, 4, class_count)
    y, weights = y + 1, np.random.default_rng(0).exponential(size=len(y))
    model, expected = make_searches(scoring=scoring, class_weight={1: 3, 2: 0.5})
    assert_same_search(model.fit(X, y, weights), expected.fit(X, y, weights))
    actual_score = model.score(X, y, sample_weight=weights)
    assert actual_score == pytest.approx(expected.score(X, y, sample_weight=weights), abs=1e-6)


def test_dask_input_is_scored_on_the_workers(client):
    X, y = make_problem(120, 4, class_count=3)
    model, expected = make_searches(scoring="average_precision", class_weight="balanced")
    lazy = da.from_array(X, 50), da.from_array(y, 70)
    assert_same_search(model.set_params(partition="row").fit(*lazy), expected.fit(X, y))
    assert model.score(*lazy) == pytest.approx(expected.score(X, y), abs=1e-6)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("scoring", "class_count"),
    [("f1_macro", 3), ("recall_macro", 3), ("jaccard_macro", 3), ("average_precision", 2)],
)
def test_fold_with_an_absent_class_matches_sklearn(scoring, class_count):
    X, y = make_problem(120, 4, class_count)
    test = np.flatnonzero(y == 0)[:10]
    cv = [(np.setdiff1d(np.arange(len(y)), test), test), *StratifiedKFold(2).split(X, y)]
    model, expected = make_searches(scoring=scoring, cv=cv)
    assert_same_search(model.fit(X, y), expected.fit(X, y))


def test_balanced_one_vs_rest_is_scored_with_the_class_weights():
    X, y = make_problem(120, 4, class_count=3)
    train, test = np.arange(80), np.arange(80, 120)
    options = {"multi_class": "ovr", "class_weight": "balanced", "cv": [(train, test)]}
    model = LogisticRegressionCV(Cs=[1.0], **options).fit(X, y)
    theta = model.coefs_paths_[0, 0, 0]
    probabilities = 1 / (1 + np.exp(-X[test] @ theta[:, :-1].T - theta[:, -1]))
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    weights = compute_sample_weight("balanced", y)[test]
    assert -model.scores_.item() == pytest.approx(
        log_loss(y[test], probabilities, sample_weight=weights)
    )


def test_a_scorer_may_name_its_positive_label():
    X, y = make_binary_data(120)
    model, expected = make_searches(scoring="f1")
    model.set_params(scoring=make_scorer(f1_score, pos_label="no"))
    assert_allclose(model.fit(X, np.where(y, "yes", "no")).scores_, expected.fit(X, 1 - y).scores_)


def test_scorer_receives_the_rows_of_assigned_folds():
    X, y = make_problem(120, 4, class_count=3)
    by_name, by_scorer = (
        LogisticRegressionCV(Cs=[0.1], cv=2, scoring=scoring, partition=(2, 2)).fit(X, y).scores_
        for scoring in ("neg_log_loss", get_scorer("neg_log_loss"))
    )
    assert_allclose(by_scorer, by_name)


def test_scorer_with_dask_input_or_offset_raises():
    (X, y), model = make_binary_data(50), LogisticRegressionCV(scoring="matthews_corrcoef")
    with pytest.raises(ValueError, match="with a Dask collection as X, `scoring` must be one of"):
        model.fit(da.from_array(X), y)
    with pytest.raises(ValueError, match="with `offset`, `scoring` must be one of"):
        model.fit(X, y, offset=X[:, 0])


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("strengths", [{}, {"Cs": [0.01, 0.3, 10.0]}])
def test_without_refit_the_best_fits_of_the_folds_are_averaged(class_count, strengths):
    X, y = make_problem(90, 12, class_count)
    model, expected = make_searches(refit=False, cv=StratifiedKFold(6), **strengths)
    assert_same_search(model.fit(X, y), expected.fit(X, y))
    assert model.alpha_ not in model.alphas_


@config_context(enable_metadata_routing=True)
def test_groups_and_weights_are_routed_through_meta_estimators():
    X, y = make_binary_data(120)
    rng = np.random.default_rng(0)
    params = {"groups": np.arange(len(y)) // 7, "sample_weight": rng.exponential(size=len(y))}
    actual, expected = (
        cross_validate(
            make_pipeline(StandardScaler(), search),
            X,
            y,
            cv=GroupKFold(2),
            params=params,
            return_estimator=True,
        )
        for search in make_searches(cv=GroupKFold(3))
    )
    assert_allclose(actual["test_score"], expected["test_score"], atol=1e-6)
    assert_same_search(actual["estimator"][0][-1], expected["estimator"][0][-1])


@pytest.mark.parametrize("request_value", [True, False, "score_weight"])
@config_context(enable_metadata_routing=True)
def test_requests_of_the_splitter_and_the_scorer_are_followed(request_value):
    X, y = make_binary_data(120)
    weights, other_weights = np.random.default_rng(0).exponential(size=(2, len(y)))
    params = {"patient": np.arange(len(y)) // 7}
    params |= {"score_weight": other_weights} if isinstance(request_value, str) else {}
    model, expected = make_searches(
        cv=GroupKFold(3).set_split_request(groups="patient"),
        scoring=get_scorer("neg_log_loss").set_score_request(sample_weight=request_value),
        class_weight="balanced",
    )
    assert_same_search(model.fit(X, y, weights, **params), expected.fit(X, y, weights, **params))


@pytest.mark.parametrize("model", [LogisticRegression(), LogisticRegressionCV()])
def test_unrequested_metadata_raises(model):
    with pytest.raises(ValueError, match="enable_metadata_routing=True"):
        model.fit(*make_binary_data(50), patient=np.arange(50))
    with config_context(enable_metadata_routing=True), pytest.raises(TypeError, match="not routed"):
        model.fit(*make_binary_data(50), patient=np.arange(50))


@config_context(enable_metadata_routing=True)
def test_unrequested_groups_and_weights_raise():
    X, y = make_binary_data(50)
    scorer = get_scorer("accuracy").set_score_request(sample_weight=False)
    model = LogisticRegressionCV(Cs=[1.0], cv=StratifiedKFold(2), scoring=scorer).fit(X, y)
    with pytest.raises(TypeError, match="not routed"):
        model.score(X, y, sample_weight=y + 1)
    with pytest.raises(TypeError, match="not routed"):
        model.fit(X, y, groups=y)
    with pytest.raises(ValueError, match="`groups` needs a splitter"):
        model.set_fit_request(groups=True).fit(X, y, groups=y)


def test_splitter_receives_the_columns_of_in_memory_data():
    class SignSplitter:
        def split(self, X, y=None, groups=None):
            yield np.flatnonzero(X[:, 3] < 0), np.flatnonzero(X[:, 3] >= 0)

        def get_n_splits(self, X=None, y=None, groups=None):
            return 1

    model, expected = make_searches(cv=SignSplitter())
    assert_same_search(model.fit(*make_binary_data(120)), expected.fit(*make_binary_data(120)))
