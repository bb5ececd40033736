"""Expand nested Arrow columns: a struct into its fields, and a vector into its elements.

The field `b` of the struct `a` is the column `a.b`, and element 0 of the vector `v` is `v[0]`. A
vector is a list of numbers, or Spark ML's struct for a dense or sparse vector.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_logreg._utils.messages import format_value
from dist_logreg.io.batches import RowLocations

# A sparse vector is expanded to 8 bytes for each element, however few of them it stores.
MAX_DENSE_WIDTH, MAX_SPARSE_WIDTH = 100_000, 4096
UNKNOWN_WIDTH = 0  # of a column that has only nulls or empty lists so far
_SPARK_FIELDS = {"type", "size", "indices", "values"}
_SPARK_SPARSE = 0  # the value of the field "type"

type Path = tuple[str, ...]  # a column's name, followed by those of the nested fields


class Leaf(NamedTuple):
    """A column or field that is not a struct of further columns."""

    path: Path
    width: int | None = None  # None unless it is a vector
    max_width: int = MAX_DENSE_WIDTH

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def elements(self) -> list["Element"]:
        """Its columns. A vector that is too wide stays one, so that `drop` can exclude it."""
        if not self.width or self.width > self.max_width:
            return [Element(self.name, self, None)]
        return [Element(f"{self.name}[{index}]", self, index) for index in range(self.width)]


class Element(NamedTuple):
    """A column of the expanded table."""

    name: str
    leaf: Leaf
    offset: int | None  # in its vector


def list_elements(leaves: Iterable[Leaf]) -> list[Element]:
    return [element for leaf in leaves for element in leaf.elements]


def group_elements(leaves: Iterable[Leaf]) -> dict[str, list[str]]:
    """Map the name of each struct and each expanded vector to the names of its columns."""
    groups = defaultdict(list)
    for name, leaf, offset in list_elements(leaf for leaf in leaves if leaf.width or leaf.path[1:]):
        for depth in range(1, len(leaf.path) + (offset is not None)):
            groups[".".join(leaf.path[:depth])].append(name)
    return dict(groups)


def merge_leaves(leaves: Iterable[Leaf]) -> list[Leaf]:
    """Return one leaf for each path: the first that is not of unknown width."""
    merged: dict[Path, Leaf] = {}
    for leaf in leaves:
        if merged.setdefault(leaf.path, leaf).width == UNKNOWN_WIDTH:
            merged[leaf.path] = leaf
    parents = {path[:depth] for path in merged for depth in range(1, len(path))}
    return [
        leaf for path, leaf in merged.items() if leaf.width != UNKNOWN_WIDTH or path not in parents
    ]


def find_vector_widths(column_names: Iterable[str]) -> dict[str, int]:
    """Return the width of each vector among the columns of an expanded table."""
    matches = filter(None, (re.fullmatch(r"(.*)\[\d+\]", name) for name in column_names))
    return Counter(match[1] for match in matches)


def match_widths(leaves: Iterable[Leaf], widths: Mapping[str, int]) -> list[Leaf]:
    """Give the vectors without values a model's `widths`. Raise if another has a different one."""
    matched = []
    for leaf in leaves:
        if leaf.width is not None and (width := widths.get(leaf.name)):
            if leaf.width not in (UNKNOWN_WIDTH, width):
                raise ValueError(
                    f"column {format_value(leaf.name)} holds vectors of {leaf.width:,} elements, "
                    f"but it had {width:,} in training"
                )
            leaf = leaf._replace(width=width)
        matched.append(leaf)
    return matched


def is_spark_vector(field_names: Collection[str]) -> bool:
    """Spark's JSON writer omits `size` and `indices` from a dense vector."""
    return {"type", "values"} <= set(field_names) <= _SPARK_FIELDS


def is_vector(data_type: pa.DataType) -> bool:
    data_type = getattr(data_type, "storage_type", data_type)
    if pa.types.is_struct(data_type):
        return (
            is_spark_vector(data_type.names)
            and _is_numeric(data_type.field("type").type)
            and _is_numeric_list(data_type.field("values").type)
        )
    return _is_numeric_list(data_type)


def _is_numeric_list(data_type: pa.DataType) -> bool:
    list_types = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType
    return isinstance(data_type, list_types) and (
        _is_numeric(data_type.value_type) or data_type.value_type in (pa.bool_(), pa.null())
    )


def _is_numeric(data_type: pa.DataType) -> bool:
    checks = pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal
    return any(check(data_type) for check in checks)


def iterate_fields(path: Path, data_type: pa.DataType) -> Iterator[tuple[Path, pa.DataType]]:
    """Yield the path and the type of each leaf of the column at `path`."""
    if pa.types.is_struct(data_type) and not is_vector(data_type):
        for field in data_type:
            yield from iterate_fields((*path, field.name), field.type)
    else:
        yield path, data_type


def get_field(column: Any, path: Path) -> Any:
    """Return the leaf at `path` of `column`, with nulls where a parent is null."""
    return pc.struct_field(column, list(path[1:])) if path[1:] else column


