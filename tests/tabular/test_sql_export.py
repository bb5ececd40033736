"""The exported SQL against `predict`, on SQLite, DuckDB and PostgreSQL."""

import datetime
import sqlite3
from dataclasses import replace
from decimal import Decimal
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sqlglot
from numpy.testing import assert_allclose

from dist_logreg import Model, load, train
from dist_logreg.cli.app import app
from dist_logreg.tabular import sql_export
from dist_logreg.tabular.encoding.sql.expressions import Expression, sum_expressions
from dist_logreg.tabular.encoding.sql.query import SqlQuery
from dist_logreg.tabular.sql_rendering import SqlRenderer
from tests import sql_support
from tests.table_support import make_customers

QUOTED_LEVEL = """it's "pro"; -- \\' %s ?\n/* x"""
QUOTED_NAME = """to"wn'; --"""
FORMULA = (
    f"left ~ bs(age, df=5) * plan + income + bin(income, 4) + log(income):member + `{QUOTED_NAME}`"
    f" + poly(age, 2):ramps(income, 3) + plan:`{QUOTED_NAME}` + log1p(visits) + C(visits) + member"
    " + joined + hour(joined) + weekday(joined) + month(joined)"
)


@pytest.fixture(scope="module")
def connect_to_postgres():
    with sql_support.start_postgres() as connect_to_database:
        yield connect_to_database


@pytest.fixture(params=["sqlite", "duckdb", "postgres"])
def engine(request):
    return request.param


@pytest.fixture
def run_query(request, engine):
    """A function of the query, an Arrow table and the table's name."""
    if engine != "postgres":
        yield getattr(sql_support, f"run_on_{engine}")
        return
    with request.getfixturevalue("connect_to_postgres")() as connection:
        yield partial(sql_support.run_on_postgres, connection)


@pytest.fixture(scope="module")
def frame():
    frame, rng = make_customers(300), np.random.default_rng(1)
    seconds = rng.integers(-(10**9), 2 * 10**9, 300).astype("datetime64[s]")
    return frame.rename(columns={"town": QUOTED_NAME}).assign(
        plan=frame.plan.replace("pro max", QUOTED_LEVEL).where(frame.age > 21),
        member=frame.member == 1,
        visits=rng.integers(4, size=300),
        joined=pd.Series(seconds.astype("datetime64[us]")).where(frame.age < 76),
    )


@pytest.fixture(scope="module")
def formula_model(frame):
    return train(frame, formula=FORMULA, threshold=0.4)


def assert_same_predictions(run_query, model, data, dialect=None, name="rows"):
    table = pa.table(data)
    result = run_query(model.to_sql(name, dialect=dialect), table, name)
    assert list(result) == ["prediction", *(f"p_{label}" for label in model.classes_)]
    assert_allclose(result.iloc[:, 1:], model.predict_proba(table), rtol=0, atol=1e-12)
    assert result.prediction.tolist() == model.predict(table).tolist()


def replace_linear(model, **changes):
    predictor = model.state.predictor
    predictor = replace(predictor, linear=replace(predictor.linear, **changes))
    return Model(replace(model.state, predictor=predictor))


def train_on_column(values, **options):
    labels = np.random.default_rng(0).integers(2, size=20 * len(values))
    return train(pd.DataFrame({"x": list(values) * 20, "y": labels}), "y", **options)


def test_every_kind_of_term_matches_predict(run_query, engine, frame, formula_model):
    new_rows = frame.assign(
        age=frame.age * 2 - 50,
        visits=frame.visits + 1,
        plan=np.resize(["unseen", " basic\t", "\u3000café\r\n", "", "NA", "Basic"], len(frame)),
    )
    rows = pd.concat([frame, new_rows], ignore_index=True)
    assert_same_predictions(run_query, formula_model, rows, name=QUOTED_NAME)
    assert_same_predictions(run_query, formula_model, rows[::20], dialect=engine)


@pytest.mark.parametrize("multi_class", ["multinomial", "ovr"])
def test_several_classes_with_offsets_and_extreme_logits(run_query, frame, multi_class):
    rng, names = np.random.default_rng(0), [f"shift{index}" for index in range(9)]
    table = frame[["age", "plan"]].assign(y=np.arange(300) % 9, **dict.fromkeys(names, 0.0))
    model = train(table, "y", offset=names, multi_class=multi_class)
    table[names] = rng.normal(size=(300, 9)) * 10.0 ** rng.integers(-1, 6, (300, 1))
    assert_same_predictions(run_query, model, table)


