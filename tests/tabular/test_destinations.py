"""Outputs never overwrite an input, whichever URLs or links refer to the two."""

import json
import os
import tarfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest

from dist_logreg import train
from dist_logreg.cli.app import app
from dist_logreg.io.files import find_files
from dist_logreg.tabular.destinations import validate_not_input
from tests.table_support import make_customers


@pytest.fixture(scope="module")
def model():
    return train(make_customers(), "left")


@pytest.fixture(autouse=True)
def input_files(working_directory, model):
    make_customers().to_csv("in.csv", index=False)
    model.save("in.model")
    with zipfile.ZipFile("in.zip", "w") as archive:
        archive.write("in.csv")
    with tarfile.open("in.tar", "w") as archive:
        archive.add("in.zip")
    Path("index.json").write_text(json.dumps({"a.csv": [str(working_directory / "in.csv")]}))
    os.symlink("in.zip", "symlink.zip")
    os.link("in.zip", "hardlink.zip")


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("url", "output_path"),
    [
        ("in.csv", "absent/../in.csv"),
        ("zip://in.csv::in.zip", "in.zip"),
        ("zip://*.csv::file://{}/in.zip", "symlink.zip"),
        ("zip://in.csv::symlink.zip", "in.zip"),
        ("zip://in.csv::hardlink.zip", "in.zip"),
        ("zip://in.csv::simplecache::file://{}/in.zip", "in.zip"),
        ("simplecache::zip://in.csv::in.zip", "in.zip"),
        ("zip://in.csv::tar://in.zip::in.tar", "in.tar"),
        ("simplecache::file://{}/in.csv", "in.csv"),
        ("filecache::in.csv", "in.csv"),
        ("blockcache::local://in.csv", "in.csv"),
        ("async_wrapper::file://{}/in.csv", "in.csv"),
        ("dir://in.csv::file://{}", "in.csv"),
        ("reference://a.csv::index.json", "index.json"),
        ("reference://a.csv::index.json", "in.csv"),
    ],
)
def test_protocol_chain_is_resolved_to_its_local_file(working_directory, url, output_path):
    source = SimpleNamespace(files=find_files([url.format(working_directory)], None))
    with pytest.raises(ValueError, match="would overwrite the data"):
        validate_not_input(source, output_path)
    validate_not_input(source, "in.model")


@pytest.mark.parametrize(
    "command",
    [
        "train {} --label left --workers 0 --model in.csv",
        "train {} --label left --workers 0 --report in.csv",
        "train {} --label left --workers 0 --checkpoint in.csv",
        "predict in.model {} --out in.csv",
        "evaluate in.model {} --report in.csv",
        "compare {} --label left --workers 0 --out .",
    ],
)
def test_command_does_not_overwrite_a_cached_input(working_directory, command):
    os.symlink("in.csv", "comparison.csv")
    expected = read_files()
    arguments = command.format("simplecache::file://in.csv").split()
    with pytest.raises(ValueError, match="would overwrite the data"):
        app(arguments, standalone_mode=False)
    assert read_files() == expected


def test_non_local_input_does_not_protect_the_local_file_of_the_same_path(working_directory, model):
    path, memory = str(working_directory / "in.csv"), fsspec.filesystem("memory")
    memory.put_file(path, path)
    try:
        assert model.write_predictions(f"memory://{path}", path) == len(make_customers())
    finally:
        memory.rm(path)


@pytest.mark.parametrize(
    "output_path", ["table/_delta_log/0.json", "table/old.parquet", "link/new"]
)
def test_nothing_is_written_into_an_input_delta_table(output_path):
    os.makedirs("table/_delta_log")
    os.symlink("table", "link")
    for name in "current", "old":
        make_customers().to_parquet(f"table/{name}.parquet")
    source = SimpleNamespace(files=find_files(["table/current.parquet"], None))
    with pytest.raises(ValueError, match="input directory"):
        validate_not_input(source, output_path)
    validate_not_input(source, "table.parquet")
