"""List the files under a directory or matching a glob.

Local paths are walked here because fsspec does not follow symbolic links to directories. Other
file systems use fsspec's `glob` and `find`.
"""

import glob
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem, make_path_posix
from fsspec.utils import glob_translate

from dist_logreg._utils.urls import format_path


@dataclass(frozen=True)
class Listing:
    paths: list[str]  # of files, including hidden ones
    root: str = ""  # the directory, or the part of the glob above its first wildcard
    directories: set[str] = field(default_factory=set)  # every file under these is in `paths`
    infos: dict[str, dict[str, Any]] = field(default_factory=dict)  # fsspec's `info`, if listed


def list_paths(filesystem: Any, pattern: str, url: str) -> Listing:
    """List the files that match `pattern`, and all files under the directories that match it.

    `pattern` is the path component of `url`: a directory or a glob.
    """
    is_directory = bool(url) and filesystem.isdir(pattern)
    if not (is_directory or (url and glob.has_magic(pattern))):
        if url and filesystem.exists(pattern):
            raise OSError(f"cannot read {format_path(url)}: it is not a regular file")
        raise FileNotFoundError(f"cannot read {format_path(url)}: no such file or directory")
    root = pattern if is_directory else posixpath.dirname(re.split(r"[*?[]", pattern)[0])
    if _is_local(filesystem):
        matches = [pattern] if is_directory else _match_local_glob(pattern)
        directories = set(filter(os.path.isdir, matches))
        paths = [path for path in matches if path not in directories]
        for directory in _find_outermost_directories(directories):
            paths += (path for path, is_file in _walk_directory(directory) if is_file)
        return Listing(list(dict.fromkeys(paths)), root, directories)
    infos = (
        {pattern: {"type": "directory"}} if is_directory else filesystem.glob(pattern, detail=True)
    )
    directories = {path for path, info in infos.items() if info["type"] == "directory"}
    for directory in _find_outermost_directories(directories):
        infos |= filesystem.find(directory, detail=True)
    infos = {path: info for path, info in infos.items() if info["type"] != "directory"}
    return Listing(list(infos), root, directories, infos)


def resolve_links(filesystem: Any, paths: list[str]) -> dict[str, str]:
    """Map each of `paths` to its real path, without symbolic links."""
    is_local = _is_local(filesystem)
    return {path: make_path_posix(os.path.realpath(path)) if is_local else path for path in paths}


def drop_aliases(paths: list[str], targets: dict[str, str]) -> list[str]:
    """Keep one path to each file that symbolic links, such as `latest`, reach several times."""
    aliases = defaultdict(list)
    for path in paths:
        aliases[targets[path]].append(path)
    selected_paths = set()
    for target, group in aliases.items():
        same_name_paths = [
            path for path in group if os.path.basename(path) == os.path.basename(target)
        ]
        # Links with different names to an unlisted target count as separate files.
        selected_paths.update([target] if target in group else same_name_paths[:1] or group)
    return [path for path in paths if path in selected_paths]


def get_ancestors(path: str) -> list[str]:
    """Return the directories that contain `path`, innermost first."""
    components = path.split("/")
    return ["/".join(components[:count]) for count in range(len(components) - 1, -1, -1)]


def is_hidden(relative_path: str) -> bool:
    """Return whether a component starts with ".", with "~$" or with "_".

    Excel's lock files start with "~$". A Hive partition is not hidden.
    """
    return any(
        (name.startswith((".", "~$")) and name != ".") or (name[:1] == "_" and "=" not in name)
        for name in relative_path.split("/")
    )


def get_underlying_filesystem(filesystem: Any) -> Any:
    """Return the file system behind a cache such as `simplecache::`."""
    return filesystem.fs if isinstance(filesystem, CachingFileSystem) else filesystem


def _is_local(filesystem: Any) -> bool:
    return isinstance(get_underlying_filesystem(filesystem), LocalFileSystem)


def _find_outermost_directories(directories: set[str]) -> list[str]:
    return [path for path in directories if directories.isdisjoint(get_ancestors(path))]


def _match_local_glob(pattern: str) -> list[str]:
    # The standard library's ** does not stop at a cycle of symbolic links.
    regex, prefix = re.compile(glob_translate(pattern)), pattern.split("/**")[0]
    matches = list(map(make_path_posix, glob.glob(prefix, include_hidden=True)))
    if prefix == pattern:
        return matches
    return [
        path
        for directory in filter(os.path.isdir, matches)
        for path, _ in _walk_directory(directory)
        if regex.match(path)
    ]


def _walk_directory(directory: str, parents: tuple[str, ...] = ()) -> Iterator[tuple[str, bool]]:
    """Yield each path below `directory`, and whether it is a file."""
    real_path = os.path.realpath(directory)
    # A link to a directory being walked, or to its ancestor, would cause infinite recursion.
    if any(real_path == parent or real_path in get_ancestors(parent) for parent in parents):
        return
    name = posixpath.basename(directory)
    try:
        with os.scandir(directory) as iterator:
            entries = [(entry.name, entry.is_dir()) for entry in iterator]
    except OSError as error:
        if parents and (is_hidden(name) or name == "lost+found"):
            return
        raise OSError(f"cannot read {directory}: {error.strerror}") from None
    for entry_name, is_directory in entries:
        yield (path := posixpath.join(directory, entry_name)), not is_directory
        if is_directory:
            yield from _walk_directory(path, (*parents, real_path))
