"""JSON Lines: one object on each line. A JSON array of objects is converted to that form.

A key can first appear, or change its type, on any line. Inspection therefore parses the whole file
to find each column's type, and records where its blocks start so that splits need no further scan.
"""

import codecs
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import batched
from typing import IO, Any, NamedTuple, Self

import pyarrow as pa

from dist_logreg._utils.messages import format_list
from dist_logreg._utils.thread_pool import parallel_map
from dist_logreg.io import nested
from dist_logreg.io.batches import BYTES_PER_CELL, Constant, InputBatch, build_typed_batch
from dist_logreg.io.header import normalize_name
from dist_logreg.io.nested import Element, Leaf, Path
from dist_logreg.io.options import ReadOptions, SchemaHints
from dist_logreg.io.readers.base import SizedSplit, SplitRequest, TableReader
from dist_logreg.io.readers.json_blocks import MAX_KEYS, MIXED_TYPE, has_too_many_keys, parse_block
from dist_logreg.io.storage import InputFile
from dist_logreg.io.text.quoting import MAX_RECORD_BYTES

MAX_DOCUMENT_BYTES = 1 << 30  # of an array, or of text that is not UTF-8: both are held in memory
_BLOCK_BYTES = 1 << 20  # small, because a block has a cell for every key in every row
_BLOCKS_PER_WAVE = 16  # parsed in parallel during inspection
_ARRAY_START = re.compile(r"\s*\[\s*[{\]]")
_EXTENSION = re.compile(r"\.(nd)?jsonl?(\.\w+)?$", re.IGNORECASE)


class Block(NamedTuple):
    """Consecutive whole lines."""

    start: int
    size: int
    first_line: int
    row_count: int = 0


@dataclass(frozen=True)
class JsonSplit:
    file: InputFile
    location_prefix: str
    blocks: list[Block]
    elements: dict[str, Element]
    types: dict[Path, pa.DataType]
    constants: dict[str, Constant]
    decimal: str
    row_bytes: int  # the least size of a row as text

    def read_batches(self) -> Iterator[InputBatch]:
        untyped_columns = frozenset(
            name
            for name, element in self.elements.items()
            if self.types.get(element.leaf.path) == MIXED_TYPE
        )
        with self.file.open_stream() as stream:
            if self.blocks[0].start:
                stream.seek(self.blocks[0].start)
            for block in self.blocks:
                data = stream.read(block.size)
                columns, locations = parse_block(data, self.location_prefix, block.first_line)
                if len(locations):
                    get_leaf = partial(self._cast_leaf, columns, len(locations))
                    arrays = nested.extract_elements(self.elements, get_leaf, locations)
                    text_bytes = max(block.size, len(locations) * self.row_bytes)
                    batch = build_typed_batch(arrays, (), locations, text_bytes, self.decimal)
                    batch = replace(batch, untyped_columns=untyped_columns)
                    yield batch.with_constants(self.constants)

    def _cast_leaf(self, columns: dict[Path, Any], row_count: int, path: Path) -> Any:
        """Return the array at `path` in the type that the whole file gives it."""
        array, data_type = columns.get(path, pa.nulls(row_count)), self.types.get(path)
        if data_type is None or pa.types.is_nested(array.type):
            return array
        return array.cast(data_type, safe=False)


@dataclass(frozen=True)
class JsonReader(TableReader):
    file: InputFile
    location_prefix: str
    blocks: list[Block] = field(repr=False)
    found_leaves: list[Leaf]
    types: dict[Path, pa.DataType]  # of the leaves that are not lists
    decimal: str
    model_columns: tuple[str, ...]  # at prediction

    @property
    def is_in_memory(self) -> bool:  # type: ignore[override]
        return self.file.content is not None

    @cached_property
    def _absent_names(self) -> list[str]:
        """The model's columns that no row has. A file with none of them is an error instead."""
        names = [*(item.name for item in nested.list_elements(self.leaves)), *self.file.constants]
        keys = set(map(normalize_name, names))
        absent_names = [name for name in self.model_columns if normalize_name(name) not in keys]
        return sorted(absent_names) if len(absent_names) < len(self.model_columns) else []

    @cached_property
    def _elements(self) -> list[Element]:
        absent_leaves = [Leaf((name,), nested.UNKNOWN_WIDTH) for name in self._absent_names]
        return nested.list_elements([*self.leaves, *absent_leaves])

    @property
    def column_names(self) -> list[str]:
        return [element.name for element in self._elements]

    @property
    def leaves(self) -> list[Leaf]:
        return self.found_leaves

    @property
    def row_count(self) -> int:
        return sum(block.row_count for block in self.blocks)

    @property
    def text_bytes(self) -> int:
        return sum(map(self._get_text_bytes, self.blocks))

    @property
    def notices(self) -> list[str]:
        notice = f"{self.file.name}: no row has {format_list(self._absent_names)}; read as missing"
        return [notice] * bool(self._absent_names)

    def with_table_leaves(self, leaves: list[Leaf]) -> Self:
        """A writer omits null values, so a key can be absent from a whole file."""
        return replace(self, found_leaves=leaves)

    def create_splits(self, request: SplitRequest) -> Iterator[SizedSplit]:
        elements = {name: self._elements[index] for name, index in request.indices.items()}
        split = JsonSplit(
            self.file,
            self.location_prefix,
            [],
            elements,
            self.types,
            request.constants,
            self.decimal,
            len(self._elements) * BYTES_PER_CELL,
        )
        pending, pending_bytes = [], 0
        for block in self.blocks:
            pending.append(block)
            pending_bytes += self._get_text_bytes(block)
            is_full = self.file.is_seekable and pending_bytes >= request.split_bytes
            if is_full or block is self.blocks[-1]:
                yield replace(split, blocks=pending), pending_bytes
                pending, pending_bytes = [], 0

    def _get_text_bytes(self, block: Block) -> int:
        return max(block.size, block.row_count * len(self._elements) * BYTES_PER_CELL)


