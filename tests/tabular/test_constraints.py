import re
from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dist_logreg import load, train
from dist_logreg.cli.app import app
from tests.table_support import get_coefficients, make_customers

CUSTOMERS = make_customers()
BOUNDS = {"age": (None, 0.02), "income": (1e-3, 1), "plan=basic": (-1, 0.1), "town": (-0.3, None)}
FACTORS = {"member": 0, "town": 20, "town=t1": 2}


@cache
def fit_glum(C, l1_ratio):
    """Return the coefficients by term, from a design that is encoded here."""
    glum = pytest.importorskip("glum")
    numbers = CUSTOMERS[["age", "income"]].fillna(CUSTOMERS.income.mean())
    X = pd.get_dummies(CUSTOMERS[["member", "plan", "town"]], prefix_sep="=").join(numbers)
    X = X.assign(**{"income=(missing)": CUSTOMERS.income.isna()}).astype(float)
    scales = numbers.std(ddof=0).reindex(X.columns, fill_value=1)
    terms = {name: [name, name.partition("=")[0] * name.startswith("town")] for name in X}

    def look_up(values, default):
        return [values.get(name, values.get(column, default)) for name, column in terms.values()]

    lower, upper = np.array(look_up(BOUNDS, (None, None)), float).T * scales.to_numpy()
    factors = np.array(look_up(FACTORS, 1), float)
    model = glum.GeneralizedLinearRegressor(
        family="binomial",
        alpha=1 / (C * len(X)),
        l1_ratio=l1_ratio,
        P1=factors,
        P2=factors,
        lower_bounds=np.where(np.isnan(lower), -np.inf, lower),
        upper_bounds=np.where(np.isnan(upper), np.inf, upper),
        gradient_tol=1e-10,
    ).fit((X / scales).to_numpy(), (CUSTOMERS.left == "yes").to_numpy(float))
    return {"Intercept": model.intercept_, **(model.coef_ / scales)}


@pytest.mark.filterwarnings("ignore:lower_bounds above starting value")
@pytest.mark.parametrize(("partition", "l1_ratio"), [("row", 0.5), ("column", 0), ((2, 2), 0)])
def test_coefficients_match_glum(client, tmp_path, partition, l1_ratio):
    CUSTOMERS.to_parquet(tmp_path / "a.parquet", row_group_size=200)
    options = {"bounds": BOUNDS, "penalty_factor": FACTORS, "C": 0.3, "l1_ratio": l1_ratio}
    model = train(tmp_path / "a.parquet", "left", partition=partition, **options)
    actual = get_coefficients(model)
    assert actual == pytest.approx(fit_glum(0.3, l1_ratio), abs=1e-4)
    assert (actual["age"], actual["income"], actual["plan=basic"]) == (0.02, 1e-3, 0.1)


@settings(max_examples=10)
@given(st.floats(-0.05, 0.05), st.floats(0, 0.01), st.sampled_from(["standard", "minmax"]))
def test_unscaled_coefficients_satisfy_the_bounds_exactly(lower, width, scale):
    bounds = {"age": (lower, lower + width), "income": (lower / 99, lower / 99)}
    actual = get_coefficients(train(CUSTOMERS, "left", bounds=bounds, scale=scale))
    assert lower <= actual["age"] <= lower + width
    assert actual["income"] == lower / 99


@pytest.mark.parametrize("C", [1, np.inf])
def test_bounds_hold_for_the_margins_of_an_interaction(C):
    bounds = {"age": (None, 0.01), "plan=café": (0.5, None), "age:plan": (-0.002, 0.002)}
    model = train(CUSTOMERS, formula="left ~ age*plan + age*member", bounds=bounds, C=C)
    actual = get_coefficients(model)
    assert actual["age"] <= 0.01
    assert actual["plan=café"] >= 0.5
    assert abs(actual["age:plan=café"]) <= 0.002


def test_saved_model_marks_active_bounds(tmp_path):
    train(CUSTOMERS, "left", bounds=BOUNDS).save(tmp_path / "model")
    model = load(tmp_path / "model")
    summary = model.summary().set_index("term")
    assert summary.coef["age"] == 0.02
    assert summary.bound[["age", "income", "member"]].tolist() == ["upper", "lower", ""]
    assert_array_equal(
        train(CUSTOMERS, "left", bounds=model.settings_["bounds"]).coef_, model.coef_
    )


def test_bounds_apply_to_every_class():
    model = train(CUSTOMERS, "plan", bounds={"left": (0, 0.1), 0: (0, None)})
    coef = pd.DataFrame(model.coef_, columns=model.terms_)
    assert coef[["left=no", "left=yes"]].stack().between(0, 0.1).all()
    assert (coef.age >= 0).all()


