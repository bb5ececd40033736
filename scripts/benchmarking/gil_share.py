"""The fraction of a one-thread fit that holds the GIL. Its inverse caps the speed-up on threads.

py-spy samples a child process that repeats one warmed-up fit. It needs permission to trace that
process, which Linux's Yama module grants only to root unless `ptrace_scope` is 0.
"""

import math
import multiprocessing
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from benchmarking.critical_path import CASES

_SAMPLES_PER_SECOND, _MIN_SAMPLING_SECONDS = 200, 10
_LISTED_FUNCTION_COUNT = 12


@dataclass(frozen=True)
class GilProfile:
    """The samples of repeated fits of one case."""

    fit_seconds: float  # CPU time of one fit, without the profiler
    sample_count: int
    gil_counts: Counter[str]  # samples that hold the GIL, by the package's innermost function

    @property
    def gil_share(self) -> float:
        return self.gil_counts.total() / self.sample_count

    def format_breakdown(self) -> str:
        return "\n".join(
            f"{count / self.sample_count:8.2%}  {function}"
            for function, count in self.gil_counts.most_common(_LISTED_FUNCTION_COUNT)
        )


def measure_gil_share(
    case_name: str, seed: int, scale: Sequence[float], repeat_count: int
) -> GilProfile:
    """Sample at least `repeat_count` fits of `CASES[case_name]` in a child process."""
    if not (profiler := shutil.which("py-spy")):
        raise SystemExit("py-spy is not on PATH: pass `--group peers` to scripts/run.py")
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_repeat_fit, args=(case_name, seed, scale, sender), daemon=True)
    child.start()
    sender.close()  # so that `recv` raises EOFError if the child fails
    try:
        fit_seconds = receiver.recv()
        duration = max(_MIN_SAMPLING_SECONDS, math.ceil(repeat_count * fit_seconds))
        gil_counts = _record_gil_samples(profiler, child.pid, duration)
        if not child.is_alive():
            raise RuntimeError(f"the fit of {case_name} exited with code {child.exitcode}")
    finally:
        child.kill()
        child.join()
    # py-spy stops after duration × rate samples, including those that `--gil` discards.
    return GilProfile(fit_seconds, duration * _SAMPLES_PER_SECOND, gil_counts)


def _repeat_fit(case_name: str, seed: int, scale: Sequence[float], sender: Connection) -> None:
    """Send the CPU seconds of a warmed-up fit, and then repeat that fit while the parent lives."""
    workload = CASES[case_name][1](np.random.default_rng(seed), *scale)
    for _ in range(2):  # the first fit loads the kernels
        start_time = time.thread_time()
        workload.make_estimator(n_jobs=1).fit(workload.X, workload.y)
    sender.send(time.thread_time() - start_time)
    while multiprocessing.parent_process().is_alive():
        workload.make_estimator(n_jobs=1).fit(workload.X, workload.y)


def _record_gil_samples(profiler: str, pid: int, duration: int) -> Counter[str]:
    counts = Counter[str]()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "stacks.txt"
        command = [profiler, "record", "--gil", "--nolineno", "--full-filenames", "--format=raw"]
        command += [f"--pid={pid}", f"--rate={_SAMPLES_PER_SECOND}", f"--duration={duration}"]
        subprocess.run([*command, f"--output={path}"], check=True, stdout=subprocess.DEVNULL)
        for line in path.read_text().splitlines():
            stack, count = line.rsplit(" ", 1)
            counts[_get_innermost_function(stack.split(";"))] += int(count)
    return counts


def _get_innermost_function(frames: list[str]) -> str:
    """Return the last of py-spy's `frames` that is in the package, with a relative path."""
    for frame in reversed(frames):
        _, separator, path = frame.rpartition("/dist_logreg/")
        if separator:
            return f"{frame.split()[0]} ({path}"
    return "outside the package"
