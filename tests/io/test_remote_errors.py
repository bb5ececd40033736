"""No error of a file system shows the credentials of a URL, in its text or in its chain."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from dist_logreg import load, train
from dist_logreg._utils.urls import convert_errors, format_path
from dist_logreg.io.files import find_files

CONTENT = b"x,y\n1,0\n2,1\n"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(self.server.status_code)
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()
        self.wfile.write(CONTENT * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status_code = 200
        server.url = f"http://127.0.0.1:{server.server_port}/x.csv?sig=SECRET"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def assert_redacted(error):
    assert str(error).startswith("cannot read ")
    assert "SECRET" not in repr(error)
    assert (error.__cause__, error.__context__) == (None, None)


@pytest.mark.parametrize("read_url", [load, lambda url: train(url, "y")])
def test_forbidden_url_is_redacted(server, read_url):
    server.status_code = 403
    with pytest.raises(OSError, match="403") as error:
        read_url(server.url)
    assert_redacted(error.value)


def test_url_that_expires_during_a_read_is_redacted(server):
    [file] = find_files([server.url], None)
    with pytest.raises(OSError, match="403") as error, file.open_stream() as stream:  # noqa: PT012
        server.status_code = 403
        stream.read(4)
    assert_redacted(error.value)


def test_part_of_a_password_is_redacted():
    with (
        pytest.raises(ValueError, match="invalid port") as error,
        convert_errors("read", "ftp://u:SECRET/w@host/x", None, keeps_value_errors=True),
    ):
        raise ValueError("invalid port 'SECRET'")
    assert_redacted(error.value)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("ftp://me@corp.com:p/w@host/x", "ftp://***@host/x"),
        ("ftp://u:p@ss/w@host/x", "ftp://***@host/x"),
        ("ftp://u:/pw@host/x", "ftp://***@host/x"),
        ("https://token@h/x", "https://***@h/x"),
        ("https://h/x?SECRET", "https://h/x?***"),
        ("https://h/x?a='b c'&d", "https://h/x?***"),
        ("https://h:1/x?user=a@b&sig=SECRET", "https://***"),
        ("https://u:p?w@h/x", "https://***"),
        ("zip://a::simplecache::ftp://u:p@h/x", "zip://a::simplecache::ftp://***@h/x"),
        ("abfs://c/x?sig=SECRET", "abfs://c/x?***"),
        ("s3://bucket/a@b/part-?.csv", "s3://bucket/a@b/part-?.csv"),
    ],
)
def test_credentials_are_redacted(url, expected):
    assert format_path(url) == expected
