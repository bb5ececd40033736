import pickle
import sys
import tracemalloc
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from dist_logreg._utils import thread_pool
from dist_logreg.io.labels import Targets
from dist_logreg.linalg import dense, dense_kernels, sparse
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.linalg.conversion import as_block, split_matrix
from dist_logreg.optimize.losses import FoldedLogisticLoss, LogisticLoss, SoftmaxLoss
from tests.support import make_problem


def copy_unaligned(X):
    return np.frombuffer(b"\0" + X.tobytes(), X.dtype, offset=1).reshape(X.shape)


def build_csr_with_duplicates(X):
    """Store each entry as two duplicates of half its value."""
    half = scipy.sparse.csr_array(X / 2)
    arrays = half.data.repeat(2), half.indices.repeat(2), half.indptr * 2
    return scipy.sparse.csr_array(arrays, X.shape)


CONVERTERS = {
    "view": lambda X: X,
    "float32": lambda X: X.astype(np.float32),
    "column-major": np.asfortranarray,
    "unaligned": copy_unaligned,
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "strided": lambda X: X.repeat(2, axis=1)[:, ::2],
    "csr": scipy.sparse.csr_array,
    "csr with duplicates": build_csr_with_duplicates,
}


@pytest.mark.parametrize("storage", CONVERTERS)
@given(
    row_count=st.integers(1, 150),
    column_count=st.integers(1, 20),
    output_count=st.sampled_from([1, 2, 3, 4, 13]),
    seed=st.integers(0, 2**32),
)
def test_products_match_numpy(storage, row_count, column_count, output_count, seed):
    rng = np.random.default_rng(seed)
    X = (
        rng.integers(-8, 9, (row_count, column_count))
        * (rng.random((row_count, column_count)) < 0.5)
        / 4
    )
    row_bounds, column_bounds = (sorted({0, rng.integers(size), size}) for size in X.shape)
    chunks = [
        [CONVERTERS[storage](X[top:bottom, left:right]) for left, right in pairwise(column_bounds)]
        for top, bottom in pairwise(row_bounds)
    ]
    theta, weights = (
        rng.standard_normal((column_count + 1, output_count)),
        rng.random((row_count, output_count)),
    )
    design = np.column_stack([X, np.ones(row_count)])

    def compute_residuals(logits, residuals, selection):
        residuals[:] = logits * weights[selection]
        return logits.sum()

    with (
        mock.patch.object(dense, "TILE_SIZE", 100),
        mock.patch.object(sparse, "TILE_SIZE", 100),
        mock.patch.object(thread_pool, "_MIN_THREAD_WORK", 1),
        thread_pool.use_threads(3),
    ):
        block = BlockMatrix(chunks)
        assert_allclose(block.matvec(theta), design @ theta, atol=1e-12)
        assert_allclose(block.rmatvec(weights), design.T @ weights, atol=1e-12)
        logits, value, product = block.run_fused_pass(theta, weights, compute_residuals)
        assert_allclose(logits, design @ theta + weights, atol=1e-12)
        assert_allclose(value, logits.sum(), atol=1e-10)
        assert_allclose(product, design.T @ (logits * weights), atol=1e-10)

        shift = block.compute_column_shift() * block.storage.supports_shift
        shifted = design - np.append(shift, 0)
        moments = block.compute_moments(weights, shift)
        assert_allclose(moments[:, 0], shifted.T @ weights, atol=1e-12)
        if "duplicates" not in storage:
            assert_allclose(moments[:, 1], shifted.T**2 @ weights, atol=1e-12)
        selection, gram = np.arange(0, row_count, 2), np.zeros((column_count + 1,) * 2)
        assert_allclose(block.select_rows(selection).matvec(theta), design[::2] @ theta, atol=1e-12)
        block.add_gram(selection, weights[selection, 0], shift, gram)
        assert_allclose(
            gram,
            np.tril(shifted[selection].T * weights[selection, 0] @ shifted[selection]),
            atol=1e-10,
        )
        gram, means = block.compute_row_gram(True, np.float64)
        assert_allclose(means, X.mean(axis=0), atol=1e-12)
        assert_allclose(gram, np.tril((X - means) @ (X - means).T), atol=1e-10)


