"""Resolve paths, globs, directories, archives and URLs to a list of input files."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

from fsspec.implementations.local import LocalFileSystem

from dist_logreg._utils.messages import escape_unprintable
from dist_logreg._utils.urls import convert_errors, format_path, open_filesystem
from dist_logreg.io import table_formats
from dist_logreg.io.archives import MAX_NESTING, ArchiveBudget, is_archive, list_members
from dist_logreg.io.batches import Constant
from dist_logreg.io.listing import (
    Listing,
    drop_aliases,
    get_ancestors,
    is_hidden,
    list_paths,
    resolve_links,
)
from dist_logreg.io.storage import InputFile
from dist_logreg.io.table_formats import DELTA, SPARK_STREAMING, Snapshot

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"

type SnapshotReader = Callable[[Any, str], Snapshot]


def find_files(
    paths: Sequence[Any], storage_options: dict[str, Any] | None, outer_partitions: bool = False
) -> list[InputFile]:
    """Return the non-empty data files of each of `paths`, in natural order.

    Hive partition columns are parsed from the directories below the common parent of `paths` or,
    with `outer_partitions`, from the whole path.
    """
    files, named_files, roots = list[InputFile](), list[InputFile](), []
    read_delta_snapshot = cache(table_formats.read_delta_snapshot)
    for url in map(os.fspath, paths):
        with convert_errors("read", url, storage_options, keeps_value_errors=True):
            filesystem, path = open_filesystem(url, storage_options)
            # fsspec reuses a file system, and its cached listings, throughout the process.
            filesystem.invalidate_cache()
            filesystem.dircache.clear()
            if url and filesystem.isfile(path):
                named_files.append(
                    InputFile.from_info(filesystem, path, url, filesystem.info(path))
                )
                root, matches = posixpath.dirname(path), named_files[-1:]
            else:
                listing = list_paths(filesystem, path, url)
                root, matches = (
                    listing.root,
                    _select_files(filesystem, listing, format_path(url), read_delta_snapshot),
                )
        files += (member for file in matches for member in _expand_archive(file))
        roots.append(root.split("/"))
    _validate_named_files(named_files, read_delta_snapshot)
    depth = 0 if outer_partitions else _count_common_components(roots)
    if not (files := [file for file in files if not _is_empty(file)]):
        raise ValueError(
            f"{', '.join(map(format_path, paths))} is empty" if paths else "no data was given"
        )
    return [
        replace(file, partitions=_parse_partitions(file, depth) | file.partitions) for file in files
    ]


def _count_common_components(paths: list[list[str]]) -> int:
    return len(list(takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))))


def _select_files(
    filesystem: Any, listing: Listing, url: str, read_delta_snapshot: SnapshotReader
) -> list[InputFile]:
    """Select the data files of `listing`; from a table with a log, only its current snapshot."""
    paths = [path for path in listing.paths if not is_hidden(path.removeprefix(listing.root))]
    if not paths:
        raise FileNotFoundError(f"cannot read {format_path(url)}: no data files were found")
    real_paths = resolve_links(filesystem, paths)
    tables = table_formats.find_tables(filesystem, listing)
    # A symbolic link can lead into a table from outside it. The log then has the link's target.
    link_targets = {
        path: target
        for path, target in real_paths.items()
        if path != target and _find_table_root(path, tables) is None
    }
    tables |= table_formats.find_tables(filesystem, Listing(list(link_targets.values())))
    log_paths = {path: link_targets.get(path, path) for path in paths}
    table_roots = {path: _find_table_root(log_paths[path], tables) for path in paths}
    # The files outside any table are all current.
    snapshots: dict[str | None, Snapshot] = {
        None: Snapshot({path: {} for path in log_paths.values()}, {})
    }
    for root in sorted({root for root in table_roots.values() if root is not None}):
        if tables[root] == SPARK_STREAMING:
            snapshots[root] = table_formats.read_spark_snapshot(
                filesystem, root, log_paths.values()
            )
        elif tables[root] == DELTA:
            snapshots[root] = read_delta_snapshot(filesystem, root)
            for path in snapshots[root].partitions.keys() - table_roots.keys():
                if table_formats.is_listed(posixpath.dirname(path), listing):
                    raise FileNotFoundError(
                        f"cannot read {url}: the Delta Lake table {format_path(root)} lacks its "
                        f"data file {format_path(path)}"
                    )
        else:
            raise ValueError(
                f"cannot read {url}: {root or url} is an {tables[root]} table, which is not "
                "supported. Export its current snapshot to Parquet"
            )
    files = {}
    for path in sorted(paths, key=_get_natural_sort_key):
        snapshot = snapshots[table_roots[path]]
        if (partitions := snapshot.partitions.get(log_paths[path])) is not None:
            info = listing.infos.get(path) or filesystem.info(path)
            files[path] = replace(
                InputFile.from_info(filesystem, path, _get_display_name(filesystem, path), info),
                partitions=partitions,
                defaults=snapshot.defaults,
            )
    return [files[path] for path in drop_aliases(list(files), real_paths)]


def _find_table_root(path: str, tables: dict[str, str]) -> str | None:
    return next((root for root in get_ancestors(path) if root in tables), None) if tables else None


def _validate_named_files(files: list[InputFile], read_delta_snapshot: SnapshotReader) -> None:
    """Reject a mix of current and removed files of a Delta table.

    A shell produces one when it expands `table/*.parquet`.
    """
    for filesystem in dict.fromkeys(file.filesystem for file in files) if len(files) > 1 else ():
        group = [file for file in files if file.filesystem == filesystem]
        with group[0].convert_errors():
            _validate_snapshots(filesystem, [file.path for file in group], read_delta_snapshot)


def _validate_snapshots(
    filesystem: Any, paths: list[str], read_delta_snapshot: SnapshotReader
) -> None:
    tables = table_formats.find_tables(filesystem, Listing(paths))
    for root in (root for root, table_format in tables.items() if table_format == DELTA):
        table_paths = {path for path in paths if _find_table_root(path, tables) == root}
        removed_paths = table_paths - read_delta_snapshot(filesystem, root).partitions.keys()
        if removed_paths and removed_paths != table_paths:
            raise ValueError(
                f"{min(removed_paths)} is not in the current snapshot of the Delta Lake table "
                f"{root}, but other files that were given are. Pass the table's directory"
            )


def _expand_archive(file: InputFile, budget: ArchiveBudget | None = None) -> Iterator[InputFile]:
    """Yield the members of an archive, filtered as in a directory; or `file` if it is not one."""
    if not is_archive(file.inner_path) or file.size == 0:
        yield file
        return
    if len(file.archive_members) == MAX_NESTING:
        raise ValueError(
            f"{file.name}: archives are nested more than {MAX_NESTING} deep, the limit"
        )
    budget = budget or ArchiveBudget(file.name, file.size)
    with file.open_stream() as stream:
        members = list_members(stream, file.inner_path, budget)
    if tables := table_formats.match_table_markers(member.path for member in members):
        raise ValueError(
            f"{file.name} contains a table in {next(iter(tables.values()))} format. "
            "Extract it first"
        )
    for member in sorted(members, key=lambda member: _get_natural_sort_key(member.path)):
        if len(members) == 1 or not is_hidden(member.path):
            yield from _expand_archive(
                replace(
                    file,
                    name=f"{file.name}/{escape_unprintable(member.path)}",
                    size=member.size,
                    archive_members=(*file.archive_members, member),
                ),
                budget,
            )


def _is_empty(file: InputFile) -> bool:
    """Return whether `file` contains at most a line end."""
    if file.size is None or file.size > len("\r\n"):
        return False
    if not file.size:
        return True
    with file.open_stream() as stream:
        return not stream.read().strip()


def _get_display_name(filesystem: Any, path: str) -> str:
    return path.removeprefix(os.getcwd() + "/") if isinstance(filesystem, LocalFileSystem) else path


def _get_natural_sort_key(path: str) -> list[Any]:
    """Order part.2 before part.10, and other characters by code point.

    The file order determines the row order, and so a seeded test split. natsort would change it for
    non-ASCII names, because it applies Unicode normalization.
    """
    return [int(token) if token.isdecimal() else token for token in re.split(r"(\d+)", path)]


def _parse_partitions(file: InputFile, depth: int) -> dict[str, Constant]:
    """Parse Hive's `column=value` directory names, skipping the first `depth` path components."""
    directories = file.path.split("/")[depth:-1]
    directories += (name for member in file.archive_members for name in member.path.split("/")[:-1])
    return {
        unquote(name): "" if value == _HIVE_NULL else unquote(value)
        for name, equals, value in (directory.partition("=") for directory in directories)
        if name and equals
    }
