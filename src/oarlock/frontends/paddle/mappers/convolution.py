"""Convolutions, forward and transposed, with the ops that Paddle fuses into them."""

from collections.abc import Callable
from functools import partial

from oarlock import ops
from oarlock.errors import Unsupported
from oarlock.frontends.paddle.arguments import Floats, Ints
from oarlock.frontends.paddle.mappers import onednn
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import BF16, F32, I32, Shape, Value, require
from oarlock.ops.conventions.convolution import conv

# fuse_activation -> f(y, fuse_alpha, fuse_beta), with the meaning that oneDNN gives the two numbers.
# Before its version 3, relu6 took its upper end first, and hard_swish took neither.
_ACTIVATIONS: dict[str, Callable[[Value, float, float], Value]] = {
    "": lambda y, alpha, beta: y,
    "identity": lambda y, alpha, beta: y,
    "abs": lambda y, alpha, beta: abs(y),
    "clip": ops.clip,
    "gelu": lambda y, alpha, beta: ops.gelu(y),
    "gelu_erf": lambda y, alpha, beta: ops.gelu(y),
    "gelu_tanh": lambda y, alpha, beta: ops.gelu(y, approximate=True),
    "hard_sigmoid": ops.hard_sigmoid,
    "hard_swish": lambda y, alpha, beta: y * ops.hard_sigmoid(y, alpha, beta) if alpha else ops.hard_swish(y),
    "leaky_relu": lambda y, alpha, beta: ops.leaky_relu(y, alpha),
    "mish": lambda y, alpha, beta: ops.mish(y),
    "relu": lambda y, alpha, beta: ops.leaky_relu(y, alpha) if alpha else ops.relu(y),
    "relu6": lambda y, alpha, beta: ops.clip(y, alpha, beta) if beta else ops.clip(y, 0, alpha),
    "sigmoid": lambda y, alpha, beta: ops.sigmoid(y),
    "sqrt": lambda y, alpha, beta: ops.sqrt(y),
    "swish": lambda y, alpha, beta: y * ops.sigmoid(y * alpha),
    "tanh": lambda y, alpha, beta: ops.tanh(y),
}


def activated(y: Value, activation: str, alpha: float = 0, beta: float = 0) -> Value:
    if activation not in _ACTIVATIONS:
        raise Unsupported(f"the fused activation {activation!r} is not supported")
    return _ACTIVATIONS[activation](y, alpha, beta)


def convolution(
    transposed: bool,
    Input: Value,
    Filter: Value,
    Bias: Value | None = None,
    ResidualData: Value | None = None,
    *,
    strides: Ints = (),
    paddings: Ints = (),
    dilations: Ints = (),
    groups: int = 1,
    data_format: str = "NCHW",
    padding_algorithm: str = "EXPLICIT",
    output_size: Shape = (),
    output_padding: Ints = (),
    fuse_residual_connection: bool = False,
    fuse_relu_before_depthwise_conv: bool = False,
    fuse_relu: bool = False,
    fuse_activation: str = "",
    fuse_alpha: float = 0,
    fuse_beta: float = 0,
    mkldnn_data_type: str = "",
    onednn_data_type: str = "",
    force_fp32_output: bool = False,
    Scale_in: float = 1,
    Scale_weights: Floats = (1,),
    Scale_in_eltwise: float = 1,
    Scale_out: float = 1,
    Output_shift_scale: Floats = (),
) -> Value:
    """activation(conv(Input, Filter) + Bias + ResidualData), also where Paddle's kernels skip a part."""
    activation, bias = fuse_activation or "relu" * fuse_relu, Bias and ops.reshape(Bias, [-1])
    residual = ResidualData if fuse_residual_connection else None
    if takes_codes := ops.is_byte(Input.dtype):
        require(not transposed, "oneDNN has no transposed convolution of bytes")
        if ops.is_byte(Filter.dtype) and Output_shift_scale:  # all that is left of the weights' scales
            gain = (1 if activation or force_fp32_output else Scale_out) / Scale_in
            Scale_weights = tuple(gain / factor if factor else 0 for factor in Output_shift_scale)
        x, w = onednn.real(Input, Scale_in), onednn.rounded_weights(Filter, Scale_weights, 0)
        if bias and bias.dtype == I32:  # in the units of the sums
            bias = ops.dequantize(bias, 1 / (onednn.gains(Scale_weights) * Scale_in))
    else:
        stored = BF16 if (onednn_data_type or mkldnn_data_type) == "bfloat16" else Input.dtype
        x, w = (ops.cast(ops.cast(v, stored), F32 if force_fp32_output else stored) for v in (Input, Filter))
    y = conv(
        ops.relu(x) if fuse_relu_before_depthwise_conv else x,
        w,
        bias and ops.cast(bias, x.dtype),
        strides=strides,
        paddings=paddings,
        dilations=dilations,
        groups=groups,
        data_format=data_format,
        padding_algorithm=padding_algorithm,
        transposed=transposed,
        output_size=output_size,
        output_padding=output_padding,
    )
    if residual:
        y += onednn.real(residual, Scale_in_eltwise) if takes_codes else ops.cast(residual, y.dtype)
    y = activated(y, activation, fuse_alpha, fuse_beta)
    if not takes_codes:
        return y
    is_unsigned = activation in ("relu", "relu6")
    if residual and not force_fp32_output:  # the result saturates as the residual's dtype does
        return ops.cast(
            onednn.as_codes(y * Scale_out, residual.dtype), "uint8" if is_unsigned else residual.dtype
        )
    return onednn.result(y, Scale_out, force_fp32_output, is_unsigned)


maps(
    "conv2d conv3d depthwise_conv2d fused_conv2d fused_conv3d",
    "conv2d conv3d depthwise_conv2d depthwise_conv2d_bias depthwise_conv3d_bias(Input, Filter, Bias)",
    out="Output",
)(partial(convolution, False))
maps(
    "conv2d_transpose conv3d_transpose depthwise_conv2d_transpose conv2d_transpose_bias",
    "conv2d_transpose conv3d_transpose depthwise_conv2d_transpose(Input, Filter, output_size);"
    "conv2d_transpose_bias(Input, Filter, Bias, output_size)",
    out="Output",
)(partial(convolution, True))
