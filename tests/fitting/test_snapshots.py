"""Snapshots of a long θ, which stay on the workers."""

from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dist_logreg import LogisticRegression
from dist_logreg.distributed import layout
from dist_logreg.distributed.backend import WorkerLostError
from dist_logreg.distributed.dask import replication
from dist_logreg.distributed.dask.backend import DaskBackend
from dist_logreg.fitting import fit
from dist_logreg.fitting.recovery import manager
from dist_logreg.optimize.objective import Objective
from tests.distributed.test_collectives import slice_all_vectors
from tests.fitting.test_faults import inject_fault
from tests.support import make_problem, wait_until

OPTIONS = {"solver": "gd", "learning_rate": 0.05, "C": 0.003, "max_iter": 8}
pytestmark = pytest.mark.filterwarnings("ignore:gd reached")


@pytest.fixture(autouse=True)
def frequent_snapshots(monkeypatch):
    """Every θ is long, and a snapshot follows each iteration from the fifth."""
    slice_all_vectors(monkeypatch)
    monkeypatch.setattr(manager._RateLimiter, "is_due", True)


def raise_worker_lost():
    raise WorkerLostError("a fault")


def fail_after_two_snapshots(fault=raise_worker_lost):
    return inject_fault(7, fault, manager.RecoveryManager, "on_iteration")


@contextmanager
def expect_uninterrupted_result(partition, expected_iterations):
    """Yield a function that fits. Gradient descent has no memory, so it must resume exactly."""
    X, y = make_problem(class_count=3)
    iterations, on_iteration = [], manager.RecoveryManager.on_iteration

    def record_iteration(self, record, get_theta):
        iterations.append(record.iteration)
        return on_iteration(self, record, get_theta)

    expected = LogisticRegression(**OPTIONS | {"partition": (1, 1)}).fit(X, y)
    model = LogisticRegression(**OPTIONS, partition=partition)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manager.RecoveryManager, "on_iteration", record_iteration)
        yield lambda **options: model.set_params(**options).fit(X, y)
    assert iterations == expected_iterations
    assert_allclose(model.coef_, expected.coef_, atol=1e-12)
    assert_allclose(model.intercept_, expected.intercept_, atol=1e-12)


@pytest.mark.parametrize(("before", "after"), [((3, 1), (1, 2)), ((1, 3), (2, 2))])
def test_a_snapshot_is_restored_in_another_layout(client, monkeypatch, before, after):
    shapes, scatter_arrays = iter([before, after]), fit.scatter_arrays
    gathers, gather_theta = [], Objective.gather_theta

    def scatter_next_shape(backend, arrays, partition, *arguments):
        return scatter_arrays(backend, arrays, next(shapes), *arguments)

    with expect_uninterrupted_result(before, [*range(1, 9)]) as run_fit, fail_after_two_snapshots():
        monkeypatch.setattr(fit, "scatter_arrays", scatter_next_shape)
        monkeypatch.setattr(Objective, "scatter_theta", None)
        monkeypatch.setattr(
            Objective, "gather_theta", lambda *inputs: gathers.append(1) or gather_theta(*inputs)
        )
        assert run_fit().partition_ == after
    assert len(gathers) == 1
    assert wait_until(lambda: not client.who_has())


def test_a_snapshot_is_restored_when_theta_moves_to_the_coordinator(client, monkeypatch):
    def shorten_theta():
        monkeypatch.setattr(layout, "MIN_LONG_SIZE", 1000)
        raise_worker_lost()

    with (
        expect_uninterrupted_result("row", [*range(1, 9)]) as run_fit,
        fail_after_two_snapshots(shorten_theta),
    ):
        run_fit()


def test_an_interrupted_snapshot_leaves_the_previous_one(client):
    with (
        expect_uninterrupted_result("column", [*range(1, 7), *range(6, 9)]) as run_fit,
        inject_fault(2, raise_worker_lost, replication, "choose_replica_workers"),
    ):
        run_fit()


@pytest.mark.parametrize(("lost_count", "first_iteration"), [(1, 7), (2, 1)])
def test_a_fit_restarts_only_if_both_copies_are_lost(
    client, monkeypatch, caplog, lost_count, first_iteration
):
    lost_workers = sorted(client.nthreads())[:lost_count]

    def find_available(self, futures):
        return [future.worker not in lost_workers for future in futures]

    with (
        expect_uninterrupted_result("row", [*range(1, 7), *range(first_iteration, 9)]) as run_fit,
        fail_after_two_snapshots(),
    ):
        monkeypatch.setattr(DaskBackend, "find_available", find_available)
        run_fit()
    assert ("lost both copies" in caplog.text) == (lost_count == 2)


def test_a_checkpoint_holds_a_long_theta(client, working_directory):
    def interrupt_fit():
        raise KeyboardInterrupt

    with expect_uninterrupted_result("row", [*range(1, 9)]) as run_fit:
        with pytest.raises(KeyboardInterrupt), fail_after_two_snapshots(interrupt_fit):
            run_fit(checkpoint="progress")
        run_fit(partition="column")


@pytest.mark.parametrize("hosts", ["aa", "aaa", "aabb", "aabbcc", "aaab"])
def test_a_replica_is_on_another_host_if_there_is_one(hosts):
    workers = {f"tls://{host}:{port}": host for port, host in enumerate(hosts)}
    replicas = replication.choose_replica_workers(list(workers))
    for worker, replica in replicas.items():
        assert replica != worker
        assert (workers[replica] != workers[worker]) == (len(set(hosts)) > 1)
    assert set(replicas.values()) == set(workers) or hosts == "aaab"


@st.composite
def draw_slices(draw):
    """Deal consecutive ranges of 20 columns to three slices."""
    bounds, slices = sorted([0, 20, *draw(st.lists(st.integers(0, 20), max_size=6))]), [[], [], []]
    for span in draw(st.permutations(list(map(range, bounds, bounds[1:])))):
        slices[draw(st.integers(0, 2))].append(span)
    return slices


@given(draw_slices(), draw_slices())
def test_overlaps_map_any_slices_to_any_others(source_ranges, target_ranges):
    sources, targets = (
        [np.array([column for span in ranges for column in span]) for ranges in slices]
        for slices in (source_ranges, target_ranges)
    )
    overlaps = replication.find_overlaps(source_ranges, target_ranges)
    for expected, by_source in zip(targets, overlaps, strict=True):
        actual = np.full(len(expected), -1)
        for index, pairs in by_source.items():
            for source, target in pairs:
                actual[target] = sources[index][source]
        assert_array_equal(actual, expected)
