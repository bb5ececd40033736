"""The knots and the columns of `ramps(x, n)`, from evenly spaced quantiles of x."""

import numpy as np

QUANTILE_INTERVAL_COUNT = 200
# The outer knots lie this fraction of an interval inside the range, so outliers do not set them.
_MARGIN = 0.25


def fit_ramps(quantiles: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the knots of at most `count` ramps, and each ramp's mean over `quantiles`.

    `quantiles` runs from the minimum to the maximum, which must differ.
    """
    knots, shares = np.unique(quantiles, return_counts=True)
    if len(knots) > count + 1:
        # Cap each value's share at that of one knot, or a column of mostly zeros would have few.
        descending = np.sort(shares)[::-1]
        remainders = len(quantiles) - descending.cumsum() + descending
        cap = (remainders[: count + 1] / np.arange(count + 1, 0, -1)).min()
        cumulative = np.minimum(shares, cap).cumsum()
        levels = (np.arange(count + 1) + _MARGIN) / (count + 2 * _MARGIN)
        knots = np.unique(knots[cumulative.searchsorted(levels * cumulative[-1])])
    return knots, evaluate_ramps(quantiles, knots, np.zeros(1)).mean(axis=1)


def evaluate_ramps(values: np.ndarray, knots: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Return the (ramps, rows) array. Centering separates a product from its main effects."""
    columns = values - knots[:-1, None]
    columns /= np.diff(knots)[:, None]
    columns.clip(0, 1, out=columns)
    columns -= centers[:, None]
    return columns
