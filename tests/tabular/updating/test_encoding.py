"""An update keeps the prior's encoding, and adds terms for new levels and combinations."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import dump_svmlight_file

from dist_logreg import load, train
from tests.support import make_problem
from tests.table_support import get_coefficients, make_customers

FORMULAS = [
    "left ~ plan + town",
    "left ~ plan * town",
    "left ~ age * town + bin(income, 3):plan",
    "left ~ bs(age, df=4):plan + town:plan",
    "left ~ visits + C(visits):plan",
]


def make_rows(row_count, seed, town_count):
    frame = make_customers(row_count, seed, town_count)
    return frame.assign(visits=frame.town.str[1:].astype(int) * 7 % 13, weight=1.0)


OLD_ROWS = make_rows(500, 0, 4).query("plan != 'café' and (town != 't1' or plan != 'basic')")


@settings(max_examples=20, derandomize=True, deadline=None)
@given(
    st.sampled_from(FORMULAS),
    st.sampled_from([{}, {"C": np.inf}, {"min_count": 4}, {"hash_buckets": 5}]),
    st.integers(1, 100),
)
def test_negligible_rows_add_terms_and_change_no_prediction(
    tmp_path_factory, formula, options, seed
):
    prior = train(OLD_ROWS, formula=formula, weight="weight", **options)
    model = train(make_rows(seed, seed, 12).assign(weight=1e-9), prior=prior)
    model.save(path := tmp_path_factory.mktemp("update") / "updated.model")
    model = load(path)
    assert model.formula_ == prior.formula_
    np.testing.assert_allclose(
        model.decision_function(OLD_ROWS), prior.decision_function(OLD_ROWS), atol=1e-2
    )
    coefficients = get_coefficients(model)
    for term, value in get_coefficients(prior).items():
        assert coefficients[term] == pytest.approx(value, abs=3e-2)


@pytest.mark.parametrize("formula", [FORMULAS[1], FORMULAS[4], "left ~ age * town"])
def test_terms_are_those_of_one_fit(formula):
    new_rows = make_rows(300, 1, 12)
    model = train(new_rows, prior=train(OLD_ROWS, formula=formula))
    expected = train(pd.concat([OLD_ROWS, new_rows]), formula=formula)
    assert model.terms_ == expected.terms_
    assert np.abs(model.predict_proba(new_rows) - expected.predict_proba(new_rows)).mean() < 0.01


def test_rare_new_levels_share_a_term():
    prior = train(OLD_ROWS, formula="left ~ town", min_count=3)
    new_rows = OLD_ROWS[:5].assign(town=["a", "a", "a", "secret", "secret"])
    assert set(train(new_rows, prior=prior).terms_) - set(prior.terms_) == {
        "town=a",
        "town=(other)",
    }


def test_types_and_conventions_are_not_inferred_again(tmp_path, caplog):
    codes, labels = ["007", "x"], ["no", "yes", "yes"]
    rows = [
        f"{13 + index % 15}/02/2024;{index},5;{codes[index % 2]};{labels[index % 3]}"
        for index in range(60)
    ]
    (tmp_path / "old.csv").write_text("\n".join(["day;amount;code;left", *rows]))
    prior = train(tmp_path / "old.csv", -1, na_values="-1")
    (tmp_path / "new.csv").write_text(
        "LEFT;note;code;Amount;day\nYes;a;007;1,250;01/02/2024\nno;b;8;-1;\n"
    )
    model = train(tmp_path / "new.csv", prior=prior)
    assert "ignored 'note'" in caplog.text
    assert model.terms_ == ["day", "amount", "code=007", "code=8", "code=x"]
    assert model.columns()[:2].equals(prior.columns()[:2])
    days = pd.to_datetime(["2024-02-01", None])
    typed = pd.DataFrame(
        {"day": days, "amount": [1.25, None], "code": [7, 8], "left": ["yes", "no"]}
    )
    np.testing.assert_allclose(model.coef_, train(typed, prior=prior).coef_, rtol=1e-9)


def test_text_keeps_its_vocabulary():
    frame = OLD_ROWS.assign(note=OLD_ROWS.plan + " in " + OLD_ROWS.town)
    prior = train(frame, formula="left ~ text(note)")
    assert train(frame.assign(note=frame.note + " unseen"), prior=prior).terms_ == prior.terms_


def test_time_column_splits_the_new_rows():
    frame = OLD_ROWS.assign(day=pd.date_range("2024-01-01", periods=len(OLD_ROWS)).astype(str))
    prior = train(frame[:200], "left", time="day", test_size=0.2)
    model = train(frame[200:300], prior=prior, time="day", test_size=0.1)
    assert model.terms_ == prior.terms_
    assert model.rows_["test"] == 10


def test_libsvm_width_only_grows(tmp_path):
    X, y = make_problem(column_count=6)
    for name, width in ("old", 5), ("narrow", 3), ("wide", 6):
        dump_svmlight_file(X[:, :width], y, str(tmp_path / name), zero_based=False)
    (tmp_path / "hashed").write_text(f"{y[0]} 2:1 900000000:1\n")
    model = train(tmp_path / "old")
    for name, term_count in ("narrow", 5), ("wide", 6), ("hashed", 7), ("narrow", 7):
        model = train(tmp_path / name, prior=model)
        assert len(model.terms_) == term_count
    assert model.terms_[-2:] == ["x6", "x900000000"]
