"""Time a fit with cluster-robust standard errors against statsmodels', from arrays to the errors.

python scripts/run.py scripts/benchmark_clustered.py [--rows N] [--columns N] [--clusters N]
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import statsmodels.api as sm

from dist_logreg import LogisticRegression


def measure_fit(name: str, fit: Callable[[], np.ndarray], repeats: int) -> tuple[float, np.ndarray]:
    """Return the median seconds of `fit`, and its standard errors."""
    timings = []
    for _ in range(repeats):
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        errors = fit()
        timings.append((time.perf_counter() - start_time, time.process_time() - start_cpu_time))
    seconds, cpu_seconds = map(statistics.median, zip(*timings, strict=True))
    print(f"{name}: {seconds:.2f} s, {cpu_seconds:.2f} s of CPU", flush=True)
    return seconds, errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--columns", type=int, default=100)
    parser.add_argument("--clusters", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    X = rng.standard_normal((arguments.rows, arguments.columns))
    groups = rng.integers(arguments.clusters, size=arguments.rows)  # in no order
    logits = X @ rng.normal(0, arguments.columns**-0.5, arguments.columns)
    logits += rng.standard_normal(arguments.clusters)[groups]
    y = (logits + rng.logistic(size=arguments.rows) > 0).astype(int)
    design = np.column_stack([np.ones(len(y)), X])  # not timed

    def fit_model() -> np.ndarray:
        model = LogisticRegression(C=np.inf).fit(X, y, cluster_by=groups)
        return model.summary()["std_error"].to_numpy()

    def fit_peer() -> np.ndarray:
        # Logit is faster than GLM, and faster still without its check of the rank.
        model = sm.Logit(y, design, check_rank=False)
        return model.fit(disp=False, cov_type="cluster", cov_kwds={"groups": groups}).bse

    fit_model()  # compiles
    seconds, errors = measure_fit("dist-logreg", fit_model, arguments.repeats)
    peer_seconds, peer_errors = measure_fit("statsmodels", fit_peer, arguments.repeats)
    difference = np.abs(errors / peer_errors - 1).max()
    print(f"{peer_seconds / seconds:.1f}× as long; the errors differ by at most {difference:.0e}")


if __name__ == "__main__":
    main()
