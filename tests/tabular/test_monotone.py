import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.isotonic import IsotonicRegression

from dist_logreg import load, train

SIGNS = {"increasing": 1, "decreasing": -1}
SHAPES = ["x", "log(x)", "log1p(x)", "poly(x, 1)", "bs(x, df=4)", "ramps(x, 4)", "bin(x, 5)"]
PARTNERS = ["", "", ":g", "*g", "*flag", ":bin(z, 3)", ":weekday(t)"]


def make_rows(row_count=600, seed=0):
    """Return rows whose log-odds rise and fall with x, differently for each level of g."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": rng.uniform(1, 10, row_count), "z": rng.normal(size=row_count)})
    frame["g"] = rng.choice(["a", "b", "c"], row_count)
    frame["flag"] = rng.random(row_count) < 0.5
    frame["t"] = pd.Timestamp("2026-01-01") + pd.to_timedelta(rng.uniform(0, 99, row_count), "D")
    logits = np.sin(frame.x) + (frame.x - 5) / 4 * np.where(frame.g == "a", -1, 1) + frame.z / 2
    return frame.assign(y=rng.random(row_count) < expit(logits))


def assert_monotone(model, frame, column="x", direction="increasing"):
    """Compare rows that differ only in `column`, within and beyond its training range."""
    values = frame[column].dropna()
    is_date = values.dtype.kind == "M"
    extremes = pd.to_datetime(["1990", "2090"]) if is_date else [1e-6, 0.5, 11, 1e3, 1e6]
    grid = np.sort(np.concatenate([values.iloc[:100], [*extremes]]).astype(values.dtype))
    others = frame.head(12).reset_index(drop=True)
    others.loc[0, "g"], others.loc[1, "z"], others.loc[2, "z"] = "unseen", np.nan, -1e3
    rows = others.loc[others.index.repeat(len(grid))].assign(**{column: np.tile(grid, 12)})
    logits = model.decision_function(rows).reshape(12, -1)
    assert (SIGNS[direction] * np.diff(logits)).min() >= -1e-12


@settings(max_examples=25)
@given(
    shapes=st.lists(st.sampled_from(SHAPES), min_size=1, max_size=3, unique=True),
    partner=st.sampled_from(PARTNERS),
    intercept=st.sampled_from(["1", "1", "0"]),
    direction=st.sampled_from(list(SIGNS)),
    options=st.sampled_from(
        [
            {},
            {"C": np.inf},
            {"C": np.inf},
            {"C": 100, "l1_ratio": 0.5},
            {"min_count": 150},
            {"hash_buckets": 2},
            {"cv": 2, "C": [0.1, 10]},
            {"penalty_factor": {"z": 0}, "scale": "none", "class_weight": "balanced"},
        ]
    ),
    variant=st.sampled_from(["complete", "missing", "ties"]),
    seed=st.integers(0, 9),
)
def test_no_pair_of_rows_violates_monotone(
    shapes, partner, intercept, direction, options, variant, seed
):
    frame = make_rows(seed=seed)
    if variant == "missing":
        frame.loc[::7, "x"] = np.nan
    elif variant == "ties":
        frame["x"] = frame.x.clip(5, 8).round()
    formula = f"y ~ {intercept} + z + {' + '.join(shapes)}{partner}"
    model = train(frame, formula=formula, monotone={"x": direction}, **options)
    assert_monotone(model, frame, "x", direction)


@pytest.mark.parametrize("formula", ["y ~ bin(x, 8)", "y ~ 0 + bin(x, 8)"])
def test_unpenalized_bins_equal_isotonic_regression(formula):
    frame = make_rows()
    model = train(frame, formula=formula, monotone={"x": "increasing"}, C=np.inf, tol=1e-6)
    bins = pd.qcut(frame.x, 8, labels=False)
    expected = IsotonicRegression().fit_transform(bins, frame.y)
    assert_allclose(model.predict_proba(frame)[:, 1], expected, atol=1e-5)


@pytest.mark.parametrize("formula", ["y ~ bs(x, df=6)", "y ~ x + bs(x, df=6)"])
def test_unpenalized_spline_is_the_best_with_ordered_coefficients(formula):
    patsy = pytest.importorskip("patsy")
    frame = make_rows()
    X = np.asarray(patsy.dmatrix("bs(x, df=6)", frame))
    differences = np.diff(np.diag([0.0, *np.ones(6)]), axis=0)
    expected = minimize(
        lambda theta: np.logaddexp(0, np.where(frame.y, -1, 1) * (X @ theta)).sum(),
        np.zeros(7),
        method="SLSQP",
        constraints={"type": "ineq", "fun": differences.__matmul__},
        tol=1e-12,
    )
    model = train(frame, formula=formula, monotone={"x": "increasing"}, C=np.inf, tol=1e-6)
    assert_allclose(model.decision_function(frame), X @ expected.x, atol=1e-4)


@pytest.mark.parametrize("terms", ["x*g", "x*flag", "bin(x, 2)*g", "bin(x, 2):g", "0 + bin(x, 2)"])
def test_inactive_constraints_leave_an_unpenalized_model_unchanged(terms):
    frame = make_rows()
    frame["y"] = frame.x / 2 + np.random.default_rng(1).logistic(size=len(frame)) > 3
    options = {"formula": f"y ~ {terms}", "C": np.inf, "tol": 1e-6}
    model, expected = train(frame, monotone={"x": "increasing"}, **options), train(frame, **options)
    assert_allclose(model.predict_proba(frame), expected.predict_proba(frame), atol=1e-5)


def test_standard_errors_keep_the_constraint():
    frame, options = make_rows(), {"C": np.inf, "standard_errors": True}
    model = train(frame, formula="y ~ x + bs(x) + z", monotone={"x": "increasing"}, **options)
    assert_monotone(model, frame)
    summary = model.summary()
    assert_array_equal(summary.std_error.isna(), summary.bound == "lower")


def test_update_stays_monotone():
    frame = make_rows()
    prior = train(frame[:100], formula="y ~ bs(x) + bin(x, 4):g", monotone={"x": "increasing"})
    new = frame.assign(y=frame.x < 4, g=frame.g.replace("c", "new"))
    assert_monotone(train(new, prior=prior), new)


def test_importances_count_trials():
    frame = make_rows().assign(n=lambda rows: 1 + 4 * (rows.x > 8))
    model = train(frame.assign(y=frame.y * frame.n), formula="y ~ x", trials="n")
    expected = train(frame, formula="y ~ x", weight="n")
    assert_allclose(model.importances().importance, expected.importances().importance, 1e-3)


def test_dates_are_monotone():
    frame = make_rows()
    model = train(frame, formula="y ~ t + bs(t) + bin(t, 4):g + z", monotone={"t": "decreasing"})
    assert_monotone(model, frame, "t", "decreasing")


def test_infeasible_start_reaches_the_same_optimum():
    frame = make_rows()
    options = {"formula": "y ~ x + ramps(x, 4) + bin(x, 5):g + z", "tol": 1e-6}
    start = train(frame, **options)
    options["monotone"] = {"x": "decreasing"}
    model = train(frame, init=start, partition=(2, 2), **options)
    assert_monotone(model, frame, "x", "decreasing")
    assert_allclose(model.coef_, train(frame, **options).coef_, atol=1e-4)


def test_file_and_onnx_predict_as_the_model_does(tmp_path):
    frame = make_rows().assign(x=lambda rows: rows.x.mask(rows.index % 9 == 0))
    model = train(frame, formula="y ~ bs(x) + bin(x, 5):g + z", monotone={"x": "increasing"})
    model.save(tmp_path / "model")
    loaded, new = load(tmp_path / "model"), frame.assign(x=2 * frame.x - 4)
    assert_array_equal(loaded.predict_proba(new), model.predict_proba(new))
    assert (np.diff(loaded.effect("x").iloc[:, 0]) >= -1e-12).all()
    pytest.importorskip("onnxruntime")
    from tests.tabular.test_serving import assert_onnx_matches_model

    assert_onnx_matches_model(loaded, new, tmp_path)


def test_automatic_features_obey_the_options():
    frame = make_rows(4000)
    frame["y"] ^= frame.z.abs() > 1.5
    options = {
        "monotone": {"x": "increasing", "t": "decreasing"},
        "bounds": {"z": (None, -0.1)},
        "penalty_factor": {"flag": 0},
    }
    model = train(frame, "y", features="auto", **options)
    assert "ramps(x" in model.formula_
    assert [term for term in model.terms_ if "z" in term or "flag" in term] == ["z", "flag"]
    assert model.coef_[0, model.terms_.index("z")] <= -0.1
    assert_monotone(model, frame)
    assert_monotone(model, frame, "t", "decreasing")
    repeated = train(frame, formula=model.formula_, C=model.C_, **options)
    assert_array_equal(repeated.coef_, model.coef_)
