"""How a vector is divided among shards, and how its slices are joined and split.

The shards whose blocks of X have the same columns form a group, like an MPI sub-communicator, and
so do those with the same rows. Each group divides its part of a vector into consecutive slices,
which its first shards own. No slice has a replica.

A slice along the columns may have one more row, for the intercept. In θ these rows sum to the
intercept. In a gradient each is the complete derivative.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

Position = tuple[int, int]  # of a shard: its grid row and grid column


@dataclass(frozen=True)
class Slices:
    """A function's result that the function has already split, with one item for each slice."""

    items: list[Any]


class Slicing(NamedTuple):
    """The slices along one axis of X."""

    is_along_columns: bool
    group_size: int
    lengths: tuple[tuple[int, ...], ...]  # of each group's slices

    def locate_shard(self, position: Position) -> tuple[int, int]:
        """Return the index of the shard's group, and the shard's rank within that group."""
        return position[::-1] if self.is_along_columns else position

    def is_owner(self, position: Position) -> bool:
        group_index, rank = self.locate_shard(position)
        return rank < len(self.lengths[group_index])

    def list_group(self, position: Position) -> list[Position]:
        """Return the shards in the group of `position`, by rank."""
        group_index = self.locate_shard(position)[0]
        return [self.locate_shard((group_index, rank)) for rank in range(self.group_size)]

    def list_owners(self) -> list[Position]:
        """Return the owner of each slice, in the order of the slices."""
        return [
            self.locate_shard((group_index, rank))
            for group_index, lengths in enumerate(self.lengths)
            for rank in range(len(lengths))
        ]

    def get_lengths(self, position: Position) -> tuple[int, ...]:
        """Return the lengths of the slices in the group of `position`."""
        return self.lengths[self.locate_shard(position)[0]]

    def list_ranges(self) -> list[range]:
        """Return the indices of each slice within its group."""
        return [span for lengths in self.lengths for span in build_ranges(lengths)]


def build_ranges(lengths: Sequence[int]) -> list[range]:
    return [range(*bounds) for bounds in pairwise(accumulate(lengths, initial=0))]


def split_slices(value: Any, lengths: Sequence[int]) -> list[Any]:
    """Split a shard's result along its first axis, unless it is `Slices` already."""
    if isinstance(value, Slices):
        return value.items
    if len(lengths) == 1:
        return [value]
    assert len(value) == sum(lengths)
    return [value[span.start : span.stop] for span in build_ranges(lengths)]


def join_slices(slices: Sequence[Any]) -> Any:
    """Concatenate arrays or lists, also within tuples and dataclasses."""
    first = slices[0]
    if len(slices) == 1 or first is None:
        return first
    if isinstance(first, list):
        return [item for items in slices for item in items]
    if isinstance(first, tuple):
        return tuple(map(join_slices, zip(*slices, strict=True)))
    if is_dataclass(first) and not isinstance(first, type):
        names = [field.name for field in fields(first)]
        return replace(
            first, **{name: join_slices([vars(item)[name] for item in slices]) for name in names}
        )
    return np.concatenate(slices)
