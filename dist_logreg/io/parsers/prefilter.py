"""Exclude, in one pass over the bytes, the strings that no parser can accept.

A regular expression costs about 100 ns for each string, and most strings of a categorical column
fail this test within their first few bytes.
"""

import re
from string import ascii_letters

import numpy as np
import pyarrow as pa

from dist_logreg._utils.jit import as_read_only, jit_kernel
from dist_logreg.io.parsers.common import MISSING_MARKERS
from dist_logreg.io.parsers.date_formats import MONTH_NUMBERS
from dist_logreg.io.string_index import get_string_buffers

# The non-ASCII characters of numbers and dates, with the fullwidth digits and punctuation.
_SYMBOLS = "−€£¥’\xa0\u202f\u3000年月日년월￥￡０１２３４５６７８９＄％（）＋，－．／："
# The values that contain letters, and the runs of letters that can only follow a digit.
_WORDS = *MISSING_MARKERS, *MONTH_NUMBERS, "true", "false", "inf", "infinity"
_SUFFIXES = "e", "t", "m", "z", "utc", "am", "amz", "amutc", "pm", "pmz", "pmutc", "inf", "infinity"
_INVALID, _LETTER, _OTHER = range(3)
_LOWERCASE_BIT, _HASH_FACTOR, _HASH_COUNT = 0x20, 37, 1 << 16


def find_parsable_strings(text: pa.Array) -> np.ndarray:
    """Return the indices of a superset of the numbers, dates, booleans and missing values."""
    offsets, data = get_string_buffers(text.cast(pa.large_string()))
    matches = np.empty(len(text), bool)
    _match_words(as_read_only(offsets), as_read_only(data), *_TABLES, matches)
    return np.flatnonzero(matches)


def _build_tables() -> tuple[np.ndarray, np.ndarray]:
    """Return the class of each byte, and whether each hash is that of a valid run of letters."""
    byte_classes = np.full(256, _INVALID, np.uint8)
    byte_classes[[*range(128), *"".join([_SYMBOLS, *_WORDS]).encode()]] = _OTHER
    byte_classes[list(ascii_letters.encode())] = _LETTER
    is_word = np.zeros(_HASH_COUNT, bool)
    for word in *_WORDS, *(f"0{suffix}" for suffix in (*_SUFFIXES, *MONTH_NUMBERS)):
        for match in re.finditer("[a-z]+", word):
            value = int(match.start() == 0)
            for byte in match[0].encode():
                value = (value * _HASH_FACTOR + byte) % _HASH_COUNT
            is_word[value] = True
    return byte_classes, is_word


_TABLES = _build_tables()


@jit_kernel
def _match_words(
    offsets: np.ndarray,
    data: np.ndarray,
    byte_classes: np.ndarray,
    is_word: np.ndarray,
    matches: np.ndarray,
) -> None:
    """Mark in `matches` the strings with only valid bytes and valid runs of ASCII letters.

    The hash of a run starts at 1 if the run starts the string, and otherwise at 0.
    """
    for row in range(len(matches)):
        value, is_in_word, is_valid = 1, False, True
        for index in range(offsets[row], offsets[row + 1]):
            byte = data[np.uint64(index)]
            if byte_classes[byte] == _LETTER:
                value = (value * _HASH_FACTOR + (byte | _LOWERCASE_BIT)) & (_HASH_COUNT - 1)
                is_in_word = True
            elif byte_classes[byte] == _INVALID or (is_in_word and not is_word[value]):
                is_valid = False
                break
            else:
                value, is_in_word = 0, False
        matches[row] = is_valid and (not is_in_word or is_word[value])
