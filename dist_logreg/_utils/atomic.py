"""Atomic creation of files and directories: an output appears complete or not at all."""

import errno
import os
import shutil
import signal
import sys
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

from dist_logreg._utils.urls import StorageOptions, format_path, is_url

if TYPE_CHECKING:
    from dist_logreg._utils.remote import RemotePath

_NO_SPACE_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def find_signals(names: str) -> frozenset[int]:
    """Return the signals among the space-separated `names` that this platform has."""
    return frozenset(member for member in signal.Signals if member.name in names.split())


# A library cannot take the others: profilers and faulthandler install handlers for them in C,
# which `signal.getsignal` does not report.
_TERMINATION_SIGNALS = find_signals("SIGHUP SIGQUIT SIGTERM SIGXCPU")


@contextmanager
def exit_on_signals(signals: Iterable[int] = _TERMINATION_SIGNALS) -> Iterator[None]:
    """Raise `SystemExit` on `signals`, whose default action would skip `finally` blocks.

    A signal that has a handler, or is ignored as under nohup, is left unchanged.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    handled = [
        candidate
        for candidate in signals
        if is_main_thread and signal.getsignal(candidate) == signal.SIG_DFL
    ]
    try:
        for number in handled:
            signal.signal(number, _raise_system_exit)
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)


def _raise_system_exit(number: int, frame: object) -> None:
    # A closing terminal sends SIGHUP twice, and the second must not interrupt the cleanup.
    if not isinstance(sys.exception(), SystemExit):
        sys.exit(128 + number)


@contextmanager
def open_atomic(
    path: str | os.PathLike[str],
    storage_options: StorageOptions = None,
    temporary_path: Path | None = None,
) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path`. `temporary_path` applies only to a local `path`."""
    target = resolve_path(path, storage_options)
    staging = (
        _stage_file(path, target, temporary_path)
        if isinstance(target, Path)
        else target.stage_files()
    )
    with exit_on_signals(), staging as staged_path:
        try:
            with staged_path.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if isinstance(target, Path):
                staged_path.replace(target)
        except OSError as error:
            # Another error may concern another file, which the caller's code was using.
            if error.errno not in _NO_SPACE_ERRNOS:
                raise
            location = "" if isinstance(target, Path) else f" in {staged_path.parent}"
            raise _make_write_error(path, f"{error.strerror}{location}") from None


def require_writable(path: str | os.PathLike[str], storage_options: StorageOptions = None) -> None:
    """Raise `OSError` unless `path` is writable. Call it before any expensive work."""
    target = resolve_path(path, storage_options)
    with exit_on_signals():
        if isinstance(target, Path):
            with _stage_file(path, target, None):
                pass
        else:
            target.require_writable()


@contextmanager
def _stage_file(
    path: str | os.PathLike[str], target: Path, temporary_path: Path | None
) -> Iterator[Path]:
    """Yield an empty sibling of `target`, which is removed on exit."""
    temporary_path = temporary_path or _make_temporary_path(target)
    if target.exists() and not target.is_file():
        raise _make_write_error(path, "it is not a regular file")
    mode = target.stat().st_mode & 0o777 if target.exists() else 0o666
    try:
        with _name_path_in_errors(path):
            temporary_path.touch(mode, exist_ok=False)
        yield temporary_path
    finally:
        with suppress(OSError):  # it was renamed, or could not be created
            temporary_path.unlink()


@contextmanager
def create_atomic_directory(
    path: str | os.PathLike[str], storage_options: StorageOptions = None
) -> Iterator[Path]:
    """Yield a local temporary directory that replaces `path`, which must be absent or empty."""
    target = resolve_path(path, storage_options)
    staging = (
        _stage_directory(path, target)
        if isinstance(target, Path)
        else target.stage_files(is_directory=True)
    )
    with exit_on_signals(), staging as directory:
        yield directory


@contextmanager
def _stage_directory(path: str | os.PathLike[str], target: Path) -> Iterator[Path]:
    temporary_path, discarded_path = _make_temporary_path(target), _make_temporary_path(target)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise _make_write_error(path, "it exists, and is not an empty directory")
    try:
        with _name_path_in_errors(path):
            temporary_path.mkdir(target.stat().st_mode & 0o777 if target.exists() else 0o777)
        yield temporary_path
        with _name_path_in_errors(path):
            temporary_path.replace(target)
    finally:
        with suppress(OSError):
            temporary_path.rename(discarded_path)  # so that running tasks cannot add files
        for directory in temporary_path, discarded_path:
            shutil.rmtree(directory, ignore_errors=True)


def create_directory(path: str | os.PathLike[str], storage_options: StorageOptions) -> None:
    """Create the directory `path`, unless it exists."""
    if isinstance(target := resolve_path(path, storage_options), Path):
        with _name_path_in_errors(path):
            target.mkdir(parents=True, exist_ok=True)
    else:
        target.create_directory()


def resolve_path(
    path: str | os.PathLike[str], storage_options: StorageOptions, action: str = "write"
) -> "Path | RemotePath":
    """Return the location that writing `path` replaces: if local, absolute and without links."""
    if not is_url(path):
        return Path(path).expanduser().resolve()
    from dist_logreg._utils.remote import resolve_url

    return resolve_url(os.fspath(path), storage_options, action)


def _make_temporary_path(target: Path) -> Path:
    return target.parent / f".dist-logreg-{uuid.uuid4().hex}.tmp"


def _make_write_error(path: str | os.PathLike[str], reason: str | None) -> OSError:
    return OSError(f"cannot write {format_path(path)}: {reason}")


@contextmanager
def _name_path_in_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _make_write_error(path, error.strerror) from None