def test_extreme_numbers_raise_no_error(run_query):
    model = train_on_column([-1.0, 0.0, 0.5, 3.0], scale="none", fit_intercept=False)
    model = replace_linear(model, coef=np.array([[0.1]]))
    values = np.array([0, 1e-20, 1, 6999, 7050, 7200, 7500, 1e5, 1e300])
    assert_same_predictions(run_query, model, {"x": [*values, *-values, -5e-324]})


def test_column_with_zero_coefficients_is_not_read(run_query):
    model = replace_linear(train_on_column([1.0, 2.0]), coef=np.zeros((1, 1)))
    assert_same_predictions(run_query, model, {"other": [1, 2]})


def test_numbers_in_text_and_missing_markers(run_query):
    model = train_on_column([1.5, 2.0, None, 7.0, -9.0], na_values=["absent", -9])
    texts = ["1.5", " 2\u00a0", "-.5", "+3.", "1E-2", "TRUE", "false", "", " ", None, "NA", "n/a"]
    texts += ["NaN", "-", "--", ".", "#DIV/0!", "\\N", "absent ", "-9", "-9.00"]
    assert_same_predictions(run_query, model, {"x": texts})
    assert_same_predictions(run_query, model, {"x": [0.1 + 0.2, np.nan, None, -9.0, 1e-7]})
    assert_same_predictions(run_query, model, {"x": np.float32([0.1, 7.3])})


def test_bins_of_an_unscaled_float32_fraction_are_exact(run_query):
    table = pd.DataFrame({"x": np.float32([0.1, 0.3, 0.7, 0.9] * 5), "y": np.arange(20) % 3 == 0})
    model = train(table, formula="y ~ bin(x, 4)", scale="none")
    assert_same_predictions(run_query, model, table[["x"]])


def test_sum_of_thousands_of_terms_is_within_the_depth_limit(run_query):
    query = SqlQuery(remaining_column_count=0)
    total = query.bind_value(sum_expressions([Expression("Input", "x")] * 1100))
    text = SqlRenderer(None).render_query(query, [("total", total)], ["rows"])
    assert run_query(text, pa.table({"x": [1.0]}), "rows").total.tolist() == [1100]


def test_typed_values_match_their_levels(run_query):
    for levels, columns in [
        (["007", "12", "1.50", "0.00001"], [[7, 12, 5, None], [7.0, 1.5, 1e-5, 120.0], ["12.0"]]),
        (["3", "30"], [pa.array([Decimal(3), Decimal(30), Decimal("3.5")], pa.decimal128(6, 2))]),
        (["1", "1-2.0", "-.0", "10.00"], [["1.0", "1-2.0", "-.0", "10.00", "1.00"]]),
        (["TRUE", "FALSE", ""], [[True, False, None]]),
        (["2024-01-31", "2024-02-01"], [[datetime.datetime(2024, 1, 31)]]),
    ]:
        model = train_on_column(levels, categorical="x")
        for column in columns:
            assert_same_predictions(run_query, model, {"x": column})


def test_random_levels_match_predict(run_query, engine):
    rng = np.random.default_rng(0)
    sentinel = "__SQLGLOT__LB__" * (engine == "sqlite")  # it turns the formatting off
    pieces = [*"aAé'\"\\%_;-.01 \n\r\u2003", "--", "/*", "$$", ":x", sentinel]
    texts = ["".join(rng.choice(pieces, rng.integers(1, 5))) for _ in range(300)]
    model = train_on_column(texts[:150], categorical="x")
    assert_same_predictions(run_query, model, {"x": texts})


def test_dates_of_each_type(run_query, frame):
    model = train(frame, formula="left ~ joined + hour(joined) + weekday(joined) + month(joined)")
    texts = ["2024-02-29", "1900-03-01 23:59", "2000-02-29T05:06:07.25Z", " NaT", None, ""]
    texts += ["2023-12-31 23:30:00-05:30", "2024-01-01T00:10:00+0100", "2024-06-01 10:00:00 UTC"]
    for column in texts, frame.joined.dt.date[:40], frame.joined.dt.tz_localize("UTC")[:40]:
        assert_same_predictions(run_query, model, {"joined": column})


