"""Check that a cluster has the packages that a task refers to, such as a file system's.

A process that cannot unpickle a task closes its connection, so without this check a missing
package would look like a series of crashed workers.
"""

import sys
from contextlib import suppress
from importlib.util import find_spec
from types import FunctionType, SimpleNamespace
from typing import Any

import cloudpickle
import distributed

from dist_logreg.distributed.dask.monitor import ClusterMonitor


class _PackageRecorder(cloudpickle.Pickler):
    """Records the packages that unpickling would import. The pickle itself is discarded."""

    def __init__(self) -> None:
        # With a buffer callback that returns None, the contents of arrays are not copied.
        sink = SimpleNamespace(write=lambda data: None)
        super().__init__(sink, protocol=5, buffer_callback=lambda buffer: None)
        self.packages: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        reduction = super().reducer_override(value)
        if reduction is NotImplemented and isinstance(value, type | FunctionType):
            self.packages.add(str(value.__module__).partition(".")[0])
        return reduction


def require_packages(
    client: distributed.Client, monitor: ClusterMonitor, value: Any, checked_packages: set[str]
) -> None:
    """Raise `ImportError` unless every process can unpickle `value`. Extend `checked_packages`."""
    recorder = _PackageRecorder()
    with suppress(Exception):  # Dask reports an unpicklable value, or has a serializer for it
        recorder.dump(value)
    if not (packages := sorted(recorder.packages - checked_packages - sys.stdlib_module_names)):
        return
    on_workers = monitor.run_monitored(
        lambda: client.run(_find_missing_packages, packages, workers=sorted(monitor.workers))
    )
    missing_by_process = {f"worker {worker}": names for worker, names in on_workers.items()}
    missing_by_process["the scheduler"] = monitor.run_monitored(
        lambda: client.run_on_scheduler(_find_missing_packages, packages)
    )
    for process, names in missing_by_process.items():
        if names:
            raise ImportError(
                f"{names[0]} is missing on {process}. "
                "Install it on the scheduler and on every worker",
                name=names[0],
            )
    checked_packages.update(packages)


def _find_missing_packages(packages: list[str]) -> list[str]:
    return [name for name in packages if not (sys.modules.get(name) or find_spec(name))]
