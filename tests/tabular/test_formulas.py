"""Models with a formula, against statsmodels, pandas and ONNX Runtime."""

import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pyarrow.parquet import write_table
from statsmodels.genmod.families import Binomial

from dist_logreg import load, train
from dist_logreg.distributed.threads import ThreadBackend
from dist_logreg.tabular.encoding.quantiles import SortedColumns
from dist_logreg.tabular.formula import aliasing
from tests.table_support import assert_same_model


def make_trips(row_count=1500, seed=0):
    rng = np.random.default_rng(seed)
    seconds = rng.integers(0, 400 * 86_400, row_count) // 1800 * 1800
    frame = pd.DataFrame(
        {
            "x": rng.normal(50, 10, row_count),
            "z": rng.exponential(3, row_count).round(1) + 0.1,
            "k": rng.integers(4, size=row_count),
            "g": rng.choice(list("abc"), row_count),
            "h": rng.choice(list("pqr"), row_count),
            "t": pd.Timestamp("2024-01-01") + pd.to_timedelta(seconds, "s"),
        }
    )
    logits = np.sin(frame.x / 8) + (frame.g == "a") * (frame.h == "q") - 0.1 * frame.z
    return frame.assign(y=(logits + rng.logistic(size=row_count) > 0).astype(int))


TRIPS = make_trips()
EVERY_KIND = (
    "y ~ x*z + bs(x, df=6):g + g:h + log(z) + poly(z, 3) + 0.5:ramps(x, 4) + bin(z, 5):h + C(k) "
    "+ log1p(k) + hour(t) + 0.3:weekday(t):g + month(t) + x:h"
)


def fit_statsmodels(formula, frame):
    """Its IRLS uses a pseudo-inverse, so it also fits a design that lacks full rank."""
    return smf.glm(formula, frame, family=Binomial()).fit(tol=1e-12)


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
@pytest.mark.parametrize(
    ("formula", "reference"),
    [
        ("y ~ bs(x, df=5) + bs(z, df=3)", None),
        ("y ~ (x + z + g)**2", None),
        ("y ~ x:g + x:z", None),
        ("y ~ b:x + b:g", None),
        ("y ~ 0 + b*z", None),
        ("y ~ g:h + g:C(k)", None),
        ("y ~ 0 + g*h + x", None),
        ("y ~ bs(x, df=4):g - 1", None),
        ("y ~ g*h*C(k) + k:x", None),
        ("y ~ . - t + bs(x, df=7) + C(k)", "y ~ z + g + h + bs(x, df=7) + C(k)"),
        ("y ~ poly(x, 3) + log(z):h + log1p(k)", "y ~ x+I(x**2)+I(x**3)+np.log(z):h+np.log1p(k)"),
        ("y ~ bin(x, 4)*g + bin(z, 7)", "y ~ pd.qcut(x, 4)*g + pd.qcut(z, 7)"),
        (
            "y ~ hour(t) + weekday(t):g + month(t)",
            "y ~ C(t.dt.hour) + C(t.dt.day_of_week):g + C(t.dt.month)",
        ),
    ],
)
def test_unpenalized_fit_equals_statsmodels_and_has_full_rank(formula, reference):
    frame = TRIPS[(TRIPS.g != "b") | (TRIPS.h != "p")]  # a combination with a reference is absent
    frame = frame.assign(b=frame.k > 1) if "b:" in formula or "b*" in formula else frame
    expected = fit_statsmodels(reference or formula, frame)
    model = train(frame, formula=formula, C=np.inf, standard_errors=True, tol=1e-6)
    assert_allclose(model.predict_proba(frame)[:, 1], expected.fittedvalues, atol=1e-6)
    assert len(model.summary()) == np.linalg.matrix_rank(expected.model.exog)
    assert model.summary()["std_error"].notna().all()


@pytest.mark.parametrize("partition", ["row", "column"])
def test_cluster_equals_statsmodels(client, tmp_path, small_batches, partition):
    formula = "y ~ bs(x, df=5)*g + z:h + g:h + C(k)"
    TRIPS.to_parquet(path := tmp_path / "trips.parquet", row_group_size=400)
    model = train(path, formula=formula, C=np.inf, partition=partition, tol=1e-6)
    assert max(model.partition_) == 2
    expected = fit_statsmodels(formula, TRIPS).fittedvalues
    assert_allclose(model.predict_proba(TRIPS)[:, 1], expected, atol=1e-6)


