"""Average marginal effects on the probabilities, and their Jacobians for the delta method.

Probabilities p have a column for every class. Effects are reported for the second class of two,
or else for all. Derivatives are taken by the logits of the classes after the first.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from dist_logreg.io.labels import get_output_count


@dataclass(frozen=True, repr=False)
class EffectSums:
    """Weighted sums over rows, of 1, of some functions of the model, and of their derivatives."""

    weight: float
    values: np.ndarray
    jacobian: np.ndarray  # (functions, reported classes, classes − 1, d + 1), for (x, 1)

    def __add__(self, other: "EffectSums") -> "EffectSums":
        return EffectSums(
            self.weight + other.weight, self.values + other.values, self.jacobian + other.jacobian
        )


def merge_effect_sums(parts: Iterable[EffectSums]) -> EffectSums:
    """Add `parts`, and raise `ValueError` if they hold no weight."""
    first = next(parts := iter(parts), None)
    if not (first and (sums := sum(parts, first)).weight > 0):
        raise ValueError("marginal_effects needs a row with a weight above zero, but got none")
    return sums


def select_reported_classes(values: np.ndarray) -> np.ndarray:
    """Return the reported classes of `values`, which has all classes on its second axis."""
    return values[:, -get_output_count(values.shape[1]) :]


def compute_slopes(probabilities: np.ndarray) -> np.ndarray:
    """Return ∂p/∂z = diag(p) − ppᵀ, of shape (n, reported classes, classes − 1)."""
    identity = np.eye(probabilities.shape[1])[None, :, 1:]
    differences = select_reported_classes(identity) - probabilities[:, None, 1:]
    return select_reported_classes(probabilities)[..., None] * differences


def differentiate_along(
    probabilities: np.ndarray, direction: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the derivative of p along a `direction` of the logits, and that one's derivative by z.

    `direction` has the shape (n or 1, classes − 1). The results are (n, reported classes), and as
    for `compute_slopes`.
    """
    mean = np.einsum("ik,ik->i", probabilities[:, 1:], direction)
    changes = probabilities * (np.pad(direction, [(0, 0), (1, 0)]) - mean[:, None])
    identity = select_reported_classes(np.eye(probabilities.shape[1])[None, :, 1:])
    reported = select_reported_classes(changes)
    derivatives = reported[..., None] * (identity - probabilities[:, None, 1:])
    derivatives -= select_reported_classes(probabilities)[..., None] * changes[:, None, 1:]
    return reported, derivatives


def subtract_first_class(coef: np.ndarray) -> np.ndarray:
    """Return the (classes − 1, d) coefficients that the covariance describes."""
    return coef[1:] - coef[0] if len(coef) > 1 else coef
