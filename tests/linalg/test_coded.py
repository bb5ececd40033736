"""Every method of `CodedBlock` against the dense matrix that it represents."""

import pickle
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from dask.sizeof import sizeof
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dist_logreg._utils import thread_pool
from dist_logreg.linalg import coded
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.linalg.coded_matrix import CodedMatrix, CodedTerms, stack_dense_terms
from dist_logreg.linalg.conversion import as_block, concatenate_blocks, describe_chunk
from dist_logreg.linalg.disk import DiskBlock

GROUP_KINDS = (
    "dense",
    "valued",
    "scaled",
    "csr",
    1,
    2,
    3,
    4,
    7,
    255,
    256,
)  # a number is a count of levels


def draw_group(rng, kind, row_count):
    """Return a term group, and its columns as built by NumPy indexing."""
    values = rng.integers(-8, 9, row_count) / 4
    if kind == "dense":
        return values, values[:, None]
    if kind == "csr":
        columns = rng.integers(-1, 2, (row_count, 3)) / 2
        return scipy.sparse.csr_array(columns), columns
    term_count = 5 if kind in ("valued", "scaled") else kind
    code_terms = rng.permutation([-1, term_count - 1, *rng.integers(term_count, size=6)])
    codes = rng.integers(len(code_terms), size=row_count).astype(np.uint8)
    columns = (code_terms[codes, None] == np.arange(term_count)).astype(float)
    if kind == "scaled":
        value = float(rng.choice([-0.5, 0, 3]))
        return CodedTerms(term_count, codes, code_terms, value), columns * value
    if kind == "valued":
        return CodedTerms(term_count, codes, code_terms, values), columns * values[:, None]
    return CodedTerms(term_count, codes, code_terms), columns


def draw_block(rng, kinds, row_count):
    groups, columns = zip(*(draw_group(rng, kind, row_count) for kind in kinds), strict=True)
    assert_array_equal(stack_dense_terms(row_count, groups), X := np.hstack(columns))
    return as_block(CodedMatrix.from_groups(row_count, groups)), X