def test_rank_includes_rows_outside_the_sample(monkeypatch):
    frame, formula = TRIPS.copy(), "y ~ x + bs(x) + g*h"
    frame = frame[(frame.g != "b") | (frame.h != "q") | (frame.index < 60)]
    expected = train(frame, formula=formula, C=np.inf).terms_
    monkeypatch.setattr(aliasing, "_MIN_SAMPLE_ROWS", 8)  # fewer than the rank
    monkeypatch.setattr(aliasing, "_SAMPLE_ROWS_PER_TERM", 0)
    assert train(frame, formula=formula, C=np.inf).terms_ == expected
    assert len(expected) == 13


def test_coefficients_and_errors_are_those_of_statsmodels():
    expected = fit_statsmodels("y ~ x*g + g*h + np.log(z)", TRIPS)
    model = train(TRIPS, formula="y ~ x*g + g*h + log(z)", C=np.inf, standard_errors=True, tol=1e-7)
    names = expected.params.index.str.replace(r"\[T\.(\w)\]", r"=\1", regex=True)
    table = model.summary().set_index("term").loc[names.str.removeprefix("np.")]
    assert_allclose(table["coef"], expected.params, atol=1e-6)
    assert_allclose(table["std_error"], expected.bse, rtol=1e-5)


@pytest.mark.parametrize("C", [1.0, np.inf])
def test_interaction_of_columns_far_from_zero_is_kept(C):
    shifted = TRIPS.assign(x=TRIPS.x / 200 + 40.7, z=TRIPS.z / 100 - 74)
    model, expected = (
        train(frame, formula="y ~ x*z*g", C=C, tol=1e-7).predict_proba(frame)
        for frame in (shifted, TRIPS)
    )
    assert_allclose(model, expected, atol=1e-4)


@pytest.mark.parametrize("formula", ["y ~ x*log(z)*g", "y ~ x:z + x:g + x", "y ~ 0 + x*z"])
def test_penalized_coefficients_apply_to_the_columns_that_their_names_state(formula):
    model = train(TRIPS, formula=formula)
    factors = {"x": TRIPS.x, "z": TRIPS.z, "log(z)": np.log(TRIPS.z)}
    factors |= {f"g={level}": TRIPS.g == level for level in "abc"}
    X = np.array([np.prod([factors[name] for name in term.split(":")], 0) for term in model.terms_])
    assert_allclose(
        model.coef_[0] @ X + model.intercept_, model.decision_function(TRIPS), atol=1e-9
    )


def test_declared_categories_are_kept_and_appear_in_the_formula():
    frame = TRIPS[["x", "k", "y"]].assign(id=TRIPS.index.map("u{}".format))
    model = train(frame, formula="y ~ . + C(id)", categorical="k")
    assert len(model.terms_) == 1 + 4 + len(frame)
    assert train(frame, formula=model.formula_).terms_ == model.terms_


@pytest.mark.parametrize("kind", ["frame", "table", "parquet", "jsonl"])
def test_vector_is_a_sum_of_its_elements_and_keeps_its_width(tmp_path, kind):
    frame = TRIPS[["k", "y"]].assign(v=TRIPS[["x", "z"]].to_numpy().tolist())
    model = train(frame, formula="y ~ v + k")
    assert model.terms_ == ["v[0]", "v[1]", "k"]

    def predict_vectors(vectors):
        table = pa.table({"v": pa.array(vectors, pa.list_(pa.float64())), "k": [1]})
        table.to_pandas().to_json(tmp_path / "jsonl", orient="records", lines=True)
        write_table(table, tmp_path / "parquet")
        data = {"frame": pd.DataFrame({"v": vectors, "k": 1}), "table": table}
        return model.decision_function(data.get(kind, tmp_path / kind))

    expected = predict_vectors([[TRIPS.x.mean(), TRIPS.z.mean()]])
    assert_allclose([predict_vectors([None]), predict_vectors([[]])], [expected] * 2)
    with pytest.raises(ValueError, match="vectors of 3 elements, but it had 2 in training"):
        predict_vectors([[1.0, 2.0, 3.0]])


def test_dot_alone_gives_the_model_without_a_formula():
    assert_same_model(train(TRIPS, formula="y ~ ."), train(TRIPS, "y"), 1e-12)


