"""A dense layer for numba kernels. For matrices that fit in the CPU's cache, it is faster than a call of BLAS."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from mar_gym.common.arrays import Array
from mar_gym.common.jit import inline_kernel

TILE_ROWS, TILE_COLUMNS = 6, 16  # The sums of one tile fit in the vector registers.
RELU, LINEAR = 0.0, -np.inf  # the `min_output` of each activation


@inline_kernel
def apply_dense_layer(inputs: Array, weights: Array, bias: Array, min_output: float, outputs: Array) -> None:
    """Write `maximum(inputs @ weights + bias, min_output)` to `outputs`. No row affects another.

    All arrays must be float32, and all but `inputs` must have contiguous rows. N must be a multiple of `TILE_COLUMNS`.

    Args:
        inputs: [R, K], which must not overlap `outputs`.
        weights: [K, N].
        bias: [R, N] or [1, N].
        min_output: `RELU` or `LINEAR`.
        outputs: [R, N].
    """
    for column in range(0, weights.shape[1], TILE_COLUMNS):
        for row in range(0, len(inputs), TILE_ROWS):
            _compute_tile(inputs, weights, bias, outputs, np.float32(min_output), row, column)


def _compute_tile(
    inputs: Array, weights: Array, bias: Array, outputs: Array, min_output: np.float32, row: int, column: int
) -> None:
    """Compute the tile of `outputs` that starts at `row` and `column`. Compiled kernels use `_emit_tile` instead."""
    rows, columns = slice(row, row + TILE_ROWS), slice(column, column + TILE_COLUMNS)
    tile_bias = np.broadcast_to(bias, outputs.shape)[rows, columns]
    outputs[rows, columns] = np.maximum(inputs[rows] @ weights[:, columns] + tile_bias, min_output)


@overload(_compute_tile, jit_options={"_nrt": False, "forceinline": True}, strict=False)  # type: ignore[untyped-decorator]
def _overload_tile(*argument_types: types.Type) -> Callable[..., None]:
    return lambda *arguments: _call_tile(arguments)


@intrinsic  # type: ignore[untyped-decorator]
def _call_tile(typing_context: object, argument_types: types.Type) -> tuple[object, Callable[..., None]]:
    return types.void(argument_types), _emit_tile


def _emit_tile(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> None:
    """Emit `_compute_tile` as LLVM vector instructions, since numba's loops keep no vector of sums in registers."""
    *values, min_output, row, column = cgutils.unpack_tuple(builder, arguments[0])
    vector_type, zero = ir.VectorType(ir.FloatType(), TILE_COLUMNS), cgutils.intp_t(0)
    inputs, weights, bias, outputs = (
        (array_type, context.make_array(array_type)(context, builder, value))
        for array_type, value in zip(signature.args[0], values, strict=False)
    )

    def get_row_count(matrix: Any) -> ir.Value:
        return builder.extract_value(matrix[1].shape, 0)

    def get_pointer(matrix: Any, row: ir.Value, column: ir.Value, item_type: ir.Type = vector_type) -> ir.Value:
        pointer = cgutils.get_item_pointer(context, builder, *matrix, [row, column])
        return builder.bitcast(pointer, item_type.as_pointer())

    def clamp_row(matrix: Any, row: ir.Value) -> ir.Value:
        last_row = builder.sub(get_row_count(matrix), cgutils.intp_t(1))
        return builder.select(builder.icmp_signed("<", row, last_row), row, last_row)

    def broadcast_scalar(scalar: ir.Value) -> ir.Value:
        vector = builder.insert_element(vector_type(None), scalar, zero)
        return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), TILE_COLUMNS)(None))

    # A partial tile repeats its last row.
    rows = [clamp_row(inputs, builder.add(row, cgutils.intp_t(offset))) for offset in range(TILE_ROWS)]
    sums = [cgutils.alloca_once_value(builder, vector_type(None)) for _ in rows]
    with cgutils.for_range(builder, get_row_count(weights)) as loop:
        weight = builder.load(get_pointer(weights, loop.index, column), align=4)
        for tile_row, total in zip(rows, sums, strict=True):
            factor = broadcast_scalar(builder.load(get_pointer(inputs, tile_row, loop.index, ir.FloatType())))
            product = builder.fmul(factor, weight, flags=["contract"])
            builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
    floor = broadcast_scalar(min_output)
    for tile_row, total in zip(rows, sums, strict=True):
        tile_bias = builder.load(get_pointer(bias, clamp_row(bias, tile_row), column), align=4)
        output = builder.fadd(builder.load(total), tile_bias)
        output = builder.select(builder.fcmp_ordered("<", output, floor), floor, output)
        builder.store(output, get_pointer(outputs, tile_row, column), align=4)
