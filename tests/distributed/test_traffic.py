"""The number of rounds and bytes that each solver and layout needs."""

from functools import partial

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from dist_logreg import LogisticRegression
from dist_logreg.distributed import threads
from dist_logreg.distributed.execution import run_local_round
from dist_logreg.distributed.shard import Shard, ShardRequest, StaleShardError
from dist_logreg.fitting.recovery import manager
from tests.support import make_problem


@pytest.fixture(autouse=True)
def disabled_snapshots(monkeypatch):
    """Snapshots are time-based, and their round would carry an iteration's queued calls."""
    monkeypatch.setattr(manager._RateLimiter, "is_due", False)


def measure_iteration(row_count, column_count, **parameters):
    """Return the rounds and bytes of an iteration with no preconditioner update or backtracking."""
    model = LogisticRegression(C=0.01, tol=0, max_iter=10, **parameters)
    with pytest.warns(ConvergenceWarning):
        model.fit(*make_problem(row_count, column_count))
    traffic = model.history_[["rounds", "bytes"]].diff()
    assert traffic["bytes"].max() < 4 * traffic["bytes"].min()
    return traffic.min()


@pytest.mark.parametrize("solver", ["gd", "lbfgs"])
def test_column_bytes_do_not_grow_with_the_columns(client, solver):
    narrow, wide = (
        measure_iteration(900, d, partition="column", solver=solver) for d in (40, 4000)
    )
    assert wide["bytes"] == pytest.approx(narrow["bytes"], rel=0.01)
    assert narrow["bytes"] == pytest.approx(2 * 2 * 900 * 8, rel=0.03)  # z and h − y, 2 workers


@pytest.mark.parametrize("solver", ["gd", "lbfgs"])
def test_row_bytes_do_not_grow_with_the_rows(client, solver):
    short, tall = (measure_iteration(n, 200, partition="row", solver=solver) for n in (300, 30_000))
    assert tall["bytes"] == short["bytes"]
    assert short["bytes"] == pytest.approx(2 * 2 * 201 * 8, rel=0.03)  # θ and Σ(h − y)x


@pytest.mark.parametrize("solver", ["auto", "newton-cg"])
def test_no_round_of_a_column_fit_carries_theta(client, solver):
    model = LogisticRegression(partition="column", solver=solver).fit(
        *make_problem(100, 20_000, 2, 0.1)
    )
    traffic = model.history_[["rounds", "bytes"]].iloc[-1]
    assert traffic["bytes"] / traffic["rounds"] < 2 * 2 * 100 * 8


@pytest.mark.parametrize(
    ("solver", "partition", "round_count"),
    [
        ("gd", "row", 1),
        ("gd", "column", 1),
        ("gd", (2, 2), 1),
        ("lbfgs", "row", 1),
        ("lbfgs", "column", 2),
        ("lbfgs", (2, 2), 1),
    ],
)
def test_round_count_per_iteration(client, solver, partition, round_count):
    assert measure_iteration(300, 40, partition=partition, solver=solver)["rounds"] == round_count


def test_newton_step_with_a_cheap_hessian_takes_one_round():
    model = LogisticRegression(solver="newton-cholesky", partition=(2, 1)).fit(*make_problem())
    assert set(model.history_["rounds"].diff().dropna()) == {1}


def test_tall_fit_takes_few_rounds(client):
    model = LogisticRegression(partition="row").fit(*make_problem(200_000, 40))
    assert model.history_["rounds"].iloc[-1] <= 12
    assert np.all(np.diff(model.history_[["rounds", "bytes", "seconds"]], axis=0) > 0)


def test_shard_rejects_a_repeated_sequence_number():
    shard, request = Shard((0, 0), None, None), ShardRequest(0, {}, [])
    list(shard.run_request(request))
    with pytest.raises(StaleShardError):
        list(shard.run_request(request))


def test_row_messages_shrink_with_the_working_set(client):
    X, y = make_problem(200, 20_000, density=0.05)
    model = LogisticRegression(C=0.3, l1_ratio=1, partition="row", solver="lbfgs").fit(X, y)
    iteration_bytes, full_theta_bytes = model.history_["bytes"].diff(), 2 * 2 * 20_000 * 8
    assert iteration_bytes.median() < full_theta_bytes / 50
    # An optimality check over all columns returns the gradient, and does not send θ.
    assert 0 < (iteration_bytes >= full_theta_bytes / 2).mean() < 0.1
    assert iteration_bytes.max() < full_theta_bytes


def test_no_round_of_an_l1_column_fit_carries_theta(client):
    X, y = make_problem(200, 20_000, density=0.05)
    traffic = LogisticRegression(l1_ratio=0.1, partition="column").fit(X, y).history_.iloc[-1]
    assert traffic["bytes"] / traffic["rounds"] < 20_000 * 8 / 10


def test_saga_step_by_column_sends_only_its_batch(client):
    traffic = measure_iteration(4000, 100, partition="column", solver="saga")
    assert traffic["rounds"] >= 10
    # Every row's z and h − y, on two workers: once in its batch, and once for the history.
    assert traffic["bytes"] == pytest.approx(2 * 2 * 2 * 4000 * 8, rel=0.03)


@pytest.mark.parametrize("options", [{}, {"solver": "lbfgs"}, {"l1_ratio": 1.0}, {"C": np.inf}])
def test_local_shard_matches_the_instruction_transport(monkeypatch, options):
    X, y = make_problem(300, 12)
    direct = LogisticRegression(partition=(1, 1), **options).fit(X, y)
    monkeypatch.setattr(threads, "LocalShard", lambda shard: partial(run_local_round, [shard]))
    expected = LogisticRegression(partition=(1, 1), **options).fit(X, y)
    np.testing.assert_array_equal(direct.coef_, expected.coef_)
    assert direct.history_.drop(columns="seconds").equals(expected.history_.drop(columns="seconds"))
    assert direct.setup_rounds_ == expected.setup_rounds_
    assert direct.setup_bytes_ == expected.setup_bytes_
