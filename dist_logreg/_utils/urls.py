"""fsspec URLs: their file systems, and their spelling in messages, which omits credentials."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from typing import Any
from urllib.parse import unquote

from dist_logreg._utils.messages import escape_unprintable

type StorageOptions = Mapping[str, Any] | None

_REDACTED = "***"
# A character of one URL in a chain such as zip://a::simplecache::ftp://host/b.
_CHARACTER = r"(?:(?!(?:::\w+)+://).)"
# A password can contain any character, so after a colon it extends to the last @.
_USER_INFO = re.compile(rf"://((?>{_CHARACTER}*?(?=:){_CHARACTER}){_CHARACTER}*|[^/\s]*)@", re.S)
# A query string may hold a signature. Except in HTTP, a ? without `name=` is a wildcard.
_QUERY = re.compile(
    rf"(?:https?://[^?]*\?|\?(?=[\w%.-]+=))({_CHARACTER}+?)(?='?\Z|(?:::\w+)+://)", re.I | re.S
)
_SECRET_OPTION = re.compile(r"key|secret|token|passw|credential|auth|connection|cookie", re.I)


def is_url(path: object) -> bool:
    return isinstance(path, str) and "://" in path


def format_path(path: str | os.PathLike[str]) -> str:
    """Return a path or a URL as it may appear in a message."""
    return escape_unprintable(_redact_urls(os.fspath(path)))


@contextmanager
def convert_errors(
    action: str,
    url: str,
    storage_options: StorageOptions,
    name: str | None = None,
    keeps_value_errors: bool = False,
) -> Iterator[None]:
    """Raise any error as "cannot `action` `name`: reason", without credentials.

    Each file system raises its own client's exceptions, whose text can include them. `name`
    defaults to `url`. With `keeps_value_errors`, a ValueError without credentials is unchanged,
    because it describes the data.
    """
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        text = getattr(error, "strerror", None) or str(error) or type(error).__name__
        reason, prefix = _redact_secrets(text, url, storage_options), f"cannot {action} "
        kinds = ImportError, FileNotFoundError, PermissionError, *[ValueError] * keeps_value_errors
        kind = next((kind for kind in kinds if isinstance(error, kind)), OSError)
        converted = error
        if not (reason == text if kind is ValueError else text.startswith(prefix)):
            if isinstance(error, FileNotFoundError) and not error.strerror:
                reason = "no such file, directory or bucket"
            reason = escape_unprintable(_redact_urls(reason).splitlines()[0])
            converted = kind(f"{prefix}{name or format_path(url)}: {reason}")
        try:
            raise converted from None
        finally:
            converted.__context__ = None  # `from None` only hides it, and Dask would pickle it


def open_filesystem(url: str, storage_options: StorageOptions) -> tuple[Any, str]:
    """Return the file system of `url`, and the path in it.

    One job can use several file systems, so options may be nested by protocol, as in
    `{"s3": {...}, "gs": {...}}`. fsspec would pass those of the other protocols on as arguments.
    """
    import fsspec

    protocols = {part.partition("://")[0] for part in url.split("::")}
    unused = set(fsspec.available_protocols()) - protocols - (set() if is_url(url) else {"file"})
    options = {
        name: value
        for name, value in (storage_options or {}).items()
        if not (name in unused and isinstance(value, Mapping))
    }
    return fsspec.url_to_fs(url, **options)


def _redact_urls(text: str) -> str:
    if "://" not in text:
        return text
    # The matches can overlap: a password can contain a ?, and a query an @.
    matches = *_USER_INFO.finditer(text), *_QUERY.finditer(text)
    secret_indices = {index for match in matches for index in range(*match.span(1))}
    return "".join(
        _REDACTED if is_secret else "".join(text[index] for index in indices)
        for is_secret, indices in groupby(range(len(text)), secret_indices.__contains__)
    )


def _redact_secrets(text: str, url: str, storage_options: StorageOptions) -> str:
    """Replace the credentials of `url` and `storage_options` wherever they occur in `text`."""
    secrets = [*_iterate_secrets(storage_options), *(_QUERY.findall(url) if is_url(url) else ())]
    for user_info in _USER_INFO.findall(url):
        password = user_info.split(":", 1)[-1]
        # A URL parser reports a part of an unescaped password as the host or the port.
        secrets += password, *re.split(r"[/:@?#]", password)
    for secret in sorted(filter(None, {*secrets, *map(unquote, secrets)}), key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", _REDACTED, text)
    return text


def _iterate_secrets(options: StorageOptions, is_secret: bool = False) -> Iterator[str]:
    for name, value in (options or {}).items():
        is_secret_value = is_secret or bool(_SECRET_OPTION.search(str(name)))
        if isinstance(value, Mapping):
            yield from _iterate_secrets(value, is_secret_value)
        elif is_secret_value and isinstance(value, str):
            yield value
