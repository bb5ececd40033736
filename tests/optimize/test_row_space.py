import numpy as np
import pytest
from numpy.testing import assert_allclose

from dist_logreg import LogisticRegression
from dist_logreg.linalg.triangular import pack_lower_triangles
from dist_logreg.optimize.solvers import initialization
from dist_logreg.optimize.solvers.initialization import _compute_cholesky
from tests.support import make_problem


@pytest.mark.parametrize(
    ("noise", "expected_dtype"),
    [(1, np.float32), (0.01, np.float64), (0, np.float64)],
)
def test_only_a_well_conditioned_gram_is_factored_in_float32(noise, expected_dtype):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 5)) @ rng.normal(size=(5, 300))
    X += rng.normal(scale=noise, size=X.shape)
    gram = (X @ X.T).astype(np.float32)
    lower = _compute_cholesky(pack_lower_triangles(gram), is_centered=False)
    assert lower.dtype == expected_dtype
    assert_allclose(lower @ lower.T, gram, atol=2e-5 * gram.max())


def test_fit_converges_if_the_float32_row_gram_overflows(monkeypatch):
    monkeypatch.setattr(initialization, "_MAX_FLOAT64_GRAM_PASSES", 0)
    X, y = make_problem(40, 400)
    expected = LogisticRegression(C=0.01, tol=1e-6).fit(X, y)
    model = LogisticRegression(C=0.01 / 1e40, tol=1e-6).fit(X * 1e20, y)
    assert_allclose(model.coef_ * 1e20, expected.coef_, atol=1e-5)