@pytest.fixture(scope="module")
def incomplete_trips():
    mask = np.random.default_rng(1).random(TRIPS.shape) < 0.03
    return TRIPS.mask(mask).assign(y=TRIPS.y)


def test_model_is_independent_of_the_source_and_reproducible(
    incomplete_trips, tmp_path, small_batches
):
    model = train(incomplete_trips, formula=EVERY_KIND, tol=1e-7)
    incomplete_trips.to_csv(path := tmp_path / "trips.csv", index=False)
    assert_same_model(train(path, formula=model.formula_, tol=1e-7), model, 1e-5)
    assert [term for term in model.terms_ if term in ("x=(missing)", "k=(missing)")] == [
        "x=(missing)"
    ]


@pytest.mark.parametrize("options", [{}, {"min_count": 30}, {"C": np.inf}, {"label": "h"}])
def test_file_and_onnx_predict_as_the_model_does(incomplete_trips, tmp_path, options):
    pytest.importorskip("onnxruntime")
    from tests.tabular.test_serving import run_onnx

    formula = "~ bs(x):g + bin(z):C(k) + k" if "label" in options else EVERY_KIND
    frame = incomplete_trips if "C" not in options else TRIPS
    model = train(frame, formula=formula, **options)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert (loaded.terms_, loaded.formula_) == (model.terms_, model.formula_)
    new = incomplete_trips.assign(x=lambda new: 3 * new.x - 100, k=TRIPS.k * 2).replace("c", "new")
    expected = model.predict_proba(new)
    assert_array_equal(loaded.predict_proba(new), expected)
    days = (new.t - pd.Timestamp(0)) / pd.Timedelta(days=1)
    _, probabilities = run_onnx(loaded, new.assign(t=days), tmp_path / "model.onnx")
    assert_allclose(probabilities, expected, atol=1e-10)


@pytest.mark.parametrize("function", ["bs(x)", "ramps(x)", "bin(x)"])
def test_shapes_are_constant_beyond_the_training_range(function):
    model = train(TRIPS, formula=f"y ~ {function}")
    x = [-1e9, TRIPS.x.min(), TRIPS.x.max(), 1e9]
    logits = model.decision_function(pd.DataFrame({"x": x}))
    assert_allclose(logits[[0, 3]], logits[[1, 2]], atol=1e-12)


def test_bins_separate_a_frequent_maximum():
    frame = TRIPS.assign(x=np.minimum(TRIPS.x.round(), 35))
    assert train(frame, formula="y ~ bin(x, 2)").terms_ == [
        "bin(x, 2)=(-inf, 34]",
        "bin(x, 2)=(34, inf)",
    ]


def test_multiplier_divides_the_penalty_by_its_square():
    scaled = train(TRIPS, formula="y ~ 0.1:x + 0.1:g:h", tol=1e-7)
    assert_same_model(scaled, train(TRIPS, formula="y ~ x + g:h", C=0.01, tol=1e-7), 1e-6)


def test_interaction_has_a_term_for_each_frequent_combination(caplog):
    frame = TRIPS.assign(g=TRIPS.x.round().astype(str), h=TRIPS.z.round().astype(str))
    frame[["g", "h"]] = "v" + frame[["g", "h"]]
    counts = ("g=" + frame.g + ":h=" + frame.h).value_counts()
    model = train(frame, formula="y ~ g:h")
    assert set(model.terms_) == set(counts.index)
    assert_allclose(model.decision_function(frame[:2].assign(g="new")), model.intercept_[0])
    assert "'g:h': 2 values not seen in training" in caplog.text
    model = train(frame, formula="y ~ g:h", min_count=5)
    assert set(model.terms_) == {*counts.index[counts >= 5], "g:h=(other)"}
    assert train(frame, formula="y ~ g:h", hash_buckets=64).terms_ == [
        f"g:h#{k}" for k in range(64)
    ]


@pytest.mark.parametrize("as_text", [False, True])
def test_date_parts_are_in_the_stated_zone(tmp_path, as_text):
    local = TRIPS.t.dt.tz_localize("UTC").dt.tz_convert("America/New_York")
    formula, frame = "y ~ hour(t) + weekday(t)", TRIPS.assign(t=local)
    expected = train(TRIPS.assign(t=local.dt.tz_localize(None)), formula=formula)
    frame.to_csv(path := tmp_path / "trips.csv", index=False)
    model = train(data := path if as_text else frame, formula=formula)
    assert_same_model(model, expected)
    assert_allclose(model.predict_proba(data), expected.predict_proba(frame))
    with pytest.raises(ValueError, match=r"'hour\(t\)' depends on time zones"):
        model.to_onnx(tmp_path / "model.onnx")


