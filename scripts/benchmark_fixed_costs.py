"""Time a small fit beside scikit-learn's, and the first fits of a fresh installation.

python scripts/run.py scripts/benchmark_fixed_costs.py
"""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn import linear_model

from dist_logreg import LogisticRegression, train

SMALL_SHAPES = (1000, 15), (300, 5), (2000, 40)
FIRST_FITS = "dense", "sparse", "l1", "softmax", "table"


def make_data(shape: tuple[int, int], class_count: int = 2) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.standard_normal(shape)
    logits = X @ rng.standard_normal((shape[1], class_count)) / shape[1] ** 0.5
    return X, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def time_small_fit(shape: tuple[int, int]) -> None:
    X, y = make_data(shape)
    models = LogisticRegression(), linear_model.LogisticRegression(solver="newton-cholesky")
    fits = [partial(model.fit, X, y) for model in models]
    seconds = [[min(timeit.repeat(fit, number=1)) for fit in fits] for _ in range(20)]
    ours, peer = 1000 * np.median(seconds, axis=0)
    print(f"{shape[0]:,} x {shape[1]}: {ours:.2f} ms; newton-cholesky {peer:.2f} ms")


def time_first_fit(kind: str, directory: Path) -> None:
    """Print how much longer the first fit takes than the second."""
    X, y = make_data((20_000, 300), class_count=4 if kind == "softmax" else 2)
    if kind == "table":
        frame = pd.DataFrame(X[:, :5]).add_prefix("x").assign(y=y)
        frame["plan"] = [f"plan {index}" for index in np.digitize(X[:, 5], [-1, 1])]
        frame["town"] = [f"town {index}" for index in (40 * X[:, 6]).astype(int)]
        frame.to_csv(directory / "table.csv", index=False)
        fit = partial(train, directory / "table.csv", "y")
    else:
        matrix = scipy.sparse.csr_array(X * (X > 2)) if kind == "sparse" else X
        fit = partial(LogisticRegression(C=0.1, l1_ratio=float(kind == "l1")).fit, matrix, y)
    first, second = timeit.repeat(fit, timer=time.process_time, repeat=2, number=1)
    print(f"first {kind} fit: {first - second:.1f} s more CPU time")


def main() -> None:
    if len(sys.argv) > 1:
        time_first_fit(sys.argv[1], Path(os.environ["NUMBA_CACHE_DIR"]))
        return
    for shape in SMALL_SHAPES:
        time_small_fit(shape)
    for kind in FIRST_FITS:
        with tempfile.TemporaryDirectory() as directory:
            environment = os.environ | {"NUMBA_CACHE_DIR": directory}
            subprocess.run([sys.executable, __file__, kind], env=environment, check=True)


if __name__ == "__main__":
    main()
