"""The Gram matrix of a `CodedMatrix` X = D + S, for its dense columns D and the others S."""

from dataclasses import replace

import numpy as np

from dist_logreg.linalg import blas
from dist_logreg.linalg.coded_matrix import CodedMatrix
from dist_logreg.linalg.sparse import CsrBlock


def add_coded_gram(
    matrix: CodedMatrix, column_indices: np.ndarray | None, weights: np.ndarray, gram: np.ndarray
) -> None:
    """As `Block.add_gram` with no shift, for `column_indices` or for all columns.

    DᵀD is a BLAS call, so only the few entries of S are converted to CSR.
    """
    code_lines = [lines for lines in matrix.lines if not lines.is_dense]
    S = CsrBlock(replace(matrix, lines=code_lines).to_csr())
    S = S if column_indices is None else S.take_columns(column_indices)
    S.add_gram(weights, np.zeros(0), gram)
    columns, values = _select_dense_lines(matrix, column_indices)
    if not len(columns):
        return
    # Row j holds the products of column j with D, and the last row those of the intercept.
    # SciPy's product is about as fast as the CSR kernel, which a first fit would have to compile.
    weighted = np.multiply(values.T, weights[:, None], order="C")
    products = np.vstack([S.matrix.T @ weighted, values @ weights])
    blas.add_gram(dense_gram := np.zeros((len(columns),) * 2), values * np.sqrt(weights), True)
    products[columns] = dense_gram  # only the lower triangle, so each pair is counted once
    is_below = np.arange(len(gram))[:, None] >= columns
    gram[:, columns] += np.where(is_below, products, 0)
    gram[columns] += np.where(is_below, 0, products).T


def _select_dense_lines(
    matrix: CodedMatrix, column_indices: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each dense column among `column_indices`, and its values as a row."""
    if not (dense := [lines for lines in matrix.lines if lines.is_dense]):
        return np.empty(0, np.intp), np.empty((0, matrix.shape[0]))
    columns = np.concatenate([lines.starts for lines in dense]).astype(np.intp)
    values = np.vstack([lines.array for lines in dense])
    if column_indices is None:
        return columns, values
    _, selected, line_indices = np.intersect1d(column_indices, columns, return_indices=True)
    return selected, values[line_indices]
