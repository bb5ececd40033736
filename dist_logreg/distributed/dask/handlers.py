"""The worker's side of the Dask transport: run a round's request on this worker's shards.

A shard computes in the worker's thread pool, and waits for its peers in the event loop. It thus
holds no thread while it waits, and concurrent fits cannot deadlock.
"""

import asyncio
import sys
from collections import Counter
from typing import Any, NamedTuple

import distributed
from distributed.comm import Comm

from dist_logreg._utils.thread_pool import use_threads
from dist_logreg.distributed.dask.calls import (
    Message,
    decode_message,
    encode_message,
    write_in_full_packets,
)
from dist_logreg.distributed.dask.mailbox import MessageRouter, Route
from dist_logreg.distributed.execution import Execution, ShardResponse
from dist_logreg.distributed.shard import Shard, ShardRequest, StaleShardError
from dist_logreg.distributed.slicing import Position


class WorkerRequest(NamedTuple):
    """The message to one or more workers in one round."""

    shard_requests: list[ShardRequest]  # for the shards of each worker, in the order of `routes`
    routes: dict[Position, Route]  # of all shards
    thread_counts: dict[str, int]  # by worker

    def __repr__(self) -> str:
        return "WorkerRequest"  # the fields would put the user's data into Dask's logs


def install_handlers(dask_worker: distributed.Worker) -> None:
    """Unlike `Client.run`, a handler is not unpickled and logged on each call."""
    if "dist_logreg_round" not in dask_worker.handlers:
        _raise_open_file_limit()
        handlers = RoundHandlers(dask_worker)
        dask_worker.handlers |= {
            "dist_logreg_round": handlers.run_round,
            "dist_logreg_start": handlers.start_round,
            "dist_logreg_collect": handlers.collect_round,
            "dist_logreg_stream": handlers.read_stream,
            "dist_logreg_abort": handlers.abort_shard,
        }


def _raise_open_file_limit() -> None:
    """Each peer takes two sockets, and the usual soft limit is 1,024 files."""
    if sys.platform == "linux":
        import resource

        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


class RoundHandlers:
    """The operations that one worker offers to coordinators and to its peers."""

    def __init__(self, worker: distributed.Worker) -> None:
        self.worker, self.router = worker, MessageRouter(worker)

    async def run_round(self, message: Message) -> Message:
        """Return a `ShardResponse` or an exception for each of this worker's shards."""
        (shard_requests, routes, thread_counts), address = (
            decode_message(message),
            self.worker.address,
        )
        positions = [position for position, route in routes.items() if route.worker == address]
        threads = (
            asyncio.Semaphore(thread_counts[address]),
            max(1, thread_counts[address] // len(positions)),
        )
        runs = [
            _ShardRun(self, position, routes, *threads).run_request(shard_request)
            for position, shard_request in zip(positions, shard_requests, strict=True)
        ]
        return encode_message([await runs[0]] if len(runs) == 1 else await asyncio.gather(*runs))

    def start_round(self, message: Message, keys: dict[str, Any]) -> None:
        """Start `run_round`, and keep its task in the mailbox of this worker's entry of `keys`."""
        mailbox = self.router.get_mailbox(keys[self.worker.address])
        mailbox.started_round = asyncio.create_task(self.run_round(message))

    async def collect_round(self, keys: dict[str, Any]) -> Message | None:
        mailbox = self.router.get_mailbox(keys[self.worker.address])
        task, mailbox.started_round = mailbox.started_round, None
        return await task if task else None

    async def read_stream(self, comm: Comm, sender: str) -> distributed.Status:
        await self.router.read_messages(comm, sender)
        return distributed.Status.dont_reply

    def abort_shard(self, key: Any) -> None:
        self.router.get_mailbox(key).abort_waits(should_notify=False)


class _ShardRun:
    """One shard in one round. It computes on `thread_count` threads while it holds `semaphore`."""

    def __init__(
        self,
        handlers: RoundHandlers,
        position: Position,
        routes: dict[Position, Route],
        semaphore: asyncio.Semaphore,
        thread_count: int,
    ) -> None:
        self._worker, self._router = handlers.worker, handlers.router
        self._position, self._routes, self._key = position, routes, routes[position].key
        self._semaphore, self._thread_count = semaphore, thread_count
        self._mailbox = self._router.get_mailbox(self._key)
        self._mailbox.peers = routes.values()
        self._message_counts = Counter[tuple[Position, Position]]()  # by source and recipient

    async def run_request(self, request: ShardRequest) -> ShardResponse | Exception:
        """An exception is returned: the worker would log a raised one with the user's data."""
        worker, self._sequence_number = self._worker, request.sequence_number
        self._mailbox.is_in_round = True
        try:
            if not isinstance(shard := worker.data.get(self._key), Shard):
                raise StaleShardError(f"worker {worker.address} no longer holds its shard")
            response = await self._run_steps(Execution(shard, request))
        except Exception as error:
            self._mailbox.abort_waits(should_notify=True)
            return error.with_traceback(None)  # the frames would keep the shard alive
        finally:
            self._mailbox.is_in_round = False
        if self._key in worker.data:  # replace any copy that Dask spilled during the round
            worker.data[self._key] = shard
        return response

    async def _run_steps(self, execution: Execution) -> ShardResponse:
        loop, executor, received = asyncio.get_running_loop(), self._worker.executor, None
        while True:
            if execution.exchange.is_intermediate:  # shorter than a switch to another thread
                self._run_step(execution, received)
            else:
                async with self._semaphore:
                    await loop.run_in_executor(executor, self._run_step, execution, received)
            if execution.response:
                return execution.response
            await self._send_messages(execution.exchange.messages)
            sources = execution.exchange.sources
            tags = [self._create_tag(source, self._position) for source in sources]
            messages = await self._mailbox.receive_messages(tags)
            received = dict(zip(sources, map(decode_message, messages), strict=True))
            del messages

    def _run_step(self, execution: Execution, received: Any) -> None:
        with use_threads(self._thread_count):
            execution.run_step(received)

    async def _send_messages(self, values: dict[Position, Any]) -> None:
        routes, messages = [self._routes[recipient] for recipient in values], dict[int, Message]()
        comms = await self._router.connect_peers([route.worker for route in routes], self._mailbox)
        for comm, route, (recipient, value) in zip(comms, routes, values.items(), strict=True):
            if id(value) not in messages:  # an all-gather sends one value to every peer
                messages[id(value)] = encode_message(value)
            tag = self._create_tag(self._position, recipient)
            await write_in_full_packets(comm, (route.key, tag, messages[id(value)]))

    def _create_tag(self, source: Position, recipient: Position) -> Any:
        """Identify the next message of this round between two shards, so that none is stale."""
        self._message_counts[source, recipient] += 1
        return self._sequence_number, self._message_counts[source, recipient], *source
