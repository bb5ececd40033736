"""Every format and every in-memory table gives the model and the predictions of its table."""

import gzip
import os
import tarfile
import zipfile
from pathlib import Path

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from dist_logreg import compare, train
from dist_logreg.tabular import file_source
from tests.table_support import assert_same_model, make_customers

pytestmark = pytest.mark.usefixtures("working_directory")
FRAME = make_customers(300).assign(key=lambda frame: [f"k{index}" for index in frame.index])
TABLE = pa.Table.from_pandas(FRAME, preserve_index=False)


def train_model(data, **options):
    return train(data, "left", tol=1e-10, **{"drop": "key"} | options)


@pytest.fixture(scope="module")
def expected_model():
    return train_model(FRAME)


def write_ipc(path, create_writer):
    with create_writer(path, TABLE.schema) as writer:
        writer.write_table(TABLE, max_chunksize=70)


WRITERS = {
    "a.xlsx": lambda path: FRAME.to_excel(path, index=False),
    "a.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "a.json": lambda path: FRAME.to_json(path, orient="records", indent=2),
    "a.feather": FRAME.to_feather,
    "a.arrow": lambda path: write_ipc(path, pa.ipc.new_file),
    "a.arrows": lambda path: write_ipc(path, pa.ipc.new_stream),
    "a.parquet": FRAME.to_parquet,
}


def assert_same_predictions(model, create_data):
    model.write_predictions(create_data(), "out.parquet", id="key")
    output = pd.read_parquet("out.parquet")
    assert output.key.tolist() == FRAME.key.tolist()
    np.testing.assert_allclose(output.p_yes, model.predict_proba(FRAME)[:, 1])


@pytest.mark.parametrize("name", WRITERS)
def test_file_gives_the_results_of_its_table(name, expected_model, backend, small_batches):
    WRITERS[name](name)
    assert_same_model(train_model(name), expected_model)
    assert_same_predictions(expected_model, lambda: name)


def test_mixed_formats_are_sent_to_workers_that_cannot_see_them(client, monkeypatch):
    os.mkdir("data")
    for name, write_file in WRITERS.items():
        write_file(f"data/{name}")
    Path("data/~$a.xlsx").write_bytes(b"the lock file of Excel")
    monkeypatch.setattr(
        file_source, "_find_client_only_paths", lambda _, files: {file.path for file in files}
    )
    frame, model = pd.concat([FRAME] * len(WRITERS)), train_model("data")
    assert_same_model(model, train_model(frame))
    assert model.evaluate("data").get_metrics() == pytest.approx(
        model.evaluate(frame).get_metrics()
    )


@pytest.mark.parametrize("name", WRITERS)
def test_compressed_and_archived_files_are_read(name, expected_model):
    WRITERS[name](name)
    Path(f"{name}.gz").write_bytes(gzip.compress(Path(name).read_bytes()))
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as zip_file:
        zip_file.write(name)
    with tarfile.open("a.tgz", "w:gz") as tar_file:
        tar_file.add(name)
    probabilities = expected_model.predict_proba([f"{name}.gz", "a.zip", "a.tgz"])
    np.testing.assert_allclose(probabilities, np.tile(expected_model.predict_proba(FRAME), (3, 1)))


def test_parquet_named_after_its_inner_codec_is_not_decompressed(expected_model):
    pq.write_table(TABLE, "a.parquet.gz", compression="gzip")
    assert_same_predictions(expected_model, lambda: "a.parquet.gz")


def test_large_row_group_is_divided_among_the_workers(client, expected_model, small_batches):
    FRAME.to_parquet("a.parquet")
    assert_same_model(train_model("a.parquet", partition="row"), expected_model)


STREAMS = {
    "table": lambda: TABLE,
    "reader": lambda: TABLE.to_reader(max_chunksize=70),
    "dataset": lambda: ds.dataset(TABLE),
    "polars": lambda: pl.from_arrow(TABLE).cast({"town": pl.Categorical}),
    "lazy": lambda: pl.from_arrow(TABLE).lazy(),
    "duckdb": lambda: duckdb.from_arrow(TABLE),
}


