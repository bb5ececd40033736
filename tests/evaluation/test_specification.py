"""The options that the report and the commands state."""

import numpy as np
import pandas as pd

from dist_logreg import LogisticRegression, train
from dist_logreg.cli.app import app
from dist_logreg.report.specification import describe_specification

CLICKS = pd.DataFrame(
    {"<b>bid": [1, 2, 3, 4, 5], "rank": [2, 1, 4, 3, 5], "views": 9, "clicks": [1, 3, 2, 6, 5]}
)


def test_report_and_summary_state_the_formula_constraints_and_trials(tmp_path, capsys):
    model = train(
        CLICKS,
        formula="clicks ~ `<b>bid` + log(rank)",
        trials="views",
        monotone={"<b>bid": "increasing"},
        bounds={"log(rank)": (None, -0.25)},
        penalty_factor={"rank": 0},
    )
    model.save(tmp_path / "model")
    app(["summary", str(tmp_path / "model")], standalone_mode=False)
    assert capsys.readouterr().out.splitlines()[-5:] == [
        "formula           clicks ~ `<b>bid` + log(rank)",
        "monotone          <b>bid increasing",
        "bounds            log(rank) <= -0.25",
        "penalty factor    rank: 0",
        "trials column     views",
    ]
    model.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "Monotone</th><td>&lt;b&gt;bid increasing" in page
    assert "<b>bid" not in page


def test_specification_formats_column_indices_and_each_kind_of_bounds():
    bounds = {"a": [0.0, None], "b": ["-inf", 1.5], "c": [None, None]}
    settings = {"bounds": bounds, "weight": 0, "offset": ["u", "v"]}
    assert describe_specification(settings, {}) == {
        "bounds": "a >= 0; -inf <= b <= 1.5; c >= -inf",
        "weight column": "at index 0",
        "offset column": "u; v",
    }


def test_specification_of_an_estimator_states_firth_and_accepts_arrays():
    settings = LogisticRegression(firth=True, penalty_factor=np.ones(3)).get_params()
    assert list(describe_specification(settings, {})) == ["likelihood"]
