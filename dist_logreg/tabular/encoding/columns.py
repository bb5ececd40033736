"""Compact columns of one batch: float64 numbers, or dictionary-encoded text.

A column's kind is decided later, from all batches, so one column can have both forms.
"""

import textwrap
from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_logreg._utils.jit import as_read_only, jit_kernel
from dist_logreg._utils.messages import format_value
from dist_logreg._utils.sampling import hash_integers
from dist_logreg.io import parsers
from dist_logreg.io.batches import InputBatch, RowLocations, is_string_type
from dist_logreg.io.string_index import encode_strings, get_string_buffers

TEXT_TYPE = pa.large_string()


class DeclaredType(Enum):
    """The type of a column in the data source."""

    UNTYPED = "untyped"  # as in CSV
    TEXT = "text"
    BOOLEAN = "boolean"
    NUMBER = "number"


@dataclass(frozen=True, repr=False)
class NumericColumn:
    values: np.ndarray  # NaN where missing
    is_date: bool = False
    # For times, which are in UTC: the offset in days of each row's zone. None if all are zero.
    zone_offsets: np.ndarray | None = None
    is_boolean: bool = False  # in the source

    def filter_rows(self, row_mask: np.ndarray) -> "NumericColumn":
        offsets = None if self.zone_offsets is None else self.zone_offsets[row_mask]
        return replace(self, values=self.values[row_mask], zone_offsets=offsets)


