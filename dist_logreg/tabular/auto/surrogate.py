"""Fit a set of terms on the sample, with a Gaussian prior of its own variance for each.

The inverse of the Hessian gives each term's effective degrees of freedom, and preconditions the
fit. The fits are only precise enough to compare sets of terms.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from scipy import sparse

from dist_logreg._utils.jit import jit_kernel
from dist_logreg._utils.sampling import draw_rows
from dist_logreg.io.labels import Targets
from dist_logreg.linalg.blas import add_gram, factor_cholesky, invert_lower
from dist_logreg.optimize.losses import Loss
from dist_logreg.tabular.auto.term_matrix import TermMatrix

MAX_DENSE_TERM_WIDTH = 100  # a wider term is sparse, and gets only the diagonal of the Hessian
_MAX_DENSE_WIDTH = 1000
_HESSIAN_ROWS_PER_COLUMN, _MIN_HESSIAN_ROWS = 5, 2000
_JITTER = 1e-9  # relative to the diagonal; it outweighs the rounding of a singular Gram matrix
_TOLERANCE = 3e-4  # of the Newton decrement, relative to the objective
_MAX_ITERATIONS, _MAX_HALVINGS = 12, 30


def get_max_dense_width(output_count: int) -> int:
    """Return the size of the Hessian's blocks, at which their factorization has a fixed cost."""
    return int(_MAX_DENSE_WIDTH / output_count ** (1 / 3))


@dataclass(frozen=True, repr=False)
class Hessian:
    """Of the loss: for each output, a block for the dense columns and a diagonal for the others."""

    blocks: np.ndarray  # (K, dense columns, dense columns), lower triangles
    diagonal: np.ndarray  # (sparse columns, K)


@dataclass(frozen=True, repr=False)
class InverseHessian:
    inverse_factors: np.ndarray  # (K, dense columns, dense columns): L⁻¹, where LLᵀ is the block
    diagonal: np.ndarray  # (columns, K), of the inverse

    def multiply_vector(self, vector: np.ndarray) -> np.ndarray:
        factors, product = self.inverse_factors, self.diagonal * vector
        width = factors.shape[1]
        whitened = np.matvec(factors, np.ascontiguousarray(vector[:width].T))
        product[:width] = np.vecmat(whitened, factors).T
        return product


