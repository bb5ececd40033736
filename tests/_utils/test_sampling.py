from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dist_logreg._utils import sampling, thread_pool
from dist_logreg._utils.sampling import draw_rows


@pytest.fixture(autouse=True, params=[10, 10_000])
def set_slice_length(request):
    with mock.patch.object(sampling, "_SLICE_LENGTH", request.param), thread_pool.use_threads(3):
        yield


@pytest.mark.parametrize("fraction", [1e-6, 0.05, 0.9])
def test_draws_invert_the_cumulative_importance(fraction):
    rng = np.random.default_rng(1)
    importance = (rng.random((3000, 2)) ** 8 * (rng.random((3000, 2)) < 0.7))[:, 0]
    draw_count = max(1, round(fraction * len(importance)))
    spacing = importance.sum() / draw_count
    targets = (np.arange(draw_count) + np.random.default_rng(5).random(draw_count)) * spacing
    expected, counts = np.unique(importance.cumsum().searchsorted(targets), return_counts=True)
    row_indices, weights = draw_rows(importance, fraction, seed=5)
    assert_array_equal(row_indices, expected)
    assert_allclose(weights, counts * spacing)


@pytest.mark.parametrize("value", [0.0, np.nan, np.inf])
def test_degenerate_importance_gives_valid_indices(value):
    row_indices, weights = draw_rows(np.full(50, value), 0.5, seed=0)
    assert len(row_indices) == len(weights) == 1
    assert 0 <= row_indices[0] < 50


def test_sample_is_independent_of_the_thread_count():
    importance = np.random.default_rng(0).random(3000)
    expected = draw_rows(importance, 0.1, seed=0)
    with thread_pool.use_threads(1):
        assert_array_equal(draw_rows(importance, 0.1, seed=0), expected)
