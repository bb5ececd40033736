"""Faults of the process that runs the command."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from benchmarking.workloads import Workload, make_factor_data
from fault_checks.support import write_table

import dist_logreg


def check_coordinator_faults(trial_count: int, rng: np.random.Generator, directory: Path) -> bool:
    """SIGKILL `dist-logreg train` at random times, and resume it with a different layout."""
    X, y = make_factor_data(20_000, 60, 8, 1.0, rng)
    table, output_directory = write_table(X, y, directory), directory / "out"
    reference, failures, resume_count = dist_logreg.train(table, "y", scale="none", tol=1e-8), [], 0
    output_directory.mkdir()
    command = [sys.executable, "-m", "dist_logreg", "train", table, "--label=y", "--scale=none"]
    command += [
        "--solver=gd",
        "--quiet",
        f"--model={output_directory}/model",
        f"--checkpoint={output_directory}/progress",
    ]

    def get_checkpoint_mtime() -> int:
        with suppress(FileNotFoundError):
            return (output_directory / "progress").stat().st_mtime_ns
        return 0

    for trial in range(trial_count + 1):
        partition, worker_count = rng.choice(["row", "column", "2x2"]), rng.integers(1, 4)
        layout = f"--partition={partition}", f"--workers={worker_count}"
        previous_mtime, descendants = get_checkpoint_mtime(), []
        with subprocess.Popen(
            [*command, *layout], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as process:
            # Every fourth kill occurs during start-up, the others after a checkpoint write.
            while trial % 4 and process.poll() is None and get_checkpoint_mtime() == previous_mtime:
                time.sleep(0.01)
            with suppress(subprocess.TimeoutExpired):
                process.wait(rng.uniform(0, 2 if trial % 4 else 4) if trial < trial_count else None)
            with suppress(psutil.NoSuchProcess):
                descendants = psutil.Process(process.pid).children(recursive=True)
            process.kill()
            stderr = process.communicate()[1]
        resume_count += "resuming after" in stderr
        alive = psutil.wait_procs(descendants, 20)[1]
        failures += [
            f"orphan process: {orphan}"
            for orphan in alive
            if orphan.status() != psutil.STATUS_ZOMBIE
        ]
        failures += [stderr] * (process.returncode > 0 or "Traceback" in stderr)
        if (output_directory / "model").exists():
            is_accurate, gap = Workload(X, y, 1.0).check_accuracy(
                dist_logreg.load(output_directory / "model"), reference
            )
            failures += [gap] * (not is_accurate)
            (output_directory / "model").unlink()
        if trial % 4 or not process.returncode:
            failures += ["the checkpoint was not resumed"] * (
                bool(previous_mtime) and "resuming after" not in stderr
            )
        if not process.returncode:
            failures += [f"leftover file: {path.name}" for path in output_directory.iterdir()]
        print(
            f"{trial:3} {' '.join(layout)}: exit {process.returncode}; {stderr.strip()}", flush=True
        )
    print(f"{trial_count} kills, {resume_count} resumptions, failures: {failures}")
    return not failures
