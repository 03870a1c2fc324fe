"""Convolutions, forward and transposed, with Paddle's padding rules and the ops that it fuses into them."""

from collections.abc import Callable, Sequence
from functools import partial

from oarlock import ops
from oarlock.errors import Unsupported
from oarlock.frontends.paddle.arguments import Ints
from oarlock.frontends.paddle.data_formats import is_channels_last, spatial_shape
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import BF16, F32, Shape, Size, Value, require, sizes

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


def window_pads(
    spatial: Shape, kernel: Shape, strides: Sequence[int], paddings: Sequence[int], algorithm: str
) -> ops.Pads:
    """(before, after) for each axis. `paddings` has one entry an axis or two, and counts only if EXPLICIT."""
    rank = len(spatial)
    require(len(strides) == rank and min(strides) > 0, f"strides {list(strides)} do not fit {rank} axes")
    if algorithm == "SAME":
        return ops.same_pads(spatial, kernel, strides)
    require(algorithm in ("EXPLICIT", "VALID"), f"padding_algorithm={algorithm!r} is unknown")
    if algorithm == "VALID" or not paddings:
        return ((0, 0),) * rank
    require(len(paddings) in (rank, 2 * rank), f"paddings {list(paddings)} do not fit {rank} axes")
    if len(paddings) == rank:
        return tuple(zip(paddings, paddings))
    return tuple(zip(paddings[::2], paddings[1::2]))


def with_overhang(
    pads: ops.Pads, spatial: Shape, kernel: Sequence[Size], strides: Sequence[int], ceil_mode: bool = False
) -> ops.Pads:
    """Pads that let the last window hang over the end as far as Paddle lets it.

    Its count of windows is a C++ division, which rounds toward zero. So an input that is short of one window
    by less than the stride still has that window, on top of what `ceil_mode` allows.
    """
    result = []
    for (before, given), n, k, stride in zip(pads, spatial, kernel, strides, strict=True):
        after = given + (stride - 1) * ceil_mode
        shortfall = sizes.maximum(k - before - after - sizes.maximum(n, 1), 0)
        result.append((before, after + sizes.minimum(shortfall, stride - 1)))
    return tuple(result)


def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    strides: Sequence[int] = (),
    paddings: Sequence[int] = (),
    dilations: Sequence[int] = (),
    groups: int = 1,
    data_format: str = "NCHW",
    padding_algorithm: str = "EXPLICIT",
    transposed: bool = False,
    output_size: Sequence[Size] = (),
    output_padding: Sequence[int] = (),
) -> Value:
    """Paddle's convolution in any number of dimensions. The layout never applies to the filter."""
    require(x.rank == w.rank > 2, f"a convolution cannot take the input {x.type} with the filter {w.type}")
    spatial, kernel, ones = spatial_shape(x, data_format), w.shape[2:], (1,) * (x.rank - 2)
    strides, dilations = strides or ones, ones if padding_algorithm == "SAME" else dilations or ones
    pads = window_pads(spatial, kernel, strides, paddings, padding_algorithm)
    require(len(dilations) == len(ones), f"dilations {list(dilations)} do not fit {len(ones)} axes")
    if not transposed and all(isinstance(n, int) for n in spatial):  # free sizes would make the pads free too
        pads = with_overhang(pads, spatial, [d * (k - 1) + 1 for k, d in zip(kernel, dilations)], strides)

    # Both ways of asking for a longer output take back some of the crop at the end, or go past it.
    extras: Sequence[Size] = output_padding or (0,) * len(ones)
    if output_size:
        require(len(output_size) == len(ones), f"output_size {list(output_size)} does not fit the input")
        axes = zip(spatial, strides, kernel, dilations, pads)
        least = [(n - 1) * s + d * (k - 1) + 1 - before - after for n, s, k, d, (before, after) in axes]
        extras = [size - base for size, base in zip(output_size, least)]
        message = f"output_size {list(output_size)} must exceed {least} by less than the strides"
        for extra, stride in zip(extras, strides):
            x = ops.expect_at_least(ops.expect_at_least(x, extra, 0, message), stride - 1, extra, message)
    else:
        require(
            len(extras) == len(ones)
            and all(0 <= n < max(s, d) for n, s, d in zip(output_padding, strides, dilations)),
            f"output_padding {list(output_padding)} must be below the stride or the dilation of each axis",
        )
    return ops.conv(
        x,
        w,
        bias,
        strides=strides,
        pads=[(before, after - extra) for (before, after), extra in zip(pads, extras)],
        dilations=dilations,
        groups=groups,
        channels_last=is_channels_last(data_format),
        transposed=transposed,
    )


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
