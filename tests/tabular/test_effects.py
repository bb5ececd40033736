"""Importances and effects, against differences of `decision_function`."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

from dist_logreg import LogisticRegression, load, plots, train
from dist_logreg.cli import summary
from dist_logreg.cli.app import app
from dist_logreg.tabular.effects import sampling, statistics
from tests.support import ROOT
from tests.table_support import make_customers, write_sources
from tests.tabular.test_model_file import read_members, write_edited_model

FORMULA = (
    "left ~ age + log(income) + bs(age) + member + plan + hour(start) + start + month(start)"
    " + weekday(start) + 0.3:bin(age, 3):plan + plan:age + bin(income, 3):bin(age, 3)"
    " + hour(start):weekday(start) + C(member):town + text(note)"
)


def make_table(row_count=400):
    frame, rng = make_customers(row_count), np.random.default_rng(1)
    start = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(9000, size=row_count), "h")
    words = rng.choice(["slow", "fast", "cheap", "support"], (row_count, 3))
    words[frame.left == "yes", 0] = "cancel"
    weight = rng.integers(3, size=row_count)
    return frame.assign(start=start, note=list(map(" ".join, words)), weight=weight)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    train(make_table(), formula=FORMULA).save(path := tmp_path_factory.mktemp("effects") / "model")
    return path


def compute_contribution(model, frame, column):
    """Return the logits, of shape (rows, outputs), when only `column` varies."""
    constants = frame.iloc[0].drop(column).to_dict()
    return model.decision_function(frame.assign(**constants)).reshape(len(frame), -1)


@pytest.mark.parametrize("label", ["left", "plan"])
@pytest.mark.parametrize("weight", [None, "weight"])
def test_importance_is_the_standard_deviation_of_the_contribution(label, weight):
    frame = make_table()
    terms = "age + bs(age) + log(income) + town + hour(start) + month(start) + text(note)"
    model = train(frame, formula=f"{label} ~ {terms}", weight=weight)
    table = model.importances()
    assert sorted(table["column"]) == ["age", "income", "note", "start", "town"]
    assert table["importance"].is_monotonic_decreasing
    assert table["terms"].sum() == len(model.terms_)
    for column, importance in zip(table["column"], table["importance"], strict=True):
        logits = compute_contribution(model, frame, column)
        if label == "plan":
            logits = logits - logits.mean(axis=1, keepdims=True)
        covariance = np.cov(logits.T, aweights=weight and frame[weight], ddof=0)
        assert importance == pytest.approx(np.sqrt(np.diag(np.atleast_2d(covariance)).mean()))


@pytest.mark.parametrize("column", ["age", "income", "town", "start"])
def test_effect_is_the_logit_relative_to_its_training_mean(column):
    frame = make_table()
    model = train(frame, formula="left ~ ramps(age, 4) + bin(age, 3) + log(income) + town + start")
    effect = model.effect(column)
    grid = frame.iloc[[0] * len(effect)].assign(**{column: effect.index})
    mean = compute_contribution(model, frame, column).mean()
    assert_allclose(effect["yes"], model.decision_function(grid) - mean, atol=1e-7)
    assert effect.index.hasnans == (column == "income")


def test_effects_of_date_parts_and_interactions_sum_to_the_logit():
    frame = make_table()
    model = train(frame, formula="left ~ month(start):weekday(start) + hour(start):plan")
    pairs, hours = model.effect("weekday(start):month(start)"), model.effect(["plan", "start"])
    times = frame.start.dt
    total = (
        pairs.loc[list(zip(times.month.astype(str), times.day_name(), strict=True))].to_numpy()
        + hours.loc[list(zip(times.hour.astype(str), frame.plan, strict=True))].to_numpy()
    )
    logits = model.decision_function(frame)
    assert_allclose(total[:, 0], logits - logits.mean(), atol=1e-12)


def test_levels_of_a_date_are_named_as_dates():
    frame = make_customers().assign(day=np.resize(["2024-01-31", "2024-02-29", None], 400))
    effect = train(frame, formula="left ~ day + C(day):plan").effect("C(day):plan")
    assert effect.index.unique(0).tolist() == ["2024-01-31", "2024-02-29", "(missing)"]


def test_summary_keeps_its_rows_and_groups_them(model_path):
    model = load(model_path)
    table = model.summary()
    coefficients = zip(
        ["Intercept", *model.terms_], [*model.intercept_, *model.coef_[0]], strict=True
    )
    assert dict(zip(table["term"], table["coef"], strict=True)) == dict(coefficients)
    assert (table["column"] != table["column"].shift()).sum() == table["column"].nunique()
    columns = table.set_index("term")["column"]
    assert set(columns[["log(income)", "income=(missing)"]]) == {"income"}
    assert columns[columns.index.str.contains("plan=.*:|:plan=")].nunique() == 1
    expected = model.importances().set_index("column")["importance"].to_dict() | {"Intercept": 0}
    assert table["importance"].tolist() == table["column"].map(expected).tolist()


def test_sample_depends_on_neither_the_layout_nor_the_test_rows(tmp_path, monkeypatch, client):
    monkeypatch.setattr(sampling, "_MAX_ROW_LIMIT", 250)
    frame = make_customers(600)
    _, parquet, _, dask_frame = write_sources(frame, tmp_path)
    expected = train(frame, "left", tol=1e-10)
    assert expected.state.effects.row_count == 250
    for data, options in (
        (parquet, {"partition": "column"}),
        (dask_frame, {"partition": "row", "test": make_customers(seed=5)}),
    ):
        model = train(data, "left", tol=1e-10, **options)
        pd.testing.assert_frame_equal(model.importances(), expected.importances(), atol=1e-6)
        assert model.state.effects.distributions == expected.state.effects.distributions


@pytest.mark.parametrize("options", [{"min_count": 5}, {"hash_buckets": 4}])
def test_file_holds_no_omitted_level_or_exact_value(tmp_path, options):
    frame = make_customers(60).assign(income=np.linspace(1.23456789, 9.87654321, 60))
    frame.loc[:2, "town"] = "secret"
    train(frame, formula="left ~ town * plan + income", **options).save(path := tmp_path / "model")
    assert not [text for text in (b"secret", b"1.234567", b"9.876543") if text in path.read_bytes()]
    assert ("(other)" in load(path).effect("town").index) == ("min_count" in options)
    load(path).report(tmp_path / "report.html")


def test_statistics_need_no_newer_format(tmp_path):
    train(make_customers(), "left").save(tmp_path / "model")
    assert read_members(tmp_path / "model")[0]["version"] == 1


@pytest.mark.parametrize(
    ("member", "value"),
    [
        ("importances", lambda values: -values),
        ("importances", lambda values: values[1:]),
        ("mean_effects", lambda values: values * np.nan),
        ("effects", []),
        ("effects.rows", -1),
        ("effects.distributions.0.column", "unknown"),
        ("effects.distributions.0.quantiles", [2, 1]),
        ("effects.distributions.0.bounds", [1, 2, 3]),
        ("effects.distributions.0.fractions", []),
        ("effects.distributions.0.is_date", True),
        ("effects.distributions.-1.levels", [0.5]),
        ("effects.distributions.-1.fractions", [0.5]),
    ],
)
def test_invalid_statistics_are_named_in_the_error(tmp_path, model_path, member, value):
    distributions = read_members(model_path)[0]["effects"]["distributions"]
    index = [record["column"] for record in distributions].index("town")
    write_edited_model(model_path, tmp_path / "m.npz", member.replace("-1", str(index)), value)
    with pytest.raises(ValueError, match=rf"is damaged: \S*{member.split('.')[-1]} must be"):
        load(tmp_path / "m.npz")


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.lists(st.floats(1e-30, 1e30) | st.integers(1, 50) | st.just(np.nan), min_size=1, max_size=9)
)
def test_any_positive_column_has_an_effect_within_its_range(tmp_path_factory, values):
    x = np.resize([*values, 1.0], 20)
    model = train(pd.DataFrame({"x": x, "y": np.arange(20) % 3 == 0}), formula="y ~ log(x)")
    model.save(path := tmp_path_factory.getbasetemp() / "positive.model")
    effect = load(path).effect("x")
    assert np.nanmin(x) <= effect.index.min() <= effect.index.max() <= np.nanmax(x)
    assert np.isfinite(effect).all(axis=None)


def test_plots_draw_each_kind_of_effect(model_path):
    model = load(model_path)
    axes = {
        name: plots.effect(model, name, Figure().subplots())
        for name in ("age", "plan", "hour(start)", "age:plan", "age:income", "note", "member:town")
    }
    assert_allclose(axes["age"].lines[0].get_xydata(), model.effect("age").reset_index())
    assert_allclose(axes["plan"].containers[0].datavalues, model.effect("plan")["yes"])
    assert len(axes["hour(start)"].containers[0]) == 24
    assert len(axes["age:plan"].get_legend().get_texts()) == 3
    assert axes["age:income"].images[0].get_array().size == len(model.effect("age:income"))
    assert axes["note"].get_yticklabels()[0].get_text() == "cancel"
    bars = plots.importances(model, Figure().subplots(), 4).containers[0]
    assert_allclose(bars.datavalues, model.importances()["importance"][:4])


def test_many_classes_and_columns_are_bounded(monkeypatch):
    monkeypatch.setattr(statistics, "_MAX_DESCRIBED_GROUPS", 2)
    model = train(make_customers(town_count=12), "town")
    first, *_, last = model.importances()["column"]
    assert len(model.state.effects.distributions) == 2
    assert model.effect(first).shape[1] == model.effect(last).shape[1] == 12
    assert len(plots.effect(model, first, Figure().subplots()).get_legend().get_texts()) == 5
    assert "of t3" in plots.effect(model, last, Figure().subplots(), "t3").get_xlabel()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.effect("Incom"), "no effect of 'Incom'. Did you mean 'income'"),
        (lambda model: model.effect("town"), "Did you mean 'C.member.:town'"),
        (lambda model: model.effect("zzz"), "It has "),
        (lambda model: model.effect(3), "`column` must be"),
        (lambda model: plots.effect(model, "age", label="maybe"), "must be one of 'yes'"),
        (lambda model: plots.effect(model, "age", "plan"), "`ax` must be"),
        (lambda model: plots.importances(model, count=0), "`count` must be"),
        (lambda model: plots.roc_curve(model), "not Model. Pass the result of model.evaluate"),
        (lambda _: plots.effect(LogisticRegression(), "age"), "use plots.coefficients"),
        (lambda _: plots.convergence("model"), "requires a fitted model, not str"),
    ],
)
def test_invalid_argument_gets_a_suggestion(model_path, call, message):
    with pytest.raises(ValueError, match=message):
        call(load(model_path))


@pytest.mark.parametrize(("name", "message"), [("table", "Retrain"), ("libsvm", "LIBSVM")])
def test_model_without_statistics_explains_why(name, message):
    model = load(ROOT / f"tests/tabular/version-1-{name}.model")
    assert "importance" not in model.summary()
    with pytest.raises(ValueError, match=message):
        model.importances()


def test_summary_command_abridges_a_long_table(model_path, monkeypatch, capsys):
    def run_summary(*flags):
        app(["summary", str(model_path), *flags], standalone_mode=False)
        return capsys.readouterr().out

    monkeypatch.setattr(summary, "_MAX_FULL_ROWS", 20)
    model = load(model_path)
    importances, terms, note, [formula] = map(str.splitlines, run_summary().split("\n\n"))
    assert formula.endswith(model.formula_)
    assert [line.split()[0] for line in importances[1:]] == model.importances()["column"].tolist()
    assert len(terms) == 2 + model.importances()["terms"].clip(upper=10).sum()
    assert "--all" in note[0]
    assert len(run_summary("--all").split("\n\n")[1].splitlines()) == 2 + len(model.terms_)
    assert len(json.loads(run_summary("--json"))) == 1 + len(model.terms_)
