from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dist_logreg import LogisticRegression
from dist_logreg.distributed.chunked_array import load_chunked_arrays
from dist_logreg.distributed.layout import DataProfile
from dist_logreg.distributed.network import Network
from dist_logreg.distributed.partitioning import build_data_profile
from dist_logreg.distributed.threads import ThreadBackend
from dist_logreg.fitting.cost_model import AutoPartitioner
from dist_logreg.linalg.dense import DENSE
from dist_logreg.linalg.sparse import CSR
from tests.support import make_problem

LAN = Network(worker_count=4, threads_per_worker=4, latency=2e-3, hop_latency=1e-3, bandwidth=1e9)


@pytest.mark.parametrize(
    ("profile", "worker_count", "shape", "cause"),
    [
        (DataProfile(10**6, 100, 10**8, DENSE), 4, (4, 1), "allow a Hessian"),
        (DataProfile(2000, 50_000, 10**8, DENSE), 4, (1, 4), "start from XXᵀ"),
        (DataProfile(10**5, 10**7, 10**7, CSR), 4, (1, 4), "sends a worker"),
        (DataProfile(10**7, 10**5, 10**9, CSR), 4, (4, 1), "sends a worker"),
        (DataProfile(10**8, 10**8, 10**10, CSR), 64, (8, 8), "a grid"),
        (DataProfile(3, 2, 6, DENSE), 8, (3, 1), "row"),
        (DataProfile(300, 20, 6000, DENSE), 1, (1, 1), "no other"),
    ],
)
def test_choice_and_reason_depend_on_shape_and_worker_count(profile, worker_count, shape, cause):
    chosen_shape, reason = AutoPartitioner()(profile, replace(LAN, worker_count=worker_count))
    assert chosen_shape == shape
    assert cause in reason
    assert "\n" not in reason


@pytest.mark.parametrize("shape", [(2000, 2000), (4000, 4000), (3000, 5000), (8000, 3000)])
def test_estimate_omits_a_hessian_that_is_never_built(shape):
    local_network = Network(
        worker_count=2, threads_per_worker=1, latency=1.6e-3, hop_latency=1.3e-3, bandwidth=7e8
    )
    profile = DataProfile(*shape, shape[0] * shape[1], DENSE)
    assert AutoPartitioner()(profile, local_network)[0] == (2, 1)


def test_each_parameter_can_change_the_choice():
    profile = DataProfile(10_000, 100_000, 10**6, CSR)

    def chooses_rows(profile=profile, **network):
        return AutoPartitioner()(profile, replace(LAN, **network))[0] == (4, 1)

    assert not chooses_rows()
    distant = {"latency": 0.1, "hop_latency": 0.1}
    assert chooses_rows(**distant)
    assert not chooses_rows(**distant, bandwidth=1e7)
    assert not chooses_rows(replace(profile, output_count=50), **distant)
    assert not chooses_rows(**distant, coordinator_memory=1e7)
    large_profile = DataProfile(10**6, 3 * 10**6, 10**10, CSR)
    assert not chooses_rows(large_profile, threads_per_worker=64)
    assert chooses_rows(
        replace(large_profile, chunks=(8, 1), resident_fractions=(1, 0.25)), threads_per_worker=64
    )


@given(st.integers(1, 10**9), st.integers(1, 10**9), st.integers(1, 100), st.booleans())
def test_grid_never_exceeds_the_data_or_the_worker_count(
    row_count, column_count, worker_count, is_sparse
):
    profile = DataProfile(
        row_count,
        column_count,
        min(row_count, column_count) if is_sparse else row_count * column_count,
        CSR if is_sparse else DENSE,
    )
    (grid_rows, grid_columns), _ = AutoPartitioner()(
        profile, replace(LAN, worker_count=worker_count)
    )
    assert 1 <= grid_rows <= row_count
    assert 1 <= grid_columns <= min(column_count, worker_count // grid_rows)


def test_classes_are_counted_in_sorted_chunks():
    inputs = {"X": np.ones((900, 2)), "y": da.from_array(np.repeat(list("abc"), 300), 300)}
    assert build_data_profile(load_chunked_arrays(ThreadBackend(1), inputs)).output_count == 3


def test_fit_reports_the_partition_reason(client, capsys):
    model = LogisticRegression(verbose=1).fit(*make_problem(100, 20_000))
    assert model.partition_ == (1, 2)
    assert model.partition_reason_.startswith("auto chose column")
    assert model.partition_reason_ in capsys.readouterr().err
    assert LogisticRegression(partition="row").fit(*make_problem()).partition_reason_ is None
