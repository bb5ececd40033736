"""Faults on real processes. scripts/faults.py runs many more, at random moments."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import Mock

import dask
import dask.array as da
import distributed
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning

from dist_logreg import LogisticRegression, LogisticRegressionCV, local_cluster, train
from dist_logreg.distributed import retry
from dist_logreg.distributed.backend import Backend, WorkerLostError
from dist_logreg.distributed.dask import backend, monitor, rounds
from dist_logreg.fitting import data
from dist_logreg.fitting.recovery import manager
from dist_logreg.linalg.conversion import describe_and_hash_chunk
from dist_logreg.optimize.objective import Objective
from scripts.fault_checks.injection import CollectiveFault, install_injector
from tests.distributed.test_collectives import slice_all_vectors
from tests.support import ROOT, assert_same_fit, fit_reference, make_problem, wait_until
from tests.table_support import assert_same_model, make_customers


@pytest.fixture(scope="module")
def disposable_cluster():
    with local_cluster(2) as client:
        yield client


@pytest.fixture
def cluster(disposable_cluster, monkeypatch):
    monkeypatch.setattr(manager._RateLimiter, "is_due", True)
    assert wait_until(lambda: len(disposable_cluster.run(os.getpid, on_error="ignore")) == 2)
    return disposable_cluster


@contextmanager
def inject_fault(call_number, fault, owner=rounds.DaskRoundRunner, name="__call__"):
    """Run `fault` just before call number `call_number` of the method `name` of `owner`."""
    calls, method = [], getattr(owner, name)

    def call_with_fault(*arguments):
        calls.append(1)
        if len(calls) == call_number:
            fault()
        return method(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, call_with_fault)
        yield
    assert len(calls) > call_number


def make_worker_killer(client, count=1, signal_number=signal.SIGKILL):
    pids = list(client.run(os.getpid).values())[:count]
    return lambda: [os.kill(pid, signal_number) for pid in pids]


@pytest.mark.parametrize(("partition", "l1_ratio", "count"), [("column", 0, 1), ((2, 2), 1, 2)])
def test_a_fit_resumes_from_its_last_snapshot(cluster, caplog, partition, l1_ratio, count):
    X, y = make_problem()
    model = LogisticRegression(partition=partition, l1_ratio=l1_ratio, solver="lbfgs", tol=1e-9)
    coef, objectives = model.fit(X, y).coef_, model.history_.objective
    with inject_fault(30, make_worker_killer(cluster, count)):
        model.fit(X, y)
    assert_allclose(model.coef_, coef, atol=1e-6)
    assert_allclose(model.history_.objective[:3], objectives[:3])
    assert model.history_.objective.diff().max() < 1e-9
    assert caplog.text.count("reloading the data") == 1


@pytest.mark.parametrize(("partition", "is_first"), [("row", True), ("column", False)])
def test_a_fit_resumes_after_a_kill_inside_a_collective(
    cluster, monkeypatch, tmp_path, partition, is_first
):
    slice_all_vectors(monkeypatch)
    monkeypatch.setattr(Objective, "scatter_theta", None)  # θ must stay on the workers
    X, y = make_problem()
    fault = CollectiveFault("kill", 12, is_first, False, tmp_path / "marker")
    cluster.run(install_injector, fault, workers=[min(cluster.nthreads())])
    restore_theta = Mock(wraps=manager.restore_theta)
    monkeypatch.setattr(manager, "restore_theta", restore_theta)
    model = LogisticRegression(partition=partition, solver="lbfgs", tol=1e-9).fit(X, y)
    assert fault.marker_path.exists()
    assert restore_theta.call_count == 1
    assert_same_fit(model, fit_reference(X, y))


def test_a_search_resumes_after_a_worker_is_retired(cluster):
    X, y = make_problem()
    folds = list(np.random.default_rng(0).permutation(400).reshape(2, 2, 100))
    model = LogisticRegressionCV(Cs=3, partition="row", cv=folds, tol=1e-8)
    scores, worker = model.fit(X, y).scores_, min(cluster.nthreads())

    def retire_worker():
        pid = cluster.run(os.getpid)[worker]
        cluster.retire_workers([worker], close_workers=False, remove=False)
        os.kill(pid, signal.SIGKILL)

    with inject_fault(16, retire_worker):
        model.set_params(cv=iter(folds)).fit(X, y)
    assert_allclose(model.scores_, scores, atol=1e-7)


@pytest.mark.usefixtures("small_batches")
def test_files_are_read_again_unless_they_changed(cluster, working_directory):
    make_customers().to_csv("table.csv", index=False)
    expected_model = train("table.csv", "left", tol=1e-9)
    with inject_fault(9, make_worker_killer(cluster), backend.DaskBackend, "submit_task"):
        assert_same_model(train("table.csv", "left", tol=1e-9), expected_model)
    expected = expected_model.evaluate("table.csv").get_metrics()
    with inject_fault(2, make_worker_killer(cluster), backend.DaskBackend, "gather_results"):
        assert expected_model.evaluate("table.csv").get_metrics() == pytest.approx(expected)

    def change_data():
        make_customers(seed=1).to_csv("table.csv", index=False)
        raise WorkerLostError("a fault")

    with pytest.raises(ValueError, match=r"table\.csv changed"), inject_fault(3, change_data):
        train("table.csv", "left")


@pytest.mark.parametrize("job", ["train", "evaluate", "predict", "write_predictions"])
def test_a_file_that_is_replaced_while_it_is_read_is_an_error(working_directory, monkeypatch, job):
    def touch_and_stream(*arguments):
        os.utime("table.csv", (1, 1))
        return stream(*arguments)

    make_customers().to_csv("table.csv", index=False)
    model, stream = train("table.csv", "left"), Backend.stream_results
    monkeypatch.setattr(Backend, "stream_results", touch_and_stream)
    run = partial(train, label="left") if job == "train" else getattr(model, job)
    with pytest.raises(ValueError, match=r"table\.csv changed"):
        run("table.csv", *["out.csv"] * (job == "write_predictions"))
    assert os.listdir() == ["table.csv"]


def test_a_lazy_source_that_changed_is_an_error(cluster, tmp_path):
    X, y = make_problem()
    np.save(path := tmp_path / "X.npy", X)

    def change_data():
        np.save(path, 2 * X)
        make_worker_killer(cluster, count=2)()

    lazy = da.from_delayed(dask.delayed(np.load)(path), X.shape, float)
    with pytest.raises(ValueError, match="the data changed"), inject_fault(3, change_data):
        LogisticRegression().fit(lazy, y)


@pytest.mark.parametrize("is_changed", [False, True])
def test_persisted_source_is_checked_before_the_first_snapshot(
    cluster, tmp_path, monkeypatch, is_changed
):
    monkeypatch.setattr(manager._RateLimiter, "is_due", False)
    X, y = make_problem()
    np.save(path := tmp_path / "X.npy", X)
    persisted = da.from_delayed(dask.delayed(np.load)(path), X.shape, float).persist()
    distributed.wait(persisted)
    np.save(path, X[::-1] if is_changed else X)
    model = LogisticRegression(tol=1e-10)
    expectation = pytest.raises(ValueError, match="data changed") if is_changed else nullcontext()
    with expectation, inject_fault(1, make_worker_killer(cluster, count=2)):
        assert_same_fit(model.fit(persisted, y), fit_reference(X, y))


@pytest.mark.parametrize(("max_iter", "expected_count"), [(10, 0), (14, 1)])
def test_only_a_long_fit_fingerprints_persisted_data(client, monkeypatch, max_iter, expected_count):
    monkeypatch.setattr(manager._RateLimiter, "is_due", True)
    monkeypatch.setattr(manager, "_FINGERPRINT_ITERATIONS", 11)
    monkeypatch.setattr(data, "fingerprint_arrays", fingerprint := Mock(return_value="digest"))
    X, y = make_problem()
    distributed.wait(persisted := da.from_array(X).persist())
    with pytest.warns(ConvergenceWarning):
        LogisticRegression(solver="gd", max_iter=max_iter).fit(persisted, y)
    assert fingerprint.call_count == expected_count


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame, scipy.sparse.csr_array])
@pytest.mark.parametrize("shape", [(5000, 3), (20, 5000)])
def test_sample_hash_detects_reordered_rows(convert, shape):
    X = np.random.default_rng(0).integers(2, size=shape).astype(float)
    original, copy, reordered = (
        describe_and_hash_chunk(convert(array), 1)[1]
        for array in (X, np.asfortranarray(X), np.roll(X, 1, axis=0))
    )
    assert original == copy != reordered


def test_scattered_data_that_is_lost_is_named(cluster):
    X, y = make_problem()
    halves = [
        cluster.scatter([half], [w])[0]
        for half, w in zip(np.split(X, 2), cluster.nthreads(), strict=True)
    ]
    lazy = da.concatenate([da.from_delayed(half, (200, 12), float) for half in halves])
    with (
        pytest.raises(ConnectionError, match="such as a scattered chunk"),
        inject_fault(3, make_worker_killer(cluster)),
    ):
        LogisticRegression(partition="row").fit(lazy, y)


def test_the_wait_for_a_frozen_worker_names_it(cluster, monkeypatch, caplog):
    monkeypatch.setattr(monitor, "HEARTBEAT_WARNING_SECONDS", 0.5)
    resume_worker, worker = (
        make_worker_killer(cluster, signal_number=signal.SIGCONT),
        next(iter(cluster.run(os.getpid))),
    )
    monkeypatch.setattr(monitor, "log_warning", lambda text: worker in text and resume_worker())
    with inject_fault(3, make_worker_killer(cluster, signal_number=signal.SIGSTOP)):
        assert_same_fit(
            LogisticRegression(tol=1e-9, partition="row").fit(*make_problem()),
            fit_reference(*make_problem()),
        )


@pytest.mark.parametrize("wrap", [np.asarray, da.from_array])
def test_a_worker_that_stays_paused_is_named(client, monkeypatch, wrap):
    def set_pause_fraction(fraction, dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = fraction

    def get_statuses():
        return {worker["status"] for worker in client.scheduler_info()["workers"].values()}

    (X, y), first = make_problem(), [min(client.nthreads())]
    monkeypatch.setattr(monitor, "_PAUSE_TIMEOUT_SECONDS", 0)
    try:
        client.run(set_pause_fraction, 1e-9, workers=first)
        assert wait_until(lambda: "paused" in get_statuses())
        with pytest.raises(MemoryError, match=f"{first[0]} has been paused"):
            LogisticRegression(partition="row").fit(wrap(X), y)
    finally:
        client.run(set_pause_fraction, 0.8)
        assert wait_until(lambda: get_statuses() == {"running"})


def test_repeated_failure_ends_in_an_error(client, monkeypatch, caplog):
    def raise_worker_lost(*_):
        raise WorkerLostError("a fault")

    monkeypatch.setattr(rounds.DaskRoundRunner, "__call__", raise_worker_lost)
    with pytest.raises(ConnectionError, match=r"aborted after 5 failures.*a fault"):
        LogisticRegression().fit(*make_problem())
    assert caplog.text.count("reloading the data") == retry.MAX_CONSECUTIVE_FAILURES - 1


def test_a_fit_prevents_scale_down_and_uses_new_workers(monkeypatch, caplog):
    monkeypatch.setattr(backend, "_GROWTH_POLL_SECONDS", 0)
    monkeypatch.setattr(backend, "_SHORT_FIT_SECONDS", 0)
    loopback = dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
    X, y = make_problem()
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", protocol="tcp://", **loopback
    ) as pool:
        model = LogisticRegression(
            scheduler=pool.scheduler_address, partition="row", solver="gd", C=0.003, tol=0.01
        )

        def add_worker():
            assert wait_until(lambda: not pool.scheduler.workers_to_close(memory_ratio=0))
            pool.scale(2)
            pool.wait_for_workers(2)

        with inject_fault(30, add_worker):
            model.fit(X, y)
    assert model.partition_ == (2, 1)
    assert model.converged_
    assert "more workers have joined" in caplog.text


def test_a_worker_that_is_being_retired_gets_no_block(client):
    def set_status(worker, status, dask_scheduler):
        dask_scheduler.workers[worker].status = distributed.Status[status]

    first = min(client.nthreads())
    client.run_on_scheduler(set_status, first, "closing_gracefully")
    try:
        assert LogisticRegression(partition="row").fit(*make_problem()).partition_ == (1, 1)
    finally:
        client.run_on_scheduler(set_status, first, "running")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_error_for_a_lost_scheduler_explains_how_to_resume(
    working_directory, monkeypatch, number
):
    monkeypatch.setattr(monitor, "_SCHEDULER_TIMEOUT_SECONDS", 1)
    X, y = make_problem()
    model = LogisticRegression(checkpoint="progress", solver="lbfgs", tol=1e-9)
    with local_cluster(1) as client:
        pid = client.run_on_scheduler(os.getpid)
        with (
            pytest.raises(
                ConnectionError, match=r"scheduler at .* is unreachable\. To resume from"
            ),
            inject_fault(9, lambda: os.killpg(pid, number)),
        ):
            model.fit(X, y)
        os.killpg(pid, signal.SIGKILL)
    assert_same_fit(model.fit(X, y), fit_reference(X, y))


def test_the_fault_script_recovers_from_random_faults():
    command = [sys.executable, ROOT / "scripts/faults.py", "workers", "--trials=2"]
    assert "2 of 2 within" in subprocess.check_output(command, text=True)
