import numpy as np
import pytest

from dist_logreg._utils.byte_intrinsics import load_word, match_bytes
from dist_logreg._utils.jit import jit_kernel


@jit_kernel
def read_bytes(data, index, byte):
    return load_word(data, index), match_bytes(data, index, byte)


@pytest.mark.parametrize("byte", [0, 10, 255])
def test_bytes_after_the_end_are_not_read(byte):
    buffer = np.random.default_rng(0).choice(np.array([0, 10, 255], np.uint8), 200)
    data = buffer[:70]
    for index in range(len(data) + 2):
        word, mask = read_bytes(data, np.uint64(index), byte)
        assert word == int.from_bytes(data[index : index + 8].tobytes(), "little")
        assert mask == sum(1 << int(k) for k in np.flatnonzero(data[index : index + 64] == byte))