def test_only_named_columns_are_read(tmp_path):
    frame = TRIPS.assign(z=TRIPS.z.astype(object).mask(TRIPS.index == 7, "stray"))
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.drop(columns="t").to_csv(tmp_path / "b.csv", index=False)
    model = train(tmp_path, formula="Y ~ X:g")
    assert model.formula_ == "y ~ x:g"
    assert len(model.predict(TRIPS[["x", "g"]])) == len(TRIPS)


@pytest.mark.parametrize(
    "options", [{"cv": 2, "C": [0.1, 1]}, {"l1_ratio": 1, "C": 0.1}, {"missing": "drop"}], ids=str
)
def test_formula_combines_with_other_options(incomplete_trips, options):
    model = train(incomplete_trips, formula="y ~ bs(x) + g:h", test_size=0.3, **options)
    assert model.converged_
    assert model.test_scores_["roc_auc"] > 0.62


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ xx", {}, r"no column 'xx'\. Did you mean 'x'\?"),
        ("y ~ 1", {}, "no term other than the intercept"),
        ("~ x", {}, "name the label column"),
        ("y ~ x", {"label": "k"}, "`label` is 'k', but"),
        ("y ~ 0 + x", {"fit_intercept": True}, "`fit_intercept=True` contradicts"),
        ("y ~ 1 + x", {"fit_intercept": False}, "`fit_intercept=False` contradicts"),
        ("y ~ log(y)", {}, "cannot be both the label and a term"),
        ("y ~ x", {"drop": "x"}, "cannot be both dropped and a term"),
        ("y ~ x", {"categorical": "k"}, "`categorical` names 'k', which `formula` does not use"),
        ("y ~ log(g)", {}, r"'log\(g\)' needs numbers, but column 'g' is read as a category"),
        ("y ~ hour(x)", {}, "needs dates"),
        ("y ~ log(k)", {}, r"row \d+, column 'k': 0.0 is not above 0"),
        ("y ~ poly(k, 4)", {}, "too few distinct values"),
        ("y ~ bs(x, 200):bs(z, 200)", {}, "40,000 values"),
    ],
)
def test_bad_formula_is_refused(formula, options, message):
    with pytest.raises(ValueError, match=message):
        train(TRIPS, formula=formula, **options)


@pytest.mark.parametrize(
    ("field", "value"), [("keys", [0, 99]), ("keys", [1, 1]), ("aliased", [9]), ("keys", [3])]
)
def test_edited_product_is_refused_on_loading(tmp_path, field, value):
    train(TRIPS, formula="y ~ g:h").save(path := tmp_path / "model")
    members = dict(np.load(io.BytesIO(path.read_bytes())))
    [feature] = json.loads(members["header"].tobytes())["schema"]["features"]
    with path.open("wb") as file:
        np.savez(file, **members | {feature[field]["member"]: np.array(value)})
    with pytest.raises(ValueError, match=rf"features\[0\]\.{field} must be"):
        load(path)


@given(st.lists(st.lists(st.floats() | st.sampled_from([0.0, -0.0, 1.0])), min_size=1, max_size=3))
def test_order_statistics_are_exact(parts):
    backend = ThreadBackend(2)
    batches = [
        backend.scatter_value(backend.workers[index % 2], np.array(part))
        for index, part in enumerate(parts)
    ]
    expected = np.sort([value for part in parts for value in part if not np.isnan(value)])
    columns = SortedColumns(backend, batches, lambda values: [values])
    [result] = columns.select_ranks([np.arange(columns.row_counts[0])])
    assert_array_equal(result.values, expected)
    assert_array_equal(result.smaller_counts, expected.searchsorted(expected))


def test_independent_columns_are_the_first_that_span_the_matrix():
    rng = np.random.default_rng(0)
    X, is_independent = rng.normal(size=(900, 300)), rng.random(300) < 0.7
    for index in np.flatnonzero(~is_independent):
        X[:, index] = X[:, :index] @ rng.normal(size=index) / max(index, 1)
    assert_array_equal(aliasing.find_independent_columns(X.T @ X), is_independent)
