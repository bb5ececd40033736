"""`dist-logreg demo`"""

import sys
import time
from collections.abc import Callable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

from dist_logreg.cli.formatting import format_fit_metadata
from dist_logreg.distributed.local_cluster.cluster import local_cluster
from dist_logreg.estimator.classifier import LogisticRegression

_DATA_SETS = {"breast cancer": load_breast_cancer, "digits": load_digits}


def run_demo(workers: int) -> None:
    print(f"Starting {workers} workers. The first run also compiles kernels.", file=sys.stderr)
    results = {}
    with local_cluster(workers):
        for name, load_data in _DATA_SETS.items():
            for partition in "row", "column":
                print(f"Training on {name} by {partition}", file=sys.stderr)
                results[f"{name}\nby {partition}"] = _train_and_describe(load_data, partition)
    columns = (Column(title, justify="right") for title in results)
    table = Table("", *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for field_name in next(iter(results.values())):
        table.add_row(field_name, *(result[field_name] for result in results.values()))
    Console(width=100, color_system=None).print(table)  # standard output escapes colour codes


def _train_and_describe(load_data: Callable[..., Any], partition: str) -> dict[str, str]:
    X, y = load_data(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.3, stratify=y, random_state=0)
    scaler = StandardScaler().fit(X)
    X, X_test = scaler.transform(X), scaler.transform(X_test)
    model = LogisticRegression(partition=partition)
    model.fit(X, y)  # untimed, so that the workers load their kernels first
    start_time = time.perf_counter()
    model.fit(X, y)
    seconds = time.perf_counter() - start_time
    return {
        "training data": f"{X.shape[0]} x {X.shape[1]}",
        **format_fit_metadata(model, model.history_.iloc[-1]),
        "seconds": f"{seconds:.2f}",
        "held-out accuracy": f"{model.score(X_test, y_test):.4f}",
    }
