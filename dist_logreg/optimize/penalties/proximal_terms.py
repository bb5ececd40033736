"""The non-smooth part of a penalty, as the proximal step sees it: an L1 term and bounds."""

from typing import Any, NamedTuple

import numpy as np

from dist_logreg._utils.jit import jit_inline


class ProximalTerms(NamedTuple):
    """Σ `l1` · |`coef` + p|, subject to `min_step` ≤ p ≤ `max_step`, as a function of a step p.

    The other arrays broadcast to the shape of `coef`. Bounds are relative to `coef`, because p
    reaches them exactly, whereas `coef` + p is rounded.
    """

    coef: np.ndarray
    l1: np.ndarray
    min_step: np.ndarray
    max_step: np.ndarray

    def select_entries(self, index: Any) -> "ProximalTerms":
        """Return the terms of `coef[index]`, as arrays of its shape."""
        shape = self.coef.shape
        return ProximalTerms(*(np.broadcast_to(array, shape)[index] for array in self))

    def find_support(self, step: np.ndarray | float = 0.0) -> np.ndarray:
        """Return a mask of the entries that `step` leaves neither at a bound nor at L1's kink."""
        is_smooth = (self.coef + step != 0) | (self.l1 == 0)
        return is_smooth & ((step > self.min_step) & (step < self.max_step))

    def compute_descent_rates(self, gradient: np.ndarray, step: np.ndarray) -> np.ndarray:
        """Return each entry's steepest feasible decrease at `step`, which is ≤ 0 if it is optimal.

        `gradient` is that of the smooth part.
        """
        value = self.coef + step
        upward = -gradient - np.where(value < 0, -self.l1, self.l1)
        downward = gradient - np.where(value > 0, -self.l1, self.l1)
        return np.maximum(upward * (step < self.max_step), downward * (step > self.min_step))


def flatten_outputs(
    array: np.ndarray, column_count: int, outputs: list[int], intercept_value: float = 0.0
) -> np.ndarray:
    """Concatenate the `outputs` of a broadcastable `array`, each followed by `intercept_value`."""
    rows = np.full((len(outputs), column_count + 1), intercept_value)
    rows[:, :-1] = array.T[outputs] if array.shape[1] > 1 else array.T
    return rows.ravel()


@jit_inline
def get_broadcast_entry(array: np.ndarray, row: int, column: int) -> float:
    """Index `array` as if its axes of length 1 were broadcast, with one compiled signature."""
    return array[min(row, array.shape[0] - 1), min(column, array.shape[1] - 1)]
