"""New data may lack the columns that cannot affect a prediction."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from dist_logreg import train

pytestmark = pytest.mark.usefixtures("working_directory")

OPTIONS = {"drop": ["id", "batch"], "l1_ratio": 1, "C": 0.05}


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    columns = {name: rng.normal(size=300).round(3) for name in ("id", "batch", "noise", "x", "z")}
    table = pd.DataFrame(columns).assign(town=rng.choice(["a", "b"], 300), empty=np.nan)
    return table.assign(y=(table.x - table.z > 0.3).astype(int))


@pytest.fixture(scope="module")
def model(frame):
    return train(frame, "y", **OPTIONS)


def compute_probabilities(model, frame):
    coef = pd.Series(model.coef_[0], model.terms_)
    assert not coef.drop(["x", "z"]).any()
    return expit(frame[["x", "z"]] @ coef[["x", "z"]] + model.intercept_[0]).to_numpy()


def test_unused_columns_may_be_absent_or_invalid(frame, model, backend):
    expected = compute_probabilities(model, frame)
    frame[["z", "x", "y"]].to_csv("in.csv", index=False)
    for data in "in.csv", frame[["z", "x"]], frame.assign(noise="word"):
        np.testing.assert_allclose(model.predict_proba(data)[:, 1], expected)
    assert model.evaluate("in.csv").log_loss == pytest.approx(model.evaluate(frame).log_loss)
    with pytest.raises(ValueError, match="no column 'z'"):
        model.predict(frame.drop(columns="z"))


@pytest.mark.parametrize("names", ["x z", "x z y", "noise x z town", "noise x z town empty y"])
def test_file_with_no_header_may_omit_groups_of_columns(frame, model, names):
    frame[names.split()].to_csv("in.csv", index=False, header=False)
    expected = compute_probabilities(model, frame)
    np.testing.assert_allclose(model.predict_proba("in.csv")[:, 1], expected)


def test_ambiguous_column_count_is_refused_unless_the_label_is_required(frame, model):
    """Five columns can also be those that were not dropped, without the label."""
    frame[["noise", "x", "z", "town", "y"]].to_csv("in.csv", index=False, header=False)
    with pytest.raises(ValueError, match="no header and 5 columns"):
        model.predict("in.csv")
    assert model.evaluate("in.csv").log_loss == pytest.approx(model.evaluate(frame).log_loss)


def test_missing_error_applies_to_an_unused_column_that_is_present(frame):
    model = train(frame, "y", missing="error", **OPTIONS)
    expected = compute_probabilities(model, frame)
    np.testing.assert_allclose(model.predict_proba(frame[["x", "z"]])[:, 1], expected)
    with pytest.raises(ValueError, match=r"'noise'.* is missing"):
        model.predict(frame[["x", "z"]].assign(noise=np.nan))


def test_model_with_only_an_intercept_predicts_every_row(frame):
    model = train(frame, "y", l1_ratio=1, C=1e-4, tol=1e-8)
    frame.to_csv("in.csv", index=False)
    frame.to_parquet("in.parquet")
    for data in frame[["id"]], "in.csv", "in.parquet":
        assert model.write_predictions(data, "out.csv") == len(frame)
        np.testing.assert_allclose(pd.read_csv("out.csv").p_1, frame.y.mean())
        assert model.evaluate(data if isinstance(data, str) else frame).rows == len(frame)
