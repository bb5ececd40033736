"""Compute lost values again from their lineage, and verify that they have not changed."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle

from dist_logreg.distributed.backend import Backend, WorkerFuture, fill_template
from dist_logreg.distributed.lineage import ClientLineage, DelayedLineage, Lineage, TaskLineage

CHANGED_DATA_MESSAGE = "the data changed, in values or in order, before the fit could reload it"


def recompute_values(
    backend: Backend, lineages: Sequence[Lineage | None], available: Iterable[WorkerFuture] = ()
) -> list[WorkerFuture]:
    """Return a future for each of `lineages`. No ancestor runs twice, or if it is `available`.

    Raise `ValueError` if a recomputed value differs from a checksum that was recorded for it.
    """
    futures = {future.lineage: future for future in available}
    missing: dict[Lineage, None] = {}
    for lineage in lineages:
        _add_missing_ancestors(lineage, futures, missing)
    if delayed := [lineage for lineage in missing if isinstance(lineage, DelayedLineage)]:
        computed = backend.compute_delayed([lineage.delayed for lineage in delayed])
        futures.update(zip(delayed, computed, strict=True))
    checksums, expected_checksums, fallback_workers = [], [], cycle(backend.workers)
    with backend.batch_tasks():
        for lineage in missing:
            future = futures.get(lineage) or _start_lineage(
                backend, lineage, futures, fallback_workers
            )
            futures[lineage] = future = WorkerFuture(future.worker, future.reference, lineage)
            for function, template, expected in lineage.checksums:
                arguments = fill_template(template, [future])
                checksums.append(backend.submit_task(future.worker, function, *arguments))
                expected_checksums.append(expected)
        results = [futures[lineage] for lineage in lineages]
        futures.clear()  # so that each intermediate value is freed once it has been used
    if checksums and backend.gather_results(checksums) != expected_checksums:
        raise ValueError(CHANGED_DATA_MESSAGE)
    return results


def _get_dependencies(lineage: Lineage) -> Sequence[Lineage | None]:
    return lineage.dependencies if isinstance(lineage, TaskLineage) else ()


def _add_missing_ancestors(
    lineage: Lineage | None,
    futures: dict[Lineage | None, WorkerFuture],
    missing: dict[Lineage, None],
) -> None:
    """Add `lineage` to `missing`, after its ancestors that are not in `futures` either."""
    assert lineage, "a value that can be lost must be sent with `scatter_reloadable`"
    if lineage not in futures and lineage not in missing:
        for dependency in _get_dependencies(lineage):
            _add_missing_ancestors(dependency, futures, missing)
        missing[lineage] = None


def _start_lineage(
    backend: Backend,
    lineage: Lineage,
    futures: dict[Lineage | None, WorkerFuture],
    fallback_workers: Iterator[str],
) -> WorkerFuture:
    """Start it next to its first dependency, or else on its original worker if that remains."""
    dependencies = [futures[dependency] for dependency in _get_dependencies(lineage)]
    worker = dependencies[0].worker if dependencies else lineage.worker
    if worker not in backend.workers:
        worker = next(fallback_workers)
    if isinstance(lineage, ClientLineage):
        return backend.scatter_value(worker, lineage.load_value())
    assert isinstance(lineage, TaskLineage)
    arguments = fill_template(lineage.template, dependencies)
    return backend.submit_task(worker, lineage.function, *arguments)
