"""The data of an earlier attempt's shards, from which the next attempt builds its own.

Each shard knows which regions of the inputs it was built from, so a fit without a fault keeps no
second copy and does no extra work.
"""

import copy
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from itertools import compress, pairwise, product, starmap
from typing import Any, NamedTuple

from dist_logreg.distributed.backend import Backend, WorkerFuture
from dist_logreg.distributed.chunked_array import ChunkedArray
from dist_logreg.distributed.layout import Layout
from dist_logreg.distributed.slicing import Position


class Region(NamedTuple):
    """A rectangle of the input `name`. An input other than X counts as a single column."""

    name: str
    rows: range
    columns: range = range(1)


class ShardInputs:
    """The blocks and sample arrays that a shard was built from, by region.

    Dask measures this object as empty, so that it does not count the data twice and spill it.
    """

    def __init__(self, values: dict[Region, Any], persisted_regions: set[Region]) -> None:
        self.values = values
        self.persisted_regions = persisted_regions  # each is the same object as a persisted chunk


class _CachedRegion(NamedTuple):
    region: Region
    holder: WorkerFuture  # of the `ShardInputs`
    is_persisted: bool


class ShardCache:
    """Lets the shards of one attempt outlive it. It is empty until `collect_survivors` is called.

    Attributes
    ----------
    layout : Layout or None
        Of the stored shards.
    holders : dict
        By position, the future of a shard or of its `ShardInputs`.
    """

    def __init__(self) -> None:
        self.layout: Layout | None = None
        self.holders: dict[Position, WorkerFuture] = {}
        self._index_regions([])

    def store_shards(
        self, backend: Backend, layout: Layout, shards: dict[Position, WorkerFuture]
    ) -> None:
        """Replace the contents with `shards`, which must have been built."""
        backend.retain_futures(shards.values())
        self._replace_holders(backend, shards)
        self.layout = layout

    def release_shards(self, backend: Backend) -> None:
        self._replace_holders(backend, {})

    def collect_survivors(self, backend: Backend) -> list[WorkerFuture]:
        """Keep the data of the surviving shards, and release those with their solver state.

        Return the futures of the lost shards. While they exist, Dask keeps any chunks that it
        has already recomputed for them.
        """
        is_available = backend.find_available(list(self.holders.values()))
        shards = dict(compress(self.holders.items(), is_available))
        lost_shards = [self.holders.pop(key) for key in self.holders.keys() - shards.keys()]
        holders = backend.map_tasks(_get_inputs, [shard.build_input() for shard in shards.values()])
        region_lists = backend.summarize_values(_list_regions, holders)
        backend.retain_futures(holders)
        self._replace_holders(backend, dict(zip(shards, holders, strict=True)))
        self._index_regions(
            [
                _CachedRegion(region, holder, is_persisted)
                for holder, regions in zip(holders, region_lists, strict=True)
                for region, is_persisted in regions
            ]
        )
        return lost_shards

    def find_missing_chunks(self, name: str, array: ChunkedArray) -> list[tuple[int, int]]:
        """Return the indices of the chunks of the input `name` that are not entirely cached."""
        column_ranges = array.get_ranges(1) if name == "X" else [range(1)]
        regions = [cached.region for cached in self._regions if cached.region.name == name]
        cached_sizes = Counter[tuple[int, int]]()
        for region in regions:
            for (i, rows), (j, columns) in product(
                array.find_overlaps(0, [region.rows]),
                array.find_overlaps(1, [region.columns]) if name == "X" else [(0, range(1))],
            ):
                cached_sizes[i, j] += len(rows) * len(columns)
        return [
            (i, j)
            for (i, rows), (j, columns) in product(
                enumerate(array.get_ranges(0)), enumerate(column_ranges)
            )
            if cached_sizes[i, j] < len(rows) * len(columns)
        ]

    def split_ranges(self, name: str, axis: int, index_ranges: list[range]) -> list[range]:
        """Divide `index_ranges` at the boundaries of the cached regions of `name`."""
        bounds, split_ranges = self._boundaries.get((name, axis), []), list[range]()
        for indices in index_ranges:
            inner = bounds[bisect_right(bounds, indices.start) : bisect_left(bounds, indices.stop)]
            split_ranges += starmap(range, pairwise([indices.start, *inner, indices.stop]))
        return split_ranges

    def select_region(
        self, backend: Backend, region: Region, disk_worker: str | None = None
    ) -> tuple[WorkerFuture, bool] | None:
        """Return a future of `region` and whether it is a persisted chunk, or None if not cached.

        `region` must not cross a boundary. A block in a file of `disk_worker` stays in that file.
        """
        if not (cached := self._cells.get(self._get_cell(region))):
            return None
        holder, is_entire = cached.holder, region == cached.region
        keeps_file = is_entire and holder.worker == disk_worker
        future = backend.submit_task(
            holder.worker, _select_region, holder, cached.region, region, keeps_file
        )
        return future, cached.is_persisted and is_entire

    def _replace_holders(self, backend: Backend, holders: dict[Position, WorkerFuture]) -> None:
        # The traceback of the failed attempt may still refer to these futures.
        backend.release_futures(self.holders.values())
        self.holders = holders
        self._index_regions([])

    def _index_regions(self, regions: list[_CachedRegion]) -> None:
        """The regions' boundaries divide each input into cells. Map each cell to its region."""
        boundaries = defaultdict[tuple[str, int], set[int]](set)
        for (name, *ranges), _, _ in regions:
            for axis, indices in enumerate(ranges):
                boundaries[name, axis] |= {indices.start, indices.stop}
        self._regions = regions
        self._boundaries = {key: sorted(indices) for key, indices in boundaries.items()}
        self._cells = {
            self._get_cell(Region(cached.region.name, rows, columns)): cached
            for cached in regions
            for rows in self.split_ranges(cached.region.name, 0, [cached.region.rows])
            for columns in self.split_ranges(cached.region.name, 1, [cached.region.columns])
        }

    def _get_cell(self, region: Region) -> tuple[str, int, int]:
        name, rows, columns = region
        return (
            name,
            bisect_right(self._boundaries.get((name, 0), []), rows.start),
            bisect_right(self._boundaries.get((name, 1), []), columns.start),
        )


# The functions below run on the workers.


def _get_inputs(holder: Any) -> ShardInputs:
    return holder if isinstance(holder, ShardInputs) else holder.inputs


def _list_regions(inputs: ShardInputs) -> list[tuple[Region, bool]]:
    return [(region, region in inputs.persisted_regions) for region in inputs.values]


def _select_region(inputs: ShardInputs, stored: Region, region: Region, keeps_file: bool) -> Any:
    """Return `region`, which lies within `stored`, as a view if possible."""
    value = inputs.values[stored]
    rows, columns = (
        range(inner.start - outer.start, inner.stop - outer.start)
        for inner, outer in ((region.rows, stored.rows), (region.columns, stored.columns))
    )
    if region.name != "X":
        return value[rows.start : rows.stop]
    if value.nbytes:  # the block is in memory, and not in a file
        return value.matrix if region == stored else value.get_submatrix(rows, columns).matrix
    if keeps_file:
        return value
    matrix = copy.deepcopy(value.get_submatrix(rows, columns).matrix)
    value.release_pages()
    return matrix
