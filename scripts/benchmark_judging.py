"""Time evaluation, standard errors and prediction against scikit-learn and statsmodels.

python scripts/run.py scripts/benchmark_judging.py [--scale S]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import dask.array as da
import distributed
import numpy as np
import statsmodels.api as sm
from benchmarking.peer_timing import REPEATS
from benchmarking.workloads import make_tall
from scipy.special import expit
from sklearn import metrics as sklearn_metrics
from sklearn.calibration import calibration_curve

from dist_logreg import LogisticRegression, local_cluster, metrics


def time_call(function: Callable[[], Any], repeats: int = REPEATS) -> tuple[float, Any]:
    """Return the median duration of `function` in seconds, and its last result."""
    durations = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations), result


def print_timings(name: str, seconds: float, peer_seconds: float, note: str = "") -> None:
    print(
        f"{name:46}{seconds:10.4g} s {peer_seconds:10.4g} s {peer_seconds / seconds:6.1f}×  {note}",
        flush=True,
    )


def evaluate_with_sklearn(y: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Compute all metrics, each curve only once. Return ROC AUC and average precision."""
    predicted = (probabilities > 0.5).astype(y.dtype)
    sklearn_metrics.confusion_matrix(y, predicted)
    sklearn_metrics.precision_recall_fscore_support(y, predicted)
    sklearn_metrics.log_loss(y, probabilities)
    sklearn_metrics.brier_score_loss(y, probabilities)
    calibration_curve(y, probabilities, n_bins=10)
    precision, recall, _ = sklearn_metrics.precision_recall_curve(y, probabilities)
    roc_auc = sklearn_metrics.auc(*sklearn_metrics.roc_curve(y, probabilities)[:2])
    return np.array([roc_auc, -np.diff(recall) @ precision[:-1]])


def benchmark_evaluation(row_count: int, rng: np.random.Generator) -> None:
    probabilities = expit(3 * rng.standard_normal(row_count) - 1)
    y = (rng.random(row_count) < probabilities).astype(np.int64)
    peer_seconds, expected_areas = time_call(lambda: evaluate_with_sklearn(y, probabilities))

    def time_evaluation(backend_name: str, *inputs: Any) -> None:
        metrics.evaluate(*inputs)
        seconds, evaluation = time_call(lambda: metrics.evaluate(*inputs))
        error = np.abs(expected_areas - [evaluation.roc_auc, evaluation.average_precision]).max()
        print_timings(
            f"{row_count:,} scores, {backend_name}",
            seconds,
            peer_seconds,
            f"areas within {error:.0e}",
        )

    time_evaluation("threads", y, probabilities)
    with local_cluster(2) as client:
        scattered = [
            da.concatenate(
                [
                    da.from_delayed(client.scatter(chunk), chunk.shape, chunk.dtype)
                    for chunk in np.array_split(column, 20)
                ]
            ).persist()
            for column in (y, probabilities)
        ]
        distributed.wait(scattered)
        time_evaluation("2 workers", *scattered)


def benchmark_standard_errors(X: np.ndarray, y: np.ndarray) -> None:
    design_matrix = sm.add_constant(X)
    model = sm.Logit(y, design_matrix, check_rank=False)
    peers = {
        "newton": lambda: model.fit(disp=False, tol=1e-5).bse,
        "lbfgs": lambda: model.fit(method="lbfgs", disp=False, maxiter=1000).bse,
    }
    peer_seconds, expected_errors = min(
        (time_call(function) for function in peers.values()), key=lambda result: result[0]
    )
    estimator = LogisticRegression(C=np.inf, standard_errors=True)
    estimator.fit(X, y)
    seconds, actual_errors = time_call(lambda: estimator.fit(X, y).summary()["std_error"])
    note = f"errors within {np.abs(actual_errors / expected_errors - 1).max():.0e}"
    print_timings(f"standard errors, {len(X):,} × {X.shape[1]}", seconds, peer_seconds, note)


def benchmark_prediction(X: np.ndarray, y: np.ndarray) -> None:
    model = LogisticRegression().fit(X, y)
    peer = model.to_sklearn()
    for row_count, repeats in (1, 2001), (1000, 501), (len(X), 9):
        seconds, peer_seconds = (
            time_call(
                lambda estimator=estimator, row_count=row_count: estimator.predict_proba(
                    X[:row_count]
                ),
                repeats,
            )[0]
            for estimator in (model, peer)
        )
        print_timings(f"predict_proba, {row_count:,} × {X.shape[1]}", seconds, peer_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=float, default=1, help="multiplier for the row counts")
    scale, rng = parser.parse_args().scale, np.random.default_rng(0)
    print(f"{'':46}{'dist-logreg':>12} {'peer':>12}")
    workload = make_tall(rng, scale)
    benchmark_prediction(workload.X, workload.y)
    benchmark_standard_errors(workload.X, workload.y)
    benchmark_evaluation(int(20_000_000 * scale), rng)


if __name__ == "__main__":
    main()
