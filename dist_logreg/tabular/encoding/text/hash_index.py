"""A hash table that assigns consecutive codes to the 64-bit hashes of n-grams.

Comparing only hashes costs one cache miss for each n-gram, which is prefetched. Among ten million
distinct n-grams, the probability that any two share a hash, and so a term, is 3 in a million.
"""

import secrets

import numpy as np

from dist_logreg._utils.byte_intrinsics import ONE
from dist_logreg._utils.jit import as_read_only, jit_inline, jit_kernel, prefetch_row

_PREFETCH_DISTANCE = 16


class HashIndex:
    """Maps non-zero hashes to codes from 0 to `code_count` − 1, in order of first occurrence."""

    def __init__(self) -> None:
        self.code_count, self._slots = 0, np.zeros((2, 2), np.uint64)  # (hash, code + 1)
        # No result depends on the slots. A random multiplier prevents input that makes all collide.
        self._multiplier = np.uint64(secrets.randbits(64) | 1)

    def add_hashes(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the codes of `hashes`, and the index in `hashes` of each new code's first use."""
        required_count = 3 * (self.code_count + len(hashes)) // 2
        if required_count >= len(self._slots):
            slots = np.zeros((1 << required_count.bit_length(), 2), np.uint64)
            _copy_slots(self._slots, slots, self._multiplier)
            self._slots = slots
        codes, new_indices = _probe_slots(
            self._slots, self._multiplier, as_read_only(hashes), self.code_count, True
        )
        self.code_count += len(new_indices)
        return codes, new_indices

    def find_codes(self, hashes: np.ndarray) -> np.ndarray:
        """Return the code of each of `hashes`, or −1."""
        return _probe_slots(self._slots, self._multiplier, as_read_only(hashes), 0, False)[0]


@jit_inline
def _get_first_slot(slots: np.ndarray, multiplier: np.uint64, value: np.uint64) -> np.uint64:
    # The high bits keep the order of the slots when the table grows, so copying is sequential.
    return (value * multiplier >> np.uint64(32)) * np.uint64(len(slots)) >> np.uint64(32)


@jit_inline
def _find_slot(slots: np.ndarray, multiplier: np.uint64, value: np.uint64) -> np.uint64:
    """Return the slot that holds `value`, or else the empty slot that would."""
    slot = _get_first_slot(slots, multiplier, value)
    while (slots[slot, 0] != value) & (slots[slot, 0] != 0):
        slot = (slot + ONE) & np.uint64(len(slots) - 1)
    return slot


@jit_kernel
def _probe_slots(
    slots: np.ndarray, multiplier: np.uint64, hashes: np.ndarray, code_count: int, inserts: bool
) -> tuple[np.ndarray, np.ndarray]:
    codes = np.empty(len(hashes), np.int32)
    new_indices, new_count = np.empty(len(hashes) * inserts, np.int64), 0
    for index, value in enumerate(hashes):
        later_value = hashes[min(index + _PREFETCH_DISTANCE, len(hashes) - 1)]
        prefetch_row(slots, _get_first_slot(slots, multiplier, later_value))
        slot = _find_slot(slots, multiplier, value)
        if inserts and not slots[slot, 0]:
            new_indices[new_count], new_count = index, new_count + 1
            slots[slot, 0], slots[slot, 1] = value, code_count + new_count
        codes[index] = np.int64(slots[slot, 1]) - 1
    return codes, new_indices[:new_count]


@jit_kernel
def _copy_slots(source: np.ndarray, target: np.ndarray, multiplier: np.uint64) -> None:
    for index in range(len(source)):
        value = source[index, 0]
        if value:
            slot = _find_slot(target, multiplier, value)
            target[slot, 0], target[slot, 1] = value, source[index, 1]
