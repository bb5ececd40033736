"""An independent minimizer for bounds, penalty factors and priors, and random problems for it."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit, logsumexp, softmax

from dist_logreg.optimize.coefficient_options import GaussianPrior


@dataclass
class ReferenceProblem:
    """θ has shape (d + 1, K). `lower` and `upper` have shape (d, K)."""

    X: np.ndarray
    y: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    factors: np.ndarray
    C: float = 1.0
    l1_ratio: float = 0.0
    is_softmax: bool = False
    fit_intercept: bool = True
    prior: GaussianPrior | None = None

    def get_estimator_options(self):
        return {
            "C": self.C,
            "l1_ratio": self.l1_ratio,
            "fit_intercept": self.fit_intercept,
            "multi_class": "multinomial" if self.is_softmax or self.lower.shape[1] == 1 else "ovr",
            "lower_bounds": self.lower.T,
            "upper_bounds": self.upper.T,
            "penalty_factor": self.factors,
        }

    def evaluate_smooth(self, theta):
        """Return the value and the gradient of the objective without its L1 term."""
        logits = self.X @ theta[:-1] + theta[-1]
        output_count = theta.shape[1]
        indicators = np.eye(max(output_count, 2))[self.y][:, -output_count:]
        if self.is_softmax:
            losses = logsumexp(logits - np.sum(logits * indicators, axis=1)[:, None], axis=1)
            residuals = softmax(logits, axis=1) - indicators
        else:
            losses = np.logaddexp(0, (1 - 2 * indicators) * logits)
            residuals = expit(logits) - indicators
        ridge = (1 - self.l1_ratio) / self.C * self.factors[:, None] * theta[:-1]
        value = losses.sum() + np.vdot(ridge, theta[:-1]) / 2
        gradient = np.vstack([self.X.T @ residuals + ridge, residuals.sum(axis=0)])
        if prior := self.prior:
            offsets = theta - prior.mean
            z = prior.projection @ offsets
            product = prior.projection.T @ (prior.block @ z.ravel()).reshape(z.shape)
            product[:-1] += prior.diagonal * offsets[:-1]
            value, gradient = value + np.vdot(product, offsets) / 2, gradient + product
        return value, gradient

    def compute_objective(self, theta):
        l1_term = self.l1_ratio / self.C * self.factors @ np.abs(theta[:-1]).sum(axis=1)
        return self.evaluate_smooth(theta)[0] + l1_term

    def find_optimum(self, start=None):
        """Run L-BFGS-B on the positive and negative parts of θ, where the L1 term is linear."""
        limit = np.full(self.lower.shape[1], np.inf if self.fit_intercept else 0)
        lower, upper = np.vstack([self.lower, -limit]), np.vstack([self.upper, limit])
        l1 = np.append(self.l1_ratio / self.C * self.factors, 0)[:, None]

        def evaluate_parts(flat_parts):
            positive, negative = flat_parts.reshape(2, *lower.shape)
            value, gradient = self.evaluate_smooth(positive - negative)
            return value + np.sum(l1 * (positive + negative)), np.ravel(
                [l1 + gradient, l1 - gradient]
            )

        start = np.clip(0 if start is None else start, lower, upper)
        parts, minima, maxima = (
            np.maximum(pair, 0).ravel()
            for pair in ([start, -start], [lower, -upper], [upper, -lower])
        )
        options = {"ftol": 1e-15, "gtol": 1e-10, "maxiter": 5000, "maxcor": 30}
        bounds = np.column_stack([minima, maxima])
        result = minimize(evaluate_parts, parts, jac=True, bounds=bounds, options=options)
        return np.subtract(*result.x.reshape(2, *lower.shape))

    def compute_gap(self, theta):
        """Return the relative gap of `theta`. The search starts there, so it can only descend."""
        optimum = self.compute_objective(self.find_optimum(theta))
        return self.compute_objective(theta) / optimum - 1


def get_theta(model):
    return np.vstack([model.coef_.T, model.intercept_])


def draw_problem(seed, row_count=200, column_count=8):
    """Return correlated columns with every kind of bound and factor, and a finite optimum."""
    rng = np.random.default_rng(seed)
    class_count = rng.choice([2, 2, 3])
    shape = column_count, 1 if class_count == 2 else class_count
    X = rng.standard_normal((row_count, column_count))
    X += rng.choice([0, 1, 5]) * rng.standard_normal((row_count, 1)) + rng.choice([0, 3])
    X *= rng.random(X.shape) < rng.choice([0.4, 1])
    logits = X @ rng.standard_normal((column_count, class_count))
    y = np.argmax((logits - logits.mean(0)) / logits.std(0) + rng.gumbel(size=logits.shape), axis=1)
    intervals = np.array(
        [
            [-np.inf, np.inf],
            [0, np.inf],
            [-np.inf, 0],
            [-0.1, 0.3],
            [0.1, np.inf],
            [-0.7, -0.2],
            [0.3, 0.3],
            [0, 0],
        ]
    )
    probabilities = np.array([rng.choice([1, 4, 40]), 2, 2, 1, 0.3, 0.3, 0.3, 0.3])
    kinds = rng.choice(len(intervals), shape, p=probabilities / probabilities.sum())
    lower, upper = intervals[kinds if rng.random() < 0.5 else kinds[:, [0] * shape[1]]].transpose(
        2, 0, 1
    )
    factors = rng.choice([1, 1, 0.2, 7], column_count) ** rng.integers(2)
    factors[rng.choice(column_count, rng.integers(3))] = 0
    is_narrow = row_count >= 20 * column_count
    return ReferenceProblem(
        X,
        y,
        lower,
        upper,
        factors,
        C=rng.choice([0.01, 1, 100, np.inf] if is_narrow else [0.03, 1]),
        l1_ratio=rng.choice([0, 0, 0.5, 1]),
        is_softmax=class_count > 2 and rng.random() < 0.7,
        fit_intercept=bool(rng.random() < 0.8),
    )


def draw_prior(problem, seed):
    """Return a matrix on some columns and the intercept, a diagonal on others, and one new one."""
    rng = np.random.default_rng(seed)
    column_count, output_count = problem.lower.shape
    block_count = rng.integers(min(column_count, 20))
    projection = np.eye(block_count + 1, column_count + 1)
    projection[-1] = np.append(problem.X.mean(axis=0), 1)
    projection[-1, -2] = 0
    diagonal = rng.uniform(1, 100, (column_count, output_count))
    diagonal[:block_count] = diagonal[-1] = 0
    root = rng.standard_normal((200, block_count + 1, output_count)) + rng.standard_normal(
        (200, 1, 1)
    )
    if problem.is_softmax:
        root -= root.mean(axis=2, keepdims=True)
    root = root.reshape(len(root), -1)
    mean = 0.3 * rng.standard_normal((column_count + 1, output_count))
    return GaussianPrior(mean, diagonal, sparse.csr_array(projection), root.T @ root)
