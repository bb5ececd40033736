"""With neither --workers nor --scheduler, `train` chooses between threads and a local cluster."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file

from dist_logreg import load, train
from dist_logreg._utils import memory
from dist_logreg.cli import cluster
from dist_logreg.cli.app import app
from dist_logreg.io.options import ReadOptions, SchemaHints
from dist_logreg.tabular.data_source import create_source
from dist_logreg.tabular.size_estimate import estimate_table_size
from tests.table_support import assert_same_model, make_customers

pytestmark = pytest.mark.usefixtures("working_directory")


def run_train(*flags):
    make_customers().to_csv("in.csv", index=False)
    app(["train", "in.csv", "--label=left", "--model=model", *flags], standalone_mode=False)


def test_data_that_may_not_fit_is_trained_on_a_cluster_within_the_limit(monkeypatch, capsys):
    monkeypatch.setattr(memory, "get_available_memory", lambda: 2600 << 20)
    monkeypatch.setattr("dist_logreg.cli.train.estimate_training_memory", lambda *_: 3 << 30)
    limits, start_process = [], cluster.ClusterProcess
    monkeypatch.setattr(
        cluster,
        "ClusterProcess",
        lambda workers, threads, memory_limit: (
            limits.append(workers * memory_limit) or start_process(workers, threads, memory_limit)
        ),
    )
    run_train("--tol=1e-8")
    stderr = capsys.readouterr().err
    assert stderr.startswith("training on a local cluster that spills to disk: ")
    assert "grid on 2 workers" in stderr
    assert limits == [2100 << 20]
    assert_same_model(load("model"), train("in.csv", "left", tol=1e-8))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", False),
        ("--partition=auto", False),
        ("--partition=column --workers=0", False),
        ("--partition=column", True),
        ("--partition=2x2", True),
    ],
)
def test_named_layout_starts_a_cluster(monkeypatch, capsys, flags, expected):
    calls = []
    monkeypatch.setattr(cluster.CommandCluster, "start_process", lambda *_: calls.append(True))
    run_train("--quiet", *flags.split())
    assert (bool(calls), capsys.readouterr().err) == (expected, "")


@pytest.mark.parametrize(
    ("membership", "directory", "limit_name", "usage_key"),
    [
        ("0::/job/step", "job", "memory.max", "anon"),
        ("0::/", "", "memory.high", "anon"),
        ("4:memory:/docker/id\n1:cpu:/", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_available_memory_respects_cgroups(
    tmp_path, monkeypatch, membership, directory, limit_name, usage_key
):
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP_PATH", tmp_path / "membership")
    (tmp_path / "membership").write_text(membership)
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / directory).mkdir(exist_ok=True)
    (tmp_path / directory / limit_name).write_text("5000\n")
    (tmp_path / directory / "memory.stat").write_text(f"file 3000\n{usage_key} 1000\n")
    assert memory.get_available_memory() == 4000


@pytest.mark.parametrize(
    "names", ["a.csv", "a.csv.gz", "a.zip", "a.parquet", "a.svm", "a.csv b.csv c.parquet"]
)
def test_cell_count_is_estimated_within_a_quarter(names):
    frame = pd.DataFrame(np.random.default_rng(0).integers(1, 999, (12_000, 10))).add_prefix("x")
    for name in names.split():
        if name.endswith(".parquet"):
            frame.to_parquet(name)
        elif name.endswith(".svm"):
            dump_svmlight_file(frame.to_numpy(), frame.x0.to_numpy() % 2, name)
        else:
            frame.to_csv(name, index=False)
    size = estimate_table_size(create_source(names.split(), ReadOptions(), SchemaHints()))
    expected = np.multiply([len(frame), frame.size], len(names.split()))
    np.testing.assert_allclose([size.row_count, size.cell_count], expected, rtol=0.25)
