"""Every output can be written to a URL: in memory, and on an S3 server that runs on 127.0.0.1."""

import io
import json
import logging
import os
import traceback
import uuid
from importlib import import_module

import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dist_logreg import load, train
from dist_logreg._utils.atomic import create_atomic_directory, open_atomic, require_writable
from dist_logreg._utils.urls import format_path, open_filesystem
from dist_logreg.cli.app import app
from dist_logreg.fitting.progress import ProgressPrinter
from tests.table_support import assert_same_model, make_customers

SECRET = "dummy-secret-value"

pytestmark = pytest.mark.usefixtures("working_directory")


class Store:
    """A new directory at `root`, which holds in.csv."""

    def __init__(self, protocol, options):
        self.root, self.options = f"{protocol}://{uuid.uuid4().hex}", options
        self.filesystem = fsspec.filesystem(protocol, **options)
        self.filesystem.mkdir(self.root)
        self.filesystem.pipe(f"{self.root}/in.csv", make_customers().to_csv(index=False).encode())

    def read_files(self):
        self.filesystem.invalidate_cache()
        prefix = self.filesystem._strip_protocol(self.root) + "/"
        paths = self.filesystem.find(self.root)
        return {path.removeprefix(prefix): self.filesystem.cat_file(path) for path in paths}

    def run_command(self, line):
        arguments = [word.format(self.root) for word in line.split()]
        app([*arguments, "--storage-options", json.dumps(self.options)], standalone_mode=False)


@pytest.fixture(scope="module")
def s3_options():
    from moto.server import ThreadedMotoServer

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE":
            monkeypatch.setenv(name, os.devnull)
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        yield {"key": "dummy", "secret": SECRET, "endpoint_url": endpoint}
        server.stop()


@pytest.fixture
def memory_store():
    yield (store := Store("memory", {}))
    store.filesystem.rm(store.root, recursive=True)


@pytest.fixture(params=["memory", "s3"])
def store(request):
    if request.param == "memory":
        return request.getfixturevalue("memory_store")
    return Store("s3", request.getfixturevalue("s3_options"))


@pytest.fixture(scope="module")
def model():
    return train(make_customers(), "left")


def test_commands_read_and_write_urls(store, model, capsys):
    for line in (
        "train {0}/in.csv --label left --model {0}/m --checkpoint {0}/checkpoint",
        "train {0}/in.csv --label left --init {0}/m",
        "predict {0}/m {0}/in.csv --out {0}/p.parquet",
        "predict {0}/m {0}/in.csv --out {0}/parts/",
        "export {0}/m --out {0}/m.onnx",
        "summary {0}/m",
    ):
        store.run_command(line)
    files = store.read_files()
    assert sorted(files) == ["in.csv", "m", "m.onnx", "p.parquet", "parts/part-000000.csv"]
    assert_same_model(load(f"{store.root}/m", storage_options=store.options), model)
    for read_table, name in (pd.read_parquet, "p.parquet"), (pd.read_csv, "parts/part-000000.csv"):
        expected = model.predict_proba(make_customers())[:, 1]
        np.testing.assert_allclose(read_table(io.BytesIO(files[name])).p_yes, expected)
    assert SECRET.encode() not in b"".join([*files.values(), "".join(capsys.readouterr()).encode()])
    with pytest.raises(OSError, match="not an empty directory"):
        store.run_command("predict {0}/m {0}/in.csv --out {0}/parts")


def test_report_and_comparison_are_written_to_urls(memory_store):
    root = memory_store.root
    train(make_customers(), "left", report=f"{root}/r.html", storage_options={"memory": {}})
    memory_store.run_command("compare {0}/in.csv --label left --workers 0 --out {0}/c")
    files = memory_store.read_files()
    assert b"Calibration" in files["r.html"]
    assert files["c/comparison.png"].startswith(b"\x89PNG")


def test_fit_resumes_from_a_checkpoint_at_a_url(store, monkeypatch, caplog):
    options = {"solver": "lbfgs", "tol": 1e-8}
    remote_options = {"checkpoint": f"{store.root}/c", "storage_options": store.options}
    with monkeypatch.context() as patch:
        patch.setattr(ProgressPrinter, "on_iteration", lambda _, row, __: 0 / (3 - row.iteration))
        with pytest.raises(ZeroDivisionError):
            train(make_customers(), "left", verbose=1, **options, **remote_options)
    assert SECRET.encode() not in store.read_files()["c"]
    resumed = train(make_customers(), "left", **options, **remote_options)
    assert "resuming after iteration" in caplog.text
    assert_same_model(resumed, train(make_customers(), "left", **options))
    assert list(store.read_files()) == ["in.csv"]


