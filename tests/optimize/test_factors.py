"""`Factor.solve`, against the explicit inverse of the matrix that it represents."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dist_logreg.optimize.losses import LogisticLoss, SoftmaxLoss
from dist_logreg.optimize.objective import ObjectiveConfig
from dist_logreg.optimize.penalties.elastic_net import ElasticNet
from dist_logreg.optimize.preconditioners.factors import Cholesky, Factor

COLUMN_COUNT, RIDGE = 6, 0.5


def add_matrices(factor, inverses, indices, rng):
    """Give each class a random matrix on `indices`, and write its inverse to `inverses`."""
    per_class = []
    for inverse in inverses:
        rows = rng.standard_normal((20, len(indices)))
        matrix = rows.T @ rows
        inverse[np.ix_(indices, indices)] = np.linalg.inv(matrix)
        scale = matrix.diagonal() ** -0.5
        per_class.append(Cholesky.from_matrix(matrix, scale, np.ones(len(indices)), 1e-13))
    core_indices = indices if len(indices) < COLUMN_COUNT else None
    return replace(factor, per_class=per_class, core_indices=core_indices)


@pytest.mark.parametrize("loss", [LogisticLoss(np.ones((2, k))) for k in (1, 3)] + [SoftmaxLoss(9)])
@pytest.mark.parametrize(
    ("matrix_columns", "has_gains"),
    [([], False), ([], True), ([1, 4], False), ([1, 4], True), (range(COLUMN_COUNT), False)],
)
def test_solve_matches_the_explicit_inverse(loss, matrix_columns, has_gains):
    rng, output_count = np.random.default_rng(0), loss.output_count
    gradient, means, diagonal = rng.random((3, COLUMN_COUNT + 1, output_count))
    factor = Factor(means := means[:-1], diagonal, 1 / diagonal[-1])
    inverses = np.array([np.diag(column) for column in diagonal[:-1].T])
    if matrix_columns:
        factor = add_matrices(factor, inverses, np.array(matrix_columns), rng)
    if has_gains:
        factor = replace(factor, row_sum_gains=rng.random(output_count))
        directions = diagonal[:-1] * means
        inverses += np.einsum("k,ik,jk->kij", factor.row_sum_gains, directions, directions)

    step, sums = factor.solve(gradient, ObjectiveConfig(loss, ElasticNet(0, RIDGE), True, 1))

    centered = gradient[:-1] - means * gradient[-1]
    coef = np.einsum("kij,jk->ik", inverses, centered)
    expected = np.vstack([coef, gradient[-1] * diagonal[-1] - (means * coef).sum(axis=0)])
    if loss.couples_classes:
        expected -= expected.mean(axis=1, keepdims=True)
    gap_bound = (centered**2).sum() / RIDGE + gradient[-1] ** 2 @ diagonal[-1]
    assert_allclose(step, expected, atol=1e-10)
    assert_allclose(sums, [np.vdot(gradient, expected), gap_bound, (gradient**2).sum(), 0])
