"""The vectorized products at every remainder of their unrolled loops."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from dist_logreg.linalg.block_matrix import BlockMatrix

CONVERTERS = {
    "row-major": np.ascontiguousarray,
    "column-major": np.asfortranarray,
    "float32": lambda X: X.astype(np.float32),
    "csr": scipy.sparse.csr_array,
}


@pytest.mark.parametrize("storage", CONVERTERS)
def test_products_match_numpy_for_every_remainder(storage):
    rng = np.random.default_rng(0)
    for output_count in range(1, 27):
        for shape in rng.integers(1, 14, (8, 2)):
            X = rng.integers(-4, 5, shape) / 4
            block = BlockMatrix([[CONVERTERS[storage](X)]])
            theta = rng.standard_normal((X.shape[1] + 1, output_count))
            weights = rng.random((len(X), output_count))
            assert_allclose(block.matvec(theta), X @ theta[:-1] + theta[-1], atol=1e-12)
            assert_allclose(block.rmatvec(weights)[:-1], X.T @ weights, atol=1e-12)
            moments = block.compute_moments(weights, np.zeros(X.shape[1]))
            assert_allclose(moments[:-1, 1], X.T**2 @ weights, atol=1e-12)


@pytest.mark.parametrize("storage", CONVERTERS)
def test_nan_does_not_reach_other_outputs(storage):
    theta = np.ones((8, 5))
    theta[:, 0] = np.nan
    logits = BlockMatrix([[CONVERTERS[storage](np.ones((6, 7)))]]).matvec(theta)
    assert (logits[:, 1:] == 8).all()
