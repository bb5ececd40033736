"""The time that recovery takes, and the memory that workers hold."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import psutil
from benchmarking.trainer_timing import get_peak_memory
from benchmarking.workloads import MAX_GAP, make_factor_data
from fault_checks.support import CASES, RecoveryCounter, fit_with_fault, time_call, wait_for_workers
from sklearn.base import clone

import dist_logreg
from dist_logreg.fitting.recovery.checkpoint import Checkpoint
from dist_logreg.fitting.recovery.manager import RecoveryManager
from dist_logreg.optimize.objective import Objective


@contextmanager
def time_checkpoint_calls() -> Iterator[list[float]]:
    """Yield a list of the durations of checkpoint operations.

    They are timed individually, because their sum is below the variance of a fit's duration.
    """
    seconds: list[float] = []

    def add_timer(method: Callable[..., Any]) -> Callable[..., Any]:
        def call_method(*arguments: Any, **options: Any) -> Any:
            result, duration = time_call(partial(method, *arguments, **options))
            seconds.append(duration)
            return result

        return call_method

    with ExitStack() as stack:
        for owner, name in (
            (RecoveryManager, "verify_fingerprint"),
            (Objective, "gather_theta"),
            (Checkpoint, "write_state"),
        ):
            stack.enter_context(patch.object(owner, name, add_timer(getattr(owner, name))))
        yield seconds


def check_recovery_cost(trial_count: int, rng: np.random.Generator, directory: Path) -> bool:
    """Measure the time that checkpointing and one killed worker add to a long fit."""
    (X, y), is_cheap = make_factor_data(100_000, 3000, 60, 2.0, rng), True
    RecoveryCounter()
    with dist_logreg.local_cluster(2) as client:
        for partition in "row", "column":
            model = dist_logreg.LogisticRegression(
                partition=partition, solver="lbfgs", tol=1e-7, checkpoint=directory / "progress"
            )
            clone(model).set_params(C=1e-3).fit(X[:999], y[:999])  # loads the kernels
            with time_checkpoint_calls() as checkpoint_seconds:
                baseline_seconds = time_call(partial(model.fit, X, y))[1]
            delay = rng.uniform(0.3, 0.7) * baseline_seconds
            faulty_seconds = fit_with_fault(client, partial(model.fit, X, y), "kill", delay, rng)[1]
            wait_for_workers(client, 2)
            print(
                f"{partition}: {baseline_seconds:.1f} s, "
                f"of which checkpointing takes {sum(checkpoint_seconds):.2f}"
            )
            print(f"  with a kill at {delay:.0f} s, {faulty_seconds:.1f}")
            is_cheap &= (
                sum(checkpoint_seconds) < 0.05 * baseline_seconds
                and faulty_seconds <= 1.5 * baseline_seconds
            )
    return is_cheap


def check_leaks(trial_count: int, rng: np.random.Generator, directory: Path) -> bool:
    """Print the workers' memory over many fits, and check that the scheduler retains no task."""
    X, y = make_factor_data(20_000, 50, 8, 0.3, rng)
    with dist_logreg.local_cluster(2) as client:
        for trial in range(1, trial_count + 1):
            partition, l1_ratio, _ = CASES[trial * 2 % len(CASES)]
            dist_logreg.LogisticRegression(partition=partition, l1_ratio=l1_ratio).fit(X, y)
            if trial % 25 == 0:
                sizes = client.run(lambda: psutil.Process().memory_info().rss // 10**6)
                print(f"after {trial} fits the workers hold {list(sizes.values())} MB", flush=True)
        time.sleep(1)
        task_count = client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
    print(f"{task_count} tasks remain")
    return not task_count


def check_disk_spilling(trial_count: int, rng: np.random.Generator, directory: Path) -> bool:
    """Train on `trial_count` files of 120 MB each, with two workers limited to 1 GB each."""
    true_coef, counter, objectives = rng.standard_normal(200) / 7, RecoveryCounter(), []
    for index in range(trial_count):
        X = rng.standard_normal((75_000, len(true_coef)))
        y = X @ true_coef + rng.logistic(size=len(X)) > 0
        frame = pd.DataFrame(X).add_prefix("x").assign(y=y)
        frame.to_parquet(directory / f"{index}.parquet", use_dictionary=False, compression=None)
    print(f"{sum(path.stat().st_size for path in directory.iterdir()) / 1e9:.2f} GB of Parquet")
    for partition in "row", "column":
        with dist_logreg.local_cluster(2, memory_limit="1GB") as client:
            pids = client.run(os.getpid)
            model, seconds = time_call(
                partial(dist_logreg.train, directory, "y", partition=partition)
            )
            peaks = [get_peak_memory(pid) // 10**6 for pid in client.run(os.getpid).values()]
            counter.recovery_count += client.run(os.getpid) != pids
        objectives.append(float(model.history_["objective"].iloc[-1]))
        error = np.abs(model.coef_ - true_coef).max()
        print(f"{partition}: {seconds:.0f} s, peaks of {peaks} MB, coefficients within {error:.3f}")
    print(f"{counter.recovery_count} workers lost; the objectives are {objectives}")
    return not counter.recovery_count and abs(objectives[0] / objectives[1] - 1) < MAX_GAP
