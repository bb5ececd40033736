"""The compiled loops of the losses, over the (n, K) logits z.

Those that take `first_row` are the functions of a `ResidualKernel`.
"""

import math

import numpy as np

from dist_logreg._utils.jit import exp_of_negative, jit_inline, jit_kernel, log1p_of_fraction

Array = np.ndarray

_TINY = np.finfo(float).tiny


@jit_inline
def _fill_odds(logits: Array, odds: Array) -> None:
    """Write exp(−|z|). In a loop of its own, the processor overlaps the series of several rows."""
    for index in range(len(logits)):
        odds[index] = exp_of_negative(-abs(logits[index]))


@jit_inline
def _compute_logistic_terms(logit: float, is_positive: bool) -> tuple[float, float]:
    return _compute_terms_from_odds(logit, exp_of_negative(-abs(logit)), is_positive)


@jit_inline
def _compute_terms_from_odds(logit: float, odds: float, is_positive: bool) -> tuple[float, float]:
    """Return the loss and h − y, each with full relative precision near zero."""
    sign = 1.0 if is_positive else -1.0
    signed_logit = sign * logit
    loss = log1p_of_fraction(odds) + (0.0 if signed_logit > 0 else -signed_logit)
    return loss, -sign * (odds if signed_logit > 0 else 1.0) / (1 + odds)


@jit_kernel
def evaluate_binary(
    logits: Array, residuals: Array, first_row: int, labels: Array, weights: Array
) -> float:
    labels, weights = labels[first_row:], weights[first_row:]
    flat_logits, flat_residuals = logits.reshape(-1), residuals.reshape(-1)
    _fill_odds(flat_logits, flat_residuals)
    loss_sum = 0.0
    for row in range(len(logits)):
        odds = flat_residuals[row]
        loss, residual = _compute_terms_from_odds(flat_logits[row], odds, labels[row] == 1)
        loss_sum += weights[row] * loss
        flat_residuals[row] = weights[row] * residual
    return loss_sum


@jit_kernel
def evaluate_folded(
    logits: Array, residuals: Array, first_row: int, labels: Array, weights: Array, counts: Array
) -> float:
    labels, weights, counts = labels[first_row:], weights[first_row:], counts[first_row:]
    # A row is too short to vectorize, so first store each logit's weight, signed by the label.
    for row in range(len(logits)):
        signed_weight = weights[row] * (2 * labels[row] - 1)
        for k in range(counts.shape[1]):
            residuals[row, k] = signed_weight * counts[row, k]
    flat_logits, flat_residuals, loss_sum = logits.reshape(-1), residuals.reshape(-1), 0.0
    for index in range(len(flat_logits)):
        weight = abs(flat_residuals[index])
        loss, residual = _compute_logistic_terms(flat_logits[index], flat_residuals[index] > 0)
        loss_sum += weight * loss
        flat_residuals[index] = weight * residual
    return loss_sum


@jit_inline
def _compute_binomial_terms(logit: float, proportion: float) -> tuple[float, float]:
    """Return `_compute_logistic_terms` averaged over trials, of which `proportion` succeed."""
    success_loss, success_residual = _compute_logistic_terms(logit, True)
    failure_loss, failure_residual = _compute_logistic_terms(logit, False)
    failures = 1 - proportion
    loss = proportion * success_loss + failures * failure_loss
    return loss, proportion * success_residual + failures * failure_residual


@jit_kernel
def evaluate_binomial(
    logits: Array, residuals: Array, first_row: int, proportions: Array, weights: Array
) -> float:
    proportions, weights = proportions[first_row:], weights[first_row:]
    flat_logits, flat_residuals = logits.reshape(-1), residuals.reshape(-1)
    loss_sum = 0.0
    for row in range(len(logits)):
        loss, residual = _compute_binomial_terms(flat_logits[row], proportions[row])
        loss_sum += weights[row] * loss
        flat_residuals[row] = weights[row] * residual
    return loss_sum


