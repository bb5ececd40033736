"""The division of a grid of blocks into row panels, and of the panels among threads."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise, repeat
from operator import itemgetter

from dist_logreg._utils.thread_pool import get_thread_slices
from dist_logreg.linalg.block import Block, Tile

PositionedTile = tuple[Tile, slice, slice]  # with its row slice and its column slice


@dataclass(frozen=True)
class RowPanel:
    """Consecutive rows across all columns."""

    row_slice: slice
    tiles: list[PositionedTile]
    blocks: list[Block]  # of which the tiles are views


class PanelPlanner:
    """Builds each thread's panels on first use, and caches them for each thread count.

    Attributes
    ----------
    can_merge : bool
        Whether any block has several cache-sized panels that one tile can cover.
    """

    def __init__(self, blocks: list[list[Block]], row_slices: list[slice]) -> None:
        self._blocks, self._row_slices = blocks, row_slices
        width = sum(block.shape[1] for block in blocks[0])
        # (index of the block row, start, stop) for each cache-sized panel
        self._ranges = [
            (index, *bounds)
            for index, block_row in enumerate(blocks)
            for bounds in pairwise(block_row[0].get_panel_boundaries(width))
        ]
        self.can_merge = len(self._ranges) > len(blocks) and all(
            block.has_unbounded_tiles for block_row in blocks for block in block_row
        )
        self._plans: dict[tuple[int, bool], list[list[RowPanel]]] = {}

    def get_thread_panels(self, work: float, is_merged: bool) -> list[list[RowPanel]]:
        """Return the consecutive panels of each of the threads that `work` justifies.

        With `is_merged`, a thread gets one panel for each block row if `can_merge`. Otherwise the
        panels are cache-sized.
        """
        thread_slices = get_thread_slices(len(self._ranges), work)
        key = len(thread_slices), is_merged and self.can_merge
        if key not in self._plans:
            self._plans[key] = [
                list(self._build_panels(self._ranges[indices], key[1])) for indices in thread_slices
            ]
        return self._plans[key]

    def _build_panels(
        self, ranges: Sequence[tuple[int, int, int]], is_merged: bool
    ) -> Iterator[RowPanel]:
        for index, group in groupby(ranges, itemgetter(0)):
            blocks, offset = self._blocks[index], self._row_slices[index].start
            bounds = [(start, stop) for _, start, stop in group]
            for start, stop in [(bounds[0][0], bounds[-1][1])] if is_merged else bounds:
                tiles = [tile for block in blocks for tile in block.get_tiles(slice(start, stop))]
                column_slices = build_slices(tile.column_count for tile in tiles)
                row_slice = slice(offset + start, offset + stop)
                yield RowPanel(row_slice, [*zip(tiles, repeat(row_slice), column_slices)], blocks)


def build_slices(lengths: Iterable[int]) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise(accumulate(lengths, initial=0))]


def stream_mapped_panels(panels: Iterable[RowPanel]) -> Iterator[RowPanel]:
    """Yield each panel, and release its pages once it has been processed."""
    for panel in panels:
        yield panel
        release_pages(panel.blocks)


def release_pages(blocks: Iterable[Block]) -> None:
    for block in blocks:
        block.release_pages()
