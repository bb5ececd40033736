"""Split documents into lower-cased tokens, and hash their n-grams.

A token is a word of at least two characters, or one character of a script that has no spaces.
Saved models depend on these rules and on the hash function, so neither may change.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_logreg._utils.byte_intrinsics import ONE, WORD_BYTES, ZERO, load_word, store_word
from dist_logreg._utils.jit import as_read_only, jit_inline, jit_kernel
from dist_logreg.io.parsers import to_numpy
from dist_logreg.io.string_index import get_string_buffers
from dist_logreg.tabular.encoding.columns import TextColumn

# The contents of an RE2 character class. The last two are the kana's prolonged sound marks.
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ーｰ"

_CHUNK_BYTES = 1 << 17  # of text at a time, so that the arrays of its n-grams stay in the cache
# Unicode's planes 2 and 3 hold only Han characters, and later planes hold no letters.
_HAN_PLANES_START, _HAN_PLANES_END = 0x20000, 0x40000
# A character's entry has its lower case in UTF-8, then that byte count, then the unspaced flag.
_LENGTH_SHIFT, _UNSPACED_SHIFT = np.uint64(32), np.uint64(40)
_MULTIPLIERS = np.array([0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0x9E3779B97F4A7C15], np.uint64)


class Ngrams(NamedTuple):
    """The n-grams of consecutive documents, with repeats. N-gram k is data[starts[k] : ends[k]]."""

    data: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    hashes: np.ndarray
    document_indices: np.ndarray  # from 0 to `document_count` − 1, in increasing order
    document_count: int


def iterate_ngrams(column: TextColumn, max_length: int) -> Iterator[Ngrams]:
    """Yield the n-grams of 1 to `max_length` tokens, for all rows of `column` in chunks."""
    offsets, data = map(as_read_only, get_string_buffers(column.dictionary))
    codes = column.codes.astype(np.intp)
    byte_counts = np.diff(offsets)[codes]
    boundaries = np.flatnonzero(np.diff(byte_counts.cumsum() // _CHUNK_BYTES)) + 1
    for chunk_codes, chunk_bytes in zip(
        np.split(codes, boundaries), np.split(byte_counts, boundaries), strict=True
    ):
        tokens = _split_tokens(
            offsets, data, chunk_codes, int(chunk_bytes.sum()), _build_character_table()
        )
        starts, ends, hashes, document_indices = _hash_ngrams(*tokens, max_length)
        yield Ngrams(tokens[0], starts, ends, hashes, document_indices, len(chunk_codes))


def hash_terms(terms: pa.Array) -> np.ndarray:
    """Return the hash that `iterate_ngrams` gives to each of `terms`."""
    hashes = np.empty(len(terms), np.uint64)
    _hash_strings(*map(as_read_only, get_string_buffers(terms)), hashes)
    return hashes


@cache
def _build_character_table() -> np.ndarray:
    """Return each code point's entry, which is 0 if it separates tokens."""
    code_points = np.arange(_HAN_PLANES_START, dtype="<u4")
    code_points[0xD800:0xE000] = ord(" ")  # surrogates are not characters
    code_points[0xFE00:0xFE10] = ord(" ")  # variation selectors, as after an emoji
    code_points[0xFF01:0xFF5F] -= 0xFEE0  # full-width ASCII
    code_points[ord("ς")] = ord("σ")  # both are the lower case of Σ
    characters = _to_strings(code_points)
    is_letter = to_numpy(pc.match_substring_regex(characters, r"^[\pL\pN\p{Mn}\p{Mc}_]"))
    is_unspaced = to_numpy(pc.match_substring_regex(characters, f"^[{UNSPACED_SCRIPTS}]"))
    table = np.zeros(_HAN_PLANES_END + 1, np.uint64)
    table[: len(characters)] = _pack_entries(pc.utf8_lower(characters), is_unspaced) * is_letter
    han_characters = _to_strings(np.arange(_HAN_PLANES_START, _HAN_PLANES_END, dtype="<u4"))
    table[_HAN_PLANES_START:-1] = _pack_entries(han_characters, np.True_)
    return table


def _to_strings(code_points: np.ndarray) -> pa.Array:
    data = np.frombuffer(code_points.tobytes().decode("utf-32-le").encode(), np.uint8)
    offsets = np.append(np.flatnonzero(data >> 6 != 2), len(data))
    return pa.LargeStringArray.from_buffers(len(code_points), *map(pa.py_buffer, (offsets, data)))


def _pack_entries(characters: pa.Array, is_unspaced: np.ndarray | np.bool_) -> np.ndarray:
    offsets, data = get_string_buffers(characters)
    # The bytes after a shorter character are overwritten by whatever follows it.
    words = np.ndarray(len(data), "<u4", np.pad(data, (0, 3)), strides=(1,))[offsets[:-1]]
    lengths = np.diff(offsets).astype(np.uint64)
    return words | lengths << _LENGTH_SHIFT | is_unspaced.astype(np.uint64) << _UNSPACED_SHIFT


