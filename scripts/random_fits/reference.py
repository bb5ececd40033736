"""An independent optimum: a barrier method whose Newton steps come from a QR factorisation.

It shares no code with the trainer. scikit-learn's solvers stop early on many of these problems.
"""

import numpy as np
from scipy.linalg import qr, solve_triangular
from scipy.special import softmax

from .problems import RandomProblem

_MAX_NEWTON_STEPS = 400


def compute_objective(problem: RandomProblem, coef: np.ndarray, intercept: np.ndarray) -> float:
    """Return the objective divided by C, in extended precision. `coef` is (outputs, columns)."""
    coef = coef.astype(np.longdouble)
    l1, l2 = _get_strengths(problem)
    loss = _compute_loss(problem, problem.dense_X @ coef.T + intercept)
    return float(loss + np.sum(l1[:-1] * np.abs(coef) + l2[:-1] / 2 * np.square(coef)))


def find_optimum(problem: RandomProblem) -> tuple[np.ndarray, np.ndarray]:
    """Return the optimal `coef` and `intercept`."""
    X, fit_intercept = problem.dense_X, problem.parameters["fit_intercept"]
    medians = np.median(X, axis=0) * fit_intercept
    design = np.column_stack([X - medians, np.full(len(X), float(fit_intercept))])
    class_count = problem.y.max() + 1
    theta = np.zeros((class_count if class_count > 2 else 1, design.shape[1]))
    lower, upper = _get_bounds(problem)
    widths = np.minimum((upper - lower) / 2, 0.01 / np.maximum(np.abs(design).max(axis=0), 1e-9))
    theta += np.clip(0, lower + widths, upper - widths)
    # A barrier of weight μ leaves a gap of at most 2μ for each coefficient.
    exponents = range(2, 14, 2) if _get_strengths(problem)[0].any() else [12]
    if "lower_bounds" in problem.parameters:  # a smaller distance to a bound would be rounded
        exponents = range(0, 10, 2)
    for exponent in exponents:
        barrier = 10.0**-exponent * _compute_loss(problem, design @ theta.T) / theta.size
        tolerance = barrier * (1e-14 if exponent == exponents[-1] else 1e-2)
        theta = _run_newton(problem, design, theta, barrier, tolerance)
    return theta[:, :-1], theta[:, -1] - theta[:, :-1] @ medians


def _get_strengths(problem: RandomProblem) -> tuple[np.ndarray, np.ndarray]:
    """Return the L1 and L2 weights of each column and of the intercept."""
    C, ratio = problem.parameters["C"], problem.parameters["l1_ratio"]
    factors = np.append(problem.parameters.get("penalty_factor", np.ones(problem.X.shape[1])), 0)
    return factors * ratio / C, factors * (1 - ratio) / C


def _get_bounds(problem: RandomProblem) -> tuple[np.ndarray, np.ndarray]:
    infinity = np.full(problem.X.shape[1], np.inf)
    return (
        np.append(problem.parameters.get("lower_bounds", -infinity), -np.inf),
        np.append(problem.parameters.get("upper_bounds", infinity), np.inf),
    )


def _get_weights(problem: RandomProblem) -> np.ndarray:
    return np.ones(len(problem.y)) if problem.sample_weight is None else problem.sample_weight


def _expand_logits(logits: np.ndarray) -> np.ndarray:
    return logits if logits.shape[1] > 1 else np.hstack([np.zeros_like(logits), logits])


def _compute_loss(problem: RandomProblem, logits: np.ndarray) -> float:
    logits = _expand_logits(logits)
    relative_logits = logits - np.take_along_axis(logits, problem.y[:, None], axis=1)
    max_logits = relative_logits.max(axis=1)
    return _get_weights(problem) @ (
        max_logits + np.log(np.exp(relative_logits - max_logits[:, None]).sum(axis=1))
    )


def _run_newton(
    problem: RandomProblem, design: np.ndarray, theta: np.ndarray, barrier: float, tolerance: float
) -> np.ndarray:
    l1, l2 = _get_strengths(problem)
    weights, row_indices = _get_weights(problem), np.arange(len(design))
    minima, maxima = _get_bounds(problem)

    def compute_gradient(theta: np.ndarray) -> np.ndarray:
        residuals = softmax(_expand_logits(design @ theta.T), axis=1)
        # Compute h − 1 as minus the sum of the other probabilities, to avoid cancellation.
        residuals[row_indices, problem.y] = 0
        residuals[row_indices, problem.y] = -residuals.sum(axis=1)
        rates = l2 + l1**2 / (barrier + np.hypot(barrier, l1 * theta))
        repulsion = barrier / (maxima - theta) - barrier / (theta - minima)
        return (weights * residuals.T)[-len(theta) :] @ design + rates * theta + repulsion

    best_decrement, stalled_count = np.inf, 0
    for _ in range(_MAX_NEWTON_STEPS):
        smoothed = np.hypot(barrier, l1 * theta)
        curvature = l2 + l1**2 * barrier / (smoothed * (barrier + smoothed))
        curvature += barrier / (maxima - theta) ** 2 + barrier / (theta - minima) ** 2
        root = np.vstack([_compute_root(design, weights, theta), np.diag(curvature.ravel() ** 0.5)])
        step, decrement = _solve_normal_equations(root, compute_gradient(theta))
        stalled_count = (
            0 if decrement < best_decrement / 2 or decrement > barrier else stalled_count + 1
        )
        best_decrement = min(best_decrement, decrement) if decrement <= barrier else np.inf
        if decrement <= tolerance or stalled_count > 5:
            break
        distances = np.where(step > 0, maxima - theta, theta - minima)
        fraction = 1 / max(1, np.max(np.abs(step) / distances) / 0.99)  # stays within the bounds
        step, decrement = fraction * step, fraction * decrement
        # Bisect for a step length at which the derivative has increased but is still negative.
        lower, upper, length = 0.0, 1.0, 1.0
        for _ in range(120):
            directional_derivative = np.vdot(compute_gradient(theta + length * step), step)
            lower, upper = (length, upper) if directional_derivative <= 0 else (lower, length)
            if lower == 1 or -0.2 * decrement <= directional_derivative <= 0:
                break
            length = (lower + upper) / 2 if lower or upper == 1 else upper / 10
        if not lower:
            break
        theta = theta + lower * step
    return theta


def _compute_root(design: np.ndarray, weights: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """Return A such that AᵀA is the loss's Hessian.

    A has the row √(weight · hₖ) · (eₖ − h) ⊗ x for each sample x and class k.
    """
    probabilities = softmax(_expand_logits(design @ theta.T), axis=1)
    identity = np.eye(probabilities.shape[1])
    complements = probabilities @ (1 - identity)
    differences = np.where(identity, complements[..., None], -probabilities[:, None])
    roots = np.sqrt(weights[:, None] * probabilities)[..., None] * differences[..., -len(theta) :]
    return (roots[..., None] * design[:, None, None]).reshape(-1, theta.size)


def _solve_normal_equations(root: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the Newton step and the Newton decrement."""
    norms = np.linalg.norm(root, axis=0)
    norms[norms == 0] = 1
    upper, order = qr(qr(root / norms, mode="raw")[1], mode="r", pivoting=True)
    order = order[: np.count_nonzero(np.abs(upper.diagonal()) > 1e-12)]
    upper = upper[: len(order), : len(order)]
    whitened = solve_triangular(upper, (gradient.ravel() / norms)[order], trans="T")
    step = np.zeros(gradient.size)
    step[order] = -solve_triangular(upper, whitened) / norms[order]
    return step.reshape(gradient.shape), whitened @ whitened
