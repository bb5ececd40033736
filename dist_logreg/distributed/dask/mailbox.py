"""Messages between shards on Dask workers, and the abort that ends every wait for one.

Each worker keeps one of Dask's connections open to each peer, and writes messages to it without
waiting for a reply, which costs half as much as a remote call. The receiver leaves each message in
the `Mailbox` of its shard. If a connection closes, messages may be lost, so both ends abort.
"""

import asyncio
from collections.abc import Awaitable, Collection, Hashable
from contextlib import suppress
from typing import Any, NamedTuple

import distributed
from distributed.comm import Comm, connect

from dist_logreg.distributed.dask.calls import Message
from dist_logreg.distributed.shard import StaleShardError

_POLL_SECONDS = 0.25  # between checks that the worker still holds a mailbox's shard
_ABORT_TIMEOUT_SECONDS = 5  # for telling a peer, which may be the cause


class Route(NamedTuple):
    """The address of a shard."""

    worker: str
    key: Any  # of its Dask future


class RoundAbortedError(StaleShardError):
    """A shard stopped waiting because of another failure, which is reported in preference."""


class Mailbox:
    """The messages for one shard. It fails permanently once the shard or a peer has failed."""

    def __init__(self, worker: distributed.Worker) -> None:
        self.peers: Collection[Route] = ()  # known from the shard's first request
        self.is_in_round = False
        self.started_round: asyncio.Task[Message] | None = None  # until its response is collected
        self._worker, self._has_failed = worker, False
        self._messages: dict[Hashable, Message] = {}
        self._missing_tags: set[Hashable] = set()
        self._waiter: asyncio.Future[Any] | None = None
        self.abort_tasks: list[asyncio.Task[None]] = []

    def deliver_message(self, tag: Hashable, message: Message) -> None:
        if not self._has_failed:
            self._messages[tag] = message
        if tag in self._missing_tags:
            self._missing_tags.remove(tag)
            if self._waiter and not (self._missing_tags or self._waiter.done()):
                self._waiter.set_result(None)

    async def receive_messages(self, tags: list[Hashable]) -> list[Message]:
        self._missing_tags = set(tags) - self._messages.keys()
        if self._missing_tags:
            await self.wait_unless_aborted(asyncio.Future())
        self._raise_if_failed()
        return [self._messages.pop(tag) for tag in tags]

    async def wait_unless_aborted(self, awaitable: Awaitable[Any]) -> None:
        self._waiter = asyncio.ensure_future(awaitable)
        if self._has_failed:
            self._waiter.cancel()
        try:
            await self._waiter
        except asyncio.CancelledError:
            self._raise_if_failed()
            raise

    def abort_waits(self, should_notify: bool) -> None:
        """End this shard's wait, and if it is the first to fail, those of its peers too."""
        if should_notify and not self._has_failed:
            self.abort_tasks += [asyncio.create_task(self._send_abort(peer)) for peer in self.peers]
        self._has_failed = True
        self._messages.clear()
        if self._waiter:
            self._waiter.cancel()

    def _raise_if_failed(self) -> None:
        if self._has_failed:
            raise RoundAbortedError(f"{self._worker.address} abandoned a collective") from None

    async def _send_abort(self, peer: Route) -> None:
        with suppress(OSError):
            async with asyncio.timeout(_ABORT_TIMEOUT_SECONDS):
                await self._worker.rpc(peer.worker).dist_logreg_abort(key=peer.key)


class MessageRouter:
    """One worker's mailboxes, and its connections to other workers."""

    def __init__(self, worker: distributed.Worker) -> None:
        self._worker = worker
        self.mailboxes: dict[Any, Mailbox] = {}  # by the key of their shard
        self._connections: dict[str, asyncio.Task[Comm]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()  # the event loop keeps only weak references

    def get_mailbox(self, key: Any) -> Mailbox:
        """Return the mailbox of the shard `key`. It lasts while this worker holds the shard."""
        if key not in self.mailboxes:
            self.mailboxes[key] = Mailbox(self._worker)
            self._start_task(self._watch_shard(key))
        return self.mailboxes[key]

    async def connect_peers(self, workers: Collection[str], mailbox: Mailbox) -> list[Comm]:
        """Return a connection to each of `workers`. An abort of `mailbox` ends the wait."""
        for worker in workers:
            if worker not in self._connections:
                self._connections[worker] = self._start_task(self._open_connection(worker))
        tasks = [self._connections[worker] for worker in workers]
        if not all(task.done() for task in tasks):
            await mailbox.wait_unless_aborted(asyncio.wait(tasks))
        return [task.result() for task in tasks]

    async def read_messages(self, comm: Comm, sender: str) -> None:
        """Deliver what arrives from the worker `sender`, until the connection closes."""
        comm.allow_offload = False  # it would measure each message, which is already serialized
        try:
            while True:
                key, tag, message = await comm.read()
                self.get_mailbox(key).deliver_message(tag, message)
                del message
        except OSError:
            for mailbox in self.mailboxes.values():
                if any(peer.worker == sender for peer in mailbox.peers):
                    mailbox.abort_waits(should_notify=True)

    async def _open_connection(self, worker: str) -> Comm:
        try:
            comm = await connect(worker, **self._worker.connection_args)
            comm.allow_offload = False
            await comm.write({"op": "dist_logreg_stream", "sender": self._worker.address})
        except BaseException:
            del self._connections[worker]
            raise
        self._start_task(self._watch_connection(comm, worker))
        return comm

    async def _watch_connection(self, comm: Comm, worker: str) -> None:
        try:
            await self.read_messages(comm, worker)  # none arrives, but this detects the closing
        finally:
            del self._connections[worker]

    async def _watch_shard(self, key: Any) -> None:
        """Abort once the shard is released or moved. That also ends a wait for a frozen peer."""
        await asyncio.sleep(_POLL_SECONDS)
        while key in self._worker.data:
            await asyncio.sleep(_POLL_SECONDS)
        self.mailboxes[key].abort_waits(should_notify=self.mailboxes[key].is_in_round)
        await asyncio.gather(*self.mailboxes[key].abort_tasks)
        del self.mailboxes[key]

    def _start_task(self, coroutine: Any) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._forget_task)
        return task

    def _forget_task(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # else asyncio logs a failed connection that no shard waits for
