import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logsumexp

from dist_logreg.io.labels import Targets
from dist_logreg.optimize.losses import LogisticLoss, SoftmaxLoss

LOSSES = [
    LogisticLoss(np.ones((2, 1))),
    LogisticLoss(np.array([[1, 2, 3], [0.5, 4, 1]])),
    SoftmaxLoss(3),
]


def evaluate_loss(loss, logits, targets):
    residuals = np.empty_like(logits)
    return loss.evaluate_rows(logits, targets, residuals), residuals


@pytest.mark.parametrize("loss", LOSSES)
@given(seed=st.integers(0, 2**32))
def test_derivatives_match_finite_differences(loss, seed):
    rng = np.random.default_rng(seed)
    logits, change = 3 * rng.standard_normal((2, 37, loss.output_count))
    targets = Targets(
        rng.integers(max(2, loss.output_count), size=37, dtype=np.int32), rng.random(37)
    )
    _, residuals = evaluate_loss(loss, logits, targets)
    forward, backward = (
        evaluate_loss(loss, logits + sign * 1e-6 * change, targets) for sign in (1, -1)
    )
    assert np.vdot(residuals, change) == pytest.approx((forward[0] - backward[0]) / 2e-6, abs=1e-5)
    curvature = loss.compute_curvature(logits, targets)
    product = loss.hessian_matvec(curvature, change)
    np.testing.assert_allclose(product, (forward[1] - backward[1]) / 2e-6, atol=1e-7)
    unit_change = np.zeros_like(logits)
    unit_change[:, 0] = 1
    diagonal = loss.hessian_matvec(curvature, unit_change)[:, 0]
    np.testing.assert_allclose(loss.get_hessian_diagonal(curvature)[:, 0], diagonal, atol=1e-14)


@pytest.mark.parametrize("logit", [*np.linspace(-70, 70, 57), -1e6, 1e-300])
def test_extreme_logits_keep_full_relative_precision(logit):
    targets = Targets(np.ones(1, np.int32), np.ones(1))
    value, residuals = evaluate_loss(LOSSES[0], np.array([[logit]]), targets)
    assert value == pytest.approx(np.logaddexp(0, -logit), rel=1e-13, abs=0)
    assert residuals[0, 0] == pytest.approx(-expit(-logit), rel=1e-13, abs=0)
    logits = np.array([[0, logit, -1.0]])
    value, _ = evaluate_loss(SoftmaxLoss(3), logits, targets)
    assert value == pytest.approx(logsumexp(logits - logit), rel=1e-13, abs=0)
