"""Inputs whose meaning depends on the whole column, on a log, or on a Dask graph."""

import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from dist_logreg import load, train
from dist_logreg.io.files import find_files
from tests.table_support import assert_same_model

ROW_COUNT = 120
LABELS = np.random.default_rng(0).logistic(size=ROW_COUNT) < np.linspace(-2, 2, ROW_COUNT)


def make_table(values):
    return pd.DataFrame({"x": np.resize(np.asarray(values), ROW_COUNT), "y": LABELS.astype(int)})


def make_dates(first_year, last_year):
    return pd.date_range(f"{first_year}-01-01", f"{last_year}-12-31", ROW_COUNT).normalize()


@pytest.mark.parametrize(
    ("first_year", "last_year", "date_format"),
    [
        (2019, 2024, "%y/%m/%d"),
        (2023, 2023, "%y.%m.%d %H:%M"),
        (1945, 2002, "%y-%m-%d"),
        (2001, 2030, "%d/%m/%y"),
    ],
)
def test_the_column_decides_the_position_of_the_year(tmp_path, first_year, last_year, date_format):
    frame = make_table(dates := make_dates(first_year, last_year))
    text, expected = make_table(dates.strftime(date_format)), train(frame, "y")
    train(text, "y").save(tmp_path / "model")
    assert_same_model(model := load(tmp_path / "model"), expected)
    assert_allclose(model.predict_proba(text[:1]), expected.predict_proba(frame[:1]))


def test_an_ambiguous_year_position_needs_date_order():
    dates = pd.date_range("2015", periods=ROW_COUNT, freq="MS")
    text = make_table(dates.strftime("%y/%m/%d"))
    with pytest.raises(ValueError, match="year first or last"):
        train(text, "y")
    assert_same_model(train(text, "y", date_order="ymd"), train(make_table(dates), "y"))


def test_the_decimal_mark_holds_for_every_partition_and_at_prediction(tmp_path):
    frame = make_table(np.repeat([12.5, 1250], ROW_COUNT // 2))
    text, expected = make_table(np.repeat(["12,5", "1.250"], ROW_COUNT // 2)), train(frame, "y")
    train(dd.from_pandas(text, 2), "y").save(tmp_path / "model")
    assert_same_model(model := load(tmp_path / "model"), expected)
    assert_allclose(model.predict_proba(text[-1:]), expected.predict_proba(frame[-1:]))
    assert_allclose(
        model.predict_proba(text[-1:], decimal="."), expected.predict_proba(make_table([1.25])[:1])
    )


def test_a_header_may_name_the_label_after_a_class(tmp_path):
    frame = make_table(["red", "blue"]).assign(y=np.where(LABELS, "spam", "ham"))
    frame.rename(columns={"y": "spam"}).to_csv(tmp_path / "table.csv", index=False)
    assert_same_model(train(tmp_path / "table.csv", -1), train(frame, "y"))


def test_a_unique_first_message_is_not_a_header(tmp_path):
    messages = ["a unique message", *["call me", "ok"] * ROW_COUNT]
    frame = make_table(messages).assign(y=np.where(LABELS, "spam", "ham"))
    frame.to_csv(tmp_path / "table.csv", index=False, header=False)
    assert train(tmp_path / "table.csv", -1).rows_["training"] == ROW_COUNT


def test_two_fields_that_resemble_days_need_date_order():
    with pytest.raises(ValueError, match="year first or last"):
        train(make_table(make_dates(2003, 2029).strftime("%y/%m/%d")), "y")


@pytest.mark.parametrize("pattern", ["", "*/*.parquet"])
def test_only_the_committed_files_of_a_spark_stream_are_read(tmp_path, pattern):
    for name in "_spark_metadata", "day=1":
        (tmp_path / name).mkdir()
    for name in "a", "b", "c", "failed":
        (tmp_path / "day=1" / f"{name}.parquet").write_bytes(b"PAR1")
    for batch, names in {"8": "a", "9.compact": "ab", "10": "c"}.items():
        entries = [{"path": f"s3a://bucket/day=1/{n}.parquet", "action": "add"} for n in names]
        lines = ["v1", *map(json.dumps, entries)]
        (tmp_path / "_spark_metadata" / batch).write_text("\n".join(lines))
    names = [file.path.rpartition("/")[2] for file in find_files([tmp_path / pattern], None)]
    assert names == ["a.parquet", "b.parquet", "c.parquet"]


def test_an_output_does_not_overwrite_a_file_behind_a_dask_frame(tmp_path):
    model = train(frame := make_table([1, 2, 3]), "y")
    frame.to_csv(csv_path := tmp_path / "table.csv", index=False)
    frame.to_parquet(parquet_path := tmp_path / "table.parquet")
    for data, path in [
        (dd.read_csv(tmp_path / "*.csv"), csv_path),
        (dd.from_map(pd.read_csv, [csv_path]), csv_path),
        (dd.read_parquet(parquet_path), parquet_path),
        (dd.read_parquet(str(parquet_path), filesystem="arrow"), parquet_path),
    ]:
        with pytest.raises(ValueError, match="would overwrite the data"):
            model.write_predictions(data[data.x > 1], path)
    assert model.write_predictions(dd.read_csv(csv_path), parquet_path) == ROW_COUNT