@st.composite
def draw_cases(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    kinds = draw(st.lists(st.sampled_from(GROUP_KINDS), min_size=1, max_size=12))
    return rng, *draw_block(rng, kinds, draw(st.integers(1, 40)))


def split_block(rng, block):
    """Return a grid of submatrices, whose boundaries may fall inside a category."""
    row_ranges, column_ranges = (
        [range(*bounds) for bounds in pairwise(sorted({0, *rng.integers(size, size=2), size}))]
        for size in block.shape
    )
    return [
        block.get_submatrix(rows, range(block.shape[1])).split_columns(column_ranges)
        for rows in row_ranges
    ]


def assert_products_match(rng, matrix, X, output_count):
    design, shift = np.column_stack([X, np.ones(len(X))]), np.zeros(X.shape[1])
    theta = rng.standard_normal((X.shape[1] + 1, output_count))
    weights = rng.random((len(X), output_count))

    def compute_residuals(logits, residuals, row_slice):
        residuals[:] = logits * weights[row_slice]
        return logits.sum()

    assert_allclose(matrix.matvec(theta), design @ theta, atol=1e-12)
    assert_allclose(matrix.rmatvec(weights), design.T @ weights, atol=1e-12)
    logits, value, product = matrix.run_fused_pass(theta, weights, compute_residuals)
    assert_allclose(logits, design @ theta + weights, atol=1e-12)
    assert_allclose(value, logits.sum(), atol=1e-10)
    assert_allclose(product, design.T @ (logits * weights), atol=1e-10)
    moments = matrix.compute_moments(weights, shift)
    assert_allclose(moments[:, 0], design.T @ weights, atol=1e-12)
    assert_allclose(moments[:, 1], design.T**2 @ weights, atol=1e-12)
    log_sums, counts = matrix.compute_magnitudes(shift)
    assert_array_equal(counts, np.count_nonzero(X, axis=0))
    assert (abs(log_sums - np.log2(np.where(X, abs(X), 1)).sum(axis=0)) <= 0.09 * counts).all()
    is_nonempty, has_entry = matrix.find_nonempty_columns(), X.any(axis=0)
    assert is_nonempty[has_entry].all()


@given(draw_cases(), st.sampled_from([1, 1, 3, 13]))
def test_products_match_numpy(case, output_count):
    rng, block, X = case
    with (
        mock.patch.multiple(coded, TILE_SIZE=1, _MIN_PANEL_HEIGHT=7),
        mock.patch.object(thread_pool, "_MIN_THREAD_WORK", 1),
        thread_pool.use_threads(2),
    ):
        for chunks in [[block]], pickle.loads(pickle.dumps(split_block(rng, block))):
            assert_products_match(rng, BlockMatrix(chunks), X, output_count)


@settings(max_examples=20)
@given(draw_cases())
def test_selections_and_conversions_match_numpy(case):
    rng, block, X = case
    assert block.shape == X.shape
    assert_array_equal(block.to_dense(), X)
    assert_array_equal(block.to_csc().toarray(), X)
    assert_array_equal(abs(block).to_dense(), abs(X))
    assert_allclose(block @ (coef := rng.random((2, X.shape[1])).T), X @ coef, atol=1e-12)
    [tile], moments = block.get_tiles(slice(0, len(X))), np.zeros((X.shape[1], 2, 1))
    tile.add_moments(weights := rng.random((len(X), 1)), np.zeros(X.shape[1]), moments)
    assert_allclose(moments, np.stack([X.T @ weights, X.T**2 @ weights], axis=1), atol=1e-12)
    block.add_gram(weights[:, 0], np.zeros(X.shape[1]), gram := np.zeros((X.shape[1] + 1,) * 2))
    design = np.column_stack([X, np.ones(len(X))])
    assert_allclose(gram, np.tril(design.T @ (weights * design)), atol=1e-12)
    assert block.hash_entries(3, 5) == as_block(X).hash_entries(3, 5)
    rows, columns = (
        np.sort(rng.choice(size, rng.integers(size) + 1, replace=False)) for size in X.shape
    )
    shuffled = rng.permutation(columns)
    assert_array_equal(block.take_columns(shuffled).to_dense(), X[:, shuffled])
    mask = rng.random(X.shape[1]) < 0.5
    for matrix in BlockMatrix([[block]]), BlockMatrix(split_block(rng, block)):
        assert_array_equal(matrix.take_rows(rows).to_dense(), X[rows])
        assert_products_match(rng, matrix.select_rows(rows), X[rows], 1)
        assert_products_match(rng, matrix.select_columns(columns), X[:, columns], 1)
        assert_products_match(rng, matrix.mask_columns(mask), X * mask, 1)
        design = np.column_stack([X[np.ix_(rows, columns)], np.ones(len(rows))])
        weights, gram = rng.random(len(rows)), np.zeros((len(columns) + 1,) * 2)
        matrix.add_gram(rows, weights, np.zeros(len(columns)), gram, columns)
        assert_allclose(gram, np.tril(design.T * weights @ design), atol=1e-12)
    assert_array_equal(block.to_dense(), X)
    coordinates = block.sample_coordinates(20)
    assert coordinates.shape[1] <= 20
    assert ((coordinates >= 0) & (np.array(X.shape)[:, None] > coordinates)).all()


@pytest.mark.parametrize("kinds", [GROUP_KINDS, [65_535, "dense", 65_536, 70_000, 66_000, 65_537]])
def test_block_is_read_from_disk(kinds, tmp_path):
    block, X = draw_block(rng := np.random.default_rng(0), kinds, 9)
    view = block.get_submatrix(range(2, 9), range(X.shape[1]))
    stored = pickle.loads(pickle.dumps(DiskBlock.from_block(view, tmp_path)))
    assert_products_match(rng, BlockMatrix([[stored]]), X[2:], 1)
    assert_array_equal(stored.take_rows(np.array([0, 6])).to_dense(), X[[2, 8]])


@pytest.mark.parametrize(("term_count", "itemsize"), [(255, 1), (256, 2), (65_535, 2), (65_536, 4)])
def test_codes_have_the_narrowest_dtype(term_count, itemsize):
    codes = np.arange(10_000, dtype=np.uint32) % 2
    group = CodedTerms(term_count, codes, np.array([-1, term_count - 1]))
    matrix = CodedMatrix.from_groups(len(codes), [group])
    assert sizeof(matrix) == pytest.approx(itemsize * len(codes), rel=0.02)
    assert describe_chunk(matrix, 0).itemsize == pytest.approx(itemsize, rel=0.02)
    assert_array_equal(as_block(matrix) @ np.arange(term_count), codes * (term_count - 1))
    nonempty_columns = np.flatnonzero(BlockMatrix([[matrix]]).find_nonempty_columns())
    assert nonempty_columns.tolist() == [term_count - 1]


def test_rare_columns_are_copied_as_csr():
    rng, code_terms = np.random.default_rng(0), np.arange(100)
    groups = [
        CodedTerms(100, rng.integers(100, size=500, dtype="u1"), code_terms) for _ in range(30)
    ]
    block = as_block(CodedMatrix.from_groups(500, groups))
    rare, frequent = np.arange(0, 3000, 100), np.flatnonzero(np.arange(3000) % 100)
    assert block.take_columns(rare).nnz == block.to_dense()[:, rare].sum()
    assert block.take_columns(frequent).nnz == 500 * 30
    joined = concatenate_blocks([block.take_columns(rare), as_block(np.eye(30))], axis=0)
    assert_array_equal(joined.to_dense(), np.vstack([block.to_dense()[:, rare], np.eye(30)]))
