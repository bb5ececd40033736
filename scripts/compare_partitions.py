"""Compare row, column and grid partitioning on a generated tall and a generated wide problem.

python scripts/run.py scripts/compare_partitions.py [--workers N | --scheduler ADDRESS] [--out DIR]

For your own data, use `dist-logreg compare`.
"""

import argparse
from contextlib import nullcontext

import numpy as np
from benchmarking.workloads import make_factor_data

import dist_logreg
from dist_logreg.comparison.results import prepare_output_paths, write_comparisons


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    cluster_group = parser.add_mutually_exclusive_group()
    cluster_group.add_argument("--workers", type=int, help="worker count of the local cluster")
    cluster_group.add_argument("--scheduler", help="address of an existing cluster")
    parser.add_argument("--out", default="comparison", help="directory for the three output files")
    parser.add_argument(
        "--methods", default="gd,lbfgs,sag", help="solvers to run in addition to auto"
    )
    parser.add_argument("--max-iter", type=int, default=40, help="iteration limit for --methods")
    parser.add_argument(
        "--size", type=int, default=100, help="smaller dimension of X; the larger is 100 times it"
    )
    arguments = parser.parse_args()
    prepare_output_paths(arguments.out)
    rng, short_side, long_side = np.random.default_rng(0), arguments.size, 100 * arguments.size
    problems = {
        "tall": (make_factor_data(long_side, short_side, 8, 0.3, rng), 1.0),
        "wide": (make_factor_data(short_side, long_side, 8, 0.1, rng), 0.01),
    }
    options = {"methods": arguments.methods.split(","), "max_iter": arguments.max_iter}
    results = {}
    with nullcontext() if arguments.scheduler else dist_logreg.local_cluster(arguments.workers):
        for name, (data, C) in problems.items():
            results[name] = dist_logreg.compare(
                *data, C=C, scheduler=arguments.scheduler, **options
            )
            print(f"{name}: {results[name]}\n", flush=True)
    write_comparisons(results, arguments.out)


if __name__ == "__main__":
    main()
