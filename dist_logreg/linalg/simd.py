"""A numba type for four float64 lanes, for kernels whose loops the compiler would not vectorize.

It supports `+`, `+=`, `-` and `*` as LLVM's portable vector instructions. Loads and stores address
a C-ordered array of any shape by the offset of an element from its first, and check no bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from dist_logreg._utils.jit import jit_inline

LANE_COUNT = 4

_VECTOR = ir.VectorType(ir.DoubleType(), LANE_COUNT)
_MASK = ir.VectorType(cgutils.int32_t, LANE_COUNT)


class _VectorType(numba.types.Type):
    def __init__(self) -> None:
        super().__init__("dist_logreg_float64x4")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_vector = _VectorType()


def _define_intrinsic(definition: Callable[..., Any]) -> Any:
    """Hide the signature of `definition`, which has one more parameter than its calls."""
    return intrinsic(definition)


def _get_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Return the address of an element, given an array and an offset as the first `arguments`."""
    assert signature.args[0].layout == "C"
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


@_define_intrinsic
def load_vector(typing_context: Any, array: Any, offset: Any) -> Any:
    """Return four consecutive elements of a float32 or float64 `array`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        stored_type = ir.VectorType(context.get_data_type(array.dtype), LANE_COUNT)
        address = _get_address(context, builder, signature, arguments)
        stored = builder.load(builder.bitcast(address, stored_type.as_pointer()), align=1)
        return stored if stored_type == _VECTOR else builder.fpext(stored, _VECTOR)

    return _vector(array, numba.intp), generate_code


@_define_intrinsic
def gather_vector(typing_context: Any, array: Any, offset: Any, step: Any) -> Any:
    """Return four elements of a float32 or float64 `array` that are `step` apart."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, vector = _get_address(context, builder, signature, arguments), _VECTOR(None)
        for lane in range(LANE_COUNT):
            value = context.cast(
                builder, builder.load(address, align=1), array.dtype, numba.float64
            )
            vector = builder.insert_element(vector, value, cgutils.int32_t(lane))
            address = builder.gep(address, [arguments[2]])
        return vector

    return _vector(array, numba.intp, numba.intp), generate_code


@_define_intrinsic
def store_vector(typing_context: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write `vector` to four consecutive elements of a float64 `array`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _get_address(context, builder, signature, arguments)
        builder.store(arguments[2], builder.bitcast(address, _VECTOR.as_pointer()), align=1)

    if array.dtype != numba.float64 or not array.mutable:
        return None
    return numba.void(array, numba.intp, _vector), generate_code


@_define_intrinsic
def broadcast_scalar(typing_context: Any, value: Any) -> Any:
    """Return the vector that has `value` in every lane."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), arguments[0], cgutils.int32_t(0))
        return builder.shuffle_vector(first, first, _MASK(None))

    return _vector(numba.float64), generate_code


@_define_intrinsic
def get_lane(typing_context: Any, vector: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.extract_element(*arguments)

    return numba.float64(_vector, numba.intp), generate_code


@_define_intrinsic
def sum_lanes(typing_context: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Return the vector of the sums of the lanes of each of four vectors."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def add_shuffles(pair: Any, *masks: list[int]) -> Any:
            return builder.fadd(*(builder.shuffle_vector(*pair, _MASK(mask)) for mask in masks))

        pairs = arguments[:2], arguments[2:]
        halves = [add_shuffles(pair, [0, 4, 2, 6], [1, 5, 3, 7]) for pair in pairs]
        return add_shuffles(halves, [0, 1, 4, 5], [2, 3, 6, 7])

    return _vector(*[_vector] * 4), generate_code


def _register_operator(function: Callable[..., Any], instruction: str) -> None:
    def build_typer(context: Any) -> Callable[..., Any]:
        return lambda left, right: _vector if left == right == _vector else None

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*arguments, flags=["contract"])  # allows an FMA

    type_callable(function)(build_typer)
    lower_builtin(function, _VectorType, _VectorType)(generate_code)


_register_operator(operator.add, "fadd")
_register_operator(operator.iadd, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")


@jit_inline
def add_scaled_row(
    out: np.ndarray, out_row: int, factor: float, source: np.ndarray, source_row: int
) -> None:
    """out[out_row] += factor · source[source_row], for C-ordered arrays with short rows."""
    k, length, factors = 0, out.shape[1], broadcast_scalar(factor)
    while k + 4 <= length:
        term = factors * load_vector(source, source_row * length + k)
        store_vector(out, out_row * length + k, load_vector(out, out_row * length + k) + term)
        k += 4
    for lane in range(3):
        if k + lane < length:
            column = np.uint64(k + lane)
            out[np.uint64(out_row), column] += factor * source[np.uint64(source_row), column]
