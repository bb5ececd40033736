"""numba settings for all kernels, and elementary functions that vectorize inside them."""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.types import CompileResultWAP
from numba.extending import intrinsic, register_jitable

# Sums may be reassociated, but NaN and infinity must propagate: they reveal invalid input.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "fastmath": {"reassoc", "contract", "nsz"},
    "error_model": "numpy",
}
# Only kernels call an inlined function, so it needs no entry point for Python or C.
_INLINE_OPTIONS: dict[str, Any] = {
    "forceinline": True,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
}


def jit_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` on first use, and cache it on disk.

    A kernel that a first fit needs takes its outputs as arguments. Each kind of allocation in a
    kernel makes numba compile NumPy's constructors too.
    """
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # no writable cache directory
        return numba.njit(**_OPTIONS)(function)


def jit_inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that is inlined into kernels, so that the calling loop vectorizes.

    It cannot allocate. It would otherwise update each array's reference count in every call.
    """
    return register_jitable(**_OPTIONS | _INLINE_OPTIONS)(function)


_kernel_pointers: dict[tuple[Any, ...], CompileResultWAP] = {}


def get_kernel_pointer(kernel: Any, *arguments: np.ndarray | int) -> CompileResultWAP:
    """Return `kernel`, compiled for the types of `arguments`, as an argument for another kernel.

    The caller is compiled and cached once for each signature, whichever kernel it is given.
    numba discards exceptions in such a call, so `kernel` must neither raise nor allocate.
    """
    # This key is much cheaper than `numba.typeof`.
    key = kernel, *map(_describe_argument, arguments)
    if key not in _kernel_pointers:
        signature = tuple(map(numba.typeof, arguments))
        kernel.compile(signature)
        pointer = CompileResultWAP(kernel.overloads[signature])
        pointer._numba_type_ = numba.typeof(pointer)  # type: ignore[attr-defined]
        _kernel_pointers[key] = pointer
    return _kernel_pointers[key]


def _describe_argument(argument: np.ndarray | int) -> tuple[Any, ...]:
    if not isinstance(argument, np.ndarray):
        return (type(argument),)
    flags = argument.flags
    return argument.dtype, argument.ndim, flags.writeable, flags.c_contiguous, flags.f_contiguous


def as_read_only(array: np.ndarray) -> np.ndarray:
    """Return a read-only view. numba specializes on writability, so this saves a compilation."""
    view = array.view()
    view.flags.writeable = False
    return view


def _define_prefetch_row(typing_context: Any, array: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        struct = context.make_array(array)(context, builder, arguments[0])
        row = context.cast(builder, arguments[1], index, numba.intp)
        offset = builder.mul(row, builder.extract_value(struct.strides, 0))
        address = builder.gep(builder.bitcast(struct.data, cgutils.voidptr_t), [offset])
        # The flags mean: for reading, into every cache level, as data.
        flags = [cgutils.int32_t(flag) for flag in (0, 3, 1)]
        function_type = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, *flags])

    return numba.void(array, index), generate_code


# In a kernel, `prefetch_row(array, index)` starts to load `array[index]` into the cache.
prefetch_row: Any = intrinsic(_define_prefetch_row)


# Keeps every row's curvature positive, yet negligible even times the largest float32 squared.
_LOWEST_EXPONENT = -190.0
_LN2 = math.log(2)
# Adding this to a whole number leaves it, with the exponent's bias, in the lowest bits. AVX2 has no
# vector conversion to int64.
_EXPONENT_OFFSET = 2.0**52 + 1023
_EXP_SERIES = np.array([1 / math.factorial(power) for power in reversed(range(14))])
_ATANH_SERIES = np.array([2 / (2 * power + 1) for power in reversed(range(17))])


@jit_inline
def exp_of_negative(x: float) -> float:
    """exp(x) for x ≤ 0. A call to the C library would stop the loop from vectorizing."""
    x = x if x > _LOWEST_EXPONENT else _LOWEST_EXPONENT
    power_of_two = np.rint(x * (1 / _LN2))
    remainder = x - power_of_two * _LN2
    series = 0.0
    for term in range(len(_EXP_SERIES)):
        series = series * remainder + _EXP_SERIES[term]
    exponent = np.float64(power_of_two + _EXPONENT_OFFSET).view(np.int64)
    return series * np.int64(exponent << 52).view(np.float64)


@jit_inline
def rough_log2(x: float) -> float:
    """Approximate log₂ x to within 0.09, for x > 0, by reading its bits as an integer."""
    # The bits become the fraction of a number above 2¹², since AVX2 cannot convert int64.
    bits = np.int64(np.float64(x).view(np.int64) >> 12 | (1023 + 12) << 52)
    return float(bits.view(np.float64)) - (2.0**12 + 1023)


@jit_inline
def log1p_of_fraction(x: float) -> float:
    """log(1 + x) for 0 ≤ x ≤ 1, as 2·atanh(x / (2 + x))."""
    ratio = x / (2 + x)
    series = 0.0
    for term in range(len(_ATANH_SERIES)):
        series = series * (ratio * ratio) + _ATANH_SERIES[term]
    return series * ratio
