import csv

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from dist_logreg import train
from tests.support import parametrize_backends
from tests.table_support import fit_reference_pipeline, make_customers

pytestmark = pytest.mark.usefixtures("working_directory")
FRAME = make_customers()
NEW_FRAME = (
    make_customers(900, seed=1).drop(columns="left").assign(key=[f"{row:05}" for row in range(900)])
)


@pytest.fixture(scope="module")
def model():
    return train(FRAME, "left", tol=1e-10)


def test_new_levels_set_no_indicator_and_are_counted(model, caplog):
    frame = NEW_FRAME.assign(town=NEW_FRAME.town.mask(NEW_FRAME.index < 17, "nowhere")).iloc[
        :, ::-1
    ]
    reference = fit_reference_pipeline(FRAME)
    for method in "predict_proba", "predict_log_proba", "decision_function":
        assert_allclose(getattr(model, method)(frame), getattr(reference, method)(frame), atol=1e-7)
    assert "column 'town': 17 values not seen in training" in caplog.text


def test_missing_value_in_a_complete_training_column_is_imputed(model, caplog):
    single_row = NEW_FRAME[:1]
    assert_allclose(
        model.predict_proba(single_row.assign(age=None)),
        model.predict_proba(single_row.assign(age=FRAME.age.mean())),
    )
    assert "column 'age': 1 missing" in caplog.text


@parametrize_backends(
    {
        "out": ["out.csv", "out.tsv", "out.csv.gz", "out.parquet", "out/"],
        "name": ["new.csv", "new.csv.gz"],
    }
)
@pytest.mark.usefixtures("small_batches", "backend")
def test_rows_are_written_in_order_with_their_ids(working_directory, model, name, out):
    NEW_FRAME.to_csv(name, index=False)
    assert model.write_predictions(name, out, id="KEY") == 900
    files = sorted((working_directory / out).iterdir()) if out.endswith("/") else [out]
    read_file = (
        pd.read_parquet
        if "parquet" in out
        else lambda f: pd.read_csv(f, sep="\t" if "tsv" in out else ",", dtype={"key": str})
    )
    actual = pd.concat(map(read_file, files))
    assert list(actual) == ["key", "prediction", "p_no", "p_yes"]
    assert (actual.key.tolist(), actual.prediction.tolist()) == (
        NEW_FRAME.key.tolist(),
        model.predict(NEW_FRAME).tolist(),
    )
    assert_allclose(actual[["p_no", "p_yes"]], model.predict_proba(NEW_FRAME))
    assert len(list(working_directory.iterdir())) == 2


def test_spreadsheet_formulas_are_escaped(working_directory):
    model = train(FRAME.replace({"left": {"yes": "=1+1", "no": "-1"}}), "left")
    keys = ["=HYPERLINK(1)", "+cmd|a", " @a", "-2+3", "\t=1", "-1", "+2.5e3", "a=b"]
    model.write_predictions(NEW_FRAME[:8].assign(**{"=key": keys}), "out.csv", id="=key")
    with (working_directory / "out.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=key", "prediction", "p_-1", "p_=1+1"]
    assert [row[0] for row in rows] == [f"'{key}" for key in keys[:5]] + keys[5:]
    assert {row[1] for row in rows} == {"'=1+1", "-1"}


@pytest.mark.parametrize(
    ("out", "separator"), [("out.csv", ","), ("out.tsv.gz", "\t"), ("out/", ",")]
)
@pytest.mark.usefixtures("backend")
def test_inert_text_is_unchanged_and_escapes_are_counted(working_directory, caplog, out, separator):
    model = train(FRAME.replace({"left": {"yes": "+", "no": "-"}}), "left")
    inert = ["-Nx0", "@ann", "+", "-", "--a_b-1", "@José", "-张三", "＠ann"]
    risky = ["=A1", "@SUM(1)", "-a|b", "+a b", "-a\n", "@a.b", "-a!A1"]
    ids = {"@key": inert + risky, "-a+b": "-x"}
    model.write_predictions(NEW_FRAME[: len(ids["@key"])].assign(**ids), out, id=list(ids))
    [path] = (working_directory / out).iterdir() if out.endswith("/") else [out]
    written = pd.read_csv(path, sep=separator)
    assert list(written) == ["@key", "'-a+b", "prediction", "p_+", "p_-"]
    assert written["@key"].tolist() == inert + [f"'{key}" for key in risky]
    assert set(written.prediction) == {"+", "-"}
    [notice] = [message for message in caplog.messages if "apostrophe" in message]
    assert f": {len(risky)} values in column '@key', 1 column name." in notice


@pytest.mark.parametrize(("out", "key"), [("out.csv", "-Nx0"), ("out.parquet", "=1+1")])
def test_no_notice_without_escapes(model, caplog, out, key):
    assert model.write_predictions(NEW_FRAME.assign(**{key: key}), out, id=key) == len(NEW_FRAME)
    assert "apostrophe" not in caplog.text


@pytest.mark.parametrize("out", ["out.csv", "out.parquet"])
def test_empty_input_writes_only_the_header(model, out):
    NEW_FRAME[:0].to_csv("new.csv", index=False)
    assert model.write_predictions("new.csv", out) == 0
    assert (pd.read_csv if "csv" in out else pd.read_parquet)(out).shape == (0, 3)
    assert model.predict_proba(NEW_FRAME[:0]).shape == (0, 2)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("old.csv", "line 901, column 'age': 'old'"),
        ("new/", "line 901"),
        ("new.csv", "would overwrite"),
        (".", "not an empty directory"),
        ("out.xls", "must end in"),
    ],
)
@pytest.mark.usefixtures("small_batches")
def test_failure_modifies_no_file(working_directory, model, out, message):
    NEW_FRAME.assign(age=np.where(NEW_FRAME.index == 899, "old", NEW_FRAME.age)).to_csv(
        "new.csv", index=False
    )
    (working_directory / "old.csv").write_text("earlier predictions")
    original_files = {path: path.read_bytes() for path in working_directory.iterdir()}
    with pytest.raises((ValueError, OSError), match=message):
        model.write_predictions("new.csv", out)
    assert {path: path.read_bytes() for path in working_directory.iterdir()} == original_files


def test_input_is_not_overwritten_through_a_tilde_path(working_directory, model, monkeypatch):
    monkeypatch.setenv("HOME", str(working_directory))
    NEW_FRAME.to_csv("new.csv", index=False)
    with pytest.raises(ValueError, match="would overwrite the data"):
        model.write_predictions("new.csv", "~/new.csv")
