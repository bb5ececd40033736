"""What a fit loads again after a fault. `test_faults.py` kills real workers."""

import gc
import gzip
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from dist_logreg import LogisticRegression, train
from dist_logreg.distributed import layout, partitioning
from dist_logreg.distributed.backend import WorkerLostError, run_single_threaded
from dist_logreg.distributed.dask import monitor, rounds
from dist_logreg.distributed.dask.backend import DaskBackend
from dist_logreg.tabular import file_source
from tests.support import assert_same_fit, fit_reference, make_problem, wait_until
from tests.table_support import assert_same_model, make_customers
from tests.text_support import make_reviews


@contextmanager
def lose_worker(is_replaced=True, on_fault=lambda: None, fault_rounds=(3,)):
    """Simulate losing the last worker. Yield the tasks and sent values of each attempt."""
    attempts, round_numbers = [Counter()], iter(range(1, 10**6))
    run_round, fetch_workers = (
        rounds.DaskRoundRunner.__call__,
        monitor.ClusterMonitor._fetch_workers,
    )
    submit_task, scatter_value = DaskBackend.submit_task, DaskBackend.scatter_value

    def run_faulty_round(self, requests):
        if next(round_numbers) in fault_rounds:
            attempts.append(Counter())
            on_fault()
            raise WorkerLostError("a fault")
        return run_round(self, requests)

    async def fetch_remaining_workers(self):
        workers = await fetch_workers(self)
        if len(attempts) > 1:
            info = workers.pop(address := max(workers))
            if is_replaced:  # a new process at the same address
                workers[address] = info | {"local_directory": f"restart-{len(attempts)}"}
        return workers

    def count_task(self, worker, function, *arguments):
        attempts[-1][(arguments[0] if function is run_single_threaded else function).__name__] += 1
        return submit_task(self, worker, function, *arguments)

    def count_values(self, worker, value):
        attempts[-1].update(messages=1, values=getattr(value, "size", 0))
        return scatter_value(self, worker, value)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(monitor, "_REPLACEMENT_TIMEOUT_SECONDS", 0)
        patch.setattr(monitor.ClusterMonitor, "_fetch_workers", fetch_remaining_workers)
        patch.setattr(rounds.DaskRoundRunner, "__call__", run_faulty_round)
        patch.setattr(DaskBackend, "submit_task", count_task)
        patch.setattr(DaskBackend, "scatter_value", count_values)
        patch.setattr("dist_logreg.distributed.dask.connection.check_packages", lambda *_: set())
        yield attempts
    assert len(attempts) == len(fault_rounds) + 1


@pytest.fixture(autouse=True)
def assert_no_task_remains(client):
    yield
    gc.collect()  # the traceback of a fault refers to the inputs
    assert wait_until(
        lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
    )


@pytest.mark.parametrize(
    ("partition", "is_replaced", "expected_count"),
    [("row", False, 200 * 14), ("column", True, 400 * 6), ((2, 2), False, 400 * 6)],
)
def test_only_the_lost_values_of_an_array_are_sent_again(partition, is_replaced, expected_count):
    (X, y), weights = make_problem(), np.linspace(1, 2, 400)
    with lose_worker(is_replaced) as attempts:
        model = LogisticRegression(partition=partition, tol=1e-10).fit(X, y, weights)
    assert [attempt["values"] for attempt in attempts] == [400 * 14, expected_count]
    assert_same_fit(model, fit_reference(X, y, weights))


def test_sliced_labels_and_sparse_columns_survive_two_faults(monkeypatch):
    monkeypatch.setattr(layout, "MIN_LONG_SIZE", 1)
    X, y = make_problem(density=0.5)
    with lose_worker(fault_rounds=(3, 6)) as attempts:
        model = LogisticRegression(partition="column", tol=1e-10).fit(scipy.sparse.csr_array(X), y)
    assert [attempt["messages"] for attempt in attempts] == [4, 2, 2]
    assert_same_fit(model, fit_reference(X, y))


