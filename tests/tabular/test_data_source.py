import os
import pickle
import uuid
import zipfile
from pathlib import Path

import dask
import dask.dataframe as dd
import pandas as pd
import pytest

from dist_logreg import train
from dist_logreg.distributed.dask.backend import DaskBackend
from tests.support import LAYOUTS, get_public_data_path, wait_until
from tests.table_support import assert_same_model, make_customers

pytestmark = pytest.mark.usefixtures("working_directory")
FRAME = make_customers(2000)


def train_model(data, **options):
    return train(data, "left", tol=1e-10, **options)


@pytest.fixture(scope="module")
def expected_model():
    return train_model(FRAME)


@pytest.mark.parametrize(
    "data", ["table", "table/", "table/*/*.parquet", "table/plan=*", "table/**"]
)
def test_hive_directory_is_read_without_hidden_files(
    working_directory, expected_model, data, backend
):
    FRAME.to_parquet("table", partition_cols=["plan"])
    for ignored_path in "_SUCCESS", ".notes", "plan=basic/.part.crc", "_temporary/0.parquet":
        (working_directory / "table" / ignored_path).parent.mkdir(exist_ok=True)
        (working_directory / "table" / ignored_path).write_text("not data")
    assert_same_model(train_model(data), expected_model)
    [partition_file] = (working_directory / "table" / "plan=basic").glob("*.parquet")
    assert (
        expected_model.predict(partition_file).tolist()
        == expected_model.predict(FRAME[FRAME.plan == "basic"]).tolist()
    )


def test_hive_columns_are_appended_to_headerless_files(working_directory, expected_model):
    for plan, group in FRAME.groupby("plan"):
        (working_directory / f"plan={plan}").mkdir()
        group.drop(columns="plan").iloc[:, ::-1].to_csv(
            f"plan={plan}/a.csv", index=False, header=False
        )
    expected = expected_model.predict_proba(FRAME.sort_values("plan", kind="stable"))
    assert train(working_directory, 0, tol=1e-10).predict_proba(working_directory) == pytest.approx(
        expected
    )


def test_small_parquet_files_support_categories_and_uuids():
    frame = FRAME.assign(
        town=(FRAME.index // 7).astype(str), key=[uuid.UUID(int=k) for k in range(2000)]
    )
    for index in range(4):
        frame[500 * index :][:500].astype({"town": "category"}).to_parquet(f"{index}.parquet")
    assert_same_model(model := train_model("*.parquet"), train_model(frame.drop(columns="key")))
    model.write_predictions("*.parquet", "out.csv", id="key")
    assert pd.read_csv("out.csv").key.tolist() == list(map(str, frame.key))


def test_files_are_read_in_natural_order(expected_model):
    dd.from_pandas(FRAME, npartitions=12).to_parquet("table")
    assert expected_model.predict_proba("table") == pytest.approx(
        expected_model.predict_proba(FRAME)
    )


def test_storage_options_are_passed_to_fsspec(working_directory, expected_model, backend):
    with zipfile.ZipFile("data.zip", "w") as archive:
        archive.writestr("in/data.csv", FRAME.to_csv(index=False))
    assert_same_model(
        train_model("zip://in/*.csv", storage_options={"fo": str(working_directory / "data.zip")}),
        expected_model,
    )


@pytest.fixture(scope="module")
def large_table(tmp_path_factory):
    """A directory with one table as CSV and as Parquet, and the model of that table."""
    directory, frame = tmp_path_factory.mktemp("large"), make_customers(60_000)
    frame.to_csv(directory / "data.csv", index=False)
    frame.to_parquet(directory / "data.parquet", row_group_size=9000)
    return directory, train_model(frame)


@pytest.mark.parametrize("partition", LAYOUTS)
@pytest.mark.parametrize("name", ["data.csv", "data.parquet"])
def test_no_rows_pass_through_the_client(large_table, client, monkeypatch, name, partition):
    directory, expected = large_table
    transfer_sizes = []
    scatter_value = DaskBackend.scatter_value
    gather_results = DaskBackend.gather_results

    def record_size(value):
        transfer_sizes.append(len(pickle.dumps(value)))
        return value

    with monkeypatch.context() as patch:
        patch.setattr(
            DaskBackend,
            "scatter_value",
            lambda self, worker, value: scatter_value(self, worker, record_size(value)),
        )
        patch.setattr(
            DaskBackend,
            "gather_results",
            lambda self, futures: record_size(gather_results(self, futures)),
        )
        model = train_model(directory / name, partition=partition)
    assert 0 < sum(transfer_sizes) < expected.rows_["training"]
    assert_same_model(model, expected)
    assert wait_until(lambda: not client.who_has())


def test_column_partition_reads_only_local_columns(client, expected_model):
    def start_recording(dask_worker):
        from dist_logreg.io.readers.columnar import ColumnarSplit

        dask_worker.columns_read, dask_worker.original_method = set(), ColumnarSplit.read_batches
        ColumnarSplit.read_batches = lambda split: (
            dask_worker.columns_read.update(split.selection.stored_names)
            or dask_worker.original_method(split)
        )

    def stop_recording(dask_worker):
        from dist_logreg.io.readers.columnar import ColumnarSplit

        ColumnarSplit.read_batches = dask_worker.original_method
        return sorted(dask_worker.columns_read)

    FRAME.to_parquet("data.parquet", row_group_size=300)
    client.run(start_recording)
    try:
        assert_same_model(train_model("data.parquet", partition="column"), expected_model)
    finally:
        columns_by_worker = client.run(stop_recording)
    assert sorted(columns_by_worker.values()) == [
        ["age", "income", "left"],
        ["left", "member", "plan", "town"],
    ]


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="needs Linux")
@pytest.mark.parametrize("worker_copy", ["absent", "different"])
def test_file_inaccessible_to_workers_is_sent_by_the_client(
    client, working_directory, expected_model, caplog, monkeypatch, worker_copy
):
    monkeypatch.setattr("dist_logreg.io.batches.BATCH_BYTES", 20_000)  # several batches
    (working_directory / "elsewhere").mkdir()
    FRAME.to_csv("data.csv", index=False)
    if worker_copy == "different":  # the same size, with one value changed
        modified = FRAME.copy()
        modified.loc[1000, "member"] = 1 - modified.member[1000]
        modified.to_csv("elsewhere/data.csv", index=False)
    [original_directory] = set(client.run(os.getcwd).values())
    client.run(os.chdir, working_directory / "elsewhere")
    try:
        assert_same_model(train_model("/proc/self/cwd/data.csv"), expected_model)
        assert expected_model.predict_proba("/proc/self/cwd/data.csv") == pytest.approx(
            expected_model.predict_proba(FRAME)
        )
    finally:
        client.run(os.chdir, original_directory)
    assert "the workers cannot access 1 of the files" in caplog.text


