"""Detect the format of a file, read its metadata, and divide the file into input splits."""

import codecs
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from dist_logreg.io.header import Header
from dist_logreg.io.nested import group_elements
from dist_logreg.io.options import TEXT_OPTIONS, ReadOptions, SchemaHints
from dist_logreg.io.readers import ipc, json_lines, parquet, workbook
from dist_logreg.io.readers.base import SizedSplit, SplitRequest, TableReader
from dist_logreg.io.readers.text import DelimitedReader, LibsvmReader
from dist_logreg.io.storage import InputFile
from dist_logreg.io.text import dialects, libsvm, quoting
from dist_logreg.io.text.delimited import inspect_delimited
from dist_logreg.io.text.records import RangeScan, TextRange

_MAGIC_BYTES = 8
_HEAD_BYTES = 4 << 20  # read to detect the encoding and the quoting style
_SAMPLE_CHARACTERS, _SAMPLE_LINES = 20_000, 100  # used to detect the format and the separator
# In encodings with these prefixes, the bytes of line ends, quotes and separators never occur
# inside a multi-byte character, so a file can be split without decoding it.
_SPLITTABLE_ENCODINGS = "utf-8", "cp125", "iso8859", "gb"


class FileFormat(NamedTuple):
    """A format other than delimited text and LIBSVM, which are detected from their text."""

    description: str
    magic: tuple[bytes, ...]  # the file starts with one of these
    inspect: Callable[[InputFile, ReadOptions, SchemaHints], TableReader]
    unused_options: tuple[str, ...] = ("sheet", *TEXT_OPTIONS)


# By the value of the option `format`.
_FORMATS = {
    "parquet": FileFormat("a Parquet file", (b"PAR1",), parquet.inspect_parquet),
    "arrow": FileFormat(
        "an Arrow IPC file",
        (ipc.FILE_MAGIC, ipc.STREAM_MAGIC, ipc.FEATHER_1_MAGIC),
        ipc.inspect_ipc,
    ),
    "excel": FileFormat(
        "a workbook",
        (workbook.ZIP_MAGIC, workbook.XLS_MAGIC),
        workbook.inspect_workbook,
        ("separator", "encoding"),
    ),
    "jsonl": FileFormat(
        "a JSON file", (), json_lines.inspect_json, ("sheet", "header", "separator")
    ),
}
_PLAIN_MAGIC = *_FORMATS["parquet"].magic, *_FORMATS["arrow"].magic