def test_surviving_blocks_stay_in_their_files(monkeypatch):
    monkeypatch.setattr(partitioning, "_ALWAYS_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(partitioning, "_MAX_MEMORY_FRACTION", 1e-12)
    X, y = make_problem()
    with lose_worker(is_replaced=False) as attempts:
        model = LogisticRegression(partition="row", tol=1e-10).fit(X, y)
    assert [attempt["values"] for attempt in attempts] == [400 * 13, 200 * 13]
    assert_same_fit(model, fit_reference(X, y))


def make_logged_array(X, log_path):
    def load_chunk(index):
        with log_path.open("a") as log:
            print(index, file=log)
        return np.split(X, 4)[index]

    chunks = map(dask.delayed(load_chunk), range(4))
    return da.concatenate([da.from_delayed(chunk, (100, 12), float) for chunk in chunks])


@pytest.mark.parametrize(("is_persisted", "expected_count"), [(False, 6), (True, 4)])
def test_only_lost_chunks_are_computed_again(tmp_path, is_persisted, expected_count):
    X, y = make_problem()
    array = make_logged_array(X, log_path := tmp_path / "log")
    if is_persisted:  # the simulated fault leaves the persisted chunks in place
        distributed.wait(array := array.persist())
    with lose_worker():
        model = LogisticRegression(partition="row", tol=1e-10).fit(array, y)
    assert len(log_path.read_text().split()) == expected_count
    assert_same_fit(model, fit_reference(X, y))


@pytest.mark.usefixtures("small_batches", "working_directory")
@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("table.csv", {"test_size": 0.2}),
        ("table.csv", {"test_size": 0.2, "group": "town"}),
        ("table.csv.gz", {}),
        ("frame", {}),
    ],
)
def test_only_lost_batches_are_parsed_again(monkeypatch, source, options):
    (frame := make_customers(town_count=20)).to_csv("table.csv", index=False)
    if source == "table.csv.gz":  # which the client reads
        Path(source).write_bytes(gzip.compress(Path("table.csv").read_bytes()))
        monkeypatch.setattr(
            file_source, "_find_client_only_paths", lambda _, files: {files[0].path}
        )
    data, options = (
        frame if source == "frame" else source,
        options | {"partition": "row", "tol": 1e-9},
    )
    expected = train(data, "left", **options)
    with lose_worker(is_replaced=False) as attempts:
        model = train(data, "left", **options)
    first, second = attempts
    assert 0 < second["_parse_splits"] <= first["_parse_splits"] / 2 + 1 < first["_parse_splits"]
    assert second["_cast_batch"] < first["_cast_batch"]
    assert not second["_summarize_columns"]
    pd.testing.assert_frame_equal(model.importances(), expected.importances(), atol=1e-6)
    assert_same_model(model, expected)
    if "test_size" in options:
        assert model.test_evaluation_.get_metrics() == pytest.approx(
            expected.test_evaluation_.get_metrics()
        )


@pytest.mark.usefixtures("small_batches", "working_directory")
@pytest.mark.parametrize("options", [{"test": "table.csv"}, {"time": "day", "test_size": 0.2}])
def test_text_and_its_test_rows_are_recomputed(options):
    make_reviews(150).assign(day=range(150)).to_csv("table.csv", index=False)
    expected = train("table.csv", "label", partition="row", tol=1e-9, **options)
    with lose_worker(is_replaced=False):
        model = train("table.csv", "label", partition="row", tol=1e-9, **options)
    assert_same_model(model, expected, 1e-4)
    assert model.test_scores_ == pytest.approx(expected.test_scores_, abs=1e-4)


@pytest.mark.parametrize("partition", ["column", (2, 2)])
def test_codes_are_repartitioned_inside_a_category(partition):
    expected = train(frame := make_customers(town_count=60), "left", tol=1e-9)
    with lose_worker(is_replaced=False):
        model = train(frame, "left", tol=1e-9, partition=partition)
    assert_same_model(model, expected)


def test_a_lazy_frame_that_changed_is_an_error(tmp_path):
    def write_frame(seed):
        make_customers(seed=seed).to_parquet(tmp_path / "table.parquet")

    def read_half(index):
        return pd.read_parquet(tmp_path / "table.parquet").iloc[200 * index : 200 * (index + 1)]

    write_frame(0)
    frame = dd.from_map(read_half, range(2))
    with (
        pytest.raises(ValueError, match="data changed"),
        lose_worker(on_fault=lambda: write_frame(1)),
    ):
        train(frame, "left", partition="row")
