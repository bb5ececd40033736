"""Time peers from the click table's CSV file to a saved model with our held-out log-loss.

A peer is a module that takes TRAINING HELD_OUT MODEL VARIANT ITERATIONS. It prints `SAVED_LINE`,
which ends the timing, and then its held-out log-loss. An untimed search finds the variant and the
number of iterations that reach the target soonest. Only that setting is then timed.
"""

import logging
import math
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarking.file_benchmarks import build_train_run
from benchmarking.processes import ProcessResult, run_alternately, run_python
from benchmarking.table_shapes import get_table

import dist_logreg

_LOG_LOSS_TOLERANCE = 1e-3  # relative, in the peer's favor
_MAX_ITERATIONS, _BISECTION_STEPS = 512, 3


class Peer(NamedTuple):
    module: str
    variants: dict[str, int]  # the first number of iterations to try with each
    is_online: bool = False  # if so, further passes can only overfit once the log-loss has risen


PEERS = {
    "h2o": Peer("benchmarking.h2o_peer", {"L_BFGS": 16}),  # its other solvers need a Gram matrix
    "vowpal-wabbit": Peer(
        "benchmarking.vowpal_wabbit_peer",
        {
            **{f"-b 22 --learning_rate {rate}": 1 for rate in (0.25, 0.5, 0.1)},
            **{f"-b 22 --ftrl --ftrl_alpha {rate}": 1 for rate in (0.1, 0.3)},
            **{f"-b {bits} --learning_rate 0.25": 1 for bits in (20, 24)},
            "-b 24 --ftrl --ftrl_alpha 0.1": 1,
            "-b 22 --bfgs --l2 1 --mem 5": 4,
        },
        is_online=True,
    ),
    "scikit-learn": Peer("benchmarking.pipeline", {"newton-cg": 2, "lbfgs": 8}),
}


class Trial(NamedTuple):
    seconds: float
    variant: str
    iteration_count: int
    log_loss: float


def benchmark_peer(settings: Namespace, name: str) -> None:
    paths = [
        get_table(settings.directory, table, "csv", settings.rows, settings.seed)
        for table in ("clicks", "held-out")
    ]
    model_path = settings.output_directory / "model"
    runs = {"train": build_train_run(paths[0], model_path)}
    runs["train"]()
    logging.getLogger("dist_logreg").setLevel(logging.ERROR)  # unseen levels are expected
    log_loss = dist_logreg.load(model_path).evaluate(paths[1]).log_loss
    print(f"{name} on {paths[0].name}; our held-out log-loss is {log_loss:.5f}", flush=True)
    if name == "vowpal-wabbit":
        paths, runs["conversion to its format"] = _convert_tables(paths, settings.output_directory)
    run_peer = partial(run_python, "-m", PEERS[name].module, *paths, model_path.with_name("peer"))
    best, target = None, log_loss * (1 + _LOG_LOSS_TOLERANCE)
    for variant, first_count in PEERS[name].variants.items():
        timeout = best.seconds if best else settings.timeout  # a slower variant cannot win
        trials = _search_iterations(
            partial(_run_trial, run_peer, variant, timeout),
            first_count,
            target,
            PEERS[name].is_online,
        )
        best = min([*trials, *filter(None, [best])], default=None)
    if best:
        print(f"  fastest: {best.variant}, {best.iteration_count} iterations", flush=True)
        runs[name] = partial(run_peer, best.variant, best.iteration_count)
    else:
        print(f"  {name} did not reach {target:.5f}, within {settings.timeout:g} s a run")
    run_alternately(runs, settings.repeats, warm_up=False)


def _convert_tables(
    paths: list[Path], output_directory: Path
) -> tuple[list[Path], Callable[[], ProcessResult]]:
    """Convert to Vowpal Wabbit's format. Its time excludes this, which is reported separately."""
    converted_paths = [output_directory / f"{path.stem}.vw" for path in paths]
    convert = partial(run_python, "-m", "benchmarking.vowpal_wabbit_input")
    for path, converted_path in zip(paths, converted_paths, strict=True):
        convert(path, converted_path)
    return converted_paths, partial(convert, paths[0], converted_paths[0])


def _run_trial(
    run_peer: Callable[..., ProcessResult], variant: str, timeout: float, iteration_count: int
) -> Trial:
    """A run that exceeds `timeout` has an infinite time and log-loss."""
    try:
        result = run_peer(variant, iteration_count, timeout=timeout)
        log_loss, *notes = result.output.strip().split(maxsplit=1)
        trial = Trial(result.seconds, variant, iteration_count, float(log_loss))
        outcome = f"{result}, log-loss {trial.log_loss:.5f} {''.join(notes)}"
    except TimeoutError:
        trial = Trial(math.inf, variant, iteration_count, math.inf)
        outcome = f"stopped after {timeout:.1f} s"
    print(f"    {variant}, {iteration_count} iterations: {outcome}", flush=True)
    return trial


def _search_iterations(
    run_trial: Callable[[int], Trial], first_count: int, target: float, is_online: bool
) -> list[Trial]:
    """Double the iterations until `target` or a timeout, and then bisect. Return the successes."""
    low, high, previous_loss = first_count // 2, first_count, math.inf
    while target < (trial := run_trial(high)).log_loss < previous_loss and high < _MAX_ITERATIONS:
        low, high, previous_loss = high, 2 * high, trial.log_loss if is_online else math.inf
    trials = [trial]
    for _ in range(_BISECTION_STEPS):
        if high - low <= 1:
            break
        trials.append(trial := run_trial(middle := (low + high) // 2))
        low, high = (middle, high) if target < trial.log_loss < previous_loss else (low, middle)
    return [trial for trial in trials if trial.log_loss <= target]
