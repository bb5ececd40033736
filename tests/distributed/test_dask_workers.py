"""What a fit sends to Dask workers, and what it leaves on them."""

import gc
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import distributed
import numpy as np
import pytest
import scipy.sparse

from dist_logreg import LogisticRegression, compare
from dist_logreg.distributed import partitioning
from dist_logreg.distributed.backend_selection import open_backend
from dist_logreg.distributed.dask import backend, connection
from dist_logreg.distributed.scatter import scatter_inputs
from dist_logreg.distributed.shard import Shard
from dist_logreg.fitting import fit
from dist_logreg.fitting.progress import ProgressPrinter
from tests.support import (
    LAYOUTS,
    assert_optimal,
    assert_same_fit,
    fit_reference,
    make_binary_data,
    make_problem,
    wait_until,
)


def count_live_shards():
    gc.collect()
    return sum(type(instance) is Shard for instance in gc.get_objects())


@pytest.fixture
def frozen_heaps(client):
    """Exclude the workers' existing objects from `count_live_shards`, which is then fast."""
    client.run(gc.freeze)


def get_task_keys(client):
    return client.run_on_scheduler(lambda dask_scheduler: set(dask_scheduler.tasks))


def assert_cluster_is_empty(client):
    assert wait_until(lambda: not get_task_keys(client)), get_task_keys(client)
    assert wait_until(lambda: not any(client.run(count_live_shards).values()))


@pytest.mark.usefixtures("frozen_heaps")
@pytest.mark.parametrize("partition", LAYOUTS)
@pytest.mark.parametrize("convert", [np.asarray, lambda values: da.from_array(values, 300)])
def test_shards_are_released_after_a_fit_an_error_or_an_interrupt(
    client, partition, convert, monkeypatch
):
    X, y = make_binary_data()
    model = LogisticRegression(partition=partition, verbose=1)
    model.fit(convert(X), convert(y))
    assert_cluster_is_empty(client)

    # `exception_info` keeps every frame of the fit alive, as an interactive session does.
    with pytest.raises(ValueError, match="NaN") as exception_info:
        model.fit(convert(X * np.nan), convert(y))
    assert_cluster_is_empty(client)

    def send_interrupt(*_):
        assert sum(client.run(count_live_shards).values()) >= 2
        os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(ProgressPrinter, "on_iteration", send_interrupt)
    with pytest.raises(KeyboardInterrupt) as exception_info:
        model.fit(convert(X), convert(y))
    assert_cluster_is_empty(client)
    assert exception_info.traceback


@pytest.mark.usefixtures("frozen_heaps")
def test_error_in_a_lazy_input_keeps_its_type(client):
    failing_array = da.from_delayed(dask.delayed(open)("/no/such/file"), (1000, 4), float)
    with pytest.raises(FileNotFoundError):
        LogisticRegression().fit(failing_array, make_binary_data()[1])
    assert_cluster_is_empty(client)


def find_blocks_that_are_chunks(dask_worker):
    chunks = [value for value in dask_worker.data.values() if isinstance(value, np.ndarray)]
    (shard,) = (value for value in dask_worker.data.values() if isinstance(value, Shard))
    blocks = [block for block_row in shard._values[0].__reduce__()[1][0] for block in block_row]
    return [any(block.matrix is chunk for chunk in chunks) for block in blocks]


@pytest.mark.parametrize(("partition", "axis"), [("row", 0), ("column", 1)])
def test_persisted_chunks_are_neither_copied_nor_moved(client, partition, axis, monkeypatch):
    X, y = make_problem()
    workers, submatrices = list(client.nthreads()) * 2, np.split(X, 4, axis)
    chunks = [
        da.from_delayed(client.scatter([submatrix], workers=[worker])[0], submatrix.shape, float)
        for submatrix, worker in zip(submatrices, workers, strict=True)
    ]
    persisted = da.concatenate(chunks, axis).persist()
    del chunks
    distributed.wait(persisted)
    initial_locations, observations = client.who_has(distributed.futures_of(persisted)), []
    monkeypatch.setattr(
        ProgressPrinter,
        "on_iteration",
        lambda *_: observations.append(client.run(find_blocks_that_are_chunks)),
    )
    model = LogisticRegression(partition=partition, tol=1e-10, verbose=1).fit(persisted, y)
    assert_same_fit(model, fit_reference(X, y))
    assert list(observations[0].values()) == [[True, True], [True, True]]
    assert client.who_has(distributed.futures_of(persisted)) == initial_locations
    np.testing.assert_array_equal(persisted.compute(), X)


@pytest.mark.parametrize("partition", LAYOUTS)
def test_dask_array_never_passes_through_the_client(client, partition, monkeypatch):
    rng = da.random.default_rng(0)
    X = rng.standard_normal((2000, 50), chunks=(700, 30))
    y = X[:, 0] + rng.standard_normal(2000, chunks=700) > 0
    transferred_sizes = []
    for name in "scatter_value", "gather_results":
        original = getattr(backend.DaskBackend, name)

        def record_transfer(self, *arguments, original=original):
            result = original(self, *arguments)
            transferred_sizes.append(dask.sizeof.sizeof([arguments[1:], result]))
            return result

        monkeypatch.setattr(backend.DaskBackend, name, record_transfer)
    model = LogisticRegression(partition=partition, solver="lbfgs").fit(X, y)
    assert 0 < sum(transferred_sizes) + model.setup_bytes_ < X.nbytes / 50
    assert model.coef_[0, 0] > 1


