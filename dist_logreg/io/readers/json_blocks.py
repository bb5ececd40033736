"""Parse a block of JSON Lines into one Arrow array for each leaf of its objects.

Arrow's parser is used where it applies. It refuses a key that changes its type, and does not
name the line of a syntax error, so such blocks are parsed by the standard library.
"""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_logreg._utils.jit import jit_kernel
from dist_logreg.io import nested
from dist_logreg.io.batches import RowLocations
from dist_logreg.io.nested import Path

MAX_KEYS = 10_000  # counting the keys of nested objects
MAX_DEPTH = 100  # of arrays and objects. Arrow recurses, and a stack overflow aborts the process
MIXED_TYPE = pa.large_string()  # values of several JSON types, as text. Strings are `pa.string()`
_KEY = re.compile(rb'"([^"\\]*)"\s*:')
_PROBE_BYTES, _MAX_PROBE_KEYS = 1 << 14, 100
_LF, _CR, _QUOTE, _BACKSLASH = b'\n\r"\\'
_OPEN_ARRAY, _OPEN_OBJECT, _CLOSE_ARRAY, _CLOSE_OBJECT = b"[{]}"


def parse_block(data: bytes, prefix: str, first_line: int) -> tuple[dict[Path, Any], RowLocations]:
    """Return the arrays by path, and the location of each row. A blank line is not a row."""
    data = data.removeprefix(codecs.BOM_UTF8)
    data += b"" if data.endswith(b"\n") else b"\n"
    byte_array = np.frombuffer(data, np.uint8)
    if (offset := _find_excess_depth(byte_array)) >= 0:
        lines = data[:offset].split(b"\n")[:-1]
        _parse_lines(lines, prefix, first_line)  # an incomplete line above would be the cause
        raise ValueError(
            f"{prefix} {first_line + len(lines)}: arrays and objects are nested more than "
            f"{MAX_DEPTH} deep, the limit"
        )
    first_bytes = byte_array[np.append(0, np.flatnonzero(byte_array[:-1] == _LF) + 1)]
    line_numbers = first_line + np.flatnonzero((first_bytes != _LF) & (first_bytes != _CR))
    with suppress(pa.ArrowException, OSError):
        table = _read_table(data)
        columns = {
            path: nested.get_field(column.combine_chunks(), path)
            for name, column in zip(table.column_names, table.columns, strict=True)
            for path, _ in nested.iterate_fields((name,), column.type)
        }
        if len(table) == len(line_numbers) and all(map(_is_exact, columns.values())):
            return columns, RowLocations([(prefix, line_numbers)])
    objects = _parse_lines(data.split(b"\n"), prefix, first_line)
    try:
        columns = dict(_convert_objects((), list(objects.values())))
    except UnicodeError as error:
        raise ValueError(f"{prefix} {first_line} or later: invalid value ({error})") from None
    return columns, RowLocations([(prefix, np.array(list(objects), np.int64))])


def has_too_many_keys(data: bytes) -> bool:
    """Detect, without parsing, keys that are data. Each would get a cell in every row."""
    is_varied = len(set(_KEY.findall(data, 0, _PROBE_BYTES))) > _MAX_PROBE_KEYS
    return is_varied and len(set(_KEY.findall(data))) > MAX_KEYS


@jit_kernel
def _find_excess_depth(data: np.ndarray) -> int:
    """Return the offset of the first bracket that is nested beyond `MAX_DEPTH`, or -1."""
    depth, is_in_string, is_escaped = 0, False, False
    for offset, byte in enumerate(data):
        if is_in_string:
            is_in_string = is_escaped or byte != _QUOTE
            is_escaped = not is_escaped and byte == _BACKSLASH
        else:
            is_in_string = byte == _QUOTE
            depth += (byte == _OPEN_ARRAY) | (byte == _OPEN_OBJECT)
            depth -= (byte == _CLOSE_ARRAY) | (byte == _CLOSE_OBJECT)
            if depth > MAX_DEPTH:
                return offset
    return -1


def _read_table(data: bytes) -> pa.Table:
    from pyarrow import json as arrow_json

    read_options = arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    table = arrow_json.read_json(pa.BufferReader(data), read_options)
    # Arrow converts a string that resembles a date, but its spelling matters in an id or a level.
    if (schema := pa.schema(map(_replace_timestamps, table.schema))) != table.schema:
        parse_options = arrow_json.ParseOptions(explicit_schema=schema)
        return arrow_json.read_json(pa.BufferReader(data), read_options, parse_options)
    return table


def _replace_timestamps(field: pa.Field) -> pa.Field:
    if pa.types.is_struct(field.type):
        return field.with_type(pa.struct(map(_replace_timestamps, field.type)))
    return field.with_type(pa.string()) if pa.types.is_timestamp(field.type) else field


def _is_exact(array: Any) -> bool:
    """Return False if `array` may hold integers beyond int64, which Arrow rounds."""
    return not (pa.types.is_floating(array.type) and (pc.max(pc.abs(array)).as_py() or 0) >= 2**63)


def _parse_lines(lines: list[bytes], prefix: str, first_line: int) -> dict[int, dict[str, Any]]:
    """Return the objects by line number."""
    return {
        number: _parse_line(line, f"{prefix} {number}")
        for number, line in enumerate(lines, first_line)
        if line.strip()
    }


def _parse_line(line: bytes, location: str) -> dict[str, Any]:
    try:
        value = json.loads(line.decode())
    except UnicodeError:
        raise ValueError(f"{location}: the text is not valid UTF-8. Set `encoding`") from None
    except ValueError as error:
        reason = getattr(error, "msg", error)
        raise ValueError(
            f"{location}: invalid JSON ({reason}). Each line must hold one complete object"
        ) from None
    if not isinstance(value, dict):
        raise ValueError(f"{location}: a row must be a JSON object, with a key for each column")
    return value


def _convert_objects(path: Path, objects: list[Any]) -> Iterator[tuple[Path, Any]]:
    for key in dict.fromkeys(key for item in objects for key in item):
        values = [item.get(key) for item in objects]
        is_object = [type(value) is dict and not _is_spark_vector(value) for value in values]
        if any(is_object):
            pairs = list(zip(values, is_object, strict=True))
            children: list[Any] = [value if flag else {} for value, flag in pairs]
            yield from _convert_objects((*path, key), children)
            values = [None if flag else value for value, flag in pairs]
        if not any(is_object) or any(value is not None for value in values):
            yield (*path, key), _convert_values(values)


def _is_spark_vector(value: dict[str, Any]) -> bool:
    return nested.is_spark_vector(value) and type(value["type"]) is int


def _convert_values(values: list[Any]) -> Any:
    types = set(map(type, values)) - {type(None)}
    if len(types) <= 1 or types == {int, float}:
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(values, from_pandas=True)
    texts = [
        v if v is None or type(v) is str else json.dumps(v, ensure_ascii=False) for v in values
    ]
    return pa.array(texts, MIXED_TYPE)
