from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dist_logreg._utils import thread_pool
from dist_logreg.io.labels import SampleArrays, compute_class_totals, encode_targets


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    "classes",
    [
        np.array([False, True]),
        np.array([-1.0, 1.0], np.float32),
        np.array([-128, 0, 127], np.int8),
        np.array([254, 255], np.uint8),
        np.array([3, 4, 9], np.uint64),
        np.array([0, 2**40]),
    ],
    ids=lambda classes: classes.dtype.name,
)
def test_sorted_labels_are_encoded_on_several_threads(classes, is_weighted):
    rng = np.random.default_rng(0)
    codes = np.sort(rng.integers(len(classes), size=100))
    weights = rng.random(100) if is_weighted else np.ones(100)
    arrays = SampleArrays(classes[codes], weights if is_weighted else None)
    class_weights = rng.random(len(classes)) if is_weighted else np.full(len(classes), 2.0)
    with mock.patch.object(thread_pool, "_MIN_THREAD_WORK", 1), thread_pool.use_threads(3):
        factorization, totals = compute_class_totals(arrays)
        targets = encode_targets(arrays, factorization, classes, class_weights, 1)
    assert_array_equal(totals.classes, classes, strict=True)
    assert_allclose(totals.totals, np.bincount(codes, weights))
    assert_array_equal(targets.labels, codes)
    assert_allclose(targets.weights, class_weights[codes] * weights)
