import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dist_logreg.linalg import triangular


@pytest.mark.parametrize("shape", [(1, 1), (9, 9), (3, 4, 4)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_packing_keeps_exactly_the_lower_triangles(shape, dtype):
    matrices = np.random.default_rng(0).random(shape).astype(dtype)
    packed = triangular.pack_lower_triangles(matrices)
    assert_array_equal(packed, matrices[..., *np.tril_indices(shape[-1])], strict=True)
    assert_array_equal(triangular.unpack_lower_triangles(packed), np.tril(matrices), strict=True)


def test_a_float32_factor_is_solved_in_float64():
    rng = np.random.default_rng(0)
    lower, expected = (rng.random((9, 9)) + np.eye(9)).astype(np.float32), rng.random((2, 9))
    vectors = expected @ np.tril(lower)
    triangular.solve_transposed(lower, vectors)
    assert_allclose(vectors, expected, rtol=1e-12)
