"""The thread pool of one process, which avoids oversubscribing its cores.

All parallelism goes through `parallel_map`, while BLAS is limited to one thread. A nested map
divides its caller's thread budget.
"""

import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import pairwise

import numpy as np
import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that it is limited too)
from threadpoolctl import ThreadpoolController

# Waking a thread costs about as much as reading this many numbers.
_MIN_THREAD_WORK = 200_000

_local = threading.local()


@cache
def _get_pool() -> ThreadPoolExecutor:
    # Threads start only on demand. A small pool would deadlock nested maps.
    return ThreadPoolExecutor(4096, thread_name_prefix="dist-logreg")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)


class _BlasLimit:
    """Limits BLAS to one thread while any fit in the process runs."""

    def __init__(self) -> None:
        self._libraries = ThreadpoolController().select(user_api="blas").lib_controllers
        self._lock = threading.Lock()
        self._holder_count = 0
        self._user_limits: list[int] = []  # of each library, while there is a holder

    def get_default_thread_count(self) -> int:
        """Return the user's BLAS limit, which OMP_NUM_THREADS, threadpoolctl and joblib set."""
        with self._lock:
            limits = self._user_limits if self._holder_count else self._read_limits()
        return min(limits) if limits else os.cpu_count() or 1

    def _read_limits(self) -> list[int]:
        return [library.get_num_threads() for library in self._libraries]

    def __enter__(self) -> None:
        with self._lock:
            if not self._holder_count:
                self._user_limits = self._read_limits()
                for library in self._libraries:
                    library.set_num_threads(1)
            self._holder_count += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._holder_count -= 1
            if not self._holder_count:
                for library, limit in zip(self._libraries, self._user_limits, strict=True):
                    library.set_num_threads(limit)


_blas_limit = _BlasLimit()
get_default_thread_count = _blas_limit.get_default_thread_count


def get_thread_budget() -> int:
    return getattr(_local, "threads", 1)


@contextmanager
def _set_thread_budget(thread_count: int) -> Iterator[None]:
    previous_count, _local.threads = get_thread_budget(), thread_count
    try:
        # NaN and infinity surface in the objective, where they are traced to their column.
        with np.errstate(all="ignore"):
            yield
    finally:
        _local.threads = previous_count


@contextmanager
def use_threads(thread_count: int) -> Iterator[None]:
    """Set the thread budget of `parallel_map`, and limit BLAS to one thread."""
    with _blas_limit, _set_thread_budget(thread_count):
        yield


def split_evenly(count: int, slice_count: int) -> list[slice]:
    return [
        slice(*ends)
        for ends in pairwise(count * index // slice_count for index in range(slice_count + 1))
    ]


def get_thread_slices(count: int, work: float) -> list[slice]:
    """Split range(count) into one slice per thread, using fewer threads for little `work`.

    `work` is the number of array elements that all slices read in total.
    """
    thread_count = _count_threads(count, work)
    return split_evenly(count, thread_count) if thread_count > 1 else [slice(0, count)]


def _count_threads(item_count: int, work: float) -> int:
    if item_count < 2 or work < 2 * _MIN_THREAD_WORK:
        return 1
    return max(1, int(min(item_count, get_thread_budget(), work / _MIN_THREAD_WORK)))


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], work: float = math.inf
) -> list[Result]:
    """`[function(item) for item in items]`, on the threads that `work` justifies."""
    if (thread_count := _count_threads(len(items), work)) == 1:
        return [function(item) for item in items]
    item_slices = split_evenly(len(items), thread_count)
    thread_slices = split_evenly(get_thread_budget(), thread_count)

    def map_slice(item_slice: slice, thread_slice: slice) -> list[Result]:
        with _set_thread_budget(thread_slice.stop - thread_slice.start):
            return [function(item) for item in items[item_slice]]

    first, *others = zip(item_slices, thread_slices, strict=True)
    futures = [_get_pool().submit(map_slice, *other) for other in others]
    return map_slice(*first) + [result for future in futures for result in future.result()]


def map_row_slices[Result](function: Callable[..., Result], *arrays: np.ndarray) -> list[Result]:
    """Call `function` once per thread, on the same row slice of each of `arrays`."""
    if arrays[0].size < 2 * _MIN_THREAD_WORK:
        return [function(*arrays)]
    row_slices = get_thread_slices(len(arrays[0]), arrays[0].size)
    return parallel_map(
        lambda row_slice: function(*(array[row_slice] for array in arrays)), row_slices
    )
