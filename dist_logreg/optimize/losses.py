"""The logistic and softmax losses, as functions of the (n, K) logits z.

They never see X or θ. h denotes the predicted probabilities, and y the indicators of the labels.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from operator import imul
from typing import ClassVar

import numpy as np

from dist_logreg._utils.thread_pool import get_thread_slices, map_row_slices, parallel_map
from dist_logreg.io.labels import Targets
from dist_logreg.linalg.residual_kernel import ResidualKernel
from dist_logreg.optimize import loss_kernels

_ALL_ROWS = slice(None)

# A class with zero weight has no finite optimal intercept, so it starts at this probability.
_MIN_CLASS_PROBABILITY = 1e-15


class _RowLoss(ABC):
    """A sum over the rows, whose derivatives are kernels that a fused pass can call."""

    @abstractmethod
    def bind_targets(self, targets: Targets) -> ResidualKernel:
        """Return the kernel that sums the loss, and maps logits to weight · (h − y)."""

    @abstractmethod
    def bind_curvature(self, curvature: np.ndarray) -> ResidualKernel:
        """Return the kernel that multiplies a change of each row's logits by that row's Hessian."""

    def evaluate_rows(
        self,
        logits: np.ndarray,
        targets: Targets,
        residuals: np.ndarray,
        row_slice: slice = _ALL_ROWS,
    ) -> float:
        """Return the summed loss, and write weight · (h − y) to `residuals`.

        `logits` and `residuals` hold only the rows in `row_slice`; `targets` holds all rows.
        """
        return _run_on_threads(self.bind_targets(targets), logits, residuals, row_slice.start or 0)

    def hessian_matvec(self, curvature: np.ndarray, change: np.ndarray) -> np.ndarray:
        _run_on_threads(self.bind_curvature(curvature), change, product := np.empty(change.shape))
        return product


@dataclass(frozen=True)
class LogisticLoss(_RowLoss):
    """K independent logistic losses: one for two classes, or one per class for one-vs-rest."""

    class_weights: np.ndarray  # (2, K): each output's weight for negative and for positive rows

    couples_classes: ClassVar[bool] = False
    # The maximum curvature over all logits, relative to the curvature at z = 0.
    peak_curvature: ClassVar[float] = 1.0

    @property
    def output_count(self) -> int:
        return self.class_weights.shape[1]

    def bind_targets(self, targets: Targets) -> ResidualKernel:
        if targets.proportions is not None:
            arguments = targets.proportions, targets.weights
            return ResidualKernel(loss_kernels.evaluate_binomial, arguments)
        arguments = targets.labels, targets.weights
        if self.output_count == 1:
            return ResidualKernel(loss_kernels.evaluate_binary, arguments)
        return ResidualKernel(loss_kernels.evaluate_one_vs_rest, (*arguments, self.class_weights))

    def bind_curvature(self, curvature: np.ndarray) -> ResidualKernel:
        arguments = (np.ascontiguousarray(curvature),)
        return ResidualKernel(loss_kernels.multiply_diagonal_hessian, arguments)

    def compute_curvature(self, logits: np.ndarray, targets: Targets) -> np.ndarray:
        """Return (n, K) values that define each row's Hessian: its diagonal, weight · h(1 − h)."""
        curvature = _compute_logistic_curvature(logits, targets.weights)
        if self.output_count > 1:
            curvature *= np.where(
                self._is_positive(targets), self.class_weights[1], self.class_weights[0]
            )
        return curvature

    def get_hessian_diagonal(self, curvature: np.ndarray) -> np.ndarray:
        return curvature

    def compute_gains(self, change: np.ndarray, targets: Targets) -> np.ndarray:
        """Return a `change` of the logits, signed so that positive favors the row's label.

        A row with both successes and failures cannot be separated, so any change counts against it.
        """
        gains = np.where(self._is_positive(targets), change, -change)
        if targets.proportions is None:
            return gains
        return np.where(_has_both_outcomes(targets.proportions), -np.abs(change), gains)

    def invert_gains(self, gains: np.ndarray, targets: Targets) -> np.ndarray:
        """Return the change of the logits that has the given `gains`; 0 where none has."""
        change = self.compute_gains(gains, targets)
        if targets.proportions is None:
            return change
        return np.where(_has_both_outcomes(targets.proportions), 0.0, change)

    def compute_null_intercept(self, class_weight_sums: np.ndarray) -> np.ndarray:
        """Return the optimal intercept of a model without features or offsets."""
        positive_rate = np.maximum(
            class_weight_sums / class_weight_sums.sum(), _MIN_CLASS_PROBABILITY
        )[-self.output_count :]
        negative_rate = np.maximum(1 - positive_rate, _MIN_CLASS_PROBABILITY)
        return np.log(
            positive_rate * self.class_weights[1] / (negative_rate * self.class_weights[0])
        )

    def center_outputs(self, theta: np.ndarray) -> np.ndarray:
        return theta

    def _is_positive(self, targets: Targets) -> np.ndarray:
        return targets.labels[:, None] == (
            1 if self.output_count == 1 else np.arange(self.output_count)
        )


