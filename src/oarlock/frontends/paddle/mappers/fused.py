"""The ops into which Paddle's oneDNN passes fuse their neighbours, on floats or on codes."""

from collections.abc import Callable
from functools import partial

from oarlock import ops
from oarlock.frontends.paddle.arguments import Ints
from oarlock.frontends.paddle.mappers import elementwise, onednn, products, shaping
from oarlock.frontends.paddle.mappers.convolution import activated
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import F32, Value, require
from oarlock.ops.conventions.arithmetic import aligned


def _reshaped(x: Value, shape: Ints) -> Value:
    return shaping.reshape(x, shape=shape)[0] if shape else x


def _transposed(x: Value, axes: Ints) -> Value:
    return ops.transpose(x, axes) if axes else x


@maps("fused_matmul")
def matmul(
    X: Value,
    Y: Value,
    ResidualData: Value | None = None,
    *,
    trans_x: bool = False,
    trans_y: bool = False,
    matmul_alpha: float = 1,
    fuse_activation: str = "",
    fuse_alpha: float = 0,
    fuse_beta: float = 0,
    fused_output_scale: float = 1,
    fused_reshape_X: Ints = (),
    fused_transpose_X: Ints = (),
    fused_reshape_Y: Ints = (),
    fused_transpose_Y: Ints = (),
    fused_reshape_Out: Ints = (),
    fused_transpose_Out: Ints = (),
    Scale_x: float = 1,
    Scale_y: float = 1,
    Scale_in_eltwise: float = 0,
    Scale_out: float = 1,
    force_fp32_output: bool = False,
) -> Value:
    a = _transposed(_reshaped(X, fused_reshape_X), fused_transpose_X)
    b = _transposed(_reshaped(Y, fused_reshape_Y), fused_transpose_Y)
    if takes_codes := ops.is_byte(X.dtype):
        a, b = onednn.real(a, Scale_x), onednn.real(b, Scale_y)
    y = products.matmul(a, b, trans_x=trans_x, trans_y=trans_y, alpha=matmul_alpha)
    if ResidualData:
        y += (
            onednn.real(ResidualData, Scale_in_eltwise or 1)
            if ops.is_byte(ResidualData.dtype)
            else ResidualData
        )
    y = elementwise.scale(activated(y, fuse_activation, fuse_alpha, fuse_beta), scale=fused_output_scale)
    if takes_codes:
        y = onednn.result(y, Scale_out, force_fp32_output, fuse_activation == "relu")
    return _reshaped(_transposed(y, fused_transpose_Out), fused_reshape_Out)


def binary(
    function: Callable[[Value, Value], Value],
    X: Value,
    Y: Value,
    *,
    axis: int = -1,
    fuse_activation: str = "",
    fuse_alpha: float = 0,
    fuse_beta: float = 0,
    fused_output_scale: float = 1,
    fused_unsqueeze2_axes: Ints = (),
    scale_x: float = 1,
    scale_y: float = 1,
    scale_out: float = 1,
) -> Value:
    x, y = aligned(X, Y, axis)
    if takes_codes := ops.is_byte(X.dtype):
        x, y = onednn.rescaled(x, y, (scale_x, scale_y, scale_out), function in (ops.multiply, ops.divide))
    z = elementwise.scale(
        activated(function(x, y), fuse_activation, fuse_alpha, fuse_beta), scale=fused_output_scale
    )
    return shaping.unsqueeze(onednn.as_codes(z, X.dtype) if takes_codes else z, axes=fused_unsqueeze2_axes)


for _name, _function in dict(add=ops.add, sub=ops.subtract, mul=ops.multiply, div=ops.divide).items():
    maps(f"fused_elementwise_{_name}")(partial(binary, _function))


@maps("fused_transpose")
def transpose(
    X: Value,
    *,
    axis: Ints,
    fused_squeeze2_axes: Ints = (),
    fused_unsqueeze2_axes: Ints = (),
    fused_reshape2_shape: Ints = (),
    scale: float = 1,
    shift: float = 0,
    output_data_type: str = "",
) -> Value:
    """It may also stand for a `quantize` after it or a `dequantize` before it."""
    require(output_data_type in ("", "fp32", "bf16", "int8", "uint8"), f"{output_data_type} is no dtype")
    y = ops.transpose(ops.squeeze(X, fused_squeeze2_axes) if fused_squeeze2_axes else X, axis)
    if output_data_type == "fp32":
        y = (ops.cast(y, F32) - int(shift)) * scale
    elif output_data_type:
        is_signed, bfloat16 = output_data_type == "int8", output_data_type == "bf16"
        y = onednn.quantize(y, Scale=scale, Shift=shift, is_negative_input=is_signed, bfloat16=bfloat16)
    return _reshaped(shaping.unsqueeze(y, axes=fused_unsqueeze2_axes), fused_reshape2_shape)