def test_names_ignore_case_and_columns_may_be_left_out():
    frame = CUSTOMERS.assign(empty=np.nan)
    options = {"bounds": {"AGE ": (None, 0), "empty": (0, 1)}, "monotone": {"empty": "increasing"}}
    model = train(frame, "left", penalty_factor={"empty": 0}, **options)
    assert get_coefficients(model)["age"] == 0


def test_libsvm_terms_can_be_constrained(tmp_path):
    (tmp_path / "a.svm").write_text("1 1:1\n0 2:1\n1 1:2 2:1\n0 1:1 2:3\n")
    model = train(tmp_path / "a.svm", bounds={"x1": (None, -1)}, monotone={"x2": "increasing"})
    assert model.coef_.tolist() == [[-1, 0]]


def test_command_line_matches_python(working_directory):
    CUSTOMERS.to_csv("a.csv", index=False)
    flags = "--bounds age=:0.02 --bounds plan=basic=-1:0.1 --monotone income=increasing"
    command = f"train a.csv --label left --model m --workers 0 {flags} --penalty-factor member=0"
    app(command.split(), standalone_mode=False)
    expected = train(
        "a.csv",
        "left",
        bounds={"age": (None, 0.02), "plan=basic": (-1, 0.1)},
        monotone={"income": "increasing"},
        penalty_factor={"member": 0},
    )
    assert_allclose(load("m").coef_, expected.coef_, atol=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": {"age": (1, 0)}}, "`bounds` for 'age' are crossed: the lower bound 1.0 is"),
        ({"bounds": {"age": 0}}, "`bounds` for 'age' must be a lower and an upper bound"),
        ({"bounds": {"age": (np.nan, 0)}}, "not (nan, 0)"),
        ({"bounds": {"age": (np.inf, None)}}, "not (inf, None)"),
        ({"bounds": {"incme": (0, 1)}}, "'incme', which is not a column or a term. Did you mean"),
        ({"bounds": {"left": (0, 1)}}, "`bounds` names 'left', which is not a feature"),
        ({"bounds": {99: (0, 1)}}, "`bounds`: the frame has no column 99"),
        ({"bounds": {"age": (0, 1), "Age": (0, 2)}}, "`bounds` has two values for 'age'"),
        ({"bounds": {"age": (0, 1)}, "solver": "newton-cg"}, "does not support bounds"),
        ({"penalty_factor": {"age": -1}}, "`penalty_factor` for 'age' must be a finite number"),
        ({"monotone": {"age": "up"}}, "must be 'increasing' or 'decreasing', not 'up'"),
        ({"monotone": {"agee": "increasing"}}, "not a column. Did you mean 'age'?"),
        ({"monotone": {"age": "increasing"}, "formula": "~ poly(age)"}, "in 'poly(age, 2)'"),
        ({"monotone": {"age": "increasing"}, "formula": "~ C(age)"}, "cannot hold in 'C(age)'"),
    ],
)
def test_invalid_options_are_refused_before_any_row_is_read(monkeypatch, options, message):
    monkeypatch.delattr("dist_logreg.tabular.training.run_fit")
    with pytest.raises(ValueError, match=re.escape(message)):
        train(CUSTOMERS, "left", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": {"plan=basik": (0, 1)}}, "Did you mean 'plan=basic'?"),
        ({"bounds": {"plan": (0, 1), "plan=basic": (2, 3)}}, "contradicts the `bounds` of (0.0"),
        ({"bounds": {"age": (0, 1)}, "formula": "~ log(age)"}, "one that uses it: 'log(age)'"),
        ({"bounds": {"plan=basic": (0, 1)}, "C": np.inf}, "which is the reference level"),
        ({"bounds": {"age": (1e308, None)}}, "`bounds` for 'age' overflow"),
        ({"bounds": {"age": (1, 2)}, "monotone": {"age": "decreasing"}}, "`monotone` for 'age' c"),
        ({"monotone": {"plan": "increasing"}}, "but column 'plan' is read as a category"),
        ({"monotone": {"age": "increasing"}, "label": "plan"}, "needs two classes"),
        ({"monotone": {"age": "increasing"}, "formula": "~ age*income"}, "the number 'income'"),
        ({"monotone": {"age": "increasing"}, "formula": "~ age:bin(age)"}, "two factors of that"),
    ],
)
def test_invalid_options_are_refused_before_the_fit(monkeypatch, options, message):
    monkeypatch.delattr("dist_logreg.tabular.training_data.encode_table")
    with pytest.raises(ValueError, match=re.escape(message)):
        train(CUSTOMERS, **{"label": "left"} | options)
