"""Arithmetic on one slice of a distributed vector, parallel over the threads of a process."""

from typing import Any

import numpy as np

from dist_logreg._utils.jit import as_read_only, jit_kernel
from dist_logreg._utils.thread_pool import map_row_slices

# Above this magnitude, the change of a logit is measured relative to the logit.
_LARGE_LOGIT = 1e4


def compute_dot(first: np.ndarray, second: np.ndarray) -> float:
    return float(sum(map_row_slices(np.vdot, first.ravel(), second.ravel())))


def compute_l1_norm(values: np.ndarray) -> float:
    return sum(map_row_slices(_sum_magnitudes, as_read_only(values.ravel())))


def compute_l1_change(start: np.ndarray, step: np.ndarray) -> float:
    """Return ‖`start` + `step`‖₁ − ‖`start`‖₁, without cancellation between the two norms."""
    arrays = as_read_only(start.ravel()), as_read_only(step.ravel())
    return sum(map_row_slices(_sum_magnitude_changes, *arrays))


def add_scaled(start: np.ndarray, length: float, direction: np.ndarray) -> np.ndarray:
    """Return `start` + `length` · `direction` as a new array."""

    def add_rows(end: np.ndarray, start: np.ndarray, direction: np.ndarray) -> None:
        np.add(start, direction if length == 1 else np.multiply(direction, length, end), end)

    map_row_slices(add_rows, end := np.empty_like(direction), start, direction)
    return end


def compute_max_change(logits: np.ndarray, previous: np.ndarray) -> float:
    """Return the largest absolute difference between two arrays of logits, or NaN."""
    # Python's `max` would ignore a NaN from any thread but the first.
    return float(np.max(map_row_slices(_find_max_change, logits.ravel(), previous.ravel())))


@jit_kernel
def _sum_magnitudes(values: np.ndarray) -> float:
    total = 0.0
    for index in range(len(values)):
        total += abs(values[index])
    return total


@jit_kernel
def _sum_magnitude_changes(start: np.ndarray, step: np.ndarray) -> float:
    total = 0.0
    for index in range(len(start)):
        before, after = abs(start[index]), abs(start[index] + step[index])
        # The selection stops the compiler from reassociating this into a difference of two sums.
        total += after - before if after != before else 0.0
    return total


@jit_kernel
def _find_max_change(logits: np.ndarray, previous: np.ndarray) -> float:
    # Nonnegative floats sort like their bit patterns, with NaN last. An integer maximum vectorizes.
    max_bits: Any = 0
    for index in range(len(logits)):
        change = (logits[index] - previous[index]) / max(1.0, abs(logits[index]) / _LARGE_LOGIT)
        max_bits = max(max_bits, np.float64(abs(change)).view(np.int64))
    return np.int64(max_bits).view(np.float64)
