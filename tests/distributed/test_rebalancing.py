"""The partitions after workers have left or joined."""

from itertools import chain

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dist_logreg.distributed.layout import build_even_ranges
from dist_logreg.distributed.load_balancing import redistribute_ranges


@given(st.lists(st.booleans(), min_size=1, max_size=9), st.integers(0, 9), st.booleans())
def test_partitions_are_balanced_and_survivors_keep_their_indices(is_kept, new_count, is_skewed):
    kept, length = [0, *(np.flatnonzero(is_kept) + 1).tolist()], 10_000
    old_count, partition_count = len(is_kept) + 1, len(kept) + new_count
    get_load = (lambda index: float(index) ** 2) if is_skewed else float
    old_ranges = redistribute_ranges(build_even_ranges(length, 1), [0], old_count, get_load)
    partitions = redistribute_ranges(old_ranges, kept, partition_count, get_load)
    assert sorted(chain.from_iterable(chain.from_iterable(partitions))) == list(range(length))
    loads = [sum(get_load(r.stop) - get_load(r.start) for r in ranges) for ranges in partitions]
    assert max(loads) < 1.02 * np.mean(loads)
    for old_index, ranges in zip(kept, partitions, strict=False):
        old_indices, indices = set(chain(*old_ranges[old_index])), set(chain(*ranges))
        if partition_count != old_count:
            assert indices <= old_indices if partition_count > old_count else old_indices <= indices


def test_an_empty_partition_is_refused():
    assert redistribute_ranges([[range(1)], [range(1, 2)]], [0, 1], 3, float) is None
