"""Spreadsheet errors, `na_values`, fullwidth digits, quoted numbers and columns of mixed codes."""

import json

import numpy as np
import pandas as pd
import pytest

from dist_logreg import load, train
from tests.table_support import assert_same_model, make_customers, write_sources

pytestmark = pytest.mark.usefixtures("working_directory")
FRAME = make_customers(200)
FULLWIDTH = str.maketrans("0123456789.-", "０１２３４５６７８９．－")


def train_model(data, **options):
    return train(data, "left", tol=1e-10, **options)


def test_spreadsheet_errors_and_fullwidth_digits():
    frame = FRAME.assign(day=pd.Timestamp("2024-01-01") + pd.to_timedelta(FRAME.index, "D"))
    text = frame.astype(str)
    text.loc[::3, ["income", "day"]] = text[["income", "day"]][::3].map(
        lambda value: value.translate(FULLWIDTH), na_action="ignore"
    )
    errors = pd.Series(np.resize(["#DIV/0!", "#VALUE!", "#REF!", "#WERT!"], len(frame)))
    text.fillna({"income": errors}).to_csv("a.csv", index=False)
    assert_same_model(train_model("a.csv"), train_model(frame))


def test_quoted_integers_in_json_are_numbers_only_if_every_number_is_quoted():
    FRAME.astype(str).to_json("a.jsonl", orient="records", lines=True)
    assert_same_model(train_model("a.jsonl"), train_model(FRAME))
    (frame := FRAME.astype({"age": str})).to_json("b.jsonl", orient="records", lines=True)
    assert_same_model(train_model("b.jsonl"), train_model(frame))


def test_json_keys_may_be_absent_from_a_whole_file(caplog):
    frame = FRAME.assign(income=FRAME.income.where(FRAME.index >= 100))
    frame[:100].drop(columns="income").to_json("a.jsonl", orient="records", lines=True)
    frame[100:].to_json("b.jsonl", orient="records", lines=True)
    assert_same_model(model := train_model("*.jsonl"), train_model(frame))
    np.testing.assert_allclose(model.predict_proba("*.jsonl"), model.predict_proba(frame))
    assert "no row has" not in caplog.text
    np.testing.assert_allclose(model.predict_proba("a.jsonl"), model.predict_proba(frame[:100]))
    assert "no row has 'income'" in caplog.text


def test_na_values_are_stored_and_applied_at_prediction(working_directory):
    clean = FRAME.assign(age=FRAME.age.where(FRAME.index % 9 > 0), plan=FRAME.plan.shift(3))
    marked = clean.fillna({"age": -999, "income": -999, "plan": " unknown"}).astype({"age": int})
    expected = train_model(clean)
    for data in write_sources(marked, working_directory):
        train_model(data, na_values=[-999, "unknown"]).save("model.npz")
        assert_same_model(model := load("model.npz"), expected)
        np.testing.assert_allclose(model.predict_proba(data), expected.predict_proba(clean))
    np.testing.assert_allclose(
        model.predict_proba(marked.replace({"age": {-999: -1}}), na_values=-1),
        expected.predict_proba(clean),
    )
    assert model.evaluate(marked).get_metrics() == pytest.approx(
        expected.evaluate(clean).get_metrics()
    )
    model.write_predictions(marked, "out.csv", id="age")
    assert pd.read_csv("out.csv").age.tolist() == marked.age.tolist()
    expected.save("plain.npz")
    headers = [np.load(name)["header"] for name in ("plain.npz", "model.npz")]
    assert [json.loads(header.tobytes())["version"] for header in headers] == [1, 2]


def test_many_different_non_numbers_make_a_column_text(small_batches, caplog):
    codes = [f"A/{index % 50}" if index % 5 == 0 else str(index % 7) for index in FRAME.index]
    FRAME.assign(ticket=codes).to_csv("a.csv", index=False)
    assert_same_model(train_model("a.csv"), train_model("a.csv", categorical="ticket"))
    assert "column 'ticket' is read as text: 40 of its 200 values" in caplog.text
    FRAME.assign(ticket=[code.partition("/")[0] for code in codes]).to_csv("a.csv", index=False)
    with pytest.raises(ValueError, match="line 2, column 'ticket': 'A' is not a number"):
        train_model("a.csv")
