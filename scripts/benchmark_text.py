"""Compare default `train` on raw text with scikit-learn's TF-IDF pipelines.

python scripts/run.py scripts/benchmark_text.py DIRECTORY [NAME ...] [--rows N]

DIRECTORY holds NAME.parquet, with shuffled rows and the columns `text` and `label`. Each system is
timed from reading a CSV file of the training rows to a fitted model, after a small warm-up fit.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from dist_logreg import train

type Predictor = Callable[[pd.DataFrame], Any]

MAX_TEST_ROWS, WARM_UP_ROWS = 20_000, 500


def fit_ours(path: Path) -> Predictor:
    return train(path, "label").predict


def fit_pipeline(path: Path, **parameters: Any) -> Predictor:
    frame = pd.read_csv(path, keep_default_na=False)
    pipeline = make_pipeline(TfidfVectorizer(**parameters), LogisticRegression())
    pipeline.fit(frame.text, frame.label)
    return lambda rows: pipeline.predict(rows.text)


def benchmark_table(path: Path, max_rows: int, csv_path: Path) -> None:
    frame = pd.read_parquet(path)
    row_count = min(max_rows, len(frame) * 3 // 4)
    test = frame[row_count:][:MAX_TEST_ROWS]
    # scikit-learn's default would take each run of Chinese characters for one word.
    analyzer = "char" if test.text.str.contains("[一-鿿]").mean() > 0.5 else "word"
    systems = {
        "dist-logreg": fit_ours,
        f"scikit-learn, {analyzer} unigrams": partial(fit_pipeline, analyzer=analyzer),
        f"scikit-learn, {analyzer} bigrams": partial(
            fit_pipeline, analyzer=analyzer, ngram_range=(1, 2)
        ),
    }
    print(f"{path.stem}: {row_count:,} training rows, {frame.label.nunique()} classes")
    for name, fit_model in systems.items():
        for count in WARM_UP_ROWS, row_count:
            frame[:count].to_csv(csv_path, index=False)
            start_time, start_cpu_time = time.perf_counter(), time.process_time()
            predict = fit_model(csv_path)
        seconds, cpu_seconds = (
            time.perf_counter() - start_time,
            time.process_time() - start_cpu_time,
        )
        accuracy = (predict(test) == test.label).mean()
        print(f"  {name:30}{accuracy:7.1%}{seconds:8.2f} s{cpu_seconds:8.2f} s of CPU", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*", help="by default, every table in the directory")
    parser.add_argument("--rows", type=int, default=200_000, help="the most training rows")
    arguments = parser.parse_args()
    paths = [arguments.directory / f"{name}.parquet" for name in arguments.names]
    with tempfile.TemporaryDirectory() as directory:
        for path in paths or sorted(arguments.directory.glob("*.parquet")) or [arguments.directory]:
            if path.is_file():
                benchmark_table(path, arguments.rows, Path(directory, "training.csv"))
            else:
                print(f"skipped {path}: no such table")


if __name__ == "__main__":
    main()
