"""A fit's inputs as grids of chunks with known metadata, in the caller's memory or on workers."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, islice
from operator import attrgetter
from typing import Any

import numpy as np

from dist_logreg._utils.imports import is_dask_collection
from dist_logreg.distributed.backend import Backend, WorkerFuture
from dist_logreg.distributed.retry import require_unchanged
from dist_logreg.distributed.slicing import build_ranges
from dist_logreg.linalg.conversion import ChunkMetadata, describe_and_hash_chunk, describe_chunk

# Non-zeros sampled from a sparse matrix. This many balance the partitions to within about 1%.
_NONZERO_SAMPLE_COUNT = 16_384


@dataclass(frozen=True)
class Chunk:
    value: Any  # a `WorkerFuture`, or the caller's array if `owner` is None
    owner: str | None  # the worker that holds it
    metadata: ChunkMetadata
    sample_hash: int = 0  # of a sample of its values; computed only if it has an `owner`


@dataclass(frozen=True)
class ChunkedArray:
    """Like a computed Dask array. An array in the caller's memory is a single chunk."""

    chunks: list[list[Chunk]]  # `chunks[i][j]` is in chunk row i and chunk column j

    @property
    def is_on_workers(self) -> bool:
        return self.chunks[0][0].owner is not None

    @property
    def nnz(self) -> int:
        return sum(metadata.nnz for metadata in self.list_metadata())

    def list_metadata(self) -> list[ChunkMetadata]:
        return [chunk.metadata for chunk_row in self.chunks for chunk in chunk_row]

    def get_chunks_along(self, axis: int) -> Sequence[Sequence[Chunk]]:
        """Return the chunk rows (`axis=0`) or the chunk columns (`axis=1`)."""
        return list(zip(*self.chunks, strict=True)) if axis else self.chunks

    def get_ranges(self, axis: int) -> list[range]:
        """Return the indices along `axis` that each chunk row or chunk column covers."""
        return self._ranges[axis]

    @cached_property
    def _ranges(self) -> list[list[range]]:
        first_chunks = [chunk_row[0] for chunk_row in self.chunks], self.chunks[0]
        return [  # a 1-D array is one column
            build_ranges([(*chunk.metadata.shape, 1)[axis] for chunk in chunks])
            for axis, chunks in enumerate(first_chunks)
        ]

    def get_length(self, axis: int) -> int:
        return self.get_ranges(axis)[-1].stop

    def find_overlaps(self, axis: int, index_ranges: list[range]) -> Iterator[tuple[int, range]]:
        """Yield (chunk index, range within that chunk) pairs that cover `index_ranges` in order."""
        chunk_ranges = self.get_ranges(axis)
        for indices in index_ranges:
            first, last = (
                bisect_right(chunk_ranges, index, key=attrgetter("stop"))
                for index in (indices.start, indices.stop - 1)
            )
            for index, chunk_range in enumerate(chunk_ranges[first : last + 1], start=first):
                start = max(indices.start - chunk_range.start, 0)
                if overlap := range(start, min(indices.stop - chunk_range.start, len(chunk_range))):
                    yield index, overlap


def load_chunked_arrays(backend: Backend, inputs: dict[str, Any]) -> dict[str, ChunkedArray]:
    """Compute the Dask collections among `inputs` in one graph, and describe every chunk."""
    collections = {name: value for name, value in inputs.items() if is_dask_collection(value)}
    arrays = {
        name: ChunkedArray([[Chunk(value, None, describe_chunk(value, _NONZERO_SAMPLE_COUNT))]])
        for name, value in inputs.items()
        if name not in collections
    }
    if not collections:
        return arrays
    # Optimized separately, X and y would each get a copy of the tasks that they share. Those would
    # run twice, and after a shuffle could order the rows of X and y differently.
    delayed_chunks = {
        name: _get_delayed_chunks(backend, collection, optimize_graph=len(collections) == 1)
        for name, collection in collections.items()
    }
    futures = backend.compute_delayed(
        [chunk for chunks in delayed_chunks.values() for row in chunks for chunk in row]
    )
    chunk_counts = {name: list(map(len, chunks)) for name, chunks in delayed_chunks.items()}
    arrays |= describe_chunks(backend, futures, chunk_counts)
    # Dask recomputes only the lost chunks of a persisted collection, which may then not match the
    # others. A full fingerprint would slow short fits, so it is delayed until the first snapshot.
    for name, collection in collections.items():
        if backend.is_resident(collection):
            hashes = [chunk.sample_hash for chunk_row in arrays[name].chunks for chunk in chunk_row]
            require_unchanged(name, f"{name} {collection.__dask_keys__()}", hashes)
    return arrays


def describe_chunks(
    backend: Backend, futures: Sequence[WorkerFuture], chunk_counts: dict[str, list[int]]
) -> dict[str, ChunkedArray]:
    """Gather the metadata of the chunks in `futures`, and arrange them as arrays.

    `chunk_counts` has, for each array, the number of chunks in each chunk row. `futures` lists the
    chunks in the same order.
    """
    sample_count = max(256, _NONZERO_SAMPLE_COUNT * len(chunk_counts) // len(futures))
    descriptions = backend.summarize_values(describe_and_hash_chunk, futures, sample_count)
    chunks = (
        Chunk(future, future.worker, metadata, sample_hash)
        for future, (metadata, sample_hash) in zip(futures, descriptions, strict=True)
    )
    return {
        name: ChunkedArray([list(islice(chunks, count)) for count in counts])
        for name, counts in chunk_counts.items()
    }


def _get_delayed_chunks(backend: Backend, collection: Any, optimize_graph: bool) -> list[list[Any]]:
    """Return the chunks of a Dask array, or the partitions of a Dask frame, by chunk row."""
    if not (chunks := backend.get_persisted_chunks(collection)):
        delayed = collection.to_delayed(optimize_graph=optimize_graph)
        chunks = delayed.ravel().tolist() if isinstance(delayed, np.ndarray) else delayed
    chunks_per_row = math.prod(getattr(collection, "numblocks", ())[1:])
    return [list(chunk_row) for chunk_row in batched(chunks, chunks_per_row)]
