"""Inject seeded faults into real processes; every fit must reach the optimum. Requires POSIX.

python scripts/run.py scripts/faults.py JOB [--trials N] [--seed N]
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from fault_checks.collectives import check_collective_faults
from fault_checks.coordinator import check_coordinator_faults
from fault_checks.resources import check_disk_spilling, check_leaks, check_recovery_cost
from fault_checks.workers import check_starts, check_worker_faults


def main() -> None:
    jobs = {
        "workers": (check_worker_faults, 100),
        "collectives": (check_collective_faults, 100),
        "coordinator": (check_coordinator_faults, 20),
        "leaks": (check_leaks, 200),
        "cost": (check_recovery_cost, 1),
        "disk": (check_disk_spilling, 50),
        "starts": (check_starts, 100),
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--trials", type=int)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    job, default_trial_count = jobs[arguments.job]
    with tempfile.TemporaryDirectory() as directory:
        sys.exit(
            not job(
                arguments.trials or default_trial_count,
                np.random.default_rng(arguments.seed),
                Path(directory),
            )
        )


if __name__ == "__main__":
    main()
