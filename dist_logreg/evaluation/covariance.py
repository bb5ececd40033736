"""The covariance of the coefficients: the Fisher information, its inverse, and the score products.

The matrices cover every class except the first, which is the reference, and use the shifted
features u = (x − shift, 1). h is a row's vector of class probabilities.

The matrices thus parametrize the intercept at x = shift, but the model reports it at x = origin:
as the dot product of a class's parameters with `contrast` = (origin − shift, 1). Results per
coefficient have the shape (classes − 1, d + 1), with the intercept last.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack, solve_triangular

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.evaluation.inference import NULL_SPACE_TOLERANCE
from dist_logreg.evaluation.observations import split_weights_by_outcome
from dist_logreg.io.labels import Targets
from dist_logreg.optimize import link, losses
from dist_logreg.optimize.objective import Objective
from dist_logreg.optimize.preconditioners.row_sums import PairWeights, sum_outer_products

_PIVOT_TOLERANCE = 1e-11  # for the matrix after it is scaled to a unit diagonal


@dataclass(frozen=True)
class GeneralizedInverse:
    """A generalized inverse of the information matrix, by pivoted Cholesky factorization."""

    matrix: np.ndarray
    diagonal: np.ndarray  # of the information matrix, in the shape of the results
    null_space: np.ndarray  # (directions, classes − 1, d + 1); negligible entries are zero
    rank: int

    @staticmethod
    def from_information(information: np.ndarray, is_free: np.ndarray) -> "GeneralizedInverse":
        """Invert over the parameters in the mask `is_free`. `information` is overwritten."""
        shape, is_free = is_free.shape, is_free.ravel()
        diagonal = information.diagonal().copy()
        scale = np.where(diagonal > 0, diagonal, 1) ** -0.5
        information *= np.outer(scale * is_free, scale * is_free)
        upper, pivots, rank, _ = lapack.dpstrf(information, tol=_PIVOT_TOLERANCE, overwrite_a=True)
        independent, dependent = pivots[:rank] - 1, pivots[rank:] - 1
        inverse, null_space = np.zeros_like(information), np.zeros((len(scale), len(dependent)))
        null_space[dependent] = np.eye(len(dependent))
        if rank:
            null_space[independent] = -solve_triangular(upper[:rank, :rank], upper[:rank, rank:])
            triangle = np.triu(lapack.dpotri(upper[:rank, :rank])[0])
            inverse[np.ix_(independent, independent)] = triangle + np.triu(triangle, 1).T
        inverse *= np.outer(scale, scale)
        directions = null_space[:, is_free[dependent]].T
        directions = np.where(np.abs(directions) > NULL_SPACE_TOLERANCE, directions, 0) * scale
        return GeneralizedInverse(
            inverse, diagonal.reshape(shape), directions.reshape(-1, *shape), rank
        )

    def flag_unidentified(self, contrast: np.ndarray) -> np.ndarray:
        """Return the mask of the reported coefficients that can change with no effect on logits."""
        changes = np.abs(_apply_contrast(self.null_space, contrast))
        bounds = _apply_contrast(np.abs(self.null_space), np.abs(contrast))
        return (changes > NULL_SPACE_TOLERANCE * bounds).any(axis=0)


def compute_variances(
    covariance: np.ndarray, contrast: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """Return the variances of the reported coefficients."""
    variances = covariance.diagonal().reshape(shape).copy()
    variances[:, -1] = np.einsum("kikj->kij", covariance.reshape(shape * 2)) @ contrast @ contrast
    return variances


def _apply_contrast(parameters: np.ndarray, contrast: np.ndarray) -> np.ndarray:
    """Replace the intercept, which is last on the last axis, with the reported intercept."""
    return np.concatenate([parameters[..., :-1], parameters @ contrast[:, None]], axis=-1)


def compute_information_matrix(
    objective: Objective, logits: DistributedValue, shift: np.ndarray
) -> np.ndarray:
    """Return Σ weight · (diag(h) − hhᵀ) ⊗ uuᵀ."""
    weights = objective.coordinator.apply(compute_curvature_weights, logits, objective.targets)
    return _sum_over_rows(objective, weights, shift)


def sum_score_products(
    objective: Objective, logits: DistributedValue, counts: DistributedValue, shift: np.ndarray
) -> np.ndarray:
    """Return Σ rrᵀ ⊗ uuᵀ over the observations, where r is one's weighted residual h − y.

    `counts` is the result of `count_observations`.
    """
    weights = objective.coordinator.apply(
        _compute_residual_weights, logits, objective.targets, counts, objective.config.loss
    )
    return _sum_over_rows(objective, weights, shift)


def compute_score_residuals(logits: np.ndarray, targets: Targets, loss: losses.Loss) -> np.ndarray:
    """Return weight · (h − y), of shape (n, classes − 1)."""
    return losses.compute_residuals(logits, targets, loss)[:, int(loss.output_count > 1) :]


def compute_curvature_weights(logits: np.ndarray, targets: Targets) -> PairWeights:
    probabilities = link.compute_probabilities(logits, one_vs_rest=False)
    h = probabilities[:, 1:]
    weighted = h * targets.weights[:, None]
    return weighted * (probabilities[:, :1] if h.shape[1] == 1 else 1 - h), -weighted, h


def _compute_residual_weights(
    logits: np.ndarray, targets: Targets, counts: np.ndarray, loss: losses.Loss
) -> PairWeights:
    counts = np.where(counts, counts, 1)
    if targets.proportions is None:
        residuals = compute_score_residuals(logits, targets, loss)
        per_observation = residuals / counts
        return residuals * per_observation, residuals, per_observation
    # The summed residual of a row's failures is their weight · h; of its successes, · (h − 1).
    complements = link.compute_probabilities(logits, one_vs_rest=False)[:, ::-1]
    residuals = split_weights_by_outcome(targets.weights, targets.proportions) * complements
    squares = (residuals**2 / counts).sum(axis=1, keepdims=True)
    return squares, squares, squares  # only the diagonal is read


def _sum_over_rows(
    objective: Objective, weights: DistributedValue, shift: np.ndarray
) -> np.ndarray:
    outputs = range(max(objective.config.loss.output_count - 1, 1))
    return sum_outer_products(objective, weights, shift, outputs)
