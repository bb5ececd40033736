"""Time a formula with splines and interactions against glum's, from a frame to the optimum.

python scripts/run.py scripts/benchmark_formula.py [--rows N] [--seed N]

It needs the dependency group `peers`.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from benchmarking.workloads import MAX_GAP
from glum import GeneralizedLinearRegressor
from sklearn.metrics import log_loss

import dist_logreg

FORMULA = (
    "y ~ bs(age, df=6) + bs(income, df=6) + bs(tenure, df=6) + calls + C(plan)*C(region) "
    "+ calls:C(plan) + age:tenure + C(town)"
)
_REPEATS = 3


def make_customers(row_count: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"age": rng.uniform(18, 90, row_count)})
    frame["income"] = rng.lognormal(10, 0.5, row_count)
    frame["tenure"], frame["calls"] = rng.exponential(4, row_count), rng.poisson(3, row_count)
    codes = {"plan": 5, "region": 12, "town": 100}
    codes = {name: rng.integers(count, size=row_count) for name, count in codes.items()}
    for name, values in codes.items():
        frame[name] = pd.Categorical(values).rename_categories(f"{name[0]}{{}}".format)
    logits = np.sin(frame.age / 10) - np.log(frame.income / 2e4) ** 2 + 1 / (1 + frame.tenure)
    logits += rng.normal(0, 0.5, (5, 12))[codes["plan"], codes["region"]]
    logits += rng.normal(0, 0.1, 5)[codes["plan"]] * frame.calls
    logits += rng.normal(0, 0.3, 100)[codes["town"]]
    return frame.assign(y=(logits + rng.logistic(size=row_count) > 0).astype(int))


def time_call(function: Callable[..., Any], *arguments: Any) -> float:
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    frame = make_customers(arguments.rows, arguments.seed)

    # With no penalty the two have the same optimum, however each scales its terms.
    def train_model(**options: float) -> dist_logreg.Model:
        return dist_logreg.train(frame, formula=FORMULA, C=np.inf, **options)

    optimum = log_loss(frame.y, train_model(tol=1e-6).predict_proba(frame))  # also compiles
    seconds = statistics.median(time_call(train_model) for _ in range(_REPEATS))
    gap = log_loss(frame.y, (model := train_model()).predict_proba(frame)) / optimum - 1
    print(f"dist-logreg: {seconds:.2f} s, gap {gap:.0e}, {len(model.terms_)} terms", flush=True)
    for tolerance in 10.0 ** -np.arange(1, 9):  # the loosest that reaches the gap
        peer = GeneralizedLinearRegressor(
            family="binomial", alpha=0, formula=FORMULA, drop_first=True, gradient_tol=tolerance
        )
        first_seconds = time_call(peer.fit, frame)
        if (gap := log_loss(frame.y, peer.predict(frame)) / optimum - 1) <= MAX_GAP:
            other_seconds = [time_call(peer.fit, frame) for _ in range(_REPEATS - 1)]
            peer_seconds = statistics.median([first_seconds, *other_seconds])
            print(
                f"glum: {peer_seconds:.2f} s, gap {gap:.0e}; {peer_seconds / seconds:.1f}× as long"
            )
            return
    print("glum did not reach the gap")


if __name__ == "__main__":
    main()
