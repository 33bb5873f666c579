"""Vectors of 16 floats for Numba kernels, with +, -, * and /, also against scalars.

Numba's vectoriser spends most of a loop over a small patch on checks and remainders. These
operations are as portable as `simd`'s byte vectors, can be called only from kernels, and check no
bounds.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from corr_ros.core.simd import (
    define_binary_intrinsic,
    define_unary_intrinsic,
    emit_broadcast,
    emit_element_pointer,
    emit_intrinsic_call,
    emit_shuffle,
)

FLOAT_LANE_COUNT = 16
_VECTOR = ir.VectorType(ir.FloatType(), FLOAT_LANE_COUNT)
_INTEGERS = ir.VectorType(ir.IntType(32), FLOAT_LANE_COUNT)
_FASTMATH_FLAGS = ("reassoc", "contract", "nsz")


class _FloatVectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{FLOAT_LANE_COUNT}")


_float_vector_type = _FloatVectorType()
register_model(_FloatVectorType)(
    lambda manager, value_type: models.PrimitiveModel(manager, value_type, _VECTOR)  # type: ignore[no-untyped-call]
)


def _emit_integer_to_float(builder: Any, integers: Any) -> Any:
    return builder.sitofp(builder.zext(integers, _INTEGERS), _VECTOR)


def _define_load(_: Any, array: Any, offset: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value_type = ir.VectorType(context.get_value_type(array.dtype), FLOAT_LANE_COUNT)
        loaded = builder.load(
            emit_element_pointer(context, builder, signature, values, value_type), align=1
        )
        return loaded if array.dtype == types.float32 else _emit_integer_to_float(builder, loaded)

    return _float_vector_type(array, types.intp), emit_code


def _define_store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(
            values[2], emit_element_pointer(context, builder, signature, values, _VECTOR), align=1
        )
        return context.get_dummy_value()

    return types.void(array, types.intp, _float_vector_type), emit_code


def _define_load_pairs(_: Any, array: Any, origin: Any, offsets: Any, count: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        base_pointer = emit_element_pointer(context, builder, signature, values, ir.IntType(8))
        steps, pair = builder.fptosi(values[2], _INTEGERS), ir.IntType(16)
        pairs = ir.VectorType(pair, FLOAT_LANE_COUNT)(None)
        for lane in map(ir.IntType(32), range(count.literal_value)):
            step = builder.zext(builder.extract_element(steps, lane), ir.IntType(64))
            pointer = builder.bitcast(builder.gep(base_pointer, [step]), pair.as_pointer())
            pairs = builder.insert_element(pairs, builder.load(pointer, align=1), lane)
        widened_pairs = builder.zext(pairs, _INTEGERS)
        low, high = (
            builder.and_(widened_pairs, _INTEGERS(255)),
            builder.lshr(widened_pairs, _INTEGERS(8)),
        )
        halves = [builder.sitofp(half, _VECTOR) for half in (low, high)]
        return context.make_tuple(builder, signature.return_type, halves)

    result_type = types.UniTuple(_float_vector_type, 2)  # type: ignore[no-untyped-call]
    return result_type(array, types.intp, _float_vector_type, count), emit_code


def _emit_sum(builder: Any, vector: Any) -> Any:
    name, zero = f"llvm.vector.reduce.fadd.v{FLOAT_LANE_COUNT}f32", ir.FloatType()(0)
    total = emit_intrinsic_call(builder, name, zero.type, zero, vector)
    total.fastmath.update(_FASTMATH_FLAGS)
    return total


def _define_lanewise_intrinsic(name: str, define_intrinsic: Any = define_unary_intrinsic) -> Any:
    full_name = f"llvm.{name}.v{FLOAT_LANE_COUNT}f32"
    return define_intrinsic(
        _float_vector_type,
        _float_vector_type,
        lambda ll, *vectors: emit_intrinsic_call(ll, full_name, _VECTOR, *vectors),
    )


def _define_select_intrinsic(comparison: str) -> Any:
    """Define a maximum or minimum that, unlike LLVM's, has no overhead for NaN handling."""
    return define_binary_intrinsic(
        _float_vector_type,
        _float_vector_type,
        lambda ll, a, b: ll.select(ll.fcmp_ordered(comparison, a, b), a, b),
    )


def _emit_greater_equal_mask(builder: Any, a: Any, b: Any) -> Any:
    bits = builder.bitcast(builder.fcmp_ordered(">=", a, b), ir.IntType(FLOAT_LANE_COUNT))
    return builder.zext(bits, ir.IntType(64))


def _emit_greater_indicator(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), _VECTOR(1.0), _VECTOR(0.0))


def _define_lane_rotation(step: int) -> Any:
    order = [(lane + step) % FLOAT_LANE_COUNT for lane in range(FLOAT_LANE_COUNT)]
    return define_unary_intrinsic(
        _float_vector_type,
        _float_vector_type,
        lambda ll, vector: emit_shuffle(ll, vector, vector, order),
    )


def _define_operator(operation: Any, instruction: str) -> None:
    def emit_code(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        a, b = (
            x if x.type == _VECTOR else emit_broadcast(builder, x, FLOAT_LANE_COUNT) for x in values
        )
        return getattr(builder, instruction)(a, b, flags=_FASTMATH_FLAGS)

    def resolve_signature(_: Any, a: Any, b: Any) -> Any:
        return _float_vector_type(
            *(x if x == _float_vector_type else types.float32 for x in (a, b))
        ), emit_code

    apply_operation: Any = intrinsic(resolve_signature)
    overload(operation)(
        lambda a, b: (lambda a, b: apply_operation(a, b)) if _float_vector_type in (a, b) else None
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")

# load(array, offset) reads a contiguous uint8 or float32 array as flat; store writes the latter.
load: Any = intrinsic(_define_load)
store: Any = intrinsic(_define_store)
# load_pairs(bytes, origin, offsets, count) returns the bytes at the first `count` positive integer
# offsets from `origin`, and the bytes after them. `count` is a constant; other lanes are zero.
load_pairs: Any = intrinsic(prefer_literal=True)(_define_load_pairs)
splat = define_unary_intrinsic(
    _float_vector_type, types.float32, lambda ll, value: emit_broadcast(ll, value, FLOAT_LANE_COUNT)
)
sum_lanes = define_unary_intrinsic(types.float32, _float_vector_type, _emit_sum)
floor = _define_lanewise_intrinsic("floor")
absolute = _define_lanewise_intrinsic("fabs")
sqrt = _define_lanewise_intrinsic("sqrt")
copysign = _define_lanewise_intrinsic("copysign", define_binary_intrinsic)
maximum, minimum = _define_select_intrinsic(">"), _define_select_intrinsic("<")
compare_greater_equal = define_binary_intrinsic(
    types.int64, _float_vector_type, _emit_greater_equal_mask
)  # one bit per lane
# is_greater(a, b) has 1 in the lanes where a > b, and 0 in the others.
is_greater = define_binary_intrinsic(
    _float_vector_type, _float_vector_type, _emit_greater_indicator
)
previous_lanes, next_lanes = _define_lane_rotation(-1), _define_lane_rotation(1)  # cyclic
