"""Compare bounded fits with glum's, and with our own unconstrained fit.

python scripts/run.py scripts/benchmark_bounds.py [--rows N] [--columns D] [--correlation R]

Half of the coefficients are bounded below by 0, and about half of those bounds are active. Each
system is timed with its default tolerance, after a small warm-up fit. Errors are relative to glum's
fit with a tight tolerance.
"""

import argparse
import time
from functools import partial

import numpy as np
from glum import GeneralizedLinearRegressor
from scipy.special import expit

from dist_logreg import LogisticRegression

WARM_UP_ROWS, REPEAT_COUNT = 2000, 3


def make_data(
    row_count: int, column_count: int, correlation: float
) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, column_count))
    X *= (1 - correlation) ** 0.5
    X += correlation**0.5 * rng.standard_normal((row_count, 1))
    logits = X @ rng.standard_normal(column_count)
    return X, rng.binomial(1, expit(2 * logits / logits.std()))


def fit_ours(X: np.ndarray, y: np.ndarray, lower_bounds: np.ndarray | None) -> np.ndarray:
    return LogisticRegression(lower_bounds=lower_bounds).fit(X, y).coef_[0]


def fit_glum(
    X: np.ndarray, y: np.ndarray, lower_bounds: np.ndarray, **options: float
) -> np.ndarray:
    """glum averages the loss, so its `alpha` is 1 / (C · rows)."""
    model = GeneralizedLinearRegressor(
        family="binomial", alpha=1 / len(y), l1_ratio=0, lower_bounds=lower_bounds, **options
    )
    return model.fit(X, y).coef_


def run_benchmark() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--columns", type=int, default=100)
    parser.add_argument("--correlation", type=float, default=0.3)
    arguments = parser.parse_args()
    X, y = make_data(arguments.rows, arguments.columns, arguments.correlation)
    lower_bounds = np.where(np.arange(arguments.columns) % 2, 0, -np.inf)
    optimum = fit_glum(X, y, lower_bounds, gradient_tol=1e-8)
    systems = {
        "dist-logreg, bounded": partial(fit_ours, lower_bounds=lower_bounds),
        "dist-logreg, unconstrained": partial(fit_ours, lower_bounds=None),
        "glum, bounded": partial(fit_glum, lower_bounds=lower_bounds),
    }
    for name, fit_model in systems.items():
        fit_model(X[:WARM_UP_ROWS], y[:WARM_UP_ROWS])
        timings = []
        for _ in range(REPEAT_COUNT):
            start_time, start_cpu_time = time.perf_counter(), time.process_time()
            coef = fit_model(X, y)
            timings.append((time.perf_counter() - start_time, time.process_time() - start_cpu_time))
        seconds, cpu_seconds = np.median(timings, axis=0)
        error = f", error {np.abs(coef - optimum).max():.1e}" if "bounded" in name else ""
        print(f"{name}: {seconds:.2f} s, {cpu_seconds:.2f} CPU s{error}")


if __name__ == "__main__":
    run_benchmark()
