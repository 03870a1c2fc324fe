"""Tensors as small integers, called codes, with a scale and a zero point; and exact layers on them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from oarlock.ir import (
    F32,
    F64,
    I32,
    Array,
    DType,
    Op,
    TensorType,
    Value,
    is_integer,
    require,
    require_equal,
    sizes,
    value_range,
)
from oarlock.ops.axes import replaced
from oarlock.ops.broadcasting import broadcastable
from oarlock.ops.convolution import Convolution
from oarlock.ops.elementwise import Pointwise, broadcast_shapes, cast, equal, maximum, where
from oarlock.ops.products import MatMul
from oarlock.ops.rearranging import repeat
from oarlock.ops.reduction import Reduce
from oarlock.ops.reshaping import flatten, reshape
from oarlock.ops.slicing import narrow, stack, unstack
from oarlock.ops.sources import constant

_EXACT_IN_FLOAT32 = 2**24


def is_byte(dtype: DType) -> bool:
    return is_integer(dtype) and dtype.itemsize == 1


def as_bytes(array: Array) -> Array | None:
    """The numbers as int8, if it holds them all."""
    with np.errstate(invalid="ignore"):
        codes = array.astype(np.int8)
    return codes if (codes == array).all() else None


class Quantize(Pointwise):
    """rint(x / scale) + zero_point, held to [low, high], in the zero point's dtype. NaN becomes `low`."""

    low: int
    high: int
    ties_away: bool = False  # from zero, and not to even

    def infer(self, x: TensorType, scale: TensorType, zero_point: TensorType) -> TensorType:
        require(x.dtype == scale.dtype == F32, "the values and the scale must be float32")
        is_short = is_integer(zero_point.dtype) and zero_point.dtype.itemsize <= 2
        require(is_short, f"{zero_point.dtype} is not a quantised type")
        return TensorType(zero_point.dtype, broadcast_shapes(x.shape, scale.shape, zero_point.shape))

    def reference(self, x: Array, scale: Array, zero_point: Array) -> Any:
        steps = x / scale
        whole = np.trunc(steps + np.copysign(0.5, steps, dtype=F64)) if self.ties_away else np.rint(steps)
        return np.minimum(np.fmax(whole + zero_point, self.low), self.high)


class Dequantize(Pointwise):
    """(codes - zero_point) * scale."""

    def infer(self, codes: TensorType, scale: TensorType, zero_point: TensorType) -> TensorType:
        require(
            is_integer(codes.dtype) and codes.dtype.itemsize <= 4, f"{codes.dtype} is not a quantised type"
        )
        require((zero_point.dtype, scale.dtype) == (codes.dtype, F32), "the dtypes do not go together")
        return TensorType(F32, broadcast_shapes(codes.shape, scale.shape, zero_point.shape))

    def reference(self, codes: Array, scale: Array, zero_point: Array) -> Any:
        return np.subtract(codes, zero_point, dtype=I32).astype(scale.dtype) * scale


class DequantizeBlocks(Op):
    """`Dequantize`, with a scale and a zero point for each `length` codes along `axis`."""

    axis: int
    length: int

    def infer(self, codes: TensorType, scale: TensorType, zero_point: TensorType) -> TensorType:
        require(
            0 <= self.axis < codes.rank == scale.rank and self.length > 0, "the blocks do not fit the axes"
        )
        blocks = replaced(codes.shape, self.axis, sizes.ceil_div(codes.shape[self.axis], self.length))
        for size, expected in zip(scale.shape, blocks, strict=True):
            require_equal(size, expected, "there must be one scale for each block")
        return Dequantize().infer(codes.with_shape(scale.shape), scale, zero_point).with_shape(codes.shape)

    def reference(self, codes: Array, *parameters: Array) -> Any:
        block = np.arange(codes.shape[self.axis]) // self.length
        return Dequantize().reference(codes, *(p.take(block, self.axis) if p.ndim else p for p in parameters))

    def lower(self, codes: Value, *parameters: Value) -> Value:
        return dequantize(codes, *(spread_blocks(p, codes, self.axis, self.length) for p in parameters))


