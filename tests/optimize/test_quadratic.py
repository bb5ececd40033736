import numpy as np
from numpy.testing import assert_allclose

from dist_logreg.optimize.convergence.quadratic import Hessian, minimize_quadratic


def test_active_set_reaches_the_minimum_from_many_more_nonzeros_than_the_rank():
    rng = np.random.default_rng(0)
    root, size = rng.standard_normal((20, 400)), 400
    theta = rng.standard_normal(size) * (np.arange(size) < 150)
    gradient = rng.standard_normal(20) @ root
    hessian = Hessian(root.T @ root, False, np.linalg.norm(root, axis=0))
    step, is_minimum = minimize_quadratic(
        hessian, gradient, theta, np.ones(size), np.full(size, 1e-12)
    )
    residual, signs = gradient + root.T @ root @ step, np.sign(theta + step)
    assert is_minimum
    assert_allclose(residual[signs != 0], -signs[signs != 0], atol=1e-8)
    assert np.abs(residual).max() <= 1 + 1e-8
