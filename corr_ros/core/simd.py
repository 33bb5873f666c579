"""Vectors of 64 bytes for Numba kernels.

Numba widens byte arithmetic to 64 bits, which defeats its vectoriser. These functions emit
portable LLVM vector operations instead, which become NEON, SSE, AVX2 or AVX-512 as the machine
allows. They can be called only from kernels, and check no bounds.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from corr_ros.core.jit import compile_kernel
from corr_ros.geometry.arrays import Bytes

LANE_COUNT = 64
TRANSPOSE_BLOCK_SIZE = 16
_BYTE, _WORD = ir.IntType(8), ir.IntType(64)
_VECTOR = ir.VectorType(_BYTE, LANE_COUNT)


class _ByteVectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"uint8x{LANE_COUNT}")


_byte_vector_type = _ByteVectorType()
register_model(_ByteVectorType)(
    lambda manager, value_type: models.PrimitiveModel(manager, value_type, _VECTOR)  # type: ignore[no-untyped-call]
)


def emit_intrinsic_call(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    value_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(builder.module.declare_intrinsic(name, fnty=value_type), arguments)


def define_unary_intrinsic(
    result_type: Any, operand_type: Any, emit_code: Callable[[Any, Any], Any]
) -> Any:
    def resolve_signature(_: Any, a: Any) -> Any:
        return result_type(operand_type), lambda _context, builder, _types, values: emit_code(
            builder, *values
        )

    return intrinsic(resolve_signature)


def define_binary_intrinsic(
    result_type: Any, operand_type: Any, emit_code: Callable[[Any, Any, Any], Any]
) -> Any:
    def resolve_signature(_: Any, a: Any, b: Any) -> Any:
        signature = result_type(operand_type, operand_type)
        return signature, lambda _context, builder, _types, values: emit_code(builder, *values)

    return intrinsic(resolve_signature)


def _define_lanewise_intrinsic(name: str) -> Any:
    return define_binary_intrinsic(
        _byte_vector_type,
        _byte_vector_type,
        lambda ll, a, b: emit_intrinsic_call(ll, f"llvm.{name}.v{LANE_COUNT}i8", _VECTOR, a, b),
    )


def emit_shuffle(builder: Any, a: Any, b: Any, order: Sequence[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), len(order))(list(order)))


def emit_broadcast(builder: Any, value: Any, count: int = LANE_COUNT) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, count)(None), value, _WORD(0))
    return emit_shuffle(builder, first, first, [0] * count)


def emit_element_pointer(
    context: Any, builder: Any, signature: Any, values: Any, value_type: Any = _VECTOR
) -> Any:
    """Return a `value_type` pointer to element `values[1]` of the array `values[0]`."""
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), value_type.as_pointer())


def _define_load(_: Any, array: Any, offset: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(emit_element_pointer(context, builder, signature, values), align=1)

    return _byte_vector_type(array, types.intp), emit_code


def _define_store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], emit_element_pointer(context, builder, signature, values), align=1)
        return context.get_dummy_value()

    return types.void(array, types.intp, _byte_vector_type), emit_code


def _define_prefetch(_: Any, array: Any, offset: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = emit_element_pointer(context, builder, signature, values, _BYTE)
        read_data_into_all_levels = map(ir.IntType(32), (0, 3, 1))
        emit_intrinsic_call(
            builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *read_data_into_all_levels
        )
        return context.get_dummy_value()

    return types.void(array, types.intp), emit_code


def _define_gather(_: Any, array: Any, offsets: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value_type = ir.VectorType(_BYTE, LANE_COUNT // len(offsets))
        parts = [
            builder.load(
                emit_element_pointer(
                    context, builder, signature, (values[0], element_offset), value_type
                ),
                align=1,
            )
            for element_offset in cgutils.unpack_tuple(builder, values[1])  # type: ignore[no-untyped-call]
        ]
        while len(parts) > 1:
            order = range(2 * parts[0].type.count)
            parts = [
                emit_shuffle(builder, parts[i], parts[i + 1], order)
                for i in range(0, len(parts), 2)
            ]
        return parts[0]

    return _byte_vector_type(array, types.UniTuple(types.intp, len(offsets))), emit_code  # type: ignore[no-untyped-call]


def _define_transpose(_: Any, array: Any, offset: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = emit_element_pointer(context, builder, signature, values)
        row_pointers = [builder.gep(first, [_WORD(i)]) for i in range(TRANSPOSE_BLOCK_SIZE)]
        rows = [builder.load(row_pointer, align=1) for row_pointer in row_pointers]
        interleaved_lanes = [
            i // TRANSPOSE_BLOCK_SIZE * TRANSPOSE_BLOCK_SIZE
            + i % TRANSPOSE_BLOCK_SIZE // 2
            + i % 2 * LANE_COUNT
            for i in range(LANE_COUNT)
        ]
        for _ in range(4):
            rows = [
                emit_shuffle(
                    builder, rows[i], rows[i + 8], [lane + half for lane in interleaved_lanes]
                )
                for i in range(8)
                for half in (0, 8)
            ]
        for row, row_pointer in zip(rows, row_pointers, strict=True):
            builder.store(row, row_pointer, align=1)
        return context.get_dummy_value()

    return types.void(array, types.intp), emit_code


# load(array, offset) and store(array, offset, vector) treat a contiguous uint8 array as flat.
load: Any = intrinsic(_define_load)
store: Any = intrinsic(_define_store)
# prefetch(array, offset) starts loading a cache line; any offset is safe.
prefetch: Any = intrinsic(_define_prefetch)
# gather(array, offsets) loads its two halves or four quarters from a tuple of offsets.
gather: Any = intrinsic(_define_gather)
# transpose(array, offset) treats 16 vectors as four adjacent 16x16 blocks, and transposes each.
transpose: Any = intrinsic(_define_transpose)
splat = define_unary_intrinsic(_byte_vector_type, types.uint8, emit_broadcast)

add = define_binary_intrinsic(_byte_vector_type, _byte_vector_type, lambda ll, a, b: ll.add(a, b))
subtract = define_binary_intrinsic(
    _byte_vector_type, _byte_vector_type, lambda ll, a, b: ll.sub(a, b)
)
xor = define_binary_intrinsic(_byte_vector_type, _byte_vector_type, lambda ll, a, b: ll.xor(a, b))
shift_left = define_binary_intrinsic(
    _byte_vector_type, _byte_vector_type, lambda ll, a, b: ll.shl(a, b)
)
shift_right = define_binary_intrinsic(
    _byte_vector_type, _byte_vector_type, lambda ll, a, b: ll.lshr(a, b)
)
add_saturating = _define_lanewise_intrinsic("uadd.sat")
subtract_saturating = _define_lanewise_intrinsic("usub.sat")
minimum = _define_lanewise_intrinsic("umin")
maximum = _define_lanewise_intrinsic("umax")
reduce_minimum = define_unary_intrinsic(
    types.uint8,
    _byte_vector_type,
    lambda ll, a: emit_intrinsic_call(ll, f"llvm.vector.reduce.umin.v{LANE_COUNT}i8", _BYTE, a),
)
# Bit i of the result is set if a[i] < b[i].
compare_less = define_binary_intrinsic(
    types.int64, _byte_vector_type, lambda ll, a, b: ll.bitcast(ll.icmp_unsigned("<", a, b), _WORD)
)

count_bits = define_unary_intrinsic(types.int64, types.int64, lambda ll, a: ll.ctpop(a))
count_trailing_zeros = define_unary_intrinsic(
    types.int64, types.int64, lambda ll, a: ll.cttz(a, cgutils.true_bit)
)


@compile_kernel
def allocate_aligned_bytes(count: int) -> Bytes:
    """Return `count` uninitialised bytes aligned to a cache line, so that no vector spans two."""
    memory = np.empty(count + LANE_COUNT, np.uint8)
    start = -np.int64(memory.ctypes.data) % LANE_COUNT
    return memory[start : start + count]