def find_leaves(
    name: str, data_type: pa.DataType, read_chunks: Callable[[], Iterable[Any]]
) -> list[Leaf]:
    """Return the leaves of a column. `read_chunks` is called only to find a vector's width."""
    return [
        measure_vector(path, map(partial(get_field, path=path), read_chunks()))
        if is_vector(leaf_type)
        else Leaf(path)
        for path, leaf_type in iterate_fields((name,), data_type)
    ]


def measure_vector(path: Path, chunks: Iterable[Any]) -> Leaf:
    """Take the width from the first vector in `chunks` that is neither null nor empty."""
    for vectors in map(_Vectors.from_array, chunks):
        if (rows := np.flatnonzero(vectors.widths > 0)).size:
            max_width = MAX_SPARSE_WIDTH if vectors.has_indices[rows[0]] else MAX_DENSE_WIDTH
            return Leaf(path, int(vectors.widths[rows[0]]), max_width)
    return Leaf(path, UNKNOWN_WIDTH)


def extract_elements(
    elements: dict[str, Element], get_leaf: Callable[[Path], Any], locations: RowLocations
) -> dict[str, Any]:
    """Return an array for each of `elements`. `get_leaf` returns the array at a path."""
    arrays, matrices = {}, {}
    for name, (_, leaf, offset) in elements.items():
        if leaf.width is None:
            arrays[name] = get_leaf(leaf.path)
        elif leaf.width == UNKNOWN_WIDTH:
            _expand_vectors(get_leaf(leaf.path), leaf, locations)  # raises unless all are missing
            arrays[name] = pa.nulls(len(locations))
        else:
            if leaf not in matrices:
                matrices[leaf] = _expand_vectors(get_leaf(leaf.path), leaf, locations)
            arrays[name] = pa.array(matrices[leaf][offset], from_pandas=True)
    return arrays


class _Vectors(NamedTuple):
    values: Any  # a list array
    indices: Any  # a list array, or None if every row is dense
    has_indices: np.ndarray
    widths: np.ndarray  # 0 for a null

    @staticmethod
    def from_array(array: Any) -> "_Vectors":
        array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        array = getattr(array, "storage", array)
        if not pa.types.is_struct(array.type):
            return _Vectors(array, None, np.zeros(len(array), bool), _count_items(array))
        fields = dict(zip(array.type.names, array.flatten(), strict=True))
        has_indices = np.asarray(pc.equal(fields["type"], _SPARK_SPARSE).fill_null(False))
        widths, no_rows = _count_items(fields["values"]), pa.nulls(len(array))
        sizes = np.asarray(fields.get("size", no_rows).cast(pa.int64()).fill_null(-1))
        indices = fields.get("indices", no_rows).cast(pa.large_list(pa.int64()))
        return _Vectors(
            fields["values"], indices, has_indices, np.where(has_indices, sizes, widths)
        )


def _count_items(lists: Any) -> np.ndarray:
    return np.asarray(pc.list_value_length(lists).fill_null(0))


def _expand_vectors(array: Any, leaf: Leaf, locations: RowLocations) -> np.ndarray:
    """Return a matrix of shape (width, rows), with NaN for a null or empty vector."""
    width, column = leaf.width or 0, f"column {format_value(leaf.name)}"

    def reject_rows(rows: np.ndarray, problem: str) -> None:
        if len(rows):
            raise ValueError(
                f"{locations.format_location(rows[0])}, {column}: {problem}. Exclude it with `drop`"
            )

    if width > leaf.max_width:
        raise ValueError(
            f"{column} holds vectors of {width:,} elements, but the limit is {leaf.max_width:,}. "
            "Save the data in LIBSVM format, which stays sparse, or exclude the column with `drop`"
        )
    if array.null_count == len(array):
        return np.full((width, len(array)), np.nan)
    if not is_vector(array.type):
        reject_rows(np.flatnonzero(array.is_valid()), "it mixes lists of numbers with other values")
    vectors = _Vectors.from_array(array)
    rows = np.flatnonzero((vectors.widths != width) & (vectors.widths != 0))
    reject_rows(rows, f"the vector has {vectors.widths[rows[:1]].sum()} elements, not {width}")
    values = vectors.values.flatten().cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    matrix, is_present = np.full((width, len(array)), np.nan), vectors.widths > 0
    if vectors.has_indices.any():
        counts, has_indices = _count_items(vectors.values), vectors.has_indices
        is_invalid = has_indices & (counts != _count_items(vectors.indices))
        reject_rows(np.flatnonzero(is_invalid), "the vector's indices and values differ in length")
        indices = np.asarray(vectors.indices.filter(has_indices).flatten().fill_null(-1))
        value_rows = np.repeat(np.arange(len(array)), counts)
        rows, has_index = value_rows[has_indices[value_rows]], has_indices[value_rows]
        is_outside = (indices < 0) | (indices >= vectors.widths[rows])
        reject_rows(rows[is_outside], "the vector has an index outside its size")
        matrix[:, has_indices & is_present] = 0
        matrix[indices, rows] = values[has_index]
        values, is_present = values[~has_index], is_present & ~has_indices
    matrix[:, is_present] = values.reshape(np.count_nonzero(is_present), width).T
    return matrix