@dataclass(frozen=True)
class InspectedFile:
    """A file with its reader, and the constant columns from its directory or its table's log."""

    file: InputFile
    reader: TableReader
    # Of a text file, with its line feed. Empty if lines end in CR only, which prevents splitting.
    first_line: bytes = field(default=b"", repr=False)
    # The result of `TextRange.scan_range` for each range of `compute_scan_ranges`.
    range_scans: Sequence[RangeScan] = field(default=(), repr=False)

    @cached_property
    def header(self) -> Header:
        """The stored columns, followed by the constant columns that they do not shadow."""
        reader, groups = self.reader, group_elements(self.reader.leaves)
        header = Header(reader.column_names, self.file.name, reader.index_names, groups)
        constants = [
            name
            for name in self.file.constants
            if not (reader.is_libsvm or header.find_matches(name) or name in groups)
        ]
        if not constants:
            return header
        names = [*header.column_names, *constants]
        return Header(names, self.file.name, reader.index_names, groups)

    @property
    def text_range(self) -> TextRange | None:
        return self.reader.text_range

    @cached_property
    def text_bytes(self) -> int:
        return self.reader.text_bytes

    def compute_scan_ranges(self, split_bytes: int) -> list[tuple[int, int]]:
        """Return equal byte ranges of at most `split_bytes`; none if the file is read whole."""
        text_range, count = self.text_range, -(-self.text_bytes // split_bytes)
        if not (text_range and text_range.file.is_seekable and self.first_line and count > 1):
            return []
        encoding = codecs.lookup(text_range.encoding).name
        # The second byte of a GBK character can equal "|" or a backslash.
        is_ambiguous = encoding.startswith("gb") and (
            text_range.separator == "|" or text_range.dialect.style == quoting.ESCAPED
        )
        if is_ambiguous or not encoding.startswith(_SPLITTABLE_ENCODINGS):
            return []
        return list(pairwise(self.text_bytes * index // count for index in range(count + 1)))

    def create_splits(
        self, selected_columns: Iterable[str], split_bytes: int, max_group_parts: int = 1
    ) -> Iterable[SizedSplit]:
        """Return each split with its size as text. `SplitRequest` describes the parameters."""
        header, file_constants = self.header, self.file.constants
        stored_count, column_count = len(self.reader.column_names), len(header.column_names)
        indices, constants = {}, {}
        # The stored columns are followed by the constant columns and then the index levels. An
        # index level is a constant too if the table is partitioned by it.
        for name, index in header.get_indices(selected_columns).items():
            if index < stored_count:
                indices[name] = index
            elif index < column_count or header.names[index] in self.file.partitions:
                constants[name] = file_constants[header.names[index]]
            else:
                indices[name] = stored_count + index - column_count
        return self.reader.create_splits(
            SplitRequest(indices, constants, split_bytes, max_group_parts, self.range_scans)
        )


def inspect_file(
    file: InputFile, options: ReadOptions, hints: SchemaHints, sibling: InspectedFile | None = None
) -> InspectedFile:
    """Detect from the first bytes of `file` whatever `options` leaves unset.

    `sibling` is another file of the same table, whose metadata may apply to this one too.
    """
    if file.compression:  # data.parquet.gz usually names the codec inside a Parquet file
        plain_file = replace(file, ignores_extension=True)
        with plain_file.open_stream() as stream:
            file = plain_file if stream.read(_MAGIC_BYTES).startswith(_PLAIN_MAGIC) else file
    with file.open_stream() as stream:
        head = stream.read(_MAGIC_BYTES)
        matches = (name for name in _FORMATS if head.startswith(_FORMATS[name].magic))
        name = options.format or next(matches, None)
        head += b"" if name in _FORMATS else stream.read(_HEAD_BYTES)
    name = name or ("jsonl" if json_lines.is_json(head, file.inner_path) else "")
    if file_format := _FORMATS.get(name):
        description = f"{file.name}, {file_format.description}"
        options.validate_unset(file_format.unused_options, description)
        return InspectedFile(file, file_format.inspect(file, options, hints))
    options.validate_unset(("sheet",), f"{file.name}, which is not a workbook")
    first_line = head[: head.find(b"\n") + 1]
    template = sibling.reader if sibling and sibling.first_line == first_line != b"" else None
    return InspectedFile(file, _inspect_text(file, head, options, hints, template), first_line)


def _inspect_text(
    file: InputFile,
    head: bytes,
    options: ReadOptions,
    hints: SchemaHints,
    template: TableReader | None,
) -> TableReader:
    encoding = options.encoding or dialects.detect_encoding(head)
    sample = head.decode(encoding, errors="replace").removeprefix("\ufeff") if encoding else ""
    if not encoding or "\0" in sample[:1000]:
        raise ValueError(
            f"{file.name} is not CSV, Parquet, Arrow IPC, JSON Lines, a workbook or LIBSVM: it "
            "contains NUL bytes or has an unknown encoding. Set `encoding`, or add the extension "
            "to the name of a compressed file"
        )
    lines = sample[: max(_SAMPLE_CHARACTERS, sample.find("\n") + 1)].splitlines()[:_SAMPLE_LINES]
    text_range = TextRange(file, encoding, stop=file.size if file.is_seekable else None)
    if options.format == "libsvm" or (not options.format and libsvm.is_libsvm(lines)):
        unused_options = "header", "separator", "decimal", "date_order", "na_values"
        options.validate_unset(unused_options, "LIBSVM files")
        return LibsvmReader(text_range)
    separator = options.separator or dialects.detect_separator(lines, hints)
    dialect = dialects.detect_dialect(sample.encode(), ord(separator), len(head) < _HEAD_BYTES)
    text_range = replace(text_range, separator=separator, dialect=dialect)
    if isinstance(template, DelimitedReader) and (
        reader := template.reuse_metadata(text_range, head)
    ):
        return reader
    return DelimitedReader(inspect_delimited(text_range, options, hints))
