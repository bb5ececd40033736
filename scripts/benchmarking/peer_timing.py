"""Time a peer at the loosest tolerance that reaches the optimality gap, in a child process."""

import math
import multiprocessing
import os
import signal
import statistics
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

from benchmarking.peers import Peer
from benchmarking.workloads import Workload

REPEATS = 3
WARM_UP_SECONDS = 0.3  # longer than BLAS threads busy-wait after a fork restarts them
_TOL_FACTOR, _MAX_TOL_STEP = 10**0.5, 24  # each step divides the tolerance by the factor
_WARM_UP_ROWS = 300
# A peer's timeout is the factor times the fastest time so far, plus the slack in seconds.
_TIMEOUT_FACTOR, _TIMEOUT_SLACK = 1.2, 0.1


@dataclass(frozen=True)
class Measurement:
    seconds: float
    note: str
    is_lower_bound: bool = False  # the optimality gap was not reached within `seconds`
    tol: float | None = None


def time_peers(
    peers: dict[str, Peer], workload: Workload, reference: Any, timeout: float
) -> dict[str, Measurement]:
    """Time each peer in turn, reducing `timeout` to just above the fastest time so far."""
    results = {}
    for name, peer in peers.items():
        results[name] = result = time_peer(peer, workload, reference, timeout)
        if not result.is_lower_bound:
            timeout = min(timeout, _TIMEOUT_FACTOR * result.seconds + _TIMEOUT_SLACK)
    return results


def time_peer(peer: Peer, workload: Workload, reference: Any, timeout: float) -> Measurement:
    """Kill the peer if one fit exceeds `timeout` seconds. A failure counts as infinite time."""
    fork_context = multiprocessing.get_context("fork")  # shares X
    receiver, sender = fork_context.Pipe(duplex=False)
    child = fork_context.Process(target=_search_tolerance, args=(peer, workload, reference, sender))
    child.start()
    sender.close()
    previous_note, has_converged = "", False
    try:
        while isinstance(message := receiver.recv(), float):  # the tolerance of a new fit
            # After one converged fit, the repeats run without a timeout.
            if not receiver.poll(None if has_converged else timeout):
                return Measurement(
                    timeout, f"stopped at tol {message:.0e}{previous_note}", is_lower_bound=True
                )
            measurement = receiver.recv()
            previous_note, has_converged = (
                f"; before that, {measurement.note}",
                has_converged or not measurement.is_lower_bound,
            )
        return message
    except EOFError:
        return Measurement(math.inf, "failed", is_lower_bound=True)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # includes the peer's subprocesses
        child.kill()
        child.join()


def _search_tolerance(peer: Peer, workload: Workload, reference: Any, sender: Connection) -> None:
    """Find the loosest sufficient tolerance, and send the median time at it to `sender`.

    Each fit first sends its tolerance and then its `Measurement`, so the parent can time it out.
    """
    os.setpgrp()
    os.environ["PYTHONWARNINGS"] = "ignore"
    warnings.simplefilter("ignore")
    row_slice = slice(None, None, max(1, len(workload.y) // _WARM_UP_ROWS))
    if len(set(workload.y[row_slice])) > 1:
        warm_up_workload = peer.prepare(
            replace(workload, X=workload.X[row_slice], y=workload.y[row_slice])
        )
        deadline = time.perf_counter() + WARM_UP_SECONDS
        while time.perf_counter() < deadline:
            peer.fit(warm_up_workload, peer.initial_tol)
    prepared = peer.prepare(workload)

    @cache
    def time_fit(step: int, repeat: int = 0) -> tuple[Measurement, float]:
        sender.send(tol := peer.initial_tol / _TOL_FACTOR**step)
        start_time = time.perf_counter()
        model = peer.fit(prepared, tol)
        seconds = time.perf_counter() - start_time
        error, accuracy = workload.compute_error(model, reference)
        result = Measurement(seconds, f"tol {tol:.0e}, {accuracy}", not error <= 1, tol)
        sender.send(result)
        return result, error

    step = 0
    while (error := time_fit(step)[1]) > 1 and step < _MAX_TOL_STEP:
        # Each step reduces the gap about tenfold. Half the estimated steps rarely overshoot.
        step += max(1, int(math.log10(min(error, 1e6)) / 2))
    if time_fit(step)[0].is_lower_bound:
        sender.send(replace(time_fit(step)[0], seconds=math.inf))
        return
    while step and not time_fit(step - 1)[0].is_lower_bound:
        step -= 1
    results = [time_fit(step)[0], *(time_fit(step, repeat)[0] for repeat in range(1, REPEATS))]
    sender.send(
        replace(results[0], seconds=statistics.median(result.seconds for result in results))
    )
