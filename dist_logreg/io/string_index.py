"""A hash table of Arrow strings, which assigns codes to them and looks them up.

Arrow's `dictionary_encode` is several times slower on short strings, and its `index_in` rebuilds
the table in every call. A null must be replaced before it is passed to this module.
"""

import secrets

import numpy as np
import pyarrow as pa

from dist_logreg._utils.byte_intrinsics import ONE, WORD_BYTES, ZERO, load_word, store_word
from dist_logreg._utils.jit import as_read_only, jit_inline, jit_kernel

# No result depends on the hashes. The seed prevents input that makes all of them collide.
_SEED = np.uint64(secrets.randbits(64))
_MULTIPLIER, _HALF_WORD_BITS = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)
_LOW_HALF = np.uint64(0xFFFFFFFF)
_INITIAL_SLOT_COUNT = 1 << 10
_SLOTS_PER_STRING = 3  # at least, so that a probe rarely needs a second slot


class StringIndex:
    """The distinct values of an array, in order of first occurrence.

    Attributes
    ----------
    codes : ndarray of int32
        For each string of the array, the index of its value.
    first_indices : ndarray of int32
        For each value, the index in the array of its first occurrence.
    """

    def __init__(self, strings: pa.Array) -> None:
        self._seed, self._buffers = _SEED, _get_kernel_arrays(strings)
        self.codes = np.empty(len(strings), np.int32)
        first_indices = np.empty(len(strings), np.int32)
        self._slots, row, count = np.zeros((_INITIAL_SLOT_COUNT, 2), np.uint64), 0, 0
        while True:
            row, count = self._probe_table(
                self._buffers, self.codes, first_indices, row, count, True
            )
            if row == len(strings):
                break
            self._slots = _grow_table(self._slots, self._seed)
        self.first_indices = first_indices[:count]

    def find_codes(self, strings: pa.Array) -> np.ndarray:
        """Return the index of each of `strings` among the distinct values, or −1."""
        codes = np.empty(len(strings), np.int32)
        self._probe_table(_get_kernel_arrays(strings), codes, self.first_indices, 0, 0, False)
        return codes

    def copy_values(self) -> pa.Array:
        """Return the distinct values. Arrow's `take` would be several times slower."""
        buffers = map(pa.py_buffer, _gather_strings(*self._buffers, self.first_indices))
        return pa.LargeStringArray.from_buffers(len(self.first_indices), *buffers)

    def _probe_table(self, buffers: tuple[np.ndarray, ...], *arguments: object) -> tuple[int, int]:
        return _probe_table(self._slots, self._seed, *self._buffers, *buffers, *arguments)


