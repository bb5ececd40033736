"""What the fault checks share: their cases, and faults at a given time."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import distributed
import numpy as np
import pandas as pd

WORKER_COUNT = 4
CASES = list(product(["row", "column", (2, 2)], [0.0, 1.0], ["memory", "files"]))


class RecoveryCounter(logging.Handler):
    """Print the package's log records, and count those that report a recovery."""

    def __init__(self) -> None:
        super().__init__()
        self.recovery_count = 0
        logging.getLogger("dist_logreg").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.recovery_count += "reloading the data" in record.getMessage()
        print("   ", record.getMessage(), file=sys.stderr)


def write_table(X: np.ndarray, y: np.ndarray, directory: Path) -> Path:
    frame, path = pd.DataFrame(X).add_prefix("x").assign(y=y), directory / "table"
    path.mkdir()
    for index, row_indices in enumerate(np.array_split(np.arange(len(y)), WORKER_COUNT)):
        frame.iloc[row_indices].to_parquet(path / f"{index}.parquet")
    return path


def inject_fault(client: distributed.Client, fault: str, pids: dict[str, int], rng: Any) -> None:
    first, second = map(str, rng.choice(list(pids), 2, replace=False))
    if fault == "retire":
        client.retire_workers([first])
        return
    if fault == "two kills":
        os.kill(pids[second], signal.SIGKILL)
        time.sleep(rng.uniform(0, 4))  # the second kill often interrupts the first recovery
    for worker in pids if fault == "all" else [first]:
        with suppress(ProcessLookupError):
            os.kill(pids[worker], signal.SIGSTOP if fault == "freeze" else signal.SIGKILL)


def time_call(function: Callable[[], Any]) -> tuple[Any, float]:
    start_time = time.perf_counter()
    return function(), time.perf_counter() - start_time


def fit_with_fault(client: Any, fit: Callable[[], Any], fault: str, delay: float, rng: Any) -> Any:
    """Inject `fault` after `delay` seconds. If `fit` ends first, retry with a shorter delay."""
    fault_started, pids = threading.Event(), client.run(os.getpid)
    timer = threading.Timer(
        delay, lambda: (fault_started.set(), inject_fault(client, fault, pids, rng))
    )
    timer.start()
    try:
        result = time_call(fit)
    finally:
        timer.cancel()
        timer.join()
    return (
        result if fault_started.is_set() else fit_with_fault(client, fit, fault, 0.7 * delay, rng)
    )


def wait_for_workers(client: distributed.Client, worker_count: int = WORKER_COUNT) -> bool:
    """Return whether `worker_count` workers respond within 8 s.

    Nannies restart killed workers, but not retired ones.
    """
    for _ in range(40):
        if len(client.run(os.getpid, on_error="ignore")) == worker_count:
            return True
        time.sleep(0.2)
    return False
