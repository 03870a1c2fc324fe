"""The builder's layers of neural networks."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

from oarlock import ops
from oarlock.frontends.builder.calls import require_floats, signing
from oarlock.frontends.builder.tensors import Axes, listed
from oarlock.ir import Size, Value, compute_dtype, require
from oarlock.ops.conventions.arithmetic import flattened_matmul
from oarlock.ops.conventions.convolution import conv
from oarlock.ops.conventions.data_formats import channel_axis
from oarlock.ops.conventions.pooling import pool

#: A number for each spatial axis, or one for all. Paddings may also be a (before, after) pair for each, flat.
PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = Literal["EXPLICIT", "SAME", "VALID"]

_RESIZE_MODES = {
    "nearest": ops.Interpolation("nearest", "asymmetric"),
    "bilinear": ops.Interpolation("linear", "half_pixel"),
    "bicubic": ops.Interpolation("cubic", "half_pixel"),
}


def _per_axis(x: Value, **given: PerAxis) -> dict[str, Any]:
    return {name: listed(n) * (1 if isinstance(n, Iterable) else x.rank - 2) for name, n in given.items()}


def _image(x: Value) -> Value:
    require(x.rank == 4, f"it takes a tensor of rank 4, not {x.type}")
    return x


@signing
class LayerMethods:
    """The filter of a convolution is [outputs, inputs / groups, *kernel] in either `data_format`."""

    def conv(
        self,
        x: Value,
        w: Value,
        strides: PerAxis = 1,
        paddings: PerAxis = 0,
        dilations: PerAxis = 1,
        groups: int = 1,
        conv_type: Literal["forward", "backward_data", "backward_filter"] = "forward",
        data_format: str = "NCHW",
        padding_algorithm: Padding = "EXPLICIT",
        output_shape: Sequence[Size] = (),
    ) -> Value:
        """A convolution in any number of dimensions, or the gradient of one, which has `output_shape`.

        "backward_data" takes the filter and the result's cotangent, "backward_filter" the input and it.
        """

        def forward(x: Value, w: Value) -> Value:
            return self.conv2d(x, w, strides, paddings, dilations, groups, data_format, padding_algorithm)

        if conv_type == "forward":
            return forward(x, w)
        require(conv_type in ("backward_data", "backward_filter"), f"conv_type={conv_type!r} is unknown")
        unknown = ops.full(output_shape, 0, x.dtype)  # linear in it, so only its shape matters
        y = forward(unknown, x) if conv_type == "backward_data" else forward(x, unknown)
        return _gradient(y, w, unknown)

    def conv2d(
        self,
        x: Value,
        w: Value,
        strides: PerAxis = 1,
        paddings: PerAxis = 0,
        dilations: PerAxis = 1,
        groups: int = 1,
        data_format: str = "NCHW",
        padding_algorithm: Padding = "EXPLICIT",
        *,
        bias: Value | None = None,
    ) -> Value:
        """`paddings` is [h, w] or [top, bottom, left, right]. The rank of x sets the number of dimensions."""
        window = _per_axis(x, strides=strides, paddings=paddings, dilations=dilations)
        return conv(
            x, w, bias, groups=groups, data_format=data_format, padding_algorithm=padding_algorithm, **window
        )

    conv1d = conv3d = depthwise_conv2d = conv2d

    def conv2d_transpose(
        self,
        x: Value,
        w: Value,
        strides: PerAxis = 1,
        paddings: PerAxis = 0,
        dilations: PerAxis = 1,
        groups: int = 1,
        data_format: str = "NCHW",
        padding_algorithm: Padding = "EXPLICIT",
        output_size: Sequence[Size] = (),
        output_padding: PerAxis = 0,
        *,
        bias: Value | None = None,
    ) -> Value:
        """The filter is [inputs, outputs / groups, *kernel]. `output_size` wins over `output_padding`."""
        return conv(
            x,
            w,
            bias,
            groups=groups,
            data_format=data_format,
            padding_algorithm=padding_algorithm,
            transposed=True,
            output_size=ops.as_shape(output_size),
            **_per_axis(
                x, strides=strides, paddings=paddings, dilations=dilations, output_padding=output_padding
            ),
        )

    conv1d_transpose = conv3d_transpose = conv2d_transpose

    def pool2d(
        self,
        x: Value,
        pooling_type: Literal["max", "avg"],
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        exclusive: bool = True,
        global_pooling: bool = False,
        data_format: str = "NCHW",
        adaptive: bool = False,
        padding_algorithm: Padding = "EXPLICIT",
    ) -> Value:
        """An `exclusive` average leaves padding out. If `adaptive`, `kernel_size` is the result's size."""
        if pooling_type == "avg":
            require_floats(x, "an average")
        return pool(
            x,
            pooling_type=pooling_type,
            ceil_mode=ceil_mode,
            exclusive=exclusive,
            global_pooling=global_pooling,
            data_format=data_format,
            adaptive=adaptive,
            padding_algorithm=padding_algorithm,
            **_per_axis(x, ksize=kernel_size, strides=stride, paddings=padding),
        )

    pool1d = pool3d = pool2d

    def pool2d_grad(
        self,
        x: Value,
        y: Value,
        dy: Value,
        pooling_type: Literal["max", "avg"],
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        exclusive: bool = True,
        global_pooling: bool = False,
        data_format: str = "NCHW",
        adaptive: bool = False,
        padding_algorithm: Padding = "EXPLICIT",
    ) -> Value:
        """The cotangent of x, where y = pool2d(x, ...)."""
        window = (kernel_size, stride, padding, ceil_mode, exclusive, global_pooling)
        return _gradient(
            self.pool2d(x, pooling_type, *window, data_format, adaptive, padding_algorithm), dy, x
        )

    def resize(
        self,
        x: Value,
        out_shape: Sequence[Size],
        mode: Literal["nearest", "bilinear", "bicubic"] = "bilinear",
    ) -> Value:
        """NCHW pictures at the height and width `out_shape`, sampled as OpenCV does."""
        require(mode in _RESIZE_MODES, f"mode={mode!r} is none of {', '.join(_RESIZE_MODES)}")
        height, width = ops.as_shape(out_shape)
        return ops.resize(_image(x), {2: height, 3: width}, _RESIZE_MODES[mode])

    def matmul(
        self, x: Value, y: Value, transpose_x: bool = False, transpose_y: bool = False, alpha: float = 1
    ) -> Value:
        product = ops.transposed_if(transpose_x, x) @ ops.transposed_if(transpose_y, y)
        return product if alpha == 1 else product * alpha

    def mul(
        self, x: Value, y: Value, x_num_col_dims: int = 1, y_num_col_dims: int = 1, is_infer: bool = False
    ) -> Value:
        """x @ y, each flattened to a matrix after its first `num_col_dims` axes; x @ y.T if `is_infer`."""
        if is_infer:
            y = ops.transpose(y, [*range(y_num_col_dims, y.rank), *range(y_num_col_dims)])
            y_num_col_dims = y.rank - y_num_col_dims
        return flattened_matmul(x, y, x_num_col_dims=x_num_col_dims, y_num_col_dims=y_num_col_dims)

    def softmax(self, x: Value, axes: Axes = -1, mode: str = "fast", data_format: str = "AnyLayout") -> Value:
        """Along one axis. `mode` is "fast" or "accurate", which are alike, or "log" for the logarithm."""
        require(len(listed(axes)) == 1, f"axes={axes} must name one axis")
        require(mode in ("fast", "accurate", "log"), f"mode={mode!r} is none of fast, accurate, log")
        function = ops.log_softmax if mode == "log" else ops.softmax
        return ops.reshape(function(ops.reshape(x, x.shape or [1]), listed(axes)[0]), x.shape)

    def layer_norm(
        self,
        x: Value,
        scale: Value | None = None,
        bias: Value | None = None,
        epsilon: float = 1e-5,
        begin_norm_axis: int = -1,
    ) -> Value:
        return ops.layer_norm(x, scale, bias, begin_norm_axis, epsilon)

    def batchnorm(
        self,
        x: Value,
        scale: Value,
        bias: Value,
        mean: Value,
        variance: Value,
        epsilon: float = 1e-5,
        momentum: float = 0.9,
        data_layout: str = "NCHW",
        is_test: bool = True,
    ) -> list[Value]:
        """[y] if `is_test`; else [y, the batch's mean and variance, the new running mean and variance]."""
        if is_test:
            return [ops.batch_norm(x, scale, bias, mean, variance, epsilon, channel_axis(data_layout))]
        wide, axes = ops.cast(x, compute_dtype(x.dtype)), _batch_axes(x, data_layout)
        y = ops.standardize(wide, axes, epsilon) * _by_channel(scale, x, data_layout)
        y = y + _by_channel(bias, x, data_layout)
        batch = [ops.cast(statistic(wide, axes), mean.dtype) for statistic in (ops.mean, ops.variance)]
        running = [
            old * momentum + new * (1 - momentum) for old, new in zip((mean, variance), batch, strict=True)
        ]
        return [ops.cast(y, x.dtype), *batch, *running]

    def batch_norm_grad(
        self,
        dy: Value,
        x: Value,
        scale: Value,
        save_mean: Value,
        save_variance: Value,
        epsilon: float = 1e-5,
        data_layout: str = "NCHW",
    ) -> list[Value]:
        """The cotangents of x, the scale and the bias in training, given the batch's mean and variance."""
        wide, axes = compute_dtype(x.dtype), _batch_axes(x, data_layout)
        gain, mean, variance = (_by_channel(v, x, data_layout) for v in (scale, save_mean, save_variance))
        dy, inverse_deviation = ops.cast(dy, wide), ops.rsqrt(variance + epsilon)
        standard = (ops.cast(x, wide) - mean) * inverse_deviation
        dx = ops.Standardize(axes, epsilon).across(dy, standard) * (gain * inverse_deviation)
        dscale, dbias = (ops.cast(ops.reduce_sum(v, axes), scale.dtype) for v in (dy * standard, dy))
        return [ops.cast(dx, x.dtype), dscale, dbias]


def _batch_axes(x: Value, data_layout: str) -> tuple[int, ...]:
    return ops.replaced(range(x.rank), ops.normalize_axis(channel_axis(data_layout), x.rank))


def _by_channel(vector: Value, x: Value, data_layout: str) -> Value:
    """Along x's channels, in the dtype that x is computed in."""
    return ops.along(ops.cast(vector, compute_dtype(x.dtype)), channel_axis(data_layout), x.rank)


def _gradient(y: Value, dy: Value, x: Value) -> Value:
    require(dy.dtype == y.dtype, f"the cotangent {dy.type} does not fit the result {y.type}")
    return ops.pull_back([y], [ops.broadcast_to(dy, y.shape)], [x])[0]
