"""A storage type needs one module and one registration, and only `linalg` knows the types."""

import ast
import re
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from dist_logreg import LogisticRegression, LogisticRegressionCV
from dist_logreg.linalg import conversion
from dist_logreg.linalg.block import Block, Storage
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.linalg.conversion import as_block, concatenate_blocks
from dist_logreg.linalg.disk import DiskBlock
from dist_logreg.linalg.sparse import CSR
from tests.support import LAYOUTS, ROOT, assert_same_fit

QUANTUM = 0.25


@dataclass
class QuantizedMatrix:
    """Multiples of `QUANTUM` as int8 codes. It has no indexing, operators or array interface."""

    codes: np.ndarray
    dtype = np.dtype(float)

    def __post_init__(self):
        self.shape, self.size = self.codes.shape, self.codes.size


class QuantizedTile:
    def __init__(self, codes):
        self._codes, self.column_count = codes, codes.shape[1]

    def add_matvec(self, coef, logits):
        logits += QUANTUM * (self._codes @ coef)

    def add_rmatvec(self, residuals, out):
        out += QUANTUM * (self._codes.T @ residuals)

    def add_moments(self, weights, shift, out):
        shifted = QUANTUM * self._codes.T - shift[:, None]
        out += np.stack([shifted @ weights, shifted**2 @ weights], axis=1)

    def add_magnitudes(self, shift, log_sums, counts):
        magnitudes = np.abs(QUANTUM * self._codes - shift)
        log_sums += np.log2(np.where(magnitudes > 0, magnitudes, 1)).sum(axis=0)
        counts += np.count_nonzero(magnitudes, axis=0)

    def mark_nonempty_columns(self, mask):
        mask[:] = True


class QuantizedBlock(Block):
    storage = Storage(
        "quantized",
        index_bytes=0,
        entry_cost=2.0,
        has_blas_gram=False,
        supports_shift=True,
        has_rare_columns=False,
        max_working_set_fraction=0.25,
    )

    @staticmethod
    def accepts_chunk(chunk):
        return isinstance(chunk, QuantizedMatrix)

    @classmethod
    def from_chunk(cls, chunk):
        return cls(chunk)

    @classmethod
    def from_codes(cls, codes):
        return cls(QuantizedMatrix(codes))

    @classmethod
    def from_arrays(cls, arrays, shape):
        return cls.from_codes(arrays[0].reshape(shape))

    def get_arrays(self):
        return [self.matrix.codes]

    def to_dense(self):
        return QUANTUM * self.matrix.codes

    @classmethod
    def concatenate_matrices(cls, matrices, axis):
        return cls.from_codes(np.concatenate([matrix.codes for matrix in matrices], axis))

    def get_submatrix(self, row_range, column_range):
        return self.from_codes(self.matrix.codes[np.ix_(row_range, column_range)])

    def take_rows(self, row_indices):
        return self.from_codes(self.matrix.codes[row_indices])

    def take_columns(self, column_indices):
        return self.from_codes(self.matrix.codes[:, column_indices])

    def mask_columns(self, mask):
        self.matrix.codes *= mask

    def get_panel_boundaries(self, panel_width):
        return [*range(0, self.shape[0], 128), self.shape[0]]

    def get_tiles(self, row_slice):
        return [QuantizedTile(self.matrix.codes[row_slice])]

    def add_gram(self, weights, shift, gram):
        design = np.column_stack([self.to_dense() - shift, np.ones(self.shape[0])])
        gram += np.tril(design.T * weights @ design)

    def __matmul__(self, coef):
        return self.to_dense() @ coef

    def __abs__(self):
        return self.from_codes(np.abs(self.matrix.codes))


@pytest.fixture
def quantized_problem():
    """Register the storage type, and yield X in it, X as an ndarray, and y."""
    rng = np.random.default_rng(0)
    codes = rng.integers(-8, 9, (300, 10), dtype=np.int8)
    y = QUANTUM * codes @ rng.standard_normal(10) + 2 * rng.logistic(size=300) > 0
    conversion.register_block_type(QuantizedBlock)
    yield QuantizedMatrix(codes), QUANTUM * codes, y
    del conversion.BLOCK_TYPES[QuantizedBlock.storage]


@pytest.mark.parametrize("partition", LAYOUTS)
@pytest.mark.parametrize(
    "parameters",
    [{}, {"l1_ratio": 1.0, "C": 0.1}, {"solver": "liblinear"}, {"C": np.inf}],
    ids=["L2", "L1", "coordinate descent", "unpenalized"],
)
def test_registered_storage_type_fits_and_predicts(quantized_problem, parameters, partition):
    X, X_dense, y = quantized_problem
    model = LogisticRegression(tol=1e-9, partition=partition, n_jobs=2, **parameters).fit(X, y)
    expected = LogisticRegression(tol=1e-9, **parameters).fit(X_dense, y)
    assert_same_fit(model, expected)
    assert_allclose(model.predict_proba(X), expected.predict_proba(X_dense), atol=1e-6)
    assert model.score(X, y) == expected.score(X_dense, y)


def test_registered_storage_type_supports_cross_validation(quantized_problem):
    X, X_dense, y = quantized_problem
    model, expected = (LogisticRegressionCV(Cs=3, cv=3, tol=1e-9).fit(x, y) for x in (X, X_dense))
    assert_same_fit(model, expected)


def test_registered_storage_type_can_be_read_from_disk(quantized_problem, tmp_path):
    X, X_dense, _ = quantized_problem
    matrix = BlockMatrix([[DiskBlock.from_block(as_block(X), str(tmp_path))]])
    assert_array_equal(matrix.matvec(np.ones((11, 1)))[:, 0], X_dense.sum(axis=1) + 1)


def test_checksum_is_independent_of_the_storage_type(quantized_problem):
    X, X_dense, _ = quantized_problem
    chunks = X, X_dense, scipy.sparse.csr_array(X_dense)
    assert len({as_block(chunk).hash_entries(3, 5) for chunk in chunks}) == 1


def test_mixed_storage_types_are_converted_to_the_last_registered():
    blocks = [as_block(np.eye(2)), as_block(scipy.sparse.coo_array(np.ones((2, 1))))]
    joined = concatenate_blocks(blocks, axis=1)
    assert joined.storage == CSR
    assert joined.to_dense().tolist() == [[1, 0, 1], [0, 1, 1]]


STORAGE_TEST = re.compile(
    r"is_?sparse|isspmatrix|sparray|spmatrix|toarray|todense|to_scipy_sparse"
    r"|\b(CSR|CsrBlock|DenseBlock|get_block_type|BLOCK_TYPES)\b"
    r"|storage\.name|storage (==|!=|is|in) |isinstance\(.*(csr_|DiskBlock)"
)


def find_storage_tests(source):
    """Return the lines of code, other than docstrings and comments, that test a storage type."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value = ast.Constant(None)
    # `sparsify` makes `coef_` sparse, which is unrelated to the storage of X.
    lines = (line for line in ast.unparse(tree).splitlines() if ".coef_" not in line)
    return [line.strip() for line in lines if STORAGE_TEST.search(line)]


def test_only_linalg_tests_the_storage_type():
    package = ROOT / "dist_logreg"
    matches = {
        path.relative_to(package).as_posix(): lines
        for path in package.rglob("*.py")
        if (lines := find_storage_tests(path.read_text(encoding="utf-8")))
    }
    assert "linalg/sparse.py" in matches
    assert not {name: lines for name, lines in matches.items() if not name.startswith("linalg/")}
