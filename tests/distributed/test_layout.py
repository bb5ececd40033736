"""How the rows and columns of X are partitioned over the grid."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from dist_logreg.distributed.partitioning import group_chunks, partition_by_load
from dist_logreg.distributed.scatter import scatter_inputs
from dist_logreg.distributed.threads import ThreadBackend


@pytest.mark.parametrize("partition", [(4, 1), (1, 4)])
def test_sparse_blocks_are_balanced_by_non_zeros(partition):
    rng = np.random.default_rng(0)
    row_indices, column_indices = (5000 * rng.random((2, 200_000)) ** 3).astype(int)
    X = scipy.sparse.csr_array(
        (np.ones(len(row_indices)), (row_indices, column_indices)), (5000, 5000)
    )
    coordinator = scatter_inputs(ThreadBackend(1), {"X": X, "y": np.zeros(5000)}, partition)
    shard_nnz = coordinator.gather(coordinator.apply(getattr, coordinator.get_inputs()[0], "nnz"))
    np.testing.assert_allclose(shard_nnz, [X.nnz / 4] * 4, rtol=0.05)


@given(
    st.lists(st.tuples(st.integers(0, 50), st.sampled_from("abc")), min_size=1), st.integers(2, 4)
)
def test_grouped_chunks_cover_each_index_once(chunks, partition_count):
    sizes, owners = zip(*chunks, strict=True)
    stops = np.cumsum(sizes)
    chunk_ranges = [range(stop - size, stop) for stop, size in zip(stops, sizes, strict=True)]
    if groups := group_chunks(chunk_ranges, sizes, owners, partition_count):
        loads = [sum(map(len, group)) for group in groups]
        assert 0 < min(loads) <= max(loads) <= 1.35 * np.mean(loads)
        assert sorted(i for group in groups for chunk_range in group for i in chunk_range) == [
            *range(stops[-1])
        ]


def test_balanced_chunks_stay_on_their_workers():
    chunk_ranges = [range(start, start + 10) for start in range(0, 40, 10)]
    assert group_chunks(chunk_ranges, [10] * 4, "abab", 2) == [
        chunk_ranges[0::2],
        chunk_ranges[1::2],
    ]


@given(st.integers(4, 30), st.integers(1, 4), st.lists(st.integers(0, 3)))
def test_no_partition_is_empty_under_a_skewed_load(length, partition_count, indices):
    partitions = partition_by_load(
        length, partition_count, np.sort(np.array(indices, int)), np.arange(len(indices)) + 1.0
    )
    assert [len(index_range) > 0 for (index_range,) in partitions] == [True] * partition_count
    assert [i for (index_range,) in partitions for i in index_range] == [*range(length)]
