"""What the objective, the solvers and the convergence certificate require of a penalty."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Flag
from functools import cached_property

import numpy as np

from dist_logreg.optimize.penalties.proximal_terms import ProximalTerms
from dist_logreg.optimize.vectors import compute_dot, compute_l1_change

_NO_LOWER_BOUND, _NO_UPPER_BOUND = np.full((1, 1), -np.inf), np.full((1, 1), np.inf)


class PenaltyTerm(Flag):
    """The kinds of term in a penalty. Each solver declares the kinds that it supports.

    A new kind is therefore refused by every solver until it is added there.
    """

    NONE = 0
    L2 = 1  # exactly l2 / 2 · ‖w‖²
    L1 = 2
    # Any other convex quadratic, such as a prior with a nonzero mean. It disables the shortcuts
    # that assume L2: column subsets, one-hot centering and the row-space start.
    QUADRATIC = 4
    # The kinds that differ between columns. They disable the same shortcuts where necessary.
    BOUNDS = 8
    FACTORS = 16
    PRIOR = 32
    COLUMNWISE = BOUNDS | FACTORS | PRIOR


@dataclass(frozen=True, eq=False)
class Penalty(ABC):
    """P(w) = Q(w) + l1 · ‖w‖₁, where Q is a nonnegative convex quadratic.

    Each method receives one slice of θ, of shape (columns + 1, K), and may run on a worker. P must
    be the sum of its values on the slices, and must ignore their last row, the intercept.

    The convergence certificate does not see Q's Hessian. It replaces Q by the lower bound
    Q(w) + ∇Q(w)ᵀp + l2 / 2 · ‖p‖², so an `l2` above Q's smallest eigenvalue makes it accept wrong
    results, and one far below makes it slow or inconclusive. Separation is checked only if
    `is_coercive` is false.

    Attributes
    ----------
    l1 : float
        The weight of the L1 term.
    l2 : float
        A lower bound on the eigenvalues of Q's Hessian. Preconditioners use it as Q's curvature.
    """

    l1: float
    l2: float

    def __bool__(self) -> bool:
        return bool(self.terms)

    @property
    @abstractmethod
    def terms(self) -> PenaltyTerm:
        """The kinds of term that are present."""

    @property
    def strengths(self) -> tuple[float, float]:
        """The weights of the L1 and L2 terms, which identify a penalty along a path."""
        return self.l1, self.l2

    @property
    def is_coercive(self) -> bool:
        """Whether P grows without limit in every feasible direction of the coefficients."""
        return bool(self)

    @cached_property
    def requires_proximal_steps(self) -> bool:
        return bool(self.terms & (PenaltyTerm.L1 | PenaltyTerm.COLUMNWISE))

    @abstractmethod
    def compute_value(self, theta: np.ndarray) -> float:
        """Return P at `theta`."""

    @abstractmethod
    def add_gradient(self, gradient: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """Return `gradient` + ∇Q(`theta`) as a new array. The L1 term is not included."""

    @abstractmethod
    def add_hessian_product(self, product: np.ndarray, step: np.ndarray) -> np.ndarray:
        """Return `product` + ∇²Q · `step` as a new array."""

    @abstractmethod
    def center_outputs(self, theta: np.ndarray) -> np.ndarray:
        """Add to each row of `theta` the constant that minimizes P. Softmax is invariant to it."""

    def evaluate_between(
        self, start: np.ndarray, end: np.ndarray, fractions: np.ndarray
    ) -> np.ndarray:
        """Return P at `start` + f · (`end` − `start`) for each f in `fractions`."""
        return np.array([self.compute_value(start + f * (end - start)) for f in fractions])

    def compute_directional_derivative(
        self, gradient: np.ndarray, theta: np.ndarray, step: np.ndarray
    ) -> float:
        """Return gradientᵀstep plus the exact change of the L1 term from `theta` over `step`."""
        change = compute_dot(gradient, step)
        if self.l1:
            change += self.l1 * compute_l1_change(theta[:-1], step[:-1])
        return change

    def get_curvature(self) -> np.ndarray:
        """Return `l2` for each coefficient, as a 2-D array that broadcasts to their shape."""
        return np.full((1, 1), self.l2, float)

    def get_proximal_terms(self, theta: np.ndarray) -> ProximalTerms:
        l1 = np.full((1, 1), self.l1, float)
        return ProximalTerms(theta[:-1], l1, _NO_LOWER_BOUND, _NO_UPPER_BOUND)

    def scale_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Return |`gradient`| on the scale of `l1`. A zero coefficient is optimal up to `l1`."""
        return np.abs(gradient[:-1])

    def project_theta(self, theta: np.ndarray) -> np.ndarray:
        """Return the nearest θ that satisfies the bounds."""
        return theta

    def mask_direction(self, direction: np.ndarray) -> np.ndarray:
        """Zero the coefficients of `direction` along which P is not constant without limit."""
        return direction

    def apply_prox(self, theta: np.ndarray, step_size: float) -> np.ndarray:
        """Apply the proximal operator: soft-threshold by `step_size` · l1, and clip."""
        if self.l1:
            threshold, theta = self.get_proximal_terms(theta).l1 * step_size, theta.copy()
            theta[:-1] -= np.clip(theta[:-1], -threshold, threshold)
        return self.project_theta(theta)