@pytest.mark.parametrize("storage", CONVERTERS)
def test_non_finite_columns_exclude_those_whose_sum_overflows(storage):
    X = np.ones((9, 5))
    X[0, 0], X[8, 2], X[4, 3], X[:, 4] = np.nan, np.inf, -np.inf, 1e308
    if storage == "float32":
        X[:, 4] = np.finfo(np.float32).max
    mask = BlockMatrix([[CONVERTERS[storage](X)]]).find_non_finite_columns()
    assert mask.tolist() == [True, False, True, True, False]


def test_pickle_serializes_the_data_once():
    X = np.random.default_rng(0).random((3000, 200))
    serialized = pickle.dumps(BlockMatrix([[X]]))
    assert len(serialized) < 1.01 * X.nbytes
    assert_allclose(pickle.loads(serialized).matvec(np.ones((201, 1)))[:, 0], X.sum(axis=1) + 1)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("output_count", [1, 3, 13])
@pytest.mark.parametrize("is_tall", [True, False])
def test_dense_sums_span_several_segments(is_tall, output_count, order):
    rng, shape = np.random.default_rng(0), (2 * dense_kernels.SEGMENT_LENGTH + 5, 35)
    X = np.asarray(rng.integers(-4, 5, shape if is_tall else shape[::-1]), float, order)
    theta = rng.standard_normal((X.shape[1] + 1, output_count))
    weights, block = rng.random((len(X), output_count)), BlockMatrix([[X]])
    assert_allclose(block.matvec(theta), X @ theta[:-1] + theta[-1], atol=1e-9)
    assert_allclose(block.rmatvec(weights)[:-1], X.T @ weights, atol=1e-9)
    shift = X[0].copy()
    moments, shifted = block.compute_moments(weights, shift)[:-1], X - shift
    assert_allclose(moments[:, 0], shifted.T @ weights, atol=1e-9)
    assert_allclose(moments[:, 1], shifted.T**2 @ weights, atol=1e-9)
    log_sums, counts = block.compute_magnitudes(shift)
    assert counts.tolist() == np.count_nonzero(shifted, axis=0).tolist()
    expected = np.log2(np.maximum(abs(shifted), 1)).sum(axis=0)
    assert (abs(log_sums - expected) <= 0.09 * counts).all()


@pytest.mark.parametrize("storage", ["view", "float32", "column-major", "strided", "csr"])
@pytest.mark.parametrize("chunk_count", [1, 2, 40])
def test_gram_of_selected_rows_and_columns(storage, chunk_count):
    rng = np.random.default_rng(0)
    X = rng.integers(-4, 5, (4000, 100)) / 4
    block = BlockMatrix([[CONVERTERS[storage](rows)] for rows in np.array_split(X, chunk_count)])
    row_indices, column_indices = np.flatnonzero(rng.random(len(X)) < 0.7), np.array([0, 1, 7, 99])
    weights, shift = rng.random(len(row_indices)), rng.random(4) * block.storage.supports_shift
    design = np.column_stack([X[row_indices][:, column_indices] - shift, np.ones(len(weights))])
    with thread_pool.use_threads(2):
        block.add_gram(row_indices, weights, shift, gram := np.zeros((5, 5)), column_indices)
    assert_allclose(gram, np.tril(design.T * weights @ design), atol=1e-9)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "loss",
    [
        LogisticLoss(np.ones((2, 1))),
        LogisticLoss(np.array([[1, 2, 3], [0.5, 4, 1]])),
        FoldedLogisticLoss(3),
        SoftmaxLoss(3),
    ],
    ids=["binary", "one-vs-rest", "folded", "softmax"],
)
def test_compiled_fused_pass_matches_separate_products(loss, order):
    rng, row_count, output_count = np.random.default_rng(0), 9001, loss.output_count
    X = np.asarray(rng.standard_normal((row_count, 7)), order=order)
    theta, offset = rng.standard_normal((8, output_count)), rng.random((row_count, output_count))
    class_count = 2 if isinstance(loss, FoldedLogisticLoss) else max(2, output_count)
    labels = rng.integers(class_count, size=row_count, dtype=np.int32)
    targets = Targets(labels, rng.random(row_count), counts=np.rint(2 * offset))
    logits, design = X @ theta[:-1] + theta[-1] + offset, np.column_stack([X, np.ones(row_count)])
    value = loss.evaluate_rows(logits, targets, residuals := np.empty_like(logits))
    curvature = loss.compute_curvature(logits, targets)
    with (
        mock.patch.object(dense, "TILE_SIZE", 500),
        mock.patch.object(thread_pool, "_MIN_THREAD_WORK", 1),
        mock.patch.object(BlockMatrix, "_run_fused_panels", side_effect=AssertionError),
        thread_pool.use_threads(3),
    ):
        block = BlockMatrix([[X[:5000]], [X[5000:]]])
        result = block.run_fused_pass(theta, offset, loss.bind_targets(targets))
        product = block.run_fused_pass(theta, None, loss.bind_curvature(curvature))[2]
    for actual, expected in zip(result, (logits, value, design.T @ residuals), strict=True):
        assert_allclose(actual, expected, atol=1e-9)
    assert_allclose(product, design.T @ loss.hessian_matvec(curvature, design @ theta), atol=1e-9)


