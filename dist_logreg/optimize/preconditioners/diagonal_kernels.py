"""The product of a diagonal preconditioner with a gradient, in one pass over the coefficients."""

import numpy as np

from dist_logreg._utils.jit import jit_kernel
from dist_logreg._utils.thread_pool import map_row_slices

Array = np.ndarray


def apply_diagonal(
    gradient: Array,
    means: Array,
    inverse: Array,
    step: Array,
    intercept_gradient: Array,
    centers_classes: bool,
) -> tuple[Array, Array]:
    """Write `inverse` · (`gradient` − `means` · `intercept_gradient`) to `step`, all (columns, K).

    With `centers_classes`, each row's mean is then subtracted.

    Returns
    -------
    sums : ndarray of shape (3,)
        `gradient` · `step`, and the squared norms of the centered gradient and of `gradient`.
    mean_products : ndarray of shape (K,)
        `means` · `step` for each class, before the classes are centered.
    """

    def apply_to_rows(*arrays: Array) -> Array:
        if len(intercept_gradient) == 1:
            return np.array(_apply_single(*map(np.ravel, arrays), intercept_gradient[0]))
        mean_products = np.zeros(len(intercept_gradient))
        sums = _apply_multiple(*arrays, intercept_gradient, centers_classes, mean_products)
        return np.append(sums, mean_products)

    totals = sum(map_row_slices(apply_to_rows, gradient, means, inverse, step), np.zeros(1))
    return totals[:3], totals[3:]


@jit_kernel
def _apply_single(
    gradient: Array, means: Array, inverse: Array, step: Array, intercept_gradient: float
) -> tuple[float, float, float, float]:
    decrement = centered_squares = squares = mean_product = 0.0
    for j in range(len(step)):
        derivative, mean = gradient[j], means[j]
        centered = derivative - mean * intercept_gradient
        step[j] = change = centered * inverse[j]
        decrement += derivative * change
        centered_squares += centered * centered
        squares += derivative * derivative
        mean_product += mean * change
    return decrement, centered_squares, squares, mean_product


@jit_kernel
def _apply_multiple(
    gradient: Array,
    means: Array,
    inverse: Array,
    step: Array,
    intercept_gradient: Array,
    centers_classes: bool,
    mean_products: Array,
) -> tuple[float, float, float]:
    decrement = centered_squares = squares = 0.0
    class_count = step.shape[1]
    for j in range(len(step)):
        row_sum = 0.0
        for k in range(class_count):
            derivative, mean = gradient[j, k], means[j, k]
            centered = derivative - mean * intercept_gradient[k]
            step[j, k] = change = centered * inverse[j, k]
            centered_squares += centered * centered
            squares += derivative * derivative
            mean_products[k] += mean * change
            row_sum += change
        row_mean = row_sum / class_count if centers_classes else 0.0
        for k in range(class_count):
            step[j, k] -= row_mean
            decrement += gradient[j, k] * step[j, k]
    return decrement, centered_squares, squares
