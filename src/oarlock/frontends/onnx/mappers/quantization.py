"""Quantised tensors, and the convolutions and products that take them."""

from typing import Any

from onnx import TensorProto

from oarlock import ops
from oarlock.frontends.onnx.mappers.windows import Window
from oarlock.frontends.onnx.registry import maps
from oarlock.frontends.onnx.tensors import WIDENED, FourBits, dtype_of
from oarlock.ir import F32, Value, is_integer, require


def _spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point for the tensor, for each index on `axis` or for each block, to broadcast to x."""
    if parameter.type.count == 1:
        return ops.reshape(parameter, ())
    if block_size:
        return ops.spread_blocks(parameter, x, ops.normalize_axis(axis, x.rank), block_size)
    return ops.along(parameter, axis, x.rank) if parameter.rank == 1 else parameter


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
    zero_point = x_zero_point or ops.constant(0, x.dtype)
    if block_size and x_scale.type.count != 1:
        blocks = ops.DequantizeBlocks(ops.normalize_axis(axis, x.rank), block_size)
        y = blocks(x, ops.cast(x_scale, F32), zero_point)
    else:
        y = ops.dequantize(x, _spread(x_scale, x, axis), _spread(zero_point, x, axis))
    return ops.narrowed(y, dtype_of(output_dtype) if output_dtype else x_scale.dtype)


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
    code = output_dtype or TensorProto.UINT8
    given = y_zero_point or ops.constant(0, WIDENED[code] if code in WIDENED else dtype_of(code))
    scale, zero_point = (_spread(parameter, x, axis, block_size) for parameter in (y_scale, given))
    wide = dtype_of(precision) if precision else F32 if is_integer(scale.dtype) else scale.dtype
    if wide != F32:
        x, scale = ops.cast(x, wide) / ops.cast(scale, wide), ops.constant(1.0)
    return ops.quantize(
        x, scale, zero_point, 4 if code in WIDENED or isinstance(given.op, FourBits) else None
    )


@maps("DynamicQuantizeLinear")
def dynamic_quantize(x: Value) -> tuple[Value, Value, Value]:
    return ops.quantize_dynamically(x)


@maps("MatMulInteger")
def matmul_integer(
    A: Value, B: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None
) -> Value:
    def product(a: Value, b: Value) -> Value:
        a_zero, b_zero = (
            a_zero_point and _spread(a_zero_point, a, -2),
            b_zero_point and _spread(b_zero_point, b, -1),
        )
        return ops.integer_layer(ops.MatMul(), a, a_zero, b, b_zero)

    return ops.on_matrices(product, A, B)


def matmul_to_float(
    A: Value, B: Value, a_scale: Value, b_scale: Value, a_zero: Value | None, b_zero: Value | None
) -> Value:
    """The product of the dequantised operands, in float32."""
    sums = ops.cast(matmul_integer(A, B, a_zero, b_zero), F32)
    return sums * (ops.cast(_spread(a_scale, A, -2), F32) * ops.cast(_spread(b_scale, B, -1), F32))


@maps("ConvInteger", ignores={"kernel_shape"})
def conv_integer(
    x: Value,
    w: Value,
    x_zero_point: Value | None = None,
    w_zero_point: Value | None = None,
    *,
    group: int = 1,
    **window: Any,
) -> Value:
    require(x.rank == w.rank > 2, f"a convolution cannot take the input {x.type} with the filter {w.type}")
    conv = ops.Conv(*ops.window_attributes(x.rank, **Window(w.shape[2:], **window).over(x.shape[2:])), group)
    x, w = ops.move_axis(x, 1, -1), ops.transpose(w, [*range(2, w.rank), 1, 0])
    x_zero, w_zero = (
        x_zero_point and ops.reshape(x_zero_point, ()),
        w_zero_point and _spread(w_zero_point, w, -1),
    )
    return ops.move_axis(ops.integer_layer(conv, x, x_zero, w, w_zero), -1, 1)


def requantized(sums: Value, factor: Value, zero_point: Value) -> Value:
    """As ONNX Runtime has it, with one multiplication by the three scales together."""
    return ops.quantize(ops.cast(sums, F32) * factor, ops.constant(1.0), ops.reshape(zero_point, ()))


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
    sums = matmul_integer(a, b, a_zero_point, b_zero_point)
    return requantized(sums, scale / ops.cast(ops.reshape(y_scale, ()), F32), y_zero_point)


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
    sums = conv_integer(x, w, x_zero_point, w_zero_point, **attributes)
    biased = sums + ops.along(B, 1, sums.rank) if B else sums
    return requantized(biased, _spread(x_scale * w_scale / y_scale, sums, 1), y_zero_point)
