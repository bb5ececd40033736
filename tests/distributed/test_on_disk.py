"""Fits whose X does not fit in the workers' memory."""

import glob
import os
import pickle

import dask.array as da
import numpy as np
import pytest
import scipy.sparse

from dist_logreg import LogisticRegression, train
from dist_logreg.distributed import partitioning
from dist_logreg.distributed.dask import backend
from dist_logreg.distributed.scatter import build_shard
from dist_logreg.distributed.shard_cache import Region
from dist_logreg.fitting.progress import ProgressPrinter
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.linalg.conversion import as_block
from dist_logreg.linalg.disk import DiskBlock
from tests.support import LAYOUTS, assert_same_fit, make_problem, wait_until
from tests.table_support import assert_same_model, make_customers


@pytest.fixture
def low_memory(monkeypatch):
    monkeypatch.setattr(partitioning, "_ALWAYS_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(partitioning, "_MAX_MEMORY_FRACTION", 1e-12)


@pytest.fixture(scope="module")
def in_memory_fits():
    X, y = make_problem(density=0.5)
    return {
        l1_ratio: LogisticRegression(C=0.1, l1_ratio=l1_ratio, tol=1e-9).fit(X, y)
        for l1_ratio in (0, 1)
    }


def list_scratch_files(client):
    paths_by_worker = client.run(
        lambda dask_worker: glob.glob(f"{dask_worker.local_directory}/dist-logreg-*/*")
    )
    return [path for paths in paths_by_worker.values() for path in paths]


@pytest.mark.usefixtures("low_memory")
@pytest.mark.parametrize("partition", LAYOUTS)
@pytest.mark.parametrize(
    ("convert", "l1_ratio"),
    [(scipy.sparse.csr_array, 1), (lambda X: da.from_array(X, (150, 5)), 0)],
)
def test_fit_from_disk_matches_memory_and_leaves_no_files(
    client, monkeypatch, in_memory_fits, partition, convert, l1_ratio
):
    (X, y), scratch_paths = make_problem(density=0.5), []
    model = LogisticRegression(C=0.1, l1_ratio=l1_ratio, partition=partition, tol=1e-9, verbose=1)
    monkeypatch.setattr(
        ProgressPrinter,
        "on_solve_end",
        lambda *_, **__: scratch_paths.extend(list_scratch_files(client)),
    )
    model.fit(convert(X), y)
    assert scratch_paths
    assert wait_until(lambda: not any(map(os.path.exists, map(os.path.dirname, scratch_paths))))
    assert_same_fit(model, in_memory_fits[l1_ratio])


def test_training_from_disk_matches_memory(client, request):
    expected = train(frame := make_customers(town_count=60), "left", tol=1e-9)
    request.getfixturevalue("low_memory")
    assert_same_model(train(frame, "left", tol=1e-9, partition="column"), expected)
    with pytest.raises(ValueError, match="copies X"):
        train(frame, "left", solver="saga")
    assert wait_until(lambda: not list_scratch_files(client))


@pytest.mark.usefixtures("low_memory")
def test_write_error_names_the_scratch_directory(client, monkeypatch):
    monkeypatch.setattr(
        backend.DaskBackend, "create_scratch_directory", lambda *_: "/no/such/directory"
    )
    with pytest.raises(
        OSError, match=r"writing it to /no/such/directory failed.*larger local directory"
    ):
        LogisticRegression().fit(*make_problem())


def test_disk_block_is_pickled_without_its_data(tmp_path):
    X, theta = make_problem(2000)[0].astype(np.float32), np.ones((13, 1))
    serialized = pickle.dumps(BlockMatrix([[DiskBlock.from_block(as_block(X), str(tmp_path))]]))
    assert len(serialized) < 1000
    assert np.array_equal(pickle.loads(serialized).matvec(theta), BlockMatrix([[X]]).matvec(theta))


def test_spilled_shard_keeps_its_state(client, monkeypatch, caplog):
    def spill_all_data(dask_worker):
        while dask_worker.data.fast:
            dask_worker.data.evict()

    expected = LogisticRegression(tol=1e-9, partition="column").fit(*make_problem())
    monkeypatch.setattr(
        ProgressPrinter, "on_iteration", lambda *_: any(client.run(spill_all_data).values())
    )
    model = LogisticRegression(tol=1e-9, partition="column", verbose=1).fit(*make_problem())
    assert np.array_equal(model.coef_, expected.coef_)
    assert "reloading the data" not in caplog.text


def test_a_shard_unpickles_as_none_without_its_files(tmp_path):
    X = make_problem()[0]
    block = DiskBlock.from_block(as_block(X), str(tmp_path))
    region = Region("X", *map(range, X.shape))
    serialized = pickle.dumps(
        build_shard([[(block, False, region)]], {}, [], (0, 0), block.storage)
    )
    np.testing.assert_array_equal(pickle.loads(serialized).inputs.values[region].matrix, X)
    next(tmp_path.iterdir()).unlink()
    assert pickle.loads(serialized) is None
