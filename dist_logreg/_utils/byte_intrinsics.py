"""Operations on several bytes at a time, for numba kernels that read text.

`data` is a contiguous uint8 array, and every index and result is a uint64. LLVM lowers the vector
operations to whichever SIMD instructions the processor has. Words are little-endian.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

ZERO, ONE, WORD_BYTES, MASK_BYTES = np.array([0, 1, 8, 64], np.uint64)

_WORD, _BYTE = ir.IntType(64), ir.IntType(8)
_BYTE_VECTOR = ir.VectorType(_BYTE, 64)


def _get_address(context: Any, builder: Any, signature: Any, arguments: Any, type_: Any) -> Any:
    """Return a pointer to a `type_` at `data[index]`, which are the first two `arguments`."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), type_.as_pointer())


def _load_padded(
    context: Any, builder: Any, signature: Any, arguments: Any, type_: Any, padding: Any
) -> Any:
    """Load a `type_` from `data[index]`, with the byte `padding` after the end of `data`.

    A loop over the last bytes would be vectorized in each caller, which doubles its compile time.
    """
    data = context.make_array(signature.args[0])(context, builder, arguments[0])
    address = _get_address(context, builder, signature, arguments, type_)
    size, remaining = _WORD(context.get_abi_sizeof(type_)), builder.sub(data.nitems, arguments[1])
    result, buffer = (cgutils.alloca_once(builder, type_) for _ in range(2))
    with builder.if_else(builder.icmp_signed(">=", remaining, size), likely=True) as (whole, tail):
        with whole:
            builder.store(builder.load(address, align=1), result)
        with tail:
            count = builder.select(
                builder.icmp_signed(">", remaining, _WORD(0)), remaining, _WORD(0)
            )
            cgutils.memset(builder, buffer, size, padding)
            cgutils.raw_memcpy(builder, buffer, address, count, 1)
            builder.store(builder.load(buffer), result)
    return builder.load(result)


def _define_load_word(typing_context: Any, data: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _load_padded(context, builder, signature, arguments, _WORD, _BYTE(0))

    return numba.uint64(data, numba.uint64), generate_code


def _define_store_word(typing_context: Any, data: Any, index: Any, word: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _get_address(context, builder, signature, arguments, _WORD)
        builder.store(arguments[2], address, align=1)

    return numba.void(data, numba.uint64, numba.uint64), generate_code


def _define_match_bytes(typing_context: Any, data: Any, index: Any, byte: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        padding = builder.not_(arguments[2])
        vector = _load_padded(context, builder, signature, arguments, _BYTE_VECTOR, padding)
        first_lane = builder.insert_element(_BYTE_VECTOR(None), arguments[2], _WORD(0))
        all_first = ir.VectorType(ir.IntType(32), 64)(None)
        repeated = builder.shuffle_vector(first_lane, first_lane, all_first)
        matches = builder.icmp_unsigned("==", vector, repeated)
        return builder.bitcast(matches, _WORD)

    return numba.uint64(data, numba.uint64, numba.uint8), generate_code


def _define_count_trailing_zeros(typing_context: Any, word: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return numba.uint64(numba.uint64), generate_code


def _define_count_bits(typing_context: Any, word: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return numba.uint64(numba.uint64), generate_code


# `load_word(data, index)` returns the 8 bytes from `index` on, with zeros after the end of `data`.
load_word: Any = intrinsic(_define_load_word)
# Bit k of `match_bytes(data, index, byte)` is set if `data[index + k]` exists and equals `byte`.
match_bytes: Any = intrinsic(_define_match_bytes)
# `store_word(data, index, word)` needs 8 bytes from `index` on.
store_word: Any = intrinsic(_define_store_word)
count_trailing_zeros: Any = intrinsic(_define_count_trailing_zeros)  # 64 for zero
count_bits: Any = intrinsic(_define_count_bits)
