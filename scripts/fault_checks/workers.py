"""Faults of workers at random times, and at the start of a cluster."""

import os
import sys
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from benchmarking.workloads import MAX_GAP, Workload, make_factor_data
from fault_checks.support import (
    CASES,
    WORKER_COUNT,
    RecoveryCounter,
    fit_with_fault,
    time_call,
    wait_for_workers,
    write_table,
)

import dist_logreg

# Detecting a frozen worker takes almost a minute, so that fault is the least frequent.
FAULTS = ["kill"] * 9 + ["two kills"] * 6 + ["all"] * 4 + ["retire"] * 5 + ["freeze"]


def check_worker_faults(trial_count: int, rng: np.random.Generator, directory: Path) -> bool:
    """Kill, freeze or retire workers during fits, and compare each fit with a fault-free one."""
    X, y = make_factor_data(6000, 120, 8, 1.0, rng)
    table, counter, baselines = write_table(X, y, directory), RecoveryCounter(), {}
    success_counts, recovery_counts = Counter[str](), Counter[str]()

    def fit_case(partition: Any, l1_ratio: float, source: str) -> Any:
        options = {"partition": partition, "l1_ratio": l1_ratio, "solver": "lbfgs", "C": 0.1}
        if source == "files":
            return dist_logreg.train(table, "y", scale="none", **options)
        return dist_logreg.LogisticRegression(**options).fit(X, y)

    with ExitStack() as stack:
        client = stack.enter_context(dist_logreg.local_cluster(WORKER_COUNT))
        for case in CASES[:trial_count] + CASES[:trial_count]:  # the first pass loads the kernels
            baselines[case] = time_call(partial(fit_case, *case))
        for trial in range(trial_count):
            case, fault = CASES[trial % len(CASES)], FAULTS[trial * 7 % len(FAULTS)]
            (reference, seconds), previous_count = baselines[case], counter.recovery_count
            delay = rng.uniform(0.02, 0.9) * seconds
            model, faulty_seconds = fit_with_fault(
                client, partial(fit_case, *case), fault, delay, rng
            )
            is_accurate, gap = Workload(X, y, 0.1, case[1]).check_accuracy(model, reference)
            success_counts[fault] += is_accurate and model.converged_
            recovery_count = counter.recovery_count - previous_count
            recovery_counts[fault] += recovery_count > 0
            costs = f"{recovery_count} recoveries, {faulty_seconds:.1f} s for {seconds:.1f} s"
            print(f"{trial:3} {case}: {fault}, {costs}, {gap}", flush=True)
            if fault == "retire" or not wait_for_workers(client):
                stack.close()
                client = stack.enter_context(dist_logreg.local_cluster(WORKER_COUNT))
            fit_case(*CASES[1])  # warm up, or the next fault would always occur during imports
    print(
        f"{success_counts.total()} of {trial_count} within {MAX_GAP}: {dict(success_counts)}; "
        f"recovered: {dict(recovery_counts)}"
    )
    return success_counts.total() == trial_count


def check_starts(trial_count: int, rng: np.random.Generator, directory: Path) -> bool:
    """Start clusters one at a time. Each must have the same two workers before and after a fit."""
    X, y = make_factor_data(200, 5, 2, 1.0, rng)
    success_count = 0
    for trial in range(trial_count):
        with dist_logreg.local_cluster(workers=2) as client:
            pids = client.run(os.getpid)
            partition = dist_logreg.LogisticRegression(partition="row").fit(X, y).partition_
            success_count += partition == (2, 1) and client.run(os.getpid) == pids
        print(f"{trial:3} {len(pids)} workers, partition {partition}", flush=True)
    print(f"{success_count} of {trial_count} starts kept both workers on Python {sys.version}")
    return success_count == trial_count
