"""Convert text whose columns are aligned with spaces to delimited text."""

import re
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dist_logreg._utils.jit import jit_kernel

_QUOTE, _LF, _CR, _SPACE, _TAB = b'"\n\r \t'
_FIELD = re.compile(r'"(?:[^"]|"")*"|[^ \t]+')
_MAX_TITLE_LINES = 5


@dataclass(frozen=True)
class Alignment:
    """The fields are separated by runs of white space or, with `gaps`, have fixed widths.

    `gaps` holds a character position between each two columns, at which every line has a space.
    """

    gaps: tuple[int, ...] = ()

    @property
    def separator(self) -> str:
        return "\t" if self.gaps else " "

    def insert_separators(self, data: np.ndarray) -> np.ndarray:
        """Convert UTF-8 lines in place. An incomplete last line can be converted again later."""
        if not self.gaps:
            return data[: _collapse_spaces(data)]
        _replace_gaps(data, np.array([*self.gaps, -1]))
        return data


def detect_alignment(lines: list[str], allows_empty_fields: bool) -> Alignment | None:
    """Return how the non-blank `lines` are aligned, or None if each space separates two fields.

    With `allows_empty_fields`, two spaces enclose an empty field if the lines are then consistent.
    """
    unquoted = [re.sub(r'"[^"]*"', "x", line) for line in lines]
    field_counts = [len(_FIELD.findall(line)) for line in lines]
    space_counts = [line.count(" ") + 1 for line in unquoted]
    is_uniform, has_uniform_spaces = (
        len(set(counts[1:])) <= 1 for counts in (field_counts, space_counts)
    )
    has_empty_fields = has_uniform_spaces and not is_uniform and space_counts[0] == field_counts[0]
    if field_counts == space_counts or (has_uniform_spaces and allows_empty_fields):
        return None
    if has_empty_fields and len(set(map(len, lines))) > 1:
        return None
    # A value or a name may be blank, or contain a space. A name with one can offset an index.
    if len(set(field_counts)) > 1 or lines[0].startswith(" " * (len(lines[-1].split()[0]) + 1)):
        for start in range(min(_MAX_TITLE_LINES, len(lines) - 1)):
            if gaps := _find_gaps(lines[start:]):
                return Alignment(gaps)
            if len(lines[start].split()) >= np.bincount(field_counts).argmax():
                break
    return Alignment()


def _find_gaps(lines: list[str]) -> tuple[int, ...]:
    """Return the gaps between columns of fixed width, of which `lines[0]` is the header."""
    width = max(map(len, lines))
    if any("\t" in line or '"' in line for line in lines) or width * len(lines) > 1 << 24:
        return ()
    text = "".join(line.ljust(width) for line in lines)
    is_text = np.frombuffer(text.encode("utf-32-le"), np.uint32).reshape(-1, width) != _SPACE
    edges = np.flatnonzero(np.diff(is_text.any(axis=0), prepend=False, append=False))
    spans = [slice(*bounds) for bounds in edges.reshape(-1, 2).tolist()]
    # A span with only a name or only values is part of a neighbor, as in "2024-01-31 09:00".
    columns = [
        index
        for index, span in enumerate(spans)
        if is_text[0, span].any() and is_text[1:, span].any()
    ]
    if not columns:
        return ()
    widths = [right.start - left.stop for left, right in pairwise(spans)]
    is_right_aligned = all(is_text[0, spans[index].stop - 1] for index in columns)
    is_left_aligned = all(is_text[0, spans[index].start] for index in columns)
    gaps = [spans[index].stop for index in _find_index_end(lines, spans, widths[: columns[0]])]
    for left, right in pairwise(columns):
        candidates = [
            index for index in range(left, right) if widths[index] == max(widths[left:right])
        ]
        if is_right_aligned != is_left_aligned:
            candidates = [left if is_right_aligned else right - 1]
        if len(candidates) > 1:
            return ()
        gaps.append(spans[candidates[0]].stop)
    # Unaligned text has a few gaps by chance, and its spans hold several fields.
    name_count = len(lines[0].split())
    field_counts = np.bincount([len(line.split()) for line in lines[1:]])
    is_plausible = len(gaps) + 1 >= min(name_count, int(field_counts.argmax()))
    return tuple(gaps) if is_plausible else ()


def _find_index_end(lines: list[str], spans: list[slice], widths: list[int]) -> list[int]:
    """Return the last span of an unnamed index, if any. `widths` follow the leading spans."""
    if not widths or lines[0][spans[0]].strip():
        return []
    values = [line[spans[0]].strip() for line in lines[1:]]
    if len(set(values)) == len(values) and all(map(str.isdecimal, values)):
        return [0]
    return [index for index, width in enumerate(widths) if width > 1][-1:]


@jit_kernel
def _collapse_spaces(data: np.ndarray) -> int:
    """Keep one space between fields and none around lines. Return the new length of `data`."""
    length, in_quotes, previous = 0, False, _LF
    for index in range(len(data)):
        byte = data[index]
        if (byte == _LF) | (byte == _CR):
            length -= previous == _SPACE and not in_quotes
            in_quotes = False
        elif byte == _QUOTE:
            in_quotes = not in_quotes and previous in (_SPACE, _LF, _CR, _QUOTE)
        elif not in_quotes and (byte == _SPACE) | (byte == _TAB):
            if previous in (_SPACE, _LF, _CR):
                continue
            byte = np.uint8(_SPACE)
        data[length], length, previous = byte, length + 1, int(byte)
    return length


@jit_kernel
def _replace_gaps(data: np.ndarray, gaps: np.ndarray) -> None:
    """Write a tab over the space at each of `gaps`. A line with text there keeps too few fields."""
    position = gap_index = 0
    for index in range(len(data)):
        byte = data[index]
        if (byte == _LF) | (byte == _CR):
            position = gap_index = 0
        elif byte & 0xC0 != 0x80:  # the first byte of a character
            if position == gaps[gap_index]:
                data[index], gap_index = _TAB if byte == _SPACE else byte, gap_index + 1
            position += 1
