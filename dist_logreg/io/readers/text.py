"""The readers of delimited text and of LIBSVM files, whose parsers are in `io.text`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dist_logreg.io.readers.base import SizedSplit, SplitRequest, TableReader
from dist_logreg.io.text import libsvm
from dist_logreg.io.text.delimited import DelimitedMetadata, DelimitedSplit
from dist_logreg.io.text.records import RangeScan, TextRange


@dataclass(frozen=True)
class DelimitedReader(TableReader):
    metadata: DelimitedMetadata

    @property
    def column_names(self) -> list[str]:
        return self.metadata.column_names

    @property
    def text_bytes(self) -> int:
        return self.text_range.file.estimate_uncompressed_bytes()

    @property
    def text_range(self) -> TextRange:
        return self.metadata.text_range

    @property
    def has_header(self) -> bool:
        return self.metadata.has_header

    @property
    def notices(self) -> list[str]:
        return self.metadata.notices

    @property
    def detected_decimal(self) -> str | None:
        return None if self.text_range.separator == "," else self.metadata.decimal

    def with_default_decimal(self, decimal: str | None) -> Self:
        decimal = self.metadata.decimal or decimal or self.metadata.fallback_decimal
        return replace(self, metadata=replace(self.metadata, decimal=decimal))

    def reuse_metadata(self, text_range: TextRange, head: bytes) -> Self | None:
        """Return a reader for another file with the same first line, if its `head` is regular.

        Detecting the header and the decimal mark costs much more than reading a small file.
        """
        metadata, own_range = self.metadata, self.text_range
        separator, field_count = own_range.separator or " ", own_range.dialect.field_count
        # Unlike `bytes.count`, NumPy is vectorized and releases the GIL.
        lines = np.frombuffer(head, np.uint8, head.rfind(b"\n") + 1)
        separator_count = np.count_nonzero(lines == own_range.separator_byte)
        if not (
            (metadata.has_header, own_range.body_line, metadata.decimal) == (True, 2, ".")
            and field_count == len(metadata.column_names) > 1
            and text_range.separator == separator != " "
            and text_range.encoding == own_range.encoding
            and separator_count == np.count_nonzero(lines == ord("\n")) * (field_count - 1)
            and (separator == "," or b"," not in head)  # so no value has a decimal comma
            and not re.match(rb".*\n[-=+,;|\s]+\n", head)  # the header may be underlined
        ):
            return None
        dialect = text_range.dialect._replace(field_count=field_count)
        text_range = replace(text_range, body_line=own_range.body_line, dialect=dialect)
        return replace(self, metadata=replace(metadata, text_range=text_range))

    def create_splits(self, request: SplitRequest) -> list[SizedSplit]:
        return [
            (DelimitedSplit(self.metadata, text, request.indices, request.constants), size)
            for text, size in _split_text(self.text_range, request.range_scans)
        ]


@dataclass(frozen=True)
class LibsvmReader(TableReader):
    lines: TextRange

    is_libsvm = True

    @property
    def column_names(self) -> list[str]:
        return [libsvm.LABEL_COLUMN]

    @property
    def text_bytes(self) -> int:
        return self.lines.file.estimate_uncompressed_bytes()

    @property
    def text_range(self) -> TextRange:
        return self.lines

    def create_splits(self, request: SplitRequest) -> list[SizedSplit]:
        ranges = _split_text(self.lines, request.range_scans)
        return [(libsvm.LibsvmSplit(text), size) for text, size in ranges]


def _split_text(text_range: TextRange, scans: Sequence[RangeScan]) -> list[tuple[TextRange, int]]:
    """Return the record-aligned ranges that `scans` define, each with its size."""
    if not scans:
        return [(text_range, text_range.file.estimate_uncompressed_bytes())]
    return [(text, (text.stop or 0) - text.start) for text in text_range.split_at_records(scans)]
