"""The columns of a table with an Arrow schema: Parquet, Arrow IPC, or a table in memory."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import pyarrow as pa

from dist_logreg.io import nested
from dist_logreg.io.batches import InputBatch, RowLocations, build_typed_batch
from dist_logreg.io.nested import Element, Leaf

# The column names under which pandas and Dask store an unnamed index.
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


@dataclass(frozen=True)
class ColumnSelection:
    """The selected columns of an `ArrowColumns`, which builds batches from the stored ones."""

    elements: dict[str, Element]
    index_ranges: dict[str, range]  # the selected RangeIndex levels
    categorical_columns: frozenset[str]

    @property
    def stored_names(self) -> list[str]:
        return list(dict.fromkeys(element.leaf.path[0] for element in self.elements.values()))

    def build_batch(
        self, data: Any, start: int, locations: RowLocations, text_bytes: int, decimal: str
    ) -> InputBatch:
        """Convert `data`, which holds `stored_names` from the zero-based row `start` on."""
        arrays = nested.extract_elements(
            self.elements, lambda path: nested.get_field(data[path[0]], path), locations
        )
        for name, values in self.index_ranges.items():
            arrays[name] = pa.array(values[start : start + len(locations)], pa.int64())
        return build_typed_batch(arrays, self.categorical_columns, locations, text_bytes, decimal)


@dataclass(frozen=True)
class ArrowColumns:
    """The columns of a table. The named levels of a pandas index follow the other columns."""

    leaves: list[Leaf]
    index_names: list[str]
    index_ranges: dict[str, range]  # RangeIndex levels, which are stored only in the metadata
    categorical_paths: frozenset[nested.Path]

    @classmethod
    def from_schema(
        cls,
        schema: pa.Schema,
        row_count: int,
        read_chunks: Callable[[int], Iterable[Any]],
        partition_names: Collection[str] = (),
    ) -> Self:
        """`read_chunks` yields the arrays of the column at an index in `schema`."""
        # Each level is a column name, or a dictionary that describes a RangeIndex.
        levels, names = (schema.pandas_metadata or {}).get("index_columns", []), schema.names
        stored_names = [name for name in names if not _UNNAMED_INDEX.fullmatch(name)]
        index_names = [
            name for name in dict.fromkeys([*stored_names, *partition_names]) if name in levels
        ]
        named_ranges = [
            (str(level["name"]), range(level["start"], level["stop"], level["step"]))
            for level in levels
            if isinstance(level, dict) and level["name"] is not None
        ]
        # Arrow keeps the metadata when it filters a table, which invalidates the range.
        index_ranges = {
            name: values
            for name, values in named_ranges
            if len(values) == row_count and name not in stored_names
        }
        leaves, categorical_paths = list[Leaf](), set()
        feature_names = set(stored_names) - set(index_names)
        for index, (name, data_type) in enumerate(zip(names, schema.types, strict=True)):
            if type(data_type) is pa.DataType:  # the fast path: a type with no parameters
                leaves += [Leaf((name,))] * (name in feature_names)
                continue
            if name in feature_names:
                leaves += nested.find_leaves(name, data_type, partial(read_chunks, index))
            categorical_paths |= {
                path
                for path, leaf_type in nested.iterate_fields((name,), data_type)
                if pa.types.is_dictionary(leaf_type)
            }
        index_names += index_ranges
        return cls(leaves, index_names, index_ranges, frozenset(categorical_paths))

    @cached_property
    def _elements(self) -> list[Element]:
        return nested.list_elements(self.leaves)

    @cached_property
    def names(self) -> list[str]:
        return [element.name for element in self._elements]

    def with_table_leaves(self, leaves: list[Leaf]) -> Self:
        """Take the width of each vector that has no values from `leaves`."""
        if all(leaf.width != nested.UNKNOWN_WIDTH for leaf in self.leaves):
            return self
        known = {leaf.path: leaf for leaf in leaves}
        own_leaves = [
            known.get(leaf.path, leaf) if leaf.width == nested.UNKNOWN_WIDTH else leaf
            for leaf in self.leaves
        ]
        return replace(self, leaves=own_leaves)

    def select_columns(self, indices: dict[str, int]) -> ColumnSelection:
        """`indices` refers to `names`, followed by `index_names`."""
        elements = self._elements + nested.list_elements(Leaf((name,)) for name in self.index_names)
        selected, ranges = {name: elements[index] for name, index in indices.items()}, {}
        for name, element in list(selected.items()):
            if element.name in self.index_ranges:
                ranges[name] = self.index_ranges[selected.pop(name).name]
        categorical = [
            name for name in selected if selected[name].leaf.path in self.categorical_paths
        ]
        return ColumnSelection(selected, ranges, frozenset(categorical))
