"""Keep the failure of one TLS connection from breaking the thread's other connections.

OpenSSL has one error queue per thread. When a system call fails, as with EPIPE, CPython raises
`OSError` and leaves the entry in the queue (https://github.com/python/cpython/issues/148594).
The thread's next read or write that would block then raises that error on a healthy socket.
All of a Dask process's connections share one thread, so a scheduler drops a live worker.
"""

import ssl
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

# The other methods of `SSLSocket` that perform I/O call one of these.
_IO_METHODS = "read", "write", "send", "do_handshake", "unwrap"


@cache
def isolate_tls_errors() -> None:
    """Make every `ssl.SSLSocket` of this process, open ones too, clear the errors it leaves."""
    for name in _IO_METHODS:
        setattr(ssl.SSLSocket, name, _wrap_io_method(getattr(ssl.SSLSocket, name)))


def _wrap_io_method(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call_and_clear(*args: Any, **kwargs: Any) -> Any:
        try:
            result = method(*args, **kwargs)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            raise  # OpenSSL reports these only when the queue is empty
        except OSError:
            _clear_error_queue()
            raise
        # A handshake or an end of file can succeed although a write to the peer failed.
        if not result:
            _clear_error_queue()
        return result

    return call_and_clear


def _clear_error_queue() -> None:
    """`ssl` does not expose `ERR_clear_error`, but calls it whenever it creates a TLS object."""
    _get_context().wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_side=True)


@cache
def _get_context() -> ssl.SSLContext:
    return ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
