"""The memory that this process can still allocate.

psutil ignores cgroups. Dask's `memory_limit` reads only the root cgroup, which misses the limit of
a Slurm job or a systemd unit, and importing it takes longer than a small fit.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP_PATH, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, where "" is cgroup v2: the files with limits, and the key in memory.stat of the
# usage that the kernel cannot reclaim.
_CGROUP_FILES = {
    "": (("memory.max", "memory.high"), "anon"),
    "memory": (("memory.limit_in_bytes",), "total_rss"),
}


def get_available_memory() -> int:
    """Return the available bytes, within the limits of the cgroups and of `ulimit -m`."""
    limits = [psutil.virtual_memory().available, *_iterate_cgroup_free_bytes()]
    if sys.platform == "linux":  # the kernel does not enforce this limit, but Dask also obeys it
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_RSS)[0])
    return min(limit for limit in limits if limit >= 0)  # -1 is unlimited


def _iterate_cgroup_free_bytes() -> Iterator[int]:
    """Yield the unused part of each memory limit of this process's cgroup and of its ancestors."""
    lines = _MEMBERSHIP_PATH.read_text().splitlines() if _MEMBERSHIP_PATH.exists() else []
    for _, controller, group in (line.split(":", 2) for line in lines):
        limit_names, usage_key = _CGROUP_FILES.get(controller, ((), ""))
        relative_path = Path(group.lstrip("/"))
        for ancestor in relative_path, *relative_path.parents:
            directory = _CGROUP_ROOT / controller / ancestor
            for name in limit_names:
                # A container sees only its own cgroup, as the root. No limit is written as "max".
                with suppress(OSError, ValueError):
                    limit = int((directory / name).read_text())
                    words = (directory / "memory.stat").read_text().split()
                    yield max(0, limit - int(words[words.index(usage_key) + 1]))
