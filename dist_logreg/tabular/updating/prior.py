"""The `GaussianPrior` that stands for a model's earlier rows in the objective of an update.

It is the second-order expansion of their loss at the old coefficients, gᵀδ + ½ δᵀHδ, up to a
constant. The ordinary penalty is added to it as in any fit, so that it is counted once, and also
applies to new terms. Under plain L2 the sum is ½ δᵀ(H + I / C)δ.
"""

import math

import numpy as np
from scipy.sparse import csr_array

from dist_logreg.optimize.coefficient_options import GaussianPrior
from dist_logreg.tabular.updating.curvature import Curvature

# H is singular, so these fractions of the penalty and of its diagonal are added to it.
_PENALTY_RIDGE, _DIAGONAL_RIDGE = 1e-3, 1e-9
# Without a penalty, a new level whose rows share one class would diverge. It gets a standard
# deviation of 10 logits.
_NEW_TERM_PRECISION = 0.01


def build_prior(
    curvature: Curvature, theta: np.ndarray, gradient: np.ndarray, C: float, is_softmax: bool
) -> GaussianPrior:
    """Return the quadratic with `curvature` whose (d, K) gradient at `theta` is `gradient`."""
    centers, terms, output_count = curvature.centers, curvature.block_terms, theta.shape[1]
    moments, block = curvature.compute_moments(centers), curvature.block
    diagonal = np.square(curvature.diagonal_root, dtype=float)
    diagonal += _PENALTY_RIDGE / C + _DIAGONAL_RIDGE * moments
    if math.inf == C:
        diagonal[moments == 0] = _NEW_TERM_PRECISION
    if is_softmax:  # sampling and rounding have disturbed the invariance to a common shift
        blocks = block.reshape(len(terms) + 1, output_count, -1, output_count)
        blocks = blocks - blocks.mean(axis=1, keepdims=True)
        block = (blocks - blocks.mean(axis=3, keepdims=True)).reshape(block.shape)

    # The minimum is at θ − H⁻¹g, and H is block-diagonal in the coordinates of z.
    step = np.vstack([gradient / diagonal, np.zeros(output_count)])
    if gradient.any():
        intercept_ridge = _DIAGONAL_RIDGE * curvature.intercept_curvature + np.finfo(float).eps
        matrix = block + np.diag(np.append(diagonal[terms], intercept_ridge))
        solution = np.linalg.solve(matrix, np.append(gradient[terms], step[-1]))
        step[np.append(terms, -1)] = solution.reshape(-1, output_count)
        step[-1] -= centers @ step[:-1]
    return GaussianPrior(theta - step, diagonal, _build_projection(centers, terms), block)


def _build_projection(centers: np.ndarray, terms: np.ndarray) -> csr_array:
    """Return the matrix that selects `terms`, and then the intercept at `centers`."""
    centered_terms = np.flatnonzero(centers)
    values = np.concatenate([np.ones(len(terms)), centers[centered_terms], [1]])
    indices = np.concatenate([terms, centered_terms, [len(centers)]])
    indptr = np.append(np.arange(len(terms) + 1), len(values))
    return csr_array((values, indices, indptr), (len(terms) + 1, len(centers) + 1))
