"""The part of a Gaussian prior that couples coefficients, and therefore the slices of θ.

`Objective` treats it like the loss: the slices' projections z are summed, as their logits are, and
each slice computes its own gradient from that sum.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csc_array

from dist_logreg.linalg.conversion import as_block
from dist_logreg.optimize.coefficient_options import GaussianPrior


@dataclass(frozen=True)
class PriorBlock:
    """½ (z − `origin`)ᵀ · `matrix` · (z − `origin`), for z = `projection` · θ."""

    projection: csc_array  # (m, columns + 1)
    origin: np.ndarray  # (m, K)
    matrix: np.ndarray  # (m, K, m, K)
    # (columns + 1, 2, K): each output's entries of the Hessian for (column, intercept) and for
    # (column, column).
    moments: np.ndarray

    @staticmethod
    def from_prior(prior: GaussianPrior) -> "PriorBlock":
        projection = csc_array(prior.projection)
        origin = projection @ prior.mean
        matrix = prior.block.reshape(*origin.shape, *origin.shape)
        return PriorBlock(projection, origin, matrix, _compute_moments(projection, matrix))

    def select_columns(self, indices: np.ndarray) -> "PriorBlock":
        rows = np.append(indices, len(self.moments) - 1)
        return replace(self, projection=self.projection[:, rows], moments=self.moments[rows])

    def compute_form(self, vector: np.ndarray) -> float:
        """Return vᵀ · `matrix` · v."""
        return float(np.vdot(vector, np.tensordot(self.matrix, vector)))

    def compute_value(self, z: np.ndarray) -> float:
        return self.compute_form(z - self.origin) / 2

    def evaluate_between(
        self, start: np.ndarray, end: np.ndarray, fractions: np.ndarray
    ) -> np.ndarray:
        return np.array([self.compute_value(start + f * (end - start)) for f in fractions])

    def compute_product(self, change: np.ndarray) -> np.ndarray:
        """Return the change of this slice's gradient for a `change` of z."""
        return self.projection.T @ np.tensordot(self.matrix, change)

    def shift_moments(self, shift: np.ndarray) -> np.ndarray:
        """Return `moments` for the columns x − `shift`, as `BlockMatrix.compute_moments` does."""
        moments, shift = self.moments.copy(), shift[:, None]
        moments[:-1, 0] -= shift * moments[-1, 0]
        moments[:-1, 1] -= shift * (moments[:-1, 0] + self.moments[:-1, 0])
        return moments

    def compute_hessian(self, shift: np.ndarray, outputs: Sequence[int]) -> np.ndarray:
        """Return the Hessian for (x − `shift`, 1) and `outputs`, ordered by output."""
        projection = self._shift_projection(shift)
        blocks = [
            [projection.T @ self.matrix[:, first, :, second] @ projection for second in outputs]
            for first in outputs
        ]
        return np.block(blocks)

    def compute_root(self, shift: np.ndarray, outputs: Sequence[int]) -> np.ndarray:
        """Return an R such that RᵀR is `compute_hessian`."""
        matrix = self.matrix.transpose(1, 0, 3, 2)[outputs][:, :, outputs]
        values, vectors = np.linalg.eigh(matrix.reshape(len(outputs) * len(self.origin), -1))
        root = (vectors * np.sqrt(np.maximum(values, 0))).T.reshape(-1, len(self.origin))
        return (root @ self._shift_projection(shift)).reshape(len(values), -1)

    def _shift_projection(self, shift: np.ndarray) -> np.ndarray:
        projection = as_block(self.projection).to_dense()
        projection[:, :-1] -= projection[:, -1:] * shift
        return projection


def _compute_moments(projection: csc_array, matrix: np.ndarray) -> np.ndarray:
    """Sum over the pairs of entries in each column, since `matrix` · `projection` is too large."""
    entries, by_output = projection.tocoo(), np.einsum("akbk->abk", matrix)
    membership = csc_array(
        (np.ones(entries.nnz), (np.arange(entries.nnz), entries.col)),
        shape=(entries.nnz, projection.shape[1]),
    )
    first, second = (membership @ membership.T).nonzero()
    products = by_output[entries.row[first], entries.row[second]]
    products *= (entries.data[first] * entries.data[second])[:, None]
    moments = np.zeros((projection.shape[1], 2, matrix.shape[1]))
    moments[:, 0] = projection.T @ (as_block(projection[:, [-1]]).to_dense()[:, 0] @ by_output)
    np.add.at(moments[:, 1], entries.col[first], products)
    return moments
