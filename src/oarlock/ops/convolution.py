"""Convolutions in any number of dimensions. The ops are channels-last; `conv` takes either layout."""

import math
from collections.abc import Sequence

import numpy as np

from oarlock.ir import (
    Array,
    Shape,
    Size,
    TensorType,
    Value,
    is_float,
    require,
    require_at_least,
    require_equal,
)
from oarlock.ops.axes import numbers
from oarlock.ops.reshaping import broadcast_to, full, move_axis, reshape, transpose
from oarlock.ops.windows import Windowed, window_attributes


class Convolution(Windowed):
    """The operands are x[batch, *spatial, inputs], w[*kernel, inputs / groups, outputs] and bias[outputs]."""

    dense = True
    groups: int

    def check_operands(self, x: TensorType, w: TensorType, bias: TensorType) -> None:
        require(
            is_float(x.dtype) and x.dtype == w.dtype == bias.dtype, "the operands must be floats of one dtype"
        )
        require(w.rank == x.rank, "the filter's rank differs from the input's")
        require(w.is_static, "the filter's shape must be fixed")
        self.check_window(x.rank, w.shape[:-2])
        inputs, outputs = w.shape[-2:]
        require(
            self.groups > 0 and outputs % self.groups == 0,
            f"groups={self.groups} does not divide {outputs} output channels",
        )
        require_equal(
            x.shape[-1],
            inputs * self.groups,
            f"the input's channels do not fit the filter with groups={self.groups}",
        )
        require(
            bias.shape == (outputs,), f"the bias must have one value for each of {outputs} output channels"
        )

    def is_per_pixel(self, w: Value) -> bool:
        """Whether each output pixel is a function of the input pixel in the same place."""
        return {*w.shape[:-2], *self.strides} == {1} and not self.is_padded

    def without_bias(self, x: Value, w: Value) -> Value:
        return self(x, w, full(w.shape[-1:], 0, w.dtype))

    def mix_channels(self, x: Array, w: Array) -> Array:
        """x[..., inputs] @ w[inputs / groups, outputs], group by group."""
        inputs, outputs = w.shape[0], w.shape[1] // self.groups
        if inputs == 1:
            return np.asarray(np.repeat(x, outputs, -1) * w[0])
        pixels = x.reshape(math.prod(x.shape[:-1]), self.groups, inputs).swapaxes(0, 1)
        mixed: Array = pixels @ w.reshape(inputs, self.groups, outputs).swapaxes(0, 1)
        return mixed.swapaxes(0, 1).reshape(*x.shape[:-1], w.shape[1])


class Conv(Convolution):
    """y[o] = bias + the sum over taps t of x[o * stride + t * dilation - pad] @ w[t]."""

    def infer(self, x: TensorType, w: TensorType, bias: TensorType) -> TensorType:
        self.check_operands(x, w, bias)
        return x.with_shape([x.shape[0], *self.positions(x.shape[1:-1], w.shape[:-2]), w.shape[-1]])

    def reference(self, x: Array, w: Array, bias: Array) -> Array:
        return sum(
            (self.mix_channels(seen, w[tap]) for tap, seen in self.taps(self.padded(x), w.shape[:-2])), bias
        )

    def gradient(self, dy: Value, y: Value, x: Value, w: Value, bias: Value) -> tuple[Value, Value, Value]:
        dw = ConvFilterGradient(self.strides, self.pads, self.dilations, self.groups, numbers(w.shape[:-2]))
        return self.input_gradient(dy, w, x.shape), dw(x, dy), dy

    def input_gradient(self, dy: Value, w: Value, x: Shape) -> Value:
        """The transposed convolution, cropped or extended at its end to the input's shape."""
        axes = zip(x[1:-1], dy.shape[1:-1], self.strides, self.extents(w.shape[:-2]), self.pads, strict=True)
        pads = tuple(
            (before, (count - 1) * stride + extent - before - n)
            for n, count, stride, extent, (before, _) in axes
        )
        adjoint = ConvTranspose(self.strides, pads, self.dilations, self.groups)
        return adjoint.without_bias(dy, swap_filter_channels(w, self.groups))


