"""Values that reach a local cluster's workers through a Unix socket."""

import asyncio
import socket
import threading

import distributed
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from dist_logreg import local_cluster
from dist_logreg.distributed.dask.backend import DaskBackend
from dist_logreg.distributed.local_cluster import transfer
from dist_logreg.distributed.local_cluster.cluster import LocalClient
from tests.support import wait_until

MATRIX = np.random.default_rng(0).standard_normal((3000, 100))  # exceeds a socket's buffer


def check_round_trips(client, backend):
    [worker] = backend.workers
    arrays = [MATRIX, MATRIX.T, MATRIX[:, 3:9], MATRIX[:0], np.array(["a", None], dtype=object)]
    values = [*arrays, scipy.sparse.csr_array(MATRIX), pd.DataFrame(MATRIX), {"key": [1, b""]}]
    futures = [backend.scatter_value(worker, value) for value in values]
    *received_arrays, sparse_matrix, frame, mapping = backend.gather_results(futures)
    for received, expected in zip(received_arrays, arrays, strict=True):
        np.testing.assert_array_equal(received, expected, strict=True)
    assert received_arrays[1].flags.f_contiguous
    np.testing.assert_array_equal(sparse_matrix.toarray(), MATRIX)
    np.testing.assert_array_equal(frame, MATRIX)
    assert mapping == values[-1]
    assert client.nbytes(summary=False)[futures[0].reference.key] == MATRIX.nbytes


def test_transfers_preserve_values_and_leave_nothing_behind(monkeypatch, tmp_path):
    def write_first_bytes(connection, frames):
        with connection:
            connection.sendall(frames[0][:100])

    monkeypatch.setattr("dist_logreg.distributed.dask.backend._MAX_GRAPH_ARRAY_BYTES", -1)
    # One test, because starting the cluster takes most of its time.
    with local_cluster(workers=1) as client:
        backend, expected_paths = DaskBackend(client, None), set(client.directory.iterdir())
        with backend.open_attempt(), monkeypatch.context() as patch:
            patch.delattr(distributed.Client, "scatter")
            check_round_trips(client, backend)
            patch.setattr(transfer, "_write_frames", write_first_bytes)
            with pytest.raises(ConnectionError, match="closed its socket"):
                backend.scatter_value(backend.workers[0], MATRIX)
        assert set(client.directory.iterdir()) == expected_paths

        (long_directory := tmp_path / ("x" * 120)).mkdir()  # too long for a socket's address
        monkeypatch.setattr(LocalClient, "directory", long_directory)
        with backend.open_attempt():
            check_round_trips(client, backend)
        assert wait_until(
            lambda: not any(client.run(lambda dask_worker: len(dask_worker.data)).values())
        )


def test_cancellation_ends_a_blocked_write(monkeypatch, tmp_path_factory):
    has_started, has_ended = threading.Event(), threading.Event()
    write_frames = transfer._write_frames

    def record_write(connection, frames):
        has_started.set()
        try:
            write_frames(connection, frames)
        finally:
            has_ended.set()

    async def cancel_transfer(listener):
        sender = asyncio.create_task(transfer._send_frames(listener, [MATRIX.data.cast("B")]))
        assert await asyncio.to_thread(has_started.wait, 10)
        sender.cancel()
        return await asyncio.to_thread(has_ended.wait, 10)

    monkeypatch.setattr(transfer, "_write_frames", record_write)
    with (
        transfer._open_listener(tmp_path_factory.mktemp("socket")) as listener,
        socket.socket(socket.AF_UNIX) as receiver,
    ):
        receiver.connect(listener.getsockname())  # it never reads
        assert asyncio.run(cancel_transfer(listener))


def test_arrays_are_inlined_in_graphs_until_the_budget_is_spent(client, monkeypatch):
    monkeypatch.setattr("dist_logreg.distributed.dask.backend._MAX_GRAPH_ARRAY_BYTES", 2000)
    backend = DaskBackend(client, None)
    with backend.open_attempt():
        futures = [backend.scatter_value(backend.workers[0], row) for row in MATRIX[:3]]
        np.testing.assert_array_equal(backend.gather_results(futures), MATRIX[:3])
        is_task = [future.reference.key.startswith("dist-logreg") for future in futures]
        assert is_task == [True, True, False]
