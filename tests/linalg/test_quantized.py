import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dist_logreg._utils import thread_pool
from dist_logreg.io.labels import Targets
from dist_logreg.linalg import block_matrix, dense
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.linalg.dense import DenseBlock
from dist_logreg.linalg.quantized import quantize_block
from dist_logreg.optimize.losses import LogisticLoss


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    shape=st.tuples(st.integers(1, 70), st.sampled_from([1, 2, 9, 33, 600, 4100])),
    order=st.sampled_from("CF"),
    output_count=st.sampled_from([1, 3]),
    is_transposed=st.booleans(),
)
def test_products_equal_those_of_the_decoded_matrix(shape, order, output_count, is_transposed):
    rng = np.random.default_rng(shape)
    row_count, column_count = shape[::-1] if is_transposed else shape
    scales = 10 ** rng.uniform(-6, 6, column_count + 1)
    padded = (rng.random((row_count, column_count + 1)) + rng.normal(size=len(scales))) * scales
    X, scales = np.asarray(padded, order=order)[:, 1:], scales[1:]
    theta = rng.normal(size=(column_count + 1, output_count)) / np.append(scales, 1)[:, None]
    theta /= np.sqrt(column_count)
    residuals = rng.normal(size=(row_count, output_count))
    targets = Targets(rng.integers(2, size=row_count, dtype=np.int32), np.ones(row_count))
    kernel = LogisticLoss(np.ones((2, output_count))).bind_targets(targets)
    with pytest.MonkeyPatch.context() as patch, thread_pool.use_threads(2):
        patch.setattr(thread_pool, "_MIN_THREAD_WORK", 1)
        patch.setattr(dense, "TILE_SIZE", 1)
        block = quantize_block(DenseBlock(X))
        copy = block.quantization
        decoded = copy.centers + copy.steps * copy.codes
        assert (np.abs(decoded - X) <= np.ptp(X, axis=0) / 2**15 + 1e-15 * np.abs(X)).all()
        actual, expected = BlockMatrix([[block]]), BlockMatrix([[decoded]])
        assert_allclose(actual.matvec(theta), expected.matvec(theta), atol=1e-5)
        tolerances = 1e-5 * np.append(scales, 1)[:, None] * np.sqrt(row_count)
        assert (abs(actual.rmatvec(residuals) - expected.rmatvec(residuals)) < tolerances).all()
        if output_count == 1:
            logits, value, gradient = actual.run_fused_pass(theta, None, kernel)
            expected_pass = expected.run_fused_pass(theta, None, kernel)
            assert_allclose(logits, expected_pass[0], atol=1e-5)
            assert value == pytest.approx(expected_pass[1], rel=1e-5)
            assert (abs(gradient - expected_pass[2]) < 10 * tolerances).all()


def test_moments_stay_exact():
    X = np.random.default_rng(0).normal(size=(50, 7))
    matrix, weights, shift = BlockMatrix([[X]]), np.ones((50, 1)), np.zeros(7)
    assert_array_equal(
        matrix.quantize_blocks().compute_moments(weights, shift),
        matrix.compute_moments(weights, shift),
    )


@pytest.mark.parametrize("density", [1, 0.2])
def test_block_with_a_gross_outlier_is_not_copied(density):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 7)) * (rng.random((200, 7)) < density)
    matrix = BlockMatrix([[X]])
    assert matrix.quantize_blocks() is not matrix
    X[101, 3] = 999_999_999
    assert matrix.quantize_blocks() is matrix


def test_nothing_is_copied_without_free_memory(monkeypatch):
    matrix = BlockMatrix([[np.eye(100)]])
    monkeypatch.setattr(block_matrix, "get_available_memory", lambda: 30_000)
    assert matrix.quantize_blocks() is matrix
