"""Quantised tensors. Their products are worked out in floats, which hold the integers exactly."""

from typing import Any

import numpy as np
from onnx import TensorProto

from oarlock import ops
from oarlock.frontends.onnx.mappers.windows import conv
from oarlock.frontends.onnx.registry import maps
from oarlock.frontends.onnx.tensors import dtype_of
from oarlock.ir import F32, F64, I32, Constant, Value, is_integer, require, sizes

_EXACT_IN_FLOAT32 = 2**24


def _spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point for the tensor, for each index on `axis` or for each block, to broadcast to x."""
    if parameter.type.count == 1:
        return ops.reshape(parameter, ())
    if not block_size:
        return ops.along(parameter, axis, x.rank) if parameter.rank == 1 else parameter
    return ops.take(parameter, ops.iota(x.shape[axis]) // block_size, axis)


def centred(x: Value, zero_point: Value | None, axis: int = -1, block_size: int = 0) -> Value:
    """x - zero_point as float32."""
    wide = ops.cast(x, F32)
    return wide - ops.cast(_spread(zero_point, x, axis, block_size), F32) if zero_point else wide


@maps("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    y = centred(x, x_zero_point, axis, block_size) * ops.cast(_spread(x_scale, x, axis, block_size), F32)
    return ops.cast(y, dtype_of(output_dtype) if output_dtype else x_scale.dtype)


@maps("QuantizeLinear", "com.microsoft.QuantizeLinear", ignores={"saturate"})
def quantize(
    x: Value,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
) -> Value:
    dtype = y_zero_point.dtype if y_zero_point else dtype_of(output_dtype or TensorProto.UINT8)
    require(is_integer(dtype), f"{dtype} is not a quantised type")
    wide = dtype_of(precision) if precision else F32 if is_integer(y_scale.dtype) else y_scale.dtype
    y = ops.rint(ops.cast(ops.cast(x, wide) / ops.cast(_spread(y_scale, x, axis, block_size), wide), F32))
    if y_zero_point:
        y = y + ops.cast(_spread(y_zero_point, x, axis, block_size), F32)
    if least := np.iinfo(dtype).min:  # which is what NaN becomes, as from 0 over a scale of 0
        y = ops.where(y > least, y, least)
    return ops.cast(y, dtype)  # which saturates


@maps("DynamicQuantizeLinear")
def dynamic_quantize(x: Value) -> tuple[Value, Value, Value]:
    low, high = ops.minimum(ops.reduce_min(x), 0), ops.maximum(ops.reduce_max(x), 0)
    scale = ops.where(ops.equal(low, high), 1, (high - low) / 255)  # all zeros must not divide by zero
    zero_point = ops.cast(ops.rint(-low / scale), "uint8")
    return quantize(x, scale, zero_point), scale, zero_point


def _heaviest_column(B: Value, zero_point: Value | None) -> float:
    """A bound on the sum of |B - zero_point| down a column."""
    zero = ops.known(zero_point) if zero_point else 0
    if isinstance(B.op, Constant) and B.rank == 2 and zero is not None:
        return float(np.abs(B.op.array.astype(np.int16) - zero).sum(0).max(initial=0))
    return 255 * sizes.interval(B.shape[max(B.rank - 2, 0)])[1]


@maps("MatMulInteger")
def matmul_integer(
    A: Value, B: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None
) -> Value:
    """In float32 where every partial sum is exact there, if need be with A cut into two digits."""
    a, b = centred(A, a_zero_point, -2), centred(B, b_zero_point)
    heaviest = _heaviest_column(B, b_zero_point)
    if 255 * heaviest <= _EXACT_IN_FLOAT32:
        return ops.cast(a @ b, I32)
    if 15 * heaviest > _EXACT_IN_FLOAT32:
        return ops.cast(a, I32) @ ops.cast(b, I32)
    high = ops.trunc(a / 16)
    return ops.cast(high @ b, I32) * 16 + ops.cast((a - high * 16) @ b, I32)


@maps("ConvInteger", ignores={"kernel_shape"})
def conv_integer(
    x: Value,
    w: Value,
    x_zero_point: Value | None = None,
    w_zero_point: Value | None = None,
    **attributes: Any,
) -> Value:
    y = conv(
        ops.cast(centred(x, x_zero_point), F64), ops.cast(centred(w, w_zero_point, 0), F64), **attributes
    )
    return ops.cast(ops.rint(y), I32)


def _requantized(y: Value, scale: Value, zero_point: Value) -> Value:
    return ops.cast(ops.rint(y * scale) + ops.cast(ops.reshape(zero_point, ()), F32), zero_point.dtype)


@maps("QLinearMatMul")
def qlinear_matmul(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> Value:
    scale = ops.cast(_spread(a_scale, a, -2), F32) * ops.cast(_spread(b_scale, b, -1), F32)
    y = centred(a, a_zero_point, -2) @ centred(b, b_zero_point)
    return _requantized(y, scale / ops.cast(ops.reshape(y_scale, ()), F32), y_zero_point)


@maps("QLinearConv", ignores={"kernel_shape"})
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    B: Value | None = None,
    **attributes: Any,
) -> Value:
    y = conv(centred(x, x_zero_point), centred(w, w_zero_point, 0), B and ops.cast(B, F32), **attributes)
    return _requantized(y, _spread(x_scale * w_scale / y_scale, y, 1), y_zero_point)
