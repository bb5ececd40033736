"""The container of models and checkpoints: .npz with a versioned JSON header, and no pickle."""

import io
import json
import os
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from dist_logreg._utils.atomic import resolve_path
from dist_logreg._utils.urls import (
    StorageOptions,
    format_path,
)

_CORRUPTION_ERRORS = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    EOFError,
    OSError,
    RuntimeError,
    OverflowError,
    MemoryError,
    zipfile.BadZipFile,
    zlib.error,
)


def write_archive(
    file: IO[bytes], kind: str, version: int, header: dict[str, Any], arrays: dict[str, Any]
) -> None:
    header = {"format": f"dist-logreg {kind}", "version": version} | header
    text = np.frombuffer(json.dumps(header, allow_nan=False).encode(), np.uint8)
    np.savez(file, allow_pickle=False, header=text, **arrays)


def read_archive[Result](
    path: str | os.PathLike[str],
    kind: str,
    max_version: int,
    deserialize: Callable[[Any, Any], Result],
    storage_options: StorageOptions = None,
) -> Result:
    """Return `deserialize(header, members)`. Its lookup and type errors also mean corruption."""
    name, file = format_path(path), _open_file(path, storage_options)
    try:
        with file, np.lib.npyio.NpzFile(file) as members:
            header = json.loads(members["header"].tobytes())
            if header["format"] != f"dist-logreg {kind}":
                raise KeyError("format")
            if header["version"] <= max_version:
                return deserialize(header, members)
    except _CORRUPTION_ERRORS as error:
        raise ValueError(f"{name} is not a dist-logreg {kind}, or is damaged") from error
    raise ValueError(f"{name} has format version {header['version']}: upgrade dist-logreg")


def _open_file(path: str | os.PathLike[str], storage_options: StorageOptions) -> IO[bytes]:
    if not isinstance(location := resolve_path(path, storage_options, "read"), Path):
        return io.BytesIO(location.read_bytes())
    try:
        return location.open("rb")
    except OSError as error:
        raise type(error)(f"cannot read {format_path(path)}: {error.strerror}") from None
