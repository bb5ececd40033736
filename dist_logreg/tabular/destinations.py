"""Validate output paths and URLs, so that no output overwrites the input data or a model file."""

import os
import posixpath
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import fsspec
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.reference import ReferenceFileSystem

from dist_logreg._utils.atomic import require_writable, resolve_path
from dist_logreg._utils.remote import RemotePath, unwrap_filesystem
from dist_logreg._utils.urls import StorageOptions, format_path, is_url
from dist_logreg.io.options import ReadOptions
from dist_logreg.tabular.data_source import DataSource, FrameSource, is_path_input


class _RemoteFile(NamedTuple):
    """Hosts are not compared, since one server can have several names."""

    filesystem_type: type | None  # None if it is unknown
    path: str

    def is_in_filesystem(self, filesystem: Any) -> bool:
        return self.filesystem_type is None or isinstance(filesystem, self.filesystem_type)


def select_read_options(options: ReadOptions, data: Any, *paths: object) -> ReadOptions:
    """Return `options`, without `storage_options` if they apply to `paths` and not to `data`."""
    if not is_path_input(data) and any(map(is_url, paths)):
        return replace(options, storage_options=None)
    return options


def validate_output_path(
    path: str | os.PathLike[str] | None,
    source: DataSource,
    storage_options: StorageOptions = None,
    **other_paths: Any,
) -> None:
    """Check that `path` is writable, and is not part of `source` or one of `other_paths`.

    The keys of `other_paths` describe those files in the error message.
    """
    if path is not None:
        validate_not_input(source, path, storage_options)
        for description, other_path in other_paths.items():
            validate_not_overwriting(path, other_path, storage_options, description)
        require_writable(path, storage_options)


def validate_not_overwriting(
    path: str | os.PathLike[str],
    other_path: Any,
    storage_options: StorageOptions,
    description: str = "model",
) -> None:
    """Raise if writing `path` would replace the file `other_path`, which need not exist yet."""
    if isinstance(other_path, str | os.PathLike):
        target = resolve_path(path, storage_options)
        other = resolve_path(other_path, storage_options, "read")
        files = [other] if isinstance(other, Path) else _find_files(other.filesystem, other.path)
        if any(_is_same_file(target, file) for file in files):
            raise ValueError(f"writing {format_path(path)} would overwrite the {description}")


def validate_not_input(
    source: DataSource, path: str | os.PathLike[str], storage_options: StorageOptions = None
) -> None:
    """Raise `ValueError` if writing `path` would change the data of `source`."""
    target, name = resolve_path(path, storage_options), format_path(path)
    inputs = {stored for file in source.files for stored in _find_files(file.filesystem, file.path)}
    if isinstance(source, FrameSource) and not source.is_in_memory and target.exists():
        inputs.update(_find_graph_files(dict(source.frame.__dask_graph__())))
    if any(_is_same_file(target, file) for file in inputs):
        raise ValueError(f"writing {name} would overwrite the data")
    # A Delta table also consists of its log, and of the files of its earlier versions.
    if directory := _find_delta_table(target, inputs):
        raise ValueError(
            f"writing {name} would overwrite or add to the input directory "
            f"{format_path(directory)}; choose a path outside it"
        )


def _is_same_file(target: Path | RemotePath, file: Path | _RemoteFile) -> bool:
    if isinstance(file, Path):
        return isinstance(target, Path) and (
            target == file or (target.exists() and file.exists() and target.samefile(file))
        )
    return (
        isinstance(target, RemotePath)
        and file.is_in_filesystem(target.filesystem)
        and posixpath.normpath(target.path) == posixpath.normpath(file.path)
    )


def _find_delta_table(
    target: Path | RemotePath, inputs: set[Path | _RemoteFile]
) -> PurePosixPath | Path | None:
    """Return the directory of the Delta table that contains `target` and any of `inputs`."""
    if isinstance(target, Path):
        for directory in target.parents:
            if (directory / "_delta_log").is_dir() and any(
                isinstance(file, Path) and file.resolve().is_relative_to(directory)
                for file in inputs
            ):
                return directory
        return None
    input_directories = {
        parent
        for file in inputs
        if isinstance(file, _RemoteFile) and file.is_in_filesystem(target.filesystem)
        for parent in PurePosixPath(file.path).parents
    }
    for parent in input_directories.intersection(PurePosixPath(target.path).parents):
        if parent.name and replace(target, path=f"{parent}/_delta_log").is_dir():
            return parent
    return None


def _find_graph_files(node: Any) -> Iterator[Path | _RemoteFile]:
    """Yield the files among the arguments of a Dask graph's tasks."""
    from dask.dataframe.dask_expr.io.parquet import FragmentWrapper
    from dask.task_spec import DataNode, Task

    nodes = [node]
    while nodes:
        match node := nodes.pop():
            case Task():
                nodes += node.args, node.kwargs
            case DataNode():
                nodes.append(node.value)
            case dict():
                nodes += node.values()
            case list() | tuple():
                nodes += node
            case FragmentWrapper():
                nodes.append(node.fragment.path)
            case fsspec.core.OpenFile():
                yield from _find_files(node.fs, node.path)
            case Path():
                yield node
            # A string with no dot or separator is more probably a column name than a path.
            case str() if "." in node or os.sep in node:
                is_local = os.path.isfile(node)
                yield Path(node) if is_local else _RemoteFile(None, node.rpartition("://")[2])


def _find_files(filesystem: Any, path: str) -> Iterator[Path | _RemoteFile]:
    """Yield the stored files behind `path`, through any chain of fsspec file systems."""
    filesystem, stored_path = unwrap_filesystem(filesystem, path)
    match filesystem:
        case LocalFileSystem():
            yield Path(stored_path)
        case AbstractArchiveFileSystem(of=fsspec.core.OpenFile() as archive):
            yield from _find_files(archive.fs, archive.path)
        case ReferenceFileSystem():
            options = filesystem.storage_options
            if isinstance(index_url := options.get("fo"), str):
                index = fsspec.open(
                    index_url,
                    protocol=options.get("target_protocol"),
                    **(options.get("target_options") or {}),
                )
                yield from _find_files(index.fs, index.path)
            if isinstance(reference := filesystem.references[stored_path], list):  # else inline
                url = reference[0]
                yield from _find_files(filesystem.fss[fsspec.core.split_protocol(url)[0]], url)
        case _:
            yield _RemoteFile(type(filesystem), stored_path)