class ConvTranspose(Convolution):
    """y[i * stride + t * dilation - pad] += x[i] @ w[t]: the pads crop, and a negative one extends."""

    def infer(self, x: TensorType, w: TensorType, bias: TensorType) -> TensorType:
        self.check_operands(x, w, bias)
        axes = zip(x.shape[1:-1], self.strides, self.extents(w.shape[:-2]), self.pads, strict=True)
        spatial = [(n - 1) * stride + extent - before - after for n, stride, extent, (before, after) in axes]
        for n, size in zip(x.shape[1:-1], spatial, strict=True):
            require_at_least(n, 1, "the input is empty")
            require_at_least(size, 1, "the pads leave no output")
        return x.with_shape([x.shape[0], *spatial, w.shape[-1]])

    def reference(self, x: Array, w: Array, bias: Array) -> Array:
        axes = zip(x.shape[1:-1], self.strides, numbers(self.extents(w.shape[:-2])), strict=True)
        whole = np.zeros(
            [len(x), *((n - 1) * stride + extent for n, stride, extent in axes), w.shape[-1]], x.dtype
        )
        for tap, reached in self.taps(whole, w.shape[:-2]):
            reached += self.mix_channels(x, w[tap])
        cropping = self.replace(pads=tuple((-before, -after) for before, after in self.pads))
        return cropping.padded(whole) + bias

    def gradient(self, dy: Value, y: Value, x: Value, w: Value, bias: Value) -> tuple[Value, Value, Value]:
        dx = Conv(**self.attributes).without_bias(dy, swap_filter_channels(w, self.groups))
        dw = ConvFilterGradient(**self.attributes, kernel=numbers(w.shape[:-2]))(dy, x)
        return dx, swap_filter_channels(dw, self.groups), dy


class ConvFilterGradient(Windowed):
    """A `Conv` filter's cotangent: dw[t] = the sum over batch and o of x[o * stride + ...].T @ dy[o]."""

    groups: int
    kernel: tuple[int, ...]

    def infer(self, x: TensorType, dy: TensorType) -> TensorType:
        self.check_window(x.rank, self.kernel)
        pixels = x.shape[0], *self.positions(x.shape[1:-1], self.kernel)
        for size, expected in zip(dy.shape, pixels, strict=False):
            require_equal(size, expected, "the cotangent does not fit the convolution")
        return x.with_shape([*self.kernel, x.shape[-1] // self.groups, dy.shape[-1]])

    def reference(self, x: Array, dy: Array) -> Array:
        def grouped(array: Array) -> Array:
            return array.reshape(math.prod(array.shape[:-1]), self.groups, array.shape[-1] // self.groups)

        taps = self.taps(self.padded(x), self.kernel)
        dw = [np.einsum("pgi,pgo->igo", grouped(seen), grouped(dy), optimize=True) for _, seen in taps]
        return np.reshape(dw, (*self.kernel, x.shape[-1] // self.groups, dy.shape[-1]))

    def gradient(self, ddw: Value, dw: Value, x: Value, dy: Value) -> tuple[Value, Value]:
        forward = Conv(self.strides, self.pads, self.dilations, self.groups)
        return forward.input_gradient(dy, ddw, x.shape), forward.without_bias(x, ddw)


def swap_filter_channels(w: Value, groups: int) -> Value:
    """w[*kernel, a / groups, b] as [*kernel, b / groups, a]: the filter of the adjoint convolution."""
    *kernel, a, b = w.shape
    n = len(kernel)
    require(groups > 0 and b % groups == 0, f"groups={groups} does not divide the filter's {b} channels")
    swapped = transpose(reshape(w, [*kernel, a, groups, b // groups]), [*range(n), n + 2, n + 1, n])
    return reshape(swapped, [*kernel, b // groups, groups * a])


def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    strides: Sequence[int] | None = None,
    pads: Sequence[tuple[Size, Size]] | None = None,
    dilations: Sequence[int] | None = None,
    groups: int = 1,
    channels_last: bool = False,
    transposed: bool = False,
) -> Value:
    """A convolution with its filter laid out as Paddle and ONNX do.

    That is [outputs, inputs / groups, *kernel], or [inputs, outputs / groups, *kernel] if `transposed`.
    """
    require(x.rank == w.rank > 2, f"a convolution cannot take the input {x.type} with the filter {w.type}")
    w = transpose(w, [*range(2, w.rank), 1, 0])
    if transposed:
        w = swap_filter_channels(w, groups)
    kind = ConvTranspose if transposed else Conv
    op = kind(*window_attributes(x.rank, strides, pads, dilations), int(groups))
    x = x if channels_last else move_axis(x, 1, -1)
    bias = full(w.shape[-1:], 0, w.dtype) if bias is None else bias
    y = op(x, w, bias)
    if w.type.count == 0:  # an empty sum, which the kernels need not know about
        y = broadcast_to(bias, y.shape)
    return y if channels_last else move_axis(y, -1, 1)