@pytest.mark.parametrize("storage", ["view", "column-major", "csr"])
def test_python_call_count_is_independent_of_the_row_count(storage):
    def count_python_calls(row_count):
        block = BlockMatrix([[CONVERTERS[storage](np.ones((row_count, 8)))]])
        theta, weights, shift = np.zeros((9, 1)), np.ones((row_count, 1)), np.zeros(8)
        targets = Targets(np.ones(row_count, np.int32), weights[:, 0])
        kernel = LogisticLoss(np.ones((2, 1))).bind_targets(targets)
        for _ in range(2):  # the first iteration loads the kernels
            events = []
            sys.setprofile(lambda frame, event, argument, events=events: events.append(event))
            try:
                block.run_fused_pass(theta, None, kernel)
                block.rmatvec(block.matvec(theta))
                block.compute_moments(weights, shift)
                block.compute_magnitudes(shift)
            finally:
                sys.setprofile(None)
        return events.count("call")

    with mock.patch.object(dense, "TILE_SIZE", 500), mock.patch.object(sparse, "TILE_SIZE", 500):
        assert count_python_calls(5000) == count_python_calls(40_000)


@pytest.mark.parametrize("output_count", [1, 2])
@pytest.mark.parametrize(("column_count", "prefetches"), [(2000, False), (400_000, True)])
def test_csr_kernels_prefetch_only_scattered_columns(column_count, prefetches, output_count):
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((3000, column_count), density=50 / column_count, rng=rng).tocsr()
    assert sparse.CsrBlock(X)._prefetches == prefetches
    theta, weights = rng.random((column_count + 1, output_count)), rng.random((3000, output_count))
    block, shift = BlockMatrix([[X]]), np.zeros(column_count)
    assert_allclose(block.matvec(theta), X @ theta[:-1] + theta[-1])
    assert_allclose(block.rmatvec(weights)[:-1], X.T @ weights)
    assert_allclose(block.compute_moments(weights, shift)[:-1, 1], (X * X).T @ weights)
    assert_allclose(block.compute_magnitudes(shift)[1], X.count_nonzero(axis=0))
    column_indices = np.arange(1, column_count, 3)
    selection = block.select_columns(column_indices).take_rows(np.arange(3000)).matrix
    assert (selection != X[:, column_indices]).nnz == 0


@given(
    bounds=st.lists(st.integers(0, 12), unique=True, min_size=2).map(sorted), step=st.integers(1, 2)
)
def test_split_matrix_equals_slicing(bounds, step):
    X = make_problem(9, 12, density=0.4)[0]
    column_ranges = list(map(range, bounds, bounds[1:]))[::step]
    for matrix in X, scipy.sparse.csr_array(X):
        parts = split_matrix(matrix, range(2, 8), column_ranges)
        for part, columns in zip(parts, column_ranges, strict=True):
            assert np.array_equal(as_block(part).to_dense(), X[2:8, columns])


@pytest.mark.parametrize("output_count", [*range(2, 30), 50, 75])
def test_csr_product_covers_every_group_of_outputs(output_count):
    rng = np.random.default_rng(output_count)
    X = scipy.sparse.random_array((40, 7000), density=0.002, format="csr", rng=rng)
    theta = rng.standard_normal((X.shape[1] + 1, output_count))

    logits = BlockMatrix([[X]]).matvec(theta)

    np.testing.assert_allclose(logits, X @ theta[:-1] + theta[-1], atol=1e-13)


def test_selections_do_not_copy_an_unaligned_matrix():
    X = np.zeros(8 * 10**6 + 3, np.uint8)[3:].view(float).reshape(1000, 1000)
    block = dense.DenseBlock(X)
    tracemalloc.start()
    try:
        block.take_rows(np.arange(5))
        block.take_columns(np.arange(5))
        assert tracemalloc.get_traced_memory()[1] < X.nbytes / 10
    finally:
        tracemalloc.stop()
