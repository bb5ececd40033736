"""The columns of `trials` and `cluster_by`, alone and in a second role."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from dist_logreg import train


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    columns = {name: rng.integers(2, high, 200) for name, high in {"year": 20, "shown": 5}.items()}
    return pd.DataFrame(columns).assign(
        x=rng.normal(size=200),
        day=pd.to_datetime(columns["year"], unit="D", utc=True).tz_convert("America/Lima"),
        y=rng.integers(0, 2, 200),
        clicks=rng.binomial(columns["shown"], 0.4),
    )


def test_numeric_cluster_column_stays_numeric_in_a_formula(frame, caplog):
    model = train(frame, formula="y ~ x + year", C=np.inf, cluster_by="year")
    expected = smf.logit("y ~ x + year", frame).fit(
        disp=0, cov_type="cluster", cov_kwds={"groups": frame.year}
    )
    assert_allclose(model.summary().std_error, expected.bse, rtol=1e-4)
    assert "`cluster_by` gives only 18 clusters" in caplog.text


def test_time_column_can_identify_clusters(frame):
    options = {"formula": "y ~ x + weekday(day)", "C": np.inf, "time": "day", "test_size": 0.2}
    model = train(frame, cluster_by="day", **options)
    pd.testing.assert_frame_equal(
        model.summary(), train(frame, cluster_by="year", **options).summary()
    )


@pytest.mark.parametrize("term", ["C({})", "log({})"])
def test_trials_column_can_be_a_term_in_training_and_updates(frame, term):
    frame, coefficients = frame.assign(copy=frame.shown), []
    for name in "shown", "copy":
        model = train(frame[:100], formula=f"clicks ~ x + {term.format(name)}", trials="shown")
        model = train(frame[100:], prior=model, test=frame)
        coefficients.append([*model.coef_[0], model.test_scores_["log_loss"]])
    assert_allclose(*coefficients)
    assert model.state.metadata["prior_weight"] == 1


@pytest.mark.parametrize("option", ["trials", "cluster_by", "weight", "offset"])
def test_unknown_column_names_its_option(frame, option):
    with pytest.raises(ValueError, match=f"`{option}`: the frame has no column 'absent'"):
        train(frame, "y", C=np.inf, **{option: "absent"})


def test_single_cluster_names_its_column(frame):
    with pytest.raises(ValueError, match=r"`cluster_by` .* single cluster in column 'year'"):
        train(frame.assign(year=2), formula="y ~ x", C=np.inf, cluster_by="year")


def test_series_in_place_of_a_name_gets_a_one_line_error(frame):
    with pytest.raises(ValueError, match=r"`cluster_by` must be .* not a value of type Series$"):
        train(frame, "y", C=np.inf, cluster_by=frame.year)


@pytest.mark.parametrize("has_total", [False, True])
def test_row_of_totals_gets_a_notice(frame, caplog, has_total):
    frame = frame[["x", "clicks", "shown"]]
    rows = [frame, frame.sum().to_frame().T] if has_total else [frame]
    train(pd.concat(rows, ignore_index=True), "clicks", trials="shown")
    assert ("row of totals" in caplog.text) == has_total


def test_level_with_one_row_of_many_trials_is_not_an_identifier():
    arms = pd.DataFrame({"arm": ["a", "b", "c"], "cured": [3, 5, 16], "treated": [10, 10, 20]})
    model = train(arms, "cured", trials="treated", C=np.inf)
    assert_allclose(model.predict_proba(arms)[:, 1], [0.3, 0.5, 0.8], atol=1e-3)
