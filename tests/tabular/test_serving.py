"""Exports to ONNX and to scikit-learn."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import dump_svmlight_file

from dist_logreg import LogisticRegression, LogisticRegressionCV, train
from tests.support import get_public_data_path, make_problem
from tests.table_support import make_customers


def run_onnx(model, columns, path):
    model.to_onnx(path)
    onnx.checker.check_model(path, full_check=True)
    session, feed = onnxruntime.InferenceSession(path), {}
    for graph_input in session.get_inputs():
        column = columns[graph_input.name]
        if graph_input.type == "tensor(string)":
            column = column.astype(object).fillna("").astype(str).to_numpy(object)
        else:
            column = np.asarray(column, float)
        feed[graph_input.name] = column.reshape(len(column), -1)
    return session.run(None, feed)


def assert_onnx_matches_model(model, frame, directory):
    predicted, probabilities = run_onnx(model, frame, directory / "model.onnx")
    assert_allclose(probabilities, model.predict_proba(frame), rtol=0, atol=1e-12)
    assert_array_equal(predicted, model.predict(frame))


@pytest.mark.parametrize(
    ("label", "options"),
    [
        ("left", {"threshold": 0.3, "positive": "no", "offset": "member"}),
        ("left", {"min_count": 66, "reference": {"plan": "pro max"}, "categorical": "age"}),
        ("member", {"C": np.inf, "scale": "minmax"}),
        ("plan", {}),
        ("plan", {"multi_class": "ovr"}),
    ],
)
def test_onnx_matches_the_model(tmp_path, label, options):
    def make_table(**options):
        return make_customers(**options).rename(columns={"town": "probabilities"})

    test_table = make_table(seed=1, town_count=8).astype({"age": float})
    test_table.loc[:5, ["age", "probabilities"]] = None
    assert_onnx_matches_model(train(make_table(), label, **options), test_table, tmp_path)


@pytest.mark.parametrize(
    ("name", "separator", "codes"),
    [("tables/bank-full.csv.gz", ";", None), ("heart/heart_disease_zh.csv", ",", [2, 6, 10, 12])],
)
def test_onnx_on_public_tables(tmp_path, name, separator, codes):
    model = train(get_public_data_path(name), -1, categorical=codes)
    assert_onnx_matches_model(
        model, pd.read_csv(get_public_data_path(name), sep=separator), tmp_path
    )


def test_onnx_of_libsvm(working_directory):
    X, y = make_problem(class_count=3)
    dump_svmlight_file(X, y, "data")
    model = train("data")
    assert_allclose(run_onnx(model, {"features": X}, "model.onnx")[1], model.predict_proba(X))


def test_onnx_rejects_a_hashed_column(working_directory):
    with pytest.raises(ValueError, match="'town' is hashed"):
        train(make_customers(), "left", hash_buckets=4).to_onnx("model.onnx")
    assert not list(working_directory.iterdir())


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "model",
    [
        LogisticRegression(l1_ratio=1),
        LogisticRegression(multi_class="ovr"),
        LogisticRegressionCV(Cs=2),
    ],
)
def test_to_sklearn_predicts_identically_without_this_package(model, classes):
    X, y = make_problem(class_count=classes)
    X, y = pd.DataFrame(X).add_prefix("x"), np.array(["a", "b", "c"])[y]
    saved = pickle.dumps(model.fit(X, y).to_sklearn())
    assert b"dist_logreg" not in saved
    assert_allclose(pickle.loads(saved).predict_proba(X), model.predict_proba(X), atol=1e-12)
    assert_array_equal(pickle.loads(saved).predict(X), model.predict(X))


@pytest.mark.parametrize(
    ("classes", "sentinel"),
    [(["no", "yes"], ""), ([0, 1], -1), ([-1, 1], -2), ([False, True], -1), ([3, 7, 20], -1)],
)
def test_onnx_predicts_the_sentinel_for_a_disallowed_missing_value(tmp_path, classes, sentinel):
    frame = make_customers(row_count=90).dropna().reset_index(drop=True)
    model = train(frame.assign(left=np.resize(classes, len(frame))), "left", missing="error")
    expected = model.predict(frame[4:])
    frame.loc[0, "income"], frame.loc[1, "income"] = np.nan, np.inf
    frame.loc[2, "plan"], frame.loc[3, "town"] = None, " "
    predicted, probabilities = run_onnx(model, frame, tmp_path / "model.onnx")
    assert predicted.tolist() == [sentinel] * 4 + expected.tolist()
    assert np.isnan(probabilities[:4]).all()
    assert np.isfinite(probabilities[4:]).all()


def test_onnx_predicts_the_sentinel_for_a_missing_offset(tmp_path):
    model = train(frame := make_customers(row_count=90), "left", offset="member")
    predicted, _ = run_onnx(model, frame.assign(member=np.nan), tmp_path / "model.onnx")
    assert set(predicted) == {""}


@pytest.mark.parametrize("levels", [[" pro max", "basic  ", " ", None, np.nan], [""], []])
def test_onnx_reads_spaces_and_nulls_in_a_category_as_the_model_does(tmp_path, levels):
    frame = make_customers(row_count=90)[["plan", "left"]]
    model = train(frame.assign(plan=frame.plan.mask(frame.index < 9)), "left")
    model.to_onnx(tmp_path / "model.onnx")
    column = np.array(levels, object).reshape(-1, 1)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    expected = model.predict_proba(pd.DataFrame(column, columns=["plan"]))
    assert_allclose(session.run(None, {"plan": column})[1], expected)
