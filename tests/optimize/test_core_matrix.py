"""A matrix on the frequent columns of sparse data that is too wide for one on all columns."""

import numpy as np
import pytest
import scipy.sparse

from dist_logreg import LogisticRegression
from tests.support import LAYOUTS, assert_optimal


def make_ramps_and_identifiers(class_count, row_count=4000, level_count=9000):
    """Return 40 strongly correlated columns, followed by many rare ones."""
    rng = np.random.default_rng(0)
    values = rng.random((row_count, 2))
    ramps = np.clip(5 * (values[..., None] - np.linspace(-0.1, 0.9, 20)), 0, 1).reshape(-1, 40)
    rare = scipy.sparse.random_array((row_count, level_count), density=2 / level_count, rng=rng)
    logits = np.sin(6 * values) @ rng.standard_normal((2, class_count))
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return scipy.sparse.hstack([scipy.sparse.csr_array(10 * ramps), rare], "csr"), y


@pytest.mark.parametrize("class_count", [2, 3])
def test_frequent_columns_get_a_matrix(class_count):
    X, y = make_ramps_and_identifiers(class_count)
    model = LogisticRegression(tol=1e-5).fit(X, y)
    assert_optimal(model, X, y, 1.0, 0.0, atol=0.02)
    assert len(model.history_) < 100  # a diagonal alone takes over three times as many


@pytest.mark.parametrize("partition", LAYOUTS)
def test_frequent_columns_get_a_matrix_on_a_cluster(client, partition):
    X, y = make_ramps_and_identifiers(2, level_count=70_000 if partition == "row" else 9000)
    model = LogisticRegression(partition=partition, tol=1e-5).fit(X, y)
    assert_optimal(model, X, y, 1.0, 0.0, atol=0.02)
    assert len(model.history_) < 100
