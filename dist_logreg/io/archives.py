"""List and open the members of ZIP and tar archives, within limits on their size."""

import re
import struct
import tarfile
import zipfile
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any

MAX_MEMBERS = 1_000_000
MAX_NESTING = 4  # archives inside each other, counting the outermost
# Contents may be this many times the size of their archive, or else up to `MIN_BYTE_LIMIT`.
MAX_COMPRESSION_RATIO, MIN_BYTE_LIMIT = 500, 1 << 30
_ZIP_HEADER = struct.Struct("<4s22xHH")  # the magic, and the lengths of the name and the extra data
_ZIP_ENCRYPTED_FLAGS = 0x41


@dataclass(frozen=True)
class ArchiveMember:
    """A picklable reference to a file in a ZIP or tar archive.

    Opening an archive with fsspec or `ZipFile` lists all of its members, which every task would
    repeat for each member. This stores the member's offset instead.
    """

    path: str
    size: int
    entry: zipfile.ZipInfo | tarfile.TarInfo  # includes the member's offset


@dataclass
class ArchiveBudget:
    """Counts the members of an archive and of those nested in it, and enforces the limits."""

    name: str
    archive_bytes: int | None
    member_count: int = 0
    total_bytes: int = 0

    def add_member(self, size: int) -> None:
        self.member_count += 1
        if self.member_count > MAX_MEMBERS:
            raise ValueError(f"{self.name} has more than {MAX_MEMBERS:,} members, the limit")
        self.add_bytes(size)

    def add_bytes(self, size: int) -> None:
        self.total_bytes += size
        limit = max(MIN_BYTE_LIMIT, MAX_COMPRESSION_RATIO * (self.archive_bytes or MIN_BYTE_LIMIT))
        if self.total_bytes > limit:
            raise ValueError(
                f"{self.name} expands to more than {limit:,} bytes, the limit for a file of its "
                "size. If it is valid, extract it first"
            )


def is_archive(path: str) -> bool:
    return bool(re.search(r"\.(zip|tar(\.(gz|bz2|xz|zst))?|tgz|tbz2?|txz)$", path, re.IGNORECASE))


def list_members(stream: IO[bytes], path: str, budget: ArchiveBudget) -> list[ArchiveMember]:
    """List the files in the archive at `path`, without its directories and symbolic links."""
    if path.lower().endswith(".zip"):
        with zipfile.ZipFile(stream) as zip_file:
            zip_entries = [entry for entry in zip_file.infolist() if not entry.is_dir()]
        for zip_entry in zip_entries:
            budget.add_member(zip_entry.file_size)
        return [
            ArchiveMember(_normalize_path(entry.filename), entry.file_size, entry)
            for entry in zip_entries
        ]
    entries = {}
    with tarfile.open(fileobj=stream) as tar_file:
        for entry in tar_file:
            budget.add_member(entry.size)  # before the next iteration decompresses the member
            entries[_normalize_path(entry.name)] = entry  # replaces an earlier entry of the path
    members = []
    for member_path, entry in entries.items():
        if entry.islnk():  # a hard link has no content, so it is replaced by its target
            entry = entries.get(_normalize_path(entry.linkname), entry)
            budget.add_bytes(entry.size)
        if entry.isfile():
            members.append(ArchiveMember(member_path, entry.size, entry))
    return members


def open_member(stream: IO[bytes], member: ArchiveMember, stack: ExitStack) -> Any:
    """Open `member` of the archive in `stream`. `stack` closes the archive."""
    if isinstance(entry := member.entry, tarfile.TarInfo):
        return stack.enter_context(tarfile.open(fileobj=stream)).extractfile(entry)
    if entry.flag_bits & _ZIP_ENCRYPTED_FLAGS:
        raise OSError(f"{member.path} is encrypted")
    stream.seek(entry.header_offset)
    magic, *lengths = _ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size).ljust(_ZIP_HEADER.size))
    if magic != b"PK\x03\x04":
        raise zipfile.BadZipFile(f"the header of {member.path} is damaged")
    stream.seek(entry.header_offset + _ZIP_HEADER.size + sum(lengths))
    try:
        return zipfile.ZipExtFile(stream, "r", entry)
    except RuntimeError as error:  # an unsupported compression method
        raise OSError(str(error)) from None


def _normalize_path(path: str) -> str:
    return "/".join(name for name in path.split("/") if name not in ("", "."))
