"""The options `time` and `test`, and the independence of a model from its test rows."""

import json
import zipfile

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, precision_recall_curve
from sklearn.model_selection import TimeSeriesSplit, cross_val_score

from dist_logreg import compare, load, train
from tests.table_support import assert_same_model, make_customers
from tests.tabular.test_splitting import get_training_mask
from tests.text_support import make_reviews

DAYS = np.random.default_rng(0).permutation(400)
FRAME = make_customers().assign(joined=pd.Timestamp("2020-01-01") + pd.to_timedelta(DAYS, "D"))
TRAINING, TEST = FRAME[DAYS < 300], FRAME[DAYS >= 300]


def train_model(frame=FRAME, **options):
    return train(frame, "left", tol=1e-10, **options)


@pytest.mark.parametrize(
    "times", [FRAME.joined, FRAME.joined.dt.strftime("%d/%m/%Y"), DAYS - 99.5, DAYS.astype(str)]
)
def test_the_latest_rows_are_held_out(times):
    model = train_model(FRAME.assign(joined=times), time="joined", test_size=0.25)
    assert_same_model(model, train_model(TRAINING, drop="joined"))
    expected = log_loss(TEST.left, model.predict_proba(TEST.drop(columns="joined")))
    assert model.test_scores_["log_loss"] == pytest.approx(expected)


@settings(max_examples=15)
@given(counts=st.lists(st.integers(1, 9), min_size=2, max_size=5), test_size=st.floats(0.2, 0.95))
def test_the_boundary_is_the_nearest_change_of_time(counts, test_size):
    times = np.repeat(np.arange(len(counts)), 2 * np.array(counts))[::-1]
    frame = pd.DataFrame({"time": times, "x": 1.5, "left": np.arange(len(times)) % 2})
    test_count = train_model(frame, time="time", test_size=test_size).rows_["test"]
    valid_counts, target = np.cumsum(counts[:0:-1]) * 2, round(test_size * len(times))
    assert test_count in valid_counts
    assert abs(test_count - target) == abs(valid_counts - target).min()


def test_folds_match_time_series_split():
    frame = FRAME[["age", "member", "joined", "left"]]
    options = {"cv": 3, "C": [0.01, 1], "scoring": "neg_log_loss", "scale": "none"}
    model = train_model(frame, time="joined", test_size=0.25, **options)
    rows = TRAINING.sort_values("joined")
    for C, scores in zip(options["C"], model.scores_[:, 0].T, strict=True):
        reference = LogisticRegression(alpha=1 / C, solver="newton-cholesky", tol=1e-12)
        X, cv = rows[["age", "member"]], TimeSeriesSplit(3)
        expected = cross_val_score(reference, X, rows.left, cv=cv, scoring="neg_log_loss")
        assert_allclose(scores, expected, atol=1e-6)


def test_a_threshold_is_chosen_on_the_latest_training_rows():
    frame = FRAME[["age", "member", "joined", "left"]]
    model = train_model(frame, time="joined", threshold="f1", scale="none")
    earlier_model = train_model(frame[DAYS < 320], drop="joined", scale="none")
    latest = frame[DAYS >= 320]
    precision, recall, _ = precision_recall_curve(
        latest.left == "yes", earlier_model.predict_proba(latest)[:, 1]
    )
    best = np.argmax(precision * recall / (precision + recall + 1e-300))
    assert model.threshold_choice_["precision"] == pytest.approx(precision[best])
    assert model.threshold_choice_["recall"] == pytest.approx(recall[best])


