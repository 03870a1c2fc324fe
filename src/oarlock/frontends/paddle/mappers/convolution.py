"""Convolutions, forward and transposed, with the ops that Paddle fuses into them."""

from collections.abc import Callable
from functools import partial

from oarlock import ops
from oarlock.errors import Unsupported
from oarlock.frontends.paddle.arguments import Ints
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import BF16, F32, Shape, Value
from oarlock.ops.conventions.convolution import conv

# fuse_activation -> f(y, fuse_alpha, fuse_beta), with the meaning that oneDNN gives the two numbers.
_ACTIVATIONS: dict[str, Callable[[Value, float, float], Value]] = {
    "": lambda y, alpha, beta: y,
    "identity": lambda y, alpha, beta: y,
    "abs": lambda y, alpha, beta: abs(y),
    "clip": ops.clip,
    "gelu": lambda y, alpha, beta: ops.gelu(y),
    "gelu_erf": lambda y, alpha, beta: ops.gelu(y),
    "gelu_tanh": lambda y, alpha, beta: ops.gelu(y, approximate=True),
    "hard_sigmoid": ops.hard_sigmoid,
    "hard_swish": lambda y, alpha, beta: y * ops.hard_sigmoid(y, alpha, beta),
    "leaky_relu": lambda y, alpha, beta: ops.leaky_relu(y, alpha),
    "mish": lambda y, alpha, beta: ops.mish(y),
    "relu": lambda y, alpha, beta: ops.leaky_relu(y, alpha) if alpha else ops.relu(y),
    "relu6": ops.clip,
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
) -> Value:
    """activation(conv(Input, Filter) + Bias + ResidualData), also where Paddle's kernels skip a part."""
    data_type = onednn_data_type or mkldnn_data_type
    if data_type == "int8":
        raise Unsupported("the convolution was quantised for oneDNN", hint="use the model from before that")
    stored = BF16 if data_type == "bfloat16" else Input.dtype
    result = F32 if force_fp32_output else stored
    x, w = (ops.cast(ops.cast(operand, stored), result) for operand in (Input, Filter))
    y = conv(
        ops.relu(x) if fuse_relu_before_depthwise_conv else x,
        w,
        Bias and ops.cast(ops.reshape(Bias, [-1]), result),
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
    if ResidualData and fuse_residual_connection:
        y = y + ops.cast(ResidualData, result)
    return activated(y, fuse_activation or "relu" * fuse_relu, fuse_alpha, fuse_beta)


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
