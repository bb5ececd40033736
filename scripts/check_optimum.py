"""Compare seeded random fits with an independent optimum.

    python scripts/run.py scripts/check_optimum.py --count 3000

Fails if a fit reports convergence with a gap above 1e-6, or if over 1% of the fits warn.
"""

import argparse
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from random_fits.comparison import MAX_GAP, compare_with_optimum
from threadpoolctl import threadpool_limits

from dist_logreg.optimize.solvers.registry import SOLVERS


def limit_threads() -> None:
    threadpool_limits(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--solver", choices=SOLVERS, default="auto")
    parser.add_argument("--max-iter", type=int, default=10_000)
    parser.add_argument("--constrained", action="store_true", help="add bounds and penalty factors")
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.count)
    options = {"solver": arguments.solver, "max_iter": arguments.max_iter, "n_jobs": 1}
    options["is_constrained"] = arguments.constrained
    counts, max_gap = Counter[str](), 0.0
    with ProcessPoolExecutor(initializer=limit_threads) as pool:
        for comparison in pool.map(partial(compare_with_optimum, **options), seeds):
            counts[comparison.verdict] += 1
            max_gap = max(max_gap, comparison.gap if comparison.is_converged else 0)
            if comparison.verdict != "optimal":
                print(comparison, flush=True)
    print(dict(counts), f"largest gap of a converged fit: {max_gap:.1e} (allowed: {MAX_GAP})")
    sys.exit(counts["falsely converged"] > 0 or counts["warned"] > 0.01 * arguments.count)


if __name__ == "__main__":
    main()
