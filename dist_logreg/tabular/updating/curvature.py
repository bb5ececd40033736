"""The Hessian of a model's loss over all of its training rows, in a size that is linear in d.

For changes δ of the coefficients and δ₀ of the intercept, let z = (δ[block_terms], δ₀ + centersᵀδ).
The quadratic form is zᵀ · block · z + Σ diagonal · δ². A term outside the block thus counts as its
center plus a deviation that is uncorrelated with every other term.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.linalg import lapack

# In coefficients, the intercept's included: up to the first size every term is in the block.
_MAX_FULL_SIZE, _MAX_BLOCK_SIZE = 256, 512
# Beyond that, only terms with this weighted variance are, such as levels in 2% of the rows.
_MIN_BLOCK_VARIANCE = 0.02
# A center is 0 unless it explains this fraction of the second moment, so rare levels store none.
_MIN_CENTER_FRACTION = 0.01
_PIVOT_TOLERANCE = 1e-12  # after scaling to a unit diagonal


@dataclass(frozen=True, repr=False)
class Curvature:
    """The curvature of Σ weight · loss for d terms, K outputs and m terms in the block.

    It is held as square roots, which makes float32 precise enough and any value semi-definite.

    Attributes
    ----------
    centers : ndarray of shape (d,)
        The mean of each term, weighted by the rows' curvature, or 0 where that is negligible.
    diagonal_root : float32 ndarray of shape (d, K)
        The square root of the diagonal. It is 0 for the terms in the block.
    block_terms : ndarray of shape (m,)
    block_root : float32 ndarray of shape ((m + 1) · K, (m + 1) · K)
        The upper Cholesky factor of the block, whose index is row · K + output.
    pivots : ndarray of shape ((m + 1) · K,)
        The index in the block of each column of `block_root`.
    gradient : float32 ndarray of shape (d, K), or None
        The loss's gradient at the model's coefficients. None if it is −coef / C, as under plain L2.
    class_totals : ndarray of shape (n_classes,), or None
        The classes' sums of sample weights, if `class_weight="balanced"` needs them.
    """

    centers: np.ndarray
    diagonal_root: np.ndarray
    block_terms: np.ndarray
    block_root: np.ndarray
    pivots: np.ndarray
    gradient: np.ndarray | None = None
    class_totals: np.ndarray | None = None

    @classmethod
    def from_block(
        cls, centers: np.ndarray, diagonal_root: np.ndarray, terms: np.ndarray, block: np.ndarray
    ) -> Self:
        """Factorize `block`, which replaces the rows `terms` of `diagonal_root`."""
        diagonal_root = diagonal_root.astype(np.float32)
        diagonal_root[terms] = 0
        scales = np.sqrt(block.diagonal().clip(0))
        divisors = np.where(scales > 0, scales, np.inf)
        upper, pivots, rank, _ = lapack.dpstrf(
            block / divisors / divisors[:, None], tol=_PIVOT_TOLERANCE
        )
        upper[rank:] = 0
        root = (np.triu(upper) * scales[pivots - 1]).astype(np.float32)
        return cls(centers, diagonal_root, terms, root, pivots.astype(np.int64) - 1)

    @property
    def output_count(self) -> int:
        return self.diagonal_root.shape[1]

    @cached_property
    def block(self) -> np.ndarray:
        root = self.block_root[:, np.argsort(self.pivots)].astype(float)
        return root.T @ root

    @property
    def intercept_curvature(self) -> np.ndarray:
        return self.block.diagonal()[-self.output_count :]

    def compute_moments(self, centers: np.ndarray) -> np.ndarray:
        """Return each term's (d, K) sums of curvature · (x − center)², about other `centers`."""
        terms, output_count = self.block_terms, self.output_count
        blocks = self.block.reshape(len(terms) + 1, output_count, -1, output_count)
        offsets = (self.centers - centers)[:, None]
        moments = np.square(self.diagonal_root, dtype=float)
        moments += offsets**2 * self.intercept_curvature
        moments[terms] += np.einsum("jkjk->jk", blocks)[:-1]
        moments[terms] += 2 * offsets[terms] * np.einsum("jkk->jk", blocks[:-1, :, -1])
        return moments.clip(0, out=moments)

    def compute_block(self, centers: np.ndarray, terms: np.ndarray) -> np.ndarray:
        """Return the block for other `centers` and `terms`."""
        selection = np.zeros((len(self.block_terms) + 1, len(terms) + 1))
        selection[:-1, :-1] = self.block_terms[:, None] == terms
        selection[-1] = np.append(self.centers[terms] - centers[terms], 1)
        transform = np.kron(selection, np.eye(self.output_count))
        diagonal = np.square(self.diagonal_root[terms], dtype=float)
        padded = np.append(diagonal, np.zeros(self.output_count))
        return transform.T @ self.block @ transform + np.diag(padded)

    def expand_terms(self, term_indices: np.ndarray, term_count: int) -> Self:
        """Move each term to its index among `term_count` terms. The others have no curvature."""
        return replace(
            self,
            centers=expand_rows(self.centers, term_indices, term_count),
            diagonal_root=expand_rows(self.diagonal_root, term_indices, term_count),
            block_terms=term_indices[self.block_terms],
            gradient=None
            if self.gradient is None
            else expand_rows(self.gradient, term_indices, term_count),
        )

    def scale_weights(self, factor: float) -> Self:
        """Return the curvature of the same rows with their weights multiplied by `factor`."""
        return replace(
            self,
            diagonal_root=self.diagonal_root * factor**0.5,
            block_root=self.block_root * factor**0.5,
            gradient=None if self.gradient is None else self.gradient * factor,
            class_totals=None if self.class_totals is None else self.class_totals * factor,
        )


def expand_rows(array: np.ndarray, indices: np.ndarray, length: int) -> np.ndarray:
    """Return `length` rows of zeros, except for those of `array` at `indices`."""
    expanded = np.zeros((length, *array.shape[1:]), array.dtype)
    expanded[indices] = array
    return expanded


def choose_centers(means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    return np.where(means**2 > _MIN_CENTER_FRACTION * (means**2 + variances), means, 0)


def choose_block_terms(variances: np.ndarray, output_count: int, max_count: int) -> np.ndarray:
    """Return the sorted indices of all terms if they are few, or else of up to `max_count`."""
    if (len(variances) + 1) * output_count <= _MAX_FULL_SIZE:
        return np.arange(len(variances))
    candidates = np.flatnonzero(variances >= _MIN_BLOCK_VARIANCE)
    count = max(0, min(max_count, _MAX_BLOCK_SIZE // output_count - 1))
    return np.sort(candidates[np.argsort(-variances[candidates], kind="stable")[:count]])


def pool_moments(parts: Sequence[Curvature]) -> tuple[np.ndarray, np.ndarray]:
    """Return the centers and the (d,) variances of the terms over the rows of all `parts`."""
    totals = [part.intercept_curvature.sum() for part in parts]
    total = max(sum(totals), np.finfo(float).tiny)
    means = np.dot(totals, [part.centers for part in parts]) / total
    variances = np.sum([part.compute_moments(means).sum(axis=1) for part in parts], axis=0) / total
    return choose_centers(means, variances), variances


def sum_curvatures(parts: Sequence[Curvature], centers: np.ndarray, terms: np.ndarray) -> Curvature:
    """Return the curvature of the rows of all `parts`, with a block for `terms`."""
    moments = np.sum([part.compute_moments(centers) for part in parts], axis=0)
    block = np.sum([part.compute_block(centers, terms) for part in parts], axis=0)
    return Curvature.from_block(centers, np.sqrt(moments), terms, block)
