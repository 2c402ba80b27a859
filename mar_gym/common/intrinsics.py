"""Operations for kernels that numba does not offer."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, overload

from mar_gym.common.arrays import Array, Index

_CACHE_LINE_BYTES = 64


def prefetch_rows(array: Array, row: Index, count: Index) -> None:
    """Prefetch `count` rows of `array` from `row` into the CPU cache. Outside a kernel, it is a no-op."""


def select_minimum(first: float, second: float) -> float:
    """Return the minimum of `first` and `second`, which are not NaN. Unlike `min`, it vectorizes in a reduction."""
    return min(first, second)


def move_elements(array: Array, source: Index, target: Index, count: Index) -> None:
    """Copy `count` elements of the contiguous vector `array` from the index `source` to `target`. They may overlap."""
    array[target : target + count] = array[source : source + count]


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _emit_prefetch(typing_context: Any, array: Any, row: Any, count: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        view = context.make_array(array)(context, builder, arguments[0])
        byte_pointer, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        row_bytes = builder.extract_value(view.strides, 0)
        start = builder.gep(builder.bitcast(view.data, byte_pointer), [builder.mul(arguments[1], row_bytes)])
        function_type = ir.FunctionType(ir.VoidType(), [byte_pointer, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [byte_pointer], function_type)
        options = int32(0), int32(3), int32(1)  # for reading, with maximum locality, into the data cache
        builder.call(function, [start, *options])
        if array.ndim > 1 or getattr(count, "literal_value", None) != 1:
            byte_count, line_bytes = builder.mul(arguments[2], row_bytes), row_bytes.type(_CACHE_LINE_BYTES)
            with cgutils.for_range_slice(builder, line_bytes, byte_count, line_bytes) as (offset, _):
                builder.call(function, [builder.gep(start, [offset]), *options])
            builder.call(function, [builder.gep(start, [builder.sub(byte_count, byte_count.type(1))]), *options])

    return numba.void(array, numba.int64, numba.int64), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def _emit_move(typing_context: Any, array: Any, source: Any, target: Any, count: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        source, target = (builder.gep(data, [index]) for index in arguments[1:3])
        item_size = context.get_abi_sizeof(context.get_data_type(array.dtype))
        cgutils.raw_memmove(builder, target, source, arguments[3], item_size)

    return numba.void(array, numba.uint64, numba.uint64, numba.uint64), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def _emit_minimum(typing_context: Any, first: Any, second: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        double = ir.DoubleType()
        function = builder.module.declare_intrinsic("llvm.minnum", [double], ir.FunctionType(double, [double] * 2))
        return builder.call(function, arguments, fastmath=("nnan", "nsz"))

    return numba.float64(numba.float64, numba.float64), generate_code


overload(select_minimum, inline="always")(lambda first, second: lambda first, second: _emit_minimum(first, second))
overload(prefetch_rows, inline="always")(
    lambda array, row, count: lambda array, row, count: _emit_prefetch(array, row, count)
)
overload(move_elements, inline="always")(
    lambda array, source, target, count: lambda array, source, target, count: _emit_move(array, source, target, count)
)