@jit_kernel
def evaluate_folded_binomial(
    logits: Array,
    residuals: Array,
    first_row: int,
    proportions: Array,
    weights: Array,
    counts: Array,
) -> float:
    proportions, weights, counts = proportions[first_row:], weights[first_row:], counts[first_row:]
    loss_sum = 0.0
    for row in range(len(logits)):
        for k in range(logits.shape[1]):
            loss, residual = _compute_binomial_terms(logits[row, k], proportions[row])
            weight = weights[row] * counts[row, k]
            loss_sum += weight * loss
            residuals[row, k] = weight * residual
    return loss_sum


@jit_kernel
def evaluate_one_vs_rest(
    logits: Array,
    residuals: Array,
    first_row: int,
    labels: Array,
    weights: Array,
    class_weights: Array,
) -> float:
    labels, weights, loss_sum = labels[first_row:], weights[first_row:], 0.0
    for row in range(len(logits)):
        label, row_weight = labels[row], weights[row]
        for k in range(logits.shape[1]):
            loss, residual = _compute_logistic_terms(logits[row, k], label == k)
            weight = row_weight * (class_weights[1, k] if label == k else class_weights[0, k])
            loss_sum += weight * loss
            residuals[row, k] = weight * residual
    return loss_sum


@jit_kernel
def fill_logistic_curvature(logits: Array, curvature: Array) -> None:
    """Write h(1 − h) to `curvature`. Both arrays are flat."""
    _fill_odds(logits, curvature)
    for index in range(len(logits)):
        odds = curvature[index]
        curvature[index] = odds / ((1 + odds) * (1 + odds))


@jit_kernel
def multiply_diagonal_hessian(
    change: Array, product: Array, first_row: int, curvature: Array
) -> float:
    flat_change, flat_product = change.reshape(-1), product.reshape(-1)
    flat_curvature = curvature.reshape(-1)[first_row * change.shape[1] :]
    for index in range(len(flat_change)):
        flat_product[index] = flat_curvature[index] * flat_change[index]
    return 0.0


@jit_kernel
def exponentiate_shifted(logits: Array, out: Array) -> None:
    """Write exp(z − max z) for each row to `out`."""
    for row in range(logits.shape[0]):
        row_max = logits[row, 0]
        for k in range(logits.shape[1]):
            row_max = max(row_max, logits[row, k])
        for k in range(logits.shape[1]):
            out[row, k] = logits[row, k] - row_max
    flat = out.reshape(out.size)
    for index in range(len(flat)):
        flat[index] = exp_of_negative(flat[index])


@jit_kernel
def evaluate_softmax(
    logits: Array, residuals: Array, first_row: int, labels: Array, weights: Array
) -> float:
    exponentiate_shifted(logits, residuals)
    labels, weights, loss_sum = labels[first_row:], weights[first_row:], 0.0
    for row in range(len(logits)):
        label = labels[row]
        label_term, residuals[row, label] = residuals[row, label], 0.0
        other_sum, max_difference = 0.0, 0.0
        for k in range(logits.shape[1]):
            other_sum += residuals[row, k]
            difference = logits[row, k] - logits[row, label]
            max_difference = max_difference if difference <= max_difference else difference
        # Using the sum over the other classes avoids cancellation where h is close to 1.
        log_sum = math.log1p(other_sum + label_term - 1 if max_difference else other_sum)
        loss_sum += weights[row] * (max_difference + log_sum)
        scale = weights[row] / (label_term + other_sum)
        for k in range(logits.shape[1]):
            residuals[row, k] *= scale
        residuals[row, label] = -other_sum * scale
    return loss_sum


@jit_kernel
def multiply_softmax_hessian(
    change: Array, product: Array, first_row: int, curvature: Array
) -> float:
    """Write (diag(a) − aaᵀ / Σa) · change to `product`, for each row's `curvature` a."""
    curvature = curvature[first_row:]
    for row in range(len(change)):
        curvature_sum, mean = 0.0, 0.0
        for k in range(change.shape[1]):
            curvature_sum += curvature[row, k]
        for k in range(change.shape[1]):
            mean += curvature[row, k] / max(curvature_sum, _TINY) * change[row, k]
        for k in range(change.shape[1]):
            product[row, k] = curvature[row, k] * (change[row, k] - mean)
    return 0.0