@pytest.mark.parametrize("method", ["put_file", "mv"])
def test_failed_upload_leaves_no_partial_output(store, monkeypatch, method):
    expected, original = store.read_files(), getattr(store.filesystem, method)

    def fail_after_partial_transfer(source, destination):
        if method == "put_file":
            original(source, destination)
        if source.endswith(("output", "b")) or destination.endswith(("in.csv", "/b")):
            raise RuntimeError(f"the connection of {store.options.get('secret')} was reset")
        return method == "mv" and original(source, destination)

    def write_directory():
        with create_atomic_directory(f"{store.root}/parts", store.options) as directory:
            (directory / "a").write_text("a")
            (directory / "b").write_text("b")

    monkeypatch.setattr(store.filesystem, method, fail_after_partial_transfer)
    with (
        pytest.raises(OSError, match=r"^cannot write .*in.csv: .* was reset") as error,
        open_atomic(f"{store.root}/in.csv", store.options) as file,
    ):
        file.write(b"new")
    with pytest.raises(OSError, match="was reset"):
        write_directory()
    assert SECRET not in "".join(traceback.format_exception(error.value))
    assert store.read_files() == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train {0}/in.csv --label left --model {0}/in.csv", "overwrite the data"),
        ("train {0}/*.csv --label left --checkpoint simplecache::{0}/in.csv", "overwrite the data"),
        ("predict {0}/m simplecache::{0}/in.csv --out {0}/in.csv", "overwrite the data"),
        ("evaluate {0}/m {0}/in.csv --report {0}/m", "overwrite the model"),
        ("train {0}/in.csv --label left --model {0}/a --report {0}/a", "overwrite the model"),
        ("train {0}/in.csv --label left --model {0}/*", "cannot contain"),
        ("train {0}/in.csv --label left --model {0}", "not a regular file"),
        ("train {0}/in.csv --label left --model unknown://a", "cannot write unknown://a"),
    ],
)
def test_invalid_destination_is_refused_before_any_work(memory_store, model, capsys, line, message):
    model.save(f"{memory_store.root}/m")
    expected = memory_store.read_files()
    with pytest.raises((ValueError, OSError), match=message):
        memory_store.run_command(line)
    assert (memory_store.read_files(), capsys.readouterr().err) == (expected, "")


def test_absent_bucket_is_refused_and_not_created(s3_options, model):
    store = Store("s3", s3_options)
    with pytest.raises(FileNotFoundError, match="cannot write s3://absent/m"):
        store.run_command("train {0}/in.csv --label left --model s3://absent/m")
    with pytest.raises(FileNotFoundError, match="cannot write s3://absent/p/"):
        model.write_predictions(make_customers(), "s3://absent/p/", storage_options=s3_options)
    with pytest.raises(ValueError, match="overwrite the data"):
        store.run_command("train {0}/in.csv --label left --model " + f"s3a{store.root[2:]}/in.csv")


def test_url_does_not_overwrite_a_local_input_a_lazy_frame_or_a_delta_table(memory_store, model):
    make_customers().to_csv("in.csv", index=False)
    url, parquet_url = f"{memory_store.root}/in.csv", f"{memory_store.root}/in.parquet"
    make_customers().to_parquet(parquet_url)
    for data, output_url in (
        ("in.csv", f"file://{os.getcwd()}/in.csv"),
        (dd.read_csv(url), url),
        (dd.read_parquet(parquet_url), parquet_url),
    ):
        with pytest.raises(ValueError, match="overwrite the data"):
            model.write_predictions(data, output_url)
    memory_store.filesystem.pipe(f"{memory_store.root}/_delta_log/0.json", b"{}")
    with pytest.raises(ValueError, match="input directory"):
        model.write_predictions(parquet_url, f"{memory_store.root}/new.parquet")


def test_options_of_another_protocol_are_not_passed_on():
    options = {"s3": {"secret": SECRET}, "file": {"auto_mkdir": True}}
    assert open_filesystem("memory://a", options)[0].storage_options == {}
    assert open_filesystem("a", options)[0].storage_options == {"auto_mkdir": True}


@given(st.text("ab/:%+=", min_size=1).filter(lambda password: password[0] != "/"))
def test_messages_omit_the_credentials_of_a_url(password):
    assert format_path(f"zip://a::ftp://ann:{password}@host/b") == "zip://a::ftp://***@host/b"
    assert format_path(f"https://host/a?sig={password.strip(':')[:1]}&b=1") == "https://host/a?***"


def test_input_errors_and_model_errors_omit_credentials():
    for call in load, lambda url: train(url, "left"):
        with pytest.raises(OSError, match=r"cannot read memory://\*\*\*@host/a") as error:
            call(f"memory://ann:{SECRET}@host/a")
        assert SECRET not in str(error.value)


def test_package_that_the_workers_lack_is_named(tmp_path, monkeypatch, client):
    """As with s3fs, the client imports a file system that the cluster cannot."""
    (tmp_path / "client_only_fs.py").write_text(
        "from fsspec.implementations.dirfs import DirFileSystem\n"
        "class FileSystem(DirFileSystem):\n"
        "    protocol = 'clientonly'\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    fsspec.register_implementation("clientonly", import_module("client_only_fs").FileSystem, True)
    make_customers().to_csv("in.csv", index=False)
    workers, options = set(client.nthreads()), {"path": str(tmp_path), "target_protocol": "file"}
    with pytest.raises(ImportError, match="client_only_fs is missing on worker"):
        train("clientonly://in.csv", "left", storage_options=options)
    with pytest.raises(ImportError, match="client_only_fs is missing on worker"):
        train(dd.read_csv("clientonly://in.csv", storage_options=options), "left")
    assert set(client.nthreads()) == workers


def test_checkpoint_is_probed_once(memory_store, monkeypatch):
    sizes, put_file = [], memory_store.filesystem.put_file
    monkeypatch.setattr(
        memory_store.filesystem,
        "put_file",
        lambda source, target: sizes.append(os.path.getsize(source)) or put_file(source, target),
    )
    require_writable(url := f"{memory_store.root}/c")
    for _ in range(2):
        with open_atomic(url) as file:
            file.write(b"state")
    assert sizes == [0, 5, 5]
