"""The coordinator's side of the Dask transport, which turns a round into one call on each worker.

Rounds call handlers, which take under a millisecond, and not tasks, which take about 17.
"""

import asyncio
from collections import defaultdict
from functools import partial
from typing import Any

import distributed

from dist_logreg.distributed.backend import SchedulerLostError, WorkerLostError
from dist_logreg.distributed.dask.calls import (
    MAX_WAITING_CALLS,
    Message,
    call_handlers,
    decode_message,
    encode_message,
    run_on_workers,
)
from dist_logreg.distributed.dask.connection import get_or_compute
from dist_logreg.distributed.dask.handlers import WorkerRequest, install_handlers
from dist_logreg.distributed.dask.mailbox import RoundAbortedError, Route
from dist_logreg.distributed.dask.monitor import ClusterMonitor
from dist_logreg.distributed.execution import ShardResponse
from dist_logreg.distributed.shard import ShardRequest, StaleShardError


class DaskRoundRunner:
    """A `RoundRunner`. `shard_keys` maps each worker to its shards' Dask keys, by shard index."""

    def __init__(
        self,
        client: distributed.Client,
        monitor: ClusterMonitor,
        shard_keys: dict[str, dict[int, Any]],
        thread_counts: dict[str, int],
    ) -> None:
        self._client, self._monitor = client, monitor
        self._shard_keys, self._thread_counts = shard_keys, thread_counts
        get_or_compute(_install_worker_handlers, client, monitor)

    def __call__(self, shard_requests: list[ShardRequest]) -> list[ShardResponse]:
        try:
            return self._monitor.run_monitored(lambda: self._run_round(shard_requests))
        except (WorkerLostError, SchedulerLostError):  # these are subclasses of OSError
            raise
        except (OSError, StaleShardError) as error:
            raise WorkerLostError(f"lost the state of a worker ({error})") from error

    async def _run_round(self, shard_requests: list[ShardRequest]) -> list[ShardResponse]:
        messages, responses = self._build_messages(shard_requests), dict[int, Any]()
        call_workers = partial(call_handlers, self._client)
        if len(self._shard_keys) <= MAX_WAITING_CALLS:
            calls = [call_workers(group, "dist_logreg_round", message=m) for group, m in messages]
        else:
            # The first workers would wait in a collective for the last, which lack a connection.
            keys = {worker: next(iter(keys.values())) for worker, keys in self._shard_keys.items()}
            await asyncio.gather(
                *(
                    call_workers(group, "dist_logreg_start", message=m, keys=keys)
                    for group, m in messages
                )
            )
            calls = [call_workers(group, "dist_logreg_collect", keys=keys) for group, _ in messages]
        for (group, _), results in zip(messages, await asyncio.gather(*calls), strict=True):
            for worker, result in zip(group, results, strict=True):
                if result is None:  # for example, it was restarted at the same address
                    raise StaleShardError(f"worker {worker} no longer holds its shard")
                responses.update(zip(self._shard_keys[worker], decode_message(result), strict=True))
        ordered = [responses[index] for index in range(len(shard_requests))]
        if errors := [response for response in ordered if isinstance(response, Exception)]:
            raise min(errors, key=lambda error: isinstance(error, RoundAbortedError))
        return ordered

    def _build_messages(
        self, shard_requests: list[ShardRequest]
    ) -> list[tuple[list[str], Message]]:
        """Return each group of workers that need the same values, and its one message."""
        groups, routes, messages = defaultdict(list), {}, []
        for worker, keys in self._shard_keys.items():
            value_ids = tuple(
                tuple((key, id(value)) for key, value in shard_requests[index].values.items())
                for index in keys
            )
            groups[value_ids].append(worker)
            for index, key in keys.items():
                routes[divmod(index, shard_requests[0].grid_shape[1])] = Route(worker, key)
        for group in groups.values():
            requests = [shard_requests[index] for index in self._shard_keys[group[0]]]
            messages.append(
                (group, encode_message(WorkerRequest(requests, routes, self._thread_counts)))
            )
        return messages


def _install_worker_handlers(client: distributed.Client, monitor: ClusterMonitor) -> None:
    monitor.run_monitored(lambda: run_on_workers(client, sorted(monitor.workers), install_handlers))
