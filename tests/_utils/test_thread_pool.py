import threading

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from dist_logreg import LogisticRegression
from dist_logreg._utils.thread_pool import get_thread_budget, parallel_map, use_threads
from tests.support import make_binary_data


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_nested_maps_use_each_thread_exactly_once():
    barrier = threading.Barrier(5, timeout=30)

    def wait_for_all_threads(_):
        barrier.wait()
        return threading.get_ident()

    with use_threads(5):
        nested = parallel_map(
            lambda _: parallel_map(wait_for_all_threads, range(get_thread_budget())), range(2)
        )
    assert sorted(map(len, nested)) == [2, 3]
    assert len({*nested[0], *nested[1]}) == 5


def test_blas_is_limited_to_one_thread_and_then_restored():
    with threadpool_limits(2, "blas"):
        before = get_blas_thread_counts()
        with use_threads(2):
            with use_threads(2):
                pass
            assert get_blas_thread_counts() == {1}
        assert get_blas_thread_counts() == before


def test_an_error_in_any_thread_reaches_the_caller():
    with use_threads(2), pytest.raises(ZeroDivisionError):
        parallel_map(lambda divisor: 1 / divisor, [1, 0])


def test_n_jobs_and_the_blas_limit_cap_threads():
    X, y = make_binary_data()
    assert LogisticRegression(partition="row", n_jobs=1).fit(X, y).partition_ == (1, 1)
    with threadpool_limits(1, "blas"):
        assert LogisticRegression(partition="row").fit(X, y).partition_ == (1, 1)
