"""Only the current snapshot of a table is read, or an error names the unsupported feature."""

import json
import shutil
from datetime import date
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from dist_logreg import train
from tests.io.support import read_rows
from tests.table_support import assert_same_model, make_customers

pytestmark = pytest.mark.usefixtures("working_directory")


def write_overwritten_table(path, **options):
    write_deltalake(path, pa.table({"x": [0, 0], "code": ["007", "a b/c%"]}), **options)
    current = pa.table({"x": [1, 2], "code": ["007", "a b/c%"]})
    write_deltalake(path, current, mode="overwrite", **options)


@pytest.mark.parametrize(
    "pattern", ["lake/t", "lake", "lake/*", "lake/t/*", "lake/t/*/*.parquet", "lake/**/*.parquet"]
)
def test_removed_files_are_not_read(pattern):
    write_overwritten_table("lake/t", partition_by="code")
    assert read_rows(pattern) == [(1, "007"), (2, "a b/c%")]
    assert read_rows("lake/t/code=007") == [(1, "007")]


def test_table_reached_indirectly():
    write_overwritten_table("table", partition_by="code")
    Path("link").symlink_to("table/code=007")
    assert read_rows("link") == [(1, "007")]
    shutil.make_archive("table", "zip", "table")
    assert read_rows("zip://*/*.parquet::table.zip") == [(1, "007"), (2, "a b/c%")]


def test_checkpointed_table_on_another_file_system(working_directory):
    write_overwritten_table("table")
    DeltaTable("table").create_checkpoint()
    write_deltalake("table", pa.table({"x": [3], "code": ["c"]}), mode="append")
    fsspec.filesystem("memory").put("table", f"/{working_directory.name}", recursive=True)
    for pattern in "", "/*.parquet":
        assert sorted(x for x, _ in read_rows(f"memory://{working_directory.name}{pattern}")) == [
            1,
            2,
            3,
        ]


def test_partition_values_have_their_types():
    columns = {"x": [1, 2], "day": [date(2024, 1, 2), None], "flag": [True, False]}
    write_deltalake("table", pa.table(columns), partition_by=["day", "flag"])
    assert sorted(read_rows("table")) == list(zip(*columns.values(), strict=True))


@pytest.mark.usefixtures("backend")
def test_model_after_a_delete_and_a_new_column():
    frame = make_customers()
    write_deltalake("table", frame[:200].drop(columns=["income", "town"]), partition_by="left")
    write_deltalake("table", frame[200:], mode="append", schema_mode="merge")
    DeltaTable("table").delete("age > 78")
    frame.loc[:199, ["income", "town"]] = None
    expected = train(frame[frame.age <= 78], "left", tol=1e-10)
    assert_same_model(train("table", "left", tol=1e-10), expected)


def test_glob_expanded_by_a_shell_is_rejected():
    write_overwritten_table("table")
    with pytest.raises(ValueError, match="not in the current snapshot of the Delta Lake table"):
        train(list(Path("table").glob("*.parquet")), "code")


def test_missing_data_file_is_an_error():
    write_overwritten_table("table", partition_by="code")
    shutil.rmtree("table/code=007")
    with pytest.raises(FileNotFoundError, match="lacks its data file"):
        read_rows("table")


def test_column_mapping_is_rejected():
    write_deltalake(
        "table", pa.table({"x": [1]}), configuration={"delta.columnMapping.mode": "name"}
    )
    with pytest.raises(ValueError, match=r"Delta Lake table .* uses column mapping"):
        read_rows("table")


def test_deletion_vectors_are_rejected_once_used():
    configuration = {"delta.enableDeletionVectors": "true"}
    write_deltalake("table", pa.table({"x": [1, 2]}), configuration=configuration)
    assert read_rows("table") == [(1,), (2,)]
    [commit] = Path("table/_delta_log").glob("*.json")
    actions = list(map(json.loads, commit.read_text().splitlines()))
    [addition] = (action["add"] for action in actions if "add" in action)
    vector = {"storageType": "u", "pathOrInlineDv": "a" * 20, "sizeInBytes": 34, "cardinality": 1}
    addition["deletionVector"] = vector
    commit.write_text("\n".join(map(json.dumps, actions)))
    with pytest.raises(ValueError, match=r"Delta Lake table .* uses deletion vectors"):
        read_rows("table")


@pytest.mark.parametrize(
    ("marker", "name"),
    [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")],
)
@pytest.mark.parametrize("pattern", ["lake", "lake/t/data", "lake/*/data/*.parquet", "lake.zip"])
def test_other_table_formats_are_rejected(marker, name, pattern):
    Path("lake/t/data").mkdir(parents=True)
    pq.write_table(pa.table({"x": [1]}), "lake/t/data/0.parquet")
    Path("lake/t", marker).parent.mkdir()
    Path("lake/t", marker).write_text("{}")
    shutil.make_archive("lake", "zip", "lake")
    with pytest.raises(ValueError, match=f"Apache {name}"):
        read_rows(pattern)


@pytest.mark.parametrize("content", ["", "{}"])
def test_invalid_last_checkpoint_file_is_ignored(content):
    write_overwritten_table("table")
    DeltaTable("table").create_checkpoint()
    Path("table/_delta_log/_last_checkpoint").write_text(content)
    assert read_rows("table") == [(1, "007"), (2, "a b/c%")]
