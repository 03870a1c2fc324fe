"""Contractions that no dense kernel does well, as other ops that one does."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from oarlock import ops
from oarlock.backends.cpu.gemm.weights import precomputed
from oarlock.backends.geometry import Geometry
from oarlock.ir import Op, Shape, Value

#: (a contraction, *its operands) -> the result of the kernel that is chosen for it.
Choose: TypeAlias = Callable[..., Value]

_SLICE = 16  # channels: a cache line


def product_as_sum(a: Value, b: Value) -> Value:
    return ops.reduce_sum(ops.expand_dims(a, -1) * ops.expand_dims(b, -3), -2)


def in_parts(choose: Choose, op: Op, parts: int, x: Value, w: Value, bias: Value | None = None) -> Value:
    """A product or convolution as a sum over slices of x's last axis. Each sum is an epilogue."""
    (depth,) = ops.numbers(w.shape[-2:-1])
    length = -(-depth // (parts * _SLICE)) * _SLICE
    terms = []
    for start in range(0, depth, length):
        count = min(length, depth - start)
        biases = [] if bias is None else [ops.full_like(bias, 0) if start else bias]
        terms.append(choose(op, ops.narrow(x, -1, start, count), ops.narrow(w, -2, start, count), *biases))
    return functools.reduce(operator.add, terms)


def _seen_by_taps(op: ops.Windowed, x: Value, kernel: Shape, y: Shape) -> list[Value]:
    """For each tap in order, what it reads at every output."""
    seen = []
    for tap in np.ndindex(ops.numbers(kernel)):
        view = ops.pad(x, [(0, 0), *op.pads, (0, 0)])  # its own, so that it becomes a mask and not a copy
        for axis, (t, stride, dilation) in enumerate(zip(tap, op.strides, op.dilations), 1):
            view = ops.narrow(view, axis, t * dilation, y[axis], stride)
        seen.append(view)
    return seen


def depthwise_filter_gradient(op: ops.ConvFilterGradient, x: Value, dy: Value) -> Value:
    """Nothing is shared between channels, so each tap is a plain sum of products."""
    sums = [
        ops.reduce_sum(seen * dy, range(x.rank - 1)) for seen in _seen_by_taps(op, x, op.kernel, dy.shape)
    ]
    return ops.reshape(ops.stack(sums), [*op.kernel, 1, op.groups])


def as_stencil(op: ops.Conv, y: Shape, x: Value, w: Value, bias: Value) -> Value:
    """A filter on each channel as a sum of shifted pictures, whose loop runs along the pixels."""
    weights = [precomputed(weight) for weight in ops.unstack(ops.reshape(w, [-1, y[-1]]), 0)]
    return sum(map(operator.mul, _seen_by_taps(op, x, w.shape[:-2], y), weights), bias)


def as_patches(choose: Choose, op: ops.Conv, y: Shape, x: Value, w: Value, bias: Value) -> Value:
    """A convolution whose windows tile the input, as a pointwise one on the windows' pixels side by side."""
    n, (*kernel, channels, columns) = x.rank - 2, w.shape
    for axis, k in enumerate(kernel, 1):
        x = ops.narrow(x, axis, 0, y[axis] * k)
    x = ops.reshape(x, [y[0], *(size for pair in zip(y[1:], kernel) for size in pair), channels])
    # Channel by channel, because a picture arrives channels first and so is copied in runs.
    x = ops.transpose(x, [0, *range(1, 2 * n, 2), 2 * n + 1, *range(2, 2 * n + 1, 2)])
    w = ops.reshape(ops.move_axis(w, -2, 0), [*[1] * n, -1, columns])
    return choose(op.replace(strides=(1,) * n), ops.reshape(x, [*y[:-1], w.shape[-2]]), w, bias)


def as_plain(choose: Choose, g: Geometry, x: Value, w: Value, bias: Value) -> Value:
    """A transposed convolution with a single phase, as a plain one."""
    pads, dilations = zip(*(((axis.pad, axis.pad_after), axis.dilation) for axis in g.axes))
    return choose(ops.Conv(g.phases, pads, dilations, g.groups), x, ops.flip(w, range(len(pads))), bias)


def phases_as_channels(choose: Choose, g: Geometry, x: Value, w: Value, bias: Value) -> Value:
    """A transposed convolution as a plain one that makes all phases at once, which are then interleaved."""
    n, (axes, crops) = len(g.axes), zip(*(axis.aligned() for axis in g.axes))
    counts = [axis.positions for axis in axes]
    pads = [(-a.input(0, 0, 0), a.input(a.positions - 1, 0, a.taps - 1) + 1 - a.inputs) for a in axes]
    filters = ops.reshape(ops.transpose(g.filters(w), [1, 2, 0, 3]), [*g.taps, g.depth, -1])
    conv = ops.Conv((1,) * n, tuple(pads), tuple(axis.dilation for axis in g.axes), 1)
    y = choose(conv, x, filters, ops.tile(bias, [g.branches]))
    y = ops.reshape(y, [g.batch, *counts, *g.phases, g.columns])
    y = ops.transpose(y, [0, *(1 + axis + part for axis in range(n) for part in (0, n)), 2 * n + 1])
    y = ops.reshape(y, [g.batch, *(count * phases for count, phases in zip(counts, g.phases)), g.columns])
    for i, (axis, crop) in enumerate(zip(g.axes, crops), 1):
        y = ops.narrow(y, i, crop, axis.outputs)
    return y
