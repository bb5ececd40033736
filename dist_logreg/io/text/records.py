"""Read a text file as records, and split it at record boundaries.

A record is one row of a table; a quoted field can extend it over several lines. To split a file,
each worker scans a byte range as if a record started there, and reports where its last record ends
(`TextRange.scan_range`). The client then chains those results from the start of the file
(`TextRange.split_at_records`), so that every record is read exactly once.
"""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from dist_logreg.io import batches
from dist_logreg.io.storage import InputFile
from dist_logreg.io.text import bit_masks, quoting
from dist_logreg.io.text.alignment import Alignment

_QUOTE, _LF, _CR = b'"\n\r'
_LOOKAHEAD_BYTES = 1 << 16
_COUNTED_BYTES = 1 << 19  # at a time, so that they stay in cache
_NO_BYTES = np.empty(0, np.uint8)
_MAX_RECORD_STARTS = 256  # in a RangeScan


@dataclass(frozen=True)
class Records:
    """A block of consecutive records."""

    data: np.ndarray  # uint8: UTF-8, quoted as in RFC 4180
    ends: np.ndarray  # the offset in `data` after each record
    line_numbers: np.ndarray  # of each record's first line
    field_counts: np.ndarray
    # The line numbers of the omitted records that have no values: those with separators or quotes,
    # and those with only white space.
    empty_row_lines: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    blank_lines: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    @property
    def lines_without_values(self) -> np.ndarray:
        return np.concatenate([self.empty_row_lines, self.blank_lines])

    def filter_records(self, mask: np.ndarray) -> "Records":
        if mask.all():
            return self
        sizes = np.diff(self.ends, prepend=0)
        return replace(
            self,
            data=self._select_bytes(mask, sizes),
            ends=sizes[mask].cumsum(),
            line_numbers=self.line_numbers[mask],
            field_counts=self.field_counts[mask],
        )

    def _select_bytes(self, mask: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        indices = np.flatnonzero(mask)
        if len(indices) and indices[-1] - indices[0] < len(indices):  # as below a header: no copy
            return self.data[self.ends[indices[0]] - sizes[indices[0]] : self.ends[indices[-1]]]
        return self.data[np.repeat(mask, sizes)]

    def slice_records(self, start: int, stop: int) -> "Records":
        ends, offset = self.ends[start:stop], self.ends[start - 1] if start else 0
        return Records(
            self.data[offset : ends[-1] if len(ends) else offset],
            ends - offset,
            self.line_numbers[start:stop],
            self.field_counts[start:stop],
        )


class RangeScan(NamedTuple):
    """The result of scanning the lines in bytes [start, stop), if a record begins at `start`."""

    start: int
    stop: int
    line_count: int
    # How far the last record extends beyond `stop`.
    extra_bytes: int = 0
    extra_lines: int = 0
    # The offsets of the first records; a scan from any of them has the same result. None if the
    # range has no quotes, so that every line starts a record.
    record_starts: np.ndarray | None = None


@dataclass(frozen=True)
class TextRange:
    """The records in bytes [start, stop) of a text file."""

    file: InputFile
    encoding: str
    separator: str | None = None  # None for LIBSVM, which has no quoted fields
    body_line: int = 1  # records that start above this line (titles, the header) are skipped
    start: int = 0
    stop: int | None = None  # None if the uncompressed size is unknown: read to the end
    first_line: int = 1  # the line number at `start`
    dialect: quoting.Dialect = field(default_factory=quoting.Dialect)
    alignment: Alignment | None = None  # if set, each line is one record

    @property
    def separator_byte(self) -> int:
        return ord(self.separator) if self.separator else -1

    def read_blocks(self, block_bytes: int | None = None) -> Iterator[Records]:
        """Yield the non-empty records in blocks of about `block_bytes` (default BATCH_BYTES)."""
        remainder, line = _NO_BYTES, self.first_line
        for chunk, is_last in self._read_chunks(block_bytes or batches.BATCH_BYTES):
            data, scan = self._scan_chunk(remainder, chunk, is_last)
            # Both arrays have a last element for the incomplete record at the end of `data`.
            line_numbers = line + scan.line_offsets
            sizes = np.diff(scan.ends, prepend=0, append=len(data))
            if sizes.max() > quoting.MAX_RECORD_BYTES:
                raise self._build_length_error(f"line {line_numbers[sizes.argmax()]}")
            complete_bytes = len(data) - sizes[-1]
            remainder, line = data[complete_bytes:].copy(), int(line_numbers[-1])
            yield self._build_records(data[:complete_bytes], scan, line_numbers[:-1])

    def _build_records(
        self, data: np.ndarray, scan: quoting.RecordScan, line_numbers: np.ndarray
    ) -> Records:
        """Convert scanned records to RFC 4180; omit the empty ones and those above `body_line`."""
        ends, is_body = scan.ends, line_numbers >= self.body_line
        if (is_unclosed := is_body & (scan.flags & quoting.UNCLOSED != 0)).any():
            raise ValueError(
                f"{self.file.name}, line {line_numbers[is_unclosed.argmax()]}: a quote is never "
                "closed, or its closing quote is not followed by a separator or a line end"
            )
        if (scan.flags & quoting.NEEDS_REWRITE).any():
            data, ends = quoting.rewrite_records(
                data, self.separator_byte, ends, scan.styles, scan.flags
            )
        is_nonempty = quoting.find_nonempty_records(data, ends, self.separator_byte)
        empty_indices = np.flatnonzero(is_body & ~is_nonempty)
        first_bytes = data[np.where(empty_indices, ends[empty_indices - 1], 0)]
        has_fields = (scan.field_counts[empty_indices] > 1) | (first_bytes == _QUOTE)
        return Records(
            data,
            ends,
            line_numbers,
            scan.field_counts,
            empty_row_lines=line_numbers[empty_indices[has_fields]],
            blank_lines=line_numbers[empty_indices[~has_fields]],
        ).filter_records(is_body & is_nonempty)

    def scan_range(self, start: int, stop: int) -> RangeScan:
        """Scan the lines that begin in bytes [start, stop)."""
        with self.file.open_stream() as stream:
            start, stop = (self._find_line_start(stream, offset) for offset in (start, stop))
            return self._scan_lines(stream, start, stop)

    def _find_line_start(self, stream: IO[bytes], offset: int) -> int:
        """Return the offset of the first line that begins at or after `offset`."""
        if not offset:
            return 0
        stream.seek(offset - 1)
        if len(line := stream.readline(quoting.MAX_RECORD_BYTES + 1)) > quoting.MAX_RECORD_BYTES:
            raise self._build_length_error(f"near byte {offset:,}")
        return offset - 1 + len(line)

    def _scan_lines(self, stream: IO[bytes], start: int, stop: int) -> RangeScan:
        if (line_count := self._count_unquoted_lines(stream, start, stop)) is not None:
            return RangeScan(start, stop, line_count)
        stream.seek(start)
        text = _read_bytes(stream, stop - start)
        text = text if start else _remove_byte_order_mark(text)
        data, scan = self._scan_chunk(_NO_BYTES, text, is_last=stop == self.file.size)
        record_starts = stop - len(text) + scan.ends[:_MAX_RECORD_STARTS]
        remainder, extra = data[scan.ends[-1] if len(scan.ends) else 0 :], _NO_BYTES
        while len(remainder):  # a quote is open at `stop`: read on to the end of that record
            chunk = _read_bytes(stream, max(_LOOKAHEAD_BYTES, len(extra)))
            extra = np.concatenate([extra, chunk])
            ends = self._scan_chunk(remainder, extra, not len(chunk))[1].ends - len(remainder)
            if len(ends) and ends[-1] >= 0:
                extra = extra[: ends[ends.searchsorted(0)]]
                break
            if len(extra) > quoting.MAX_RECORD_BYTES:
                raise self._build_length_error(f"near byte {stop:,}")
        line_count, extra_lines = (
            bit_masks.count_lines_and_quotes(part)[0] for part in (text, extra)
        )
        return RangeScan(start, stop, line_count, len(extra), extra_lines, record_starts)

    def _count_unquoted_lines(self, stream: IO[bytes], start: int, stop: int) -> int | None:
        """Return the number of line ends in bytes [start, stop), or None if they hold a quote."""
        stream.seek(start)
        line_count, last_byte = 0, 0
        for offset in range(start, stop, _COUNTED_BYTES):
            if not len(chunk := _read_bytes(stream, min(_COUNTED_BYTES, stop - offset))):
                break
            chunk_lines, quote_count = bit_masks.count_lines_and_quotes(chunk)
            if quote_count and self.separator and not self.alignment:
                return None
            line_count += chunk_lines - int(last_byte == _CR and chunk[0] == _LF)
            last_byte = chunk[-1]
        return line_count

    def split_at_records(self, scans: Sequence[RangeScan]) -> list["TextRange"]:
        """Return ranges that begin at records, given `scans` that cover the file in order."""
        first_lines: dict[int, int] = {}  # by the start offset of each range
        start, first_line, stop_line = 0, 1, 1
        for scan in scans:
            stop_line += scan.line_count
            if start >= scan.stop:  # the previous record covers this whole range
                continue
            first_lines[start] = first_line
            if not (
                start == scan.start or scan.record_starts is None or start in scan.record_starts
            ):
                # The range began inside a quoted field, and its scan did not resynchronize.
                with self.file.open_stream() as stream:
                    scan = self._scan_lines(stream, start, scan.stop)
            start, first_line = scan.stop + scan.extra_bytes, stop_line + scan.extra_lines
        stops = [*list(first_lines)[1:], self.file.size]
        return [
            replace(self, start=start, stop=stop, first_line=line)
            for (start, line), stop in zip(first_lines.items(), stops, strict=True)
        ]

    def is_followed_by_text(self) -> bool:
        """Return whether the file has anything other than white space after `stop`."""
        remainder = replace(self, start=self.stop or 0, stop=self.file.size)
        return self.stop not in (None, self.file.size) and any(
            chunk.tobytes().strip() for chunk, _ in remainder._read_chunks(_LOOKAHEAD_BYTES)
        )

    def _scan_chunk(
        self, remainder: np.ndarray, chunk: np.ndarray, is_last: bool
    ) -> tuple[np.ndarray, quoting.RecordScan]:
        """Scan `remainder + chunk`. With `is_last`, append the final line feed if it is missing."""
        data = np.concatenate([remainder, chunk]) if len(remainder) else chunk
        if is_last and len(data) and data[-1] != _LF:
            data = np.append(data, np.uint8(_LF))
        data = self.alignment.insert_separators(data) if self.alignment else data
        return data, quoting.scan_records(data, self.separator_byte, self.dialect, is_last)

    def _read_chunks(self, chunk_bytes: int) -> Iterator[tuple[np.ndarray, bool]]:
        """Yield each chunk of the range, transcoded to UTF-8, and whether it is the last."""
        is_utf8 = codecs.lookup(self.encoding).name.startswith("utf-8")
        decoder = codecs.getincrementaldecoder("utf-8" if is_utf8 else self.encoding)()
        with self.file.open_stream() as stream:
            if self.start:
                stream.seek(self.start)
            offset, is_last = self.start, False
            while not is_last:
                size = chunk_bytes
                # Extend the last chunk by up to 25%, to avoid a very small one after it.
                if self.stop is not None and self.stop - offset <= 1.25 * chunk_bytes:
                    size, is_last = self.stop - offset, True
                text = raw = _read_bytes(stream, size)
                is_last = is_last or not len(raw)
                # Python's decoder copies the text twice, and holds the GIL.
                if not is_utf8 or decoder.getstate()[0] or not _is_valid_utf8(raw):
                    try:
                        decoded = decoder.decode(raw.tobytes(), is_last)
                    except UnicodeError as error:
                        raise self._build_decode_error(error, offset) from None
                    text = np.frombuffer(bytearray(decoded, "utf-8"), np.uint8)
                yield text if offset else _remove_byte_order_mark(text), is_last
                offset += len(raw)

    def _build_decode_error(self, error: UnicodeError, chunk_offset: int) -> ValueError:
        """Locate `error` by counting the line feeds before it, which needs a second read."""
        chunk, error_index = getattr(error, "object", b""), getattr(error, "start", 0)
        line = self.first_line + chunk.count(_LF, 0, error_index)
        with self.file.open_stream() as stream:
            stream.seek(self.start)
            for offset in range(self.start, chunk_offset, batches.BATCH_BYTES):
                line += stream.read(min(batches.BATCH_BYTES, chunk_offset - offset)).count(_LF)
        return ValueError(
            f"{self.file.name}, line {line}: the text is not valid {self.encoding}. "
            "Set the file's encoding, such as `encoding='cp1252'` or `encoding='gbk'`"
        )

    def _build_length_error(self, location: str) -> ValueError:
        return ValueError(
            f"{self.file.name}, {location}: the row is longer than "
            f"{quoting.MAX_RECORD_BYTES >> 20} MB, the limit, or a quote is not closed"
        )


def _read_bytes(stream: Any, size: int) -> np.ndarray:
    """Read at most `size` bytes. NumPy allocates huge pages, which fault in faster than `bytes`."""
    data = np.empty(size, np.uint8)
    return data[: stream.readinto(data.data)]


def _remove_byte_order_mark(data: np.ndarray) -> np.ndarray:
    length = len(codecs.BOM_UTF8)
    return data[length:] if data[:length].tobytes() == codecs.BOM_UTF8 else data


def _is_valid_utf8(data: np.ndarray) -> bool:
    buffers = [None, pa.py_buffer(np.array([0, len(data)], np.int64)), pa.py_buffer(data)]
    try:
        pa.Array.from_buffers(pa.large_string(), 1, buffers).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
