"""The definition of the objective without the data, and its operations on one slice of θ."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dist_logreg.optimize.losses import Loss
from dist_logreg.optimize.penalties.base import Penalty
from dist_logreg.optimize.penalties.columnwise import ColumnwisePenalty
from dist_logreg.optimize.penalties.prior_block import PriorBlock


@dataclass(frozen=True)
class ObjectiveConfig:
    """The loss and the penalty. `z` is the sum of `project_on_prior` over all slices, or None."""

    loss: Loss
    penalty: Penalty
    fit_intercept: bool
    slice_count: int

    @cached_property
    def prior_block(self) -> PriorBlock | None:
        return self.penalty.block if isinstance(self.penalty, ColumnwisePenalty) else None

    def select_columns(self, indices: np.ndarray) -> "ObjectiveConfig":
        assert isinstance(self.penalty, ColumnwisePenalty)
        return replace(self, penalty=self.penalty.select_columns(indices))

    def project_theta(self, theta: np.ndarray) -> np.ndarray:
        return self.penalty.project_theta(theta)

    def mask_direction(self, direction: np.ndarray) -> np.ndarray:
        return self.penalty.mask_direction(direction)

    def project_on_prior(self, theta: np.ndarray) -> np.ndarray:
        assert self.prior_block
        return self.prior_block.projection @ theta

    def compute_penalty(self, theta: np.ndarray) -> float:
        return self.penalty.compute_value(theta)

    def evaluate_between(
        self, start: np.ndarray, end: np.ndarray, fractions: np.ndarray
    ) -> np.ndarray:
        return self.penalty.evaluate_between(start, end, fractions)

    def add_values(self, loss: float, penalty: float, z: np.ndarray | None) -> float:
        """Return the objective's value, from the sums over all slices."""
        block = self.prior_block
        return loss + penalty + (block.compute_value(z) if block and z is not None else 0.0)

    def add_penalty_gradient(
        self, loss_gradient: np.ndarray, theta: np.ndarray, z: np.ndarray | None = None
    ) -> np.ndarray:
        gradient = self.penalty.add_gradient(loss_gradient, theta)
        if block := self.prior_block:
            gradient += block.compute_product(z - block.origin)
        return self._mask_intercept(gradient)

    def add_penalty_curvature(
        self, loss_product: np.ndarray, step: np.ndarray, z: np.ndarray | None
    ) -> np.ndarray:
        product = self.penalty.add_hessian_product(loss_product, step)
        if (block := self.prior_block) and z is not None:
            product += block.compute_product(z)
        return self._mask_intercept(product)

    def convert_to_step(self, gradient: np.ndarray) -> np.ndarray:
        """Return `gradient` as a change of θ, by dividing its last row among the slices."""
        step = gradient.copy()
        step[-1] /= self.slice_count
        return step

    def center_coefficients(self, theta: np.ndarray) -> np.ndarray:
        """Among the θ that give the same softmax probabilities, return the least penalized."""
        return self.penalty.center_outputs(theta) if self.loss.couples_classes else theta

    def center_step(self, theta: np.ndarray, step: np.ndarray) -> np.ndarray:
        """Adjust `step` so that `theta` + `step` is centered as by `center_coefficients`."""
        return self.center_coefficients(theta + step) - theta if self.loss.couples_classes else step

    def _mask_intercept(self, gradient: np.ndarray) -> np.ndarray:
        if not self.fit_intercept:
            gradient[-1] = 0
        return gradient