def test_invalid_rows_are_null(run_query, frame):
    formula = "left ~ age + log(visits):plan + bin(income, 3) + month(joined)"
    table = frame.dropna().assign(visits=frame.visits + 1, shift=0.5)
    model = train(table, formula=formula, missing="error", offset="shift")
    row = {"age": "30", "visits": "1", "plan": "new", "income": "9", "joined": "2024-01-01"}
    changes = [
        *(("age", text) for text in (None, "NA", "old", "inf", "1,5", "1.200.000", "2024-01")),
        *(("age", text) for text in ("--5", "+-5", "1e", "5e+", ".-5", "1e5.2")),
        *(("joined", text) for text in ("", "2023-02-29", "31/01/2024", "2024-01-01 3:05 PM")),
        *[("visits", "0"), ("plan", " "), ("income", None), ("shift", None)],
    ]
    rows = [row | {"shift": "0"} | dict([change]) for change in [*changes, ("age", "31")]]
    result = run_query(model.to_sql("rows"), pa.Table.from_pylist(rows), "rows")
    assert result[:-1].isna().all(axis=None)
    assert result[-1:].notna().all(axis=None)


def test_monotone_terms_rare_levels_and_references(run_query, frame):
    model = train(
        frame,
        formula=f"left ~ bs(age, df=5) + bin(income, 5) + plan * `{QUOTED_NAME}`",
        monotone={"age": "increasing", "income": "decreasing"},
        min_count=18,
        reference={"plan": "basic"},
    )
    assert_same_predictions(run_query, model, frame.assign(plan=frame.plan.replace("café", "new")))


@pytest.fixture(scope="module")
def large_case():
    rng = np.random.default_rng(0)
    levels = [f"{'é' * (i % 99 == 0)}sku-{i}" for i in range(1200)]
    table = pd.DataFrame({"sku": levels * 2, "y": rng.integers(2, size=2400)})
    rows = {"sku": [*levels[::9], "sku-", "sku-1200", "é"]}
    return train(table, "y", categorical="sku"), rows


def test_more_levels_than_the_depth_limit(run_query, large_case):
    assert_same_predictions(run_query, *large_case)


def test_values_are_inlined_when_the_steps_are_full(frame, formula_model, monkeypatch):
    monkeypatch.setattr(sql_export, "MAX_STEP_WIDTH", 0)
    assert_same_predictions(sql_support.run_on_sqlite, formula_model, frame[:30])


def test_postgres_database_without_an_encoding(connect_to_postgres, frame):
    with connect_to_postgres() as connection:
        connection.execute("CREATE DATABASE bytes ENCODING 'SQL_ASCII' TEMPLATE template0")
    with connect_to_postgres("bytes") as connection:
        run_query = partial(sql_support.run_on_postgres, connection)
        assert_same_predictions(run_query, train(frame, formula="left ~ plan"), frame[["plan"]])


def test_command_writes_a_query_with_ids(frame, formula_model, working_directory):
    formula_model.save("model")
    app(
        ["export", "model", "--out", "m.sql", "--table", "main.step_1", "--id", "age"],
        standalone_mode=False,
    )
    query = Path("m.sql").read_text(encoding="utf-8")
    result = sql_support.run_on_sqlite(f"SELECT * FROM ({query})", pa.table(frame), "step_1")
    assert result.age.tolist() == frame.age.tolist()
    assert_allclose(result.p_yes, load("model").predict_proba(frame)[:, 1], atol=1e-12)
    with pytest.raises(sqlite3.OperationalError, match="no such column"):
        sql_support.run_on_sqlite(query, pa.table(frame.drop(columns="plan")), "step_1")
    for arguments, message in [
        ("--out m.sql", "needs --table"),
        ("--out m.onnx --dialect duckdb", "--dialect applies only to a SQL export"),
    ]:
        with pytest.raises(ValueError, match=message):
            app(["export", "model", *arguments.split()], standalone_mode=False)


@pytest.mark.parametrize("dialect", ["bigquery", "mysql", "snowflake"])
def test_other_dialect_quotes_levels_and_is_reported_as_untested(frame, caplog, dialect):
    query = train(frame, formula="left ~ plan").to_sql("rows", dialect=dialect)
    [tree] = sqlglot.parse(query, dialect)
    assert QUOTED_LEVEL in {literal.this for literal in tree.find_all(sqlglot.exp.Literal)}
    assert "not covered by tests" in caplog.text


def test_invalid_requests_are_refused_by_name(frame, formula_model):
    for model, message in [
        (train(frame, formula="left ~ text(plan)"), "'plan' is encoded as text"),
        (train(frame, formula="left ~ plan", hash_buckets=2), "'plan' is hashed"),
        (load(Path(__file__).with_name("version-1-libsvm.model")), "LIBSVM"),
        (train_on_column(["a\0b", "c"]), "NUL character"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.to_sql("rows")
    for options in {"table": "a..b"}, {"table": 1}, {"dialect": "tsql"}, {"id": "p_no"}, {"id": 0}:
        with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
            formula_model.to_sql(**{"table": "rows"} | options)
