"""Detect table formats with a transaction log, whose directories also contain obsolete files.

The current snapshot is read for Delta Lake and Spark streaming. Iceberg and Hudi tables are only
detected, so that they can be rejected.
"""

import json
import posixpath
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from fsspec.archive import AbstractArchiveFileSystem

from dist_logreg.io.batches import Constant
from dist_logreg.io.listing import Listing, get_ancestors, get_underlying_filesystem

DELTA, SPARK_STREAMING = "Delta Lake", "Spark streaming"
_SPARK_BATCH = r"(\d+)(\.compact)?"
# For each format: the metadata directory in a table's root, and a pattern for the files in it.
_MARKERS = {
    DELTA: ("_delta_log", ".+"),
    "Apache Hudi": (".hoodie", ".+"),
    "Apache Iceberg": ("metadata", r"[^/]*\.metadata\.json(?:\.gz)?"),
    SPARK_STREAMING: ("_spark_metadata", _SPARK_BATCH),
}
_DATA_EXTENSIONS = ".parquet", ".orc", ".avro"
_CONCURRENT_REQUESTS = 16

# Deletion vectors and column mapping can be enabled but unused, so they are checked separately.
_SUPPORTED_READER_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "typeWidening-preview",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
}


@dataclass(frozen=True)
class Snapshot:
    """The data files of the current version of a table, with their partition values."""

    partitions: dict[str, dict[str, Constant]]  # by the path of each data file
    defaults: dict[str, Constant]  # a typed null for each column, for files that lack it


def match_table_markers(paths: Iterable[str]) -> dict[str, str]:
    """Map the root directory of each table that has metadata among `paths` to its format."""
    paths, tables = list(paths), dict[str, str]()
    # A Delta table can also carry the other formats' metadata, so it takes precedence.
    for table_format, (directory, file_pattern) in _MARKERS.items():
        pattern = re.compile(f"(?:^|/){re.escape(directory)}/{file_pattern}$")
        for match in filter(None, map(pattern.search, paths)):
            tables.setdefault(match.string[: match.start()], table_format)
    return tables


def find_tables(filesystem: Any, listing: Listing) -> dict[str, str]:
    """Return `match_table_markers`, including tables whose root is above the listed paths."""
    # Any HTTP URL can appear to be a directory.
    if "http" in get_underlying_filesystem(filesystem).protocol:
        return match_table_markers(listing.paths)
    parents = {posixpath.dirname(path) for path in listing.paths if path.endswith(_DATA_EXTENSIONS)}
    is_archive = isinstance(filesystem, AbstractArchiveFileSystem)  # its root, "", can be a table
    candidates = [
        posixpath.join(directory, name)
        for directory in parents.union(*map(get_ancestors, parents))
        if (directory or is_archive) and not is_listed(directory, listing)
        for name, _ in _MARKERS.values()
    ]

    def list_marker_directory(path: str) -> list[str]:
        try:
            return filesystem.ls(path, detail=False) if filesystem.isdir(path) else []
        except PermissionError:  # access may be limited to the data's prefix
            return []

    with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as pool:
        markers = [path for paths in pool.map(list_marker_directory, candidates) for path in paths]
    return match_table_markers([*listing.paths, *markers])


def is_listed(directory: str, listing: Listing) -> bool:
    """Return whether `listing` includes every file under `directory`."""
    return not listing.directories.isdisjoint([directory, *get_ancestors(directory)])


def read_spark_snapshot(filesystem: Any, root: str, paths: Iterable[str]) -> Snapshot:
    """Select the committed files among `paths`. A failed batch leaves uncommitted files."""
    batches = sorted(
        (int(match[1]), bool(match[2]), path)
        for path in filesystem.ls(posixpath.join(root, "_spark_metadata"), detail=False)
        if (match := re.fullmatch(_SPARK_BATCH, posixpath.basename(path)))
    )
    # A compacted batch repeats the entries of all earlier ones.
    start = max((number for number, is_compacted, _ in batches if is_compacted), default=0)
    names = set()
    for path in (path for number, _, path in batches if number >= start):
        try:
            version, *lines = filesystem.cat_file(path).splitlines()
            if version != b"v1":
                raise ValueError(f"its version is {version!r}; expected b'v1'")
            # The URIs are those of the writer's file system, but each task's file name is unique.
            names |= {unquote(posixpath.basename(json.loads(line)["path"])) for line in lines}
        except (ValueError, KeyError) as error:
            raise ValueError(f"cannot read the Spark streaming log {path}: {error}") from None
    return Snapshot({path: {} for path in paths if posixpath.basename(path) in names}, {})


def read_delta_snapshot(filesystem: Any, root: str) -> Snapshot:
    import deltalake.exceptions

    with TemporaryDirectory() as directory:
        _copy_delta_log(
            filesystem, posixpath.join(root, "_delta_log"), Path(directory, "_delta_log")
        )
        try:
            table = deltalake.DeltaTable(directory)
            if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
                raise _build_feature_error(root, "column mapping")
            if features := set(table.protocol().reader_features or ()) - _SUPPORTED_READER_FEATURES:
                raise _build_feature_error(root, f"the reader feature {min(features)}")
            actions = pa.table(table.get_add_actions())
            schema = pa.schema(table.schema().to_arrow())
        except deltalake.exceptions.DeltaError as error:
            reason = str(error).replace(directory, root).splitlines()[0]
            raise ValueError(f"cannot read the Delta Lake table {root}: {reason}") from None
    paths = actions["path"].to_pylist()
    if "deletion_vector" in actions.column_names and len(actions["deletion_vector"].drop_null()):
        raise _build_feature_error(root, "deletion vectors")
    if any(re.match(r"/|\w+:/", path) for path in paths):
        raise _build_feature_error(root, "absolute file paths, as a shallow clone does")
    values = actions["partition"] if "partition" in actions.column_names else [{}] * len(paths)
    return Snapshot(
        {
            posixpath.join(root, unquote(path)): dict(partition)
            for path, partition in zip(paths, values, strict=True)
        },
        {field.name: pa.scalar(None, field.type) for field in schema},
    )


def _copy_delta_log(filesystem: Any, log_path: str, destination: Path) -> None:
    """Copy the log, from its last checkpoint on, to the local directory `destination`.

    deltalake has its own storage clients, which support neither fsspec's protocols nor its
    `storage_options`.
    """
    paths = {path.removeprefix(f"{log_path}/"): path for path in filesystem.find(log_path)}
    first_version = 0
    with suppress(KeyError, ValueError):  # the file is optional, and may be partly written
        first_version = json.loads(filesystem.cat_file(paths["_last_checkpoint"]))["version"]

    def copy_file(name: str) -> None:
        version = re.match(r"\d{20}", name)
        if ".." not in name.split("/") and (not version or int(version[0]) >= first_version):
            target = destination / name.lstrip("/")
            target.parent.mkdir(parents=True, exist_ok=True)
            filesystem.get_file(paths[name], str(target))

    with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as pool:
        list(pool.map(copy_file, paths))


def _build_feature_error(root: str, feature: str) -> ValueError:
    return ValueError(
        f"the Delta Lake table {root} uses {feature}, which is not supported. "
        "Export its current snapshot to Parquet"
    )
