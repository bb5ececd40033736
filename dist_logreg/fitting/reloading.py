"""Load a fit's data once, and after a fault only the chunks that no surviving shard holds."""

from dataclasses import replace
from itertools import compress
from operator import not_

from dist_logreg.distributed.backend import Backend, WorkerFuture
from dist_logreg.distributed.chunked_array import Chunk, ChunkedArray
from dist_logreg.distributed.recomputation import CHANGED_DATA_MESSAGE, recompute_values
from dist_logreg.distributed.shard_cache import ShardCache
from dist_logreg.fitting.data import Dataset, TrainingData
from dist_logreg.fitting.recovery.manager import RecoveryManager
from dist_logreg.linalg.conversion import describe_chunk


class DatasetLoader:
    """Provides the `Dataset` of each attempt, to be scattered together with `shard_cache`."""

    def __init__(self, data: TrainingData, backend: Backend, recovery: RecoveryManager) -> None:
        self._data, self._backend, self._recovery = data, backend, recovery
        self.shard_cache = ShardCache()
        # Each chunk on the workers has its lineage as its value, so this holds no memory there.
        self._dataset: Dataset | None = None

    def load_dataset(self) -> Dataset:
        """Return the data. A chunk that `shard_cache` covers has no future."""
        backend = self._backend
        if self._dataset and self._data.prepare_reload(backend, self._recovery):
            return self._reload_dataset(self._dataset)
        self._dataset = None
        self.shard_cache.release_shards(backend)
        dataset = self._data.load_dataset(backend, self._recovery)
        if backend.is_remote:
            for futures in dataset.retained_futures:
                backend.retain_futures(futures)
            arrays = {name: _drop_futures(array) for name, array in dataset.arrays.items()}
            self._dataset = replace(dataset, arrays=arrays)
        return dataset

    def _reload_dataset(self, dataset: Dataset) -> Dataset:
        backend, cache = self._backend, self.shard_cache
        lost_shards = cache.collect_survivors(backend)
        missing_chunks = {
            (name, i, j): array.chunks[i][j]
            for name, array in dataset.arrays.items()
            if array.is_on_workers
            for i, j in cache.find_missing_chunks(name, array)
        }
        futures = self._recompute_lost_values(list(missing_chunks.values()), dataset)
        backend.release_futures(lost_shards)
        shapes = [
            metadata.shape for metadata in backend.summarize_values(describe_chunk, futures, 1)
        ]
        dataset.validate_source()
        if shapes != [chunk.metadata.shape for chunk in missing_chunks.values()]:
            raise ValueError(CHANGED_DATA_MESSAGE)
        chunks = {name: list(map(list, array.chunks)) for name, array in dataset.arrays.items()}
        for ((name, i, j), chunk), future in zip(missing_chunks.items(), futures, strict=True):
            chunks[name][i][j] = replace(chunk, value=future, owner=future.worker)
        return replace(dataset, arrays={name: ChunkedArray(grid) for name, grid in chunks.items()})

    def _recompute_lost_values(self, chunks: list[Chunk], dataset: Dataset) -> list[WorkerFuture]:
        """Return the futures of `chunks`, and replace the lost `dataset.retained_futures`.

        Both are computed together, since a table's training and test rows share their ancestors.
        """
        backend = self._backend
        retained = [future for futures in dataset.retained_futures for future in futures]
        is_available = backend.find_available(retained)
        lost = list(compress(retained, map(not_, is_available)))
        lineages = [*(chunk.value for chunk in chunks), *(future.lineage for future in lost)]
        results = recompute_values(backend, lineages, compress(retained, is_available))
        replacements = dict(zip(lost, results[len(chunks) :], strict=True))
        backend.wait_for_futures(results)  # an unfinished value would count as lost again
        backend.retain_futures(replacements.values())
        for futures in dataset.retained_futures:
            futures[:] = [replacements.get(future, future) for future in futures]
        return results[: len(chunks)]


def _drop_futures(array: ChunkedArray) -> ChunkedArray:
    if not array.is_on_workers:
        return array
    return ChunkedArray(
        [[replace(chunk, value=chunk.value.lineage) for chunk in row] for row in array.chunks]
    )
