"""Vectors that are sliced over the shards, and the collectives that join and sum them."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import distributed
import numpy as np
import pytest
import scipy.sparse
from distributed.worker_state_machine import RemoveReplicasEvent
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import OneHotEncoder

from dist_logreg import LogisticRegression, LogisticRegressionCV
from dist_logreg.distributed import collectives, coordinator, layout, packing
from dist_logreg.distributed.backend import WorkerLostError
from dist_logreg.distributed.backend_selection import open_backend
from dist_logreg.distributed.dask import mailbox, rounds
from dist_logreg.distributed.scatter import scatter_inputs
from dist_logreg.distributed.shard import PartitionAxis, Shard
from dist_logreg.io.labels import Targets
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.optimize import objective
from dist_logreg.optimize.one_hot import OneHotSets
from dist_logreg.optimize.solvers import merged_columns
from tests.support import assert_same_fit, compute_objective, make_problem, wait_until

GRIDS = (3, 1), (1, 3), (2, 3)


def slice_all_vectors(patch):
    """Treat every vector as long, and slice every block of θ with more than 6 entries."""
    patch.setattr(layout, "MIN_LONG_SIZE", 0)
    patch.setattr(layout, "MAX_FACTOR_SIZE", 36)
    patch.setattr(collectives, "MIN_FRAGMENTED_SIZE", 20)
    patch.setattr(objective, "_MAX_GATHERED_SIZE", 16)


@pytest.fixture
def sliced_vectors(monkeypatch):
    slice_all_vectors(monkeypatch)


@pytest.fixture
def round_traffic(monkeypatch):
    """The `Traffic` of each round that has run."""
    records, count_traffic = [], coordinator.count_traffic

    def record_traffic(*arguments):
        records.append(count_traffic(*arguments))
        return records[-1]

    monkeypatch.setattr(coordinator, "count_traffic", record_traffic)
    return records


@given(
    shape=st.tuples(st.integers(1, 12), st.integers(1, 30)),
    grid=st.tuples(st.integers(1, 8), st.integers(1, 6)),
    output_count=st.integers(1, 3),
)
def test_products_equal_numpy_on_any_grid(shape, grid, output_count):
    rng = np.random.default_rng(0)
    X, theta = rng.standard_normal(shape), rng.standard_normal((shape[1] + 1, output_count))
    with pytest.MonkeyPatch.context() as patch, open_backend(None, 1, use_client=False) as backend:
        slice_all_vectors(patch)
        grid = scatter_inputs(backend, {"X": X, "y": np.zeros(len(X))}, grid)
        blocks, _ = grid.get_inputs()
        slices = grid.scatter(
            PartitionAxis.FEATURES, grid.layout.split_theta(theta[:-1], theta[-1])
        )
        logits = grid.apply(BlockMatrix.matvec, blocks, slices, into=PartitionAxis.SAMPLES)
        product = grid.apply(BlockMatrix.rmatvec, blocks, logits, into=PartitionAxis.FEATURES)
        actual = grid.layout.join_with_intercept(grid.gather(product))
    with_ones = np.column_stack([X, np.ones(len(X))])
    np.testing.assert_allclose(actual, with_ones.T @ with_ones @ theta, atol=1e-10)


@pytest.mark.parametrize("partition", GRIDS)
@pytest.mark.parametrize(
    ("shape", "parameters"),
    [
        ((300, 40, 2, 0.5), {}),
        ((300, 40, 3), {"l1_ratio": 0.5}),
        ((200, 600, 2, 0.1), {"l1_ratio": 1, "C": 0.3}),  # a working set
        ((30, 40_000, 2, 0.001), {}),  # empty columns
        ((40, 400), {}),  # the start from XXᵀ
        ((300, 20), {"C": np.inf, "standard_errors": True}),
        ((300, 20), {"resample": "under", "resample_ratio": 1.0}),
        ((300, 30), {"solver": "newton-cg"}),
        ((300, 30), {"solver": "liblinear", "l1_ratio": 1}),
        ((100, 3000, 2, 0.05), {"solver": "liblinear"}),
        ((300, 20), {"solver": "saga", "C": 0.01}),
        ((300, 20), {"solver": "gd", "C": 0.001, "fit_intercept": False}),
    ],
    ids=str,
)
def test_sliced_fit_equals_the_fit_on_one_block(monkeypatch, shape, parameters, partition):
    X, y = make_problem(*shape)
    X = scipy.sparse.csr_array(X) if len(shape) == 4 else X
    build_model = partial(LogisticRegression, **{"C": 0.05, "tol": 1e-7} | parameters)
    expected = build_model().fit(X, y)
    slice_all_vectors(monkeypatch)
    assert_same_fit(build_model(partition=partition).fit(X, y), expected)


@pytest.mark.usefixtures("sliced_vectors")
@pytest.mark.parametrize("partition", GRIDS)
def test_one_hot_sets_that_span_slices_are_found_on_the_shards(partition):
    codes = np.random.default_rng(0).integers(200, size=(3000, 2))
    X = OneHotEncoder().fit_transform(codes)
    with open_backend(None, 1, use_client=False) as backend:
        grid = scatter_inputs(backend, {"X": X, "y": codes[:, 0]}, partition)
        blocks, sample_arrays = grid.get_inputs()
        targets = grid.apply(lambda arrays: Targets(arrays.y, arrays.y), sample_arrays)
        assert OneHotSets.detect_in_matrix(blocks, targets).sizes.tolist() == [[200], [200]]
    assert grid.traffic.coordinator_bytes < 8 * X.shape[1]


@pytest.mark.parametrize("partition", GRIDS)
def test_sliced_search_has_the_same_scores(monkeypatch, partition):
    X, y = make_problem(200, 20)
    expected = LogisticRegressionCV(Cs=2, cv=2, tol=1e-6).fit(X, y)
    slice_all_vectors(monkeypatch)
    model = LogisticRegressionCV(Cs=2, cv=2, tol=1e-6, partition=partition).fit(X, y)
    np.testing.assert_allclose(model.scores_, expected.scores_, atol=1e-5)


@pytest.mark.usefixtures("sliced_vectors")
@pytest.mark.parametrize(
    ("partition", "is_direct"), [((2, 1), True), ((1, 2), False), ((2, 3), False)]
)
def test_cluster_gives_the_coefficients_of_threads_bit_for_bit(
    scheduler_address, partition, is_direct
):
    X, y = make_problem(300, 40, class_count=3, density=0.5)
    X, model = scipy.sparse.csr_array(X), LogisticRegression(C=0.01, partition=partition)
    with distributed.Client(scheduler_address, direct_to_workers=is_direct):
        on_cluster = model.fit(X, y).coef_
    assert np.array_equal(on_cluster, model.fit(X, y).coef_)


@pytest.mark.usefixtures("sliced_vectors")
def test_round_with_more_workers_than_connections(client, monkeypatch):
    X, y = make_problem(200, 20)
    expected = LogisticRegression(partition="row").fit(X, y)
    monkeypatch.setattr(rounds, "MAX_WAITING_CALLS", 1)
    assert np.array_equal(LogisticRegression(partition="row").fit(X, y).coef_, expected.coef_)


@pytest.mark.usefixtures("sliced_vectors")
def test_concurrent_fits_do_not_deadlock(scheduler_address):
    X, y = make_problem(200, 20)

    def fit_model(_):
        return LogisticRegression(partition=(2, 2), scheduler=scheduler_address).fit(X, y).coef_

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(fit_model, range(3))
    assert all(np.array_equal(first, other) for other in others)


def count_mailboxes(dask_worker):
    return len(dask_worker.handlers["dist_logreg_round"].__self__.router.mailboxes)


@pytest.mark.usefixtures("sliced_vectors")
@pytest.mark.parametrize("failing_row", [0, -1])
def test_error_on_one_shard_ends_the_collective_and_keeps_its_message(client, failing_row):
    X, y = make_problem()
    offset = np.zeros(len(y))
    offset[failing_row] = np.nan
    with pytest.raises(ValueError, match="offset contains NaN"):
        LogisticRegression(partition="row").fit(X, y, offset=offset)
    assert wait_until(lambda: not any(client.run(count_mailboxes).values()))


def move_shard_during_a_round(block):
    """The second shard leaves its worker, as if Dask had moved it, while the first waits."""
    if block.row_count == 2:
        (worker,) = distributed.Worker._instances
        (key,) = (key for key, value in worker.data.items() if isinstance(value, Shard))
        event = RemoveReplicasEvent(keys=[key], stimulus_id="test")
        while key in worker.data:  # Dask can recompute it on this worker, which is no fault
            worker.loop.add_callback(worker.handle_stimulus, event)
            time.sleep(2 * mailbox._POLL_SECONDS)
    return np.zeros((block.column_count + 1, 1))


@pytest.mark.usefixtures("sliced_vectors")
def test_shard_that_leaves_its_worker_ends_the_collective(client, monkeypatch):
    # From arrays inside the graph, Dask would always recompute the shard on the same worker.
    monkeypatch.setattr("dist_logreg.distributed.dask.backend._MAX_GRAPH_ARRAY_BYTES", 0)
    with pytest.raises(WorkerLostError), open_backend(None, None) as backend:  # noqa: PT012
        grid = scatter_inputs(backend, {"X": np.ones((3, 20)), "y": np.ones(3)}, "row")
        blocks, _ = grid.get_inputs()
        gradient = grid.apply(move_shard_during_a_round, blocks, into=PartitionAxis.FEATURES)
        grid.gather(grid.apply(BlockMatrix.matvec, blocks, gradient, into=PartitionAxis.SAMPLES))


class FailsToUnpickle:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.usefixtures("sliced_vectors")
@pytest.mark.parametrize("is_direct", [False, True])
def test_request_that_one_worker_cannot_decode_ends_the_round(client, is_direct):
    client.direct_to_workers = is_direct
    with pytest.raises(Exception, match="not a number"), open_backend(None, None) as backend:  # noqa: PT012
        grid = scatter_inputs(backend, {"X": np.ones((4, 20)), "y": np.ones(4)}, "row")
        blocks, _ = grid.get_inputs()
        theta = grid.scatter(PartitionAxis.FEATURES, [np.ones((11, 1)), FailsToUnpickle()])
        grid.gather(grid.apply(BlockMatrix.matvec, blocks, theta, into=PartitionAxis.SAMPLES))


def make_long_problem(row_count, column_count=1_000_000):
    """Every column has an entry, so none is dropped as empty."""
    rng, indices = np.random.default_rng(0), np.arange(column_count)
    entries = (
        rng.standard_normal(column_count),
        (rng.integers(row_count, size=column_count), indices),
    )
    return scipy.sparse.csr_array(entries), rng.integers(2, size=row_count)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("partition", "l1_ratio"), [("row", 0), ("row", 1), ("column", 0)])
def test_coordinator_carries_under_one_percent_of_a_long_fit(client, partition, l1_ratio):
    model = LogisticRegression(C=0.7, l1_ratio=l1_ratio, partition=partition, max_iter=4)
    traffic = model.fit(*make_long_problem(50_000)).history_.iloc[-1]
    assert 0 < traffic["coordinator_bytes"] < 0.01 * traffic["bytes"]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("axis", [0, 1])
def test_busiest_worker_bytes_do_not_grow_with_the_workers(round_traffic, axis):
    X, y = make_long_problem(20_000)
    peaks = []
    for worker_count in 4, 16:
        round_traffic.clear()
        partition = (1, worker_count) if axis else (worker_count, 1)
        model = LogisticRegression(partition=partition, max_iter=2).fit(X, y)
        iterations = round_traffic[1 : 1 + model.history_["rounds"].iloc[-1]]
        peaks.append(max(traffic.busiest_worker_bytes for traffic in iterations))
    assert peaks[1] < 2 * peaks[0]


def test_coordinator_receives_a_large_sum_once(round_traffic):
    X, y = make_problem(2000, 400)
    LogisticRegression(partition=(8, 1), solver="newton-cholesky").fit(X, y)
    hessian_bytes = 401 * 402 // 2 * 8
    assert hessian_bytes < max(traffic.coordinator_bytes for traffic in round_traffic)
    assert max(traffic.coordinator_bytes for traffic in round_traffic) < 1.2 * hessian_bytes


@pytest.mark.usefixtures("sliced_vectors")
@pytest.mark.parametrize("partition", GRIDS)
@pytest.mark.parametrize("fault", ["large mean", "cancellation", "huge", "tiny"])
def test_float32_messages_do_not_change_the_optimum(fault, partition):
    X, y = make_problem(300, 30)
    if fault == "large mean":
        X[:, 0] += 1e9
    elif fault == "cancellation":
        X[:, [0, -1]] += 1e5 * X[:, [1]]
    else:
        X[:, 0] *= 1e45 if fault == "huge" else 1e-45
    model = LogisticRegression(partition=partition).fit(X, y)
    reference = LogisticRegression(partition=(1, 1), tol=1e-5).fit(X, y)
    assert model.converged_
    assert compute_objective(model, X, y) <= (1 + 1e-6) * compute_objective(reference, X, y)


@given(
    entries=st.lists(st.sampled_from([0.0, 0.0, 0.1, -3.0, 1e300, np.nan, np.inf]), max_size=30),
    may_round=st.booleans(),
    row_step=st.integers(1, 3),
)
def test_packed_slice_keeps_the_required_rows(entries, may_round, row_step):
    rows = np.column_stack([entries, np.zeros(len(entries))])
    is_required, intercept = np.arange(len(rows)) % row_step == 0, np.array([[0.1, 0.2]])
    with pytest.MonkeyPatch.context() as patch, np.errstate(over="ignore"):
        patch.setattr(packing, "MIN_MASKED_SIZE", 1)
        packed = packing.pack_slice(rows, intercept, may_round, is_required)
    unpacked = np.zeros((len(rows) + 1, 2))
    packed.accumulate_slice(unpacked[:-1], unpacked[-1:])
    np.testing.assert_allclose(unpacked[:-1][is_required], rows[is_required], 1e-7 * may_round)
    assert np.array_equal(unpacked[-1:], intercept)
    assert packed.values.size <= np.count_nonzero(rows[is_required]) + 1


def test_row_fit_sends_only_touched_columns_mostly_in_float32(monkeypatch):
    monkeypatch.setattr(merged_columns, "_MAX_KEPT_FRACTION", 0)  # keeps θ at its full length
    X, y = make_long_problem(20_000, 200_000)  # a column is in one row, and so on one worker
    traffic = LogisticRegression(partition=(4, 1)).fit(X, y).history_["bytes"].diff()
    full_bytes = 2 * 3 * 200_000 * 8
    assert traffic.min() < full_bytes * (1 / 4 / 2 + 1 / 50)  # the last term is the bit masks
    assert traffic.iloc[-1] > full_bytes / 4  # the last point is exact
