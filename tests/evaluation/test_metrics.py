"""`dist_logreg.metrics` and `Evaluation`, against scikit-learn's metrics."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax
from sklearn import metrics as sklearn_metrics
from sklearn.calibration import calibration_curve

from dist_logreg import LogisticRegression, metrics
from dist_logreg.evaluation import ranking
from dist_logreg.evaluation.scored import ScoredBatch
from tests.support import make_problem


def make_scores(row_count, class_count=2, seed=0, digits=None):
    rng = np.random.default_rng(seed)
    logits = 2 * rng.standard_normal((row_count, class_count))
    p = softmax(logits if digits is None else logits.round(digits), axis=1)
    y = (logits + rng.gumbel(size=p.shape)).argmax(axis=1)
    y[:class_count] = range(class_count)
    return (
        y,
        p[:, 1] if class_count == 2 else p,
        rng.integers(1, 4, row_count) * rng.random(row_count),
    )


def assert_matches_sklearn(evaluation, y, p, weights=None):
    is_binary, options = p.ndim == 1, {"sample_weight": weights}
    predicted = (p > 0.5).astype(int) if is_binary else p.argmax(axis=1)
    assert evaluation.rows == len(y)
    assert_allclose(
        evaluation.confusion_matrix, sklearn_metrics.confusion_matrix(y, predicted, **options)
    )
    rates = sklearn_metrics.precision_recall_fscore_support(
        y, predicted, average="binary" if is_binary else "macro", zero_division=0, **options
    )
    expected = {
        "accuracy": sklearn_metrics.accuracy_score(y, predicted, **options),
        "log_loss": sklearn_metrics.log_loss(y, p, **options),
        **dict(zip(["precision", "recall", "f1"], rates, strict=False)),
        "roc_auc": sklearn_metrics.roc_auc_score(y, p, multi_class="ovr", **options),
        "average_precision": sklearn_metrics.average_precision_score(y, p, **options),
        "brier_score": sklearn_metrics.brier_score_loss(y, p, **options),
    }
    assert evaluation.get_metrics() == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("chunks", [3000, 170, (0, 1, 2500, 0, 499)])
def test_metrics_match_sklearn_for_any_chunking(backend, class_count, chunks):
    y, p, weights = make_scores(3000, class_count, digits=1)
    lazy_p = da.from_array(p, chunks=(chunks, *[2] * (p.ndim - 1)))
    evaluation = metrics.evaluate(
        da.from_array(y, 700), lazy_p, sample_weight=da.from_array(weights, 999)
    )
    assert_matches_sklearn(evaluation, y, p, weights)


@given(st.integers(0, 999), st.integers(5, 60), st.integers(2, 4), st.sampled_from([None, 0]))
def test_small_inputs_with_ties_match_sklearn(seed, row_count, class_count, digits):
    y, p, weights = make_scores(row_count, class_count, seed, digits)
    weights[class_count::3] = 0
    assert_matches_sklearn(metrics.evaluate(y, p, sample_weight=weights), y, p, weights)


def make_ill_conditioned_scores(kind, row_count):
    rng = np.random.default_rng(1)
    z = rng.standard_normal(row_count)
    y = rng.random(row_count) < expit(2 * z - (11.2 if kind == "rare" else 0))
    p = {
        "rare": expit(2 * z - 11.2),
        "ties": np.where(np.abs(z) < 1, expit(z.round()), expit(z)),
        "near 0": expit(z - 600),
        "near 1": expit(z + 30),
        "tight cluster": np.where(np.arange(row_count) % 2, expit(z), 0.5 + 1e-12 * z),
    }[kind]
    order = np.argsort(z) if kind == "ties" else slice(None)  # as in a sorted file
    return y[order], p[order]


@pytest.mark.parametrize("kind", ["rare", "ties", "near 0", "near 1", "tight cluster"])
@pytest.mark.parametrize(
    ("max_exact_rows", "tolerance"), [(ranking.MAX_EXACT_ROWS, 1e-12), (1000, 1e-5)]
)
def test_areas_are_accurate_for_ill_conditioned_scores(
    monkeypatch, kind, max_exact_rows, tolerance
):
    monkeypatch.setattr(ranking, "MAX_EXACT_ROWS", max_exact_rows)
    y, p = make_ill_conditioned_scores(kind, 200_000)
    evaluation = metrics.evaluate(y, p)
    assert evaluation.roc_auc == pytest.approx(sklearn_metrics.roc_auc_score(y, p), abs=tolerance)
    assert evaluation.average_precision == pytest.approx(
        sklearn_metrics.average_precision_score(y, p), abs=tolerance
    )


def test_sketch_stays_bounded_and_uniform_over_many_merges(monkeypatch):
    monkeypatch.setattr(ranking, "MAX_EXACT_ROWS", 1000)
    monkeypatch.setattr(ranking, "_MAX_QUANTILES", 256)
    y, p, _ = make_scores(200_000)
    chunks = zip(np.split(y, 400), np.split(p, 400), strict=True)
    sketches = [
        ranking.ScoreSketch.from_batches([ScoredBatch(labels, None, scores[:, None])], 2)
        for labels, scores in chunks
    ]
    [(thresholds, _)] = sum(sketches[1:], sketches[0]).by_class
    assert len(thresholds) <= 256
    assert np.histogram(p[y == 1], thresholds)[0].max() < 4 * y.sum() / 256


@pytest.mark.parametrize("max_exact_rows", [ranking.MAX_EXACT_ROWS, 10])
def test_curve_points_are_a_subset_of_sklearn_points(monkeypatch, max_exact_rows):
    monkeypatch.setattr(ranking, "MAX_EXACT_ROWS", max_exact_rows)
    monkeypatch.setattr(ranking, "_MAX_QUANTILES", 50)
    y, p, weights = make_scores(2000, digits=2)
    for name in "roc_curve", "precision_recall_curve":
        *rates, thresholds = getattr(metrics, name)(y, p, sample_weight=weights)
        *expected_rates, expected_thresholds = getattr(sklearn_metrics, name)(
            y, p, sample_weight=weights, drop_intermediate=False
        )
        assert np.isin(thresholds, expected_thresholds).all()
        indices = np.flatnonzero(np.isin(expected_thresholds, thresholds))
        assert_allclose(
            np.array(rates)[:, : len(indices)], np.array(expected_rates)[:, indices], atol=1e-12
        )


@pytest.mark.parametrize("average", [None, "macro", "weighted", "micro"])
@pytest.mark.parametrize("labels", [None, ["c", "a", "absent"]])
def test_rates_with_string_labels_match_sklearn(average, labels):
    y, p, weights = make_scores(500, 3)
    y, predicted = np.array(list("abc"))[y], np.array(list("abd"))[p.argmax(axis=1)]
    series = dd.from_pandas(pd.Series(y), 3)
    options = {"labels": labels, "sample_weight": weights}
    for name in "precision_score", "recall_score", "f1_score":
        expected = getattr(sklearn_metrics, name)(
            y, predicted, average=average, zero_division=0, **options
        )
        assert_allclose(
            getattr(metrics, name)(series, predicted, average=average, **options), expected
        )
    assert_allclose(
        metrics.confusion_matrix(series, predicted, normalize="true", **options),
        sklearn_metrics.confusion_matrix(y, predicted, normalize="true", **options),
    )


def test_metric_functions_match_sklearn_on_a_cluster(client):
    y, p, _ = make_scores(1000)
    p[:11] = np.linspace(0, 1, 11)  # on the edges of the bins
    lazy = da.from_array(y, 300), da.from_array(p, 400)
    for name in "log_loss", "brier_score_loss", "roc_auc_score", "average_precision_score":
        assert getattr(metrics, name)(*lazy) == pytest.approx(getattr(sklearn_metrics, name)(y, p))
    for name in "accuracy_score", "balanced_accuracy_score", "f1_score", "confusion_matrix":
        assert_allclose(
            getattr(metrics, name)(lazy[0], lazy[1] > 0.3),
            getattr(sklearn_metrics, name)(y, p > 0.3),
        )
    assert_allclose(
        metrics.calibration_curve(*lazy, n_bins=10),
        calibration_curve(y, p, n_bins=10, strategy="uniform"),
    )
    expected = sklearn_metrics.average_precision_score(y, p, pos_label=0)
    assert metrics.average_precision_score(*lazy, pos_label=0) == pytest.approx(expected)


def test_lazy_input_is_computed_once():
    (y, p, _), calls = make_scores(100), []
    delayed_scores = dask.delayed(lambda: calls.append(1) or p)()
    metrics.evaluate(y, da.from_delayed(delayed_scores, (np.nan,), float))
    assert calls == [1]


def test_threshold_table_has_exact_counts():
    y, p, _ = make_scores(2000)
    p = p.round(2)
    table = metrics.evaluate(y, p, threshold=0.37).threshold_table().set_index("threshold")
    assert 0.37 in table.index
    for threshold, row in table.iterrows():
        counts = ["true_negatives", "false_positives", "false_negatives", "true_positives"]
        assert_array_equal(row[counts], sklearn_metrics.confusion_matrix(y, p > threshold).ravel())


@pytest.mark.parametrize("digits", [None, 0])
def test_each_rule_finds_the_best_threshold(digits):
    y, p, _ = make_scores(2000, digits=digits)
    evaluation, (precision, recall, _) = (
        metrics.evaluate(y, p),
        sklearn_metrics.precision_recall_curve(y, p),
    )

    def compute_rates(rule):
        return sklearn_metrics.precision_recall_fscore_support(
            y, p > evaluation.best_threshold(rule), average="binary"
        )

    assert compute_rates("F1")[2] == pytest.approx(
        (2 * precision * recall / (precision + recall)).max()
    )
    assert compute_rates("recall=0.9")[0] == pytest.approx(precision[recall >= 0.9].max())
    assert compute_rates("precision = 0.9")[1] == pytest.approx(recall[precision >= 0.9].max())
    assert compute_rates("recall=1")[1] == 1


def test_areas_are_undefined_for_a_single_class():
    evaluation = metrics.evaluate([0, 0, 0], [0.1, 0.7, 0.2])
    assert evaluation.accuracy == pytest.approx(2 / 3)
    assert evaluation.to_dict()["roc_auc"] is evaluation.to_dict()["average_precision"] is None


@pytest.mark.parametrize(
    ("y", "p", "options", "message"),
    [
        ([0, 1, 2], [0.1, 0.2, 0.3], {"labels": [0, 1]}, "the label 2"),
        ([0, 1, 2], [0.1, 0.2, 0.3], {}, "scores are for 2 classes"),
        ([0, 1], [0.1, np.nan], {}, "NaN"),
        ([0, 1], [0.1, 1.5], {}, "from 0 to 1"),
        ([0, 1], [[0.1, 0.2], [0.5, 0.5]], {}, "sum to 1"),
        ([0, 1], [0.1], {}, "inconsistent"),
        ([], [], {}, "empty"),
        ([0, 1], [0.1, 0.2], {"sample_weight": [1, -1]}, "negative"),
        ([0, 1], [0.1, 0.2], {"sample_weight": [0, 0]}, "weight above zero"),
    ],
)
def test_invalid_input_raises(y, p, options, message):
    with pytest.raises(ValueError, match=message):
        metrics.evaluate(y, p, **options)


@pytest.mark.parametrize(("class_count", "multi_class"), [(2, "multinomial"), (3, "ovr")])
def test_estimator_evaluate_matches_sklearn(backend, class_count, multi_class):
    X, y = make_problem(class_count=class_count)
    model = LogisticRegression(multi_class=multi_class).fit(X, y)
    p = model.predict_proba(X)
    evaluation = model.evaluate(da.from_array(X, (150, 5)), y)
    assert_matches_sklearn(evaluation, y, p[:, 1] if class_count == 2 else p)
    with pytest.raises(ValueError, match="the label 7"):
        model.evaluate(da.from_array(X), np.where(y, y, 7))


def test_label_semantics_match_sklearn():
    y, p = [1, 1, 2, 2], [0.1, 0.2, 0.8, 0.9]
    for name in "average_precision_score", "roc_auc_score", "log_loss":
        assert getattr(metrics, name)(np.c_[y], p) == pytest.approx(
            getattr(sklearn_metrics, name)(y, p)
        )
    with pytest.raises(ValueError, match="must be sorted"):
        metrics.log_loss(y, p, labels=[2, 1])


def test_classes_share_a_budget_of_quantiles(monkeypatch):
    for name, value in ("MAX_EXACT_ROWS", 10), ("_QUANTILE_BUDGET", 400), ("_MIN_QUANTILES", 2):
        monkeypatch.setattr(ranking, name, value)
    probabilities = np.random.default_rng(0).dirichlet(np.ones(10), 2000)
    sketch = ranking.ScoreSketch.from_batches(
        [ScoredBatch(np.arange(2000) % 10, None, probabilities)], 10
    )
    assert [len(scores) for scores, _ in (sketch + sketch).by_class] == [400 // 10] * 10
