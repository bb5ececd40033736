"""Open an input file on any fsspec file system, decompressing it and extracting it if needed."""

import copy
import hashlib
import io
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

from fsspec.compression import compr
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.implementations.tar import TarFileSystem
from fsspec.utils import infer_compression

from dist_logreg._utils.urls import convert_errors, format_path
from dist_logreg.io.archives import ArchiveBudget, ArchiveMember, is_archive, open_member
from dist_logreg.io.batches import Constant

_SAMPLED_BYTES = 1 << 12  # hashed at each end of a file for its fingerprint
_ASSUMED_COMPRESSION_RATIO = 5
_ASSUMED_FILE_BYTES = 1 << 30  # if the file system reports no size
_SPOOLED_BYTES = 32 << 20  # a decompressed copy up to this size stays in memory
_VERSION_KEYS = "size", "mtime", "ETag", "etag", "generation"  # of fsspec's `info`


@dataclass(frozen=True)
class InputFile:
    """A picklable reference to a file, or to a member of an archive."""

    filesystem: Any = field(repr=False)
    path: str  # for a member of an archive, that of the archive
    name: str  # for messages
    size: int | None
    partitions: dict[str, Constant]  # from Hive's column=value directories, or a Delta table's log
    version_info: dict[str, Any] = field(default_factory=dict, repr=False)  # when it was listed
    archive_members: tuple[ArchiveMember, ...] = ()  # one per nested archive, outermost first
    # A null for each column of its Delta table, which may have gained columns after this file.
    defaults: Mapping[str, Constant] = field(default_factory=dict, repr=False)
    ignores_extension: bool = False  # the name has an extension such as .gz, but should not
    content: bytes | None = field(default=None, repr=False)  # a converted copy to read instead

    @staticmethod
    def from_info(filesystem: Any, path: str, name: str, info: dict[str, Any]) -> "InputFile":
        """Create a reference from `info`, the result of `filesystem.info(path)`."""
        return InputFile(
            filesystem,
            path,
            format_path(name),
            info["size"],
            {},
            {key: info[key] for key in _VERSION_KEYS if key in info},
        )

    def convert_errors(self) -> AbstractContextManager[None]:
        """Raise the file system's errors with `name`, and without credentials."""
        options = self.filesystem.storage_options
        return convert_errors("read", self.path, options, self.name, keeps_value_errors=True)

    def validate_unchanged(self) -> None:
        """Raise ValueError if the file was modified or deleted after it was listed."""
        with self.convert_errors():
            self.filesystem.invalidate_cache(self.path)
            info = self.filesystem.info(self.path) if self.filesystem.exists(self.path) else {}
        if not info or any(info.get(key, old) != old for key, old in self.version_info.items()):
            raise ValueError(f"{self.name} changed while it was in use")

    @property
    def constants(self) -> dict[str, Constant]:
        """The values of the columns that the file does not store itself."""
        return {**self.defaults, **self.partitions}

    @property
    def inner_path(self) -> str:
        """The path whose extension gives the format of the contents."""
        return self.archive_members[-1].path if self.archive_members else self.path

    @property
    def compression(self) -> str | None:
        """The name of the codec in fsspec, if the file or the member is compressed."""
        is_plain = self.ignores_extension or is_archive(self.inner_path)
        return None if is_plain else infer_compression(self.inner_path)

    @property
    def is_seekable(self) -> bool:
        """Whether `size` is that of the content, and any byte of it can be read directly."""
        return self.size is not None and not (
            self.archive_members or self.compression or self.content is not None
        )

    def estimate_uncompressed_bytes(self) -> int:
        if self.content is not None:
            return len(self.content)
        if self.size is None:
            return _ASSUMED_FILE_BYTES
        return self.size * (_ASSUMED_COMPRESSION_RATIO if self.compression else 1)

    @property
    def is_local(self) -> bool:
        """Whether the path is specific to this host or process, so that a worker may not see it."""
        return isinstance(self.filesystem, LocalFileSystem | MemoryFileSystem)

    @contextmanager
    def open_stream(self) -> Iterator[IO[bytes]]:
        """Open the decompressed content. Read errors are raised as an OSError with `name`."""
        if self.content is not None:
            yield io.BytesIO(self.content)
            return
        # The files of one TarFileSystem share a read position, so each thread needs a copy.
        filesystem = (
            copy.copy(self.filesystem)
            if isinstance(self.filesystem, TarFileSystem)
            else self.filesystem
        )
        with self.convert_errors(), ExitStack() as stack:
            filesystem.invalidate_cache(self.path)  # a worker may have cached an earlier size
            stream = stack.enter_context(filesystem.open(self.path, "rb"))
            for member in self.archive_members:
                stream = stack.enter_context(open_member(stream, member, stack))
            if compression := self.compression:
                stream = stack.enter_context(compr[compression](stream, mode="r"))
            yield stream

    @contextmanager
    def open_seekable(self) -> Iterator[IO[bytes]]:
        """Like `open_stream`, but from a temporary copy if seeking would decompress again."""
        with self.open_stream() as stream:
            if self.is_seekable:
                yield stream
                return
            budget = ArchiveBudget(self.name, self.size)
            with tempfile.SpooledTemporaryFile(_SPOOLED_BYTES) as spooled:
                while data := stream.read(_SPOOLED_BYTES):
                    budget.add_bytes(len(data))
                    spooled.write(data)
                spooled.seek(0)
                yield spooled

    def compute_fingerprint(self) -> str | None:
        """Return a string that is equal in processes that see the same file; None if unreadable."""
        try:
            info = self.filesystem.info(self.path)
            if info["type"] != "file":
                return None
            byte_ranges = (0, _SAMPLED_BYTES), (max(0, info["size"] - _SAMPLED_BYTES), info["size"])
            sample = b"".join(
                self.filesystem.cat_file(self.path, *byte_range) for byte_range in byte_ranges
            )
        except OSError:
            return None
        return f"{info['size']} {info.get('mtime')} {hashlib.sha256(sample).hexdigest()}"
