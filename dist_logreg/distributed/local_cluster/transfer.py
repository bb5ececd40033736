"""Send a value to a worker of a local cluster through a Unix socket, as `Client.scatter` would.

TLS over TCP takes about five times the CPU time. The socket is in the cluster's directory, which
only its user can enter and which is removed with the cluster. It exists for a single transfer, and
the data is never in a file. The value's header and key still travel under TLS.
"""

import asyncio
import secrets
import socket
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import distributed
import numpy as np
from distributed.protocol import deserialize, serialize
from distributed.utils import ensure_memoryview

from dist_logreg.distributed.dask.calls import run_on_worker
from dist_logreg.distributed.local_cluster.cluster import LocalClient


async def send_value(client: LocalClient, worker: str, value: Any) -> distributed.Future | None:
    """Store `value` on `worker`. Return None if `worker` is paused or no socket can be opened."""
    with _open_listener(client.directory) as listener:
        if not listener:
            return None
        key = f"{type(value).__name__}-{uuid.uuid4().hex}"
        header, frames = serialize(value, on_error="raise")
        sizes = [ensure_memoryview(frame).nbytes for frame in frames]
        sender = asyncio.create_task(_send_frames(listener, list(map(ensure_memoryview, frames))))
        try:
            nbytes = await run_on_worker(
                client.rpc, worker, _receive_value, listener.getsockname(), key, header, sizes
            )
        finally:
            sender.cancel()
            await asyncio.gather(sender, return_exceptions=True)  # the receiver reports a failure
    if nbytes is None:
        return None
    future: distributed.Future = distributed.Future(key, client)
    await client.scheduler.update_data(who_has={key: [worker]}, nbytes=nbytes, client=client.id)
    return future


@contextmanager
def _open_listener(directory: Path) -> Iterator[socket.socket | None]:
    path = directory / secrets.token_hex(4)
    with ExitStack() as stack:
        try:
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(str(path))
        except (AttributeError, OSError):  # on Windows, or for a path of over about 100 bytes
            yield None
        else:
            stack.callback(path.unlink, missing_ok=True)
            listener.setblocking(False)
            listener.listen()
            yield listener


async def _send_frames(listener: socket.socket, frames: list[memoryview]) -> None:
    with listener:  # if `accept` fails, closing ends the receiver's wait
        connection, _ = await asyncio.get_running_loop().sock_accept(listener)
    with connection:
        # Blocking calls in a thread, because the event loop would wake for every 200 kB.
        # The thread has its own descriptor, which cannot be closed and reused while it writes.
        try:
            await asyncio.to_thread(_write_frames, connection.dup(), frames)
        finally:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # ends the thread's call after a cancellation


def _write_frames(connection: socket.socket, frames: list[memoryview]) -> None:
    with connection:
        connection.setblocking(True)
        for frame in filter(None, frames):
            connection.sendall(frame)


# The functions below run on the workers.


async def _receive_value(
    path: str, key: str, header: dict[str, Any], sizes: list[int], dask_worker: distributed.Worker
) -> dict[str, int] | None:
    """Store the value as `key`, and return its size by key, as the scheduler expects it."""
    if dask_worker.status != distributed.Status.running:
        return None
    value = await asyncio.to_thread(lambda: deserialize(header, _receive_frames(path, sizes)))
    return dask_worker.update_data({key: value})["nbytes"]


def _receive_frames(path: str, sizes: list[int]) -> list[memoryview]:
    # NumPy requests huge pages, which a `bytearray` does not.
    frames = [np.empty(size, np.uint8).data for size in sizes]
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        for remainder in frames:
            while remainder:
                if not (byte_count := connection.recv_into(remainder, 0, socket.MSG_WAITALL)):
                    raise ConnectionError("the client closed its socket during a transfer")
                remainder = remainder[byte_count:]
    return frames
