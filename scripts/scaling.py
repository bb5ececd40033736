"""Measure and project how a fit's costs grow with the worker count and the feature count.

python scripts/run.py scripts/scaling.py speedup|gil|gain|workers|features|projections
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import scipy.sparse
from benchmarking.critical_path import CASES, measure_case, record_rounds
from benchmarking.gil_share import measure_gil_share
from benchmarking.hosts import start_tls_cluster
from benchmarking.trainer_timing import get_peak_memory, persist_workload
from benchmarking.workloads import make_sparse
from dask.utils import format_bytes

from dist_logreg import LogisticRegression, local_cluster
from dist_logreg.distributed.layout import DataProfile
from dist_logreg.distributed.network import Network
from dist_logreg.distributed.traffic import Traffic
from dist_logreg.fitting.cost_model import AutoPartitioner
from dist_logreg.linalg.dense import DENSE
from dist_logreg.linalg.sparse import CSR

_WIDE_ROWS, _WIDE_COLUMNS, _WIDE_CHUNKS = 400_000, 50_000_000, 4
_WIDE_DRAWS_PER_ROW = 200


def measure_speedup(arguments: argparse.Namespace) -> None:
    """Print the modelled speed-up of each case, with its CPU time by process and by phase."""
    with local_cluster(arguments.workers, threads_per_worker=1, memory_limit=0) as client:
        for name in arguments.cases:
            partition, make_workload = CASES[name]
            workload = make_workload(np.random.default_rng(arguments.seed), *arguments.scale)
            thread_seconds, best = measure_case(client, workload, partition, arguments.repeats)
            print(
                "{}, {:,} × {:,}: ".format(name, *workload.X.shape)
                + f"modelled speed-up {thread_seconds / best.critical_seconds:.1f} "
                f"on {arguments.workers} workers (one thread {thread_seconds:.2f} s, critical path "
                f"{best.critical_seconds:.2f} s, wall {best.wall_seconds:.2f} s)\n"
                f"{format_rounds(best.model, best.rounds)}\n{best.format_breakdown()}\n",
                flush=True,
            )


def measure_gil(arguments: argparse.Namespace) -> None:
    """Print the GIL share of each case's one-thread fit, and the functions that hold the GIL."""
    for name in arguments.cases:
        profile = measure_gil_share(name, arguments.seed, arguments.scale, arguments.repeats)
        print(
            f"{name}: GIL share {profile.gil_share:.1%} of {profile.sample_count:,} samples "
            f"(one thread {profile.fit_seconds:.2f} s)\n{profile.format_breakdown()}\n",
            flush=True,
        )


def measure_second_worker(arguments: argparse.Namespace) -> None:
    """Print the wall time of the sparse benchmark on one and on two workers, alternating."""
    workload = make_sparse(np.random.default_rng(arguments.seed), 1)
    with local_cluster(1, 1) as first, local_cluster(2, 1) as second:
        inputs, seconds = {}, {first: [], second: []}
        for client in seconds:
            with client.as_current():  # persist in the layout that `auto` chooses
                shape = workload.make_estimator().fit(workload.X, workload.y).partition_
                inputs[client] = persist_workload(client, workload, shape)
        for client in [*seconds] * arguments.repeats:
            with client.as_current():
                start_time = time.perf_counter()
                model = workload.make_estimator().fit(*inputs[client])
                seconds[client].append(time.perf_counter() - start_time)
    one, two = map(np.median, seconds.values())
    print(
        f"1 worker {one:.2f} s; 2 workers as {model.partition_} {two:.2f} s; gain {one / two:.2f}"
    )


def measure_worker_scaling() -> None:
    """Count the bytes of one fit on more and more workers, by row and by column."""
    workload = make_sparse(np.random.default_rng(0), 1)
    for worker_count in 2, 4, 8, 16:
        with local_cluster(worker_count, memory_limit=0):
            for partition in "row", "column":
                with record_rounds() as rounds:
                    model = workload.make_estimator(partition=partition).fit(workload.X, workload.y)
                last = model.history_.iloc[-1]
                print(
                    f"{worker_count:2} workers by {partition}: {format_rounds(model, rounds)}; "
                    f"the coordinator carries {last.coordinator_bytes / last.bytes:.3%}",
                    flush=True,
                )


def format_rounds(model: LogisticRegression, rounds: list[Traffic]) -> str:
    last = model.history_.iloc[-1]
    peak_bytes = max(traffic.busiest_worker_bytes for traffic in rounds)
    return (
        f"{last.iteration:.0f} iterations in {last.rounds:.0f} + {model.setup_rounds_} rounds; "
        f"{format_bytes(int(last.bytes - last.coordinator_bytes))} between workers and "
        f"{format_bytes(int(last.coordinator_bytes))} at the coordinator; "
        f"at most {format_bytes(peak_bytes)} through one worker in a round"
    )


