"""Parquet files and frames: Spark's timestamps, decimals, and pandas' index."""

from datetime import datetime
from decimal import Decimal

import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dist_logreg import train
from tests.io.support import read_rows
from tests.table_support import assert_same_model, make_customers

pytestmark = pytest.mark.usefixtures("working_directory")
FRAME = make_customers(100)
INDICES = {
    "integers": pd.Index(FRAME.index + 1000 * (FRAME.left == "yes"), name="key"),
    "range": pd.RangeIndex(5, 205, 2, name="key"),
    "two levels": pd.MultiIndex.from_arrays([FRAME.left, FRAME.index * 3], names=["shard", "key"]),
}


@pytest.fixture(scope="module")
def expected_model():
    return train(FRAME, "left", tol=1e-10)


@pytest.mark.parametrize("store_schema", [True, False])
def test_int96_timestamps(store_schema):
    times = [datetime(9999, 12, 31), datetime(1, 1, 1), datetime(2024, 1, 2, 3, 4, 5, 6), None]
    options = {"use_deprecated_int96_timestamps": True, "store_schema": store_schema}
    pq.write_table(pa.table({"time": times}), "data.parquet", **options)
    assert read_rows("data.parquet") == [(time,) for time in times]


@pytest.mark.parametrize(
    ("index", "source"),
    [*((index, source) for index in INDICES for source in ("frame", "parquet")), ("range", "dask")],
)
def test_index_is_an_id_and_not_a_feature(expected_model, index, source):
    frame = FRAME.set_axis(INDICES[index])
    frame.to_parquet("data.parquet", row_group_size=30)
    data = {"frame": frame, "parquet": "data.parquet"}.get(source)
    data = dd.from_pandas(frame, npartitions=2) if data is None else data
    assert_same_model(model := train(data, -1, tol=1e-10), expected_model)
    model.write_predictions(data, "out.csv", id="key")
    assert pd.read_csv("out.csv").key.tolist() == frame.index.get_level_values("key").tolist()


def test_index_level_can_be_the_label_or_a_categorical_feature(expected_model):
    FRAME.set_index(["left", "plan"]).to_parquet("table", partition_cols=["plan"])
    assert_same_model(train("table", "left", categorical="plan", tol=1e-10), expected_model)


def test_column_with_the_name_of_the_index_is_a_feature(expected_model):
    frame = FRAME.set_index("age", drop=False)
    frame.to_parquet("data.parquet")
    for data in frame, "data.parquet":
        assert_same_model(train(data, "left", tol=1e-10), expected_model)


@pytest.mark.parametrize(
    "decimal_type", [pa.decimal128(38, 18), pa.decimal128(10, 0), pa.decimal256(50, 2)]
)
def test_whole_decimals_are_integer_classes_and_levels(decimal_type):
    frame = FRAME.assign(left=(FRAME.left == "yes") * 1, member=FRAME.member * 100)
    decimals = {
        name: pd.array(list(map(Decimal, frame[name])), pd.ArrowDtype(decimal_type))
        for name in ("left", "member")
    }
    frame.assign(**decimals).to_parquet("data.parquet")
    expected = train(frame, "left", categorical="member", tol=1e-10)
    for data in "data.parquet", frame.assign(**decimals):
        assert_same_model(train(data, "left", categorical="member", tol=1e-10), expected)
        assert expected.evaluate(data).get_metrics() == expected.evaluate(frame).get_metrics()