@jit_inline
def _decode_character(data: np.ndarray, position: np.uint64, end: np.uint64) -> tuple[Any, Any]:
    """Return the code point at `position` and its byte count."""
    first_byte = np.int64(data[position])
    if first_byte < 0x80:
        return first_byte, 1
    byte_count = min(2 + (first_byte >= 0xE0) + (first_byte >= 0xF0), np.int64(end - position))
    code_point = first_byte & (0x7F >> byte_count)
    for index in range(1, byte_count):
        code_point = code_point << 6 | data[position + np.uint64(index)] & 0x3F
    return min(code_point, _HAN_PLANES_END), byte_count


@jit_kernel
def _split_tokens(
    offsets: np.ndarray, data: np.ndarray, codes: np.ndarray, byte_count: int, table: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the tokens' bytes, their starts and ends, and the token count after each document.

    One space separates two tokens, unless both are unspaced and were adjacent. Each n-gram is
    therefore a slice of the bytes.
    """
    # A lower case can be a byte longer, and any token has at least two bytes.
    output = np.empty(2 * byte_count + 16, np.uint8)
    starts, ends = np.empty((2, byte_count // 2 + 1), np.uint64)
    token_counts, token_count, size = np.empty(len(codes), np.int64), 0, ZERO
    for document_index, code in enumerate(codes):
        position, end = np.uint64(offsets[code]), np.uint64(offsets[code + 1])
        word_start, word_length, follows_unspaced = size, 0, False
        while position < end or word_length:
            code_point, step = _decode_character(data, position, end) if position < end else (0, 0)
            entry, position = table[np.uint64(code_point)], position + np.uint64(step)
            if entry and not entry >> _UNSPACED_SHIFT:
                store_word(output, size, entry)
                size, word_length = size + (entry >> _LENGTH_SHIFT), word_length + 1
                follows_unspaced = False
                continue
            if word_length > 1:
                starts[token_count], ends[token_count], output[size] = word_start, size, 32
                token_count, word_start = token_count + 1, size + ONE
            if entry:
                start = word_start - np.uint64(follows_unspaced)
                store_word(output, start, entry)
                size = start + (entry >> _LENGTH_SHIFT & np.uint64(7))
                starts[token_count], ends[token_count], output[size] = start, size, 32
                token_count, word_start = token_count + 1, size + ONE
            size, word_length, follows_unspaced = word_start, 0, entry != ZERO
        token_counts[document_index] = token_count
    return output, starts, ends, token_counts


@jit_inline
def _hash_bytes(data: np.ndarray, start: np.uint64, end: np.uint64) -> np.uint64:
    """Return a hash that is never 0, which marks an empty slot of a hash table."""
    value = (end - start) * _MULTIPLIERS[2]
    # At least two words are mixed, so that the loop is predictable for almost all n-grams.
    for word_index in range(max(2, int(np.int64(end - start)) + 7 >> 3)):
        position = min(start + WORD_BYTES * np.uint64(word_index), end)
        half_bits = np.uint64(4) * min(end - position, WORD_BYTES)  # a shift by 64 is undefined
        value ^= load_word(data, position) & ~(~ZERO << half_bits << half_bits)
        value = (value ^ value >> np.uint64(32)) * _MULTIPLIERS[0]
        value = (value ^ value >> np.uint64(29)) * _MULTIPLIERS[1]
    return max(value ^ value >> np.uint64(32), ONE)


@jit_kernel
def _hash_ngrams(
    data: np.ndarray,
    token_starts: np.ndarray,
    token_ends: np.ndarray,
    token_counts: np.ndarray,
    max_length: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the fields of `Ngrams` from `starts` to `document_indices`."""
    capacity = max_length * token_counts[-1] if len(token_counts) else 0
    starts, ends, hashes = np.empty((3, capacity), np.uint64)
    documents, size, first_token = np.empty(capacity, np.int32), 0, 0
    for document_index, end_token in enumerate(token_counts):
        for extra_count in range(max_length):
            for token in range(first_token, end_token - extra_count):
                start, end = token_starts[token], token_ends[token + extra_count]
                starts[size], ends[size], hashes[size] = start, end, _hash_bytes(data, start, end)
                documents[size], size = document_index, size + 1
        first_token = end_token
    return starts[:size], ends[:size], hashes[:size], documents[:size]


@jit_kernel
def _hash_strings(offsets: np.ndarray, data: np.ndarray, hashes: np.ndarray) -> None:
    for index in range(len(hashes)):
        hashes[index] = _hash_bytes(data, np.uint64(offsets[index]), np.uint64(offsets[index + 1]))
