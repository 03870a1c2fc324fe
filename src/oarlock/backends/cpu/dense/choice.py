"""Chooses each convolution's and product's algorithm, from its shape and the instruction set alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from oarlock import ops
from oarlock.backends.cpu.dense.anchor import precomputed
from oarlock.backends.cpu.dense.costs import Algorithm
from oarlock.backends.cpu.dense.depthwise import DepthwiseConv
from oarlock.backends.cpu.dense.direct import DirectConv
from oarlock.backends.cpu.dense.geometry import Geometry
from oarlock.backends.cpu.dense.matmul import FilterGradient, PackedMatMul
from oarlock.backends.cpu.dense.patches import Patches
from oarlock.backends.cpu.dense.weights import may_pair
from oarlock.backends.cpu.dense.winograd import WinogradConv
from oarlock.backends.cpu.isa import Isa
from oarlock.ir import (
    BF16,
    F32,
    Constant,
    Graph,
    Node,
    Size,
    TensorType,
    Value,
    compute_dtype,
    is_float,
    sizes,
)

CONTRACTIONS = (ops.MatMul, ops.Conv, ops.ConvTranspose, ops.ConvFilterGradient)

_LEAST_BF16_DEPTH = 16
_NARROW = 4  # output channels too few to fill a vector even when folded


def choose_kernels(graph: Graph, isa: Isa, precision: str) -> Graph:
    """Replaces every contraction by the anchor op of a dense kernel."""

    def visit(_: Node, node: Node) -> Sequence[Value] | None:
        if not isinstance(node.op, CONTRACTIONS):
            return None
        dtype = node.output.dtype
        operands = [precomputed(ops.cast(x, compute_dtype(dtype))) for x in node.inputs]
        wants_bf16 = dtype == BF16 or (dtype == F32 and precision == "bf16")
        chooser = replace(isa, has_bf16_dot=isa.has_bf16_dot and wants_bf16)
        return [ops.cast(_choose(chooser, node.op(*operands).node), dtype)]

    # Transforming a filter that arrives at run time is itself a product.
    while any(isinstance(node.op, CONTRACTIONS) for node in graph.nodes):
        graph = graph.rebuild(visit)
    return graph


def _choose(isa: Isa, node: Node) -> Value:
    op, result = node.op, node.output.type
    if result.count == 0:
        return ops.full(result.shape, 0, result.dtype)
    if isinstance(op, ops.ConvFilterGradient):
        return _filter_gradient(isa, op, result, *node.inputs)
    if isinstance(op, ops.ConvTranspose):
        return _transposed(isa, op, result, *node.inputs)
    if isinstance(op, ops.Conv):
        return _convolution(isa, op, result, *node.inputs)
    a, b = node.inputs
    if not is_float(result.dtype) or b.shape[-2] == 0:
        return ops.reduce_sum(ops.expand_dims(a, -1) * ops.expand_dims(b, -3), -2)
    return PackedMatMul.apply(isa, result, *_operands(isa, b.shape[-2], a, b))


def _operands(isa: Isa, depth: Size, x: Value, w: Value) -> tuple[Value, Value]:
    """In bf16, if that is allowed and the depth comes in enough pairs to pay for the rounding."""
    if not (isa.has_bf16_dot and isinstance(depth, int) and depth % 2 == 0 and depth >= _LEAST_BF16_DEPTH):
        return x, w
    return _narrowed(x), precomputed(ops.cast(w, BF16))


def _narrowed(x: Value) -> Value:
    """Rounds before any reshape or transpose, where the kernel that makes x can do it."""
    if isinstance(x.op, ops.Reshape | ops.Transpose | ops.Concat):
        return x.op(*map(_narrowed, x.node.inputs))
    is_widened = isinstance(x.op, ops.Cast) and x.node.inputs[0].dtype == BF16
    return x.node.inputs[0] if is_widened else ops.cast(x, BF16)


def _filter_gradient(isa: Isa, op: ops.ConvFilterGradient, result: TensorType, x: Value, dy: Value) -> Value:
    if result.shape[-2:] != (1, op.groups) or op.groups == 1 or math.prod(op.kernel) > 49:
        return FilterGradient.apply(isa, op, result, x, dy)
    # Depthwise: nothing is shared between channels, so each tap is a plain sum of products.
    taps = [ops.pad(x, [(0, 0), *op.pads, (0, 0)])]
    for axis, (k, stride, dilation) in enumerate(zip(op.kernel, op.strides, op.dilations), 1):
        taps = [
            ops.narrow(seen, axis, t * dilation, dy.shape[axis], stride) for seen in taps for t in range(k)
        ]
    return ops.reshape(
        ops.stack([ops.reduce_sum(seen * dy, range(x.rank - 1)) for seen in taps]), result.shape
    )


def _transposed(
    isa: Isa, op: ops.ConvTranspose, result: TensorType, x: Value, w: Value, bias: Value
) -> Value:
    spatial = range(x.rank - 2)
    if max(op.strides) == 1:
        reach = [extent - 1 for extent in op.extents(w.shape[:-2])]
        pads = tuple((n - before, n - after) for n, (before, after) in zip(reach, op.pads, strict=True))
        plain = ops.Conv(op.strides, pads, op.dilations, op.groups)
        return _convolution(isa, plain, result, x, precomputed(ops.flip(w, spatial)), bias)
    # On an axis with one phase the taps run backwards, as in a convolution with the complementary padding.
    w = precomputed(_spread(w, [*op.dilations, 1, 1]))
    single = [axis for axis in spatial if op.strides[axis] == 1]
    pads = tuple(
        (w.shape[axis] - 1 - before, w.shape[axis] - 1 - after) if axis in single else (before, after)
        for axis, (before, after) in enumerate(op.pads)
    )
    op, w = op.replace(pads=pads, dilations=(1,) * len(spatial)), precomputed(ops.flip(w, single))
    g = Geometry.of(op, x, w, result.shape)
    if g.groups == 1 and g.columns <= _NARROW:
        return _phases_as_channels(isa, g, x, w, bias)
    return _convolution(isa, op, result, x, w, bias)


def _phases_as_channels(isa: Isa, g: Geometry, x: Value, w: Value, bias: Value) -> Value:
    """A transposed convolution as one convolution that makes all phases at once, then interleaves them."""
    n = len(g.axes)
    filters = ops.reshape(
        ops.transpose(g.filters(w), [1, 2, 0, 3]), [*g.taps, g.depth, g.branches * g.columns]
    )
    crops = [axis.pad % axis.phases for axis in g.axes]
    counts = [sizes.ceil_div(axis.outputs + crop, axis.phases) for axis, crop in zip(g.axes, crops)]
    befores = [axis.pad if axis.phases == 1 else axis.taps - 1 - axis.pad // axis.phases for axis in g.axes]
    pads = tuple(
        (before, count + axis.taps - 1 - axis.inputs - before)
        for axis, count, before in zip(g.axes, counts, befores)
    )
    conv = ops.Conv((1,) * n, pads, (1,) * n, 1)
    y = _choose(isa, conv(x, precomputed(filters), precomputed(ops.tile(bias, [g.branches]))).node)
    y = ops.reshape(y, [g.batch, *counts, *g.phases, g.columns])
    y = ops.transpose(y, [0, *(1 + axis + part for axis in range(n) for part in (0, n)), 2 * n + 1])
    y = ops.reshape(y, [g.batch, *(count * axis.phases for axis, count in zip(g.axes, counts)), g.columns])
    for i, (axis, crop) in enumerate(zip(g.axes, crops), 1):
        y = ops.narrow(y, i, crop, axis.outputs)
    return y


def _spread(x: Value, steps: Sequence[int]) -> Value:
    """x with step - 1 zeros between neighbours on each axis."""
    for axis, step in enumerate(steps):
        if step > 1:
            n, pads = x.shape[axis], [(0, step - 1 if i == axis + 1 else 0) for i in range(x.rank + 1)]
            x = ops.reshape(
                ops.pad(ops.expand_dims(x, axis + 1), pads), ops.replaced(x.shape, axis, n * step)
            )
            x = ops.narrow(x, axis, 0, (n - 1) * step + 1)
    return x


def _convolution(isa: Isa, op: ops.Convolution, result: TensorType, x: Value, w: Value, bias: Value) -> Value:
    g = Geometry.of(op, x, w, result.shape)
    if g.depth == 1 and g.groups > 1:  # a channel with several outputs counts as several channels
        x = ops.repeat(x, [*[1] * (x.rank - 1), g.columns])
        g = replace(g, groups=g.groups * g.columns, columns=1)
    if DepthwiseConv.suits(isa, x.dtype, g):
        return DepthwiseConv.apply(g, result, x, w, bias)
    narrow_x, narrow_w = _operands(isa, g.depth, x, w)
    options = [Algorithm(g, DirectConv.tile_for(isa, narrow_x.dtype, g, may_pair(isa, narrow_w)))]
    if x.dtype == F32 and g.depth >= isa.lanes(F32):
        options += [Algorithm(g, WinogradConv.tile_for(isa, p), p) for p in Patches.accurate(g)]
    best = min(options, key=lambda option: option.cycles(is_packed=isinstance(w.op, Constant)))
    if best.patches:
        return WinogradConv.apply(best.patches, best.tile, result, x, w, bias)
    return DirectConv.apply(g, best.tile, result, narrow_x, narrow_w, bias)
