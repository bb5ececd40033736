"""Measure the wall time and the peak memory of Python processes."""

import math
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_POLL_SECONDS = 0.05
SAVED_LINE = "saved"  # a peer prints this line when it has written its model


@dataclass(frozen=True)
class ProcessResult:
    seconds: float
    memory: float  # the peak of the resident set sizes, summed over the process tree
    output: str = ""

    def __str__(self) -> str:
        return f"{self.seconds:7.2f} s {self.memory / 1e9:6.2f} GB"


def run_python(
    *arguments: object, timeout: float = math.inf, checkout: Path | None = None
) -> ProcessResult:
    """Run Python until it exits or prints `SAVED_LINE`, or kill it and raise `TimeoutError`.

    `output` is what follows that line. `checkout` is the directory to import dist_logreg from.
    """
    command, start_time = [sys.executable, *map(str, arguments)], time.perf_counter()
    with (
        ThreadPoolExecutor(1) as pool,
        psutil.Popen(
            command,
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parent.parent,
            env=os.environ | ({"PYTHONPATH": str(checkout.resolve())} if checkout else {}),
            start_new_session=True,
        ) as process,
    ):
        try:
            end_time, memory = pool.submit(_wait_for_model, process), 0
            while not wait([end_time], _POLL_SECONDS).done:
                with suppress(psutil.Error):
                    members = process, *process.children(recursive=True)
                    memory = max(memory, sum(member.memory_info().rss for member in members))
                if time.perf_counter() > start_time + timeout:
                    raise TimeoutError
            output = process.stdout.read()
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)  # a peer may have started a server
            raise
    if process.returncode:
        raise RuntimeError(f"{command} failed")
    return ProcessResult(end_time.result() - start_time, memory, output)


def _wait_for_model(process: psutil.Popen) -> float:
    any(line.strip() == SAVED_LINE for line in process.stdout)
    return time.perf_counter()


def run_alternately(
    runs: dict[str, Callable[[], ProcessResult]], repeats: int, warm_up: bool = True
) -> dict[str, ProcessResult]:
    """Run each in turn, `repeats` times, and print the medians as multiples of the first's.

    The warm-up is an untimed turn, which compiles the kernels and fills the page cache.
    """
    turns = [{name: run() for name, run in runs.items()} for _ in range(warm_up + repeats)]
    medians: dict[str, ProcessResult] = {}
    for name in runs:
        seconds = [turn[name].seconds for turn in turns[warm_up:]]
        memory = statistics.median(turn[name].memory for turn in turns[warm_up:])
        medians[name] = result = ProcessResult(statistics.median(seconds), memory)
        unit = next(iter(medians.values()))
        print(
            f"  {name:24}{result} {result.seconds / unit.seconds:6.2f}× time "
            f"{result.memory / max(unit.memory, 1):6.2f}× memory  "
            f"({min(seconds):.2f} to {max(seconds):.2f} s)",
            flush=True,
        )
    return medians