def is_json(head: bytes, path: str) -> bool:
    """Return whether the file at `path`, which starts with `head`, holds JSON objects."""
    start = _decode_head(head[:1000], None).lstrip()
    if _EXTENSION.search(path) or re.match(r'\[\s*\{\s*"|\{\s*\n', start):
        return True
    if not start.startswith("{"):
        return False
    try:  # a row of delimited text can start with a JSON value too
        return isinstance(json.loads(_decode_head(head, None).lstrip().partition("\n")[0]), dict)
    except (ValueError, RecursionError):
        return False


def _decode_head(head: bytes, encoding: str | None) -> str:
    return head.decode(encoding or json.detect_encoding(head), "replace").removeprefix("\ufeff")


def inspect_json(file: InputFile, options: ReadOptions, hints: SchemaHints) -> JsonReader:
    file, prefix = _convert_document(file, options.encoding)
    blocks, leaves, types = list[Block](), list[Leaf](), defaultdict(set)
    key_error = ValueError(f"{file.name} has more than {MAX_KEYS:,} different keys, the limit")
    with file.open_stream() as stream:
        for wave in batched(_read_blocks(stream, prefix), _BLOCKS_PER_WAVE):
            if any(has_too_many_keys(data) for _, data in wave):
                raise key_error
            results = parallel_map(partial(_inspect_block, prefix), list(wave))
            for block, block_leaves, block_types in results:
                blocks.append(block)
                leaves = nested.merge_leaves([*leaves, *block_leaves])
                for path, data_type in block_types.items():
                    types[path].add(data_type)
            if len(leaves) > MAX_KEYS:
                raise key_error
    unified = {path: _unify_types(candidates) for path, candidates in types.items()}
    if not (any(leaf.width for leaf in leaves) or {pa.int64(), pa.float64()} & {*unified.values()}):
        # The writer may quote its numbers, so quotes do not show that digits are a code.
        unified |= {path: MIXED_TYPE for path in unified if unified[path] == pa.string()}
    model_columns = hints.column_names if hints.keeps_empty_rows else ()
    return JsonReader(file, prefix, blocks, leaves, unified, options.decimal or ".", model_columns)


def _convert_document(file: InputFile, encoding: str | None) -> tuple[InputFile, str]:
    """Return `file` as UTF-8 JSON Lines, and the prefix of its line numbers in messages."""
    with file.open_stream() as stream:
        content = stream.read(1000)
        encoding = encoding or json.detect_encoding(content)
        is_array = _ARRAY_START.match(_decode_head(content, encoding))
        if not is_array and codecs.lookup(encoding).name.startswith("utf-8"):
            return file, f"{file.name}, line"
        content += stream.read(MAX_DOCUMENT_BYTES)
    if len(content) > MAX_DOCUMENT_BYTES:
        raise ValueError(
            f"{file.name} exceeds {MAX_DOCUMENT_BYTES >> 30} GiB, the limit for a JSON array. "
            "Save it as JSON Lines in UTF-8, with one object on each line"
        )
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
        text = "\n".join(map(json.dumps, json.loads(text))) if is_array else text
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file.name} is not valid JSON in {encoding}: {error}") from None
    return replace(file, content=text.encode()), f"{file.name}, {'item' if is_array else 'line'}"


def _read_blocks(stream: IO[bytes], prefix: str) -> Iterator[tuple[Block, bytes]]:
    start, line = 0, 1
    while data := stream.read(_BLOCK_BYTES):
        line_end = stream.readline(MAX_RECORD_BYTES)
        next_line = line + data.count(b"\n")
        if len(line_end) == MAX_RECORD_BYTES:
            raise ValueError(
                f"{prefix} {next_line}: the line is longer than {MAX_RECORD_BYTES >> 20} MB, "
                "the limit"
            )
        yield Block(start, len(data) + len(line_end), line), data + line_end
        start, line = start + len(data) + len(line_end), next_line + 1


def _inspect_block(
    prefix: str, item: tuple[Block, bytes]
) -> tuple[Block, list[Leaf], dict[Path, pa.DataType]]:
    block, data = item
    columns, locations = parse_block(data, prefix, block.first_line)
    leaves, types = [], dict[Path, pa.DataType]()
    for path, array in columns.items():
        if nested.is_vector(array.type):
            leaves.append(nested.measure_vector(path, [array]))
        elif array.null_count == len(array):
            leaves.append(Leaf(path, nested.UNKNOWN_WIDTH))
        else:
            leaves.append(Leaf(path))
            types |= {} if pa.types.is_nested(array.type) else {path: array.type}
    return block._replace(row_count=len(locations)), leaves, types


def _unify_types(types: set[pa.DataType]) -> pa.DataType:
    if types == {pa.int64(), pa.float64()}:
        return pa.float64()
    return types.pop() if len(types) == 1 else MIXED_TYPE