def test_dask_frame_is_computed_once(working_directory, expected_model, backend):
    def load_partition(partition, log_path):
        with open(log_path, "a") as file:
            file.write(".")
        return partition

    partitions = [
        dask.delayed(load_partition)(partition, str(working_directory / "log"))
        for partition in (FRAME[:900], FRAME[:0], FRAME[900:])
    ]
    frame = dd.from_delayed(partitions, meta=FRAME[:0])
    assert_same_model(train_model(frame), expected_model)
    assert (working_directory / "log").read_text() == "..."
    assert expected_model.predict_proba(frame).compute() == pytest.approx(
        expected_model.predict_proba(FRAME)
    )


def test_error_releases_all_worker_data(client):
    FRAME.astype({"age": object}).replace({"age": {33: "old"}}).to_csv("data.csv", index=False)
    with pytest.raises(ValueError, match="'old' is not a number"):
        train_model("data.csv")
    assert wait_until(lambda: not client.who_has())


@pytest.mark.parametrize(
    ("name", "label", "test_name", "row_count", "accuracy"),
    [
        ("heart/heart_disease_zh.csv", "是否患有心脏病", None, 1025, 0.84),
        ("heart/heart_kaggle_1025.csv", "target", None, 1025, 0.84),
        ("heart/processed.cleveland.data", -1, None, 303, 0.6),
        ("tables/adult.data.gz", 14, "tables/adult.test.gz", 16_281, 0.84),
        ("tables/bank-full.csv.gz", "y", None, 45_211, 0.89),
        ("tables/mammography.csv.gz", -1, None, 11_183, 0.98),
        ("tables/golub_leukemia.csv.gz", "label", None, 38, 0.7),
        ("published/hsbdemo.csv", "prog", None, 200, 0.5),
        ("published/saheart.csv", "chd", None, 462, 0.65),
        ("published/ucla_binary.csv", "admit", None, 400, 0.65),
        ("libsvm/heart_scale", None, None, 270, 0.75),
        ("libsvm/a9a.gz", None, "libsvm/a9a.t.gz", 16_281, 0.83),
    ],
)
def test_public_data_sets_train_without_preprocessing(
    client, name, label, test_name, row_count, accuracy
):
    by_row, by_column = (
        train(get_public_data_path(name), label, test_size=0.2, partition=partition)
        for partition in ("row", "column")
    )
    assert by_row.history_.objective.iloc[-1] == pytest.approx(
        by_column.history_.objective.iloc[-1], rel=1e-6
    )
    assert by_row.test_scores_["accuracy"] >= accuracy - 0.05
    assert len(by_column.predict(get_public_data_path(test_name or name))) == row_count