@dataclass(frozen=True, repr=False)
class TextColumn:
    codes: np.ndarray
    dictionary: pa.Array  # trimmed, with "" for a null. It can have duplicate and unused values
    declared_type: DeclaredType
    # If the source declares a categorical type: each dictionary value's index in its categories.
    category_indices: np.ndarray | None = None

    @staticmethod
    def from_array(
        array: pa.Array, declared_type: DeclaredType, is_category: bool = False
    ) -> "TextColumn":
        codes, values, indices = _encode_values(array)
        if pa.types.is_boolean(values.type):
            values, declared_type = pc.if_else(values, "True", "False"), DeclaredType.BOOLEAN
        elif (
            pa.types.is_floating(values.type)
            or pa.types.is_integer(values.type)
            or pa.types.is_decimal(values.type)
        ):
            values, declared_type = _format_numbers(values), DeclaredType.NUMBER
        elif pa.types.is_timestamp(values.type):  # as pandas writes them in a CSV file
            values = pc.replace_substring_regex(
                values.cast(TEXT_TYPE), r"(?: 00:00:00)?(?:\.0+)?$", "", max_replacements=1
            )
        dictionary = values.cast(TEXT_TYPE)
        if dictionary.null_count or _may_have_padding(dictionary):
            dictionary = parsers.trim_whitespace(dictionary)
        narrow_codes = codes.astype(np.min_scalar_type(len(dictionary)))
        return TextColumn(narrow_codes, dictionary, declared_type, indices if is_category else None)

    def filter_rows(self, row_mask: np.ndarray) -> "TextColumn":
        return replace(self, codes=self.codes[row_mask])

    def count_codes(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Return the row count, or the sum of `weights`, for each dictionary value."""
        return np.bincount(self.codes, weights, len(self.dictionary))

    @property
    def levels(self) -> pa.Array:
        return normalize_levels(self.dictionary)

    @property
    def zone_offsets(self) -> np.ndarray | None:
        """As for a `NumericColumn`, if the text holds times."""
        offsets = parsers.parse_zone_offsets(self.dictionary)
        return offsets[self.codes] if offsets.any() else None

    @property
    def is_blank(self) -> np.ndarray:
        return parsers.to_numpy(pc.equal(self.dictionary, ""))[self.codes]


def _encode_values(array: pa.Array) -> tuple[np.ndarray, pa.Array, np.ndarray]:
    """Return codes, the values to which they refer, and each value's index in the dictionary."""
    if array.type in (pa.string(), TEXT_TYPE):
        codes, values = encode_strings(array.fill_null("") if array.null_count else array)
        return codes, values, np.arange(len(values))
    encoded = array if pa.types.is_dictionary(array.type) else pc.dictionary_encode(array)
    values, codes, indices = encoded.dictionary, encoded.indices, np.arange(len(encoded.dictionary))
    if len(values) > len(codes):  # Parquet's dictionary holds all values read so far
        compacted = pc.dictionary_encode(codes)
        indices, codes = compacted.dictionary.to_numpy(), compacted.indices
        values = values.take(indices)
    if codes.null_count:
        codes = codes.cast(pa.int32()).fill_null(len(values))
        values = pa.concat_arrays([values, pa.nulls(1, values.type)])
        indices = np.append(indices, 0)
    return codes.to_numpy(), values, indices


def _may_have_padding(text: pa.Array) -> bool:
    """Return whether a value starts or ends with a byte other than visible ASCII."""
    offsets, data = get_string_buffers(text)
    if not len(data):
        return False
    # As int8, the bytes of multi-byte characters are negative.
    edges = (data.view(np.int8).take(indices, mode="clip") for indices in (offsets, offsets - 1))
    return any(edge.min() <= ord(" ") for edge in edges)


def normalize_levels(text: pa.Array) -> pa.Array:
    """Rewrite 3.0 as 3, because pandas writes integers as floats if any value is missing."""
    if not pc.any(pc.ends_with(text, ".0")).as_py():
        return text
    return pc.replace_substring_regex(text, r"^(-?\d+)\.0$", r"\1")


def prefix_strings(prefix: str, values: pa.Array) -> pa.Array:
    """Return `values` as strings that start with `prefix`."""
    return pc.binary_join_element_wise(
        pa.scalar(prefix, TEXT_TYPE), values.cast(TEXT_TYPE), pa.scalar("", TEXT_TYPE)
    )


def hash_strings(strings: pa.Array) -> np.ndarray:
    """Return uint64 hashes: FNV-1a of the UTF-8 bytes, then the SplitMix64 finalizer.

    Saved models depend on both steps, so neither may change.
    """
    return hash_integers(_hash_fnv1a(*map(as_read_only, get_string_buffers(strings))), seed=0)


@jit_kernel
def _hash_fnv1a(offsets: np.ndarray, data: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for index in range(len(hashes)):
        value = np.uint64(0xCBF29CE484222325)
        for byte_index in range(offsets[index], offsets[index + 1]):
            value = (value ^ np.uint64(data[byte_index])) * np.uint64(0x100000001B3)
        hashes[index] = value
    return hashes


def _format_numbers(numbers: pa.Array) -> pa.Array:
    if pa.types.is_integer(numbers.type):
        return numbers.cast(TEXT_TYPE)
    if pa.types.is_decimal(numbers.type):  # Arrow writes 0E-18 and 1.000000000000000000
        return pc.replace_substring_regex(numbers.cast(TEXT_TYPE), r"^(0)E-\d+$|\.0+$", r"\1")
    # Arrow would write a large integer with an exponent.
    doubles = numbers.cast(pa.float64())
    is_integral = pc.and_(pc.equal(pc.floor(doubles), doubles), pc.less(pc.abs(doubles), 2.0**62))
    integers = pc.if_else(is_integral, doubles, None).cast(pa.int64()).cast(TEXT_TYPE)
    return pc.if_else(pc.is_nan(doubles), None, pc.coalesce(integers, numbers.cast(TEXT_TYPE)))


Column = NumericColumn | TextColumn


@dataclass(frozen=True, repr=False)
class ParsedBatch:
    """The parsed columns of an `InputBatch`, with the location of each row for error messages."""

    columns: dict[str, Column]
    locations: RowLocations
    decimal: str | None
    matrix: Any = None  # the CSR features of a LIBSVM batch

    @staticmethod
    def from_batch(batch: InputBatch, text_columns: Collection[str]) -> "ParsedBatch":
        """Parse `batch`, keeping the columns in `text_columns` as text."""
        columns = {
            name: _parse_column(batch, name, array, name in text_columns)
            for name, array in zip(batch.table.column_names, batch.table.columns, strict=True)
        }
        # Copy the numbers, because Arrow's buffers can be twice the size of their contents.
        numbers = {
            name: column for name, column in columns.items() if isinstance(column, NumericColumn)
        }
        packed = np.array([column.values for column in numbers.values()])
        for (name, column), values in zip(numbers.items(), packed, strict=True):
            columns[name] = replace(column, values=values)
        return ParsedBatch(columns, batch.locations, batch.decimal, batch.matrix)

    def __len__(self) -> int:
        return len(self.locations)

    def __sizeof__(self) -> int:
        """Dask uses this size to decide when to spill to disk."""
        column_sizes = (
            column.values.nbytes
            if isinstance(column, NumericColumn)
            else column.codes.nbytes + column.dictionary.nbytes
            for column in self.columns.values()
        )
        return (
            sum(column_sizes) + 8 * len(self) + (0 if self.matrix is None else 12 * self.matrix.nnz)
        )

    def filter_rows(self, row_mask: np.ndarray) -> "ParsedBatch":
        if row_mask.all():
            return self
        return ParsedBatch(
            {name: column.filter_rows(row_mask) for name, column in self.columns.items()},
            self.locations.filter_rows(row_mask),
            self.decimal,
            None if self.matrix is None else self.matrix[row_mask],
        )

    def get_text_column(self, name: str) -> TextColumn:
        column = self.columns[name]
        assert isinstance(column, TextColumn)
        return column

    def get_values(self, name: str) -> np.ndarray:
        column = self.columns[name]
        assert isinstance(column, NumericColumn)
        return column.values

    def reject_rows(self, name: str, is_invalid: np.ndarray, problem: str) -> None:
        """Raise `ValueError` with the first invalid row's location, value and `problem`, if any."""
        if not is_invalid.any():
            return
        row_index, column = int(is_invalid.argmax()), self.columns[name]
        if isinstance(column, TextColumn):
            value = column.dictionary[int(column.codes[row_index])].as_py()
        else:
            value = "" if np.isnan(column.values[row_index]) else float(column.values[row_index])
        subject = "the value" if value == "" else format_value(value)
        raise ValueError(
            f"{self.locations.format_location(row_index)}, column {format_value(name)}: "
            f"{subject} {problem}"
        )


def _parse_column(batch: InputBatch, name: str, chunks: pa.ChunkedArray, as_text: bool) -> Column:
    array = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    if name in batch.untyped_columns:
        values = None if as_text else parsers.parse_plain_numbers(array, batch.decimal)
        if (
            values is None
            or (is_missing := np.isnan(values)).all()
            or parsers.are_dotted_months(array, int(is_missing.argmin()))
        ):
            return TextColumn.from_array(array, DeclaredType.UNTYPED)
        return NumericColumn(values)
    try:
        if (
            (is_category := name in batch.categorical_columns)
            or as_text
            or pa.types.is_dictionary(array.type)
            or is_string_type(array.type)
            or "binary" in str(array.type)
        ):
            return TextColumn.from_array(array, DeclaredType.TEXT, is_category)
        if pa.types.is_temporal(array.type):
            is_date = pa.types.is_timestamp(array.type) or pa.types.is_date(array.type)
            days, offsets = parsers.convert_to_days(array), None
            if getattr(array.type, "tz", None) not in (None, "UTC"):
                offsets = np.nan_to_num(parsers.convert_to_days(pc.local_timestamp(array)) - days)
            return NumericColumn(days, is_date, offsets)
        values = parsers.to_numpy(array.cast(pa.float64(), safe=False))
        return NumericColumn(values, is_boolean=pa.types.is_boolean(array.type))
    except (pa.ArrowException, AttributeError):
        type_name = textwrap.shorten(str(array.type), 80, placeholder=" …")
        raise ValueError(
            f"{batch.locations.format_location(0)}: column {format_value(name)} holds "
            f"{type_name}, not numbers, dates or text. Exclude it with `drop`"
        ) from None