@pytest.mark.parametrize("kind", STREAMS)
def test_arrow_stream_gives_the_results_of_its_table(kind, expected_model, small_batches):
    assert_same_model(train_model(STREAMS[kind]()), expected_model)
    assert_same_predictions(expected_model, STREAMS[kind])
    assert (
        expected_model.predict(STREAMS[kind]()).tolist() == expected_model.predict(FRAME).tolist()
    )


def test_stream_that_is_readable_once_survives_several_passes(expected_model, client, monkeypatch):
    monkeypatch.setattr("dist_logreg.io.frames.MAX_BUFFERED_BYTES", 5000)
    assert_same_model(train_model(STREAMS["reader"](), report="report.html"), expected_model)
    assert Path("report.html").exists()
    comparison = compare(STREAMS["reader"](), label="left", drop="key", methods="lbfgs")
    assert "column" in str(comparison)


def test_failing_stream_is_an_error():
    def generate_batches():
        yield from TABLE.to_batches()
        raise OSError("the connection was lost")

    with pytest.raises(OSError, match="the connection was lost"):
        train_model(pa.RecordBatchReader.from_batches(TABLE.schema, generate_batches()))


VALUES = np.random.default_rng(0).normal(size=(300, 3)).round(2) * (np.arange(900) % 4 > 0).reshape(
    -1, 3
)
EXPANDED = FRAME.assign(**{f"v[{index}]": VALUES[:, index] for index in range(3)})
EXPANDED.loc[0, ["v[0]", "v[1]", "v[2]"]] = np.nan
LISTS = [None, *VALUES[1:].tolist()]


def to_spark_vector(row, is_sparse):
    if not is_sparse:
        return {"type": 1, "size": None, "indices": None, "values": row}
    indices = np.flatnonzero(row).tolist()
    return {"type": 0, "size": 3, "indices": indices, "values": [row[i] for i in indices]}


VECTORS = {
    "list": pa.array(LISTS),
    "fixed": pa.array(LISTS, pa.list_(pa.float64(), 3)),
    "spark": pa.array([row and to_spark_vector(row, i % 3) for i, row in enumerate(LISTS)]),
}


@pytest.mark.parametrize("kind", VECTORS)
def test_vector_has_a_term_for_each_element(kind, small_batches):
    table, model = TABLE.append_column("v", VECTORS[kind]), train_model(EXPANDED)
    os.mkdir("parts")
    pq.write_table(table[:0], "parts/0.parquet")
    pq.write_table(table, "parts/1.parquet")
    frame = FRAME.assign(v=VECTORS[kind].to_pylist())
    frame.to_json("a.jsonl", orient="records", lines=True)
    lazy_frame = dd.read_parquet("parts/1.parquet")
    for data in "parts", "a.jsonl", table, frame, lazy_frame:
        assert_same_model(train_model(data), model)
        np.testing.assert_allclose(model.predict_proba(data), model.predict_proba(EXPANDED))


def test_struct_has_a_column_for_each_field():
    table = TABLE.drop_columns(["age", "plan"])
    table = table.append_column("user", TABLE.select(["age", "plan"]).to_struct_array())
    pq.write_table(table, "a.parquet")
    expected = train_model(FRAME.rename(columns={"age": "user.age", "plan": "user.plan"}))
    for data in "a.parquet", table.to_pandas():
        assert_same_model(train_model(data), expected)


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        ([*LISTS[:-1], [1.0]], "row 300, column 'v': the vector has 1 elements, not 3"),
        (
            [{"type": 0, "size": 1 << 18, "indices": [7], "values": [1.0]}] * 300,
            "262,144 elements, but the limit is 4,096",
        ),
        ([{"type": 0, "size": 3, "indices": [3], "values": [1.0]}] * 300, "outside its size"),
    ],
)
def test_invalid_vector_is_an_error_unless_it_is_dropped(vectors, message, expected_model):
    pq.write_table(TABLE.append_column("v", pa.array(vectors)), "a.parquet")
    with pytest.raises(ValueError, match=message):
        train_model("a.parquet")
    assert_same_model(train_model("a.parquet", drop=["key", "v"]), expected_model)


def test_position_after_a_vector_is_ambiguous():
    with pytest.raises(ValueError, match="position 6 is ambiguous"):
        train(TABLE.add_column(0, "v", VECTORS["list"]), 6)
