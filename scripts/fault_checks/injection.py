"""Make a worker fail while it is inside a collective with other workers. Requires POSIX."""

import asyncio
import os
import signal
import sys
from dataclasses import dataclass
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

import cloudpickle
import distributed

from dist_logreg.distributed.dask.handlers import _ShardRun

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # the workers cannot import it

_WORKER_TTL_SECONDS = 3


@dataclass(frozen=True)
class CollectiveFault:
    """A fault in one collective. Only collectives that match `is_first_in_round` are counted."""

    kind: str  # "kill", "freeze" or "retire"
    collective_index: int
    is_first_in_round: bool
    is_after_send: bool  # after its message to one peer, or else before it sends any
    marker_path: Path  # created within the collective, as proof that the fault occurred there


class _FaultInjector:
    """Wraps two methods of `_ShardRun` in one worker process, and counts its collectives."""

    def __init__(self, worker: distributed.Worker, fault: CollectiveFault | None) -> None:
        self._worker, self._fault = worker, fault
        self.collective_counts = {True: 0, False: 0}  # by `is_first_in_round`
        self._is_due = False
        self._retirement: asyncio.Task[None] | None = None
        compute, send = _ShardRun._run_step, _ShardRun._send_messages
        self.original_methods = compute, send
        _ShardRun._run_step = lambda *arguments: self._run_step(compute, *arguments)
        _ShardRun._send_messages = lambda run, values: self._send_messages(
            partial(send, run), values
        )

    def _run_step(self, compute: Any, run: _ShardRun, execution: Any, received: Any) -> None:
        compute(run, execution, received)
        if not execution.response:
            is_first, fault = received is None, self._fault
            if fault and fault.is_first_in_round == is_first:
                self._is_due |= fault.collective_index == self.collective_counts[is_first]
            self.collective_counts[is_first] += 1

    async def _send_messages(self, send: Any, values: dict[Any, Any]) -> None:
        messages = list(values.items())
        if self._is_due and self._fault:
            self._is_due, sent_count = False, int(self._fault.is_after_send)
            await send(dict(messages[:sent_count]))
            await self._inject_fault(self._fault)
            messages = messages[sent_count:]
        await send(dict(messages))

    async def _inject_fault(self, fault: CollectiveFault) -> None:
        fault.marker_path.touch()
        if fault.kind != "retire":
            os.kill(os.getpid(), signal.SIGKILL if fault.kind == "kill" else signal.SIGSTOP)
            return
        self._retirement = asyncio.create_task(self._worker.close_gracefully(restart=True))
        while self._worker.status is distributed.Status.running:
            await asyncio.sleep(0.005)


def install_injector(fault: CollectiveFault | None, dask_worker: distributed.Worker) -> None:
    """For `Client.run`. With None, the collectives are only counted."""
    dask_worker.fault_injector = _FaultInjector(dask_worker, fault)


def remove_injector(dask_worker: distributed.Worker) -> dict[bool, int]:
    """Return the worker's count of first and of later collectives of a round."""
    injector = vars(dask_worker).pop("fault_injector")
    _ShardRun._run_step, _ShardRun._send_messages = injector.original_methods
    return injector.collective_counts


def shorten_timeouts(dask_scheduler: distributed.Scheduler) -> None:
    """Make a `local_cluster` restart a frozen worker within seconds, and not within a minute."""
    dask_scheduler.worker_ttl = _WORKER_TTL_SECONDS
    # The effective TTL is at least ten heartbeat intervals.
    distributed.scheduler.heartbeat_interval = lambda _: _WORKER_TTL_SECONDS / 10
    callback = dask_scheduler.periodic_callbacks["worker-ttl"]
    callback.stop()
    callback.callback_time = 250
    callback.start()
    for nanny in distributed.Nanny._instances:
        nanny.handlers["kill"] = update_wrapper(partial(nanny.kill, timeout=1), nanny.kill)
