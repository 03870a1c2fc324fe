"""Chooses the kernel of a layer that multiplies bytes by bytes, and deals with their zero points."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from oarlock import ops
from oarlock.backends.cpu.conv import rewrites
from oarlock.backends.cpu.conv.depthwise import DepthwiseConv
from oarlock.backends.cpu.conv.depthwise_bytes import ByteDepthwiseConv
from oarlock.backends.cpu.conv.direct import DirectConv
from oarlock.backends.cpu.gemm.dots import Dot
from oarlock.backends.cpu.gemm.matmul import PackedMatMul
from oarlock.backends.cpu.gemm.operands import Conversions
from oarlock.backends.cpu.gemm.tile import column_sums
from oarlock.backends.cpu.gemm.weights import precomputed
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.geometry import Geometry, has_dilated_strides
from oarlock.ir import F32, I32, Constant, Op, TensorType, Value, sizes
from oarlock.lang import i8, i16, u8


def integer_layer(isa: Isa, conversions: Conversions, op: ops.IntegerLayer, *operands: Value) -> Value:
    """Kernels take a zero point for x that is a number, and none for w. The epilogue makes up for others."""
    layer, (x, x_zero, w, w_zero) = op.layer, map(precomputed, operands)
    zero = ops.scalar_of(x_zero)
    is_rare = isinstance(layer, ops.ConvTranspose) and (zero is None or has_dilated_strides(layer, w))
    if is_rare or 0 in (x.type.count, w.type.count):
        return op.lower(x, x_zero, w, w_zero)
    signed, excess = _signed(w, w_zero)
    if excess and isinstance(layer, ops.Convolution) and w.shape[-2] == 1 < layer.groups:
        signed, excess = precomputed(ops.cast(w, i16) - ops.cast(w_zero, i16)), None

    def product(w: Value) -> Value:
        if isinstance(layer, ops.MatMul):
            y, summed = (
                _Chooser(isa, conversions, zero or 0).matmul(x, w),
                ops.expand_dims(column_sums(w), -2),
            )
        else:
            conv, padded = layer, x
            if zero is None and layer.is_padded:
                conv = layer.replace(pads=((0, 0),) * len(layer.pads))
                padded = ops.pad(x, [(0, 0), *layer.pads, (0, 0)], ops.reshape(x_zero, ()))
            y = _Chooser(isa, conversions, zero or 0).convolution(
                conv, padded, w, ops.full(w.shape[-1:], 0, I32)
            )
            summed = column_sums(w, range(w.rank - 1))
        return y - ops.cast(x_zero, I32) * precomputed(summed) if zero is None else y

    if excess is None:
        return product(signed)
    groups = 1 if isinstance(layer, ops.MatMul) else layer.groups
    ones = [w.shape[-2], 1] if isinstance(layer, ops.MatMul) else [*w.shape[:-1], groups]
    row_sums = product(precomputed(ops.full(ones, 1, i8)))
    if groups > 1:
        row_sums = ops.repeat(row_sums, [*[1] * (x.rank - 1), sizes.as_int(w.shape[-1]) // groups])
    return product(signed) - row_sums * excess


def _signed(w: Value, zero_point: Value) -> tuple[Value, Value | None]:
    """The weights as int8, and their zero point unless that is 0."""
    excess = precomputed(ops.cast(zero_point, I32) - 128 * (w.dtype == u8))
    signed = precomputed(ops.bitcast(w ^ 128, i8)) if w.dtype == u8 else w
    return signed, None if isinstance(excess.op, Constant) and not excess.op.array.any() else excess


@dataclass(frozen=True)
class _Chooser:
    isa: Isa
    conversions: Conversions
    zero_point: int

    def matmul(self, a: Value, b: Value) -> Value:
        dot, result = Dot.of_bytes(self.isa), _result(ops.MatMul(), a, b)
        a, zero_point = self._converted(a, dot)
        missing = -b.shape[-2] % dot.terms
        a, b = ops.pad_axis(a, -1, 0, missing), precomputed(ops.pad_axis(b, -2, 0, missing))
        bias = column_sums(b) * -zero_point if zero_point else None
        return PackedMatMul.apply(PackedMatMul.tile_for(self.isa, dot, result, b), result, a, b, bias)

    def convolution(self, op: ops.Convolution, x: Value, w: Value, bias: Value) -> Value:
        result = _result(op, x, w, bias)
        g = Geometry.of(op, x.shape, w.shape, result.shape)
        if result.count == 0:
            return ops.full(result.shape, 0, I32)
        if isinstance(op, ops.ConvTranspose) and math.prod(g.phases) == 1:
            return rewrites.as_plain(self.convolution, g, x, w, bias)
        if rewritten := rewrites.with_few_channels(self.convolution, op, g, result, x, w, bias):
            return rewritten
        g, x = rewrites.with_one_output_a_group(g, x)
        if DepthwiseConv.suits(self.isa, I32, g):
            if isinstance(op, ops.Conv) and ByteDepthwiseConv.pays(self.isa, g, w):
                return ByteDepthwiseConv.on_bytes(
                    Dot.of_bytes(self.isa), g, result, x, w, bias, self.zero_point
                )
            return DepthwiseConv.apply(g, result, x, w, bias, self.zero_point)
        dot = Dot.of_bytes(self.isa) if w.dtype == i8 else Dot.of_words(self.isa)
        x, zero_point = self._converted(x, dot)
        if missing := -g.depth % dot.terms:
            by_group = x if g.groups == 1 else ops.reshape(x, [*x.shape[:-1], g.groups, g.depth])
            g, w = replace(g, depth=g.depth + missing), ops.pad_axis(w, -2, 0, missing)
            x = ops.reshape(ops.pad_axis(by_group, -1, 0, missing), [*x.shape[:-1], g.groups * g.depth])
        return DirectConv.apply(g, DirectConv.tile_for(self.isa, dot, g), result, x, w, bias, zero_point)

    def _converted(self, x: Value, dot: Dot) -> tuple[Value, int]:
        """x as the dot takes it, and its zero point then."""
        return self.conversions.of(x, dot.a), self.zero_point + dot.shift_of(x.dtype)


def _result(op: Op, *operands: Value) -> TensorType:
    return TensorType(I32, op(*(ops.cast(x, F32) for x in operands)).shape)