def test_time_and_test_do_not_depend_on_the_layout(working_directory, request):
    frame = FRAME.assign(joined=DAYS // 7)
    options = {"time": "joined", "cv": 2, "C": [0.01, 0.03]}
    expected = train_model(frame, test_size=0.25, **options)
    request.getfixturevalue("client"), request.getfixturevalue("small_batches")
    frame.sort_values("age").to_parquet("data.parquet", row_group_size=70)
    training, test = frame[frame.joined < 43], frame[frame.joined >= 43]
    test.to_csv("test.csv", index=False)
    for model in (
        train_model("data.parquet", partition="column", test_size=0.25, **options),
        train_model(dd.from_pandas(training, 5), partition=(2, 2), test="test.csv", **options),
    ):
        assert_same_model(model, expected)
        assert_allclose(model.scores_, expected.scores_, atol=1e-8)
        assert model.test_scores_ == pytest.approx(expected.test_scores_)
        assert model.rows_ == expected.rows_


def test_time_is_a_feature_only_if_a_formula_names_it():
    options = {"time": "joined", "test_size": 0.25}
    assert not any("joined" in term for term in train(FRAME, formula="left ~ .", **options).terms_)
    for formula in "left ~ age + joined", "left ~ age + month(joined)":
        assert_same_model(
            train(FRAME, formula=formula, **options), train(TRAINING, formula=formula)
        )


@pytest.mark.parametrize(
    ("times", "options", "message"),
    [
        (FRAME.joined.where(DAYS != 5), {}, r"row \d+, column 'joined': the value is missing"),
        (FRAME.plan, {}, "`time` needs numbers or dates"),
        (np.nan, {}, "'joined' is empty"),
        (7, {}, "every row has the same `time`"),
        (DAYS // 100, {"cv": 3}, "too few distinct values .* 4 periods. Use fewer folds"),
        (DAYS, {"test_size": 0.001}, "the test set is empty"),
        (DAYS, {"group": "town"}, "`time` and `group`"),
        (DAYS, {"drop": "joined"}, "cannot be both"),
        (DAYS, {"weight": "joined"}, "cannot be both"),
        (DAYS, {"categorical": "joined"}, "cannot be both"),
        (DAYS, {"test": TEST}, "`test` and `test_size`"),
    ],
)
def test_invalid_times_and_options_are_rejected(times, options, message):
    with pytest.raises(ValueError, match=message):
        train_model(FRAME.assign(joined=times), **{"time": "joined", "test_size": 0.25} | options)


def test_rows_with_no_time_can_be_dropped():
    frame = FRAME.assign(joined=FRAME.joined.where(DAYS >= 100)).drop(columns="income")
    rows = train_model(frame, time="joined", test_size=0.5, missing="drop").rows_
    assert (rows["training"], rows["test"], rows["incomplete"]) == (150, 150, 100)


def test_a_separate_table_is_scored_and_not_stored(working_directory):
    TRAINING.to_csv("training.csv", sep=";", index=False, header=False)
    TEST.to_csv("secret-name.csv", sep=";", index=False, header=False)
    options = {"label": 5, "weight": 0, "separator": ";"}
    model = train("training.csv", test="secret-name.csv", report="report.html", **options)
    assert model.test_scores_ == model.evaluate("secret-name.csv").get_metrics()
    assert model.rows_["test"] == model.test_evaluation_.rows == 100
    assert "the test rows" in (working_directory / "report.html").read_text()
    model.save("saved.model")
    assert "secret" not in json.dumps(load("saved.model").settings_)
    with zipfile.ZipFile("saved.model") as archive:
        assert not any(b"secret" in archive.read(name) for name in archive.namelist())
    frame = TEST.set_axis(model.state.predictor.schema.columns, axis=1)
    scores = train("training.csv", test=frame, **options).test_scores_
    assert scores == pytest.approx(model.test_scores_)


def test_a_separate_libsvm_file_is_scored(working_directory):
    (working_directory / "training.svm").write_text("1 1:1\n-1 2:1\n" * 5)
    (working_directory / "test.svm").write_text("1 1:1 9:1\n1 2:1\n")
    model = train("training.svm", test="test.svm")
    assert (model.coef_.shape, model.test_scores_["accuracy"]) == ((1, 2), 0.5)


@pytest.mark.parametrize(
    ("test", "message"),
    [
        (TEST.drop(columns="left"), "no column 'left'"),
        (TEST.drop(columns="age"), "no column 'age'"),
        (TEST.assign(age=[*TEST.age[1:].astype(str), "old"]), "'old' is not a number"),
        (TEST.assign(left="maybe"), "'maybe'"),
        (TEST.assign(left=None), "no row with a label"),
        (0.2, "Did you mean `test_size=0.2`"),
    ],
)
def test_a_separate_table_is_checked_before_the_fit(monkeypatch, test, message):
    monkeypatch.delattr("dist_logreg.fitting.fit.scatter_arrays")
    with pytest.raises(ValueError, match=f"`test`.*{message}"):
        train_model(TRAINING, test=test)


@pytest.mark.parametrize("option", ["report", "checkpoint"])
def test_a_separate_table_is_not_overwritten(tmp_path, option):
    TEST.to_csv(path := tmp_path / "test.csv", index=False)
    with pytest.raises(ValueError, match="would overwrite the data"):
        train_model(TRAINING, test=path, **{option: path})


@pytest.mark.parametrize("option", ["time", "test"])
def test_compare_rejects_the_options(option):
    with pytest.raises(ValueError, match=f"compare does not support `{option}`"):
        compare(FRAME, label="left", **{option: "joined"})


@pytest.mark.parametrize("split", ["test_size", "time", "test"])
@pytest.mark.parametrize(
    "options",
    [
        {"cv": 2, "C": [0.1, 1], "threshold": "f1", "min_count": 2},
        {"formula": "left ~ bs(age) + bin(income, 3):plan + month(joined) + text(note) + town"},
        {"features": "auto"},
    ],
)
def test_changing_the_test_rows_changes_nothing_in_the_model(split, options):
    frame = FRAME.assign(note=make_reviews(400).review, count=1 + DAYS % 3)
    is_test = ~get_training_mask(frame, test_size=0.25) if split == "test_size" else DAYS >= 300
    replacements = {
        "age": frame.age * 1000,
        "income": np.where(DAYS % 2, np.nan, -5),
        "member": np.where(DAYS % 2, np.nan, 7),
        "plan": "new plan",
        "town": frame.town + frame.index.astype(str),
        "joined": frame.joined + pd.Timedelta(days=5000),
        "note": frame.note.str[::-1] + " 很好 kalo",
        "count": 50,
    }
    changed = frame.assign(
        **{name: frame[name].where(~is_test, value) for name, value in replacements.items()}
    )

    def train_on(rows):
        if split == "test":
            return train_model(rows[~is_test], test=rows[is_test], weight="count", **options)
        time = "joined" if split == "time" else None
        return train_model(rows, test_size=0.25, time=time, weight="count", **options)

    model, changed_model = train_on(frame), train_on(changed)
    for name in "terms_", "coef_", "intercept_", "C_", "scores_", "threshold_":
        assert_array_equal(getattr(changed_model, name), getattr(model, name))
    for rows in frame, changed:
        assert_array_equal(changed_model.predict_proba(rows), model.predict_proba(rows))
    assert changed_model.formula_ == model.formula_
    assert any(term.startswith("note=") for term in model.terms_)
    assert changed_model.test_scores_ != model.test_scores_
