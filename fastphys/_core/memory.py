"""Raw memory for compiled code: pointers, scratch on the stack, and vector loads and stores.

``p[i]`` on a pointer has no test for negative indices, which keeps loops vectorisable. Nothing
here checks bounds: the API layer makes sure that no input can lead outside an array.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastphys._core.simd import Vector, call_external

#: A pointer to numbers, in annotations.
Pointer = Any
#: An integer of a chosen width, in annotations.
Index = Any


def _address(context: Any, builder: Any, kind: Any, source: Any, index: Any) -> Any:
    if isinstance(kind, types.Array):
        source = context.make_array(kind)(context, builder, source).data
    return builder.gep(source, [index], inbounds=True)


@intrinsic
def pointer(typing: Any, source: Any, index: Any) -> Any:
    """The address of element `index` of a contiguous array, taken as flat, or of a pointer."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _address(context, builder, source, *values)

    return types.CPointer(source.dtype)(source, types.intp), emit


@intrinsic
def carve(typing: Any, buffer: Any, line: Any, dtype: Any) -> Any:
    """A pointer to `dtype` at the start of a buffer's whole 64-byte cache line number `line`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        intp = values[1].type
        start = _address(context, builder, buffer, values[0], intp(0))
        slack = builder.and_(builder.neg(builder.ptrtoint(start, intp)), intp(63))
        offset = builder.add(slack, builder.mul(values[1], intp(64)))
        address = builder.gep(builder.bitcast(start, cgutils.voidptr_t), [offset])
        return builder.bitcast(address, context.get_value_type(signature.return_type))

    return types.CPointer(dtype.dtype)(buffer, types.intp, dtype), emit


@intrinsic(prefer_literal=True)
def stack(typing: Any, dtype: Any, count: Any) -> Any:
    """A pointer to a constant `count` of uninitialised numbers that last until the return."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        with builder.goto_entry_block():
            room = builder.alloca(context.get_data_type(dtype.dtype), count.literal_value)
        room.align = 64
        return room

    return types.CPointer(dtype.dtype)(dtype, count), emit


@intrinsic(prefer_literal=True)
def load(typing: Any, source: Any, index: Any, count: Any) -> Any:
    """The vector of a constant `count` of lanes at flat `index` of an array or a pointer."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    vector = Vector(source.dtype, count.literal_value)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        address = _address(context, builder, source, *values[:2])
        address = builder.bitcast(address, context.get_value_type(vector).as_pointer())
        return builder.load(address, align=source.dtype.bitwidth // 8)

    return vector(source, types.intp, count), emit


@intrinsic
def store(typing: Any, target: Any, index: Any, vector: Any) -> Any:
    """Write `vector` at flat `index` of an array or a pointer."""
    if vector.dtype != target.dtype:
        return None

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        address = _address(context, builder, target, *values[:2])
        address = builder.bitcast(address, values[2].type.as_pointer())
        builder.store(values[2], address, align=target.dtype.bitwidth // 8)

    return types.none(target, types.intp, vector), emit


@intrinsic
def prefetch(typing: Any, source: Any, index: Any) -> Any:
    """Start bringing an element into the cache. Any address is safe."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        address = builder.bitcast(builder.gep(values[0], [values[1]]), cgutils.voidptr_t)
        read, keep, data = (ir.IntType(32)(flag) for flag in (0, 3, 1))
        call_external(builder, "llvm.prefetch.p0", ir.VoidType(), [address, read, keep, data])

    return types.none(source, types.intp), emit


def _transposed(builder: Any, rows: list[Any], within: int) -> list[Any]:
    """By shuffles that x86 and Arm have: whole 128-bit parts of `within` lanes change places, and
    then the parts' insides are interleaved.
    """
    count, gap = len(rows), len(rows) // 2
    lanes = range(count)

    def mix(first: Any, second: Any, order: list[int]) -> Any:
        return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), count)(order))

    while gap >= within:
        orders = [[(i & ~gap | up) + count * bool(i & gap) for i in lanes] for up in (0, gap)]
        rows = [mix(rows[i & ~gap], rows[i | gap], orders[bool(i & gap)]) for i in lanes]
        gap //= 2
    zips = [
        [i - i % within + (i % within + up) // 2 + count * (i % 2) for i in lanes]
        for up in (0, within)
    ]
    for _ in range(within.bit_length() - 1):
        rows = [mix(rows[i], rows[i + gap], order) for i in lanes if not i & gap for order in zips]
    return rows


@intrinsic(prefer_literal=True)
def transpose(typing: Any, source: Any, step: Any, target: Any, pitch: Any, count: Any) -> Any:
    """Copy a square of `count` vectors, `step` apart, to vectors `pitch` apart, transposed."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    size, bits = count.literal_value, source.dtype.bitwidth

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        kind = context.get_value_type(Vector(source.dtype, size)).as_pointer()

        def address(start: Any, stride: Any, row: int) -> Any:
            offset = builder.mul(stride, stride.type(row))
            return builder.bitcast(builder.gep(start, [offset], inbounds=True), kind)

        rows = [
            builder.load(address(values[0], values[1], i), align=bits // 8) for i in range(size)
        ]
        for i, row in enumerate(_transposed(builder, rows, 128 // bits)):
            builder.store(row, address(values[2], values[3], i), align=bits // 8)

    return types.none(source, types.intp, target, types.intp, count), emit
