"""Even out the load of partitions, while moving as few indices between them as possible."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable
from operator import attrgetter

import numpy as np

LoadFunction = Callable[[int], float]  # the load of all indices below its argument


def sum_load(ranges: Iterable[range], get_load: LoadFunction) -> float:
    return sum(get_load(indices.stop) - get_load(indices.start) for indices in ranges)


def redistribute_ranges(
    old_ranges: list[list[range]], kept: list[int], partition_count: int, get_load: LoadFunction
) -> list[list[range]] | None:
    """Return `partition_count` balanced partitions, or None if one would be empty.

    Partition i starts as `old_ranges[kept[i]]`. It gives up none if the count has shrunk.
    """
    target_load = sum(sum_load(ranges, get_load) for ranges in old_ranges) / partition_count
    partitions = [list(old_ranges[index]) for index in kept]
    free_ranges = deque(
        indices
        for index, ranges in enumerate(old_ranges)
        if index not in kept
        for indices in ranges
    )
    if partition_count >= len(old_ranges):
        for index, ranges in enumerate(map(deque, partitions)):
            partitions[index] = _take_load(ranges, target_load, get_load)
            free_ranges += ranges
    partitions += [[] for _ in range(partition_count - len(kept))]
    deficits = [max(target_load - sum_load(ranges, get_load), 0) for ranges in partitions]
    *others, last = np.flatnonzero(deficits).tolist() or [0]
    for index in others:
        fraction = deficits[index] / sum(deficits[index:])
        partitions[index] += _take_load(
            free_ranges, fraction * sum_load(free_ranges, get_load), get_load
        )
    partitions[last] += free_ranges
    if not all(partitions):
        return None
    return [sorted(ranges, key=attrgetter("start")) for ranges in partitions]


def _take_load(ranges: deque[range], load: float, get_load: LoadFunction) -> list[range]:
    """Remove and return the shortest prefix of `ranges` that has at least `load`."""
    taken = []
    while ranges and load > 0:
        indices = ranges.popleft()
        count = bisect_left(indices, get_load(indices.start) + load, lo=1, key=get_load)
        taken.append(indices[:count])
        load -= get_load(taken[-1].stop) - get_load(indices.start)
        if count < len(indices):
            ranges.appendleft(indices[count:])
            break
    return taken
