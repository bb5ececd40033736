"""Models, checkpoints and other outputs at an fsspec URL.

An output is completed in a local temporary directory, uploaded under a hidden name, and then
renamed. Only the client needs the credentials, and no partial file ever has the final name.
"""

import glob
import posixpath
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from dist_logreg._utils.urls import StorageOptions, convert_errors, open_filesystem


@dataclass(frozen=True)
class RemotePath:
    """A file or directory outside the local file system. Errors name `url`, without secrets."""

    filesystem: Any = field(repr=False)
    path: str = field(repr=False)
    url: str = field(repr=False)
    storage_options: StorageOptions = field(repr=False)

    def exists(self) -> bool:
        with self._convert_errors("read"):
            try:  # fsspec's `exists` can report a failed request as an absent file
                return bool(self.filesystem.info(self.path))
            except FileNotFoundError:
                return False

    def is_dir(self) -> bool:
        with self._convert_errors("write"):
            return bool(self.filesystem.isdir(self.path))

    def read_bytes(self) -> bytes:
        with self._convert_errors("read"):
            return self.filesystem.cat_file(self.path)

    def unlink(self, missing_ok: bool = True) -> None:
        with self._convert_errors("remove"), suppress(FileNotFoundError):
            self.filesystem.rm_file(self.path)

    def create_directory(self) -> None:
        with self._convert_errors("write"), suppress(FileExistsError):
            if not self.filesystem.exists(self.path):
                self.filesystem.mkdir(self.path, create_parents=False)  # a parent can be a bucket

    def require_writable(self, is_directory: bool = False) -> None:
        """Upload, rename and remove an empty hidden file, as `stage_files` will."""
        self._validate_target(is_directory)
        if is_directory:
            self.create_directory()
        with self._convert_errors("write"), tempfile.NamedTemporaryFile() as file:
            probe_path = _make_hidden_path(self.path if is_directory else self._parent)
            self._upload_files({probe_path: Path(file.name)}, posixpath.dirname(probe_path))
            self.filesystem.rm_file(probe_path)

    def _validate_target(self, is_directory: bool) -> None:
        filesystem = self.filesystem
        with self._convert_errors("write"):
            if glob.has_magic(self.path):  # fsspec's `mv` would expand it
                raise OSError("the URL of an output cannot contain *, ? or [")
            if is_directory and filesystem.exists(self.path):
                entries = filesystem.ls(self.path, detail=False)
                # An object store may list an empty directory's marker, which has its name.
                names = {entry.rstrip("/") for entry in entries} - {self.path}
                if names or not filesystem.isdir(self.path):
                    raise OSError("it exists, and is not an empty directory")
            elif filesystem.isdir(self.path):
                raise OSError("it is not a regular file")

    @contextmanager
    def stage_files(self, is_directory: bool = False) -> Iterator[Path]:
        """Yield a local path, whose file, or whose directory's files, are uploaded on exit.

        For a file, the job calls `require_writable` once, before its long work.
        """
        if is_directory:
            self.require_writable(is_directory)
        else:
            self._validate_target(is_directory)
        with tempfile.TemporaryDirectory(prefix="dist-logreg-", ignore_cleanup_errors=True) as name:
            directory = Path(name)
            yield directory if is_directory else directory / "output"
            files = {
                posixpath.join(self.path, file.name) if is_directory else self.path: file
                for file in sorted(directory.iterdir())
            }
            with self._convert_errors("write"):
                try:
                    self._upload_files(files, self.path if is_directory else self._parent)
                except BaseException:
                    # Some of the parts would pass for the whole output.
                    self._remove_files(list(files) if is_directory else [])
                    raise

    @property
    def _parent(self) -> str:
        return posixpath.dirname(self.path)

    def _upload_files(self, files: dict[str, Path], directory: str) -> None:
        """Upload all of `files`, which maps remote to local paths, before any is renamed."""
        hidden_paths: dict[str, str] = {}
        try:
            for path, file in files.items():
                hidden_paths[path] = _make_hidden_path(directory)
                self.filesystem.put_file(str(file), hidden_paths[path])
            for path in files:
                self.filesystem.mv(hidden_paths[path], path)
                del hidden_paths[path]
        finally:
            self._remove_files(list(hidden_paths.values()))

    def _remove_files(self, paths: list[str]) -> None:
        # The error that led here is the one to report. After it, the server may be unreachable.
        with suppress(Exception):
            for path in paths:
                with suppress(FileNotFoundError):
                    self.filesystem.rm_file(path)

    @contextmanager
    def _convert_errors(self, action: str) -> Iterator[None]:
        with convert_errors(action, self.url, self.storage_options):
            self.filesystem.invalidate_cache()  # fsspec keeps listings for the process's lifetime
            yield


def resolve_url(url: str, storage_options: StorageOptions, action: str) -> Path | RemotePath:
    """Return the location of `url`. An error says that it cannot `action` the URL."""
    with convert_errors(action, url, storage_options):
        filesystem, path = unwrap_filesystem(*open_filesystem(url, storage_options))
    if isinstance(filesystem, LocalFileSystem):
        return Path(path).resolve()
    return RemotePath(filesystem, path, url, storage_options)


def unwrap_filesystem(filesystem: Any, path: str) -> tuple[Any, str]:
    """Return the file system that stores `path` behind any caches and prefixes, and its path."""
    match filesystem:
        case CachingFileSystem():
            return unwrap_filesystem(filesystem.fs, path)
        case AsyncFileSystemWrapper():
            return unwrap_filesystem(filesystem.sync_fs, path)
        case DirFileSystem():
            return unwrap_filesystem(filesystem.fs, filesystem._join(path))
    return filesystem, filesystem._strip_protocol(path)


def _make_hidden_path(directory: str) -> str:
    return posixpath.join(directory, f".dist-logreg-{uuid.uuid4().hex}.tmp")
