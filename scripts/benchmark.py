"""Time dist-logreg and peer libraries to the same optimality gap. Requires Linux.

python scripts/run.py --group peers scripts/benchmark.py [quick|headline|grid|CELL[:SOLVER] ...]
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from benchmarking import results
from benchmarking.cells import CELLS, GROUPS, CellOptions
from benchmarking.cluster_peers import get_cluster_peers
from benchmarking.commands import time_commands
from benchmarking.peer_timing import Measurement, time_peers
from benchmarking.peers import Peer, get_local_peers, get_sklearn_parameters
from benchmarking.trainer_timing import estimate_read_seconds, time_on_cluster, time_on_threads
from benchmarking.workloads import Workload

_MIN_PEER_TIMEOUT = 2.0  # seconds; lets every peer finish on small workloads


def benchmark_workload(workload: Workload, arguments: argparse.Namespace) -> dict[str, Any]:
    """Time every trainer on `workload`, print the timings and return them as a JSON record."""
    timings = {"threads": time_on_threads(workload)}
    reference = workload.make_estimator(solver="auto", tol=1e-5).fit(workload.X, workload.y)
    for worker_count in arguments.workers:
        for mode, timing in time_on_cluster(workload, worker_count).items():
            timings[f"{mode} {worker_count}"] = timing
    for name, timing in timings.items():
        model = timing.model
        is_accurate, accuracy = workload.check_accuracy(model, reference)
        assert is_accurate, f"{name} is not accurate enough: {accuracy}"
        note = (
            f"{accuracy}, {len(model.history_)} steps of {model.solver_}, grid {model.partition_}, "
            f"{timing.extra_memory:.2f}× memory, first {timing.first_seconds:.1f} s"
        )
        print_result(name, Measurement(timing.seconds, note))
    seconds = {name: timing.seconds for name, timing in timings.items()}
    fastest_peers = {}

    def run_peers(kind: str, peers: dict[str, Peer], timeout: float) -> dict[str, Measurement]:
        measurements = time_peers(peers, workload, reference, max(_MIN_PEER_TIMEOUT, timeout))
        for name, measurement in measurements.items():
            print_result(name, measurement)
        if measurements:
            fastest_peers[kind] = results.find_fastest_peer(measurements)
        return measurements

    peers = get_local_peers(workload) if arguments.lead else {}
    if arguments.commands:
        # This needs scikit-learn's fastest solver, so no faster library may reduce its timeout.
        peers = {name: peer for name, peer in peers.items() if name.startswith("scikit-learn")}
    local_results = run_peers("local", peers, arguments.lead * seconds["threads"])
    if arguments.cluster_lead:
        for library, solvers in get_cluster_peers(workload).items():
            run_peers(library, solvers, arguments.cluster_lead * seconds["resident 2"])
    if arguments.commands:
        parameters = get_best_sklearn_parameters(workload, local_results)
        for name, duration in time_commands(workload, parameters).items():
            seconds[name] = duration
            print_result(name, Measurement(duration, ""))
    return {
        "shape": workload.X.shape,
        "read": estimate_read_seconds(workload.X),
        "seconds": seconds,
        "memory": timings["threads"].extra_memory,
        "peers": fastest_peers,
    }


def get_best_sklearn_parameters(
    workload: Workload, peer_results: dict[str, Measurement]
) -> dict[str, Any] | None:
    """Return the parameters of the fastest scikit-learn fit that converged, or None."""
    converged = [
        (result.seconds, name, result.tol)
        for name, result in peer_results.items()
        if not result.is_lower_bound
    ]
    if not converged:
        return None
    _, name, tol = min(converged)
    return get_sklearn_parameters(name.split()[1], workload, tol)


def print_result(name: str, result: Measurement) -> None:
    seconds = f"{'> ' * result.is_lower_bound}{result.seconds:.4f} s"
    print(f"  {name:38}{seconds:>12}  {result.note}", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_argument = parser.add_argument
    add_argument("names", nargs="*", metavar="CELL", help=", ".join([*GROUPS, *CELLS]))
    add_argument(
        "--data", type=Path, default=Path("data"), help="directory of the public data sets"
    )
    add_argument("--scale", type=float, default=1, help="multiplier for generated row counts")
    add_argument("--seed", type=int, default=0)
    add_argument(
        "--workers",
        type=int,
        nargs="*",
        default=[2],
        help="cluster sizes; pass no value to use threads only",
    )
    add_argument(
        "--lead",
        type=float,
        default=20,
        help="peer timeout, as a multiple of dist-logreg's time; 0 skips the peers",
    )
    add_argument("--cluster-lead", type=float, default=0, help="like --lead, for Spark and dask-ml")
    add_argument(
        "--commands",
        action="store_true",
        help="also time the train command and a scikit-learn script as subprocesses",
    )
    add_argument("--record", type=Path, help="JSON file for each cell's latest result")
    add_argument("--chart", type=Path, help="image file for a chart of the headline cells")
    arguments = parser.parse_args()
    names = arguments.names or ([] if arguments.record else ["quick"])
    arguments.names = [cell for name in names for cell in GROUPS.get(name, [name])]
    if unknown_cells := {name.partition(":")[0] for name in arguments.names} - set(CELLS):
        parser.error(f"unknown cell: {', '.join(sorted(unknown_cells))}")
    if arguments.cluster_lead and 2 not in arguments.workers:
        parser.error("--cluster-lead requires --workers 2")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    record_path = arguments.record
    records = json.loads(record_path.read_text()) if record_path and record_path.exists() else {}
    for name in arguments.names:
        cell, _, solver = name.partition(":")
        cell_options = CellOptions(
            np.random.default_rng(arguments.seed), arguments.scale, arguments.data
        )
        try:
            workload = replace(CELLS[cell](cell_options), solver=solver or "auto")
        except FileNotFoundError as error:
            print(f"{name}: skipped; {error.filename} does not exist (see --data)")
            continue
        print(f"{name}: {workload.X.shape[0]:,} × {workload.X.shape[1]:,}", flush=True)
        records[name] = benchmark_workload(workload, arguments)
        if record_path:
            record_path.write_text(json.dumps(records))
    print(results.format_table(records), results.format_summary(records), sep="\n\n")
    if arguments.chart:
        results.draw_chart(records).savefig(arguments.chart, dpi=110)


if __name__ == "__main__":
    main()