class FoldedLogisticLoss(LogisticLoss):
    """One binary loss for each of K folds. `Targets.counts` is a row's multiplicity in each."""

    def __init__(self, fold_count: int) -> None:
        super().__init__(np.ones((2, fold_count)))

    def bind_targets(self, targets: Targets) -> ResidualKernel:
        assert targets.counts is not None
        if targets.proportions is not None:
            arguments = targets.proportions, targets.weights, targets.counts
            return ResidualKernel(loss_kernels.evaluate_folded_binomial, arguments)
        arguments = targets.labels, targets.weights, targets.counts
        return ResidualKernel(loss_kernels.evaluate_folded, arguments)

    def compute_curvature(self, logits: np.ndarray, targets: Targets) -> np.ndarray:
        assert targets.counts is not None
        curvature = _compute_logistic_curvature(logits, targets.weights)
        map_row_slices(imul, curvature, targets.counts)
        return curvature

    def compute_null_intercept(self, class_weight_sums: np.ndarray) -> np.ndarray:
        return np.full(self.output_count, np.log(class_weight_sums[1] / class_weight_sums[0]))


@dataclass(frozen=True)
class SoftmaxLoss(_RowLoss):
    """The multinomial loss. Its methods have the same meaning as those of `LogisticLoss`."""

    output_count: int

    couples_classes: ClassVar[bool] = True

    @property
    def peak_curvature(self) -> float:
        return self.output_count / 2

    def bind_targets(self, targets: Targets) -> ResidualKernel:
        return ResidualKernel(loss_kernels.evaluate_softmax, (targets.labels, targets.weights))

    def bind_curvature(self, curvature: np.ndarray) -> ResidualKernel:
        return ResidualKernel(loss_kernels.multiply_softmax_hessian, (curvature,))

    def compute_curvature(self, logits: np.ndarray, targets: Targets) -> np.ndarray:
        """Return a = weight · h. A row's Hessian is diag(a) − aaᵀ / Σa."""

        def fill_rows(scaled: np.ndarray, logits: np.ndarray, weights: np.ndarray) -> None:
            loss_kernels.exponentiate_shifted(logits, scaled)
            scaled *= (weights / _sum_outputs(scaled))[:, None]

        map_row_slices(fill_rows, curvature := np.empty_like(logits), logits, targets.weights)
        return curvature

    def get_hessian_diagonal(self, curvature: np.ndarray) -> np.ndarray:
        def fill_rows(diagonal: np.ndarray, curvature: np.ndarray) -> None:
            np.subtract(1, self.recover_probabilities(curvature, diagonal), diagonal)
            np.maximum(diagonal, np.finfo(float).eps, out=diagonal)
            diagonal *= curvature

        map_row_slices(fill_rows, diagonal := np.empty(curvature.shape), curvature)
        return diagonal

    def recover_probabilities(
        self, curvature: np.ndarray, out: np.ndarray | None = None
    ) -> np.ndarray:
        sums = np.maximum(_sum_outputs(curvature), np.finfo(float).tiny)
        return np.divide(curvature, sums[:, None], out)

    def compute_gains(self, change: np.ndarray, targets: Targets) -> np.ndarray:
        return np.take_along_axis(change, targets.labels[:, None], axis=1) - change

    def invert_gains(self, gains: np.ndarray, targets: Targets) -> np.ndarray:
        return -gains

    def compute_null_intercept(self, class_weight_sums: np.ndarray) -> np.ndarray:
        return self.center_outputs(
            np.log(np.maximum(class_weight_sums / class_weight_sums.sum(), _MIN_CLASS_PROBABILITY))
        )

    def center_outputs(self, theta: np.ndarray) -> np.ndarray:
        """Subtract the mean over the classes, to which the loss is invariant."""

        def center_rows(centered: np.ndarray, theta: np.ndarray) -> None:
            np.subtract(
                theta,
                (theta @ np.full(self.output_count, 1 / self.output_count))[..., None],
                centered,
            )

        map_row_slices(center_rows, centered := np.empty(theta.shape), theta)
        return centered


Loss = LogisticLoss | SoftmaxLoss


def compute_residuals(logits: np.ndarray, targets: Targets, loss: Loss) -> np.ndarray:
    """Return weight · (h − y), of shape (n, K)."""
    residuals = np.empty(logits.shape)
    loss.evaluate_rows(logits, targets, residuals)
    return residuals


def _run_on_threads(
    kernel: ResidualKernel, logits: np.ndarray, residuals: np.ndarray, first_row: int = 0
) -> float:
    logits = np.ascontiguousarray(logits)

    def run_slice(rows: slice) -> float:
        row_slice = slice(first_row + rows.start, first_row + rows.stop)
        return kernel(logits[rows], residuals[rows], row_slice)

    return sum(parallel_map(run_slice, get_thread_slices(len(logits), logits.size)))


def _compute_logistic_curvature(logits: np.ndarray, weights: np.ndarray) -> np.ndarray:
    def fill_rows(curvature: np.ndarray, logits: np.ndarray, weights: np.ndarray) -> None:
        loss_kernels.fill_logistic_curvature(logits.ravel(), curvature.ravel())
        curvature *= weights[:, None]

    map_row_slices(fill_rows, curvature := np.empty(logits.shape), logits, weights)
    return curvature


def _has_both_outcomes(proportions: np.ndarray) -> np.ndarray:
    return ((proportions > 0) & (proportions < 1))[:, None]


def _sum_outputs(values: np.ndarray) -> np.ndarray:
    # Several times faster than `sum(axis=1)` on short rows.
    return np.einsum("ik->i", values)