def measure_feature_scaling() -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        start_tls_cluster(
            Path(directory), [(), ()], worker_options=["--memory-limit", "0"]
        ) as cluster,
    ):
        script = sys.executable, __file__, "features", "--scheduler", cluster.address
        for partition in "row", "column":
            subprocess.run([*cluster.client_prefix, *script, "--partition", partition], check=True)
        print(f"the scheduler's peak: {get_peak_memory(cluster.scheduler_pid) / 1e6:.0f} MB")


def fit_wide_problem(scheduler: str, partition: str) -> None:
    """Generate the data on the workers, so that this process's peak memory is the coordinator's."""
    shape = _WIDE_ROWS // _WIDE_CHUNKS, _WIDE_COLUMNS

    def make_chunk(seed: int) -> tuple[scipy.sparse.csr_matrix, np.ndarray]:
        """Half the entries are uniform, so most columns are in use and none can be dropped."""
        rng, size = np.random.default_rng(seed), (shape[0], _WIDE_DRAWS_PER_ROW // 2)
        indices = np.hstack([shape[1] ** rng.random(size), shape[1] * rng.random(size)])
        indices = indices.astype(np.int32).ravel()
        indptr = np.arange(0, len(indices) + 1, _WIDE_DRAWS_PER_ROW)
        X = scipy.sparse.csr_matrix((np.ones(len(indices)), indices, indptr), shape)
        X.sum_duplicates()
        logits = np.add.reduceat(X.data * np.cos(X.indices**2.0 % 1000), X.indptr[:-1])
        return X, logits - np.median(logits) + rng.logistic(size=shape[0]) > 0

    pairs = list(map(dask.delayed(make_chunk), range(_WIDE_CHUNKS)))
    meta = scipy.sparse.csr_matrix((0, 0))
    X = da.concatenate([da.from_delayed(pair[0], shape, meta=meta) for pair in pairs])
    y = da.concatenate([da.from_delayed(pair[1], shape[:1], bool) for pair in pairs])
    start_time = time.perf_counter()
    model = LogisticRegression(C=0.01, partition=partition, scheduler=scheduler).fit(X, y)
    peak_bytes, seconds = get_peak_memory(), time.perf_counter() - start_time
    print(
        f"{X.shape[0]:,} × {X.shape[1]:,} by {partition}: converged: {model.converged_}, "
        f"{model.n_iter_[0]} iterations, {seconds:.1f} s, "
        f"{np.count_nonzero(model.coef_):,} non-zero coefficients\n"
        f"the coordinator's peak: {peak_bytes / 1e6:.0f} MB, "
        f"of which the coefficients are {model.coef_.nbytes / 1e6:.0f} MB"
    )


def print_projections() -> None:
    """Print the cost model's best layout, its seconds per iteration and its bottleneck.

    Assumes workers with 8 threads and 64 GB on 10 Gbit/s, and 1 ms + 0.2 ms × workers per round.
    """
    profiles = {
        "10⁸ × 500, dense": DataProfile(10**8, 500, 5 * 10**10, DENSE),
        "10⁹ × 10⁶, 40 a row": DataProfile(10**9, 10**6, 4 * 10**10, CSR),
        "10⁸ × 10⁸, 100 a row": DataProfile(10**8, 10**8, 10**10, CSR),
        "10⁶ × 10⁹, 5,000 a row": DataProfile(10**6, 10**9, 5 * 10**9, CSR),
    }
    for name, profile in profiles.items():
        cells = []
        for worker_count in 16, 128, 1024:
            network = Network(
                worker_count, 8, 1e-3 + 2e-4 * worker_count, 1.2e-3, 1.25e9, 64e9, 64e9
            )
            best = AutoPartitioner().rank_layouts(profile, network)[0]
            bottleneck = max(best.seconds, key=best.seconds.get)
            cells.append(
                "{} × {}: {:.2f} s, {}".format(
                    *best.shape, best.total_seconds / best.iteration_count, bottleneck
                )
            )
        print("|", " | ".join([name, *cells]), "|")


def main() -> None:
    jobs = {
        "speedup": lambda: measure_speedup(arguments),
        "gil": lambda: measure_gil(arguments),
        "gain": lambda: measure_second_worker(arguments),
        "workers": measure_worker_scaling,
        "features": measure_feature_scaling,
        "projections": print_projections,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--scheduler", help="with features: run only the client, on this cluster")
    parser.add_argument("--partition", default="column", help="with --scheduler")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--scale", type=float, nargs=2, default=(1, 1), help="factors on the rows and the columns"
    )
    arguments = parser.parse_args()
    if arguments.scheduler and arguments.job != "features":
        parser.error("--scheduler applies only to the features job")
    if arguments.scheduler:
        fit_wide_problem(arguments.scheduler, arguments.partition)
    else:
        jobs[arguments.job]()


if __name__ == "__main__":
    main()