class Surrogate:
    """The likelihood of the terms `matrices`. Earlier terms get the full Hessian first.

    Attributes
    ----------
    slices : list of slice
        Each term's rows of θ, which has shape (columns, K).
    term_indices : ndarray
        The term of each row of θ.
    """

    def __init__(self, matrices: list[TermMatrix], targets: Targets, loss: Loss) -> None:
        self.targets, self.loss = targets, loss
        widths = np.array([matrix.width for matrix in matrices])
        is_dense = widths <= MAX_DENSE_TERM_WIDTH
        is_dense &= (widths * is_dense).cumsum() <= get_max_dense_width(loss.output_count)
        order = np.argsort(~is_dense, kind="stable")
        bounds = list(pairwise(accumulate(widths[order].tolist(), initial=0)))
        self.slices = [slice(*bounds[rank]) for rank in np.argsort(order)]
        self.term_indices = np.repeat(order, widths[order])
        self._dense_width = width = int(widths @ is_dense)
        self._cells = sparse.hstack([matrices[index].cells for index in order], format="csr")
        self._basis = sparse.block_diag([matrices[index].basis for index in order], format="csr")
        self._dense_basis = self._basis[:, :width]
        dense_cell_count = sum(matrices[index].basis.shape[0] for index in order[: is_dense.sum()])
        squares = self._cells.power(2)
        self._squared_norms = 1 + squares.sum(axis=1)
        self._squared_cells = squares[:, dense_cell_count:]
        self._squared_basis = self._basis[dense_cell_count:, width:].power(2)

    def compute_logits(self, theta: np.ndarray) -> np.ndarray:
        return self.targets.add_offset(self._cells @ (self._basis @ theta))

    def estimate_hessian(self, logits: np.ndarray) -> Hessian:
        """The dense blocks come from rows that are drawn by their curvature and their norm."""
        loss, width = self.loss, self._dense_width
        curvature = loss.get_hessian_diagonal(loss.compute_curvature(logits, self.targets))
        row_count = max(_MIN_HESSIAN_ROWS / loss.output_count, _HESSIAN_ROWS_PER_COLUMN * width)
        blocks = np.zeros((loss.output_count, width, width))
        for output in range(loss.output_count if width else 0):
            importance = curvature[:, output] * self._squared_norms
            row_indices, weights = draw_rows(importance, row_count / len(logits), seed=0)
            weights = weights / self._squared_norms[row_indices]
            add_gram(blocks[output], self._expand_rows(row_indices, weights))
        return Hessian(blocks, self._squared_basis.T @ (self._squared_cells.T @ curvature))

    def invert_hessian(self, hessian: Hessian, variances: np.ndarray) -> InverseHessian:
        """Add the penalty to `hessian`, and invert the sum."""
        precisions, width = 1 / variances[self.term_indices], self._dense_width
        factors = hessian.blocks.copy()
        for factor in factors if width else ():
            np.fill_diagonal(factor, factor.diagonal() * (1 + _JITTER) + precisions[:width])
            factor_cholesky(factor)
            invert_lower(factor)
        sparse_diagonal = 1 / (hessian.diagonal + precisions[width:, None])
        diagonal = np.vstack([np.einsum("kij,kij->jk", factors, factors), sparse_diagonal])
        return InverseHessian(factors, diagonal)

    def count_degrees_of_freedom(
        self, inverse: InverseHessian, variances: np.ndarray
    ) -> np.ndarray:
        """Return each term's effective number of coefficients."""
        fractions = 1 - inverse.diagonal / variances[self.term_indices, None]
        # Softmax has one output more than it can identify.
        identified = 1 - self.loss.couples_classes / self.loss.output_count
        return self.sum_by_term(fractions) * identified

    def sum_by_term(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.term_indices, values.sum(axis=1), len(self.slices))

    def minimize_objective(
        self, theta: np.ndarray, logits: np.ndarray, variances: np.ndarray, inverse: InverseHessian
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return θ and its logits after preconditioned nonlinear conjugate gradients."""
        loss, targets, precisions = self.loss, self.targets, 1 / variances[self.term_indices, None]
        residuals = np.empty(logits.shape)

        def evaluate_objective(theta: np.ndarray, logits: np.ndarray) -> float:
            penalty = float(np.vdot(theta, precisions * theta)) / 2
            return loss.evaluate_rows(logits, targets, residuals) + penalty

        value = evaluate_objective(theta, logits)
        direction = previous_gradient = np.zeros(theta.shape)
        previous_decrement = np.inf
        for _ in range(_MAX_ITERATIONS):
            gradient = self._basis.T @ (self._cells.T @ residuals) + precisions * theta
            step = loss.center_outputs(inverse.multiply_vector(gradient))
            if (decrement := float(np.vdot(gradient, step))) <= _TOLERANCE * value:
                break
            momentum = float(np.vdot(gradient - previous_gradient, step)) / previous_decrement
            direction = max(momentum, 0) * direction - step
            previous_gradient, previous_decrement = gradient, decrement
            change = self._cells @ (self._basis @ direction)
            product = loss.hessian_matvec(loss.compute_curvature(logits, targets), change)
            curvature = np.vdot(change, product) + np.vdot(direction, precisions * direction)
            size = -np.vdot(gradient, direction) / curvature
            for _ in range(_MAX_HALVINGS):
                trial = theta + size * direction, logits + size * change
                if (trial_value := evaluate_objective(*trial)) < value:
                    break
                size /= 2
            else:
                break
            (theta, logits), value = trial, trial_value
        return theta, logits

    def _expand_rows(self, row_indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the dense columns of these rows, each times the square root of its weight."""
        cells, basis = self._cells[row_indices], self._dense_basis
        rows = np.zeros((len(row_indices), self._dense_width))
        _multiply_sparse(
            (cells.indptr, cells.indices, cells.data),
            (basis.indptr, basis.indices, basis.data),
            np.sqrt(weights),
            rows,
        )
        return rows


@jit_kernel
def _multiply_sparse(
    left: tuple[np.ndarray, ...], right: tuple[np.ndarray, ...], scales: np.ndarray, out: np.ndarray
) -> None:
    """Add diag(`scales`) · `left` · `right` to `out`. SciPy would first build a sparse product."""
    left_pointers, left_indices, left_values = left
    right_pointers, right_indices, right_values = right
    for row in range(len(out)):
        for entry in range(left_pointers[row], left_pointers[row + 1]):
            cell, value = left_indices[entry], left_values[entry] * scales[row]
            for index in range(right_pointers[cell], right_pointers[cell + 1]):
                out[row, np.uint32(right_indices[index])] += value * right_values[index]