def encode_strings(strings: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Return int32 codes, and the distinct values to which they refer, as large strings."""
    index = StringIndex(strings)
    return index.codes, index.copy_values()


def gather_slices(data: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> pa.Array:
    """Return data[starts[k] : ends[k]] for each k, as large strings. The bounds are uint64."""
    offsets = as_read_only(np.column_stack([starts, ends]).ravel())
    indices = np.arange(0, len(offsets), 2, dtype=np.int32)
    buffers = map(pa.py_buffer, _gather_strings(offsets, as_read_only(data), indices))
    return pa.LargeStringArray.from_buffers(len(starts), *buffers)


def get_string_buffers(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return `offsets` and UTF-8 `data`, where string k is data[offsets[k] : offsets[k + 1]]."""
    _, offset_buffer, data_buffer = strings.buffers()
    offset_type = np.int64 if strings.type == pa.large_string() else np.int32
    offsets = np.frombuffer(offset_buffer, offset_type, len(strings) + strings.offset + 1)
    return offsets[strings.offset :], np.frombuffer(data_buffer or b"", np.uint8)[: offsets[-1]]


def _get_kernel_arrays(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    offsets, data = get_string_buffers(strings)
    return as_read_only(offsets.astype(np.int64, copy=False).view(np.uint64)), as_read_only(data)


@jit_inline
def _mix_bits(word: np.uint64) -> np.uint64:
    word = (word ^ (word >> _HALF_WORD_BITS)) * _MULTIPLIER
    return (word ^ (word >> _HALF_WORD_BITS)) * _MULTIPLIER


@jit_inline
def _compute_key(
    data: np.ndarray, start: np.uint64, length: np.uint64, seed: np.uint64
) -> np.uint64:
    """Return the bytes of a string that fits in a word, and a hash of a longer one."""
    if length <= WORD_BYTES:
        half_bits = np.uint64(4) * length  # one shift by 64 bits would be undefined
        return load_word(data, start) & ~(~ZERO << half_bits << half_bits)
    key, last = seed, start + length - WORD_BYTES
    while start < last:
        key, start = _mix_bits(key ^ load_word(data, start)), start + WORD_BYTES
    return key ^ load_word(data, last)


@jit_inline
def _are_equal(
    data: np.ndarray, start: np.uint64, other: np.ndarray, other_start: np.uint64, length: np.uint64
) -> bool:
    """Compare two strings of the same `length`, which is at least one word."""
    offset, last = ZERO, length - WORD_BYTES
    difference = load_word(data, start + last) ^ load_word(other, other_start + last)
    while offset < last:
        difference |= load_word(data, start + offset) ^ load_word(other, other_start + offset)
        offset += WORD_BYTES
    return bool(difference == ZERO)


@jit_kernel
def _probe_table(
    slots: np.ndarray,
    seed: np.uint64,
    table_offsets: np.ndarray,
    table_data: np.ndarray,
    offsets: np.ndarray,
    data: np.ndarray,
    codes: np.ndarray,
    first_indices: np.ndarray,
    first_row: int,
    count: int,
    inserts: bool,
) -> tuple[int, int]:
    """Fill `codes` from `first_row` on. Return the next row and the number of distinct values.

    With `inserts`, absent strings are added until the table is full. A slot holds a key, and a word
    with the string's length in its high half and the code plus one in its low half.
    """
    slot_mask = np.uint64(len(slots) - 1)
    for row in range(np.uint64(first_row), np.uint64(len(codes))):
        start, length = offsets[row], offsets[row + ONE] - offsets[row]
        key = _compute_key(data, start, length, seed)
        slot = _mix_bits(key ^ seed) >> _HALF_WORD_BITS & slot_mask
        entry = slots[slot, 1]
        while entry:
            if (slots[slot, 0] == key) & (entry >> _HALF_WORD_BITS == length & _LOW_HALF):
                if length <= WORD_BYTES:
                    break
                other_start = table_offsets[np.uint64(first_indices[(entry & _LOW_HALF) - ONE])]
                if _are_equal(data, start, table_data, other_start, length):
                    break
            slot = (slot + ONE) & slot_mask
            entry = slots[slot, 1]
        if inserts and not entry:
            if _SLOTS_PER_STRING * count >= len(slots):
                return int(np.int64(row)), count
            first_indices[count], count = row, count + 1
            entry = length << _HALF_WORD_BITS | np.uint64(count)
            slots[slot, 0], slots[slot, 1] = key, entry
        codes[row] = np.int64(entry & _LOW_HALF) - 1
    return len(codes), count


@jit_kernel
def _grow_table(slots: np.ndarray, seed: np.uint64) -> np.ndarray:
    # A small table is quadrupled, which saves rehashing and costs little memory.
    grown = np.zeros((len(slots) * (4 if len(slots) < 1 << 18 else 2), 2), np.uint64)
    slot_mask = np.uint64(len(grown) - 1)
    for index in range(len(slots)):
        if slots[index, 1]:
            slot = _mix_bits(slots[index, 0] ^ seed) >> _HALF_WORD_BITS & slot_mask
            while grown[slot, 1]:
                slot = (slot + ONE) & slot_mask
            grown[slot, 0], grown[slot, 1] = slots[index, 0], slots[index, 1]
    return grown


def _gather_strings(
    offsets: np.ndarray, data: np.ndarray, indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    starts, new_offsets = offsets.take(indices), np.zeros(len(indices) + 1, np.uint64)
    np.cumsum(offsets[1:].take(indices) - starts, out=new_offsets[1:])
    new_data = np.empty(new_offsets[-1] + WORD_BYTES, np.uint8)  # whole words are copied
    _copy_strings(data, starts, new_offsets, new_data)
    return new_offsets, new_data[: new_offsets[-1]]


@jit_kernel
def _copy_strings(
    data: np.ndarray, starts: np.ndarray, new_offsets: np.ndarray, new_data: np.ndarray
) -> None:
    for row in range(len(starts)):
        position, start = new_offsets[row], starts[row]
        while position < new_offsets[row + 1]:
            store_word(new_data, position, load_word(data, start))
            position, start = position + WORD_BYTES, start + WORD_BYTES
