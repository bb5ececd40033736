"""Clustered errors, sampling weights, trials and bounds, against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit

from dist_logreg import LogisticRegression
from dist_logreg.distributed import layout
from dist_logreg.evaluation import cluster_scores
from tests.support import LAYOUTS, make_binary_data, make_problem, parametrize_backends

pytestmark = pytest.mark.filterwarnings("ignore:cov_type not fully supported")


def build_estimator(**parameters):
    return LogisticRegression(**{"C": np.inf, "standard_errors": True} | parameters)


def fit_glm(X, y, groups=None, cov_type="nonrobust", **options):
    model = sm.GLM(y, sm.add_constant(X), sm.families.Binomial(), **options)
    if groups is None:
        return model.fit(tol=1e-13, cov_type=cov_type)
    return model.fit(tol=1e-13, cov_type="cluster", cov_kwds={"groups": groups})


def assert_same_covariance(model, expected):
    scales = np.sqrt(np.outer(np.diag(expected), np.diag(expected)))
    assert_allclose(model.cov_params() / scales, np.asarray(expected) / scales, atol=1e-4)
    assert_allclose(model.summary().std_error, np.sqrt(np.diag(expected)), rtol=1e-4)


@parametrize_backends({"partition": LAYOUTS, "class_count": [2, 3]})
def test_clustered_errors_match_statsmodels(backend, partition, class_count):
    X, y = make_problem(column_count=5, class_count=class_count)
    groups = np.random.default_rng(0).integers(0, 60, len(y))
    model = build_estimator(partition=partition).fit(X, y, cluster_by=groups)
    expected = (sm.MNLogit if class_count > 2 else sm.Logit)(y, sm.add_constant(X))
    expected = expected.fit(disp=False, tol=1e-13, cov_type="cluster", cov_kwds={"groups": groups})
    assert_same_covariance(model, expected.cov_params())
    assert model.summary().attrs["standard_errors"] == "cluster-robust, from 60 clusters"


@settings(max_examples=15)
@given(
    st.sampled_from([(1, 1), (3, 1), (1, 3), (2, 3), (3, 2)]),
    st.sampled_from([2, 7, 150, 10**6]),
    st.sampled_from([np.asarray, scipy.sparse.csr_array]),
    st.booleans(),
)
def test_clustered_errors_do_not_depend_on_batches(partition, key_count, convert, is_long):
    X, y = make_problem(300, column_count=4, density=0.6)
    rng = np.random.default_rng(key_count)
    groups, counts = rng.integers(0, key_count, len(y)), rng.integers(0, 3, len(y))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cluster_scores, "_BATCH_SIZE", 100)
        patch.setattr(cluster_scores, "_CHUNK_SIZE", 60)
        patch.setattr(layout, "MIN_LONG_SIZE", 1 if is_long else layout.MIN_LONG_SIZE)
        model = build_estimator(partition=partition).fit(convert(X), y, counts, cluster_by=groups)
    codes = np.unique(groups.repeat(counts), return_inverse=True)[1]
    expected = fit_glm(X.repeat(counts, axis=0), y.repeat(counts), codes)
    assert_same_covariance(model, expected.cov_params())


def test_cluster_scores_do_not_reach_the_coordinator(client, monkeypatch):
    X, y = make_binary_data(20_000)
    traffic = []

    def record_traffic(objective, *arguments):
        start = objective.coordinator.traffic
        result = cluster_scores.sum_cluster_products(objective, *arguments)
        traffic.append(objective.coordinator.traffic.subtract_counts(start))
        return result

    monkeypatch.setattr(
        "dist_logreg.evaluation.standard_errors.sum_cluster_products", record_traffic
    )
    build_estimator(partition="row").fit(X, y, cluster_by=np.arange(len(y)) % 10_000)
    assert traffic[0].coordinator_bytes < 5000 < 100_000 < traffic[0].peer_bytes


@pytest.mark.parametrize("partition", ["row", "column"])
def test_single_cluster_raises_before_training(partition):
    X, y = np.full((4, 2), np.nan), [0, 1, 0, 1]
    for weights, groups in (None, list("aaaa")), ([1, 1, 1, 0], list("aaab")):
        with pytest.raises(ValueError, match="`cluster_by` needs at least 2 clusters"):
            build_estimator(partition=partition).fit(X, y, weights, cluster_by=groups)


@pytest.mark.parametrize("partition", LAYOUTS)
def test_sampling_weights_and_trials_match_statsmodels(client, partition):
    (X, y), rng = make_binary_data(400), np.random.default_rng(1)
    weights, trials = rng.uniform(0.2, 5, len(y)), rng.integers(1, 9, len(y))
    model = build_estimator(partition=partition).fit(X, y, weights)
    assert_same_covariance(model, fit_glm(X, y, None, "HC0", var_weights=weights).cov_params())
    assert model.robust_errors_
    assert set(model.summary().weight_type) == {"sampling"}

    successes = rng.binomial(trials, expit(X[:, 0]))
    model = build_estimator(partition=partition).fit(X, successes, trials=trials)
    expected = fit_glm(X, np.column_stack([successes, trials - successes]))
    assert_same_covariance(model, expected.cov_params())


def test_weight_type_overrides_the_detection():
    X, y = make_binary_data(300)
    weights = np.random.default_rng(0).integers(1, 4, len(y))
    assert build_estimator().fit(X, y).summary().attrs["weight_type"] is None
    assert build_estimator().fit(X, y, weights).summary().attrs["weight_type"] == "frequency"
    model = build_estimator(weight_type="sampling").fit(X, y, weights)
    assert_same_covariance(model, fit_glm(X, y, None, "HC0", var_weights=weights).cov_params())
    model = build_estimator(weight_type="frequency").fit(X, y, weights / 2)
    assert_same_covariance(model, fit_glm(X, y, freq_weights=weights / 2).cov_params())
    groups = np.arange(len(y)) % 40
    model = build_estimator().fit(X, y, weights / 2, cluster_by=groups)
    assert_same_covariance(model, fit_glm(X, y, groups, var_weights=weights / 2).cov_params())


@pytest.mark.parametrize("is_clustered", [False, True])
@pytest.mark.parametrize(
    ("options", "weight_scale"),
    [({}, 1), ({"standard_errors": "robust"}, 1), ({"class_weight": "balanced"}, 1), ({}, 0.3)],
)
def test_a_row_counts_as_its_trials(options, weight_scale, is_clustered):
    X, rng = make_binary_data(120)[0], np.random.default_rng(0)
    trials, weights = rng.integers(0, 6, len(X)), weight_scale * rng.integers(1, 3, len(X))
    successes, rows = rng.binomial(trials, expit(X[:, 0] - 1)), np.arange(len(X)).repeat(trials)
    labels = np.concatenate([np.arange(n) < k for n, k in zip(trials, successes, strict=True)])
    groups = np.arange(len(X)) % 30 if is_clustered else None
    model = build_estimator(**options).fit(X, successes, weights, trials=trials, cluster_by=groups)
    expected = build_estimator(**options).fit(
        X[rows], labels * 1, weights[rows], cluster_by=groups[rows] if is_clustered else None
    )
    pd.testing.assert_frame_equal(model.summary(), expected.summary(), rtol=1e-4)
    for name in "deviance_", "null_deviance_", "aic_":
        assert getattr(model, name) == pytest.approx(getattr(expected, name))


@pytest.mark.parametrize("partition", LAYOUTS)
def test_errors_are_conditional_on_the_active_bounds(partition):
    X, y = make_binary_data()
    bounds = {"lower_bounds": [0, 0, 0, -np.inf], "upper_bounds": [1, np.inf, np.inf, np.inf]}
    model = build_estimator(partition=partition, **bounds).fit(X, y)
    table, expected = model.summary(), fit_glm(X[:, 2:], y, offset=X[:, 0])
    assert table.bound.tolist() == ["", "upper", "lower", "", ""]
    assert table.coef[[1, 2]].tolist() == [1, 0]
    assert table.std_error.isna().tolist() == [False, True, True, False, False]
    assert_allclose(table.dropna()[["coef", "std_error"]].T, [expected.params, expected.bse], 1e-4)
    assert model.aic_ == pytest.approx(expected.aic)
    assert model.wald_tests().statistic.isna().tolist() == [True, True, False, False]
    assert model.marginal_effects(X).std_error.isna().tolist() == [True, True, False, False]


def test_bounds_are_marked_without_errors_and_softmax_errors_are_refused():
    X, y = make_problem(column_count=4, class_count=3)
    table = LogisticRegression(lower_bounds=-0.1, upper_bounds=0.1).fit(X, y).summary()
    slopes = table[table.term != "Intercept"]
    assert slopes.bound.tolist() == [{-0.1: "lower", 0.1: "upper"}.get(c, "") for c in slopes.coef]
    assert {"lower", "upper"} <= set(slopes.bound)
    with pytest.raises(ValueError, match="bounds needs two classes"):
        build_estimator(lower_bounds=0).fit(X, y)
