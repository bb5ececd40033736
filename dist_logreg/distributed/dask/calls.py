"""Remote calls and their messages, over Dask's own connections and therefore under its TLS."""

import asyncio
import pickle
import socket
import sys
from collections.abc import Callable, Sequence
from itertools import batched
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle
import distributed
from distributed.comm import Comm
from distributed.comm.tcp import TLS
from distributed.core import ConnectionPool, clean_exception
from distributed.protocol import to_serialize
from distributed.protocol.pickle import dumps

_MAX_INLINE_BYTES = 1 << 16  # a larger buffer travels in a frame of its own, and is not copied
MAX_WAITING_CALLS = 256  # half the connections of one of Dask's pools

_connection_locks = WeakKeyDictionary[ConnectionPool, asyncio.Lock]()

Message = Sequence[Any]  # a pickle, followed by its out-of-band buffers


def encode_message(value: Any) -> Message:
    """Dask would inspect every item of `value`, which takes longer than a small round."""
    frames: list[Any] = []

    def keep_inline(buffer: pickle.PickleBuffer) -> bool:
        if not (is_small := buffer.raw().nbytes <= _MAX_INLINE_BYTES):
            frames.append(to_serialize(buffer.raw()))
        return is_small

    return [cloudpickle.dumps(value, protocol=5, buffer_callback=keep_inline), *frames]


def decode_message(message: Message) -> Any:
    return pickle.loads(message[0], buffers=message[1:])


async def call_handlers(
    client: distributed.Client, workers: list[str], operation: str, **arguments: Any
) -> list[Any]:
    """Call a handler of `workers`: through the scheduler, unless `client.direct_to_workers`."""
    request = {"op": operation, **arguments}
    if client.direct_to_workers:
        return [
            response
            for batch in batched(workers, MAX_WAITING_CALLS)
            for response in await _call_directly(client.rpc, batch, request)
        ]
    results = await client.scheduler.broadcast(msg=request, workers=workers)
    return [results[worker] for worker in workers]


async def _call_directly(
    pool: ConnectionPool, workers: Sequence[str], request: dict[str, Any]
) -> list[Any]:
    """Like Dask's own remote call on each of `workers`, with less work for each."""
    comms, is_answered = list[Comm](), False
    try:
        # Two callers that each held a part of a full pool would wait for each other.
        async with _connection_locks.setdefault(pool, asyncio.Lock()):
            for worker in workers:
                comms.append(await pool.connect(worker))
        for comm in comms:
            comm.allow_offload = False  # it would measure each message, which is already serialized
            await write_in_full_packets(comm, request)
        # The reads are concurrent, since one worker may be waiting for another that has failed.
        responses = await asyncio.gather(*map(_read_response, comms))
        is_answered = True
        return responses
    finally:
        for worker, comm in zip(workers, comms, strict=False):
            if not is_answered:
                comm.abort()  # its response could reach a later caller
            comm.allow_offload = pool.allow_offload
            pool.reuse(worker, comm)


async def _read_response(comm: Comm) -> Any:
    response = await comm.read()
    if isinstance(response, dict) and response["status"] == "uncaught-error":
        _get_result(response)  # raises the error
    return response


async def write_in_full_packets(comm: Comm, value: Any) -> None:
    """TLS writes 16 kB at a time. Sending each as a packet would cost half as much CPU again."""
    stream = comm.stream if isinstance(comm, TLS) and sys.platform == "linux" else None
    if stream and not stream.closed():
        stream.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
    await comm.write(value)
    if stream and not stream.closed():
        stream.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)


async def run_on_workers(
    client: distributed.Client, workers: list[str], function: Callable[..., Any], *arguments: Any
) -> list[Any]:
    """Like `Client.run`, which always goes through the scheduler."""
    responses = await call_handlers(client, workers, "run", **_encode_call(function, arguments))
    return list(map(_get_result, responses))


async def run_on_worker(
    pool: Any, worker: str, function: Callable[..., Any], *arguments: Any
) -> Any:
    """Call `function` on `worker` directly. `pool` is the `rpc` of a client or worker."""
    return _get_result(await pool(worker).run(**_encode_call(function, arguments)))


def _encode_call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> dict[str, Any]:
    payload: Any = dumps(arguments)
    if len(payload) > _MAX_INLINE_BYTES:  # both ends would copy it as part of the msgpack header
        payload = to_serialize(memoryview(payload))
    return {"function": dumps(function), "args": payload}


def _get_result(response: dict[str, Any]) -> Any:
    if response["status"] != "OK":
        raise clean_exception(**response)[1] or ConnectionError(response["exception_text"])
    return response["result"]
