"""Break one TLS connection and read another. It must not import dist_logreg, which is the fix."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress


@contextmanager
def open_connection(certificate_path, key_path):
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_context.load_cert_chain(certificate_path, key_path)
    client_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client_context.check_hostname, client_context.verify_mode = False, ssl.CERT_NONE
    client_socket, server_socket = socket.socketpair()
    with ThreadPoolExecutor(1) as executor:
        handshake = executor.submit(server_context.wrap_socket, server_socket, server_side=True)
        with client_context.wrap_socket(client_socket) as client, handshake.result() as server:
            server.send(b"x")
            client.recv(1)  # consumes the session tickets
            client.setblocking(False)
            yield client, server


def is_error_isolated(certificate_path, key_path, method="recv", args=(1,)):
    """Return whether an idle connection still works after `method` fails on a closed one."""
    with (
        open_connection(certificate_path, key_path) as (closed_socket, closed_peer),
        open_connection(certificate_path, key_path) as (open_socket, open_peer),
    ):
        closed_peer.close()
        with suppress(OSError):
            getattr(closed_socket, method)(*args)
        try:
            open_socket.recv(1)
        except ssl.SSLWantReadError:
            open_peer.send(b"y")
            return open_socket.recv(1) == b"y"
        except OSError:
            return False
        return False
