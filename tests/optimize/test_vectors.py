from unittest import mock

import numpy as np
import pytest

from dist_logreg._utils import thread_pool
from dist_logreg.optimize import vectors


@pytest.fixture(autouse=True)
def use_three_threads():
    with mock.patch.object(thread_pool, "_MIN_THREAD_WORK", 1), thread_pool.use_threads(3):
        yield


def test_reductions_match_numpy():
    start, step = np.random.default_rng(0).standard_normal((2, 101, 3))
    assert vectors.compute_dot(start, step) == pytest.approx(np.vdot(start, step))
    assert vectors.compute_l1_norm(start) == pytest.approx(abs(start).sum())
    expected = abs(start + step).sum() - abs(start).sum()
    assert vectors.compute_l1_change(start, step) == pytest.approx(expected)


def test_l1_change_is_exact_beside_large_coefficients():
    start, step = np.full((1000, 1), 1e9), np.zeros((1000, 1))
    start[1::7], step[1::7] = 0, 2.0**-40
    assert vectors.compute_l1_change(start, step) == step.sum()


@pytest.mark.parametrize("index", [0, 50, 99])
def test_max_change_is_nan_if_any_thread_finds_nan(index):
    logits = np.ones((100, 1))
    logits[index] = np.nan
    assert np.isnan(vectors.compute_max_change(logits, np.zeros((100, 1))))
