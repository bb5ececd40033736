"""In-place BLAS and LAPACK calls that release the GIL, which SciPy's own wrappers hold.

Matrices are C-ordered, and a symmetric one is stored in its lower triangle. Fortran reads each as
its transpose, so the routines are called with `uplo='U'`.
"""

import ctypes
from functools import cache, lru_cache
from typing import Any

import numba
import numpy as np
from numba.extending import get_cython_function_address
from scipy.linalg.blas import dtrsv
from scipy.linalg.lapack import dpotrf

# Up to this many rows SciPy's wrappers are used, because ctypes would cost more than the routine.
_MAX_WRAPPED_SIZE = 64
_SYRK_FLAGS = [np.frombuffer(flag, np.uint8) for flag in (b"U", b"N")]


@cache
def _load_routine(library: str, name: str, argument_count: int) -> Any:
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * argument_count)(address)


def _call_routine(library: str, name: str, *arguments: bytes | int | np.ndarray) -> None:
    _load_routine(library, name, len(arguments))(*map(_as_pointer, arguments))


def _as_pointer(argument: bytes | int | np.ndarray) -> Any:
    if isinstance(argument, np.ndarray):
        assert argument.flags.c_contiguous
        return argument.ctypes.data
    return _get_integer_pointer(argument) if isinstance(argument, int) else argument


@lru_cache
def _get_integer_pointer(value: int) -> Any:
    """Return a pointer for an input argument. It is shared, so no routine may write to it."""
    return ctypes.byref(ctypes.c_int(value))


def prepare_syrk(gram: np.ndarray) -> tuple[Any, tuple[np.ndarray, ...]]:
    """Return `syrk` as an argument for a kernel, and the scalars that it takes by reference.

    They are `uplo`, `trans`, `n`, `k` and 1, as in `add_gram`. The kernel sets `k` for each call.
    """
    assert gram.flags.c_contiguous
    sizes = np.array([len(gram)], np.intc), np.zeros(1, np.intc)
    return _load_syrk(gram.dtype), (*_SYRK_FLAGS, *sizes, np.array([1], gram.dtype))


@cache
def _load_syrk(dtype: np.dtype) -> Any:
    routine = _load_routine("blas", _get_syrk_name(dtype), 10)
    routine._numba_type_ = numba.typeof(routine)  # or numba would infer it in every call
    return routine


def _get_syrk_name(dtype: np.dtype) -> str:
    return "ssyrk" if dtype == np.float32 else "dsyrk"


def add_gram(gram: np.ndarray, matrix: np.ndarray, of_rows: bool = False) -> None:
    """Add AᵀA, or with `of_rows` AAᵀ, to the lower triangle of `gram`, for A = `matrix`."""
    assert gram.dtype == matrix.dtype
    size, stride = len(gram), matrix.shape[1]
    one = np.ones(1, gram.dtype)
    transpose, depth = (b"T", matrix.shape[1]) if of_rows else (b"N", len(matrix))
    name = _get_syrk_name(gram.dtype)
    _call_routine("blas", name, b"U", transpose, size, depth, one, matrix, stride, one, gram, size)


def factor_cholesky(matrix: np.ndarray) -> bool:
    """Overwrite the lower triangle with L, where LLᵀ = `matrix`. Return whether that succeeded."""
    if len(matrix) <= _MAX_WRAPPED_SIZE and matrix.dtype == np.float64:
        assert matrix.flags.c_contiguous
        return not dpotrf(matrix.T, clean=False, overwrite_a=True)[1]
    name = "spotrf" if matrix.dtype == np.float32 else "dpotrf"
    info = np.zeros(1, np.intc)
    _call_routine("lapack", name, b"U", len(matrix), matrix, len(matrix), info)
    return not info[0]


def solve_lower(lower: np.ndarray, vector: np.ndarray, transposed: bool = False) -> None:
    """Overwrite `vector` with L⁻¹ · vector, or if `transposed` with L⁻ᵀ · vector."""
    if len(lower) <= _MAX_WRAPPED_SIZE:
        vector[:] = dtrsv(lower.T, vector, trans=not transposed)
        return
    transpose = b"N" if transposed else b"T"
    _call_routine("blas", "dtrsv", b"U", transpose, b"N", len(lower), lower, len(lower), vector, 1)


def solve_lower_rows(lower: np.ndarray, vectors: np.ndarray) -> None:
    """Overwrite each row of `vectors` with L⁻¹ · row."""
    size, flags = len(lower), (b"L", b"U", b"T", b"N")
    _call_routine(
        "blas", "dtrsm", *flags, size, len(vectors), np.ones(1), lower, size, vectors, size
    )


def invert_lower(lower: np.ndarray) -> None:
    """Overwrite the lower triangle L, whose diagonal must be nonzero, with L⁻¹."""
    _call_routine(
        "lapack", "dtrtri", b"U", b"N", len(lower), lower, len(lower), np.zeros(1, np.intc)
    )
