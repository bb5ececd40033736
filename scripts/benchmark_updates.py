"""Compare ten updates with one fit on all the rows, and measure the cost of the curvature.

Example: python scripts/benchmark_updates.py clicks.parquet clicked --rows 250000
"""

import argparse
import io
import time
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow.dataset

from dist_logreg import train
from dist_logreg.tabular.model_file import ModelState, write_model

BATCH_COUNT, SMALL_BATCH_ROWS, TEST_FRACTION, REPEAT_COUNT = 11, 20, 0.2, 5


def measure_file_size(state: ModelState) -> int:
    write_model(file := io.BytesIO(), state)
    return file.tell()


def measure_cpu_seconds(frame: pd.DataFrame, **options: Any) -> float:
    start = time.process_time()
    train(frame, **options)
    return time.process_time() - start


def compare_updates(frame: pd.DataFrame, **options: Any) -> str:
    """Return one line of results for a seeded split of `frame`."""
    frame = frame.sample(frac=1, random_state=0, ignore_index=True)
    test_count = round(TEST_FRACTION * len(frame))
    test, small_batch = frame[:test_count], frame[test_count : test_count + SMALL_BATCH_ROWS]
    training = frame[test_count + SMALL_BATCH_ROWS :]
    first, *batches = np.array_split(np.arange(len(training)), BATCH_COUNT)
    full, updated = train(training, **options), train(training.iloc[first], **options)
    for rows in batches:
        updated = train(training.iloc[rows], prior=updated)
    losses = [
        model.evaluate(test).get_metrics()["log_loss"]
        for model in (full, updated, train(small_batch, prior=full))
    ]
    seconds = []
    for _ in range(REPEAT_COUNT):
        with patch("dist_logreg.tabular.training_data.measure_curvature", return_value=None):
            without_curvature = measure_cpu_seconds(training, **options)
        seconds.append([without_curvature, measure_cpu_seconds(training, **options)])
    sizes = [measure_file_size(item) for item in (replace(full.state, curvature=None), full.state)]
    return (
        f"{len(training):,} rows, {full.coef_.shape[1]:,} terms: log-loss {losses[0]:.4f}, "
        f"ten updates {losses[1] / losses[0] - 1:+.2%}, "
        f"{SMALL_BATCH_ROWS} more rows {losses[2] / losses[0] - 1:+.3%}; "
        "without and with the curvature: CPU {:.3f} s and {:.3f} s, ".format(*np.min(seconds, 0))
        + f"file {sizes[0]:,} and {sizes[1]:,} bytes"
    )


def run_benchmark() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="a Parquet file, or a CSV file with a header")
    parser.add_argument("label")
    parser.add_argument("--rows", type=int, default=1_000_000, help="the most rows to read")
    parser.add_argument("--separator", default=",")
    arguments = parser.parse_args()
    if arguments.path.endswith(".parquet"):
        frame = pyarrow.dataset.dataset(arguments.path).head(arguments.rows).to_pandas()
    else:
        frame = pd.read_csv(arguments.path, sep=arguments.separator, nrows=arguments.rows)
    print(compare_updates(frame, label=arguments.label))


if __name__ == "__main__":
    run_benchmark()
