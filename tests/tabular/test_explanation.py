"""`Model.explain`, and the reasons of `write_predictions`."""

from dataclasses import replace

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dist_logreg import Model, train
from dist_logreg.cli.app import app
from dist_logreg.tabular import output
from tests.table_support import make_customers, write_sources

FORMULA = "~ bs(age, df=4) + income + plan + income:plan + member:town + text(note)"
GROUPS = {"age", "income", "plan", "income:plan", "member:town", "note"}


@pytest.fixture(scope="module")
def frame():
    frame, rng = make_customers(300), np.random.default_rng(1)
    return frame.assign(
        note=[" ".join(words) for words in rng.choice(["late", "kind", "rude"], (300, 2))],
        grade=np.where(frame.left == "yes", "a", rng.choice(["b", "c"], 300)),
        **{f"shift{index}": rng.normal(size=300) for index in range(3)},
    )


@pytest.fixture(scope="module")
def binary_model(frame):
    return train(frame, formula="left" + FORMULA, offset="shift0")


@pytest.fixture(scope="module")
def softmax_model(frame):
    offsets = ["shift0", "shift1", "shift2"]
    return train(frame, formula="grade" + FORMULA, offset=offsets, l1_ratio=0.5, C=3)


def assert_reasons(written, contributions, reason_count):
    """`contributions` has a column for each candidate."""
    order = np.argsort(-contributions.abs().to_numpy(), axis=1)[:, :reason_count]
    assert_array_equal(written.filter(like="reason_"), contributions.columns.to_numpy()[order])
    expected = np.take_along_axis(contributions.to_numpy(), order, axis=1)
    assert_allclose(written.filter(like="contribution_"), expected, rtol=0, atol=1e-12)


def test_contributions_are_the_centered_products_of_values_and_coefficients(frame):
    table = frame[["age", "member", "plan", "left"]].set_axis(frame.index[::-1])
    model = train(table, "left")
    coef = pd.Series(model.coef_[0], model.terms_)
    expected = table[["age", "member"]] * coef[["age", "member"]]
    expected["plan"] = coef["plan=" + table.plan].to_numpy()
    expected = (expected - expected.mean()).assign(Intercept=model.decision_function(table).mean())
    pd.testing.assert_frame_equal(model.explain(table), expected, rtol=0, atol=1e-12)


def test_rows_sum_to_the_logit_for_every_source(frame, binary_model, tmp_path, backend):
    new_rows = frame.assign(plan=frame.plan.where(frame.age > 25, "unseen"))
    expected = binary_model.decision_function(new_rows)
    for source in write_sources(new_rows, tmp_path):
        result = binary_model.explain(source)
        result = result.compute() if isinstance(source, dd.DataFrame) else result
        assert set(result) == {*GROUPS, "shift0", "Intercept"}
        assert_allclose(result.sum(axis=1), expected, rtol=0, atol=1e-12)
        assert_allclose(result.shift0, frame.shift0)


def test_several_classes_have_a_row_for_each_class(frame, softmax_model):
    result = softmax_model.explain(frame)
    logits = result.sum(axis=1).unstack("class")
    assert list(logits) == ["a", "b", "c"]
    assert_allclose(logits, softmax_model.decision_function(frame), rtol=0, atol=1e-12)
    assert_allclose(result.shift1.unstack("class"), np.outer(frame.shift1, [0, 1, 0]))
    assert_allclose(softmax_model.explain(dd.from_pandas(frame, 2)).compute(), result, atol=1e-12)
    assert list(softmax_model.explain(frame[:0])) == list(result)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_reasons_are_the_largest_contributions(
    frame, binary_model, tmp_path, monkeypatch, backend, suffix
):
    monkeypatch.setattr(output, "MAX_BATCH_PROBABILITIES", 1000)
    path = tmp_path / f"out.{suffix}"
    assert binary_model.write_predictions(frame, path, id="town", reasons=2) == len(frame)
    written = getattr(pd, f"read_{suffix}")(path)
    assert list(written)[4:] == ["reason_1", "contribution_1", "reason_2", "contribution_2"]
    assert_allclose(written[["p_no", "p_yes"]], binary_model.predict_proba(frame), atol=1e-14)
    assert_reasons(written, binary_model.explain(frame)[list(GROUPS)], 2)


def test_reasons_of_a_softmax_are_for_the_predicted_class(frame, softmax_model, tmp_path):
    softmax_model.write_predictions(frame, tmp_path / "out.parquet", reasons=3)
    written = pd.read_parquet(tmp_path / "out.parquet")
    contributions = softmax_model.explain(frame)[list(GROUPS)]
    contributions -= contributions.groupby("row").transform("mean")
    assert_reasons(written, contributions.loc[list(written.prediction.items())], 3)


def test_column_with_zero_coefficients_is_optional_and_is_no_reason(frame, tmp_path):
    model = train(frame[["age", "shift0", "left"]], "left", l1_ratio=1, C=0.05)
    assert not model.explain(frame[["age"]]).shift0.any()
    model.write_predictions(frame[["age"]], tmp_path / "out.csv", reasons=10**9)
    written = pd.read_csv(tmp_path / "out.csv")
    assert list(written)[-2:] == ["reason_2", "contribution_2"]
    assert (written.reason_1 == "age").all()
    assert written[["reason_2", "contribution_2"]].isna().all(axis=None)


def test_ambiguous_names_are_quoted(frame):
    table = frame.assign(**{"Intercept": frame.shift0, "age:member": frame.shift1})
    model = train(table, formula="left ~ Intercept + `age:member` + log(age):member")
    assert set(model.explain(table)) == {"`Intercept`", "`age:member`", "age:member", "Intercept"}


def test_command_writes_column_names_as_text(frame, working_directory, caplog):
    table = frame[["age", "member", "left"]].rename(columns={"age": "=SUM(1)"})
    table.to_csv("in.csv", index=False)
    train(table, "left").save("model")
    app(["predict", "model", "in.csv", "--out", "out.csv", "--reasons", "1"], standalone_mode=False)
    counts = pd.read_csv("out.csv").reason_1.value_counts()
    assert set(counts.index) == {"'=SUM(1)", "member"}
    assert f"""{counts["'=SUM(1)"]} values in column 'reason_1'""" in caplog.text


def test_model_without_training_means_explains_but_has_no_reasons(
    frame, binary_model, tmp_path, caplog
):
    model = Model(replace(binary_model.state, effects=None))
    assert_allclose(model.explain(frame).sum(axis=1), model.decision_function(frame), atol=1e-12)
    assert "predates the training means" in caplog.text
    with pytest.raises(ValueError, match="predates the training means that `reasons`"):
        model.write_predictions(frame, tmp_path / "out.csv", reasons=1)


def test_invalid_requests_are_refused(frame, binary_model, tmp_path):
    for reasons in -1, 1.5, True, "2":
        with pytest.raises(ValueError, match="`reasons` must be a non-negative integer"):
            binary_model.write_predictions(frame, tmp_path / "out.csv", reasons=reasons)
    with pytest.raises(ValueError, match="'reason_1' has the same name as an output column"):
        binary_model.write_predictions(
            frame.assign(reason_1=0), tmp_path / "out.csv", id="reason_1", reasons=1
        )
    (path := tmp_path / "rows.svm").write_text("0 1:1\n1 1:2\n0 1:3\n1 1:4\n")
    with pytest.raises(ValueError, match="LIBSVM files has no columns"):
        train(path).explain(path)