class Unpack(Op):
    """Each uint8 of the last axis as the codes of `bits` that it holds, the lowest first."""

    bits: int

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype == np.uint8 and x.rank > 0 and 8 % self.bits == 0, "it takes bytes of whole codes")
        return x.with_shape([*x.shape[:-1], x.shape[-1] * (8 // self.bits)])

    def reference(self, x: Array) -> Array:
        codes = np.empty((*x.shape[:-1], x.shape[-1] * 8 // self.bits), x.dtype)
        for i, shift in enumerate(range(0, 8, self.bits)):
            codes[..., i :: 8 // self.bits] = x >> shift & 2**self.bits - 1
        return codes

    def lower(self, x: Value) -> Value:
        return flatten(stack([x >> shift & 2**self.bits - 1 for shift in range(0, 8, self.bits)], -1), -2)


class MapBytes(Pointwise):
    """entries[x], with the bits of x as a number from 0 to 255."""

    arithmetic = False
    entries: bytes
    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        require(
            is_byte(x.dtype) and is_byte(self.dtype) and len(self.entries) == 256, "it maps bytes to bytes"
        )
        return TensorType(self.dtype, x.shape)

    def reference(self, x: Array) -> Any:
        return np.frombuffer(self.entries, self.dtype)[x.view(np.uint8)]


class Extreme(Reduce):
    """A maximum that only sets the range of a quantisation, so that its last bits do not matter."""

    @property
    def name(self) -> str:
        return "reduce"


class Roundable(Op):
    """x, which a product with quantised weights may round to 8 bits, block by block."""

    arithmetic = False

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: Array) -> Array:
        return x

    def lower(self, x: Value) -> Value:
        return x


class IntegerLayer(Op):
    """layer(x - x_zero, w - w_zero) of bytes, exactly, in int32. So padding stands for x's zero point.

    The operands are x, x_zero, w and w_zero. A zero point is the same along the axes that are summed.
    """

    dense = True
    layer: MatMul | Convolution

    def infer(self, x: TensorType, x_zero: TensorType, w: TensorType, w_zero: TensorType) -> TensorType:
        require(is_byte(x.dtype) and is_byte(w.dtype), "the operands must be integers of 8 bits")
        require((x.dtype, w.dtype) == (x_zero.dtype, w_zero.dtype), "a zero point has another dtype")
        is_product = isinstance(self.layer, MatMul)
        by_row = x_zero.shape[-1:] in ((), (1,)) if is_product else x_zero.count == 1
        by_column = set(w_zero.shape[-2 if is_product else 0 : -1]) <= {1}
        require(by_row and by_column, "a zero point varies along an axis that is summed")
        shapes = [x.shape, w.shape]
        for shape, zero in zip(shapes, (x_zero, w_zero)):
            ones = [[n == 1 for n in each] for each in (shape, broadcast_shapes(shape, zero.shape))]
            require(ones[0] == ones[1], "a zero point is larger than its tensor")
        shapes += [] if is_product else [w.shape[-1:]]
        result = self.layer.infer(*(TensorType(F32, shape) for shape in shapes))
        assert isinstance(result, TensorType)
        return TensorType(I32, result.shape)

    def reference(self, x: Array, x_zero: Array, w: Array, w_zero: Array) -> Array:
        operands = [np.subtract(x, x_zero, dtype=F64), np.subtract(w, w_zero, dtype=F64)]
        operands += [] if isinstance(self.layer, MatMul) else [np.zeros(w.shape[-1])]
        return np.asarray(self.layer.reference(*operands)).astype(np.int64)  # which then wraps

    def lower(self, x: Value, x_zero: Value, w: Value, w_zero: Value) -> Value:
        """In the narrowest floats that hold every partial sum."""
        terms = w.shape[-2] if isinstance(self.layer, MatMul) else math.prod(w.shape[:-1])
        wide = F32 if sizes.interval(terms)[1] * 255 * 255 <= _EXACT_IN_FLOAT32 else F64
        a, b = (cast(v, wide) - cast(zero, wide) for v, zero in ((x, x_zero), (w, w_zero)))
        sums = self.layer(a, b) if isinstance(self.layer, MatMul) else self.layer.without_bias(a, b)
        return cast(cast(sums, "int64"), I32)


def quantize(x: Value, scale: Value, zero_point: Value, bits: int | None = None) -> Value:
    """With fewer `bits` than the zero point's dtype has, the codes keep to their range."""
    require(is_integer(zero_point.dtype), f"{zero_point.dtype} is not a quantised type")
    spare = 8 * zero_point.dtype.itemsize - bits if bits else 0
    low, high = (int(end) >> spare for end in value_range(zero_point.dtype))
    return Quantize(low, high)(*broadcastable(cast(x, F32), cast(scale, F32), zero_point))


def dequantize(codes: Value, scale: Value, zero_point: Value | None = None) -> Value:
    """As float32."""
    return Dequantize()(*broadcastable(codes, cast(scale, F32), zero_point or constant(0, codes.dtype)))


def spread_blocks(parameter: Value, x: Value, axis: int, length: int) -> Value:
    """A scale or zero point for each block of `length` along `axis`, as one for each element of x."""
    if not parameter.rank:
        return parameter
    return narrow(repeat(parameter, replaced([1] * x.rank, axis, length)), axis, 0, x.shape[axis])


def quantize_dynamically(x: Value) -> tuple[Value, Value, Value]:
    """The uint8 codes, scale and zero point that just cover x and 0."""
    signed = reshape(x, [1, *x.shape]) * reshape(constant([-1, 1], x.dtype), [2, *[1] * x.rank])
    below, above = unstack(
        maximum(reshape(Extreme("maximum", tuple(range(1, x.rank + 1)))(signed), [2]), 0), 0
    )
    scale = where(equal(below + above, 0), 1, (below + above) / 255)  # all zeros must not divide by zero
    zero_point = quantize(below, scale, constant(0, "uint8"))
    return quantize(x, scale, zero_point), scale, zero_point


def integer_layer(
    layer: MatMul | Convolution, x: Value, x_zero: Value | None, w: Value, w_zero: Value | None
) -> Value:
    return IntegerLayer(layer)(x, x_zero or constant(0, x.dtype), w, w_zero or constant(0, w.dtype))
