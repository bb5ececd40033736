"""Faults of workers inside a collective."""

import faulthandler
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import distributed
import numpy as np
from benchmarking.workloads import MAX_GAP, Workload, make_sparse_data
from fault_checks.injection import (
    CollectiveFault,
    install_injector,
    remove_injector,
    shorten_timeouts,
)
from fault_checks.support import WORKER_COUNT, RecoveryCounter
from sklearn.base import clone

import dist_logreg
from dist_logreg.distributed.layout import MIN_LONG_SIZE
from dist_logreg.fitting.recovery import manager

# The lengths of these two are coprime, so each fault occurs in each case.
COLLECTIVE_FAULTS = ["kill", "freeze", "kill", "retire", "kill", "freeze", "kill"]
COLLECTIVE_CASES = list(product([0.0, 1.0], ["row", "column", (2, 2)]))
TRIAL_TIMEOUT_SECONDS = 120


def count_collectives(client: distributed.Client, fit: Callable[[], Any]) -> dict[bool, int]:
    """Return the fewest first and later collectives of a round that any worker runs in `fit`."""
    client.run(install_injector, None)
    fit()
    counts = client.run(remove_injector).values()
    return {is_first: min(count[is_first] for count in counts) for is_first in (True, False)}


def fit_with_collective_fault(
    client: distributed.Client, fit: Callable[[], Any], fault: CollectiveFault, worker_index: int
) -> None:
    """Return once the worker is replaced. On a hang, exit with every thread's stack."""
    faulthandler.dump_traceback_later(TRIAL_TIMEOUT_SECONDS, exit=True)
    worker = sorted(client.nthreads())[worker_index]
    client.run(install_injector, fault, workers=[worker])
    fit()
    if not fault.marker_path.exists():
        client.run(remove_injector, workers=[worker])
    while fault.marker_path.exists() and len(client.nthreads().keys() - {worker}) < WORKER_COUNT:
        time.sleep(0.05)
    faulthandler.cancel_dump_traceback_later()


def check_collective_faults(trial_count: int, rng: np.random.Generator, directory: Path) -> bool:
    """Kill, freeze or retire a worker inside a collective, and compare with a fault-free fit."""
    X, y = make_sparse_data(3000, MIN_LONG_SIZE + 1000, 40, rng)
    counter, baselines, successes = RecoveryCounter(), {}, list[tuple[str, ...]]()
    early_snapshots = patch.object(manager, "_FIRST_SNAPSHOT_ITERATIONS", 1)
    with dist_logreg.local_cluster(WORKER_COUNT) as client, early_snapshots:
        client.run_on_scheduler(shorten_timeouts)
        for trial in range(trial_count):
            is_first, is_after_send, is_direct, has_snapshots = (rng.random(4) < 0.5).tolist()
            l1_ratio, partition = COLLECTIVE_CASES[trial % len(COLLECTIVE_CASES)]
            case, workload = (partition, l1_ratio, has_snapshots), Workload(X, y, 1.0, l1_ratio)
            model, previous_count = (
                workload.make_estimator(partition=partition),
                counter.recovery_count,
            )
            client.direct_to_workers = is_direct
            # Snapshots that followed the clock would change the rounds, and so the counts.
            with patch.object(manager._RateLimiter, "is_due", has_snapshots):
                if case not in baselines:
                    fit = partial((reference := clone(model)).fit, X, y)
                    baselines[case] = reference, count_collectives(client, fit)
                reference, counts = baselines[case]
                kind = COLLECTIVE_FAULTS[trial % len(COLLECTIVE_FAULTS)]
                index, worker_index = rng.integers([counts[is_first], WORKER_COUNT]).tolist()
                marker_path, start_time = directory / str(trial), time.perf_counter()
                fault = CollectiveFault(kind, index, is_first, is_after_send, marker_path)
                fit_with_collective_fault(client, partial(model.fit, X, y), fault, worker_index)
            is_accurate, gap = workload.check_accuracy(model, reference)
            order = "first" if is_first else "later"
            if is_accurate and model.converged_ and marker_path.exists():
                successes.append((kind, str(partition), order))
            else:
                gap += f", FAILED (converged: {model.converged_}, injected: {marker_path.exists()})"
            print(
                f"{trial:3} {case}: {kind} in {order} collective {index} of {counts[is_first]}, "
                f"{counter.recovery_count - previous_count} recoveries, "
                f"{time.perf_counter() - start_time:.1f} s, {gap}",
                flush=True,
            )
    print(f"{len(successes)} of {trial_count} faults were inside a collective and within {MAX_GAP}")
    print(*(dict(Counter(column)) for column in zip(*successes, strict=True)))
    return len(successes) == trial_count
