"""What a fit imposes on individual coefficients: bounds, penalty factors and a prior."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array


@dataclass(frozen=True)
class GaussianPrior:
    """A quadratic that is added to the penalty, in the units of Σ weight · loss.

    For δ = θ − `mean` and z = `projection` · δ, it is ½ Σ `diagonal` · δ² + ½ zᵀ · `block` · z.
    Under softmax, `block` must be invariant to adding a constant to a row of z.
    """

    mean: np.ndarray  # (d + 1, K), with the intercept last
    diagonal: np.ndarray  # (d, K), nonnegative
    projection: csr_array  # (m, d + 1)
    block: np.ndarray  # (m · K, m · K), positive semi-definite, for z in row-major order


@dataclass(frozen=True)
class CoefficientOptions:
    """The arrays refer to the columns of X as they are fitted, which a table scales."""

    lower: np.ndarray | None = None  # (d, K)
    upper: np.ndarray | None = None  # (d, K)
    factors: np.ndarray | None = None  # (d,), which multiply each column's penalty
    prior: GaussianPrior | None = None