def test_concurrent_fits_by_address_leave_no_client(scheduler_address):
    X, y = make_binary_data()

    def fit_model(partition):
        return LogisticRegression(scheduler=scheduler_address, partition=partition, tol=1e-10).fit(
            X, y
        )

    with ThreadPoolExecutor(3) as pool:
        models = list(pool.map(fit_model, LAYOUTS))
    assert [model.partition_ for model in models] == [(2, 1), (1, 2), (2, 2)]
    for model in models:
        assert_same_fit(model, fit_reference(X, y))
    assert connection.get_current_client() is None


@pytest.mark.parametrize("has_address", [False, True])
def test_fits_inside_tasks_on_every_thread_do_not_deadlock(client, scheduler_address, has_address):
    model = LogisticRegression(tol=1e-10, scheduler=scheduler_address if has_address else None)

    def fit_model(model, X, y):
        with distributed.get_client().as_current():
            return model.fit(X, y)

    futures = [client.submit(fit_model, model, *make_binary_data(), pure=False) for _ in range(4)]
    for fitted in client.gather(futures):
        assert_same_fit(fitted, fit_reference(*make_binary_data()))


def test_shard_size_excludes_persisted_chunks(client, monkeypatch):
    def sum_shard_bytes(dask_scheduler):
        return sum(t.nbytes for key, t in dask_scheduler.tasks.items() if "build_shard" in key)

    (X, y), observations = make_problem(2000), []
    monkeypatch.setattr(
        ProgressPrinter,
        "on_solve_end",
        lambda *_, **__: observations.append(client.run_on_scheduler(sum_shard_bytes)),
    )
    persisted = da.from_array(X, (1000, -1)).persist()
    for array in persisted, persisted * 2:
        LogisticRegression(partition="row", verbose=1).fit(array, y)
    assert observations[0] < 1000 < X.nbytes <= observations[1]


@pytest.mark.parametrize("partition", ["row", "column"])
def test_persisted_inputs_need_one_graph(client, monkeypatch, partition):
    X, y = make_problem()
    chunks = (50, -1) if partition == "row" else (-1, 2)
    persisted = dask.persist(da.from_array(X, chunks), da.from_array(y, 50))
    distributed.wait(persisted)
    task_counts, submit_graph = [], client._graph_to_futures

    def record_graph(expr, keys, **options):
        task_counts.append(len(keys))
        return submit_graph(expr, keys, **options)

    monkeypatch.setattr(client, "_graph_to_futures", record_graph)
    with open_backend(None, None) as task_backend:
        scatter_inputs(task_backend, dict(zip("Xy", persisted, strict=True)), partition)
    assert task_counts == [2]


def test_fit_keeps_no_reference_to_persisted_chunks(client):
    X, y = make_problem()
    gc.disable()
    try:
        LogisticRegression().fit(da.from_array(X, (200, -1)).persist(), y)
        assert wait_until(lambda: not get_task_keys(client))
    finally:
        gc.enable()


@pytest.mark.parametrize(("l1_ratio", "min_fraction", "max_fraction"), [(0, 0.4, 0.6), (1, 0.9, 1)])
def test_columns_sorted_by_frequency_are_shared_unless_l1_selects_them(
    client, monkeypatch, l1_ratio, min_fraction, max_fraction
):
    monkeypatch.setattr(partitioning, "MIN_LONG_SIZE", 1)
    layouts, rng = [], np.random.default_rng(0)
    monkeypatch.setattr(fit, "print_layout", lambda layout, _: layouts.append(layout))
    X = scipy.sparse.csr_array(rng.random((100, 2000)) < 1 / np.arange(1, 2001), dtype=float)
    y = np.arange(100) % 2
    model = LogisticRegression(partition="column", l1_ratio=l1_ratio, tol=1e-9, verbose=1).fit(X, y)
    assert min_fraction < max(layouts[0].column_counts) / 2000 < max_fraction
    assert_optimal(model, X, y, 1.0, l1_ratio)


def test_comparison_holds_one_layout_at_a_time(client, monkeypatch):
    def check_and_connect(self, shards):
        assert wait_until(
            lambda: sum("build_shard" in key for key in get_task_keys(client)) == len(shards)
        )
        return connect_shards(self, shards)

    connect_shards = backend.DaskBackend.connect_shards
    monkeypatch.setattr(backend.DaskBackend, "connect_shards", check_and_connect)
    assert compare(*make_binary_data(), max_iter=2).best


def test_closed_scheduler_port_raises_connection_error(monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed_socket.getsockname()[1]}"
        with pytest.raises(ConnectionError, match=address):
            LogisticRegression(scheduler=address).fit(*make_binary_data())
