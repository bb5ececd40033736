"""A row with `trials` is equivalent to its successes and failures as separate rows."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from sklearn import linear_model, metrics
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold

from dist_logreg import LogisticRegression, LogisticRegressionCV, load, train


def make_counts(seed=0, row_count=300):
    rng = np.random.default_rng(seed)
    X, trials = rng.normal(size=(row_count, 4)), rng.integers(0, 30, row_count)
    return X, rng.binomial(trials, expit(X @ [1.5, -1, 0.5, 0] - 1)), trials


def expand_rows(X, successes, trials):
    weights = np.append(successes, trials - successes)
    return np.vstack([X, X]), np.repeat([1, 0], len(X)), weights


def make_table(seed=0, row_count=300):
    X, successes, trials = make_counts(seed, row_count)
    table = pd.DataFrame(X, columns=list("abcd"))
    site = np.array(list("pqr"))[np.arange(row_count) % 3]
    return table.assign(site=site, clicks=successes, impressions=trials)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    st.integers(0, 1000),
    st.sampled_from([None, "balanced", {0: 1, 1: 3}]),
    st.sampled_from([0, 1]),
    st.booleans(),
)
def test_fit_equals_that_of_the_expanded_rows(seed, class_weight, l1_ratio, is_proportion):
    X, successes, trials = make_counts(seed, 80)
    options = {"alpha": 10, "class_weight": class_weight, "l1_ratio": l1_ratio}
    y = successes / np.maximum(trials, 1) if is_proportion else successes
    model = LogisticRegression(tol=1e-6, **options).fit(X, y, trials=trials)
    solver = "saga" if l1_ratio else "newton-cholesky"
    reference = linear_model.LogisticRegression(solver=solver, tol=1e-9, max_iter=10**5, **options)
    X_rows, y_rows, weights = expand_rows(X, successes, trials)
    reference.fit(np.repeat(X_rows, weights, axis=0), np.repeat(y_rows, weights))
    np.testing.assert_allclose(model.coef_, reference.coef_, atol=1e-4)
    np.testing.assert_allclose(model.intercept_, reference.intercept_, atol=1e-4)


@pytest.mark.parametrize("partition", ["row", "column", (2, 2)])
def test_cluster_fits_match_statsmodels(scheduler_address, partition):
    table = make_table().query("impressions > 0")
    X, successes, trials = table[list("abcd")].to_numpy(), table.clicks, table.impressions
    outcomes = np.column_stack([successes, trials - successes])
    expected = sm.GLM(outcomes, sm.add_constant(X), sm.families.Binomial()).fit()
    options = {"C": np.inf, "standard_errors": True, "partition": partition}
    options["scheduler"] = scheduler_address
    X, successes, trials = (da.from_array(np.asarray(a), 100) for a in (X, successes, trials))
    for model in (
        LogisticRegression(**options).fit(X, successes, trials=trials),
        train(table, "clicks", trials="impressions", drop="site", **options),
    ):
        summary = model.summary().set_index("term")
        summary = summary.loc[sorted(summary.index, key=lambda term: (len(term) < 3, term))]
        np.testing.assert_allclose(summary.coef, expected.params, atol=1e-6)
        np.testing.assert_allclose(summary.std_error, expected.bse, rtol=1e-4)


def test_metrics_weigh_each_trial():
    X, successes, trials = make_counts()
    model = LogisticRegression().fit(X, successes, trials=trials)
    X_rows, y, weights = expand_rows(X, successes, trials)
    scores, predictions = model.predict_proba(X_rows)[:, 1], model.predict(X_rows)
    evaluation = model.evaluate(X, successes, trials=trials)
    assert (evaluation.rows, evaluation.weight) == (len(X), pytest.approx(trials.sum()))
    for name, values in ("log_loss", scores), ("roc_auc", scores), ("f1", predictions):
        metric = getattr(metrics, name if name == "log_loss" else f"{name}_score")
        assert getattr(evaluation, name) == pytest.approx(metric(y, values, sample_weight=weights))
    accuracy = metrics.accuracy_score(y, predictions, sample_weight=weights)
    assert model.score(X, successes, trials=trials) == pytest.approx(accuracy)


@pytest.mark.parametrize(("Cs", "class_weight"), [([0.01, 1], "balanced"), ([0.01, np.inf], None)])
def test_search_equals_that_of_the_expanded_rows(Cs, class_weight):
    X, successes, trials = make_counts()
    folds = list(KFold(3).split(X))
    expanded_folds = [[np.append(rows, rows + len(X)) for rows in fold] for fold in folds]
    options = {"Cs": Cs, "class_weight": class_weight, "tol": 1e-6}
    model = LogisticRegressionCV(cv=folds, **options).fit(X, successes, trials=trials)
    expected = LogisticRegressionCV(cv=expanded_folds, **options)
    expected.fit(*expand_rows(X, successes, trials))
    np.testing.assert_allclose(model.scores_, expected.scores_, rtol=1e-5)


def test_only_a_column_without_both_outcomes_separates():
    X, successes, trials = make_counts()
    flag = (successes == 0) & (trials > 0) & (np.arange(len(X)) % 2 == 0)
    X = np.column_stack([X, flag])
    with pytest.warns(ConvergenceWarning, match="Separation: column 4"):
        LogisticRegression(C=np.inf).fit(X, successes, trials=trials)
    successes[(flag & (trials > 1)).argmax()] = 1
    assert LogisticRegression(C=np.inf).fit(X, successes, trials=trials).converged_


def test_table_with_a_success_in_every_row_is_split_scored_and_reloaded(tmp_path):
    table = make_table(row_count=600).query("clicks > 0")
    table["clicks"] /= table.impressions
    table.to_csv(path := tmp_path / "rates.csv", index=False, sep=";", decimal=",")
    options = {"trials": "impressions", "threshold": "f1", "report": tmp_path / "report.html"}
    model = train(path, "clicks", test=table, features="auto", **options)
    assert "impressions" not in model.formula_
    model.save(tmp_path / "model")
    # Rows with only 0 and 1 are read as the training rows were: as proportions.
    complete = table.query("clicks == 1")
    evaluation = load(tmp_path / "model").evaluate(complete)
    losses = -model.predict_log_proba(complete)[:, 1]
    assert evaluation.log_loss == pytest.approx(np.average(losses, weights=complete.impressions))
    assert model.test_scores_ == pytest.approx(model.evaluate(path).get_metrics())
    assert model.rows_["test"] == model.test_evaluation_.rows == len(table)
    held_out = train(table, "clicks", trials="impressions", test_size=0.25, cv=3)
    assert held_out.rows_["test"] == round(len(table) / 4)


def test_label_of_only_zeros_and_ones_counts_successes(caplog):
    table = make_table().query("impressions > 0").assign(clicks=lambda t: t.clicks.clip(upper=1))
    model = train(table, "clicks", trials="impressions", tol=1e-6)
    mean = np.average(model.predict_proba(table)[:, 1], weights=table.impressions)
    assert mean == pytest.approx(table.clicks.sum() / table.impressions.sum(), rel=1e-4)
    assert "reads as counts of successes" in caplog.text


@pytest.mark.parametrize(
    ("clicks", "impressions", "message"),
    [
        (9, 8, "9.* exceeds the row's `trials`"),
        (-1, 8, "-1.* negative number of successes"),
        (2.5, 8, r"2\.5.* is not whole"),
        (1, 8.5, r"8\.5.* is not a count of `trials`"),
        (0, -2, "-2.* is not a count of `trials`"),
        (1, np.nan, "trials"),
    ],
)
def test_invalid_counts_are_refused(clicks, impressions, message):
    table = make_table(row_count=30).astype({"clicks": float, "impressions": float})
    table.loc[7, ["clicks", "impressions"]] = clicks, impressions
    with pytest.raises(ValueError, match=message):
        train(table, "clicks", trials="impressions")
    with pytest.raises(ValueError, match=message):
        LogisticRegression().fit(table[["a"]], table.clicks, trials=table.impressions)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resample": "under"}, "`resample`.*`trials`"),
        ({"positive": 1}, "no classes for `positive`"),
        ({"weight": "impressions"}, "both the weight and the trials"),
    ],
)
def test_contradicting_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        train(make_table(row_count=30), "clicks", trials="impressions", **options)


def test_estimator_remembers_that_y_held_proportions():
    X, successes, trials = make_counts()
    model = LogisticRegression().fit(X, successes / np.maximum(trials, 1), trials=trials)
    assert model.score(X, model.predict(X), trials=trials) == 1
