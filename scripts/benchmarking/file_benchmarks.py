"""Benchmarks of the commands. `settings` holds the arguments of benchmark_files.py."""

import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from benchmarking import clicks, workloads
from benchmarking.processes import ProcessResult, run_alternately, run_python
from benchmarking.table_shapes import SHAPES, get_table
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from dist_logreg.distributed.backend_selection import open_backend
from dist_logreg.io.batches import read_splits
from dist_logreg.io.options import ReadOptions, SchemaHints
from dist_logreg.tabular.data_source import create_source

# The same model as `train`'s, since every column of the heart table is numeric.
_HEART_SCRIPT = """import pickle, sys, pandas
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
X = pandas.read_csv(sys.argv[1])
y = X.pop("target")
model = make_pipeline(StandardScaler(), LogisticRegression()).fit(X, y)
pickle.dump(model, open(sys.argv[2], "wb"))"""


def build_train_run(
    path: Path, model_path: Path, *flags: str, label: str = clicks.LABEL
) -> partial[ProcessResult]:
    command = "train", path, "--label", label, "--model", model_path, "--quiet", *flags
    return partial(run_python, "-m", "dist_logreg", *command)


def benchmark_table(settings: Namespace, shape: str) -> None:
    """Time `train` and `predict` as multiples of the process that only reads the table."""
    model_path = settings.output_directory / "model"
    for file_format in ["parquet"] if SHAPES[shape].has_one_row_group else settings.formats:
        path = get_table(settings.directory, shape, file_format, settings.rows, settings.seed)
        size = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
        print(f"{path.name}: {size / 1e9:.2f} GB", flush=True)
        output_path = settings.output_directory / f"predictions.{file_format}"
        predict_command = "predict", model_path, path, "--out", output_path, "--quiet"
        runs = {
            "read only": partial(run_python, "-m", "benchmarking.read_only", path),
            "train": build_train_run(path, model_path),
            "predict": partial(run_python, "-m", "dist_logreg", *predict_command),
            "train --workers 2": build_train_run(path, model_path, "--workers=2"),
        }
        if settings.baseline:
            runs["train, baseline"] = partial(runs["train"], checkout=settings.baseline)
        run_alternately(runs, settings.repeats)


def benchmark_row_scaling(settings: Namespace) -> None:
    """Time `train` on the click table, and on one with ten times its rows."""
    for file_format in settings.formats:
        print(f"clicks as {file_format}", flush=True)
        runs = {
            f"{row_count:,} rows": build_train_run(
                get_table(settings.directory, "clicks", file_format, row_count, settings.seed),
                settings.output_directory / "model",
            )
            for row_count in (settings.rows, 10 * settings.rows)
        }
        run_alternately(runs, settings.repeats)


def benchmark_heart(settings: Namespace) -> None:
    path = settings.data.resolve() / "heart" / "heart_kaggle_1025.csv"
    model_path = settings.output_directory / "model"
    print(path.name, flush=True)
    runs = {
        "pandas and scikit-learn": partial(run_python, "-c", _HEART_SCRIPT, path, model_path),
        "train": build_train_run(path, model_path, label="target"),
    }
    run_alternately(runs, settings.repeats)


def benchmark_libsvm(settings: Namespace) -> None:
    """Time the parsing of the sparse workload, within this process."""

    def count_nonzeros(thread_count: int | None) -> int:
        with open_backend(None, thread_count) as backend:
            source = create_source(path, ReadOptions(), SchemaHints())
            source.open_on_workers(backend)
            task_batches = backend.run_tasks(
                lambda splits: list(read_splits(splits)), source.plan_tasks([], backend.workers)
            )
        return sum(batch.matrix.nnz for batches in task_batches for batch in batches)

    def time_read(read: Callable[[], int]) -> float:
        start_time = time.perf_counter()
        assert read() == workload.X.nnz
        return time.perf_counter() - start_time

    path = settings.output_directory / "sparse.libsvm"
    workload = workloads.make_sparse(np.random.default_rng(settings.seed), 1)
    dump_svmlight_file(workload.X, workload.y, str(path))
    print(f"{path.name}: {path.stat().st_size / 1e9:.2f} GB")
    readers = {
        "scikit-learn": lambda: load_svmlight_file(path)[0].nnz,
        "dist-logreg": lambda: count_nonzeros(None),
        "dist-logreg, one thread": lambda: count_nonzeros(1),
    }
    for name, read in readers.items():
        seconds = statistics.median(time_read(read) for _ in range(settings.repeats))
        print(f"  {name:24}{seconds:7.2f} s", flush=True)
