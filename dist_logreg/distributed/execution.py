"""A shard's progress through one request, and the transport for shards within one process."""

import time
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from dist_logreg._utils.thread_pool import parallel_map
from dist_logreg.distributed.collectives import Exchange
from dist_logreg.distributed.shard import Reply, Shard, ShardRequest
from dist_logreg.distributed.slicing import Position
from dist_logreg.distributed.traffic import Traffic, count_payload_bytes

_NO_EXCHANGE = Exchange({}, [])


class ShardResponse(NamedTuple):
    """A shard's reply, and its costs in the round."""

    reply: Reply
    compute_seconds: float
    sent_bytes: int  # to other shards
    received_bytes: int  # from other shards


class Execution:
    """One shard running one request. A transport calls `run_step` until `response` is set."""

    def __init__(self, shard: Shard, request: ShardRequest) -> None:
        self.position, self._steps = shard.position, shard.run_request(request)
        self.exchange = _NO_EXCHANGE  # the step for which the shard is waiting
        self.response: ShardResponse | None = None
        self._compute_seconds, self._sent_bytes, self._received_bytes = 0.0, 0, 0

    def run_step(self, received: Any) -> None:
        """Compute up to the next exchange, given the messages of the last one, or at first None."""
        start_time, reply = time.perf_counter(), None
        if received:
            self._received_bytes += count_payload_bytes(received)
        self.exchange = _NO_EXCHANGE  # frees the messages
        try:
            self.exchange = self._steps.send(received)
        except StopIteration as end:
            reply = end.value
        else:
            self._sent_bytes += count_payload_bytes(self.exchange.messages)
        self._compute_seconds += time.perf_counter() - start_time
        if reply is not None:
            costs = self._compute_seconds, self._sent_bytes, self._received_bytes
            self.response = ShardResponse(reply, *costs)


def count_traffic(
    requests: Sequence[ShardRequest], responses: Sequence[ShardResponse], seconds: float
) -> Traffic:
    """Return the traffic of a round of `seconds`, as if each shard were on its own worker."""
    shared_bytes = requests[0].count_constant_bytes()
    coordinator_bytes = peer_bytes = busiest_bytes = 0
    compute_seconds = 0.0
    for request, (reply, shard_seconds, sent_bytes, received_bytes) in zip(
        requests, responses, strict=True
    ):
        byte_count = shared_bytes + count_payload_bytes([*request.values.values(), *reply.values()])
        coordinator_bytes += byte_count
        peer_bytes += sent_bytes
        busiest_bytes = max(busiest_bytes, byte_count + sent_bytes + received_bytes)
        compute_seconds = max(compute_seconds, shard_seconds)
    byte_counts = coordinator_bytes + peer_bytes, coordinator_bytes, busiest_bytes
    return Traffic(1, *byte_counts, seconds, compute_seconds)


def run_local_round(shards: Sequence[Shard], requests: list[ShardRequest]) -> list[ShardResponse]:
    """Run a round within this process. Large shards that can advance do so in parallel."""
    # A round reads each entry several times, so its bytes stand for the work.
    work = sum(shard.nbytes for shard in shards)
    start_time, executions = time.perf_counter(), list(map(Execution, shards, requests))
    channels = defaultdict[tuple[Position, Position], deque[Any]](deque)  # by source and recipient
    ready: list[tuple[Execution, Any]] = [(execution, None) for execution in executions]
    while ready:
        parallel_map(lambda pair: pair[0].run_step(pair[1]), ready, work)
        for execution, _ in ready:
            for recipient, message in execution.exchange.messages.items():
                channels[execution.position, recipient].append(message)
        ready = []
        for execution in executions:
            sources, position = execution.exchange.sources, execution.position
            if not execution.response and all(channels[source, position] for source in sources):
                received = {source: channels[source, position].popleft() for source in sources}
                ready.append((execution, received))
    seconds = time.perf_counter() - start_time  # the shards may have taken turns on the threads
    responses = [
        ShardResponse(response.reply, seconds, response.sent_bytes, response.received_bytes)
        for execution in executions
        if (response := execution.response)
    ]
    assert len(responses) == len(shards), "a shard is waiting for a message that none will send"
    return responses
