"""Compare the CPU time of explanations and reasons with that of plain predictions.

python scripts/run.py scripts/benchmark_reasons.py [--rows N]
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path
from timeit import repeat

import numpy as np
import pandas as pd

from dist_logreg import train

# The counts of numeric columns, categorical columns and classes.
SHAPES = (10, 10, 2), (100, 0, 2), (10, 10, 10)


def make_table(row_count: int, number_count: int, category_count: int) -> pd.DataFrame:
    rng, levels = np.random.default_rng(0), np.array([f"level{index}" for index in range(50)])
    numbers = {f"x{index}": rng.normal(size=row_count).round(4) for index in range(number_count)}
    categories = {f"c{index}": rng.choice(levels, row_count) for index in range(category_count)}
    return pd.DataFrame(numbers | categories)


def benchmark_shape(directory: Path, row_count: int, shape: tuple[int, int, int]) -> None:
    table, path = make_table(row_count, *shape[:2]), directory / "input.csv"
    table.to_csv(path, index=False)
    model = train(table[:2000].assign(y=np.arange(2000) % shape[2]), "y")
    pairs = {"explain": (partial(model.predict_proba, path), partial(model.explain, path))}
    for suffix in "csv", "parquet":
        write = partial(model.write_predictions, path, directory / f"output.{suffix}")
        pairs[f"4 reasons, {suffix}"] = write, partial(write, reasons=4)
    for name, calls in pairs.items():
        plain, explained = (
            min(repeat(call, timer=time.process_time, number=1, repeat=3)) for call in calls
        )
        print(f"{shape} {name:20} {plain:6.2f} s -> {explained:6.2f} s  {explained / plain:.1f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    row_count = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as name:
        for shape in SHAPES:
            benchmark_shape(Path(name), row_count, shape)
